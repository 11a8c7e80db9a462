//! The bytes behind a tensor.

use std::ops::Range;
use std::sync::Arc;

use tapeflow_kernels::buffer::{Buffer, Memo};

use crate::Result;
use crate::engine::error::out_of_memory;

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
        let mut buffer = (len > size_of::<Inline>()).then(|| Buffer::new(len));
        fill(match &mut buffer {
            Some(Ok(buffer)) => buffer,
            Some(Err(error)) => return Err(out_of_memory(*error)),
            None => &mut bytemuck::bytes_of_mut(&mut inline)[..len],
        })?;
        Ok(match buffer {
            Some(Ok(buffer)) => Self::Shared(Arc::new(buffer), 0..len),
            _ => Self::Inline(inline, len as u8),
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

    /// Takes over the allocation of `values`, without its spare capacity. They are copied instead
    /// if they fit inline, or if the allocator aligned them for their own type only.
    pub(super) fn adopt<T: bytemuck::NoUninit>(values: Vec<T>) -> Result<Self> {
        fn adopt(buffer: Buffer) -> Result<Storage> {
            let (len, is_aligned) = (buffer.len(), buffer.as_ptr().cast::<Inline>().is_aligned());
            match is_aligned && len > size_of::<Inline>() {
                true => Ok(Storage::Shared(Arc::new(buffer), 0..len)),
                false => Storage::copy_of(&buffer),
            }
        }
        adopt(Buffer::adopt(values.into_boxed_slice()))
    }

    /// Whether these bytes are in a `Vec`'s allocation that does not start at a cache line.
    pub(super) fn is_off_cache_lines(&self) -> bool {
        matches!(self, Self::Shared(buffer, _) if !buffer.is_line_aligned())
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

    /// A part of these bytes. It is copied if the buffer is over `most` times as large, so that it
    /// does not keep the rest alive.
    pub(super) fn part(&self, part: Range<usize>, most: usize) -> Result<Self> {
        match self {
            Self::Shared(buffer, range) if part.len() >= buffer.len() / most => {
                Ok(Self::Shared(buffer.clone(), range.start + part.start..range.start + part.end))
            }
            _ if part.len() == self.bytes().len() => Ok(self.clone()),
            _ => Self::copy_of(&self.bytes()[part]),
        }
    }
}
