//! When tapes record, and on which threads, for the whole process.

use std::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError};

use crate::engine::context::{flag, flags};

/// A logical clock that ticks at each event of any tape, such as a start or a pause.
pub(super) type Time = u64;
/// A thread's number, from 1. It is 0 until the thread needs one.
pub(super) type Thread = u32;

// Handing a tensor to another thread synchronizes these atomics too, so they can be relaxed.
static NOW: AtomicU64 = AtomicU64::new(0);
/// When each tape that is recording started.
static STARTS: Mutex<Vec<Time>> = Mutex::new(Vec::new());
/// The length and the minimum of `STARTS`, to be read without its lock.
static COUNT: AtomicUsize = AtomicUsize::new(0);
static EARLIEST: AtomicU64 = AtomicU64::new(Time::MAX);

pub(crate) fn now() -> Time {
    NOW.load(Relaxed)
}

/// A time that is later than all so far.
pub(super) fn tick() -> Time {
    NOW.fetch_add(1, Relaxed) + 1
}

#[inline]
pub(super) fn this_thread() -> Thread {
    flag(|flags| &flags.number)
}

/// This thread's number, which it gets now if it has none.
pub(super) fn name_this_thread() -> Thread {
    static LAST: AtomicU32 = AtomicU32::new(0);
    while this_thread() == 0 {
        flags(|flags| flags.number.set(LAST.fetch_add(1, Relaxed).wrapping_add(1)));
    }
    this_thread()
}

#[inline]
pub(super) fn others_are_recording() -> bool {
    COUNT.load(Relaxed) > flag(|flags| &flags.tapes)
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
        flags(|flags| flags.tapes.update(|count| count + 1));
        change_starts(|starts| starts.push(start));
        Self { start }
    }
}

impl Drop for Recording {
    fn drop(&mut self) {
        change_starts(|starts| starts.retain(|&start| start != self.start));
        flags(|flags| flags.tapes.update(|count| count - 1));
    }
}

fn change_starts(change: impl FnOnce(&mut Vec<Time>)) {
    let mut starts = STARTS.lock().unwrap_or_else(PoisonError::into_inner);
    change(&mut starts);
    COUNT.store(starts.len(), Relaxed);
    EARLIEST.store(starts.iter().copied().min().unwrap_or(Time::MAX), Relaxed);
}
