//! The bytes behind a tensor.

use std::ops::Range;
use std::sync::Arc;

use tapeflow_kernels::buffer::{Buffer, Memo};

use super::LEAST_SHARE;
use crate::Result;
use crate::error::out_of_memory;

type Inline = [u64; 2];

/// Bytes that are aligned for any element. A scalar needs no allocation of its own.
#[derive(Clone)]
pub(super) enum Storage {
    Inline(Inline, u8),
    Shared(Arc<Buffer>, Range<usize>),
}

impl Storage {
    /// `len` bytes, which hold stale values until `fill` has written them.
    #[inline]
    pub(super) fn build(len: usize, fill: impl FnOnce(&mut [u8]) -> Result<()>) -> Result<Self> {
        let mut inline = Inline::default();
        let mut buffer = None;
        fill(match bytemuck::bytes_of_mut(&mut inline).get_mut(..len) {
            Some(bytes) => bytes,
            None => buffer.insert(Buffer::new(len).map_err(out_of_memory)?),
        })?;
        Ok(match buffer {
            Some(buffer) => Self::Shared(Arc::new(buffer), 0..len),
            None => Self::Inline(inline, len as u8),
        })
    }

    #[inline]
    pub(super) fn scalar<T: bytemuck::Pod>(value: T) -> Self {
        let mut inline = Inline::default();
        bytemuck::cast_slice_mut(&mut inline)[0] = value;
        Self::Inline(inline, size_of::<T>() as u8)
    }

    pub(super) fn copy_of(bytes: &[u8]) -> Result<Self> {
        Self::build(bytes.len(), |out| {
            out.copy_from_slice(bytes);
            Ok(())
        })
    }

    #[inline]
    pub(super) fn bytes(&self) -> &[u8] {
        match self {
            Self::Inline(words, len) => &bytemuck::bytes_of(words)[..usize::from(*len)],
            Self::Shared(buffer, range) => &buffer[range.clone()],
        }
    }

    pub(super) fn memo(&self) -> Option<&Memo> {
        if let Self::Shared(buffer, _) = self { Some(buffer.memo()) } else { None }
    }

    /// Whether no other storage shares these bytes.
    #[inline]
    pub(super) fn is_unshared(&self) -> bool {
        match self {
            Self::Inline(..) => true,
            Self::Shared(buffer, _) => Arc::strong_count(buffer) == 1,
        }
    }

    #[inline]
    pub(super) fn unshared_bytes(&mut self) -> Option<&mut [u8]> {
        match self {
            Self::Inline(words, len) => {
                Some(&mut bytemuck::bytes_of_mut(words)[..usize::from(*len)])
            }
            Self::Shared(buffer, range) => Some(&mut Arc::get_mut(buffer)?[range.clone()]),
        }
    }

    /// A part of these bytes. A small part is copied, so that it does not keep the rest alive.
    pub(super) fn part(&self, part: Range<usize>) -> Result<Self> {
        match self {
            Self::Shared(buffer, range) if part.len() >= buffer.len() / LEAST_SHARE => {
                Ok(Self::Shared(buffer.clone(), range.start + part.start..range.start + part.end))
            }
            _ if part.len() == self.bytes().len() => Ok(self.clone()),
            _ => Self::copy_of(&self.bytes()[part]),
        }
    }
}
