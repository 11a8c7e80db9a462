//! Labels as users have them, fitted to predictions. Losses and metrics share these rules.
//!
//! Labels are converted and checked on the CPU. They come from there, often in a dtype that a GPU
//! lacks, and a check on a GPU would wait for all its work.

use crate::engine::device::on_host;
use crate::engine::error::ensure;
use crate::engine::ops::cast::cast_if_needed;
use crate::engine::ops::require::{require, require_shape};
use crate::{DType, Dim, Result, Tensor, cast, equal, expand_dims, reshape, squeeze};
use crate::{greater_equal, less, logical_and, not_equal};

/// The labels as `dtype`.
pub(crate) fn converted(labels: Tensor, dtype: DType) -> Tensor {
    on_host(|| cast_if_needed(labels, dtype))
}

/// `x` with `shape`. It may have or lack a last axis of size 1, but is never broadcast. An error
/// calls it `what`.
pub(crate) fn fitted(x: Tensor, shape: &[Dim], what: &'static str) -> Result<Tensor> {
    let (rank, may_be_one) = (x.rank()?, |size: &Dim| size.known().is_none_or(|size| size == 1));
    if rank == shape.len() + 1 && may_be_one(&x.dim(-1)) {
        return Ok(reshape(require_shape(x, &[shape, &[1.into()]].concat(), what)?, shape));
    }
    let lacks_axis = rank + 1 == shape.len() && may_be_one(&shape[rank]);
    require_shape(if lacks_axis { expand_dims(x, -1) } else { x }, shape, what)
}

/// A column as a vector.
pub(crate) fn without_unit_axis(x: &Tensor) -> Result<Tensor> {
    let rank = x.rank()?;
    Ok(if rank > 1 && x.shape()?.size(rank - 1) == Some(1) { squeeze(x, -1) } else { x.clone() })
}

/// The truth and the prediction with one shape. A predicted vector is a column if the truth is.
pub(crate) fn paired(truth: Tensor, prediction: Tensor) -> Result<[Tensor; 2]> {
    let is_column = (truth.rank()?, prediction.rank()?) == (2, 1);
    let prediction = if is_column { expand_dims(prediction, -1) } else { prediction };
    Ok([fitted(truth, &prediction.dynamic_shape(), "the truth")?, prediction])
}

/// The shape of `scores` without its last axis.
pub(crate) fn rows_of(scores: &Tensor) -> Result<Vec<Dim>> {
    ensure!(scores.rank()? > 0, Shape, "a scalar has no axis of classes");
    Ok(scores.dynamic_shape()[..scores.rank()? - 1].to_vec())
}

/// The numbers of classes as integers. Floats must be whole.
pub(crate) fn class_numbers(labels: Tensor) -> Result<Tensor> {
    let dtype = labels.dtype();
    let is_real = dtype.is_integer() || dtype.is_floating() || dtype == DType::Bool;
    ensure!(is_real, DType, "the labels must be the numbers of classes, not {dtype}");
    let numbers = converted(labels.clone(), DType::I64);
    if !dtype.is_floating() {
        return Ok(numbers);
    }
    let is_whole = on_host(|| equal(cast(&numbers, dtype), labels));
    Ok(require(numbers, is_whole, "a label is the number of a class, but one is not whole"))
}

/// Which of the `i64` `numbers` are in `0..count`.
pub(crate) fn are_below(count: Dim, numbers: &Tensor) -> Tensor {
    on_host(|| logical_and(greater_equal(numbers, 0), less(numbers, count)))
}

/// As [`class_numbers`], of which there are `count`.
pub(crate) fn classes_below(count: Dim, labels: Tensor) -> Result<Tensor> {
    let numbers = class_numbers(labels)?;
    let is_class = are_below(count, &numbers);
    let complaint = "a label is not the number of a class; to leave it out, set `ignore_class`";
    Ok(require(numbers, is_class, complaint))
}

/// Which labels are not `class`, which their own dtype need not be able to hold.
pub(crate) fn other_than(class: i64, labels: &Tensor) -> Tensor {
    on_host(|| not_equal(cast(labels, DType::F64), class as f64))
}
