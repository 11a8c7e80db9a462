//! Scaling the loss of a `mixed_float16` model, whose small gradients would otherwise round to 0.

use tapeflow::distribute::{Reduction, Strategy};
use tapeflow::{self as tf, DType, Tensor, Variable};

use crate::arrays::is_finite;

/// The first scale is 2 to this power. This and the next constant are Keras's.
const FIRST_EXPONENT: usize = 15;
const UPDATES_PER_DOUBLING: usize = 2000;

/// The factor on the loss. A step whose gradients overflow is skipped, and halves it.
pub(super) struct LossScale(Variable);

impl LossScale {
    pub(super) fn new() -> tf::Result<Self> {
        Variable::builder(1f32).trainable(false).build().map(Self)
    }

    /// Sets the scale for a run that has taken `steps`, of which `updates` were not skipped. Since
    /// it follows from those, a checkpoint need not hold it.
    pub(super) fn set(&self, steps: usize, updates: usize) -> tf::Result<()> {
        let doublings = FIRST_EXPONENT + updates / UPDATES_PER_DOUBLING;
        let exponent = doublings.saturating_sub(steps.saturating_sub(updates));
        self.0.assign((exponent as f32).exp2())
    }

    /// The factor on the mean loss of a rank's `rows`. It counts their share of the batch, so that
    /// each row's gradient is as far from overflow as in one process.
    pub(super) fn factor(&self, rows: &Tensor, ranks: Strategy) -> Tensor {
        let rows = tf::cast(rows, DType::F32);
        let total = ranks.all_reduce(&rows, Reduction::Sum);
        // A rank with no rows has borrowed one.
        tf::maximum(rows, 1) / total * &self.0
    }

    /// Whether the step is to be skipped, for the gradients of any rank. At a scale of 1 it never
    /// is, so that a NaN of the model's own still ends the run.
    pub(super) fn has_overflowed(&self, gradients: &[Option<Tensor>], ranks: Strategy) -> Tensor {
        let are_finite = gradients.iter().flatten().map(|g| tf::reduce_all(is_finite(g), ..));
        let is_finite = are_finite.fold(tf::constant(true), tf::logical_and);
        let count =
            ranks.all_reduce(tf::cast(tf::logical_not(is_finite), DType::I32), Reduction::Sum);
        tf::logical_and(tf::greater(count, 0), tf::greater(&self.0, 1))
    }
}
