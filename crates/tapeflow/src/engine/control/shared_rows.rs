//! The rows of a tensor array, which can be written in place though clones share them.
//!
//! Both closures of a `cond` need the array, so the one that writes has a clone while the original
//! is still alive. The original is seldom read again. So the write takes the rows for itself, and
//! leaves the original an undo record from which to rebuild them.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::engine::graph::trace::{is_tracing, isolated};
use crate::engine::op::apply_built_in;
use crate::engine::ops::scatter::{Merge, Scatter};
use crate::{Tensor, gather};

/// A clone that outlives this many writes is probably there to stay, so the next write copies the
/// rows.
const MAX_VERSIONS: usize = 16;

#[derive(Debug, Clone)]
pub(super) struct SharedRows(Arc<Version>);

#[derive(Debug)]
struct Version {
    state: Mutex<State>,
    /// Counts the live versions that have taken their rows from one another.
    family: Arc<()>,
}

#[derive(Debug)]
struct State {
    /// The rows, [without their elements](Tensor::without_elements) while there is an `undo`.
    rows: Tensor,
    undo: Option<Undo>,
}

/// How to rebuild a version: take the rows of `next`, and put `row` back at `index`.
#[derive(Debug)]
struct Undo {
    next: SharedRows,
    index: Tensor,
    row: Tensor,
}

impl SharedRows {
    pub(super) fn new(rows: Tensor) -> Self {
        Self::in_family(rows, Arc::default())
    }

    fn in_family(rows: Tensor, family: Arc<()>) -> Self {
        Self(Arc::new(Version { state: Mutex::new(State { rows, undo: None }), family }))
    }

    pub(super) fn tensor(&self) -> Tensor {
        self.whole().rows.clone()
    }

    /// The rows, which are then unshared unless there is a clone.
    pub(super) fn into_tensor(self) -> Tensor {
        self.tensor()
    }

    /// The version after `write`, which must put `value` at `index` of the rows.
    pub(super) fn written(
        self,
        index: Tensor,
        value: Tensor,
        write: impl FnOnce([Tensor; 3]) -> Tensor,
    ) -> Self {
        let family = &self.0.family;
        if Arc::strong_count(&self.0) > 1
            && Arc::strong_count(family) < MAX_VERSIONS
            && let mut state = self.whole()
            && let Some(row) = replaced_row(&state.rows, &index, &value)
        {
            let rows = write([state.rows.take_elements(), index.clone(), value]);
            let next = Self::in_family(rows, family.clone());
            state.undo = Some(Undo { next: next.clone(), index, row });
            return next;
        }
        Self::new(write([self.into_tensor(), index, value]))
    }

    /// Locks the state, with its rows rebuilt if a write has taken them.
    fn whole(&self) -> MutexGuard<'_, State> {
        let mut state = self.0.state.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(Undo { next, index, row }) = state.undo.take() {
            let inputs = [next.into_tensor(), index, row];
            let rows = isolated(|| apply_built_in(Scatter(Merge::Replace), inputs));
            state.rows = rows.in_place_of(&state.rows);
        }
        state
    }
}

/// The row at `index`, if the write of `value` there runs eagerly and cannot fail.
fn replaced_row(rows: &Tensor, index: &Tensor, value: &Tensor) -> Option<Tensor> {
    let is_eager = !is_tracing() && [rows, index, value].into_iter().all(Tensor::has_value);
    let row = (is_eager && index.rank().ok()? == 0).then(|| isolated(|| gather(rows, index, 0)))?;
    (row.spec().ok()? == value.spec().ok()?).then_some(row)
}
