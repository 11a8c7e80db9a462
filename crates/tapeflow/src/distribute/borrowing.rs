//! Keeping borrowed rows out of the variables that the ranks sum or average.
//!
//! A rank that has no rows takes its step on borrowed ones. Its updates to those variables are left
//! out until it gets its next batch, or until the ranks combine their variables to read or to save
//! them.

use std::cell::{Cell, RefCell};

use crate::engine::tensor::{Id, IdMap};
use crate::engine::variable::Change;
use crate::{Aggregation, Variable};

#[derive(Clone, Copy, Default, PartialEq)]
enum Rows {
    #[default]
    Own,
    Borrowed,
    /// The gradients of the step on borrowed rows have been averaged. Updates of metrics may still
    /// follow, but an assignment no longer comes from those rows: it is the program's own, such as
    /// a reset.
    Spent,
}

/// Whose rows a rank is working on.
#[derive(Default)]
pub(super) struct Borrowing {
    rows: Cell<Rows>,
    /// For each averaged variable that this rank has tried to change, whether a change has ever
    /// counted.
    has_counted: RefCell<IdMap<bool>>,
}

impl Borrowing {
    pub(super) fn note_batch(&self, is_borrowed: bool) {
        self.rows.set(if is_borrowed { Rows::Borrowed } else { Rows::Own });
    }

    pub(super) fn note_average(&self) {
        if self.rows.get() == Rows::Borrowed {
            self.rows.set(Rows::Spent);
        }
    }

    /// Whether `change`, if it is made now, comes from borrowed rows.
    pub(super) fn is_borrowed(&self, change: Change) -> bool {
        match self.rows.get() {
            Rows::Own => false,
            Rows::Borrowed => true,
            Rows::Spent => change == Change::Update,
        }
    }

    /// Whether this rank is to skip a change to its copy of `variable`, which is synchronized on
    /// read.
    pub(super) fn skips(&self, variable: &Variable, change: Change) -> bool {
        match variable.aggregation() {
            // A reset must reach every part of a sum.
            Aggregation::Sum => change == Change::Update && self.is_borrowed(change),
            Aggregation::Mean => {
                let skips = self.is_borrowed(change);
                *self.has_counted.borrow_mut().entry(variable.id()).or_default() |= !skips;
                skips
            }
            _ => false,
        }
    }

    /// Whether every change to this averaged variable was skipped, so that this rank's copy must
    /// stay out of the mean.
    pub(super) fn is_starved(&self, variable: Id) -> bool {
        self.has_counted.borrow().get(&variable) == Some(&false)
    }
}
