//! The coefficient of determination.

use super::Metric;
use super::weights::{ratio, sums};
use crate::engine::device::on_host;
use crate::engine::error::ensure;
use crate::neural::labels::paired;
use crate::{DType, Tensor, cast, expand_dims, reduce_sum, reshape, square, stack};

/// The share of the truth's variance that the predictions explain, named `r2_score`. It is the mean
/// over the outputs along the last axis. An output whose truth is constant scores 1 if it is
/// predicted exactly, and otherwise 0.
#[derive(Debug, Clone, Default)]
pub struct R2Score {
    is_variance_weighted: bool,
}

impl R2Score {
    /// With all outputs counting alike.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets whether each output counts by the variance of its truth.
    pub fn variance_weighted(self, is_variance_weighted: bool) -> Self {
        Self { is_variance_weighted }
    }
}

impl Metric for R2Score {
    fn name(&self) -> &str {
        "r2_score"
    }

    /// For each output, the sums of 1, the truth, its square and the squared error.
    ///
    /// The variance is a difference of those, which loses every digit of an `f32` if the truth is
    /// far from 0. So they are `f64`, whatever the predictions are.
    fn sums(&self, y_true: Tensor, y_pred: Tensor, weights: Option<Tensor>) -> Tensor {
        sums("R2Score", (y_true, y_pred, weights), |y_true, y_pred, weights| {
            ensure!(y_pred.rank()? > 0, Shape, "a scalar has no examples");
            let y_pred = if y_pred.rank()? == 1 { expand_dims(y_pred, -1) } else { y_pred };
            let examples = Vec::from_iter(0..y_pred.rank()? - 1);
            on_host(|| {
                let [truth, y_pred] = paired(y_true, y_pred)?.map(|x| cast(x, DType::F64));
                let each = cast(weights.of_each(&truth)?, DType::F64);
                let (errors, truth) = (weights.hide(y_pred - &truth)?, weights.hide(truth)?);
                let terms =
                    [each.clone(), &each * &truth, &each * square(truth), each * square(errors)];
                Ok(reshape(stack(terms.map(|x| reduce_sum(x, examples.clone())), -1), [-1]))
            })
        })
    }

    fn result(&self, sums: &[f64]) -> f64 {
        let (mut total, mut weights) = (0.0, 0.0);
        for &[count, sum, squares, errors] in sums.as_chunks().0 {
            let spread = squares - sum * ratio(sum, count);
            // What rounding leaves of a constant's spread is no variance.
            let is_constant = spread <= squares * 16.0 * f64::EPSILON;
            let score = match is_constant {
                true if errors.is_nan() => errors,
                true => f64::from(errors == 0.0 && count > 0.0),
                false => 1.0 - errors / spread,
            };
            let weight = if self.is_variance_weighted { spread.max(0.0) } else { 1.0 };
            total += score * weight;
            weights += weight;
        }
        ratio(total, weights)
    }
}
