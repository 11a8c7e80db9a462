//! Normalising each channel over a batch.

use super::options::{Common, common_setters, gamma_and_beta};
use crate::engine::error::ensure;
use crate::engine::graph::with_effects;
use crate::engine::op::{compose, try_compose};
use crate::engine::ops::cast::{cast_if_needed, widen};
use crate::engine::ops::normalize::{count_per_channel, require_statistics};
use crate::engine::ops::statistics::Moments;
use crate::engine::tensor::{like, sizes_agree};
use crate::neural::initializers::Initializer;
use crate::neural::layers::checks::mask_over;
use crate::neural::layers::masking::masked_mean;
use crate::neural::layers::weights::OptionalWeight;
use crate::neural::layers::{Layer, Mode, axis_len, require_features, setters, weight_setters};
use crate::nn::batch_normalization;
use crate::{Aggregation, DType, IntoTensor, Module, Result, Synchronization, Tensor, Variable};
use crate::{reshape, select, square};

/// Normalises each channel, on the last axis, and then scales and shifts it by learned weights.
///
/// In training it uses the batch's mean and biased variance, and moves its running statistics
/// towards them. Otherwise, and while it is [frozen](Module::set_trainable), it uses the running
/// statistics. Masked steps do not count. Among [several ranks](crate::distribute) each does so with
/// its own rows, and the mean of their statistics is saved.
#[doc(alias = "BatchNormalization")]
#[derive(Debug, Module)]
pub struct BatchNorm {
    pub(crate) gamma: OptionalWeight,
    pub(crate) beta: OptionalWeight,
    moving_mean: Variable,
    moving_variance: Variable,
    pub(crate) momentum: f64,
    pub(crate) epsilon: f64,
    /// Whether the running variance is of one degree of freedom less, as Keras 2 has it for images.
    pub(crate) is_unbiased: bool,
}

impl BatchNorm {
    /// A layer for `channels` channels.
    #[track_caller]
    pub fn new(channels: usize) -> Result<Self> {
        Self::builder(channels).build()
    }

    /// As [`new`](Self::new), with options.
    pub fn builder(channels: usize) -> BatchNormBuilder {
        BatchNormBuilder { channels, momentum: 0.99, common: Common::new() }
    }

    /// The layer that has these variables: `gamma` and `beta`, and the running mean and variance.
    #[cfg(feature = "keras")]
    pub(crate) fn of(
        [gamma, beta]: [Option<Variable>; 2],
        [moving_mean, moving_variance]: [Variable; 2],
        dtype: DType,
        momentum: f64,
        epsilon: f64,
    ) -> Result<Self> {
        let dims = [axis_len(&moving_mean, 0)];
        let gamma = OptionalWeight::of(gamma, Initializer::Ones, &dims, dtype)?;
        let beta = OptionalWeight::of(beta, Initializer::Zeros, &dims, dtype)?;
        Ok(Self {
            gamma,
            beta,
            moving_mean,
            moving_variance,
            momentum,
            epsilon,
            is_unbiased: false,
        })
    }

    /// Applies the layer to `[batch, ..., channels]`. In training, an empty batch is an error.
    #[track_caller]
    pub fn call(&self, x: impl IntoTensor, training: bool) -> Tensor {
        self.normalize(like(x, self.gamma().dtype()), None, training)
    }

    #[track_caller]
    fn normalize(&self, x: Tensor, mask: Option<Tensor>, training: bool) -> Tensor {
        let dtype = self.gamma().dtype();
        compose("BatchNorm", [x, self.gamma.value()], |[x, gamma]| {
            let (rank, channels) = (x.rank()?, axis_len(self.gamma(), 0));
            let fits = rank >= 2 && sizes_agree(x.shape()?.size(rank - 1), Some(channels));
            ensure!(fits, Shape, "expected shape [batch, ..., {channels}]");
            x.dtype().same_as(dtype)?;

            // Half precision is too coarse for the statistics.
            let x = widen(require_features(x, channels, "the input")?);
            let (gamma, beta) = (widen(gamma), widen(self.beta.value()));
            let y = if training && !self.is_frozen() {
                with_effects(|| Ok(vec![self.train(x, mask, gamma, beta)?]))?.remove(0)
            } else {
                let (mean, variance) = (&self.moving_mean, &self.moving_variance);
                batch_normalization(x, mean, variance, beta, gamma, self.epsilon)
            };
            Ok(cast_if_needed(y, dtype))
        })
    }

    pub(crate) fn is_frozen(&self) -> bool {
        self.gamma().is_frozen() || self.moving_mean.is_in_frozen_module()
    }

    /// Normalises a batch by its own statistics, and moves the running ones towards those.
    fn train(
        &self,
        x: Tensor,
        mask: Option<Tensor>,
        gamma: Tensor,
        beta: Tensor,
    ) -> Result<Tensor> {
        let (axes, count): (Vec<_>, _) = ((0..x.rank()? - 1).collect(), count_per_channel(&x, -1)?);
        let x = require_statistics(x, &count)?;
        let Some(mask) = mask else {
            let moments = Moments::new(x, axes, self.epsilon);
            let mut variance = moments.variance.clone();
            if self.is_unbiased {
                let count = count.to_tensor(variance.dtype());
                variance *= &count / crate::maximum(&count - 1, 1);
            }
            self.track(&moments.mean, &variance)?;
            return Ok(moments.normalized(gamma, beta));
        };
        let mask = mask_over(mask, &x)?;
        let mean = masked_mean(&x, &mask, &axes);
        // Padding is dropped before it is squared, so that no huge value reaches a gradient.
        let variance = masked_mean(&square(select(&mask, &x - &mean, 0)), &mask, &axes);
        self.track(&mean, &variance)?;
        Ok(batch_normalization(x, mean, variance, beta, gamma, self.epsilon))
    }

    fn track(&self, mean: &Tensor, variance: &Tensor) -> Result<()> {
        variance.check()?;
        for (running, seen) in [(&self.moving_mean, mean), (&self.moving_variance, variance)] {
            running.move_towards(&reshape(seen, [-1]), 1.0 - self.momentum)?;
        }
        Ok(())
    }

    gamma_and_beta!();

    /// The running mean, which starts as zeros and is not trainable.
    pub fn moving_mean(&self) -> &Variable {
        &self.moving_mean
    }

    /// The running variance, which starts as ones and is not trainable.
    pub fn moving_variance(&self) -> &Variable {
        &self.moving_variance
    }
}

impl Layer for BatchNorm {
    #[track_caller]
    fn forward(&self, x: Tensor, mode: Mode) -> Tensor {
        self.call(x, mode == Mode::Training)
    }

    #[track_caller]
    fn forward_masked(
        &self,
        x: Tensor,
        mask: Option<Tensor>,
        mode: Mode,
    ) -> (Tensor, Option<Tensor>) {
        (self.normalize(x, mask.clone(), mode == Mode::Training), mask)
    }
}

/// The options of a [`BatchNorm`] layer.
#[derive(Debug, Clone)]
#[must_use = "call `build` to make the layer"]
pub struct BatchNormBuilder {
    channels: usize,
    momentum: f64,
    common: Common,
}

impl BatchNormBuilder {
    setters! {
        /// The share of the running statistics that a training step keeps. By default, 0.99.
        momentum: f64;
    }

    common_setters!();

    /// Makes the layer.
    #[track_caller]
    pub fn build(self) -> Result<BatchNorm> {
        let Self { channels, momentum, common } = self;
        try_compose("BatchNorm", [], |[]| {
            ensure!(
                (0.0..=1.0).contains(&momentum),
                InvalidArgument,
                "the momentum {momentum} is not between 0 and 1"
            );
            let [gamma, beta] = common.build("BatchNorm", ("channels", channels))?;
            let statistic = |name, start: Initializer| {
                Variable::builder(start.sample([channels], common.dtype.computed_as()))
                    .name(name)
                    .synchronization(Synchronization::OnRead)
                    .aggregation(Aggregation::Mean)
                    .build()
            };
            Ok(BatchNorm {
                gamma,
                beta,
                moving_mean: statistic("moving_mean", Initializer::Zeros)?,
                moving_variance: statistic("moving_variance", Initializer::Ones)?,
                momentum,
                epsilon: common.epsilon,
                is_unbiased: false,
            })
        })
    }
}
