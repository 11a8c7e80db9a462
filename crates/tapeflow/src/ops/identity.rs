//! Ops that change a tensor's identity and not its value.

use super::specs;
use crate::interop::Raw;
use crate::op::{
    Backward, Cut, Gradients, Keep, Op, Several, Upstream, apply_built_in, apply_static,
};
use crate::{IntoTensor, Result, Shape, Tensor, TensorSpec};

/// The same value, as a tensor that tapes tell apart from `x`.
#[track_caller]
pub fn identity(x: impl IntoTensor) -> Tensor {
    apply_static(&PassOn::Identity, &mut [x.into_tensor()])
}

/// The same value, as a constant to every derivative.
#[track_caller]
pub fn stop_gradient(x: impl IntoTensor) -> Tensor {
    apply_static(&PassOn::StopGradient, &mut [x.into_tensor()])
}

/// `x`, if it fits `shape`, in which -1 is any size. In a graph it is checked when it is computed,
/// and later ops know its sizes at once.
#[track_caller]
pub fn ensure_shape(x: impl IntoTensor, shape: impl Into<Shape>) -> Tensor {
    apply_built_in(EnsureShape(shape.into()), x.into_tensor())
}

#[derive(Debug)]
struct EnsureShape(Shape);

impl Op for EnsureShape {
    fn name(&self) -> &'static str {
        "EnsureShape"
    }

    fn infer(&self, inputs: &[Tensor]) -> Result<Several<TensorSpec>> {
        let [x] = specs(inputs)?;
        Ok(TensorSpec::of(x.dtype, x.shape.merge(&self.0)?).into())
    }

    fn run(&self, inputs: &mut [Tensor], _: &[TensorSpec]) -> Result<Several<Tensor>> {
        Ok(inputs[0].clone().into())
    }

    fn only_manages(&self) -> bool {
        true
    }

    fn keeps_values(&self) -> bool {
        true
    }

    fn keeps(&self, _: usize) -> Keep {
        Keep::NOTHING
    }

    fn gradient(&self, _: &Backward, dy: Upstream) -> Result<Gradients> {
        Ok(Some(dy.first()).into())
    }

    fn spell(&self, inputs: &[Tensor], outputs: &[TensorSpec]) -> Result<Several<Tensor>> {
        Raw::of("EnsureShape", inputs).attr("shape", &self.0).gives(outputs)
    }
}

/// An op that gives its input back.
#[derive(PartialEq, Eq)]
pub(crate) enum PassOn {
    Identity,
    StopGradient,
    /// An identity that a compiler does not see through.
    Barrier,
}

impl Op for PassOn {
    fn name(&self) -> &'static str {
        match self {
            Self::Identity => "Identity",
            Self::StopGradient => "StopGradient",
            Self::Barrier => "Barrier",
        }
    }

    fn infer(&self, inputs: &[Tensor]) -> Result<Several<TensorSpec>> {
        let [x] = specs(inputs)?;
        Ok(x.clone().into())
    }

    fn run(&self, inputs: &mut [Tensor], _: &[TensorSpec]) -> Result<Several<Tensor>> {
        Ok(inputs[0].clone().into())
    }

    fn only_manages(&self) -> bool {
        true
    }

    fn keeps_values(&self) -> bool {
        *self != Self::Barrier
    }

    fn cuts(&self, inputs: &[Tensor], outputs: &[TensorSpec]) -> Result<Vec<Cut>> {
        if *self == Self::Barrier { Cut::outer(inputs, outputs, 0) } else { Ok(Vec::new()) }
    }

    fn blocks_gradients(&self) -> bool {
        *self == Self::StopGradient
    }

    fn keeps(&self, _: usize) -> Keep {
        Keep::NOTHING
    }

    fn gradient(&self, _: &Backward, dy: Upstream) -> Result<Gradients> {
        Ok(Some(dy.first()).into())
    }

    fn spell(&self, inputs: &[Tensor], outputs: &[TensorSpec]) -> Result<Several<Tensor>> {
        let op = if *self == Self::StopGradient { "StopGradient" } else { "Identity" };
        Raw::of(op, inputs).gives(outputs)
    }
}

impl std::fmt::Debug for PassOn {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "PassOn::{}", self.name())
    }
}
