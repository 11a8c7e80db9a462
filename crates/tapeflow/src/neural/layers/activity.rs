//! A penalty on what flows through a model.

use super::{Layer, Mode, add_loss, passes_masks_on};
use crate::engine::op::compose;
use crate::engine::ops::cast::{cast_if_needed, widen};
use crate::engine::variable::WeightFunction;
use crate::{Module, Tensor};

/// Passes its input on, and [adds to the loss](add_loss) a penalty on it, divided by the size of the
/// batch. After a layer, it is Keras's `activity_regularizer` of that layer.
#[derive(Debug, Module)]
pub struct ActivityRegularization {
    #[module(skip)]
    pub(crate) penalty: WeightFunction,
}

impl ActivityRegularization {
    /// A layer with this [penalty](crate::regularizers), which is a sum over the batch.
    pub fn new(penalty: impl Fn(Tensor) -> Tensor + Send + Sync + 'static) -> Self {
        Self { penalty: WeightFunction::new(penalty) }
    }
}

impl Layer for ActivityRegularization {
    #[track_caller]
    fn forward(&self, x: Tensor, _: Mode) -> Tensor {
        compose("ActivityRegularization", [x], |[x]| {
            // A sum over a batch may be too large for half precision, where its mean is not.
            let total = self.penalty.call(widen(x.clone()));
            let examples = x.dim(0).at_least(1).to_tensor(total.dtype());
            let mean = cast_if_needed(total / examples, x.dtype());
            mean.shape()?.of_rank::<0>("a scalar penalty")?;
            add_loss(mean);
            Ok(x)
        })
    }

    passes_masks_on!();
}
