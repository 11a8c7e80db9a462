//! Reductions that are composed of others.

use super::cast::in_full_precision;
use super::elementwise::arithmetic::{conj, real, squared_difference};
use super::elementwise::logic::is_finite;
use crate::op::compose;
use crate::{Axes, DType, IntoTensor, Tensor};
use crate::{
    equal, exp, keep_dims, log, reduce_max, reduce_mean, reduce_sum, reshape, select, sqrt, square,
    stop_gradient,
};

/// `log(sum(exp(x)))` over `axes`, without overflow.
#[track_caller]
pub fn reduce_logsumexp(x: impl IntoTensor, axes: impl Into<Axes>) -> Tensor {
    let axes = axes.into();
    compose("LogSumExp", [x.into_tensor()], |[x]| {
        x.dtype().require(DType::is_floating)?;
        Ok(in_full_precision(x, |x| {
            let max = reduce_max(stop_gradient(&x), keep_dims(axes.clone()));
            let shift = select(is_finite(&max), max, 0);
            let shifted = log(reduce_sum(exp(x - &shift), axes));
            reshape(shift, shifted.dynamic_shape()) + shifted
        }))
    })
}

/// The variance over `axes`, dividing by the number of elements.
#[track_caller]
pub fn reduce_variance(x: impl IntoTensor, axes: impl Into<Axes>) -> Tensor {
    let axes = axes.into();
    compose("Variance", [x.into_tensor()], |[x]| {
        x.dtype().require(DType::is_differentiable)?;
        Ok(in_full_precision(x, |x| {
            let mean = reduce_mean(&x, keep_dims(axes.clone()));
            real(reduce_mean(squared_difference(x, mean), axes))
        }))
    })
}

/// The root of [`reduce_variance`].
#[track_caller]
pub fn reduce_std(x: impl IntoTensor, axes: impl Into<Axes>) -> Tensor {
    sqrt(reduce_variance(x, axes))
}

/// The Euclidean norm over `axes`. Its gradient at 0 is 0.
#[track_caller]
pub fn norm(x: impl IntoTensor, axes: impl Into<Axes>) -> Tensor {
    let axes = axes.into();
    compose("Norm", [x.into_tensor()], |[x]| {
        let is_complex = x.dtype().require(DType::is_differentiable)?.is_complex();
        Ok(in_full_precision(x, |x| {
            let sum = reduce_sum(if is_complex { real(conj(&x) * x) } else { square(x) }, axes);
            let is_zero = equal(&sum, 0);
            select(&is_zero, 0, sqrt(select(&is_zero, 1, sum)))
        }))
    })
}
