use super::{axis_len, check_sizes, require_features, setters, weight};
use crate::engine::error::ensure;
use crate::engine::graph::with_effects;
use crate::engine::op::{compose, try_compose};
use crate::engine::ops::cast::{cast_if_needed, widen};
use crate::engine::ops::normalize::{check_epsilon, count_per_channel, require_statistics};
use crate::engine::ops::statistics::Moments;
use crate::engine::tensor::{like, sizes_agree};
use crate::neural::initializers::Initializer;
use crate::nn::{batch_normalization, layer_norm};
use crate::reshape;
use crate::{Aggregation, DType, IntoTensor, Module, Result, Synchronization, Tensor, Variable};

const KERAS_EPSILON: f64 = 1e-3;

/// Normalises each row, along the last axis, and then scales and shifts it by learned weights.
#[derive(Debug, Module)]
pub struct LayerNorm {
    gamma: Variable,
    beta: Variable,
    epsilon: f64,
}

impl LayerNorm {
    /// A layer for rows of `features` elements.
    #[track_caller]
    pub fn new(features: usize) -> Result<Self> {
        Self::builder(features).build()
    }

    /// As [`new`](Self::new), with options.
    pub fn builder(features: usize) -> LayerNormBuilder {
        LayerNormBuilder { features, epsilon: KERAS_EPSILON, dtype: DType::F32 }
    }

    /// Applies the layer.
    #[track_caller]
    pub fn call(&self, x: impl IntoTensor) -> Tensor {
        compose("LayerNorm", [like(x, self.gamma.dtype())], |[x]| {
            let x = require_features(x, axis_len(&self.gamma, 0), "the input")?;
            Ok(layer_norm(x, &self.gamma, &self.beta, self.epsilon))
        })
    }

    /// The scale, which starts as ones.
    pub fn gamma(&self) -> &Variable {
        &self.gamma
    }

    /// The offset, which starts as zeros.
    pub fn beta(&self) -> &Variable {
        &self.beta
    }
}

/// The options of a [`LayerNorm`] layer.
#[derive(Debug, Clone)]
#[must_use = "call `build` to make the layer"]
pub struct LayerNormBuilder {
    features: usize,
    epsilon: f64,
    dtype: DType,
}

impl LayerNormBuilder {
    setters! {
        /// Added to the variance. By default, 0.001.
        epsilon: f64;
        /// By default, `f32`.
        dtype: DType;
    }

    /// Makes the layer.
    #[track_caller]
    pub fn build(self) -> Result<LayerNorm> {
        check_sizes("LayerNorm", [("features", self.features)])?;
        try_compose("LayerNorm", [], |[]| check_epsilon(self.epsilon))?;
        Ok(LayerNorm {
            gamma: weight("gamma", &Initializer::Ones, &[self.features], self.dtype)?,
            beta: weight("beta", &Initializer::Zeros, &[self.features], self.dtype)?,
            epsilon: self.epsilon,
        })
    }
}

/// Normalises each channel, on the last axis, and then scales and shifts it by learned weights.
///
/// In training it uses the batch's mean and biased variance, and moves its running statistics
/// towards them. Otherwise it uses the running statistics. Among [several ranks](crate::distribute)
/// each does so with its own rows, and the mean of their statistics is saved.
#[derive(Debug, Module)]
pub struct BatchNorm {
    gamma: Variable,
    beta: Variable,
    moving_mean: Variable,
    moving_variance: Variable,
    momentum: f64,
    epsilon: f64,
}

impl BatchNorm {
    /// A layer for `channels` channels.
    #[track_caller]
    pub fn new(channels: usize) -> Result<Self> {
        Self::builder(channels).build()
    }

    /// As [`new`](Self::new), with options.
    pub fn builder(channels: usize) -> BatchNormBuilder {
        BatchNormBuilder { channels, momentum: 0.99, epsilon: KERAS_EPSILON, dtype: DType::F32 }
    }

    /// Applies the layer to `[batch, ..., channels]`. In training, an empty batch is an error.
    #[track_caller]
    pub fn call(&self, x: impl IntoTensor, training: bool) -> Tensor {
        let dtype = self.gamma.dtype();
        compose("BatchNorm", [like(x, dtype), self.gamma.value()], |[x, gamma]| {
            let (rank, channels) = (x.rank()?, axis_len(&self.gamma, 0));
            let fits = rank >= 2 && sizes_agree(x.shape()?.size(rank - 1), Some(channels));
            ensure!(fits, Shape, "expected shape [batch, ..., {channels}]");
            x.dtype().same_as(dtype)?;

            // Half precision is too coarse for the statistics.
            let x = widen(require_features(x, channels, "the input")?);
            let (gamma, beta) = (widen(gamma), widen(self.beta.value()));
            let y = if training {
                with_effects(|| Ok(vec![self.train(x, gamma, beta)?]))?.remove(0)
            } else {
                let (mean, variance) = (&self.moving_mean, &self.moving_variance);
                batch_normalization(x, mean, variance, beta, gamma, self.epsilon)
            };
            Ok(cast_if_needed(y, dtype))
        })
    }

    /// Normalises a batch by its own statistics, and moves the running ones towards those.
    fn train(&self, x: Tensor, gamma: Tensor, beta: Tensor) -> Result<Tensor> {
        let (axes, count): (Vec<_>, _) = ((0..x.rank()? - 1).collect(), count_per_channel(&x, -1)?);
        let moments = Moments::new(require_statistics(x, &count)?, axes, self.epsilon);
        moments.variance.check()?;
        let pairs =
            [(&self.moving_mean, &moments.mean), (&self.moving_variance, &moments.variance)];
        for (running, seen) in pairs {
            running.move_towards(&reshape(seen, [-1]), 1.0 - self.momentum)?;
        }
        Ok(moments.normalized(gamma, beta))
    }

    /// The scale, which starts as ones.
    pub fn gamma(&self) -> &Variable {
        &self.gamma
    }

    /// The offset, which starts as zeros.
    pub fn beta(&self) -> &Variable {
        &self.beta
    }

    /// The running mean, which starts as zeros and is not trainable.
    pub fn moving_mean(&self) -> &Variable {
        &self.moving_mean
    }

    /// The running variance, which starts as ones and is not trainable.
    pub fn moving_variance(&self) -> &Variable {
        &self.moving_variance
    }
}

/// The options of a [`BatchNorm`] layer.
#[derive(Debug, Clone)]
#[must_use = "call `build` to make the layer"]
pub struct BatchNormBuilder {
    channels: usize,
    momentum: f64,
    epsilon: f64,
    dtype: DType,
}

impl BatchNormBuilder {
    setters! {
        /// The share of the running statistics that a training step keeps. By default, 0.99.
        momentum: f64;
        /// Added to the variance. By default, 0.001.
        epsilon: f64;
        /// By default, `f32`. The running statistics of a half-precision layer are `f32`.
        dtype: DType;
    }

    /// Makes the layer.
    #[track_caller]
    pub fn build(self) -> Result<BatchNorm> {
        let Self { channels, momentum, epsilon, dtype } = self;
        try_compose("BatchNorm", [], |[]| {
            ensure!(
                (0.0..=1.0).contains(&momentum),
                InvalidArgument,
                "the momentum {momentum} is not between 0 and 1"
            );
            check_epsilon(epsilon)?;
            check_sizes("BatchNorm", [("channels", channels)])?;
            let statistic = |name, start: Initializer| {
                Variable::builder(start.sample([channels], dtype.computed_as()))
                    .name(name)
                    .synchronization(Synchronization::OnRead)
                    .aggregation(Aggregation::Mean)
                    .build()
            };
            Ok(BatchNorm {
                gamma: weight("gamma", &Initializer::Ones, &[channels], dtype)?,
                beta: weight("beta", &Initializer::Zeros, &[channels], dtype)?,
                moving_mean: statistic("moving_mean", Initializer::Zeros)?,
                moving_variance: statistic("moving_variance", Initializer::Ones)?,
                momentum,
                epsilon,
            })
        })
    }
}
