//! Products that are composed of others.

use super::cast::compose_in_full_precision;
use super::dims::product;
use super::elementwise::conjugate;
use super::require::require_shape;
use crate::engine::error::ensure;
use crate::engine::op::compose;
use crate::engine::tensor::{alike, resolve_axis, sizes_agree};
use crate::*;

/// The conjugate of the transpose of each matrix.
#[track_caller]
pub fn adjoint(x: impl IntoTensor) -> Tensor {
    conjugate(linalg::matrix_transpose(x))
}

/// The product of each matrix of `a` with the last axis of `b`.
#[track_caller]
pub fn matvec(a: impl IntoTensor, b: impl IntoTensor) -> Tensor {
    compose("MatVec", alike(a, b), |[a, b]| Ok(squeeze(matmul(a, expand_dims(b, -1)), -1)))
}

/// The cross product along the last axis, which has size 3.
#[track_caller]
pub fn cross(a: impl IntoTensor, b: impl IntoTensor) -> Tensor {
    compose_in_full_precision("Cross", alike(a, b), |operands| {
        let [a, b] = operands.map(|x| unstack(x, 3, -1));
        Ok(stack([(1, 2), (2, 0), (0, 1)].map(|(i, j)| &a[i] * &b[j] - &a[j] * &b[i]), -1))
    })
}

/// Sums the products of `a` and `b` over pairs of their axes. The result has the other axes of `a`,
/// and then those of `b`.
#[track_caller]
pub fn tensordot(a: impl IntoTensor, b: impl IntoTensor, axes: [&[isize]; 2]) -> Tensor {
    compose("Tensordot", alike(a, b), |[a, b]| {
        let split = |x: &Tensor, axes: &[isize]| -> Result<_> {
            let rank = x.rank()?;
            let summed =
                axes.iter().map(|&axis| resolve_axis(axis, rank)).collect::<Result<Vec<_>>>()?;
            Ok([(0..rank).filter(|axis| !summed.contains(axis)).collect(), summed])
        };
        let ([rows, a_inner], [cols, b_inner]): ([Vec<_>; 2], [Vec<_>; 2]) =
            (split(&a, axes[0])?, split(&b, axes[1])?);
        let (a_shape, b_shape) = (a.shape()?, b.shape()?);
        let agree = a_inner.len() == b_inner.len()
            && a_inner
                .iter()
                .zip(&b_inner)
                .all(|(&i, &j)| sizes_agree(a_shape.size(i), b_shape.size(j)));
        ensure!(agree, Shape, "the axes to sum over differ in number or in size");
        let sizes = |x: &Tensor, axes: &[usize]| {
            axes.iter().map(|&axis| x.dim(axis as isize)).collect::<Vec<_>>()
        };
        let mut expected = b.dynamic_shape();
        b_inner.iter().zip(sizes(&a, &a_inner)).for_each(|(&axis, size)| expected[axis] = size);
        let b = require_shape(b, &expected, "the second operand")?;
        let matrix = |x: &Tensor, sides: [&[usize]; 2]| {
            reshape(transpose(x, sides.concat()), sides.map(|axes| product(&sizes(x, axes))))
        };
        let shape = [sizes(&a, &rows), sizes(&b, &cols)].concat();
        Ok(reshape(
            matmul(matrix(&a, [&rows, &a_inner]), matrix(&b, [&b_inner, &cols])),
            &shape[..],
        ))
    })
}
