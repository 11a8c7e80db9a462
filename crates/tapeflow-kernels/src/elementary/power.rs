//! Powers. A small whole power is a product, and any other is `e^(y log x)`.
//!
//! Which of the two an element gets depends on its own exponent alone. The rest of its block only
//! decides which passes can be skipped.

use std::marker::PhantomData;

use super::exponential::{Exponential, Reduced, doublings, scaled};
use super::format::{Format, exact_sum, limit};
use super::logarithm::{long_log, ordinary_log, with_limits};
use super::loops::{RealKernels, elements, revise};
use super::series::{self, polynomial};
use crate::map::Kernel;
use crate::simd::vectorized;

/// The first input to the power of the second, with the special cases of C's `pow`.
pub static POW: RealKernels =
    RealKernels { single: &Power::<f32>(PhantomData), double: &Power::<f64>(PhantomData) };

struct Power<T>(PhantomData<T>);

impl<T: Base> Kernel for Power<T> {
    fn run(&self, inputs: &[&[u8]], out: &mut [u8]) {
        let (bases, exponents) = (inputs[0], inputs[1]);
        vectorized(
            #[inline(always)]
            move || powers::<T>(bases, exponents, out),
        );
    }
}

#[inline(always)]
fn powers<T: Base>(bases: &[u8], exponents: &[u8], out: &mut [u8]) {
    macro_rules! pass {
        (|$old:pat_param, $x:ident, $y:pat_param| $formula:expr) => {
            revise::<T>(
                (bases, exponents),
                out,
                #[inline(always)]
                |$old, $x, $y| $formula,
            )
        };
    }

    let Some(first) = elements::<T>(exponents).next() else { return };
    let mut is_uniform = true;
    for y in elements::<T>(exponents) {
        is_uniform &= y == first;
    }
    if is_uniform && is_small_whole(first) {
        // A constant exponent leaves only the multiplications that it needs.
        return match first.widened() {
            2.0 => pass!(|_, x, _| x * x),
            3.0 => pass!(|_, x, _| T::of(product(x.widened(), 3.0, 1.0))),
            4.0 => pass!(|_, x, _| T::of(product(x.widened(), 4.0, 1.0))),
            n @ 0.0.. => pass!(|_, x, _| T::of(product(x.widened(), n, 1.0))),
            _ => pass!(|_, x, _| whole_power(x, first)),
        };
    }

    let (mut has_products, mut has_others) = (false, is_uniform);
    if !is_uniform {
        for y in elements::<T>(exponents) {
            has_products |= is_small_whole(y);
            has_others |= !is_small_whole(y);
        }
    }
    if has_others {
        pass!(|_, x, y| any_power(x, y));
    }
    if has_products {
        pass!(|old, x, y| std::hint::select_unpredictable(
            is_small_whole(y),
            whole_power(x, y),
            old
        ));
    }
}

trait Base: Format {
    /// The largest exponent that is a product. In `f64` each factor adds to the error.
    const MOST_FACTORS: Self;

    /// `self^y`, for `self` not negative, and `y` finite and not 0.
    fn positive_power(self, y: Self) -> Self;
}

impl Base for f32 {
    const MOST_FACTORS: f32 = 15.0;

    #[inline(always)]
    fn positive_power(self, y: f32) -> f32 {
        let x = f64::from(self);
        let log = with_limits(x, ordinary_log(series::SHORT_LOG, x));
        let exponent = limit(f64::from(y) * log, (-200.0, 200.0));
        let Exponential { shifted, growth } = Reduced::of(exponent).raised_by(series::SHORT_EXP);
        ((1.0 + growth) * shifted.power_of_two()) as f32
    }
}

impl Base for f64 {
    const MOST_FACTORS: f64 = 8.0;

    /// Everything is kept in two parts up to the last addition, so that a power that `f64` can hold
    /// comes out exactly.
    #[inline(always)]
    fn positive_power(self, y: f64) -> f64 {
        let (log, log_rest) = long_log(self);
        let unlimited = y.upper_half() * with_limits(self, log);
        let high = limit(unlimited, Self::EXP_RANGE);
        let low = (y - y.upper_half()) * log + y * log_rest;
        let low = if high == unlimited { low } else { 0.0 };

        let (shifted, n) = doublings(high);
        let (r, loss) = exact_sum(high - n * Self::LN_2_PARTS.0, low - n * Self::LN_2_PARTS.1);
        let (sum, rest) = exact_sum(1.0, r);
        scaled(sum + (rest + loss * sum + r * r * polynomial(r, Self::SERIES.exp)), shifted)
    }
}

/// `x^y`, for `y` not 0.
#[inline(always)]
fn any_power<T: Base>(x: T, y: T) -> T {
    // Any larger exponent is even too, and overflows or underflows as this does.
    let y = limit(y, (T::of(-1e30), T::of(1e30)));
    let size = x.abs().positive_power(y);
    let power = if is_whole(y) & !is_whole(y * T::of(0.5)) { size.copysign(x) } else { size };
    let power = if (x < T::ZERO) & (x > T::LOWEST) & !is_whole(y) { T::nan() } else { power };
    if x == T::ONE { x } else { power }
}

#[inline(always)]
fn whole_power<T: Base>(x: T, n: T) -> T {
    // A divisor this much larger stays normal for as long as the quotient is finite.
    let unit = if n < -T::ONE { 4.0 } else { 1.0 };
    let product = product(x.widened(), n.abs().widened(), unit);
    T::of(if n < T::ZERO { unit / product } else { product })
}

/// `unit x^n` for a whole `n` from 0 to 15, by squaring.
#[inline(always)]
fn product(x: f64, n: f64, unit: f64) -> f64 {
    let bits = (n + f64::ROUNDER).to_bits();
    let factor = |bit: u64| if bits & bit == 0 { 1.0 } else { x };
    let eighth = factor(8);
    let quarter = eighth * eighth * factor(4);
    let half = quarter * quarter * factor(2);
    unit * half * half * factor(1)
}

#[inline(always)]
fn is_small_whole<T: Base>(y: T) -> bool {
    (y.abs() <= T::MOST_FACTORS) & (y + T::ROUNDER - T::ROUNDER == y)
}

/// Without `floor`, which is a call before SSE4.
#[inline(always)]
fn is_whole<T: Format>(y: T) -> bool {
    let (size, all_whole) = (y.abs(), T::ONE / T::epsilon());
    (size >= all_whole) | (size + all_whole - all_whole == size)
}
