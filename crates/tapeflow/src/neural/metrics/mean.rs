//! The mean of any function of the examples.

use std::fmt;

use super::Metric;
use super::weights::{mean, sums};
use crate::Tensor;
use crate::engine::error::ensure;
use crate::engine::ops::require::require_shape;
use crate::neural::losses::Masked;

/// The mean of what a function, such as a loss, gives for each example.
///
/// ```
/// use tapeflow::{losses, metrics};
///
/// let huber = metrics::Mean::new("huber", |y_true, y_pred| losses::huber(y_true, y_pred, 1.0));
/// ```
pub struct Mean {
    name: String,
    function: Box<dyn Fn(Tensor, Tensor) -> Masked + Send + Sync>,
}

impl Mean {
    /// `function` takes the truth and the prediction, and gives a tensor or a [`Masked`] whose
    /// first axis is the batch. It sees zeros in the places whose weight is 0.
    pub fn new<R: Into<Masked>>(
        name: impl Into<String>,
        function: impl Fn(Tensor, Tensor) -> R + Send + Sync + 'static,
    ) -> Self {
        let function = Box::new(move |y_true, y_pred| function(y_true, y_pred).into());
        Self { name: name.into(), function }
    }
}

impl Metric for Mean {
    fn name(&self) -> &str {
        &self.name
    }

    fn sums(&self, y_true: Tensor, y_pred: Tensor, weights: Option<Tensor>) -> Tensor {
        sums("Mean", (y_true, y_pred, weights), |y_true, y_pred, weights| {
            let batch = y_pred.dim(0);
            let Masked { values, mask } =
                (self.function)(weights.hide(y_true)?, weights.hide(y_pred)?);
            // One value for the whole batch would make the mean depend on how batches are cut.
            ensure!(
                values.rank()? > 0,
                Shape,
                "the function must give a value for each example, and not a scalar"
            );
            let mut shape = values.dynamic_shape();
            shape[0] = batch;
            let values = require_shape(values, &shape, "the function's values")?;
            weights.masked(mask)?.total_and_count(values)
        })
    }

    fn result(&self, sums: &[f64]) -> f64 {
        mean(sums)
    }
}

impl fmt::Debug for Mean {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Mean").field("name", &self.name).finish_non_exhaustive()
    }
}
