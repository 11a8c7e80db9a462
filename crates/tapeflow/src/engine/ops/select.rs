//! Choosing between two tensors, element by element.

use tapeflow_kernels::map;

use super::elementwise::run_kernel;
use super::specs;
use crate::engine::error::ensure;
use crate::engine::graph::Raw;
use crate::engine::op::{
    Backward, Batch, Cut, Gradients, Keep, Op, Primitive, Several, Upstream, apply_static,
};
use crate::engine::tensor::alike;
use crate::{DType, IntoTensor, Result, Tensor, TensorSpec};

/// `x` where `condition` is true and `y` elsewhere, with all three broadcast: TensorFlow's `where`.
///
/// The side that is not chosen gets a gradient of zero, but an infinite slope earlier in that side
/// still turns the zero into NaN. Guard that side's input too: `select(&ok, log(select(&ok, &x,
/// 1.0)), 0.0)`.
#[track_caller]
pub fn select(condition: impl IntoTensor, x: impl IntoTensor, y: impl IntoTensor) -> Tensor {
    let (condition, [x, y]) = (condition.into_tensor(), alike(x, y));
    let dtype = x.dtype();
    let chosen = apply_static(&Select, &mut [condition, x, y]);
    // A failure keeps the dtype of the values, which the formula around it expects.
    Tensor::or_failed(dtype, chosen.check().map(|()| chosen))
}

#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) struct Select;

impl Op for Select {
    fn name(&self) -> &'static str {
        "Select"
    }

    fn infer(&self, inputs: &[Tensor]) -> Result<Several<TensorSpec>> {
        let [condition, x, y] = specs(inputs)?;
        ensure!(condition.dtype == DType::Bool, DType, "the condition must be bool");
        let shape = condition.shape.broadcast(&x.shape.broadcast(&y.shape)?)?;
        Ok(TensorSpec::of(x.dtype.same_as(y.dtype)?, shape).into())
    }

    fn run(&self, inputs: &mut [Tensor], outputs: &[TensorSpec]) -> Result<Several<Tensor>> {
        Ok(run_kernel(&map::Select, 1, inputs, &outputs[0])?.into())
    }

    fn keeps(&self, _: usize) -> Keep {
        Keep::input(0)
    }

    fn gradient(&self, op: &Backward, dy: Upstream) -> Result<Gradients> {
        let (condition, dy) = (op.input(0), dy.first());
        let of_y = op.wants(2).then(|| op.unbroadcast(2, select(&condition, 0, &dy)));
        let of_x = op.wants(1).then(|| op.unbroadcast(1, select(&condition, dy, 0)));
        Ok([None, of_x, of_y].into())
    }
}

impl Primitive for Select {
    fn cuts(&self, inputs: &[Tensor], outputs: &[TensorSpec]) -> Result<Vec<Cut>> {
        Cut::outer(inputs, outputs, 0)
    }

    fn batch(&self, op: &Batch) -> Result<Several<Tensor>> {
        op.broadcasting()
    }

    fn export(&self, inputs: &[Tensor], outputs: &[TensorSpec]) -> Result<Several<Tensor>> {
        Raw::new("SelectV2", inputs).attr("T", outputs[0].dtype).gives(outputs)
    }
}
