//! Each thread's scratch space.

use std::cell::RefCell;

use bytemuck::Pod;

use super::cache::ALIGNMENT;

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
