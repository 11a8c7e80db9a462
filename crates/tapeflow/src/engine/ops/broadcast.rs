//! Broadcasting a tensor, and the sum that undoes it.

use tapeflow_kernels::strided::View;

use super::dims::{Sizes, apply_shaped};
use super::fold::fold_axes;
use super::reduce::Reduction;
use super::reshape::read_view;
use super::specs;
use crate::engine::error::ensure;
use crate::engine::graph::Raw;
use crate::engine::op::{
    Backward, Batch, Cut, Gradients, Keep, Op, Primitive, Several, Upstream, compose,
};
use crate::{DynamicShape, IntoDynamicShape, IntoTensor, Result, Tensor, TensorSpec, reshape};

/// Broadcasts `x` to `shape`, by NumPy's rules.
#[track_caller]
pub fn broadcast_to(x: impl IntoTensor, shape: impl IntoDynamicShape) -> Tensor {
    apply_shaped(BroadcastTo, x.into_tensor(), shape.into())
}

/// The shape that `a` and `b` broadcast to, whatever their dtypes.
pub(crate) fn broadcast_shape(a: &Tensor, b: &Tensor) -> DynamicShape {
    let [a, b] = [a, b].map(|x| crate::zeros(x.dynamic_shape(), crate::DType::Bool));
    crate::logical_or(a, b).dynamic_shape()
}

/// Sums `x` down to `shape`, which must broadcast to the shape of `x`.
pub(crate) fn sum_to(x: Tensor, shape: DynamicShape) -> Tensor {
    apply_shaped(SumTo, x, shape)
}

/// Repeats the whole of `x`, `multiples[i]` times along axis `i`.
#[track_caller]
pub fn tile(x: impl IntoTensor, multiples: impl IntoDynamicShape) -> Tensor {
    let multiples = multiples.into();
    compose("Tile", [x.into_tensor()], |[x]| {
        multiples.check()?;
        let shape = x.dynamic_shape();
        let (rank, count) = (shape.len(), multiples.len());
        ensure!(rank == count, Shape, "there are {count} multiples for {rank} axes");
        let pairs = || multiples.iter().cloned().zip(shape.iter().cloned());
        let spaced: DynamicShape = pairs().flat_map(|(_, size)| [1.into(), size]).collect();
        let repeated: DynamicShape = pairs().flat_map(|(times, size)| [times, size]).collect();
        let joined: DynamicShape = pairs().map(|(times, size)| times * size).collect();
        Ok(reshape(broadcast_to(reshape(x, spaced), repeated), joined))
    })
}

/// The kernel of [`broadcast_to`].
pub(crate) fn stretch(x: &Tensor, spec: &TensorSpec) -> Result<Tensor> {
    read_view(x, &View::broadcast(x.dims()?, spec.shape.dims()?), spec)
}

#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) struct BroadcastTo(Sizes);

impl Op for BroadcastTo {
    fn name(&self) -> &'static str {
        "BroadcastTo"
    }

    fn infer(&self, inputs: &[Tensor]) -> Result<Several<TensorSpec>> {
        let ([x], shape) = (specs(inputs)?, self.0.shape(inputs)?);
        x.shape.check_broadcasts_to(&shape)?;
        Ok(TensorSpec::of(x.dtype, shape).into())
    }

    fn run(&self, inputs: &mut [Tensor], outputs: &[TensorSpec]) -> Result<Several<Tensor>> {
        Ok(stretch(&inputs[0], &outputs[0])?.into())
    }

    fn keeps(&self, _: usize) -> Keep {
        Keep::NOTHING
    }

    fn gradient(&self, op: &Backward, dy: Upstream) -> Result<Gradients> {
        Ok(Some(op.unbroadcast(0, dy.first())).into())
    }
}

impl Primitive for BroadcastTo {
    fn cuts(&self, inputs: &[Tensor], outputs: &[TensorSpec]) -> Result<Vec<Cut>> {
        Cut::outer(inputs, outputs, 0)
    }

    fn may_be_identity(&self) -> bool {
        true
    }

    fn batch(&self, op: &Batch) -> Result<Several<Tensor>> {
        let shape = self.0.argument(&op.shared(1)?);
        Ok(broadcast_to(op.aligned(0, shape.len()), op.extent.shape_for(&shape)).into())
    }

    fn export(&self, inputs: &[Tensor], outputs: &[TensorSpec]) -> Result<Several<Tensor>> {
        Raw::of("BroadcastTo", [inputs[0].clone(), self.0.vector(inputs)]).gives(outputs)
    }
}

/// Tells which axes of `whole` a broadcast of `part` would stretch.
pub(crate) fn stretched_axes(part: &TensorSpec, whole: &Tensor) -> Result<impl Fn(usize) -> bool> {
    let dims = part.shape.dims()?;
    let added = whole.rank()? - dims.len();
    Ok(move |axis: usize| axis < added || dims[axis - added] == 1)
}

#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) struct SumTo(Sizes);

impl Op for SumTo {
    fn name(&self) -> &'static str {
        "SumTo"
    }

    fn infer(&self, inputs: &[Tensor]) -> Result<Several<TensorSpec>> {
        let ([x], shape) = (specs(inputs)?, self.0.shape(inputs)?);
        shape.check_broadcasts_to(&x.shape)?;
        Ok(TensorSpec::of(x.dtype, shape).into())
    }

    fn run(&self, inputs: &mut [Tensor], outputs: &[TensorSpec]) -> Result<Several<Tensor>> {
        let (x, spec) = (&inputs[0], &outputs[0]);
        Ok(fold_axes(Reduction::Sum, x, stretched_axes(spec, x)?, spec)?.into())
    }

    fn computes_halves_in_f32(&self) -> bool {
        true
    }

    fn keeps(&self, _: usize) -> Keep {
        Keep::NOTHING
    }

    fn gradient(&self, op: &Backward, dy: Upstream) -> Result<Gradients> {
        Ok(Some(broadcast_to(dy.first(), op.input_shape(0))).into())
    }
}

impl Primitive for SumTo {
    fn cuts(&self, inputs: &[Tensor], outputs: &[TensorSpec]) -> Result<Vec<Cut>> {
        let (from, to) = (inputs[0].dims()?, outputs[0].shape.dims()?);
        let along = |axis: usize| {
            let kept = (axis + to.len()).checked_sub(from.len()).filter(|&own| to[own] != 1);
            Cut::new(inputs, [Some(axis)], kept)
        };
        Ok((0..from.len()).map(along).collect())
    }

    fn may_be_identity(&self) -> bool {
        true
    }

    fn batch(&self, op: &Batch) -> Result<Several<Tensor>> {
        let shape = self.0.argument(&op.shared(1)?);
        let widened = [&vec![1.into(); op.rank(0) - shape.len()], &shape[..]].concat();
        let sums = sum_to(op.stacked(0), op.extent.shape_for(&widened));
        Ok(reshape(sums, op.extent.shape_for(&shape)).into())
    }

    fn export(&self, inputs: &[Tensor], _: &[TensorSpec]) -> Result<Several<Tensor>> {
        let (from, to) = (inputs[0].dynamic_shape(), self.0.argument(inputs));
        let (added, own) = from.split_at(from.len() - to.len());
        // Each axis is split into a summed part and a kept part. One of the two has size 1, but
        // which one may not be known yet.
        let pairs = own
            .iter()
            .zip(&*to)
            .flat_map(|(size, kept)| [size.clone().over(kept.clone()), kept.clone()]);
        let paired: DynamicShape = [super::dims::product(added)].into_iter().chain(pairs).collect();
        let summed: Vec<_> = (0..paired.len()).filter(|axis| *axis == 0 || axis % 2 == 1).collect();
        Ok(crate::reduce_sum(reshape(&inputs[0], paired), summed).into())
    }
}
