//! What the formulas know of `f32` and `f64`.

use super::series::{self, Series};
use crate::Real;

/// A binary floating-point format. No method converts an integer or shifts a signed one, since AVX2
/// can do neither in 64 bits.
pub(super) trait Format: Real {
    /// Adding this rounds a small number to a whole one, and leaves that in the low bits.
    const ROUNDER: Self;
    /// Below the first `e^x` is 0, and above the second even its half is infinite.
    const EXP_RANGE: (Self, Self);
    /// `log(2)` in two parts, the first so short that its product with an exponent is exact.
    const LN_2_PARTS: (Self, Self);
    /// `π / 4` in two parts, the first so short that its product with 3 is exact.
    const OCTANT: (Self, Self);
    /// The polynomials that are fitted to this precision.
    const SERIES: Series<Self>;

    /// `2^n`, where `self` is `n + ROUNDER`.
    fn power_of_two(self) -> Self;
    /// The same in two factors, which reach twice as far.
    fn power_of_two_in_halves(self) -> (Self, Self);
    /// `(n, m)` such that `self = 2^n m`, with `m` between the square roots of a half and of two.
    fn exponent_and_rest(self) -> (Self, Self);
    /// The first `bits` significant bits. A product of such parts is exact if their bits fit.
    fn leading(self, bits: u32) -> Self;
    /// The first half of the significant bits.
    fn upper_half(self) -> Self;
}

macro_rules! bit_methods {
    ($type:ident, $bits:ty) => {
        const ROUNDER: Self = (3u64 << (Self::MANTISSA_DIGITS - 2)) as Self;

        #[inline(always)]
        fn power_of_two(self) -> Self {
            let exponent = self.to_bits() << (Self::MANTISSA_DIGITS - 1);
            Self::from_bits(exponent.wrapping_add($type::to_bits(1.0)))
        }

        #[inline(always)]
        fn power_of_two_in_halves(self) -> (Self, Self) {
            let half = self.to_bits() >> 1;
            let rest = self.to_bits().wrapping_sub(half);
            (Self::from_bits(half).power_of_two(), Self::from_bits(rest).power_of_two())
        }

        #[inline(always)]
        fn exponent_and_rest(self) -> (Self, Self) {
            const SHIFT: u32 = $type::MANTISSA_DIGITS - 1;
            const ONE: $bits = $type::to_bits(1.0);
            const LEAST: $bits = std::$type::consts::FRAC_1_SQRT_2.to_bits();
            const ZERO_EXPONENT: $type = <$type>::ROUNDER + (ONE >> SHIFT) as $type;

            let carried = self.to_bits().wrapping_add(const { ONE - LEAST });
            let n = Self::from_bits(Self::ROUNDER.to_bits() | carried >> SHIFT) - ZERO_EXPONENT;
            (n, Self::from_bits((carried & const { (1 << SHIFT) - 1 }).wrapping_add(LEAST)))
        }

        #[inline(always)]
        fn leading(self, bits: u32) -> Self {
            Self::from_bits(self.to_bits() & <$bits>::MAX << (Self::MANTISSA_DIGITS - bits))
        }

        #[inline(always)]
        fn upper_half(self) -> Self {
            self.leading(Self::MANTISSA_DIGITS / 2)
        }
    };
}

impl Format for f32 {
    const EXP_RANGE: (f32, f32) = (-104.0, 90.0);
    const LN_2_PARTS: (f32, f32) = (355.0 / 512.0, -2.121_944_4e-4);
    const OCTANT: (f32, f32) = (3_294_198.0 / 4_194_304.0, 1.569_582_4e-7);
    const SERIES: Series<f32> = series::SINGLE;

    bit_methods!(f32, u32);
}

impl Format for f64 {
    const EXP_RANGE: (f64, f64) = (-746.0, 711.0);
    const LN_2_PARTS: (f64, f64) = (0.693_147_180_369_123_8, 1.908_214_929_270_587_7e-10);
    const OCTANT: (f64, f64) = (std::f64::consts::FRAC_PI_4, 3.061_616_997_868_383e-17);
    const SERIES: Series<f64> = series::DOUBLE;

    bit_methods!(f64, u64);
}

/// Clamps, and keeps a NaN.
#[inline(always)]
pub(super) fn limit<T: Format>(x: T, (low, high): (T, T)) -> T {
    at_most(at_least(x, low), high)
}

/// Clamps from below, and keeps a NaN.
#[inline(always)]
pub(super) fn at_least<T: Format>(x: T, low: T) -> T {
    if x < low { low } else { x }
}

/// Clamps from above, and keeps a NaN.
#[inline(always)]
pub(super) fn at_most<T: Format>(x: T, high: T) -> T {
    if x > high { high } else { x }
}

/// The rounded sum and what the rounding lost, if `large` is 0 or the larger in size.
#[inline(always)]
pub(super) fn exact_sum(large: f64, small: f64) -> (f64, f64) {
    let sum = large + small;
    (sum, large - sum + small)
}
