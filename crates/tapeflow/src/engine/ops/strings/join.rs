//! Several strings as one.

use super::shape_of_strings;
use crate::engine::error::ensure;
use crate::engine::op::{Routine, compose, try_compose};
use crate::engine::ops::dims::product;
use crate::engine::tensor::{Pool, resolve_axis};
use crate::{DType, Integers, IntoTensor, Result, Shape, Tensor, TensorSpec};
use crate::{constant, reshape, transpose};

/// The strings in the same place of each of `parts`, with `separator` between them. The parts have
/// one shape, except that any may be a scalar.
#[track_caller]
pub fn join(parts: impl IntoIterator<Item: IntoTensor>, separator: impl AsRef<[u8]>) -> Tensor {
    let (parts, separator) = (crate::engine::ops::join::tensors(parts), separator.as_ref());
    let joined = try_compose("StringJoin", [], |[]| {
        ensure!(!parts.is_empty(), InvalidArgument, "there is nothing to join");
        let own = separator.to_vec();
        let kernel = move |x: &[Tensor]| {
            let (shape, mut pool) = (common_shape(x)?, Pool::default());
            let parts = x.iter().map(Tensor::strings).collect::<Result<Vec<_>>>()?;
            for place in 0..shape.len().unwrap_or(0) {
                pool.push_joined(parts.iter().map(|part| part.get(place % part.len())), &own)?;
            }
            Ok(vec![pool.into_tensor(shape)?])
        };
        let rule = |x: &[Tensor]| Ok(vec![TensorSpec::of(DType::String, common_shape(x)?)]);
        let routine = Routine::new("StringJoin", rule, kernel).attr("separator", separator);
        Ok(routine.attr("N", parts.len()).apply(parts))
    });
    Tensor::or_failed(DType::String, joined)
}

fn common_shape(parts: &[Tensor]) -> Result<Shape> {
    parts.iter().try_fold(Shape::SCALAR, |common, part| match shape_of_strings(part)? {
        own if own.rank() == 0 => Ok(common),
        own if common.rank() == 0 => Ok(own.clone()),
        own => common.merge(own),
    })
}

/// The strings along `axes` as one, with `separator` between them. The first of `axes` is the one
/// that changes fastest.
///
/// ```
/// let rows = tapeflow::strings::reduce_join([["a", "b"], ["c", "d"]], [-1], "+");
/// assert_eq!(rows.to_vec::<String>()?, ["a+b", "c+d"]);
/// # Ok::<(), tapeflow::Error>(())
/// ```
#[track_caller]
pub fn reduce_join(x: impl IntoTensor, axes: impl Integers, separator: impl AsRef<[u8]>) -> Tensor {
    let (axes, separator): (Vec<_>, _) = (axes.integers().collect(), separator.as_ref());
    compose("ReduceJoin", [x.into_tensor()], |[x]| {
        let (rank, shape) = (x.rank()?, x.dynamic_shape());
        let joined = axes.iter().rev().map(|&axis| resolve_axis(axis, rank));
        let joined = joined.collect::<Result<Vec<_>>>()?;
        let kept: Vec<_> = (0..rank).filter(|axis| !joined.contains(axis)).collect();
        ensure!(kept.len() + joined.len() == rank, InvalidArgument, "an axis is named twice");
        let mut sizes: Vec<_> = kept.iter().map(|&axis| shape[axis].clone()).collect();
        sizes.push(product(joined.iter().map(|&axis| &shape[axis])));
        let rows = reshape(transpose(x, [kept, joined].concat()), &sizes[..]);
        Ok(joining_rows(separator).apply([rows, constant(-1)]))
    })
}

fn joining_rows(separator: &[u8]) -> Routine {
    let leading = |x: &Tensor| -> Result<Shape> {
        Ok(shape_of_strings(x)?.iter().take(x.rank()? - 1).collect())
    };
    let own = separator.to_vec();
    let kernel = move |x: &[Tensor]| {
        let (shape, len, mut pool) = (leading(&x[0])?, x[0].dims()?.last(), Pool::default());
        let mut strings = x[0].strings()?.iter();
        pool.reserve(0, shape.len().unwrap_or(0))?;
        for _ in 0..shape.len().unwrap_or(0) {
            pool.push_joined(strings.by_ref().take(len.copied().unwrap_or(0)), &own)?;
        }
        Ok(vec![pool.into_tensor(shape)?])
    };
    let rule = move |x: &[Tensor]| Ok(vec![TensorSpec::of(DType::String, leading(&x[0])?)]);
    Routine::new("ReduceJoin", rule, kernel).attr("separator", separator)
}
