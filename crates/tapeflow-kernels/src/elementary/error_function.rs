//! The error function and the normal distribution.

use super::exponential::{Exponential, Reduced};
use super::format::{Format, at_most};
use super::series::polynomial;

const FRAC_1_SQRT_TAU: f64 = 0.398_942_280_401_432_7;

/// The parts of the error function whose form depends on the precision.
pub(super) trait Tails: Format {
    /// Past this, `erfc` is 0.
    const REACH: Self;

    /// `erf(self)`, from 0 to 1.
    fn small_erf(self) -> Self;
    /// `e^(self²) erfc(self)`, from 0 to where `erfc` underflows.
    fn scaled_erfc(self) -> Self;
}

impl Tails for f32 {
    const REACH: f32 = 11.0;

    #[inline(always)]
    fn small_erf(self) -> f32 {
        self * polynomial(self * self, Self::SERIES.erf)
    }

    #[inline(always)]
    fn scaled_erfc(self) -> f32 {
        let t = 2.0 / (2.0 + self);
        t * polynomial(t - 0.5, Self::SERIES.erfc)
    }
}

impl Tails for f64 {
    const REACH: f64 = 28.0;

    #[inline(always)]
    fn small_erf(self) -> f64 {
        // Scaled, so that the second term is not flushed to zero for the least arguments.
        let scaled = 8.0 * self;
        (scaled + scaled * polynomial(self * self, Self::SERIES.erf)) * 0.125
    }

    #[inline(always)]
    fn scaled_erfc(self) -> f64 {
        let t = self / (4.0 + self);
        (1.0 + t * polynomial(t - 0.5, Self::SERIES.erfc)) / (1.0 + 2.0 * self)
    }
}

#[inline(always)]
pub(super) fn erf<T: Tails>(x: T) -> T {
    let size = at_most(x.abs(), T::of(6.0));
    let far = T::ONE - Exponential::of(-size * size).value() * size.scaled_erfc();
    let near = size.small_erf();
    (if size < T::ONE { near } else { far }).copysign(x)
}

#[inline(always)]
pub(super) fn erfc<T: Tails>(x: T) -> T {
    let size = at_most(x.abs(), T::REACH);
    let tail = gaussian(size, T::ONE) * size.scaled_erfc();
    if x < T::ZERO { T::of(2.0) - tail } else { tail }
}

#[inline(always)]
pub(super) fn normal<T: Tails>(x: T) -> (T, T) {
    let size = at_most(x.abs(), T::REACH * T::SQRT_2());
    let bell = gaussian(size, T::of(0.5));
    let tail = T::of(0.5) * bell * (size * T::FRAC_1_SQRT_2()).scaled_erfc();
    (if x < T::ZERO { tail } else { T::ONE - tail }, bell * T::of(FRAC_1_SQRT_TAU))
}

/// `e^(-s x²)` for `s` a power of two, without rounding the square.
#[inline(always)]
fn gaussian<T: Format>(x: T, s: T) -> T {
    let high = x.upper_half();
    Reduced::of_sum(-s * high * high, s * (high - x) * (high + x)).raised_by(T::SERIES.exp).value()
}
