//! What all metrics have in common.

use crate::Tensor;

/// A measure of predictions that follows from sums over the examples. So it is exact however the
/// examples are cut into batches, or shared among ranks.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a metric",
    note = "pass one such as `metrics::Accuracy::new()`, or write `name`, `sums` and `result` in an \
            `impl Metric`"
)]
pub trait Metric: Send + Sync {
    /// Its key in a history.
    fn name(&self) -> &str;

    /// The sums over one batch, as a vector of floats whose length is the same for every batch.
    ///
    /// Each example counts `weights` times, or once. Their shape is that of the first axes of
    /// `y_pred`: `[batch]`, or `[batch, steps]` for a weight at each step. A place whose weight is
    /// 0 must add nothing, even if it holds a NaN or no valid label.
    #[track_caller]
    fn sums(&self, y_true: Tensor, y_pred: Tensor, weights: Option<Tensor>) -> Tensor;

    /// The measure, given the [`sums`](Self::sums) of all batches added up.
    fn result(&self, sums: &[f64]) -> f64;

    /// This metric under another name, as one of two of a kind needs.
    fn named(self, name: impl Into<String>) -> Named<Self>
    where
        Self: Sized,
    {
        Named { metric: self, name: name.into() }
    }
}

/// A metric under the name that [`Metric::named`] gave it.
#[derive(Debug, Clone)]
pub struct Named<M> {
    metric: M,
    name: String,
}

impl<M: Metric> Metric for Named<M> {
    fn name(&self) -> &str {
        &self.name
    }

    fn sums(&self, y_true: Tensor, y_pred: Tensor, weights: Option<Tensor>) -> Tensor {
        self.metric.sums(y_true, y_pred, weights)
    }

    fn result(&self, sums: &[f64]) -> f64 {
        self.metric.result(sums)
    }
}
