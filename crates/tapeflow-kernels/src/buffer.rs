//! Aligned memory, and the cache that recycles it.
//!
//! A training step frees and allocates the same sizes again and again. The system allocator hands
//! large blocks back to the kernel, and faulting them in again costs more than most ops.

use std::cell::RefCell;
use std::ops::{Deref, DerefMut};
use std::sync::{Mutex, MutexGuard, PoisonError};

use bytemuck::Pod;

const ALIGNMENT: usize = 64;
const CLASSES_PER_DOUBLING: usize = 4;
const CLASSES: usize = usize::BITS as usize * CLASSES_PER_DOUBLING;
const MOST_CACHED_BYTES: usize = 1 << 31;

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
}

impl Buffer {
    /// A buffer of `len` bytes with arbitrary contents.
    pub fn new(len: usize) -> Result<Self, OutOfMemory> {
        let refused = OutOfMemory { bytes: len };
        if len > isize::MAX as usize / 2 {
            return Err(refused);
        }
        let class = SizeClass::holding(len);
        let recycled = cache().take(class);
        let block = match recycled {
            Some(block) => block,
            None => {
                let block = bytemuck::try_zeroed_slice_box(class.bytes + ALIGNMENT - 1);
                let block = block.map_err(|()| refused)?;
                cache().count_in_use(class);
                block
            }
        };
        let start = block.as_ptr().addr().wrapping_neg() % ALIGNMENT;
        Ok(Self { block, start, len })
    }

    /// A buffer of `count` elements with arbitrary values.
    pub fn of<T>(count: usize) -> Result<Self, OutOfMemory> {
        Self::new(count.saturating_mul(size_of::<T>()))
    }

    /// The contents as elements.
    pub fn typed<T: Pod>(&mut self) -> &mut [T] {
        bytemuck::cast_slice_mut(self)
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
        &mut self.block[self.start..][..self.len]
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        let block = std::mem::take(&mut self.block);
        cache().put(SizeClass::holding(self.len), block);
    }
}

/// Returns every cached buffer to the system allocator.
pub fn release_cached() {
    let mut cache = cache();
    while cache.evict() {}
    cache.peak = cache.in_use;
}

#[derive(Clone, Copy)]
struct SizeClass {
    index: usize,
    bytes: usize,
}

impl SizeClass {
    fn holding(len: usize) -> Self {
        let last = len.max(ALIGNMENT) - 1;
        let shift = (last.ilog2() - CLASSES_PER_DOUBLING.ilog2()) as usize;
        let steps = last >> shift;
        Self { index: shift * CLASSES_PER_DOUBLING + steps, bytes: (steps + 1) << shift }
    }
}

struct Shelf {
    blocks: Vec<Box<[u8]>>,
    block_bytes: usize,
    last_used: u64,
}

/// Holds at most twice what was ever in use at once, so that it grows with the program's needs and
/// not with the variety of its shapes.
struct Cache {
    shelves: [Shelf; CLASSES],
    cached: usize,
    in_use: usize,
    peak: usize,
    clock: u64,
}

fn cache() -> MutexGuard<'static, Cache> {
    static CACHE: Mutex<Cache> = Mutex::new(Cache::new());
    CACHE.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Cache {
    const fn new() -> Self {
        const EMPTY: Shelf = Shelf { blocks: Vec::new(), block_bytes: 0, last_used: 0 };
        Self { shelves: [EMPTY; CLASSES], cached: 0, in_use: 0, peak: 0, clock: 0 }
    }

    fn take(&mut self, class: SizeClass) -> Option<Box<[u8]>> {
        let block = self.shelves[class.index].blocks.pop()?;
        self.cached -= class.bytes;
        self.count_in_use(class);
        Some(block)
    }

    fn count_in_use(&mut self, class: SizeClass) {
        self.in_use += class.bytes;
        self.peak = self.peak.max(self.in_use);
    }

    fn put(&mut self, class: SizeClass, block: Box<[u8]>) {
        self.in_use -= class.bytes;
        self.cached += class.bytes;
        self.clock += 1;
        let shelf = &mut self.shelves[class.index];
        shelf.blocks.push(block);
        shelf.block_bytes = class.bytes;
        shelf.last_used = self.clock;
        while self.cached > self.peak.saturating_mul(2).min(MOST_CACHED_BYTES) && self.evict() {}
    }

    /// Frees one block of the size that has gone unused longest, if there is any.
    fn evict(&mut self) -> bool {
        let stocked = self.shelves.iter_mut().filter(|shelf| !shelf.blocks.is_empty());
        let Some(shelf) = stocked.min_by_key(|shelf| shelf.last_used) else {
            return false;
        };
        shelf.blocks.pop();
        self.cached -= shelf.block_bytes;
        true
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
    fn a_size_class_wastes_at_most_a_quarter() {
        for len in (64..5000).chain([1 << 20, (1 << 20) + 1, isize::MAX as usize / 2]) {
            let class = SizeClass::holding(len);
            assert!(len <= class.bytes && class.bytes <= len + len / 4, "{len}");
            assert_eq!(SizeClass::holding(class.bytes).index, class.index);
            assert!(class.index < CLASSES);
        }
    }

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

    #[test]
    fn the_cache_reuses_blocks_and_drops_the_stalest() {
        let mut cache = Cache::new();
        let classes = [4096, 5120, 6144, 7168].map(SizeClass::holding);
        for class in classes {
            cache.count_in_use(class);
            cache.put(class, vec![0; class.bytes].into());
            assert!(cache.cached <= 2 * class.bytes);
        }
        assert!(cache.take(classes[0]).is_none());
        assert!(cache.take(classes[3]).is_some());
    }
}
