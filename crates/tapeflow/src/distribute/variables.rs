//! What a variable means when each rank has a copy.

use super::collectives::{AllReduce, Contribution, reduce};
use super::strategy::Strategy;
use super::world::World;
use crate::engine::error::ensure;
use crate::engine::graph::trace::{is_tracing, isolated};
use crate::engine::op::{apply_opaque, compose, try_compose};
use crate::engine::variable::{Change, Replicas};
use crate::{Aggregation, ErrorKind, Module, Result, Tensor, Variable};

impl Strategy {
    /// Gives every rank the values that rank 0 has for the variables of `module`. A collective.
    /// A sum that is synchronized on read is left alone, since each rank holds a part of it. A
    /// graph's variables are broadcast in [`Session::scope`](crate::Session::scope), once they are
    /// initialized.
    ///
    /// If the ranks' variables differ in number, path, shape or dtype, it fails on all of them,
    /// names the first that differs, and changes none.
    #[track_caller]
    pub fn broadcast(self, module: &impl Module) -> Result<()> {
        try_compose("Broadcast", [], |[]| {
            ensure!(!is_tracing(), InvalidArgument, "variables cannot be broadcast inside a trace");
            if self.size == 1 {
                return Ok(());
            }
            let (world, variables) = (World::of(self)?, module.named_variables());
            let line = |(path, variable): &(String, Variable)| {
                let value = variable.current().and_then(|value| Ok(value.spec()?.to_string()));
                format!("the variable {path:?} as {}", value.as_deref().unwrap_or("uninitialized"))
            };
            let purpose: Vec<_> =
                ["a broadcast".to_owned()].into_iter().chain(variables.iter().map(line)).collect();
            world.meet(&purpose, [0; 2])?;
            for (_, variable) in &variables {
                match variable.current() {
                    Ok(_) if variable.aggregation_on_read() == Some(Aggregation::Sum) => {}
                    Ok(value) => variable.store(&world.first(&value)?)?,
                    Err(error)
                        if error.kind() == ErrorKind::Uninitialized && !variable.trainable() => {}
                    Err(error) => return Err(error),
                }
            }
            Ok(())
        })
    }

    /// The value of `variable` for the job as a whole, as a constant. If it is synchronized
    /// [on read](crate::Synchronization::OnRead), this is a collective.
    #[track_caller]
    pub fn read(self, variable: &Variable) -> Tensor {
        compose("ReadVariable", [variable.snapshot()], |[value]| {
            Ok(match variable.aggregation_on_read().filter(|_| self.size > 1) {
                Some(how) => {
                    let role = format!("a read of {:?}", variable.name());
                    let contribution = Contribution::Variable(variable.id());
                    apply_opaque(AllReduce { how, among: self, contribution, role }, value)
                }
                None => value,
            })
        })
    }
}

impl Replicas for World {
    fn aggregate(
        &self,
        how: Aggregation,
        change: Change,
        x: &Tensor,
        role: &str,
    ) -> Result<Tensor> {
        reduce(self, how, Contribution::Change(change), x, role)
    }

    fn skips(&self, variable: &Variable, change: Change) -> bool {
        self.borrowing.skips(variable, change)
    }

    fn is_borrowing(&self) -> bool {
        self.borrowing.is_borrowed(Change::Update)
    }

    fn total(&self, part: &Tensor, role: &str) -> Result<Tensor> {
        self.borrowing.note_batch(false);
        reduce(self, Aggregation::Sum, Contribution::Program, part, role)
    }
}

/// The values of `variables` at one moment, for the job as a whole.
pub(crate) fn values_to_save(variables: &[&Variable]) -> Result<Vec<Tensor>> {
    let values = Variable::read_together(variables.iter().copied())?;
    let Some(world) = World::current() else { return Ok(values) };
    let combined = |(variable, value): (&&Variable, Tensor)| match variable.aggregation_on_read() {
        Some(how) => {
            let role = format!("the saving of {:?}", variable.name());
            reduce(&world, how, Contribution::Variable(variable.id()), &value, &role)
        }
        None => Ok(value),
    };
    variables.iter().zip(values).map(combined).collect()
}

/// Gives every rank the mean of the variables that each updates alone, such as batch statistics.
pub(crate) fn average_statistics(module: &impl Module) -> Result<()> {
    if World::current().is_none() {
        return Ok(());
    }
    let mut statistics = module.variables();
    statistics.retain(|variable| variable.aggregation_on_read() == Some(Aggregation::Mean));
    let means = values_to_save(&Vec::from_iter(&statistics))?;
    Variable::store_together(&Vec::from_iter(statistics.into_iter().zip(means)))
}

/// This rank's part of a saved `value` of `variable`. Rank 0 takes the whole of a sum and the
/// others take zeros, which is exact for any number of ranks.
pub(crate) fn localized(variable: &Variable, value: Tensor) -> Tensor {
    let is_elsewhere =
        variable.aggregation_on_read() == Some(Aggregation::Sum) && !Strategy::current().is_chief();
    if is_elsewhere { isolated(|| crate::zeros_like(value)) } else { value }
}
