//! The activation that has weights.

use super::{Layer, WeightOptions, check_sizes};
use super::{forward_is_call, passes_masks_on, setters, weight_setters};
use crate::engine::op::compose;
use crate::engine::ops::require::require_broadcast;
use crate::engine::tensor::like;
use crate::neural::initializers::Initializer;
use crate::nn::relu;
use crate::{DType, IntoTensor, Module, Result, Tensor, Variable};

/// A ReLU whose slope below 0 is learned.
#[derive(Debug, Module)]
pub struct PReLU {
    alpha: Variable,
}

impl PReLU {
    /// A layer whose slopes have this shape, which broadcasts over each example. `[channels]` gives
    /// each channel one slope. Keras's is an example's shape, with 1 along the `shared_axes`.
    #[track_caller]
    pub fn new(shape: impl Into<Vec<usize>>) -> Result<Self> {
        Self::builder(shape).build()
    }

    /// As [`new`](Self::new), with options.
    pub fn builder(shape: impl Into<Vec<usize>>) -> PReLUBuilder {
        let alpha = WeightOptions::new(Initializer::Zeros);
        PReLUBuilder { dims: shape.into(), alpha, dtype: DType::F32 }
    }

    /// Applies the layer to a batch.
    #[track_caller]
    pub fn call(&self, x: impl IntoTensor) -> Tensor {
        compose("PReLU", [like(x, self.alpha.dtype()), self.alpha.value()], |[x, alpha]| {
            let shape = x.dynamic_shape();
            let alpha = require_broadcast(alpha, shape.get(1..).unwrap_or_default(), "the slopes")?;
            Ok(relu(&x) - relu(-x) * alpha)
        })
    }

    /// The slopes.
    pub fn alpha(&self) -> &Variable {
        &self.alpha
    }
}

impl Layer for PReLU {
    forward_is_call!();
    passes_masks_on!();
}

/// The options of a [`PReLU`] layer.
#[derive(Debug, Clone)]
#[must_use = "call `build` to make the layer"]
pub struct PReLUBuilder {
    dims: Vec<usize>,
    alpha: WeightOptions,
    dtype: DType,
}

impl PReLUBuilder {
    setters! {
        /// By default, `f32`.
        dtype: DType;
    }

    weight_setters! {
        /// By default, zeros.
        alpha: alpha_initializer, alpha_regularizer, alpha_constraint;
    }

    /// Makes the layer.
    #[track_caller]
    pub fn build(self) -> Result<PReLU> {
        check_sizes("PReLU", self.dims.iter().map(|&size| ("shape", size)))?;
        Ok(PReLU { alpha: self.alpha.build("alpha", &self.dims, self.dtype)? })
    }
}
