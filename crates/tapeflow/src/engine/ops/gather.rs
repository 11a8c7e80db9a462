//! Reading slices by index.

use tapeflow_kernels::index::{self, Lookup};

use super::dims::{Sizes, apply_shaped, product};
use super::scatter::{Merge, scatter_into_zeros};
use super::specs;
use crate::engine::error::{ensure, error};
use crate::engine::graph::Raw;
use crate::engine::op::{
    Backward, Batch, Gradients, Indexing, Keep, Op, Primitive, Several, Upstream, apply_built_in,
    compose,
};
use crate::engine::tensor::{resolve_axis, sizes_agree};
use crate::{
    DType, DynamicShape, Error, IntoTensor, Result, Shape, Tensor, TensorSpec, add_n, reshape,
};

/// Picks slices of `params` along `axis`, which the axes of `indices` replace in the result. An
/// index that is negative or too large is an error.
///
/// Along the first axis, the gradient is row-sparse: see [`Tensor::indexed_slices`].
///
/// ```
/// # use tapeflow as tf;
/// let rows = tf::gather([[1, 2], [3, 4], [5, 6]], [2, 0], 0);
/// assert_eq!(rows.to_vec::<i32>()?, [5, 6, 1, 2]);
/// # Ok::<(), tf::Error>(())
/// ```
#[track_caller]
pub fn gather(params: impl IntoTensor, indices: impl IntoTensor, axis: isize) -> Tensor {
    gather_with(params, indices, GatherOptions::default().axis(axis))
}

/// The rarer choices of [`gather_with`].
#[derive(Debug, Clone, Copy, Default)]
pub struct GatherOptions {
    axis: Option<isize>,
    batch_dims: usize,
}

impl GatherOptions {
    /// The axis to pick along. By default, the one after the batch axes.
    pub fn axis(self, axis: isize) -> Self {
        Self { axis: Some(axis), ..self }
    }

    /// How many leading axes `params` and `indices` share: each batch has its own indices.
    pub fn batch_dims(self, batch_dims: usize) -> Self {
        Self { batch_dims, ..self }
    }
}

/// As [`gather`], with options.
#[track_caller]
pub fn gather_with(
    params: impl IntoTensor,
    indices: impl IntoTensor,
    options: GatherOptions,
) -> Tensor {
    compose("Gather", [params.into_tensor(), indices.into_tensor()], |[params, indices]| {
        let (rank, batch_dims) = (params.rank()?, options.batch_dims);
        let axis =
            options.axis.map_or(resolve_axis(batch_dims, rank), |axis| resolve_axis(axis, rank))?;
        Ok(apply_built_in(Gather(Along { axis, batch_dims }), [params, indices]))
    })
}

/// Picks slices of `params` by coordinates: the last axis of `indices` indexes its leading axes.
#[track_caller]
pub fn gather_nd(params: impl IntoTensor, indices: impl IntoTensor) -> Tensor {
    compose("GatherNd", [params.into_tensor(), indices.into_tensor()], |[params, indices]| {
        let (rows, flat_shape) = as_rows(indices, &params.dynamic_shape())?;
        Ok(gather(reshape(params, flat_shape), rows, 0))
    })
}

/// Merges the leading axes of `shape` that `coordinates` index. Gives the coordinates as indices
/// into the merged axis, and the shape after merging.
pub(crate) fn as_rows(coordinates: Tensor, shape: &DynamicShape) -> Result<(Tensor, DynamicShape)> {
    shape.check()?;
    let (depth, rank) = (coordinates.shape()?.iter().next_back().flatten(), shape.len());
    let depth = depth.filter(|&depth| depth <= rank);
    let depth = depth.ok_or_else(|| {
        error!(Shape, "the indices' last axis must hold up to {rank} coordinates")
    })?;
    let (indexed, rest) = shape.split_at(depth);
    let merged = std::iter::once(product(indexed)).chain(rest.iter().cloned()).collect();
    Ok((apply_shaped(FlatIndex, coordinates, indexed.into()), merged))
}

/// The axis that indices pick along, and how many leading axes they share with the array.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Along {
    pub(crate) axis: usize,
    pub(crate) batch_dims: usize,
}

impl Along {
    pub(crate) const ROWS: Self = Self { axis: 0, batch_dims: 0 };

    /// The shape of what `indices` pick from an array of shape `array`.
    pub(crate) fn picked(self, array: &Shape, indices: &TensorSpec) -> Result<Shape> {
        let Self { axis, batch_dims } = self;
        ensure!(indices.dtype.is_integer(), DType, "the indices must be integers");
        resolve_axis(axis, array.rank())?;
        let batch_agrees =
            array.iter().zip(indices.shape.iter()).take(batch_dims).all(|(a, b)| sizes_agree(a, b));
        let has_batch = batch_dims <= axis.min(indices.shape.rank()) && batch_agrees;
        ensure!(
            has_batch,
            Shape,
            "the array and the indices do not share {batch_dims} axes before axis {axis}"
        );
        let own_axes = indices.shape.iter().skip(batch_dims);
        Ok(array.iter().take(axis).chain(own_axes).chain(array.iter().skip(axis + 1)).collect())
    }

    /// The same lookup in each example of a batch of arrays, with the indices for it. They are the
    /// op's second input.
    pub(crate) fn batched(self, op: &Batch) -> (Self, Tensor) {
        let Self { axis, batch_dims } = self;
        match op.is_batched(1) || batch_dims > 0 {
            true => (Self { axis: axis + 1, batch_dims: batch_dims + 1 }, op.stacked(1)),
            false => (Self { axis: axis + 1, batch_dims }, op.inputs[1].tensor.clone()),
        }
    }

    /// Checks `indices` against an array of spec `array`, and calls `kernel` with them.
    pub(crate) fn look_up<R, E: From<Error>>(
        self,
        array: &TensorSpec,
        indices: &Tensor,
        kernel: impl FnOnce(Lookup) -> Result<R, E>,
    ) -> Result<R, E> {
        let dims = array.shape.dims()?;
        let len = dims[self.axis];
        kernel(Lookup {
            indices: &indices.indices(len)?,
            batch: dims[..self.batch_dims].iter().product(),
            outer: dims[self.batch_dims..self.axis].iter().product(),
            len,
            slice_bytes: dims[self.axis + 1..].iter().product::<usize>() * array.dtype.width(),
        })
    }
}

#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) struct Gather(pub(crate) Along);

impl Op for Gather {
    fn name(&self) -> &'static str {
        "Gather"
    }

    fn infer(&self, inputs: &[Tensor]) -> Result<Several<TensorSpec>> {
        let [params, indices] = specs(inputs)?;
        Ok(TensorSpec::of(params.dtype, self.0.picked(&params.shape, indices)?).into())
    }

    fn run(&self, inputs: &mut [Tensor], outputs: &[TensorSpec]) -> Result<Several<Tensor>> {
        let mut out = Tensor::uninit(&outputs[0])?;
        self.0.look_up(inputs[0].spec()?, &inputs[1], |lookup| -> Result<_> {
            index::gather(inputs[0].bytes()?, lookup, out.bytes_mut()?);
            Ok(())
        })?;
        Ok(out.into())
    }

    fn keeps(&self, _: usize) -> Keep {
        Keep::input(1)
    }

    fn gradient(&self, op: &Backward, dy: Upstream) -> Result<Gradients> {
        Ok(Some(scatter_into_zeros(self.0, dy.first(), op.input(1), op.input_shape(0))).into())
    }
}

impl Primitive for Gather {
    fn as_indexing(&self) -> Option<&dyn Indexing> {
        Some(self)
    }

    fn batch(&self, op: &Batch) -> Result<Several<Tensor>> {
        if op.is_batched(0) || self.0.batch_dims > 0 {
            let (along, indices) = self.0.batched(op);
            return Ok(apply_built_in(Self(along), [op.stacked(0), indices]).into());
        }
        // A shared table is not copied, and its gradient stays row-sparse.
        let (axis, picked) = (self.0.axis, op.apply([op.inputs[0].tensor.clone(), op.stacked(1)])?);
        let order: Vec<_> =
            [axis].into_iter().chain((0..picked[0].rank()?).filter(|&own| own != axis)).collect();
        Ok(if axis == 0 { picked } else { crate::transpose(&picked[0], order).into() })
    }

    fn export(&self, inputs: &[Tensor], outputs: &[TensorSpec]) -> Result<Several<Tensor>> {
        let (params, indices) = (inputs[0].clone(), crate::cast(&inputs[1], DType::I64));
        Raw::new("GatherV2", [params, indices, crate::constant(self.0.axis as i32)])
            .attr("Tparams", inputs[0].dtype())
            .attr("Tindices", DType::I64)
            .attr("Taxis", DType::I32)
            .attr("batch_dims", self.0.batch_dims)
            .gives(outputs)
    }
}

impl Indexing for Gather {
    fn add_to_part(&self, op: &Backward, sum: Tensor, dy: Tensor) -> Tensor {
        if self.0 == Along::ROWS {
            // The term is row-sparse, so a row-sparse sum stays row-sparse.
            return add_n([sum, scatter_into_zeros(self.0, dy, op.input(1), op.input_shape(0))]);
        }
        apply_built_in(AddToGathered(self.0), [sum, op.input(1), dy])
    }
}

/// Takes an array, indices, and what to add to the slices that those pick.
#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) struct AddToGathered(pub(crate) Along);

impl Op for AddToGathered {
    fn name(&self) -> &'static str {
        "AddToGathered"
    }

    fn infer(&self, inputs: &[Tensor]) -> Result<Several<TensorSpec>> {
        let [array, indices, terms] = specs(inputs)?;
        let picked = TensorSpec::of(array.dtype, self.0.picked(&array.shape, indices)?);
        picked.check_fit(terms, "the terms").map(|()| array.clone().into())
    }

    fn run(&self, inputs: &mut [Tensor], _: &[TensorSpec]) -> Result<Several<Tensor>> {
        let [array, indices, terms] = inputs else { unreachable!("an array, indices and terms") };
        Merge::Add.run(self.0, indices, terms, array)?;
        Ok(array.clone().into())
    }

    fn computes_halves_in_f32(&self) -> bool {
        true
    }

    fn keeps(&self, _: usize) -> Keep {
        Keep::input(1)
    }

    fn gradient(&self, op: &Backward, dy: Upstream) -> Result<Gradients> {
        let dy = dy.first();
        let of_terms =
            op.wants(2).then(|| apply_built_in(Gather(self.0), [dy.clone(), op.input(1)]));
        Ok([Some(dy), None, of_terms].into())
    }
}

impl Primitive for AddToGathered {
    fn batch(&self, op: &Batch) -> Result<Several<Tensor>> {
        let (along, indices) = self.0.batched(op);
        Ok(apply_built_in(Self(along), [op.stacked(0), indices, op.stacked(2)]).into())
    }

    fn export(&self, inputs: &[Tensor], _: &[TensorSpec]) -> Result<Several<Tensor>> {
        let [array, indices, terms] = [0, 1, 2].map(|input| inputs[input].clone());
        Ok((scatter_into_zeros(self.0, terms, indices, array.dynamic_shape()) + array).into())
    }
}

/// Turns coordinates in an array of the given shape into row-major positions, and checks them.
#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) struct FlatIndex(Sizes);

impl Op for FlatIndex {
    fn name(&self) -> &'static str {
        "FlatIndex"
    }

    fn infer(&self, inputs: &[Tensor]) -> Result<Several<TensorSpec>> {
        let [coordinates] = specs(inputs)?;
        ensure!(coordinates.dtype.is_integer(), DType, "the indices must be integers");
        self.0.shape(inputs)?.check_limits()?;
        let shape = coordinates.shape.iter().take(coordinates.shape.rank() - 1).collect();
        Ok(TensorSpec::of(DType::I64, shape).into())
    }

    fn run(&self, inputs: &mut [Tensor], outputs: &[TensorSpec]) -> Result<Several<Tensor>> {
        let (shape, coordinates) = (self.0.shape(inputs)?, inputs[0].integers()?);
        let dims = shape.dims()?;
        let mut out = Tensor::zeroed(&outputs[0])?;
        for (position, point) in
            out.values_mut::<i64>()?.iter_mut().zip(coordinates.chunks(dims.len().max(1)))
        {
            for (&index, &size) in point.iter().zip(dims) {
                ensure!(
                    (0..size as i64).contains(&index),
                    OutOfRange,
                    "index {point:?} is outside shape {shape}"
                );
                *position = *position * size as i64 + index;
            }
        }
        Ok(out.into())
    }
}

impl Primitive for FlatIndex {
    fn runs_on_host(&self) -> bool {
        true
    }

    fn batch(&self, op: &Batch) -> Result<Several<Tensor>> {
        op.leading(1)
    }

    fn export(&self, inputs: &[Tensor], _: &[TensorSpec]) -> Result<Several<Tensor>> {
        let (shape, coordinates) = (self.0.argument(inputs), crate::cast(&inputs[0], DType::I64));
        let strides: DynamicShape = (1..=shape.len()).map(|axis| product(&shape[axis..])).collect();
        let is_inside = crate::logical_and(
            crate::greater_equal(&coordinates, 0),
            crate::less(&coordinates, shape.to_vector(DType::I64)),
        );
        let positions = crate::reduce_sum(coordinates * strides.to_vector(DType::I64), -1);
        // The op that uses the positions refuses -1.
        Ok(crate::select(crate::reduce_all(is_inside, -1), positions, -1).into())
    }
}
