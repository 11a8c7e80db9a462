//! What the executors tell a profiler.

use std::cell::Cell;
use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use tapeflow_kernels::buffer;

use super::OpProfile;
use crate::device::{Placement, gpu};
use crate::op::{Op, Origin};
use crate::scoped;

/// Totals go on past this, but no more runs are kept.
const MOST_RUNS: usize = 200_000;

thread_local! {
    static RECORDER: Cell<Option<Recorder>> = const { Cell::new(None) };
    /// Whether there is one, which every op asks.
    static IS_PROFILING: Cell<bool> = const { Cell::new(false) };
    /// What the ops inside the one that is running have cost so far.
    static INNER: Cell<Cost> = const { Cell::new(Cost::NOTHING) };
    /// What became of the op that is ending, if it was given to a GPU.
    static PLACEMENT: Cell<Option<Placement>> = const { Cell::new(None) };
}

#[inline]
pub(crate) fn is_profiling() -> bool {
    IS_PROFILING.get()
}

pub(crate) fn note(placement: Placement) {
    PLACEMENT.set(Some(placement).filter(|_| is_profiling()));
}

fn bytes_taken() -> usize {
    buffer::taken_by_thread().wrapping_add(gpu::taken_by_thread())
}

#[derive(Clone, Copy)]
pub(super) struct Cost {
    pub(super) time: Duration,
    pub(super) bytes: usize,
}

impl Cost {
    const NOTHING: Self = Self { time: Duration::ZERO, bytes: 0 };
}

pub(super) struct Run {
    pub(super) name: &'static str,
    pub(super) origin: Origin,
    pub(super) thread: usize,
    pub(super) start: Duration,
    pub(super) whole: Cost,
    pub(super) in_use: usize,
}

#[derive(Default)]
pub(super) struct Record {
    pub(super) ops: BTreeMap<&'static str, OpProfile>,
    pub(super) runs: Vec<Run>,
    pub(super) peak_bytes: usize,
    threads: HashMap<ThreadId, usize>,
}

#[derive(Clone)]
pub(crate) struct Recorder {
    start: Instant,
    record: Arc<Mutex<Record>>,
}

impl Recorder {
    pub(super) fn new() -> Self {
        Self { start: Instant::now(), record: Arc::default() }
    }

    /// That of this thread, to be handed to the threads that work for it.
    pub(crate) fn current() -> Option<Self> {
        scoped::get(&RECORDER)
    }

    pub(crate) fn scope<R>(recorder: Option<&Self>, body: impl FnOnce() -> R) -> R {
        scoped::with(&IS_PROFILING, recorder.is_some(), || {
            scoped::with(&RECORDER, recorder.cloned(), body)
        })
    }

    pub(super) fn finish(self) -> Record {
        std::mem::take(&mut self.record())
    }

    fn record(&self) -> MutexGuard<'_, Record> {
        self.record.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Measures an op until it is dropped.
pub(crate) struct Timing {
    name: &'static str,
    origin: Origin,
    start: Instant,
    bytes_before: usize,
    /// The cost of the ops before this one, inside the one that encloses it.
    siblings: Cost,
}

impl Timing {
    #[inline]
    pub(crate) fn of(op: &dyn Op, origin: Origin) -> Option<Self> {
        is_profiling().then(|| Self {
            name: op.name(),
            origin,
            start: Instant::now(),
            bytes_before: bytes_taken(),
            siblings: INNER.replace(Cost::NOTHING),
        })
    }
}

impl Drop for Timing {
    #[cold]
    fn drop(&mut self) {
        let Self { name, origin, start, bytes_before, siblings } = *self;
        let whole = Cost { time: start.elapsed(), bytes: bytes_taken().wrapping_sub(bytes_before) };
        let inner = INNER.replace(Cost {
            time: siblings.time + whole.time,
            bytes: siblings.bytes.wrapping_add(whole.bytes),
        });
        let Some(recorder) = Recorder::current() else { return };
        let (mut record, in_use) = (recorder.record(), buffer::in_use());

        let op = record.ops.entry(name).or_insert(OpProfile { name, ..OpProfile::default() });
        op.calls += 1;
        match PLACEMENT.take() {
            Some(Placement::Gpu) => op.gpu_calls += 1,
            Some(Placement::Fallback) => op.fallbacks += 1,
            None => {}
        }
        op.time += whole.time.saturating_sub(inner.time);
        op.allocated_bytes =
            op.allocated_bytes.saturating_add(whole.bytes.wrapping_sub(inner.bytes));
        record.peak_bytes = record.peak_bytes.max(in_use);
        if record.runs.len() < MOST_RUNS {
            let next = record.threads.len();
            let thread = *record.threads.entry(thread::current().id()).or_insert(next);
            record.runs.push(Run {
                name,
                origin,
                thread,
                start: start - recorder.start,
                whole,
                in_use,
            });
        }
    }
}
