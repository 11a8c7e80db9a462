//! Selections whose size depends on the values.

use super::create::iota;
use super::dims::product;
use super::require::{require, require_shape};
use super::scatter::{Merge, Scatter};
use crate::engine::error::{ensure, try_with_capacity};
use crate::engine::graph::Raw;
use crate::engine::op::{Op, Primitive, Several, apply_built_in, compose, try_compose};
use crate::engine::tensor::{alike, resolve_axis};
use crate::*;

/// The `i64` coordinates of the elements that are true or not zero, one row for each. This is
/// TensorFlow's `where` with one argument; its form with three is [`select`].
#[track_caller]
pub fn where_(condition: impl IntoTensor) -> Tensor {
    compose("Where", [condition.into_tensor()], |[condition]| {
        Ok(apply_built_in(Coordinates, cast(condition, DType::Bool)))
    })
}

/// The indices at which a vector is true.
fn places(mask: Tensor) -> Tensor {
    squeeze(where_(mask), 1)
}

/// The slices of `x` where `mask` is true. The mask's axes match the axes of `x` from `axis` on,
/// and become one axis of the result.
///
/// ```
/// let kept = tapeflow::boolean_mask([1, 2, 3], [true, false, true], 0);
/// assert_eq!(kept.to_vec::<i32>()?, [1, 3]);
/// # Ok::<(), tapeflow::Error>(())
/// ```
#[track_caller]
pub fn boolean_mask(x: impl IntoTensor, mask: impl IntoTensor, axis: isize) -> Tensor {
    compose("BooleanMask", [x.into_tensor(), mask.into_tensor()], |[x, mask]| {
        let (first, shape) = (resolve_axis(axis, x.rank()?)?, x.dynamic_shape());
        let covered: Shape = x.shape()?.iter().skip(first).take(mask.rank()?).collect();
        TensorSpec::of(DType::Bool, covered).check_fit(mask.spec()?, "the mask")?;
        let (covered, after) = shape[first..].split_at(mask.rank()?);
        let (mask, len) = (require_shape(mask, covered, "the mask")?, [product(covered)]);
        let merged = [&shape[..first], &len, after].concat();
        Ok(gather(reshape(x, &merged[..]), places(reshape(mask, len)), first as isize))
    })
}

/// Distributes the slices of `data` among `count` tensors, each slice to the tensor that
/// `partitions` names for it.
#[track_caller]
pub fn dynamic_partition(
    data: impl IntoTensor,
    partitions: impl IntoTensor,
    count: usize,
) -> Vec<Tensor> {
    const MAX_PARTS: usize = 1 << 16;
    let data = data.into_tensor();
    let dtype = data.dtype();
    let parts =
        try_compose("DynamicPartition", [data, partitions.into_tensor()], |[data, partitions]| {
            ensure!(
                (1..=MAX_PARTS).contains(&count),
                InvalidArgument,
                "cannot deal into {count} parts"
            );
            let partitions = cast(
                &partitions,
                partitions.dtype().require(DType::is_integer).map(|_| DType::I64)?,
            );
            let is_known = logical_and(greater_equal(&partitions, 0), less(&partitions, count));
            let partitions = require(partitions, is_known, "a partition is out of range");
            let (rows, partitions) = flat_rows(&data, &partitions)?;
            let sizes = math::unsorted_segment_sum(ones_like(&partitions), &partitions, count);
            let sizes: DynamicShape = unstack(sizes, count, 0).into_iter().map(Dim::from).collect();
            Ok(split_sizes(gather(rows, argsort(partitions, 0, Direction::Ascending), 0), sizes, 0))
        });
    parts.unwrap_or_else(|error| vec![Tensor::failed(dtype, error); count.clamp(1, MAX_PARTS)])
}

/// `data` and `indices`, flattened to one row of `data` for each index.
fn flat_rows(data: &Tensor, indices: &Tensor) -> Result<(Tensor, Tensor)> {
    let shape = data.dynamic_shape();
    let (leading, row) = shape.split_at(indices.rank()?.min(data.rank()?));
    let indices = require_shape(indices.clone(), leading, "the indices")?;
    let count = [product(leading)];
    Ok((reshape(data, &[&count, row].concat()[..]), reshape(indices, count)))
}

/// Interleaves the tensors of `data`: each slice of `data[i]` goes to the row that `indices[i]`
/// names for it. If several go to one row the last wins, and a row that gets none is zeros.
#[track_caller]
pub fn dynamic_stitch(
    indices: impl IntoIterator<Item: IntoTensor>,
    data: impl IntoIterator<Item: IntoTensor>,
) -> Tensor {
    let (indices, data) = (super::join::tensors(indices), super::join::tensors(data));
    let stitched = try_compose("DynamicStitch", [], |[]| {
        ensure!(
            indices.len() == data.len() && !data.is_empty(),
            InvalidArgument,
            "there are {} lists of indices for {} tensors",
            indices.len(),
            data.len()
        );
        let flat = data.iter().zip(&*indices).map(|(data, indices)| flat_rows(data, indices));
        let (data, indices): (Vec<_>, Vec<_>) = flat.collect::<Result<_>>()?;
        let (indices, data) = (concat(indices, 0), concat(data, 0));
        let mut shape = data.dynamic_shape();
        shape[0] = (maximum(reduce_max(cast(&indices, DType::I64), ..), -1) + 1).into();
        Ok(apply_built_in(Scatter(Merge::Replace), [zeros(shape, data.dtype()), indices, data]))
    });
    Tensor::or_failed(data.first().map_or(DType::F32, Tensor::dtype), stitched)
}

/// The elements of the vector `x` that are not in the vector `y`, and their `i64` indices.
#[track_caller]
pub fn setdiff1d(x: impl IntoTensor, y: impl IntoTensor) -> [Tensor; 2] {
    let [x, y] = alike(x, y);
    Tensor::all_or_failed(
        [x.dtype(), DType::I64],
        try_compose("SetDiff", [x, y], |[x, y]| {
            x.shape()?.of_rank::<1>("a vector").and(y.shape()?.of_rank::<1>("a vector"))?;
            // The elements of `y` come first, and so get the lowest ranks.
            let ([_, ranks], [excluded, _]) = (unique(concat([&y, &x], 0)), unique(&y));
            let ranks = cast(slice(ranks, [y.dim(0)], [-1]), DType::I64);
            let indices = places(greater_equal(ranks, excluded.dim(0).to_tensor(DType::I64)));
            Ok([gather(x, &indices, 0), indices])
        }),
    )
}

/// Repeats each slice of `x` along `axis` as often as `repeats` says: a count for each, or one for
/// all.
#[track_caller]
pub fn repeat(x: impl IntoTensor, repeats: impl IntoTensor, axis: isize) -> Tensor {
    compose("Repeat", [x.into_tensor(), repeats.into_tensor()], |[x, repeats]| {
        repeats.dtype().require(DType::is_integer)?;
        let repeats = broadcast_to(cast(repeats, DType::I64), [x.dim(axis)]);
        let repeats = require(repeats.clone(), greater_equal(repeats, 0), "a count is negative");
        let all = iota(&reduce_sum(&repeats, ..).into());
        Ok(gather(x, searchsorted(cumsum(repeats, 0), all, Side::Right), axis))
    })
}

/// Gives the coordinates of what is true.
#[derive(Debug, PartialEq, Eq, Hash)]
struct Coordinates;

impl Op for Coordinates {
    fn name(&self) -> &'static str {
        "Where"
    }

    fn infer(&self, inputs: &[Tensor]) -> Result<Several<TensorSpec>> {
        Ok(TensorSpec::new(DType::I64, [-1, inputs[0].rank()? as i64]).into())
    }

    fn run(&self, inputs: &mut [Tensor], _: &[TensorSpec]) -> Result<Several<Tensor>> {
        let (dims, flags) = (inputs[0].dims()?, inputs[0].bytes()?);
        let found =
            || flags.iter().enumerate().filter(|(_, flag)| **flag != 0).map(|(place, _)| place);
        let (count, strides) = (found().count(), tapeflow_kernels::strided::strides(dims));
        let mut coordinates = try_with_capacity(count * dims.len())?;
        for place in found() {
            coordinates.extend(
                dims.iter()
                    .zip(&*strides)
                    .map(|(size, &stride)| (place / stride as usize % size) as i64),
            );
        }
        Ok(Tensor::from_vec(coordinates, [count, dims.len()])?.into())
    }
}

impl Primitive for Coordinates {
    fn export(&self, inputs: &[Tensor], outputs: &[TensorSpec]) -> Result<Several<Tensor>> {
        Raw::of("Where", inputs).gives(outputs)
    }
}
