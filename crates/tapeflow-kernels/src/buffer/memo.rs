//! Copies of a buffer's contents in the forms that kernels want, such as packed weights.
//!
//! A kernel must give the same bits with a copy as without, since whether it gets one depends on
//! what else the process holds.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use super::cache::in_use;
use super::memory::{Memory, OutOfMemory};

/// A memo has room for a matrix and its transpose, and for a part of each.
const MAX_ENTRIES: usize = 4;
const MAX_BYTES: usize = 64 << 20;
/// The copies of buffers that never change take at most one part in this many of the memory in use,
/// unless they fit in the smallest budget. So a model that only runs is not held twice.
const BUDGET_PARTS: usize = 7;
const SMALLEST_BUDGET: usize = 2 << 20;

/// Which part of a buffer was read, and how.
pub(crate) type Key = (&'static str, [usize; 5]);

/// The copies of one buffer. Writing to the buffer clears them.
#[derive(Default)]
pub struct Memo {
    entries: Mutex<Vec<(Key, Weak<Memory>)>>,
    /// Whether the buffer was written after a kernel had asked for a copy, as a weight is in
    /// training. Its copies last only for a step, and are outside the budget.
    has_changed: bool,
}

/// Owns every copy, so that all can be given back at once.
struct Store {
    /// By their addresses, with the bytes that each takes of the budget.
    copies: BTreeMap<usize, (Arc<Memory>, usize)>,
    budgeted: usize,
}

static STORE: Mutex<Store> = Mutex::new(Store { copies: BTreeMap::new(), budgeted: 0 });

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(super) fn forget_all() {
    let mut store = lock(&STORE);
    store.budgeted = 0;
    store.copies.clear();
}

impl Memo {
    /// The `bytes` that `fill` writes for `key`. They are made when they are asked for the second
    /// time, since most buffers are read only once.
    pub(crate) fn recall(
        &self,
        key: Key,
        bytes: usize,
        fill: &dyn Fn(&mut Memory) -> Result<(), OutOfMemory>,
    ) -> Result<Option<Arc<Memory>>, OutOfMemory> {
        let mut entries = lock(&self.entries);
        let Some((_, made)) = entries.iter_mut().find(|(own, _)| *own == key) else {
            if entries.len() < MAX_ENTRIES && bytes <= MAX_BYTES {
                entries.push((key, Weak::new()));
            }
            return Ok(None);
        };
        if let Some(copy) = made.upgrade() {
            return Ok(Some(copy));
        }
        let charge = if self.has_changed { 0 } else { bytes };
        if charge > 0
            && lock(&STORE).budgeted + charge > SMALLEST_BUDGET.max(in_use() / BUDGET_PARTS)
        {
            return Ok(None);
        }
        let mut memory = Memory::new(bytes)?;
        fill(&mut memory)?;
        let (copy, mut store) = (Arc::new(memory), lock(&STORE));
        store.copies.insert(Arc::as_ptr(&copy).addr(), (copy.clone(), charge));
        store.budgeted += charge;
        *made = Arc::downgrade(&copy);
        Ok(Some(copy))
    }

    #[inline]
    pub(super) fn clear(&mut self) {
        let entries = self.entries.get_mut().unwrap_or_else(PoisonError::into_inner);
        if !entries.is_empty() {
            self.has_changed = true;
            forget(entries);
        }
    }
}

#[inline(never)]
fn forget(entries: &mut Vec<(Key, Weak<Memory>)>) {
    for (_, made) in entries.drain(..).filter(|(_, made)| made.strong_count() > 0) {
        let mut store = lock(&STORE);
        store.budgeted -=
            store.copies.remove(&made.as_ptr().addr()).map_or(0, |(_, charge)| charge);
    }
}

impl Drop for Memo {
    #[inline]
    fn drop(&mut self) {
        self.clear();
    }
}
