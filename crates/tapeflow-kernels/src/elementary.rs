//! Elementary functions of one real number.
//!
//! The `f32` versions have no branches or calls, so a loop over them vectorises. They use no fused
//! multiply-add, so they give the same bits on every processor. Their polynomials are minimax fits
//! of the relative error.

use std::f32::consts::{FRAC_1_SQRT_2, LOG2_E};

/// Functions of real and complex numbers. Call them by path, as in `Elementary::exp(x)`: the method
/// syntax finds the standard library's, which do not vectorise.
pub trait Elementary: Copy {
    /// `e^x`.
    fn exp(self) -> Self;
    /// `e^x - 1`, accurate near zero.
    fn expm1(self) -> Self;
    /// The natural logarithm.
    fn log(self) -> Self;
    /// `log(1 + x)`, accurate near zero.
    fn log1p(self) -> Self;
    /// The hyperbolic tangent.
    fn tanh(self) -> Self;
    /// `1 / (1 + e^-x)`.
    fn sigmoid(self) -> Self;
}

/// The error function and its complement.
pub trait ErrorFunction: Copy {
    /// The error function.
    fn erf(self) -> Self;
    /// `1 - erf(x)`, accurate for large `x`.
    fn erfc(self) -> Self;
    /// The standard normal distribution function and its density.
    fn normal(self) -> (Self, Self);
}

/// `log(2)` in two parts, the first so short that its product with an exponent is exact.
const LN_2: (f32, f32) = (355.0 / 512.0, -2.121_944_4e-4);
const FRAC_1_SQRT_TAU: f64 = 0.398_942_280_401_432_7;

#[inline(always)]
fn polynomial<const N: usize>(x: f32, highest_first: [f32; N]) -> f32 {
    let mut value = highest_first[0];
    for coefficient in &highest_first[1..] {
        value = value * x + coefficient;
    }
    value
}

/// Clamps, and keeps a NaN.
#[inline(always)]
fn limit(x: f32, low: f32, high: f32) -> f32 {
    let x = if x < low { low } else { x };
    if x > high { high } else { x }
}

/// `(n, p)` such that `e^x = 2^n (1 + p)`.
#[inline(always)]
fn split_exp(x: f32) -> (i32, f32) {
    // Adding this rounds to a whole number, and leaves it in the low bits.
    const ROUNDER: f32 = (3 << 22) as f32;
    let shifted = x * LOG2_E + ROUNDER;
    let n = shifted - ROUNDER;
    let r = x - n * LN_2.0 - n * LN_2.1;
    let series = polynomial(r, [0.001_388_251, 0.008_366_58, 0.041_667_2, 0.166_665_43, 0.5]);
    (shifted.to_bits().wrapping_sub(ROUNDER.to_bits()) as i32, r + r * r * series)
}

#[inline(always)]
fn power_of_two(n: i32) -> f32 {
    f32::from_bits((n.wrapping_add(127) as u32) << 23)
}

/// `e^(-s x²)` for `s` a power of two. Rounding the square would cost `x²` units in the last place.
#[inline(always)]
fn gaussian(x: f32, s: f32) -> f32 {
    let high = f32::from_bits(x.to_bits() & 0xffff_f000);
    let rest = s * (high - x) * (high + x);
    Elementary::exp(-s * high * high) * polynomial(rest, [1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0])
}

/// `e^(x²) erfc(x)` for `x` from 0 to 10.1, where `erfc` underflows.
#[inline(always)]
fn scaled_erfc(x: f32) -> f32 {
    let t = 2.0 / (2.0 + x);
    let series = [
        -0.059_097_674,
        0.048_324_715,
        0.095_328_7,
        -0.103_000_56,
        -0.171_868_06,
        0.145_740_9,
        0.558_939_2,
        0.687_160_97,
        0.510_791_36,
    ];
    t * polynomial(t - 0.5, series)
}

impl Elementary for f32 {
    #[inline(always)]
    fn exp(self) -> f32 {
        let (n, p) = split_exp(limit(self, -104.0, 89.0));
        // In two factors, since `2^n` alone leaves the range before the result does.
        (1.0 + p) * power_of_two(n >> 1) * power_of_two(n.wrapping_sub(n >> 1))
    }

    #[inline(always)]
    fn expm1(self) -> f32 {
        let (n, p) = split_exp(limit(self, -30.0, 89.0));
        let half_scale = power_of_two(n.wrapping_sub(1));
        let scaled = 2.0 * (half_scale * p + (half_scale - 0.5));
        if n == 0 { p } else { scaled }
    }

    #[inline(always)]
    fn log(self) -> f32 {
        // `self = 2^n m`, with `m` between the square roots of a half and of two.
        let n = (self.to_bits().wrapping_sub(FRAC_1_SQRT_2.to_bits()) as i32) >> 23;
        let m = f32::from_bits(self.to_bits().wrapping_sub((n as u32) << 23));
        let (n, f) = (n as f32, m - 1.0);
        let s = f / (2.0 + f);
        let series = s * s * polynomial(s * s, [0.298_718_54, 0.399_775_4, 0.666_667_76]);
        let log = n * LN_2.0 + (f - s * (f - series) + n * LN_2.1);

        let log = if self < f32::INFINITY { log } else { self };
        let log = if self < f32::MIN_POSITIVE { f32::NEG_INFINITY } else { log };
        if self < 0.0 { f32::NAN } else { log }
    }

    #[inline(always)]
    fn log1p(self) -> f32 {
        let sum = 1.0 + self;
        let rounding = (self - (sum - 1.0)) / sum;
        Elementary::log(sum) + if rounding.is_nan() { 0.0 } else { rounding }
    }

    #[inline(always)]
    fn tanh(self) -> f32 {
        let (n, p) = split_exp(2.0 * limit(self.abs(), 0.0, 10.0));
        let scale = power_of_two(n);
        let expm1 = scale * p + (scale - 1.0);
        (expm1 / (expm1 + 2.0)).copysign(self)
    }

    #[inline(always)]
    fn sigmoid(self) -> f32 {
        1.0 / (1.0 + Elementary::exp(-self))
    }
}

impl ErrorFunction for f32 {
    #[inline(always)]
    fn erf(self) -> f32 {
        let series = [
            7.853_861e-5,
            -0.000_801_019_4,
            0.005_188_327_7,
            -0.026_853_813,
            0.112_835_854,
            -0.376_126_26,
            std::f32::consts::FRAC_2_SQRT_PI,
        ];
        let size = limit(self.abs(), 0.0, 4.0);
        let near = size * polynomial(size * size, series);
        let far = 1.0 - Elementary::exp(-size * size) * scaled_erfc(size);
        (if size < 1.0 { near } else { far }).copysign(self)
    }

    #[inline(always)]
    fn erfc(self) -> f32 {
        let size = limit(self.abs(), 0.0, 11.0);
        let tail = gaussian(size, 1.0) * scaled_erfc(size);
        if self < 0.0 { 2.0 - tail } else { tail }
    }

    #[inline(always)]
    fn normal(self) -> (f32, f32) {
        let size = limit(self.abs(), 0.0, 15.0);
        let bell = Elementary::exp(-0.5 * size * size);
        let tail = 0.5 * bell * scaled_erfc(size * FRAC_1_SQRT_2);
        (if self < 0.0 { tail } else { 1.0 - tail }, bell * FRAC_1_SQRT_TAU as f32)
    }
}

impl Elementary for f64 {
    fn exp(self) -> f64 {
        f64::exp(self)
    }

    fn expm1(self) -> f64 {
        self.exp_m1()
    }

    fn log(self) -> f64 {
        self.ln()
    }

    fn log1p(self) -> f64 {
        self.ln_1p()
    }

    fn tanh(self) -> f64 {
        f64::tanh(self)
    }

    fn sigmoid(self) -> f64 {
        1.0 / (1.0 + f64::exp(-self))
    }
}

impl ErrorFunction for f64 {
    fn erf(self) -> f64 {
        libm::erf(self)
    }

    fn erfc(self) -> f64 {
        libm::erfc(self)
    }

    fn normal(self) -> (f64, f64) {
        let distribution = 0.5 * libm::erfc(-self * std::f64::consts::FRAC_1_SQRT_2);
        (distribution, f64::exp(-0.5 * self * self) * FRAC_1_SQRT_TAU)
    }
}
