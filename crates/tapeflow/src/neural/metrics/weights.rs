//! How much each example counts.

use crate::engine::device::on_host;
use crate::engine::op::compose;
use crate::engine::ops::cast::cast_if_needed;
use crate::engine::ops::dims::product;
use crate::math::unsorted_segment_sum;
use crate::neural::labels::{converted, fitted, without_unit_axis};
use crate::{DType, Result, Tensor, broadcast_to, cast, expand_dims, not_equal, ones};
use crate::{reduce_sum, select, stack, zeros};

/// The weights of a batch, which belong to the first axes of whatever they weigh.
#[derive(Clone)]
pub(super) struct Weights {
    /// `None` if every example counts once.
    values: Option<Tensor>,
    /// That of the sums.
    pub(super) dtype: DType,
}

/// The sums that `formula` makes of the truth, the prediction and the weights. Its errors carry the
/// metric's `name`.
#[track_caller]
pub(super) fn sums(
    name: &'static str,
    (y_true, y_pred, weights): (Tensor, Tensor, Option<Tensor>),
    formula: impl FnOnce(Tensor, Tensor, Weights) -> Result<Tensor>,
) -> Tensor {
    let dtype = if y_pred.dtype() == DType::F64 { DType::F64 } else { DType::F32 };
    compose(name, [y_pred, y_true], |[y_pred, y_true]| {
        let values = weights.map(|weights| converted(weights, dtype));
        formula(y_true, y_pred, Weights { values, dtype })
    })
}

/// `part / whole`, or 0 where there is nothing to measure, as in Keras.
pub(super) fn ratio(part: f64, whole: f64) -> f64 {
    if whole == 0.0 { 0.0 } else { part / whole }
}

/// The mean that follows from [`Weights::total_and_count`].
pub(super) fn mean(sums: &[f64]) -> f64 {
    if let &[total, count] = sums { ratio(total, count) } else { f64::NAN }
}

impl Weights {
    /// The weights with the rank of `x`, to which they broadcast.
    fn against(&self, x: &Tensor) -> Result<Option<Tensor>> {
        let Some(values) = &self.values else { return Ok(None) };
        let values = without_unit_axis(values)?;
        let shared = values.rank()?.min(x.rank()?);
        let values = fitted(values, &x.dynamic_shape()[..shared], "the weights")?;
        Ok(Some((shared..x.rank()?).fold(values, |values, _| expand_dims(values, -1))))
    }

    /// The weight of each element of `x`.
    pub(super) fn of_each(&self, x: &Tensor) -> Result<Tensor> {
        Ok(match self.against(x)? {
            Some(values) => broadcast_to(values, x.dynamic_shape()),
            None => ones(x.dynamic_shape(), self.dtype),
        })
    }

    /// `x` with 0 in place of what does not count, which may be a NaN or no valid label.
    pub(super) fn hide(&self, x: Tensor) -> Result<Tensor> {
        let Some(values) = self.against(&x)? else { return Ok(x) };
        Ok(select(not_equal(values, 0), &x, zeros([0; 0], x.dtype())))
    }

    /// These weights, with 0 wherever `counts` is false.
    pub(super) fn masked(&self, counts: Tensor) -> Result<Self> {
        let values = match self.against(&counts)? {
            Some(values) => select(counts, values, 0),
            None => cast(counts, self.dtype),
        };
        Ok(Self { values: Some(values), ..*self })
    }

    /// The weighted sum of `values`, and the sum of their weights.
    pub(super) fn total_and_count(&self, values: Tensor) -> Result<Tensor> {
        let values = cast_if_needed(values, self.dtype);
        if self.values.is_none() {
            let count = product(&*values.dynamic_shape()).to_tensor(self.dtype);
            return Ok(stack([reduce_sum(values, ..), count], 0));
        }
        let weights = self.of_each(&values)?;
        Ok(stack([reduce_sum(self.hide(values)? * &weights, ..), reduce_sum(weights, ..)], 0))
    }

    /// The total weight of each number below `count` among `bins`. A negative one is left out.
    pub(super) fn histogram(&self, bins: Tensor, count: usize) -> Result<Tensor> {
        // The terms are added one by one, and in `f32` a count would stop growing at 2²⁴.
        on_host(|| {
            let weights = cast(self.of_each(&bins)?, DType::F64);
            Ok(cast(unsorted_segment_sum(weights, bins, count), self.dtype))
        })
    }
}
