//! Keeping borrowed rows out of the variables that the ranks sum or average.
//!
//! A rank that has no rows takes its step on borrowed ones. Until it gets its next batch, or the
//! ranks combine their variables to read or to save them, its updates to those are left out.

use std::cell::{Cell, RefCell};

use super::world::World;
use super::{Aggregation, Synchronization};
use crate::op::{Op, Several};
use crate::tensor::{Id, IdMap, owned_specs};
use crate::{Result, Tensor, TensorSpec, Variable};

#[derive(Clone, Copy, PartialEq)]
enum Rows {
    Own,
    Borrowed,
    /// The step on borrowed rows has been averaged. Metrics may follow, but an assignment is now
    /// the program's own, such as a reset.
    Spent,
}

thread_local! {
    static ROWS: Cell<Rows> = const { Cell::new(Rows::Own) };
    /// The means that this rank has tried to change, and whether a change has ever counted.
    static IS_FED: RefCell<IdMap<bool>> = RefCell::default();
}

/// How a variable is changed.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Change {
    Assignment,
    /// By anything that builds on its value.
    Update,
}

pub(super) fn note_batch(is_borrowed: bool) {
    ROWS.set(if is_borrowed { Rows::Borrowed } else { Rows::Own });
}

pub(super) fn note_average() {
    if ROWS.get() == Rows::Borrowed {
        ROWS.set(Rows::Spent);
    }
}

/// Whether such a change, made now, comes from borrowed rows.
pub(super) fn is_borrowed(change: Change) -> bool {
    match ROWS.get() {
        Rows::Own => false,
        Rows::Borrowed => true,
        Rows::Spent => change == Change::Update,
    }
}

/// Whether this rank is to leave its own copy of `variable` as it is.
#[inline]
pub(crate) fn skips(variable: &Variable, change: Change) -> bool {
    if variable.synchronization() != Synchronization::OnRead || World::current().is_none() {
        return false;
    }
    match variable.aggregation() {
        // A reset must reach every part of a sum.
        Aggregation::Sum => change == Change::Update && is_borrowed(change),
        Aggregation::Mean => {
            let skips = is_borrowed(change);
            IS_FED.with_borrow_mut(|is_fed| *is_fed.entry(variable.id()).or_default() |= !skips);
            skips
        }
        _ => false,
    }
}

/// Whether every change to this mean was left out, so that this rank's copy says nothing.
pub(super) fn is_starved(variable: Id) -> bool {
    IS_FED.with_borrow(|is_fed| is_fed.get(&variable) == Some(&false))
}

/// Passes a rank's count of rows on, and notes whether it is 0.
#[derive(Debug)]
pub(super) struct CountRows;

impl Op for CountRows {
    fn name(&self) -> &'static str {
        "CountRows"
    }

    fn infer(&self, inputs: &[Tensor]) -> Result<Several<TensorSpec>> {
        owned_specs(inputs)
    }

    fn run(&self, inputs: &mut [Tensor], _: &[TensorSpec]) -> Result<Several<Tensor>> {
        note_batch(crate::ops::convert(&inputs[0], crate::DType::I64)?.scalar::<i64>()? == 0);
        Ok(inputs[0].clone().into())
    }

    fn only_manages(&self) -> bool {
        true
    }

    fn has_effects(&self) -> bool {
        true
    }

    fn spell(&self, inputs: &[Tensor], _: &[TensorSpec]) -> Result<Several<Tensor>> {
        Ok(crate::identity(&inputs[0]).into())
    }
}
