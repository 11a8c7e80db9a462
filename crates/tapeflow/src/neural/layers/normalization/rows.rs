//! Normalising each row alone.

use super::options::{Common, common_setters, gamma_and_beta};
use crate::engine::op::{compose, try_compose};
use crate::engine::ops::cast::compose_in_full_precision;
use crate::engine::ops::normalize::check_epsilon;
use crate::engine::ops::statistics::over_root_mean_square;
use crate::engine::tensor::like;
use crate::neural::initializers::Initializer;
use crate::neural::layers::weights::{OptionalWeight, sizes_of};
use crate::neural::layers::{Layer, WeightOptions, axis_len, check_sizes, require_features};
use crate::neural::layers::{forward_is_call, passes_masks_on, setters, weight_setters};
use crate::nn::layer_norm;
use crate::{DType, IntoTensor, Module, Result, Tensor, Variable};

/// Normalises each row, along the last axis, and then scales and shifts it by learned weights.
#[doc(alias = "LayerNormalization")]
#[derive(Debug, Module)]
pub struct LayerNorm {
    pub(crate) gamma: OptionalWeight,
    pub(crate) beta: OptionalWeight,
    pub(crate) epsilon: f64,
}

impl LayerNorm {
    /// A layer for rows of `features` elements.
    #[track_caller]
    pub fn new(features: usize) -> Result<Self> {
        Self::builder(features).build()
    }

    /// As [`new`](Self::new), with options.
    pub fn builder(features: usize) -> LayerNormBuilder {
        LayerNormBuilder { features, common: Common::new() }
    }

    /// A layer that starts from this scale and this offset, and adds `epsilon` to the variance.
    #[track_caller]
    pub fn from_weights(gamma: Tensor, beta: Tensor, epsilon: f64) -> Result<Self> {
        try_compose("LayerNorm", [gamma, beta], |[gamma, beta]| {
            let [features] = sizes_of(&gamma, "a scale of shape [features]")?;
            let builder = Self::builder(features).epsilon(epsilon).dtype(gamma.dtype());
            let [gamma, beta] = [gamma, beta].map(Initializer::Value);
            builder.gamma_initializer(gamma).beta_initializer(beta).build()
        })
    }

    /// Applies the layer.
    #[track_caller]
    pub fn call(&self, x: impl IntoTensor) -> Tensor {
        compose("LayerNorm", [like(x, self.gamma().dtype())], |[x]| {
            let x = require_features(x, axis_len(self.gamma(), 0), "the input")?;
            Ok(layer_norm(x, self.gamma.value(), self.beta.value(), self.epsilon))
        })
    }

    gamma_and_beta!();
}

impl Layer for LayerNorm {
    forward_is_call!();
    passes_masks_on!();
}

/// The options of a [`LayerNorm`] layer.
#[derive(Debug, Clone)]
#[must_use = "call `build` to make the layer"]
pub struct LayerNormBuilder {
    features: usize,
    common: Common,
}

impl LayerNormBuilder {
    common_setters!();

    /// Makes the layer.
    #[track_caller]
    pub fn build(self) -> Result<LayerNorm> {
        let [gamma, beta] = self.common.build("LayerNorm", ("features", self.features))?;
        Ok(LayerNorm { gamma, beta, epsilon: self.common.epsilon })
    }
}

/// Divides each row, along the last axis, by its root mean square, and then scales it by learned
/// weights.
#[doc(alias = "RMSNormalization")]
#[derive(Debug, Module)]
pub struct RmsNorm {
    scale: Variable,
    pub(crate) epsilon: f64,
}

impl RmsNorm {
    /// A layer for rows of `features` elements.
    #[track_caller]
    pub fn new(features: usize) -> Result<Self> {
        Self::builder(features).build()
    }

    /// As [`new`](Self::new), with options.
    pub fn builder(features: usize) -> RmsNormBuilder {
        let scale = WeightOptions::new(Initializer::Ones);
        RmsNormBuilder { features, epsilon: 1e-6, scale, dtype: DType::F32 }
    }

    /// A layer that starts from this scale, and adds `epsilon` to the mean square.
    #[track_caller]
    pub fn from_weights(scale: Tensor, epsilon: f64) -> Result<Self> {
        try_compose("RmsNorm", [scale], |[scale]| {
            let [features] = sizes_of(&scale, "a scale of shape [features]")?;
            let builder = Self::builder(features).epsilon(epsilon).dtype(scale.dtype());
            builder.scale_initializer(Initializer::Value(scale)).build()
        })
    }

    /// Applies the layer.
    #[track_caller]
    pub fn call(&self, x: impl IntoTensor) -> Tensor {
        let inputs = [like(x, self.scale.dtype()), self.scale.value()];
        compose_in_full_precision("RmsNorm", inputs, |[x, scale]| {
            let x = require_features(x, axis_len(&self.scale, 0), "the input")?;
            Ok(over_root_mean_square(x, self.epsilon) * scale)
        })
    }

    /// The scale, `[features]`.
    pub fn scale(&self) -> &Variable {
        &self.scale
    }
}

impl Layer for RmsNorm {
    forward_is_call!();
    passes_masks_on!();
}

/// The options of an [`RmsNorm`] layer.
#[derive(Debug, Clone)]
#[must_use = "call `build` to make the layer"]
pub struct RmsNormBuilder {
    features: usize,
    epsilon: f64,
    scale: WeightOptions,
    dtype: DType,
}

impl RmsNormBuilder {
    setters! {
        /// Added to the mean square. By default, 0.000001.
        epsilon: f64;
        /// By default, `f32`.
        dtype: DType;
    }

    weight_setters! {
        /// By default, ones.
        scale: scale_initializer, scale_regularizer, scale_constraint;
    }

    /// Makes the layer.
    #[track_caller]
    pub fn build(self) -> Result<RmsNorm> {
        let Self { features, epsilon, scale, dtype } = self;
        try_compose("RmsNorm", [], |[]| {
            check_sizes("RmsNorm", [("features", features)]).and(check_epsilon(epsilon))?;
            Ok(RmsNorm { scale: scale.build("scale", &[features], dtype)?, epsilon })
        })
    }
}
