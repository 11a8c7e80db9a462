//! When tapes record, and on which threads, for the whole process.

use std::cell::Cell;
use std::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError};

/// A count of the events of all tapes, such as a start or a pause.
pub(super) type Time = u64;
/// A thread's number, from 1. It is 0 until the thread needs one.
pub(super) type Thread = u32;

// Whatever hands a tensor to another thread also orders these, so they can be relaxed.
static NOW: AtomicU64 = AtomicU64::new(0);
/// When each tape that is recording started.
static STARTS: Mutex<Vec<Time>> = Mutex::new(Vec::new());
/// The length and the least of `STARTS`, to be read without its lock.
static COUNT: AtomicUsize = AtomicUsize::new(0);
static EARLIEST: AtomicU64 = AtomicU64::new(Time::MAX);

thread_local! {
    static THREAD: Cell<Thread> = const { Cell::new(0) };
    /// How many of the tapes that are recording are this thread's.
    static OWN_COUNT: Cell<usize> = const { Cell::new(0) };
}

pub(super) fn now() -> Time {
    NOW.load(Relaxed)
}

/// A time that is later than all so far.
pub(super) fn tick() -> Time {
    NOW.fetch_add(1, Relaxed) + 1
}

#[inline]
pub(super) fn this_thread() -> Thread {
    THREAD.get()
}

/// This thread's number, which it gets now if it has none.
pub(super) fn name_this_thread() -> Thread {
    static LAST: AtomicU32 = AtomicU32::new(0);
    while THREAD.get() == 0 {
        THREAD.set(LAST.fetch_add(1, Relaxed).wrapping_add(1));
    }
    THREAD.get()
}

#[inline]
pub(super) fn others_are_recording() -> bool {
    COUNT.load(Relaxed) > OWN_COUNT.get()
}

/// When the oldest tape that is still recording started.
pub(super) fn earliest_start() -> Time {
    EARLIEST.load(Relaxed)
}

/// Counts as a recording tape of this thread until it is dropped.
pub(super) struct Recording {
    pub(super) start: Time,
}

impl Recording {
    pub(super) fn start() -> Self {
        let start = tick();
        name_this_thread();
        OWN_COUNT.set(OWN_COUNT.get() + 1);
        change_starts(|starts| starts.push(start));
        Self { start }
    }
}

impl Drop for Recording {
    fn drop(&mut self) {
        change_starts(|starts| starts.retain(|&start| start != self.start));
        OWN_COUNT.set(OWN_COUNT.get() - 1);
    }
}

fn change_starts(change: impl FnOnce(&mut Vec<Time>)) {
    let mut starts = STARTS.lock().unwrap_or_else(PoisonError::into_inner);
    change(&mut starts);
    COUNT.store(starts.len(), Relaxed);
    EARLIEST.store(starts.iter().copied().min().unwrap_or(Time::MAX), Relaxed);
}
