//! What a variable means when each rank has a copy.

use super::collectives::{AllReduce, Source, reduce};
use super::world::World;
use super::{Change, Strategy};
use crate::error::ensure;
use crate::graph::trace::{is_tracing, isolated};
use crate::op::{apply, compose, try_compose};
use crate::{ErrorKind, Module, Result, Tensor, Variable};

/// How the ranks' values for a variable become one, as TensorFlow's `VariableAggregation`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Aggregation {
    /// They do not. Each rank keeps what it assigns, and rank 0's value is saved.
    #[default]
    None,
    /// By their sum, as for a count.
    Sum,
    /// By their mean, as for a running statistic.
    Mean,
    /// By taking that of rank 0.
    OnlyFirstReplica,
}

/// When a variable's [`Aggregation`] happens, as TensorFlow's `VariableSynchronization`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Synchronization {
    /// As [`OnWrite`](Self::OnWrite).
    #[default]
    Auto,
    /// Never.
    None,
    /// `assign`, `assign_add` and `assign_sub` are collectives that aggregate their argument, so
    /// the ranks always hold one value. An optimizer's step is not affected.
    OnWrite,
    /// Each rank updates and reads its own copy. They are aggregated by [`Strategy::read`], and
    /// when they are saved.
    OnRead,
}

impl Variable {
    fn aggregation_on_write(&self) -> Option<Aggregation> {
        let is_on_write =
            matches!(self.synchronization(), Synchronization::Auto | Synchronization::OnWrite);
        Some(self.aggregation()).filter(|&how| is_on_write && how != Aggregation::None)
    }

    fn aggregation_on_read(&self) -> Option<Aggregation> {
        Some(self.aggregation()).filter(|&how| {
            self.synchronization() == Synchronization::OnRead && how != Aggregation::None
        })
    }
}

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
    /// [on read](Synchronization::OnRead), this is a collective.
    #[track_caller]
    pub fn read(self, variable: &Variable) -> Tensor {
        compose("ReadVariable", [variable.snapshot()], |[value]| {
            Ok(match variable.aggregation_on_read().filter(|_| self.size > 1) {
                Some(how) => {
                    let role = format!("a read of {:?}", variable.name());
                    let source = Source::Variable(variable.id());
                    apply(AllReduce { how, among: Some(self), source, role }, value)
                }
                None => value,
            })
        })
    }
}

/// What a `change` of `variable` by `operand` is to use. A trace holds the op even for one rank,
/// so that it is right wherever it is called.
#[inline]
#[track_caller]
pub(crate) fn aggregated(variable: &Variable, change: Change, operand: Tensor) -> Tensor {
    match variable.aggregation_on_write().filter(|_| is_tracing() || World::current().is_some()) {
        Some(how) => {
            let role = format!("an assignment to {:?}", variable.name());
            let source = Source::Change(change);
            apply(AllReduce { how, among: None, source, role }, crate::stop_gradient(operand))
        }
        None => operand,
    }
}

/// Fails if changing a part of `variable` would set the ranks apart.
pub(crate) fn check_local_update(variable: &Variable) -> Result<()> {
    let is_shared = variable.aggregation_on_write().is_some() && World::current().is_some();
    ensure!(
        !is_shared,
        Unsupported,
        "the variable {:?} is aggregated on write, so it can only be updated as a whole",
        variable.name()
    );
    Ok(())
}

/// The values of `variables` at one moment, for the job as a whole.
pub(crate) fn values_to_save(variables: &[&Variable]) -> Result<Vec<Tensor>> {
    let values = Variable::read_together(variables.iter().copied())?;
    let Some(world) = World::current() else { return Ok(values) };
    let combined = |(variable, value): (&&Variable, Tensor)| match variable.aggregation_on_read() {
        Some(how) => {
            let role = format!("the saving of {:?}", variable.name());
            reduce(&world, how, Source::Variable(variable.id()), &value, &role)
        }
        None => Ok(value),
    };
    variables.iter().zip(values).map(combined).collect()
}

/// This rank's part of such a `value`. Rank 0 takes the whole of a sum, which is exact for any
/// number of ranks.
pub(crate) fn localized(variable: &Variable, value: Tensor) -> Tensor {
    let is_elsewhere =
        variable.aggregation_on_read() == Some(Aggregation::Sum) && !Strategy::current().is_chief();
    if is_elsewhere { isolated(|| crate::zeros_like(value)) } else { value }
}
