//! Reading and replacing slices.

use tapeflow_kernels::strided;

use super::broadcast::stretch;
use super::reduce::Axes;
use super::reshape::read_view;
use super::slicing::{SliceItem, Slicing};
use super::specs;
use crate::op::{Backward, Gradients, Keep, Op, Several, Upstream, apply_built_in, compose};
use crate::tensor::like;
use crate::{IntoTensor, Result, Tensor, TensorSpec};

impl Tensor {
    /// The part that a slice, written with [`s!`](crate::s), selects.
    #[track_caller]
    pub fn slice(&self, slice: impl AsRef<[SliceItem]>) -> Tensor {
        apply_built_in(Slice(Slicing::new(slice.as_ref())), self.clone())
    }

    /// This tensor with a slice of it replaced by `values`, which broadcast to the slice's shape.
    #[track_caller]
    pub fn with_slice(self, slice: impl AsRef<[SliceItem]>, values: impl IntoTensor) -> Tensor {
        let values = like(values, self.dtype());
        apply_built_in(SliceUpdate(Slicing::new(slice.as_ref())), [self, values])
    }
}

/// Reverses the order along `axes`.
#[track_caller]
pub fn reverse(x: impl IntoTensor, axes: impl Into<Axes>) -> Tensor {
    let axes = axes.into();
    compose("Reverse", [x.into_tensor()], |[x]| {
        let reversed = axes.resolve(x.rank()?)?;
        let item = |axis| SliceItem::stepped(.., if reversed.contains(axis) { -1 } else { 1 });
        Ok(x.slice((0..x.rank()?).map(item).collect::<Vec<_>>()))
    })
}

#[derive(Debug)]
pub(crate) struct Slice(Slicing);

impl Op for Slice {
    fn name(&self) -> &'static str {
        "Slice"
    }

    fn infer(&self, inputs: &[Tensor]) -> Result<Several<TensorSpec>> {
        let [x] = specs(inputs)?;
        Ok(TensorSpec::of(x.dtype, self.0.shape(&x.shape)?).into())
    }

    fn run(&self, inputs: &mut [Tensor], outputs: &[TensorSpec]) -> Result<Several<Tensor>> {
        Ok(read_view(&inputs[0], &self.0.view(inputs[0].dims()?)?, &outputs[0])?.into())
    }

    fn keeps(&self, _: usize) -> Keep {
        Keep::NOTHING
    }

    fn gradient(&self, op: &Backward, dy: Upstream) -> Result<Gradients> {
        Ok(Some(apply_built_in(SliceUpdate(self.0.clone()), [op.zeros_like_input(0), dy.first()]))
            .into())
    }
}

#[derive(Debug)]
pub(crate) struct SliceUpdate(pub(crate) Slicing);

impl Op for SliceUpdate {
    fn name(&self) -> &'static str {
        "SliceUpdate"
    }

    fn infer(&self, inputs: &[Tensor]) -> Result<Several<TensorSpec>> {
        let [x, values] = specs(inputs)?;
        x.dtype.same_as(values.dtype)?;
        values.shape.check_broadcasts_to(&self.0.shape(&x.shape)?)?;
        Ok(x.clone().into())
    }

    fn run(&self, inputs: &mut [Tensor], outputs: &[TensorSpec]) -> Result<Several<Tensor>> {
        let TensorSpec { dtype, shape } = &outputs[0];
        let values = stretch(&inputs[1], &TensorSpec::of(*dtype, self.0.shape(shape)?))?;
        strided::write(
            values.bytes()?,
            &self.0.view(shape.dims()?)?,
            dtype.width(),
            inputs[0].bytes_mut()?,
        );
        Ok(inputs[0].clone().into())
    }

    fn keeps(&self, _: usize) -> Keep {
        Keep::NOTHING
    }

    fn gradient(&self, op: &Backward, dy: Upstream) -> Result<Gradients> {
        let dy = dy.first();
        let of_values = op
            .wants(1)
            .then(|| op.unbroadcast(1, apply_built_in(Slice(self.0.clone()), dy.clone())));
        let zero = like(0, dy.dtype());
        Ok([op.wants(0).then(|| apply_built_in(Self(self.0.clone()), [dy, zero])), of_values]
            .into())
    }
}
