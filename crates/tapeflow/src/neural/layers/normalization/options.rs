//! What the layers share that normalise, and then scale by `gamma` and shift by `beta`.

use crate::engine::op::try_compose;
use crate::engine::ops::normalize::check_epsilon;
use crate::neural::initializers::Initializer;
use crate::neural::layers::weights::OptionalWeight;
use crate::neural::layers::{WeightOptions, check_sizes};
use crate::{DType, Result};

#[derive(Debug, Clone)]
pub(super) struct Common {
    pub(super) epsilon: f64,
    pub(super) center: bool,
    pub(super) scale: bool,
    pub(super) gamma: WeightOptions,
    pub(super) beta: WeightOptions,
    pub(super) dtype: DType,
}

impl Common {
    pub(super) fn new() -> Self {
        let [gamma, beta] = [Initializer::Ones, Initializer::Zeros].map(WeightOptions::new);
        Self { epsilon: 1e-3, center: true, scale: true, gamma, beta, dtype: DType::F32 }
    }

    /// `gamma` and `beta` for `layer`, whose input's last axis has this name and size.
    #[track_caller]
    pub(super) fn build(
        &self,
        layer: &'static str,
        (axis, size): (&str, usize),
    ) -> Result<[OptionalWeight; 2]> {
        try_compose(layer, [], |[]| {
            check_sizes(layer, [(axis, size)]).and(check_epsilon(self.epsilon))?;
            let weight = |is_used, name, options: &WeightOptions, neutral| match is_used {
                true => options.build(name, &[size], self.dtype).map(OptionalWeight::present),
                false => OptionalWeight::absent(neutral, &[size], self.dtype),
            };
            let gamma = weight(self.scale, "gamma", &self.gamma, Initializer::Ones)?;
            Ok([gamma, weight(self.center, "beta", &self.beta, Initializer::Zeros)?])
        })
    }
}

/// Defines the setters of a builder's field `common`.
macro_rules! common_setters {
    () => {
        setters! {
            in common:
            /// Added to the variance. By default, 0.001.
            epsilon: f64;
            /// Whether the layer has the offset `beta`, as it has by default.
            center: bool;
            /// Whether the layer has the scale `gamma`, as it has by default.
            scale: bool;
            /// By default, `f32`. The statistics of a half-precision layer are `f32`.
            dtype: DType;
        }

        weight_setters! {
            /// By default, ones.
            common.gamma: gamma_initializer, gamma_regularizer, gamma_constraint;
            /// By default, zeros.
            common.beta: beta_initializer, beta_regularizer, beta_constraint;
        }
    };
}

/// Defines the accessors of a layer's `gamma` and `beta`.
macro_rules! gamma_and_beta {
    () => {
        /// The scale. Without the option `scale` it is ones, and no part of the layer.
        pub fn gamma(&self) -> &Variable {
            self.gamma.variable()
        }

        /// The offset. Without the option `center` it is zeros, and no part of the layer.
        pub fn beta(&self) -> &Variable {
            self.beta.variable()
        }
    };
}

pub(super) use {common_setters, gamma_and_beta};
