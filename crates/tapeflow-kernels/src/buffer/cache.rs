//! The cache that recycles memory.
//!
//! A training step frees and allocates the same sizes again and again. The system allocator hands
//! large blocks back to the kernel, and faulting them in again costs more than most ops.

use std::cell::{Cell, RefCell};
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::ALIGNMENT;

const CLASSES_PER_DOUBLING: usize = 4;
const CLASSES: usize = usize::BITS as usize * CLASSES_PER_DOUBLING;
const MOST_CACHED_BYTES: usize = 1 << 31;

type Block = Box<[u8]>;

thread_local! {
    /// By size class, the blocks that this thread has freed while it is [`hoarding`].
    static HOARD: RefCell<Option<Vec<Vec<Block>>>> = const { RefCell::new(None) };
    static TAKEN: Cell<usize> = const { Cell::new(0) };
}

/// A block that holds `len` bytes at any alignment.
pub(super) fn take(len: usize) -> Option<Block> {
    TAKEN.set(TAKEN.get().wrapping_add(len));
    let class = SizeClass::holding(len);
    let hoarded = HOARD.try_with(|hoard| hoard.borrow_mut().as_mut()?.get_mut(class.index)?.pop());
    if let Some(block) = hoarded.ok().flatten().or_else(|| cache().take(class)) {
        return Some(block);
    }
    let allocate = || bytemuck::try_zeroed_slice_box(class.bytes + ALIGNMENT - 1).ok();
    let block = allocate().or_else(|| {
        release_cached();
        allocate()
    })?;
    cache().count_in_use(class);
    Some(block)
}

/// Takes back what [`take`] gave for `len`.
pub(super) fn put(len: usize, block: Block) {
    let (class, mut block) = (SizeClass::holding(len), Some(block));
    let _ = HOARD.try_with(|hoard| {
        if let Some(shelves) = &mut *hoard.borrow_mut() {
            shelves.resize_with(shelves.len().max(class.index + 1), Vec::new);
            shelves[class.index].extend(block.take());
        }
    });
    if let Some(block) = block {
        cache().put(class, block);
    }
}

/// Runs `body` with the buffers that it frees kept for this thread, in whose caches they are.
pub fn hoarding<R>(body: impl FnOnce() -> R) -> R {
    struct GiveBack(Option<Vec<Vec<Block>>>);

    impl Drop for GiveBack {
        fn drop(&mut self) {
            let mut cache = cache();
            for block in HOARD.replace(self.0.take()).into_iter().flatten().flatten() {
                cache.put(SizeClass::holding(block.len() + 1 - ALIGNMENT), block);
            }
        }
    }

    let _give_back = GiveBack(HOARD.replace(Some(Vec::new())));
    body()
}

/// The bytes that this thread has ever asked for. It wraps around.
pub fn taken_by_thread() -> usize {
    TAKEN.get()
}

/// The bytes of all the buffers that are alive or hoarded.
pub fn in_use() -> usize {
    cache().in_use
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
    blocks: Vec<Block>,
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

    fn take(&mut self, class: SizeClass) -> Option<Block> {
        let block = self.shelves[class.index].blocks.pop()?;
        self.cached -= class.bytes;
        self.count_in_use(class);
        Some(block)
    }

    fn count_in_use(&mut self, class: SizeClass) {
        self.in_use += class.bytes;
        self.peak = self.peak.max(self.in_use);
    }

    fn put(&mut self, class: SizeClass, block: Block) {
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hoarding_thread_gets_its_own_blocks_back() {
        const LEN: usize = 77_777;
        hoarding(|| {
            let block = take(LEN).unwrap();
            let address = block.as_ptr();
            put(LEN, block);
            let other = std::thread::spawn(|| take(LEN).unwrap()).join().unwrap();
            assert_ne!(other.as_ptr(), address);
            let again = take(LEN).unwrap();
            assert_eq!(again.as_ptr(), address);
        });
    }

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
