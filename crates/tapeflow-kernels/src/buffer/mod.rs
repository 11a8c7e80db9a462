//! Aligned memory.

mod cache;
mod scratch;

use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Mutex, PoisonError};

use bytemuck::{BoxBytes, NoUninit, Pod};

use cache::ALIGNMENT;
pub use cache::{in_use, release_cached, taken_by_thread, with_local_cache};
pub(crate) use scratch::with_scratch;

/// An allocation could not be met.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct OutOfMemory {
    /// The size that was asked for.
    pub bytes: usize,
}

/// The memory of an array. It comes from the cache, aligned to a cache line, and goes back there
/// when dropped, unless it was [adopted](Self::adopt).
pub struct Buffer {
    /// Knows the layout that it was allocated with, and is freed with that.
    block: BoxBytes,
    start: usize,
    len: usize,
    is_adopted: bool,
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
        Ok(Self { block: block.into(), start, len, is_adopted: false, memo: Memo::default() })
    }

    /// A buffer that takes over the allocation of `values`, with the alignment that it has.
    pub fn adopt<T: NoUninit>(values: Box<[T]>) -> Self {
        let block = bytemuck::box_bytes_of(values);
        cache::count_adopted(block.len());
        Self { start: 0, len: block.len(), block, is_adopted: true, memo: Memo::default() }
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
        if self.is_adopted {
            return cache::count_freed(self.len);
        }
        let block = std::mem::replace(&mut self.block, Box::<[u8]>::default().into());
        cache::put(self.len, bytemuck::from_box_bytes(block));
    }
}

/// A memo has room for a matrix and its transpose, and for a part of each.
const MAX_ENTRIES: usize = 4;
const MAX_BYTES: usize = 64 << 20;

/// Which part of a buffer was read, and how.
pub(crate) type Key = (&'static str, [usize; 5]);

/// Copies of a buffer's contents in the forms that kernels want, such as packed weights. Writing to
/// the buffer clears them.
#[derive(Default)]
pub struct Memo(Mutex<Vec<(Key, Option<Arc<Buffer>>)>>);

impl Memo {
    /// The `bytes` that `fill` writes for `key`. They are made when they are asked for the second
    /// time, since most buffers are read only once.
    pub(crate) fn recall(
        &self,
        key: Key,
        bytes: usize,
        fill: &dyn Fn(&mut Buffer) -> Result<(), OutOfMemory>,
    ) -> Result<Option<Arc<Buffer>>, OutOfMemory> {
        let mut entries = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let Some((_, made)) = entries.iter_mut().find(|(own, _)| *own == key) else {
            if entries.len() < MAX_ENTRIES && bytes <= MAX_BYTES {
                entries.push((key, None));
            }
            return Ok(None);
        };
        if made.is_none() {
            let mut buffer = Buffer::new(bytes)?;
            fill(&mut buffer)?;
            *made = Some(Arc::new(buffer));
        }
        Ok(made.clone())
    }

    #[inline]
    fn clear(&mut self) {
        let entries = self.0.get_mut().unwrap_or_else(PoisonError::into_inner);
        if !entries.is_empty() {
            entries.clear();
        }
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
            let fill = |made: &mut Buffer| {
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
