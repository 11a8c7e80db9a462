//! Reading and replacing several variables in one atomic step.

use std::borrow::Cow;
use std::sync::MutexGuard;

use super::Variable;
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
}
