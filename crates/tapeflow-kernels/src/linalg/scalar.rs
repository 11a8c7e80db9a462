//! Real and complex elements, and the two loops over rows that the factorisations are made of.

use std::ops::{Div, Mul};

use num_complex::{Complex, ComplexFloat};
use num_traits::NumAssign;

use crate::Number;
use crate::simd::{fold_pairs, vectorized};

pub(super) trait Scalar:
    Number
    + NumAssign
    + ComplexFloat<Real = f64>
    + From<f64>
    + Mul<f64, Output = Self>
    + Div<f64, Output = Self>
{
    /// The `f64`s in one element.
    const PARTS: usize = size_of::<Self>() / size_of::<f64>();

    fn real(value: f64) -> Self {
        value.into()
    }

    /// The size of the larger part, which is cheaper than `abs` and cannot overflow.
    fn size(self) -> f64 {
        self.re().abs().max(self.im().abs())
    }

    /// The quotient, which overflows only if the result does.
    fn over(self, divisor: Self) -> Self;
}

impl Scalar for f64 {
    fn over(self, divisor: Self) -> Self {
        self / divisor
    }
}

impl Scalar for Complex<f64> {
    fn over(self, divisor: Self) -> Self {
        if divisor.is_infinite() && self.is_finite() {
            return Self::ZERO;
        }
        let size = power_of_two_near(divisor.size());
        self / size / (divisor / size)
    }
}

/// A power of two near `size`. Dividing by it brings values near 1, and rounds nothing.
pub(super) fn power_of_two_near(size: f64) -> f64 {
    const EXPONENT_BITS: u64 = f64::INFINITY.to_bits();
    f64::from_bits(size.to_bits() & EXPONENT_BITS).clamp(f64::MIN_POSITIVE, 2f64.powi(1000))
}

/// The largest [`size`](Scalar::size) in `values`.
pub(super) fn largest<T: Scalar>(values: &[T]) -> f64 {
    values.iter().fold(0.0, |largest, value| value.size().max(largest))
}

/// The sum of `a[i] * conj(b[i])`.
#[inline(never)]
pub(super) fn dot<T: Scalar>(a: &[T], b: &[T]) -> T {
    vectorized(
        #[inline(always)]
        || fold_pairs(a, b, T::ZERO, |a, b| a * b.conj(), T::plus),
    )
}

/// Adds `factor` times `terms` to `sums`.
#[inline(never)]
pub(super) fn add_scaled<T: Scalar>(sums: &mut [T], factor: T, terms: &[T]) {
    vectorized(
        #[inline(always)]
        move || sums.iter_mut().zip(terms).for_each(|(sum, &term)| *sum += factor * term),
    );
}
