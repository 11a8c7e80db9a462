//! What all metrics have in common.

use crate::Tensor;

/// A measure of predictions that follows from sums over the examples. So it is exact however the
/// examples are cut into batches, or shared among ranks.
pub trait Metric: Send + Sync {
    /// Its key in a history.
    fn name(&self) -> &str;

    /// The sums over one batch, as a vector of floats whose length is the same for every batch.
    ///
    /// Each example counts `weights` times, or once. Their shape is that of the first axes of
    /// `y_pred`: `[batch]`, or `[batch, steps]` for a weight at each step.
    fn sums(&self, y_true: Tensor, y_pred: Tensor, weights: Option<Tensor>) -> Tensor;

    /// The measure, given the [`sums`](Self::sums) of all batches added up.
    fn result(&self, sums: &[f64]) -> f64;
}
