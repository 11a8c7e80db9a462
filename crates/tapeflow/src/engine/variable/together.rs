//! Reading and replacing several variables in one atomic step.

use std::borrow::Cow;
use std::sync::MutexGuard;

use super::Variable;
use crate::engine::graph::require_group;
use crate::engine::graph::trace::is_tracing;
use crate::{Result, Tensor};

/// Calls `work` with the cell of each of `variables`, which may repeat, while all are locked.
fn with_cells<'a, T>(
    variables: impl IntoIterator<Item = &'a Variable>,
    mut work: impl FnMut(usize, &Variable, &mut Option<Tensor>) -> Result<T>,
) -> Result<Vec<T>> {
    let holders = variables.into_iter().map(Variable::holder).collect::<Result<Vec<Cow<_>>>>()?;
    // An update locks in the same order, so the two cannot deadlock.
    let mut distinct: Vec<&Variable> = holders.iter().map(AsRef::as_ref).collect();
    distinct.sort_unstable_by_key(|holder| holder.id());
    distinct.dedup();
    let mut cells: Vec<MutexGuard<_>> = distinct.iter().map(|holder| holder.lock()).collect();
    let mut each = |(index, holder): (usize, &Cow<Variable>)| {
        work(index, holder, &mut cells[distinct.partition_point(|other| other.id() < holder.id())])
    };
    holders.iter().enumerate().map(&mut each).collect()
}

impl Variable {
    /// The values of `variables` at one moment, so an optimizer's step has changed all of them or
    /// none.
    pub(crate) fn read_together<'a>(
        variables: impl IntoIterator<Item = &'a Self>,
    ) -> Result<Vec<Tensor>> {
        with_cells(variables, |_, holder, cell| {
            let mut value = cell.clone().ok_or_else(|| holder.uninitialized_error())?;
            value.renew_id();
            Ok(value)
        })
    }

    /// Gives each variable its value at one moment, or else fails and changes none.
    pub(crate) fn store_together(assignments: &[(Self, Tensor)]) -> Result<()> {
        let values = assignments.iter().map(|(variable, value)| variable.stored_form(value));
        let values = values.collect::<Result<Vec<_>>>()?;
        let variables = assignments.iter().map(|(variable, _)| variable);
        with_cells(variables, |index, _, cell| Ok(cell.replace(values[index].clone()))).map(drop)
    }

    /// As [`read_together`](Self::read_together), or in a trace one read of each. No tape is told.
    #[track_caller]
    pub(crate) fn snapshots(variables: &[Self]) -> Result<Vec<Tensor>> {
        if !is_tracing() {
            return Self::read_together(variables);
        }
        let values: Vec<_> = variables.iter().map(Self::snapshot).collect();
        values.iter().try_for_each(Tensor::check).map(|()| values)
    }

    /// As [`store_together`](Self::store_together), or in a trace one assignment to each.
    #[track_caller]
    pub(crate) fn assign_together(assignments: &[(Self, Tensor)]) -> Result<()> {
        if !is_tracing() {
            return Self::store_together(assignments);
        }
        require_group()?;
        assignments.iter().try_for_each(|(own, value)| own.traced_assign(value.clone()).map(drop))
    }

    /// Gives each [empty twin](Self::empty_twin) the value of the variable before it, if that has
    /// one. The two share the memory until either is updated.
    pub(crate) fn fill_twins<'a>(pairs: impl Iterator<Item = (&'a Self, &'a Self)>) -> Result<()> {
        let (originals, twins): (Vec<_>, Vec<_>) = pairs.unzip();
        let fill = |index: usize, _: &Self, cell: &mut Option<Tensor>| {
            twins[index].lock().clone_from(cell);
            Ok(())
        };
        with_cells(originals, fill).map(drop)
    }
}
