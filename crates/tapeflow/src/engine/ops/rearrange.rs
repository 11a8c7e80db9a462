//! Orders and grids that are made by arithmetic on indices.

use super::create::iota;
use super::require::require;
use crate::engine::error::ensure;
use crate::engine::op::compose;
use crate::engine::tensor::resolve_axis;
use crate::*;

/// Moves the elements `shift` places along `axis`. Those that leave one end come in at the other.
#[track_caller]
pub fn roll(x: impl IntoTensor, shift: impl Into<Dim>, axis: isize) -> Tensor {
    let shift = shift.into();
    compose("Roll", [x.into_tensor()], |[x]| {
        let len = maximum(x.dim(axis).to_tensor(DType::I64), 1);
        let from = (iota(&x.dim(axis)) - shift.to_tensor(DType::I64) % &len) % len;
        Ok(gather(x, from, axis))
    })
}

/// Reverses the start of each sequence: for index `i` along `batch_axis`, the first `lengths[i]`
/// elements along `seq_axis`.
#[track_caller]
pub fn reverse_sequence(
    x: impl IntoTensor,
    lengths: impl IntoTensor,
    seq_axis: isize,
    batch_axis: isize,
) -> Tensor {
    compose("ReverseSequence", [x.into_tensor(), lengths.into_tensor()], |[x, lengths]| {
        let rank = x.rank()?;
        let first = [resolve_axis(batch_axis, rank)?, resolve_axis(seq_axis, rank)?];
        ensure!(first[0] != first[1], InvalidArgument, "the two axes are the same");
        lengths
            .dtype()
            .require(DType::is_integer)
            .and(lengths.shape()?.of_rank::<1>("a vector of lengths"))?;
        let (lengths, places) = (expand_dims(cast(lengths, DType::I64), 1), iota(&x.dim(seq_axis)));
        let lengths = require(lengths.clone(), greater_equal(lengths, 0), "a length is negative");
        let from = select(less(&places, &lengths), lengths - 1 - &places, places);
        let order: Vec<_> =
            first.into_iter().chain((0..rank).filter(|axis| !first.contains(axis))).collect();
        let back: Vec<_> =
            (0..rank).filter_map(|axis| order.iter().position(|&own| own == axis)).collect();
        Ok(transpose(
            gather_with(transpose(x, order), from, GatherOptions::default().batch_dims(1)),
            back,
        ))
    })
}

/// For each of `lengths`, a row of `maxlen` flags that starts with that many true ones.
#[track_caller]
pub fn sequence_mask(lengths: impl IntoTensor, maxlen: impl Into<Dim>) -> Tensor {
    let maxlen = maxlen.into();
    compose("SequenceMask", [lengths.into_tensor()], |[lengths]| {
        lengths.dtype().require(DType::is_integer)?;
        Ok(less(iota(&maxlen), expand_dims(cast(lengths, DType::I64), -1)))
    })
}

/// The coordinates of the grid of two vectors, with `x` across and `y` down.
#[track_caller]
pub fn meshgrid(x: impl IntoTensor, y: impl IntoTensor) -> [Tensor; 2] {
    let (x, y) = (reshape(x, [1, -1]), reshape(y, [-1, 1]));
    let shape = [y.dim(0), x.dim(1)];
    [broadcast_to(x, shape.clone()), broadcast_to(y, shape)]
}

/// The permutation that undoes `order`, a vector that holds each of its indices once.
#[track_caller]
pub fn invert_permutation(order: impl IntoTensor) -> Tensor {
    compose("InvertPermutation", [order.into_tensor()], |[order]| {
        order.shape()?.of_rank::<1>("a vector")?;
        let places = cast(iota(&order.dim(0)), order.dtype());
        let inverse = tensor_scatter_nd_update(&order, expand_dims(&order, 1), &places);
        Ok(require(
            inverse.clone(),
            equal(gather(inverse, order, 0), places),
            "an index occurs twice",
        ))
    })
}
