//! The logarithm of the gamma function and its derivative, in double precision.
//!
//! A large argument takes an asymptotic series. Any other positive one is moved by whole steps to
//! where a polynomial fits. The rest are left to scalar code.

use super::format::{Format, limit};
use super::logarithm::ordinary_log;
use super::loops::{Mostly, RealKernels};
use super::series::{self, polynomial};
use crate::{Real, special};

/// The logarithm of the absolute value of the gamma function.
pub static LGAMMA: RealKernels = RealKernels::of::<Lgamma>();
/// The derivative of [`LGAMMA`].
pub static DIGAMMA: RealKernels = RealKernels::of::<Digamma>();

/// Where the asymptotic series start.
const LARGE: f64 = 8.0;
/// The steps down from below [`LARGE`].
const STEPS: [f64; 6] = [1.0, 2.0, 3.0, 4.0, 5.0, 6.0];

struct Lgamma;

impl<T: Real> Mostly<T> for Lgamma {
    #[inline(always)]
    fn is_rare(x: T) -> bool {
        !is_ordinary(x)
    }

    #[inline(always)]
    fn usual(x: T) -> T {
        /// `(log(2π) - 1) / 2`.
        const OFFSET: f64 = 0.418_938_533_204_672_7;

        let x = x.widened();
        let (is_small, is_large) = (x < 0.75, x >= LARGE);
        // `Γ(x)` is `Γ(2 + z)` times the factors, or divided by `x` if that is small.
        let nearest = x + f64::ROUNDER - f64::ROUNDER;
        let whole = if is_small { 1.0 } else { limit(nearest, (2.0, LARGE)) };
        let (z, mut factors) = (x - whole, 1.0);
        for step in STEPS {
            factors *= if whole >= step + 2.0 { x - step } else { 1.0 };
        }
        let log = log(if is_small | is_large { x } else { factors });

        let moved = z * (x - (whole - 1.0)) * polynomial(z + 0.375, series::LGAMMA);
        let near = moved + if is_small { -log } else { log };
        let inverse = 1.0 / x;
        let rest = OFFSET + inverse * polynomial(inverse * inverse, series::LARGE_LGAMMA);
        let far = (x - 0.5) * (log - 1.0) + rest;
        T::of(if is_large { far } else { near })
    }

    fn rare(x: f64) -> f64 {
        libm::lgamma(x)
    }
}

struct Digamma;

impl<T: Real> Mostly<T> for Digamma {
    #[inline(always)]
    fn is_rare(x: T) -> bool {
        !is_ordinary(x)
    }

    #[inline(always)]
    fn usual(x: T) -> T {
        /// How far the positive root lies past 1, in two parts.
        const ROOT: (f64, f64) = (0.461_632_144_968_362_36, -1.552_234_816_285_867_7e-17);

        let x = x.widened();
        // The value is that at `1 + z`, plus a sum of reciprocals, which is kept as one fraction.
        let (mut z, mut above, mut below) = (x - 1.0, 0.0, 1.0);
        for step in STEPS {
            let (goes_on, next) = (x >= step + 1.0, x - step);
            z = if goes_on { next - 1.0 } else { z };
            above = if goes_on { above * next + below } else { above };
            below = if goes_on { below * next } else { below };
        }
        let (is_small, is_large) = (x < 1.0, x >= LARGE);
        let z = if is_small { x } else { z };
        let is_outside = is_small | is_large;
        let sum = if is_outside { -1.0 } else { above } / if is_outside { x } else { below };

        let near = (z - ROOT.0 - ROOT.1) * polynomial(z - 0.5, series::DIGAMMA) + sum;
        let far = log(x) + sum * (0.5 - sum * polynomial(sum * sum, series::LARGE_DIGAMMA));
        T::of(if is_large { far } else { near })
    }

    fn rare(x: f64) -> f64 {
        special::digamma(x)
    }
}

#[inline(always)]
fn is_ordinary<T: Real>(x: T) -> bool {
    (x >= T::min_positive_value()) & (x < T::HIGHEST)
}

#[inline(always)]
fn log(x: f64) -> f64 {
    ordinary_log(f64::SERIES.log, x)
}
