//! Aligned memory.

mod cache;
mod memo;
mod memory;
mod scratch;

use std::ops::{Deref, DerefMut};

use bytemuck::{NoUninit, Pod};

use cache::ALIGNMENT;
pub use cache::{in_use, taken_by_thread, with_local_cache};
pub use memo::Memo;
pub(crate) use memory::Memory;
pub use memory::{OutOfMemory, Result};
pub(crate) use scratch::with_scratch;

/// Gives back all the memory that is only kept for speed: free buffers, and every memo's copies.
pub fn release_cached() {
    memo::forget_all();
    cache::release_free();
}

/// The memory of an array. It comes from the cache, aligned to a cache line, and goes back there
/// when dropped, unless it was [adopted](Self::adopt).
pub struct Buffer {
    memory: Memory,
    memo: Memo,
}

impl Buffer {
    /// A buffer of `len` bytes with arbitrary contents.
    pub fn new(len: usize) -> Result<Self, OutOfMemory> {
        Ok(Self { memory: Memory::new(len)?, memo: Memo::default() })
    }

    /// A buffer that takes over the allocation of `values`, with the alignment that it has.
    pub fn adopt<T: NoUninit>(values: Box<[T]>) -> Self {
        Self { memory: Memory::adopt(values), memo: Memo::default() }
    }

    /// Whether the contents start at a cache line, where no vector straddles two lines.
    pub fn is_line_aligned(&self) -> bool {
        self.as_ptr().addr().is_multiple_of(ALIGNMENT)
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
        &self.memory
    }
}

impl DerefMut for Buffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        self.memo.clear();
        &mut self.memory
    }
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
    fn an_adopted_block_counts_as_in_use_until_it_is_dropped() {
        // This is far more than the other tests hold, and its pages are never touched.
        const LEN: usize = 1 << 28;
        let buffer = Buffer::adopt(vec![0u64; LEN / 8].into_boxed_slice());
        assert!(buffer.len() == LEN && in_use() >= LEN);
        drop(buffer);
        assert!(in_use() < LEN);
    }

    #[test]
    fn an_impossible_size_is_an_error() {
        assert!(Buffer::new(usize::MAX).is_err());
        assert!(Buffer::new(1 << 60).is_err());
    }

    #[test]
    fn a_memo_is_made_on_second_use_and_lasts_until_a_write() {
        let first_byte = |buffer: &Buffer, stamp: u8| {
            let fill = |made: &mut Memory| {
                made.fill(stamp);
                Ok(())
            };
            buffer.memo().recall(("", [0; 5]), 1, &fill).unwrap().map(|made| made[0])
        };
        let mut buffer = Buffer::new(8).unwrap();
        assert_eq!([1, 2, 3].map(|stamp| first_byte(&buffer, stamp)), [None, Some(2), Some(2)]);
        buffer[0] = 1;
        assert_eq!([4, 5].map(|stamp| first_byte(&buffer, stamp)), [None, Some(5)]);
    }
}
