//! Losses of which only some count.

use crate::engine::ops::cast::in_full_precision;
use crate::math::divide_no_nan;
use crate::{DType, Tensor, cast, ones, reduce_sum, select};

/// Losses of which only some count, as where a class is ignored.
#[derive(Debug, Clone)]
pub struct Masked {
    /// The losses, which are 0 where they do not count.
    pub values: Tensor,
    /// Flags of the same shape, true where they count.
    pub mask: Tensor,
}

impl Masked {
    /// The mean of the losses that count, or 0 if none does.
    #[track_caller]
    pub fn mean(&self) -> Tensor {
        in_full_precision(self.values.clone(), |values| {
            let count = reduce_sum(cast(&self.mask, values.dtype()), ..);
            divide_no_nan(reduce_sum(select(&self.mask, values, 0), ..), count)
        })
    }
}

/// Losses that all count.
impl From<Tensor> for Masked {
    fn from(values: Tensor) -> Self {
        Self { mask: ones(values.dynamic_shape(), DType::Bool), values }
    }
}
