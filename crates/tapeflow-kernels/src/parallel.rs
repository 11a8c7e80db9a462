//! Cutting an output into pieces for the thread pool.

use std::ops::Range;
use std::sync::{Mutex, OnceLock, PoisonError};

use smallvec::SmallVec;

use crate::buffer::OutOfMemory;
use crate::threads;
pub(crate) use crate::threads::part;

/// The least work that repays a second thread. One unit is a cheap pass over one element.
const WORK_PER_TASK: usize = 16 * 1024;
/// More tasks than threads let a fast thread relieve one that was interrupted.
pub(crate) const TASKS_PER_THREAD: usize = 4;

/// How many tasks to cut `work` into.
pub(crate) fn task_count(work: usize) -> usize {
    let worthwhile = work / WORK_PER_TASK;
    if worthwhile < 2 {
        return 1;
    }
    match threads::count() {
        1 => 1,
        threads if worthwhile < threads => worthwhile,
        threads => threads * (worthwhile / threads / 4).clamp(1, TASKS_PER_THREAD),
    }
}

/// `0..len` in runs of `step`, of which the last may be shorter.
#[inline(always)]
pub(crate) fn runs(len: usize, step: usize) -> impl Iterator<Item = Range<usize>> {
    let starts = std::iter::successors(Some(0), move |start| Some(start + step));
    starts.take_while(move |&start| start < len).map(move |start| start..len.min(start + step))
}

/// The size of the fewest equal parts of `len` that are no longer than `most`.
#[inline(always)]
pub(crate) fn even_part(len: usize, most: usize) -> usize {
    if len <= most { len } else { len.div_ceil(len.div_ceil(most)) }
}

/// Something with rows that can be cut in two: a mutable slice, or several with the same rows.
pub(crate) trait Rows: Send + Sized {
    /// Splits off the first `taken` of its `rows` rows.
    fn split(self, taken: usize, rows: usize) -> (Self, Self);
}

impl<T: Send> Rows for &mut [T] {
    fn split(self, taken: usize, rows: usize) -> (Self, Self) {
        self.split_at_mut(self.len() / rows * taken)
    }
}

impl<T: Send> Rows for SmallVec<[&mut [T]; 2]> {
    fn split(self, taken: usize, rows: usize) -> (Self, Self) {
        self.into_iter().map(|each| Rows::split(each, taken, rows)).unzip()
    }
}

impl<A: Rows, B: Rows> Rows for (A, B) {
    fn split(self, taken: usize, rows: usize) -> (Self, Self) {
        let (a, b) = (self.0.split(taken, rows), self.1.split(taken, rows));
        ((a.0, b.0), (a.1, b.1))
    }
}

/// Calls `body` in parallel on runs of the `rows` rows of `out`, each with its range of rows.
pub(crate) fn for_rows<R: Rows>(
    out: R,
    rows: usize,
    work: usize,
    body: impl Fn(Range<usize>, R) + Sync,
) {
    in_tasks(out, rows, task_count(work), &body);
}

/// As [`for_rows`], with the number of tasks given.
fn in_tasks<R: Rows>(out: R, rows: usize, tasks: usize, body: &(dyn Fn(Range<usize>, R) + Sync)) {
    let tasks = tasks.min(rows);
    if tasks <= 1 {
        return if rows > 0 {
            body(0..rows, out)
        };
    }
    let mut pieces = SmallVec::<[_; 8]>::new();
    let mut rest = out;
    for task in 0..tasks {
        let range = part(rows, 1, task, tasks);
        let piece;
        (piece, rest) = rest.split(range.len(), rows - range.start);
        pieces.push(Mutex::new(Some((range, piece))));
    }
    threads::run(tasks, &|task| {
        let piece = pieces[task].lock().unwrap_or_else(PoisonError::into_inner).take();
        let (range, piece) = piece.expect("each task runs once");
        body(range, piece);
    });
}

type FallibleTask<'a, R> = dyn Fn(Range<usize>, R) -> Result<(), OutOfMemory> + Sync + 'a;

/// [`in_tasks`] for work that allocates.
pub(crate) fn try_in_tasks<R: Rows>(
    out: R,
    rows: usize,
    tasks: usize,
    body: &FallibleTask<R>,
) -> Result<(), OutOfMemory> {
    let failure = OnceLock::new();
    in_tasks(out, rows, tasks, &|range, out| {
        if let Err(error) = body(range, out) {
            failure.get_or_init(|| error);
        }
    });
    failure.into_inner().map_or(Ok(()), Err)
}
