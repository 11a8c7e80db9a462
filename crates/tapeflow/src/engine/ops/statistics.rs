//! Reductions that are composed of others.

use super::cast::compose_in_full_precision;
use super::elementwise::arithmetic::gap;
use super::norms::root;
use super::reduce::reduce_mean_square;
use super::rescale::{Shifted, in_units, unit_for};
use crate::math::*;
use crate::{Axes, DType, IntoAxes, IntoTensor, Tensor, keep_dims, reshape, select, stop_gradient};

/// `log(sum(exp(x)))` over `axes`, without overflow. An element of -∞ gets a gradient of 0.
#[track_caller]
pub fn reduce_logsumexp(x: impl IntoTensor, axes: impl IntoAxes) -> Tensor {
    let axes = axes.into();
    compose_in_full_precision("LogSumExp", [x.into_tensor()], |[x]| {
        x.dtype().require(DType::is_floating)?;
        let max = reduce_max(stop_gradient(&x), keep_dims(axes.clone()));
        let shift = select(logical_and(is_inf(&max), less(&max, 0)), 0, &max);
        // The largest term is 1, unless all are 0 and the result is the maximum.
        let total = reduce_sum(exp(gap(x, shift)), axes);
        let total = select(equal(&total, 0), 1, total);
        Ok(reshape(max, total.dynamic_shape()) + log(total))
    })
}

/// The variance over `axes`, dividing by the number of elements.
#[track_caller]
pub fn reduce_variance(x: impl IntoTensor, axes: impl IntoAxes) -> Tensor {
    let axes = axes.into();
    compose_in_full_precision("Variance", [x.into_tensor()], |[x]| {
        x.dtype().require(DType::is_differentiable)?;
        Ok(variance(Shifted::new(x, &axes).values, axes))
    })
}

/// The root of [`reduce_variance`]. Its gradient is 0 where the values are equal.
#[track_caller]
pub fn reduce_std(x: impl IntoTensor, axes: impl IntoAxes) -> Tensor {
    let axes = axes.into();
    compose_in_full_precision("Deviation", [x.into_tensor()], |[x]| {
        x.dtype().require(DType::is_differentiable)?;
        let Shifted { values, peak, .. } = Shifted::new(x, &axes);
        let unit = unit_for(peak);
        let deviation = root(variance(in_units(values, &unit), axes));
        Ok(reshape(unit, deviation.dynamic_shape()) * deviation)
    })
}

fn variance(x: Tensor, axes: Axes) -> Tensor {
    let centred = &x - reduce_mean(&x, keep_dims(axes.clone()));
    if centred.dtype().is_complex() {
        return reduce_mean(real(conj(&centred) * centred), axes);
    }
    reduce_mean_square(centred, axes)
}

/// The mean and the biased variance over `axes`.
#[track_caller]
pub fn moments(x: impl IntoTensor, axes: impl Into<Axes>) -> [Tensor; 2] {
    let (x, axes) = (x.into_tensor(), axes.into());
    [reduce_mean(&x, axes.clone()), reduce_variance(x, axes)]
}

/// `x / sqrt(mean(x²) + epsilon)` along the last axis, also where the squares would overflow.
pub(crate) fn over_root_mean_square(x: Tensor, epsilon: f64) -> Tensor {
    let peak = reduce_max(abs(stop_gradient(&x)), keep_dims(-1));
    let unit = unit_for(maximum(peak, epsilon.sqrt()));
    let x = in_units(x, &unit);
    rsqrt(reduce_mean_square(x.clone(), keep_dims(-1)) + epsilon / &unit / &unit) * x
}

/// The statistics of real values over some axes, which are kept.
pub(crate) struct Moments {
    pub(crate) mean: Tensor,
    /// The biased variance.
    pub(crate) variance: Tensor,
    /// The values less their mean, in some unit.
    centred: Tensor,
    /// `1 / sqrt(variance + epsilon)`, in that unit.
    factor: Tensor,
}

impl Moments {
    pub(crate) fn new(x: Tensor, axes: impl Into<Axes>, epsilon: f64) -> Self {
        let axes = keep_dims(axes);
        let Shifted { values, origin, peak } = Shifted::new(x, &axes);
        let unit = unit_for(maximum(peak, epsilon.sqrt()));
        let values = in_units(values, &unit);
        let mean = reduce_mean(&values, axes.clone());
        let centred = values - &mean;
        let variance = reduce_mean(square(&centred), axes);
        Self {
            factor: rsqrt(&variance + epsilon / &unit / &unit),
            mean: mean * &unit + origin,
            variance: variance * &unit * unit,
            centred,
        }
    }

    /// `(x - mean) / sqrt(variance + epsilon) * scale + offset`.
    pub(crate) fn normalized(self, scale: Tensor, offset: Tensor) -> Tensor {
        self.centred * (self.factor * scale) + offset
    }
}
