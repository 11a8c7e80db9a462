//! Reading and replacing slices.

use tapeflow_kernels::strided;

use super::broadcast::stretch;
use super::reshape::read_view;
use super::slicing::{SliceItem, Slicing};
use super::specs;
use crate::engine::error::ensure;
use crate::engine::graph::Raw;
use crate::engine::op::{
    Backward, Batch, Cut, Gradients, Indexing, Keep, Op, Primitive, Several, Upstream,
    apply_built_in, compose,
};
use crate::engine::tensor::like;
use crate::{
    DType, Dim, DynamicShape, IntoAxes, IntoDynamicShape, IntoTensor, Result, Tensor, TensorSpec,
    less, select,
};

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
pub fn reverse(x: impl IntoTensor, axes: impl IntoAxes) -> Tensor {
    let axes = axes.into();
    compose("Reverse", [x.into_tensor()], |[x]| {
        let reversed = axes.resolve(x.rank()?)?;
        let item = |axis| SliceItem::stepped(.., if reversed.contains(axis) { -1 } else { 1 });
        Ok(x.slice((0..x.rank()?).map(item).collect::<Vec<_>>()))
    })
}

/// The box of `x` that starts at `begin` and has these `sizes`, where -1 means the rest of an axis.
/// Unlike in [`Tensor::slice`], the numbers may be computed, and the box must lie inside `x`.
#[track_caller]
pub fn slice(
    x: impl IntoTensor,
    begin: impl IntoDynamicShape,
    sizes: impl IntoDynamicShape,
) -> Tensor {
    let (begin, sizes) = (begin.into(), sizes.into());
    compose("Slice", [x.into_tensor()], |[x]| {
        begin.check().and(sizes.check())?;
        let (shape, rank) = (x.dynamic_shape(), x.rank()?);
        let fits = begin.len() == rank && sizes.len() == rank;
        ensure!(fits, Shape, "expected a start and a size for each of {rank} axes");
        let mut actual = sizes.clone();
        for (axis, size) in actual.iter_mut().enumerate() {
            let (start, room) = (&begin[axis], shape[axis].clone() - begin[axis].clone());
            let is_inside = start.known().is_none_or(|start| start >= 0)
                && size.known().zip(room.known()).is_none_or(|(size, room)| size.max(0) <= room);
            ensure!(is_inside, OutOfRange, "the box leaves the tensor along axis {axis}");
            *size = match size.known() {
                Some(-1) => room,
                Some(_) => size.clone(),
                None => {
                    let [size, room] = [&*size, &room].map(|dim| dim.to_tensor(DType::I64));
                    select(crate::equal(&size, -1), room, size).into()
                }
            };
        }
        let (slicing, bounds) = box_at(&begin, &actual)?;
        // A slice is clamped to fit, so it is the reshape that notices a computed box that is
        // outside.
        Ok(crate::reshape(sliced(x, slicing, bounds), actual))
    })
}

/// The slice that starts at `begin` and has these `sizes`, with the inputs that it needs. It is
/// empty where it would start before the tensor does.
pub(crate) fn box_at(begin: &[Dim], sizes: &[Dim]) -> Result<(Slicing, Vec<Tensor>)> {
    let ends: DynamicShape =
        begin.iter().zip(sizes).map(|(start, size)| start.clone() + size.clone()).collect();
    let starts = DynamicShape::from(begin).to_vector(DType::I64);
    let starts = select(less(&starts, 0), i64::MAX, starts);
    Slicing::at(&vec![SliceItem::from(0..0); begin.len()], starts, ends.to_vector(DType::I64))
}

/// The part of `x` that `slicing` selects.
pub(crate) fn sliced(x: Tensor, slicing: Slicing, bounds: Vec<Tensor>) -> Tensor {
    apply_built_in(Slice(slicing), [x].into_iter().chain(bounds).collect::<Several<_>>())
}

/// `x`, with `values` in the part that `slicing` selects.
pub(crate) fn replaced(x: Tensor, values: Tensor, slicing: Slicing, bounds: Vec<Tensor>) -> Tensor {
    apply_built_in(
        SliceUpdate(slicing),
        [x, values].into_iter().chain(bounds).collect::<Several<_>>(),
    )
}

/// The bounds that an op had, which follow its `operands`.
fn kept_bounds(op: &Backward, operands: usize) -> Vec<Tensor> {
    (operands..op.input_count()).map(|index| op.input(index)).collect()
}

#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) struct Slice(pub(crate) Slicing);

impl Op for Slice {
    fn name(&self) -> &'static str {
        "Slice"
    }

    fn infer(&self, inputs: &[Tensor]) -> Result<Several<TensorSpec>> {
        let [x] = specs(inputs)?;
        Ok(TensorSpec::of(x.dtype, self.0.bound(inputs)?.shape(&x.shape)?).into())
    }

    fn run(&self, inputs: &mut [Tensor], outputs: &[TensorSpec]) -> Result<Several<Tensor>> {
        let view = self.0.bound(inputs)?.view(inputs[0].dims()?)?;
        Ok(read_view(&inputs[0], &view, &outputs[0])?.into())
    }

    fn keeps(&self, _: usize) -> Keep {
        Keep::inputs_from(1)
    }

    fn gradient(&self, op: &Backward, dy: Upstream) -> Result<Gradients> {
        Ok(Some(replaced(op.zeros_like_input(0), dy.first(), self.0.clone(), kept_bounds(op, 1)))
            .into())
    }
}

impl Primitive for Slice {
    fn cuts(&self, inputs: &[Tensor], _: &[TensorSpec]) -> Result<Vec<Cut>> {
        let along = |[axis, own]: [usize; 2]| Cut::new(inputs, [Some(axis)], Some(own));
        Ok(self.0.whole_axes(inputs[0].dims()?)?.map(along).collect())
    }

    fn as_indexing(&self) -> Option<&dyn Indexing> {
        Some(self)
    }

    fn batch(&self, op: &Batch) -> Result<Several<Tensor>> {
        let (slicing, bounds) = self.0.batched(&op.shared(1)?);
        Ok(sliced(op.stacked(0), slicing, bounds).into())
    }

    fn export(&self, inputs: &[Tensor], outputs: &[TensorSpec]) -> Result<Several<Tensor>> {
        self.0.as_raw("StridedSlice", inputs, None).gives(outputs)
    }
}

impl Indexing for Slice {
    fn add_to_part(&self, op: &Backward, sum: Tensor, dy: Tensor) -> Tensor {
        let part = sliced(sum.clone(), self.0.clone(), kept_bounds(op, 1)) + dy;
        replaced(sum, part, self.0.clone(), kept_bounds(op, 1))
    }
}

#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) struct SliceUpdate(pub(crate) Slicing);

impl Op for SliceUpdate {
    fn name(&self) -> &'static str {
        "SliceUpdate"
    }

    fn infer(&self, inputs: &[Tensor]) -> Result<Several<TensorSpec>> {
        let [x, values] = specs(inputs)?;
        x.dtype.same_as(values.dtype)?;
        values.shape.check_broadcasts_to(&self.0.bound(inputs)?.shape(&x.shape)?)?;
        Ok(x.clone().into())
    }

    fn run(&self, inputs: &mut [Tensor], outputs: &[TensorSpec]) -> Result<Several<Tensor>> {
        let (TensorSpec { dtype, shape }, slicing) = (&outputs[0], self.0.bound(inputs)?);
        let values = stretch(&inputs[1], &TensorSpec::of(*dtype, slicing.shape(shape)?))?;
        let view = slicing.view(shape.dims()?)?;
        strided::write(values.bytes()?, &view, dtype.width(), inputs[0].bytes_mut()?);
        Ok(inputs[0].clone().into())
    }

    fn keeps(&self, _: usize) -> Keep {
        Keep::inputs_from(2)
    }

    fn gradient(&self, op: &Backward, dy: Upstream) -> Result<Gradients> {
        let (dy, bounds) = (dy.first(), kept_bounds(op, 2));
        let of_values = op
            .wants(1)
            .then(|| op.unbroadcast(1, sliced(dy.clone(), self.0.clone(), bounds.clone())));
        let zero = like(0, dy.dtype());
        Ok([op.wants(0).then(|| replaced(dy, zero, self.0.clone(), bounds)), of_values].into())
    }
}

impl Primitive for SliceUpdate {
    fn cuts(&self, inputs: &[Tensor], _: &[TensorSpec]) -> Result<Vec<Cut>> {
        let fills_the_slice = self.0.shape(inputs[0].shape()?)? == *inputs[1].shape()?;
        let along = |[axis, own]: [usize; 2]| Cut::new(inputs, [Some(axis), Some(own)], Some(axis));
        Ok(self.0.whole_axes(inputs[0].dims()?)?.filter(|_| fills_the_slice).map(along).collect())
    }

    fn batch(&self, op: &Batch) -> Result<Several<Tensor>> {
        let (slicing, bounds) = self.0.batched(&op.shared(2)?);
        let x = op.stacked(0);
        let values = op.aligned(1, slicing.shape(x.shape()?)?.rank() - 1);
        Ok(replaced(x, values, slicing, bounds).into())
    }

    fn export(&self, inputs: &[Tensor], outputs: &[TensorSpec]) -> Result<Several<Tensor>> {
        let part = sliced(inputs[0].clone(), self.0.clone(), self.0.bounds(inputs).to_vec());
        let values = crate::broadcast_to(&inputs[1], part.dynamic_shape());
        let (shape, is_real) = (&outputs[0].shape, outputs[0].dtype.is_floating());
        let has_room = |margins: &Vec<[i64; 2]>| {
            let fits = |(size, [before, after]): (Option<usize>, &[i64; 2])| {
                size.map_or([*before, *after] == [0, 0], |size| {
                    before.saturating_add(*after) <= size as i64
                })
            };
            is_real && shape.rank() > 0 && shape.iter().zip(margins).all(fits)
        };
        let Some(margins) = self.0.stated_margins(shape.rank()).filter(has_room) else {
            return self.0.as_raw("TensorStridedSliceUpdate", inputs, Some(values)).gives(outputs);
        };
        // The converters to ONNX and to LiteRT lack that op, and a padded image is the usual case.
        let margins = crate::cast(margins, crate::DType::I32);
        let padded = |x: Tensor| Raw::of("Pad", [x, margins.clone()]).gives_one(outputs[0].clone());
        let is_inside = crate::greater(padded(crate::ones_like(&values)), 0);
        Ok(crate::select(is_inside, padded(values), &inputs[0]).into())
    }
}
