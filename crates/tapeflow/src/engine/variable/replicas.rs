//! What a variable means when each rank of a job has a copy of it.

use std::any::Any;
use std::rc::Rc;

use super::Variable;
use crate::engine::context;
use crate::engine::error::ensure;
use crate::engine::graph::trace::is_tracing;
use crate::engine::op::{Op, Primitive, Several, apply_opaque};
use crate::engine::ops::specs;
use crate::{Result, Tensor, TensorSpec};

/// How the ranks' values for a variable are combined, as TensorFlow's `VariableAggregation`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Aggregation {
    /// Not at all. Each rank keeps what it assigns, and rank 0's value is saved.
    #[default]
    None,
    /// By their sum, as for a count.
    Sum,
    /// By their mean, as for a running statistic.
    Mean,
    /// By taking rank 0's value.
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
    /// Each rank updates and reads its own copy. The copies are aggregated by
    /// [`Strategy::read`](crate::distribute::Strategy::read), and when they are saved.
    OnRead,
}

impl Variable {
    fn aggregation_on_write(&self) -> Option<Aggregation> {
        let is_on_write =
            matches!(self.synchronization(), Synchronization::Auto | Synchronization::OnWrite);
        Some(self.aggregation()).filter(|&how| is_on_write && how != Aggregation::None)
    }

    pub(crate) fn aggregation_on_read(&self) -> Option<Aggregation> {
        Some(self.aggregation()).filter(|&how| {
            self.synchronization() == Synchronization::OnRead && how != Aggregation::None
        })
    }
}

/// How a variable is changed.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Change {
    Assignment,
    /// Any change that builds on the old value, such as `assign_add`.
    Update,
}

/// What a variable or a metric asks of the other ranks. `distribute` implements this, and puts it in the
/// context.
pub(crate) trait Replicas: Any {
    /// Combines each rank's `x` into the argument that all ranks use for `change`. `role` describes
    /// `x`, for the ranks to compare and for errors.
    fn aggregate(&self, how: Aggregation, change: Change, x: &Tensor, role: &str)
    -> Result<Tensor>;

    /// Whether this rank is to leave its own copy of `variable` as it is.
    fn skips(&self, variable: &Variable, change: Change) -> bool;

    /// Whether this rank's batch is borrowed from another, and so must stay out of a total.
    fn is_borrowing(&self) -> bool;

    /// The sum of the ranks' parts of a total, which ends any borrowing as reading a variable does.
    fn total(&self, part: &Tensor, role: &str) -> Result<Tensor>;
}

pub(crate) fn replicas() -> Option<Rc<dyn Replicas>> {
    context::held(|stacks| &stacks.replicas)
}

/// The argument that a `change` of `variable` by `operand` is to use. A trace includes the
/// aggregating op even with one rank, so that it stays right if it is called among several.
#[inline]
#[track_caller]
pub(super) fn aggregated(variable: &Variable, change: Change, operand: Tensor) -> Tensor {
    match variable.aggregation_on_write().filter(|_| is_tracing() || replicas().is_some()) {
        Some(how) => {
            let role = format!("an assignment to {:?}", variable.name());
            apply_opaque(Aggregate { how, change, role }, crate::stop_gradient(operand))
        }
        None => operand,
    }
}

#[inline]
pub(super) fn skips(variable: &Variable, change: Change) -> bool {
    variable.synchronization() == Synchronization::OnRead
        && replicas().is_some_and(|replicas| replicas.skips(variable, change))
}

/// Fails if changing a part of `variable` would make the ranks' copies differ.
pub(crate) fn check_local_update(variable: &Variable) -> Result<()> {
    let is_shared = variable.aggregation_on_write().is_some() && replicas().is_some();
    ensure!(
        !is_shared,
        Unsupported,
        "the variable {:?} is aggregated on write, so it can only be updated as a whole",
        variable.name()
    );
    Ok(())
}

/// Aggregates its input over whichever ranks there are when it runs.
#[derive(Debug)]
struct Aggregate {
    how: Aggregation,
    change: Change,
    role: String,
}

impl Op for Aggregate {
    fn name(&self) -> &'static str {
        "AllReduce"
    }

    fn infer(&self, inputs: &[Tensor]) -> Result<Several<TensorSpec>> {
        specs(inputs).map(|[x]| x.clone().into())
    }

    fn run(&self, inputs: &mut [Tensor], _: &[TensorSpec]) -> Result<Several<Tensor>> {
        let Some(replicas) = replicas() else { return Ok(inputs[0].clone().into()) };
        replicas.aggregate(self.how, self.change, &inputs[0], &self.role).map(Several::from)
    }

    fn has_effects(&self) -> bool {
        true
    }
}

impl Primitive for Aggregate {
    fn export(&self, inputs: &[Tensor], _: &[TensorSpec]) -> Result<Several<Tensor>> {
        Ok(crate::identity(&inputs[0]).into())
    }
}
