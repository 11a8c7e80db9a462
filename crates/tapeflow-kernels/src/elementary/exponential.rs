//! The exponential function.

use super::format::{Format, at_least, limit};
use super::series::polynomial;

/// `e^x` as `2^n (1 + growth)`.
#[derive(Clone, Copy)]
pub(super) struct Exponential<T> {
    /// `n + ROUNDER`.
    pub(super) shifted: T,
    pub(super) growth: T,
}

/// An exponent as `n log(2) + rest`.
#[derive(Clone, Copy)]
pub(super) struct Reduced<T> {
    /// `n + ROUNDER`.
    pub(super) shifted: T,
    pub(super) rest: T,
}

impl<T: Format> Reduced<T> {
    /// For `x` not far outside `EXP_RANGE`.
    #[inline(always)]
    pub(super) fn of(x: T) -> Self {
        let (shifted, n) = doublings(x);
        Self { shifted, rest: x - n * T::LN_2_PARTS.0 - n * T::LN_2_PARTS.1 }
    }

    /// For `high + low`. Rounding that sum would cost as many units in the last place as its size.
    #[inline(always)]
    pub(super) fn of_sum(high: T, low: T) -> Self {
        let (shifted, n) = doublings(high + low);
        Self { shifted, rest: (high - n * T::LN_2_PARTS.0) + (low - n * T::LN_2_PARTS.1) }
    }

    /// The exponential, as precise as `series` is.
    #[inline(always)]
    pub(super) fn raised_by(self, series: &[T]) -> Exponential<T> {
        let Self { shifted, rest } = self;
        Exponential { shifted, growth: rest + rest * rest * polynomial(rest, series) }
    }
}

impl<T: Format> Exponential<T> {
    /// `e^x`, for `x` not far outside `EXP_RANGE`.
    #[inline(always)]
    pub(super) fn of(x: T) -> Self {
        Reduced::of(x).raised_by(T::SERIES.exp)
    }

    /// The value.
    #[inline(always)]
    pub(super) fn value(self) -> T {
        scaled(T::ONE + self.growth, self.shifted)
    }

    /// Half the value, which may be finite where the value is not.
    #[inline(always)]
    pub(super) fn half(self) -> T {
        scaled(T::ONE + self.growth, self.shifted - T::ONE)
    }
}

/// The whole number nearest to `x / log(2)`, with `ROUNDER` added and without.
#[inline(always)]
pub(super) fn doublings<T: Format>(x: T) -> (T, T) {
    let shifted = x * T::LOG2_E() + T::ROUNDER;
    (shifted, shifted - T::ROUNDER)
}

/// `2^n x`, where `shifted` is `n + ROUNDER`. `2^n` alone leaves the range before the result does.
#[inline(always)]
pub(super) fn scaled<T: Format>(x: T, shifted: T) -> T {
    let (first, second) = shifted.power_of_two_in_halves();
    x * first * second
}

#[inline(always)]
pub(super) fn exp<T: Format>(x: T) -> T {
    Exponential::of(limit(x, T::EXP_RANGE)).value()
}

#[inline(always)]
pub(super) fn expm1<T: Format>(x: T) -> T {
    let highest = T::EXP_RANGE.1 - T::ONE;
    let Exponential { shifted, growth } = Exponential::of(limit(x, (T::of(-40.0), highest)));
    let half_scale = (shifted - T::ONE).power_of_two();
    let half = half_scale * growth + (half_scale - T::of(0.5));
    (if shifted == T::ROUNDER { growth } else { half + half }).copysign(x)
}

#[inline(always)]
pub(super) fn sigmoid<T: Format>(x: T) -> T {
    Sigmoid::at(x)
}

/// A function of an exponential, in stages.
pub(super) trait Staged<T: Format>: 'static {
    fn exponent(x: T) -> Reduced<T>;

    fn finish(x: T, exponential: Exponential<T>) -> T;

    /// All the stages for one element, which gives the same bits.
    #[inline(always)]
    fn at(x: T) -> T {
        Self::finish(x, Self::exponent(x).raised_by(T::SERIES.exp))
    }
}

pub(super) struct Sigmoid;

impl<T: Format> Staged<T> for Sigmoid {
    #[inline(always)]
    fn exponent(x: T) -> Reduced<T> {
        // Within these, the power of two is one normal number, or at the top infinity.
        let top = T::EXP_RANGE.1 - T::ONE;
        Reduced::of(limit(-x, (T::of(-40.0), top)))
    }

    #[inline(always)]
    fn finish(_: T, Exponential { shifted, growth }: Exponential<T>) -> T {
        T::ONE / (T::ONE + (T::ONE + growth) * shifted.power_of_two())
    }
}

/// `x sigmoid(x)`, which is 0 at minus infinity.
pub(super) struct Silu;

impl<T: Format> Staged<T> for Silu {
    #[inline(always)]
    fn exponent(x: T) -> Reduced<T> {
        Sigmoid::exponent(x)
    }

    #[inline(always)]
    fn finish(x: T, exponential: Exponential<T>) -> T {
        at_least(x, T::min_value()) * Sigmoid::finish(x, exponential)
    }
}
