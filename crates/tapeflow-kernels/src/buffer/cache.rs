//! The cache that recycles memory.
//!
//! A training step frees and allocates the same sizes again and again. The system allocator hands
//! large blocks back to the kernel, and faulting them in again costs more than most ops.

use std::cell::{Cell, RefCell};
use std::sync::{Mutex, MutexGuard, PoisonError};

/// The size of a cache line, and of the widest vector.
pub(super) const ALIGNMENT: usize = 64;
const CLASSES_PER_DOUBLING: usize = 4;
const CLASSES: usize = usize::BITS as usize * CLASSES_PER_DOUBLING;
const MAX_CACHED_BYTES: usize = 1 << 31;

type Block = Box<[u8]>;

thread_local! {
    /// By size class, the blocks that this thread has freed within [`with_local_cache`].
    static LOCAL: RefCell<Option<Vec<Vec<Block>>>> = const { RefCell::new(None) };
    static TAKEN: Cell<usize> = const { Cell::new(0) };
}

/// A block with room for `len` bytes after its first aligned address.
pub(super) fn take(len: usize) -> Option<Block> {
    TAKEN.set(TAKEN.get().wrapping_add(len));
    let class = SizeClass::holding(len);
    let own = LOCAL.try_with(|local| local.borrow_mut().as_mut()?.get_mut(class.index)?.pop());
    if let Some(block) = own.ok().flatten().or_else(|| cache().take(class)) {
        return Some(block);
    }
    let allocate = || bytemuck::try_zeroed_slice_box(class.bytes + ALIGNMENT - 1).ok();
    let block = allocate().or_else(|| {
        release_free();
        allocate()
    })?;
    cache().count_in_use(class);
    Some(block)
}

/// Takes back what [`take`] gave for `len`.
pub(super) fn put(len: usize, block: Block) {
    let (class, mut block) = (SizeClass::holding(len), Some(block));
    let _ = LOCAL.try_with(|local| {
        if let Some(lists) = &mut *local.borrow_mut() {
            lists.resize_with(lists.len().max(class.index + 1), Vec::new);
            lists[class.index].extend(block.take());
        }
    });
    if let Some(block) = block {
        cache().put(class, block);
    }
}

/// Counts as in use `len` bytes that the caller allocated. They never enter the cache, and so do
/// not raise its limit.
pub(super) fn count_adopted(len: usize) {
    TAKEN.set(TAKEN.get().wrapping_add(len));
    cache().adopted += len;
}

/// Undoes [`count_adopted`].
pub(super) fn count_freed(len: usize) {
    cache().adopted -= len;
}

/// Runs `body`, and keeps the buffers that it frees for this thread alone. They are likely to be
/// in this core's caches still.
pub fn with_local_cache<R>(body: impl FnOnce() -> R) -> R {
    struct GiveBack(Option<Vec<Vec<Block>>>);

    impl Drop for GiveBack {
        fn drop(&mut self) {
            let mut cache = cache();
            for block in LOCAL.replace(self.0.take()).into_iter().flatten().flatten() {
                cache.put(SizeClass::holding(block.len() + 1 - ALIGNMENT), block);
            }
        }
    }

    let _give_back = GiveBack(LOCAL.replace(Some(Vec::new())));
    body()
}

/// The bytes that this thread has ever asked for. It wraps around.
pub fn taken_by_thread() -> usize {
    TAKEN.get()
}

/// The bytes of all the buffers that are alive, or in a thread's local cache.
pub fn in_use() -> usize {
    let cache = cache();
    cache.in_use + cache.adopted
}

/// Returns every cached buffer to the system allocator.
pub(super) fn release_free() {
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

struct FreeList {
    blocks: Vec<Block>,
    block_bytes: usize,
    last_used: u64,
}

/// The cache holds at most twice what was ever in use at once. So it grows with the program's
/// needs, and not with the variety of its shapes.
struct Cache {
    lists: [FreeList; CLASSES],
    cached: usize,
    in_use: usize,
    adopted: usize,
    peak: usize,
    clock: u64,
}

fn cache() -> MutexGuard<'static, Cache> {
    static CACHE: Mutex<Cache> = Mutex::new(Cache::new());
    CACHE.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Cache {
    const fn new() -> Self {
        const EMPTY: FreeList = FreeList { blocks: Vec::new(), block_bytes: 0, last_used: 0 };
        Self { lists: [EMPTY; CLASSES], cached: 0, in_use: 0, adopted: 0, peak: 0, clock: 0 }
    }

    fn take(&mut self, class: SizeClass) -> Option<Block> {
        let block = self.lists[class.index].blocks.pop()?;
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
        let list = &mut self.lists[class.index];
        list.blocks.push(block);
        list.block_bytes = class.bytes;
        list.last_used = self.clock;
        while self.cached > self.peak.saturating_mul(2).min(MAX_CACHED_BYTES) && self.evict() {}
    }

    /// Frees one block of the size that has gone unused longest, if there is any.
    fn evict(&mut self) -> bool {
        let filled = self.lists.iter_mut().filter(|list| !list.blocks.is_empty());
        let Some(list) = filled.min_by_key(|list| list.last_used) else {
            return false;
        };
        list.blocks.pop();
        self.cached -= list.block_bytes;
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_thread_with_a_local_cache_gets_its_own_blocks_back() {
        const LEN: usize = 77_777;
        with_local_cache(|| {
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
