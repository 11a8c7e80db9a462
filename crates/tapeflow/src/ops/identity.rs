//! Ops that change a tensor's identity and not its value.

use super::specs;
use crate::autodiff::without_recording;
use crate::op::{Backward, Gradients, Keep, Op, Several, Upstream, apply_static};
use crate::{IntoTensor, Result, Tensor, TensorSpec};

/// The same value, as a tensor that tapes tell apart from `x`.
#[track_caller]
pub fn identity(x: impl IntoTensor) -> Tensor {
    apply_static(&Identity, &mut [x.into_tensor()])
}

/// The same value, as a constant to every derivative.
#[track_caller]
pub fn stop_gradient(x: impl IntoTensor) -> Tensor {
    let x = x.into_tensor();
    without_recording(|| identity(x))
}

#[derive(Debug)]
pub(crate) struct Identity;

impl Op for Identity {
    fn name(&self) -> &'static str {
        "Identity"
    }

    fn infer(&self, inputs: &[Tensor]) -> Result<Several<TensorSpec>> {
        let [x] = specs(inputs)?;
        Ok(x.clone().into())
    }

    fn run(&self, inputs: &mut [Tensor], _: &[TensorSpec]) -> Result<Several<Tensor>> {
        Ok(inputs[0].clone().into())
    }

    fn keeps(&self, _: usize) -> Keep {
        Keep::NOTHING
    }

    fn gradient(&self, _: &Backward, dy: Upstream) -> Result<Gradients> {
        Ok(Some(dy.first()).into())
    }
}
