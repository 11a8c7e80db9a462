use super::{setters, weight};
use crate::error::ensure;
use crate::initializers::Initializer;
use crate::nn::{batch_normalization, layer_norm};
use crate::op::{compose, try_compose};
use crate::tensor::{like, sizes_agree};
use crate::{Aggregation, DType, IntoTensor, Module, Result, Synchronization, Tensor, Variable};
use crate::{math, reduce_mean};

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
        layer_norm(like(x, self.gamma.dtype()), &self.gamma, &self.beta, self.epsilon)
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
        /// Added to the variance. At first, 0.001.
        epsilon: f64;
        /// At first, `f32`.
        dtype: DType;
    }

    /// Makes the layer.
    #[track_caller]
    pub fn build(self) -> Result<LayerNorm> {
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

    /// Applies the layer to `[batch, ..., channels]`.
    #[track_caller]
    pub fn call(&self, x: impl IntoTensor, training: bool) -> Tensor {
        let dtype = self.gamma.dtype();
        compose("BatchNorm", [like(x, dtype), self.gamma.value()], |[x, gamma]| {
            let (rank, channels) = (x.rank()?, gamma.shape()?.size(0));
            let fits = rank >= 2 && sizes_agree(x.shape()?.size(rank - 1), channels);
            ensure!(fits, Shape, "expected shape [batch, ..., {}]", channels.unwrap_or_default());
            x.dtype().same_as(dtype)?;

            // Half precision is too coarse for the statistics.
            let widen = |x| crate::ops::cast::cast_if_needed(x, dtype.computed_as());
            let (x, gamma, beta) = (widen(x), widen(gamma), widen(self.beta.value()));
            let moments = match training {
                true => crate::graph::with_effects(|| self.observe(&x))?,
                false => vec![self.moving_mean.value(), self.moving_variance.value()],
            };
            let (mean, variance) = (&moments[0], &moments[1]);
            let y = batch_normalization(x, mean, variance, beta, gamma, self.epsilon);
            Ok(crate::ops::cast::cast_if_needed(y, dtype))
        })
    }

    /// The mean and variance of a batch, towards which the running ones move.
    fn observe(&self, x: &Tensor) -> Result<Vec<Tensor>> {
        ensure!(x.shape()?.len() != Some(0), Shape, "an empty batch has no statistics");
        let axes: Vec<usize> = (0..x.rank()? - 1).collect();
        let mean = reduce_mean(x, &axes[..]);
        let variance = reduce_mean(math::squared_difference(x, &mean), axes);
        variance.check()?;
        for (running, seen) in [(&self.moving_mean, &mean), (&self.moving_variance, &variance)] {
            running.move_towards(seen, 1.0 - self.momentum)?;
        }
        Ok(vec![mean, variance])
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
        /// The share of the running statistics that a training step keeps. At first, 0.99.
        momentum: f64;
        /// Added to the variance. At first, 0.001.
        epsilon: f64;
        /// At first, `f32`. The running statistics of a half-precision layer are `f32`.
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
            ensure!(epsilon >= 0.0, InvalidArgument, "epsilon cannot be {epsilon}");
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
