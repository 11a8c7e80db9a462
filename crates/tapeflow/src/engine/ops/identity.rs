//! Ops that change a tensor's identity and not its value.

use super::specs;
use crate::engine::error::bail;
use crate::engine::graph::Raw;
use crate::engine::op::{
    Backward, Batch, Cut, Gradients, Keep, Op, Primitive, Several, Upstream, apply_built_in,
    apply_static,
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

/// `x`, if it fits `shape`, in which -1 is any size. In a graph the check happens at run time, but
/// later ops know the sizes while tracing.
#[track_caller]
pub fn ensure_shape(x: impl IntoTensor, shape: impl Into<Shape>) -> Tensor {
    apply_built_in(EnsureShape(shape.into()), x.into_tensor())
}

#[derive(Debug, PartialEq, Eq, Hash)]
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

    fn keeps(&self, _: usize) -> Keep {
        Keep::NOTHING
    }

    fn gradient(&self, _: &Backward, dy: Upstream) -> Result<Gradients> {
        Ok(Some(dy.first()).into())
    }
}

impl Primitive for EnsureShape {
    fn runs_on_host(&self) -> bool {
        true
    }

    fn may_be_identity(&self) -> bool {
        true
    }

    fn batch(&self, op: &Batch) -> Result<Several<Tensor>> {
        Ok(ensure_shape(op.stacked(0), self.0.stacked(None)).into())
    }

    fn export(&self, inputs: &[Tensor], outputs: &[TensorSpec]) -> Result<Several<Tensor>> {
        Raw::of("EnsureShape", inputs).attr("shape", &self.0).gives(outputs)
    }
}

/// `x`, through which a gradient is an error that gives the `reason`. So is a gradient of `x` with
/// respect to the tensors that it came from `unseen` by the tapes.
#[track_caller]
pub(crate) fn prevent_gradient(x: Tensor, unseen: &[Tensor], reason: &str) -> Tensor {
    apply_built_in(PreventGradient(reason.to_owned()), [&[x], unseen].concat())
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct PreventGradient(String);

impl Op for PreventGradient {
    fn name(&self) -> &'static str {
        "PreventGradient"
    }

    fn infer(&self, inputs: &[Tensor]) -> Result<Several<TensorSpec>> {
        specs(inputs).map(|[x]| x.clone().into())
    }

    fn run(&self, inputs: &mut [Tensor], _: &[TensorSpec]) -> Result<Several<Tensor>> {
        Ok(inputs[0].clone().into())
    }

    fn keeps(&self, _: usize) -> Keep {
        Keep::NOTHING
    }

    fn gradient(&self, _: &Backward, _: Upstream) -> Result<Gradients> {
        bail!(NoGradient, "{}", self.0.escape_debug())
    }
}

impl Primitive for PreventGradient {
    fn runs_on_host(&self) -> bool {
        true
    }

    fn may_be_identity(&self) -> bool {
        true
    }

    fn batch(&self, op: &Batch) -> Result<Several<Tensor>> {
        let unseen = op.inputs[1..].iter().map(|input| input.tensor.clone());
        op.apply([op.stacked(0)].into_iter().chain(unseen))
    }

    fn export(&self, inputs: &[Tensor], outputs: &[TensorSpec]) -> Result<Several<Tensor>> {
        Raw::of(self.name(), &inputs[..1]).attr("message", self.0.as_str()).gives(outputs)
    }
}

/// An op that gives its input back.
#[derive(PartialEq, Eq, Hash)]
pub(crate) enum PassOn {
    Identity,
    StopGradient,
    /// An identity that a compiler does not see through.
    Barrier,
    /// An identity whose value a trace does not know, even if its input is a constant.
    AtRunTime,
}

impl Op for PassOn {
    fn name(&self) -> &'static str {
        match self {
            Self::Identity | Self::AtRunTime => "Identity",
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

    fn keeps(&self, _: usize) -> Keep {
        Keep::NOTHING
    }

    fn gradient(&self, _: &Backward, dy: Upstream) -> Result<Gradients> {
        Ok(Some(dy.first()).into())
    }
}

impl Primitive for PassOn {
    fn runs_on_host(&self) -> bool {
        true
    }

    fn may_be_identity(&self) -> bool {
        *self != Self::Barrier
    }

    fn cuts(&self, inputs: &[Tensor], outputs: &[TensorSpec]) -> Result<Vec<Cut>> {
        if *self == Self::Barrier { Cut::outer(inputs, outputs, 0) } else { Ok(Vec::new()) }
    }

    fn blocks_gradients(&self) -> bool {
        *self == Self::StopGradient
    }

    fn batch(&self, op: &Batch) -> Result<Several<Tensor>> {
        op.leading(1)
    }

    fn export(&self, inputs: &[Tensor], outputs: &[TensorSpec]) -> Result<Several<Tensor>> {
        let op = if *self == Self::StopGradient { "StopGradient" } else { "Identity" };
        Raw::of(op, inputs).gives(outputs)
    }
}

impl std::fmt::Debug for PassOn {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "PassOn::{}", self.name())
    }
}
