//! The hyperbolic functions and their inverses.

use super::exponential::{Exponential, Reduced, Staged};
use super::format::{Format, at_most};
use super::logarithm::log1p;
use super::series::odd_polynomial;

#[inline(always)]
pub(super) fn sinh<T: Format>(x: T) -> T {
    let (size, half) = (x.abs(), half_exp(x));
    let near = odd_polynomial(size, size * size, T::SERIES.sinh);
    (if size < T::ONE { near } else { half - T::of(0.25) / half }).copysign(x)
}

#[inline(always)]
pub(super) fn cosh<T: Format>(x: T) -> T {
    let half = half_exp(x);
    half + T::of(0.25) / half
}

#[inline(always)]
pub(super) fn tanh<T: Format>(x: T) -> T {
    Tanh::at(x)
}

pub(super) struct Tanh;

impl<T: Format> Staged<T> for Tanh {
    #[inline(always)]
    fn exponent(x: T) -> Reduced<T> {
        let size = at_most(x.abs(), T::of(20.0));
        Reduced::of(size + size)
    }

    #[inline(always)]
    fn finish(x: T, Exponential { shifted, growth }: Exponential<T>) -> T {
        let scale = shifted.power_of_two();
        let expm1 = scale * growth + (scale - T::ONE);
        (expm1 / (expm1 + T::of(2.0))).copysign(x)
    }
}

#[inline(always)]
pub(super) fn asinh<T: Format>(x: T) -> T {
    let (size, square) = (x.abs(), x * x);
    log_of_growth(size, size + square / (T::ONE + (T::ONE + square).sqrt())).copysign(x)
}

#[inline(always)]
pub(super) fn acosh<T: Format>(x: T) -> T {
    let excess = x - T::ONE;
    let acosh = log_of_growth(x, excess + (excess * excess + (excess + excess)).sqrt());
    if x < T::ONE { T::nan() } else { acosh }
}

#[inline(always)]
pub(super) fn atanh<T: Format>(x: T) -> T {
    let (size, twice) = (x.abs(), x.abs() + x.abs());
    let atanh = T::of(0.5) * log1p(twice + twice * size / (T::ONE - size));
    if size > T::ONE { T::nan() } else { atanh.copysign(x) }
}

/// `e^|x| / 2`.
#[inline(always)]
fn half_exp<T: Format>(x: T) -> T {
    Exponential::of(at_most(x.abs(), T::EXP_RANGE.1)).half()
}

/// `log(1 + growth)`, where the growth tends to `2 size`, and overflows for a large `size`.
#[inline(always)]
fn log_of_growth<T: Format>(size: T, growth: T) -> T {
    let is_large = size > T::ONE / T::epsilon();
    log1p(if is_large { size } else { growth }) + if is_large { T::LN_2() } else { T::ZERO }
}
