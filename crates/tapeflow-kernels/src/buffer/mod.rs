//! Aligned memory.

mod cache;
mod memo;

use std::cell::RefCell;
use std::ops::{Deref, DerefMut};

use bytemuck::Pod;

pub use cache::{hoarding, in_use, release_cached, taken_by_thread};
pub use memo::Memo;

const ALIGNMENT: usize = 64;

/// An allocation could not be met.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct OutOfMemory {
    /// The size that was asked for.
    pub bytes: usize,
}

/// Bytes aligned to a cache line, which go back to the cache when dropped.
pub struct Buffer {
    block: Box<[u8]>,
    start: usize,
    len: usize,
    memo: Memo,
}

impl Buffer {
    /// A buffer of `len` bytes with arbitrary contents.
    pub fn new(len: usize) -> Result<Self, OutOfMemory> {
        let refused = OutOfMemory { bytes: len };
        if len > isize::MAX as usize / 2 {
            return Err(refused);
        }
        let block = cache::take(len).ok_or(refused)?;
        let start = block.as_ptr().addr().wrapping_neg() % ALIGNMENT;
        Ok(Self { block, start, len, memo: Memo::default() })
    }

    /// A buffer of `count` elements with arbitrary values.
    pub fn of<T>(count: usize) -> Result<Self, OutOfMemory> {
        Self::new(count.saturating_mul(size_of::<T>()))
    }

    /// The contents as elements.
    pub fn typed<T: Pod>(&mut self) -> &mut [T] {
        bytemuck::cast_slice_mut(self)
    }

    /// What kernels have made of the present contents.
    pub fn memo(&self) -> &Memo {
        &self.memo
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.block[self.start..][..self.len]
    }
}

impl DerefMut for Buffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        self.memo.clear();
        &mut self.block[self.start..][..self.len]
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        cache::put(self.len, std::mem::take(&mut self.block));
    }
}

/// Lends `work` this thread's scratch space, which tends to be in its cache already.
///
/// The space is kept for the life of the thread, so `count` must be bounded by a constant.
pub(crate) fn with_scratch<T: Pod, R>(count: usize, work: impl FnOnce(&mut [T]) -> R) -> R {
    thread_local! {
        // A stack, since kernels call one another.
        static IDLE: RefCell<Vec<Vec<u8>>> = const { RefCell::new(Vec::new()) };
    }
    let bytes = count * size_of::<T>();
    let idle = IDLE.try_with(|idle| idle.borrow_mut().pop());
    let mut block = idle.ok().flatten().unwrap_or_default();
    if block.len() < bytes + ALIGNMENT {
        block = vec![0; bytes + ALIGNMENT];
    }
    let start = block.as_ptr().addr().wrapping_neg() % ALIGNMENT;
    let result = work(bytemuck::cast_slice_mut(&mut block[start..][..bytes]));
    // While the thread exits there is nowhere to keep the block, and it is simply freed.
    let _ = IDLE.try_with(|idle| idle.borrow_mut().push(block));
    result
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buffers_are_aligned() {
        for len in [0, 1, 63, 1000, 1 << 20] {
            let buffer = Buffer::new(len).unwrap();
            assert_eq!((buffer.len(), buffer.as_ptr().addr() % ALIGNMENT), (len, 0));
        }
    }

    #[test]
    fn an_impossible_size_is_an_error() {
        assert!(Buffer::new(usize::MAX).is_err());
        assert!(Buffer::new(1 << 60).is_err());
    }
}
