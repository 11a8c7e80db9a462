//! Finding the padding in sequences.

use super::{Layer, Mode};
use crate::engine::error::error;
use crate::engine::op::{Origin, compose};
use crate::engine::ops::require::require_like;
use crate::{DType, IntoTensor, Module, Tensor};
use crate::{cast, equal, expand_dims, logical_and, maximum, not_equal};
use crate::{reduce_any, reduce_sum, select};

/// Masks the steps whose features all have one value, and sets them to 0. The mask comes from
/// [`Layer::forward_masked`].
#[derive(Debug, Module)]
pub struct Masking {
    pub(crate) mask_value: f64,
}

impl Masking {
    /// A layer for sequences that are padded with `mask_value`.
    pub fn new(mask_value: f64) -> Self {
        Self { mask_value }
    }

    /// Applies the layer to `[batch, steps, features]`.
    #[track_caller]
    pub fn call(&self, x: impl IntoTensor) -> Tensor {
        compose("Masking", [x.into_tensor()], |[x]| {
            Ok(select(expand_dims(self.real_steps(&x), -1), x, 0))
        })
    }

    #[track_caller]
    fn real_steps(&self, x: &Tensor) -> Tensor {
        // NaN equals nothing, so padding with it is told by its differing from itself.
        let is_real = match self.mask_value.is_nan() {
            true => equal(x, x),
            false => not_equal(x, self.mask_value),
        };
        reduce_any(is_real, -1)
    }
}

impl Layer for Masking {
    #[track_caller]
    fn forward(&self, x: Tensor, _: Mode) -> Tensor {
        losing_mask(x.dtype())
    }

    #[track_caller]
    fn forward_masked(&self, x: Tensor, mask: Option<Tensor>, _: Mode) -> (Tensor, Option<Tensor>) {
        let mask = narrowed(mask, self.real_steps(&x));
        (self.call(x), Some(mask))
    }
}

/// What `forward` gives where it would drop a mask that later layers or the loss need.
#[track_caller]
pub(super) fn losing_mask(dtype: DType) -> Tensor {
    let cause = "`forward` would lose a mask, and the padding would count; call `forward_masked` and \
                 pass its mask on, or to drop the mask, take the first of its results";
    Tensor::failed(dtype, error!(Unsupported, "{cause}").at("Layer", [], Origin::caller()))
}

/// The steps that are real by a layer's `own` mask, and by the one that it was `given`.
#[track_caller]
pub(super) fn narrowed(given: Option<Tensor>, own: Tensor) -> Tensor {
    let Some(given) = given else { return own };
    compose("Masking", [own, given], |[own, given]| {
        Ok(logical_and(require_like(given, &own, "the mask")?, own))
    })
}

/// The mean of `x` over `axes`, where `mask` holds. The mean of nothing is 0.
pub(super) fn masked_mean(x: &Tensor, mask: &Tensor, axes: &[usize]) -> Tensor {
    let count = reduce_sum(cast(mask, x.dtype()), axes);
    reduce_sum(select(mask, x, 0), axes) / maximum(count, 1)
}
