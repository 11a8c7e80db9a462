//! Normalising groups of channels.

use super::options::{Common, common_setters, gamma_and_beta};
use crate::engine::error::ensure;
use crate::engine::ops::cast::compose_in_full_precision;
use crate::engine::ops::dims::product;
use crate::engine::ops::statistics::Moments;
use crate::engine::tensor::like;
use crate::neural::layers::checks::check_groups;
use crate::neural::layers::weights::OptionalWeight;
use crate::neural::layers::{Layer, axis_len, require_features};
use crate::neural::layers::{forward_is_call, passes_masks_on, setters, weight_setters};
use crate::{DType, IntoTensor, Module, Result, Tensor, Variable, dims, reshape};

/// Normalises each group of channels of each example, and then scales and shifts each channel by
/// learned weights. With a group for each channel, this is instance normalisation.
///
/// As in Keras, it passes a mask on, but its statistics count the padding.
#[doc(alias("GroupNormalization", "InstanceNorm"))]
#[derive(Debug, Module)]
pub struct GroupNorm {
    pub(crate) gamma: OptionalWeight,
    pub(crate) beta: OptionalWeight,
    pub(crate) groups: usize,
    pub(crate) epsilon: f64,
}

impl GroupNorm {
    /// A layer that cuts `channels` into equal `groups`.
    #[track_caller]
    pub fn new(channels: usize, groups: usize) -> Result<Self> {
        Self::builder(channels, groups).build()
    }

    /// As [`new`](Self::new), with options.
    pub fn builder(channels: usize, groups: usize) -> GroupNormBuilder {
        GroupNormBuilder { channels, groups, common: Common::new() }
    }

    /// Applies the layer to `[batch, ..., channels]`.
    #[track_caller]
    pub fn call(&self, x: impl IntoTensor) -> Tensor {
        let inputs = [like(x, self.gamma().dtype()), self.gamma.value(), self.beta.value()];
        compose_in_full_precision("GroupNorm", inputs, |[x, gamma, beta]| {
            let (rank, channels) = (x.rank()?, axis_len(self.gamma(), 0));
            ensure!(rank >= 2, Shape, "expected shape [batch, ..., {channels}]");
            let x = require_features(x, channels, "the input")?;
            let (shape, groups, size) = (x.dynamic_shape(), self.groups, channels / self.groups);
            let cells = product(&shape[1..rank - 1]);
            let grouped = reshape(x, dims![shape[0].clone(), cells, groups, size]);
            let [gamma, beta] = [gamma, beta].map(|weight| reshape(weight, [groups, size]));
            Ok(reshape(Moments::new(grouped, [1, 3], self.epsilon).normalized(gamma, beta), shape))
        })
    }

    gamma_and_beta!();
}

impl Layer for GroupNorm {
    forward_is_call!();
    passes_masks_on!();
}

/// The options of a [`GroupNorm`] layer.
#[derive(Debug, Clone)]
#[must_use = "call `build` to make the layer"]
pub struct GroupNormBuilder {
    channels: usize,
    groups: usize,
    common: Common,
}

impl GroupNormBuilder {
    common_setters!();

    /// Makes the layer.
    #[track_caller]
    pub fn build(self) -> Result<GroupNorm> {
        let Self { channels, groups, common } = self;
        check_groups("GroupNorm", [("channels", channels)], groups)?;
        let [gamma, beta] = common.build("GroupNorm", ("channels", channels))?;
        Ok(GroupNorm { gamma, beta, groups, epsilon: common.epsilon })
    }
}
