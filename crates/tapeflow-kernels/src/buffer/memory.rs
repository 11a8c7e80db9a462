//! Bytes that come from the cache of blocks, and go back there.

use std::ops::{Deref, DerefMut};

use bytemuck::{BoxBytes, NoUninit, Pod};

use super::cache::{self, ALIGNMENT};

/// An allocation could not be met.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct OutOfMemory {
    /// The size that was asked for.
    pub bytes: usize,
}

/// What a kernel gives that may run out of memory.
pub type Result<T = (), E = OutOfMemory> = std::result::Result<T, E>;

/// Aligned to a cache line, unless it was adopted.
pub(crate) struct Memory {
    /// Knows the layout that it was allocated with, and is freed with that.
    block: BoxBytes,
    start: usize,
    len: usize,
    is_adopted: bool,
}

impl Memory {
    /// Its contents are arbitrary.
    pub(crate) fn new(len: usize) -> Result<Self, OutOfMemory> {
        let refused = OutOfMemory { bytes: len };
        if len > isize::MAX as usize / 2 {
            return Err(refused);
        }
        let block = cache::take(len).ok_or(refused)?;
        let start = block.as_ptr().addr().wrapping_neg() % ALIGNMENT;
        Ok(Self { block: block.into(), start, len, is_adopted: false })
    }

    pub(super) fn adopt<T: NoUninit>(values: Box<[T]>) -> Self {
        let block = bytemuck::box_bytes_of(values);
        cache::count_adopted(block.len());
        Self { start: 0, len: block.len(), block, is_adopted: true }
    }

    pub(crate) fn typed<T: Pod>(&mut self) -> &mut [T] {
        bytemuck::cast_slice_mut(self)
    }
}

impl Deref for Memory {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.block[self.start..][..self.len]
    }
}

impl DerefMut for Memory {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.block[self.start..][..self.len]
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        if self.is_adopted {
            return cache::count_freed(self.len);
        }
        let block = std::mem::replace(&mut self.block, Box::<[u8]>::default().into());
        cache::put(self.len, bytemuck::from_box_bytes(block));
    }
}
