//! The sine, the cosine and the tangent.
//!
//! Each takes a multiple of `π / 2` off its argument. A huge argument needs up to a thousand bits
//! of π for that, and is left to scalar code.

use std::f64::consts::{FRAC_1_PI, FRAC_2_PI};

use super::format::{Format, exact_sum};
use super::loops::{Mostly, RealKernels};
use super::series::{self, polynomial};

/// The sine.
pub static SIN: RealKernels = RealKernels::of::<Circular<SINE>>();
/// The cosine.
pub static COS: RealKernels = RealKernels::of::<Circular<COSINE>>();
/// The tangent.
pub static TAN: RealKernels = RealKernels::of::<Circular<TANGENT>>();

const SINE: u8 = 0;
const COSINE: u8 = 1;
const TANGENT: u8 = 2;

/// `π / 2` in parts. The products of the first three with a count of up to 23 bits are exact, and
/// the first two end at the last bit of a number below 1.
const RIGHT_ANGLE: [f64; 4] = [
    1.570_796_325_802_803,
    9.920_935_184_482_005e-10,
    6.123_233_994_092_14e-17,
    1.644_625_693_632_425_8e-26,
];

struct Circular<const FUNCTION: u8>;

impl<T: Angle, const FUNCTION: u8> Mostly<T> for Circular<FUNCTION> {
    #[inline(always)]
    fn is_rare(x: T) -> bool {
        x.abs() > T::HUGE
    }

    #[inline(always)]
    fn usual(x: T) -> T {
        x.moderate::<FUNCTION>()
    }

    fn rare(x: f64) -> f64 {
        match FUNCTION {
            SINE => libm::sin(x),
            COSINE => libm::cos(x),
            _ => libm::tan(x),
        }
    }
}

trait Angle: Format {
    /// The size up to which [`moderate`](Self::moderate) is right.
    const HUGE: Self;

    fn moderate<const FUNCTION: u8>(self) -> Self;
}

/// In double precision, one short polynomial covers half a turn.
impl Angle for f32 {
    const HUGE: f32 = (1 << 25) as f32;

    #[inline(always)]
    fn moderate<const FUNCTION: u8>(self) -> f32 {
        let x = f64::from(self);
        (match FUNCTION {
            SINE => short_sine::<false>(x),
            COSINE => short_sine::<true>(x),
            _ => short_sine::<false>(x) / short_sine::<true>(x),
        }) as f32
    }
}

impl Angle for f64 {
    const HUGE: f64 = (1 << 23) as f64;

    #[inline(always)]
    fn moderate<const FUNCTION: u8>(self) -> f64 {
        let size = self.abs();
        let shifted = size * FRAC_2_PI + f64::ROUNDER;
        let n = shifted - f64::ROUNDER;
        let [first, second, third, fourth] = RIGHT_ANGLE;
        let (r, loss) = exact_sum(size - n * first - n * second, n * -third);
        let (low, square) = (loss - n * fourth, r * r);
        let sine = r + (low + r * square * polynomial(square, series::SINE));
        let rest = square * square * polynomial(square, series::COSINE) - r * low;
        let cosine = 1.0 - (0.5 * square - rest);

        let quadrant = shifted.to_bits().wrapping_add(u64::from(FUNCTION == COSINE));
        let (this, other) = if quadrant & 1 == 0 { (sine, cosine) } else { (cosine, sine) };
        match FUNCTION {
            SINE => with_sign_flipped(this, quadrant << 62 ^ self.to_bits()),
            COSINE => with_sign_flipped(this, quadrant << 62),
            _ => with_sign_flipped(this / other, quadrant << 63 ^ self.to_bits()),
        }
    }
}

/// The sine of `x`, or of a right angle more, to 27 bits.
#[inline(always)]
fn short_sine<const IS_AHEAD: bool>(x: f64) -> f64 {
    const HALF_TURN: (f64, f64) = (2.0 * RIGHT_ANGLE[0], 2.0 * (RIGHT_ANGLE[1] + RIGHT_ANGLE[2]));

    let half_turns = if IS_AHEAD { x * FRAC_1_PI + 0.5 } else { x * FRAC_1_PI };
    let shifted = half_turns + f64::ROUNDER;
    let n = if IS_AHEAD { shifted - f64::ROUNDER - 0.5 } else { shifted - f64::ROUNDER };
    let r = x - n * HALF_TURN.0 - n * HALF_TURN.1;
    with_sign_flipped(r, shifted.to_bits() << 63) * polynomial(r * r, series::SHORT_SINE)
}

/// `-x` if the top one of `bits` is set, and otherwise `x`.
#[inline(always)]
fn with_sign_flipped(x: f64, bits: u64) -> f64 {
    f64::from_bits(x.to_bits() ^ bits & 1 << 63)
}
