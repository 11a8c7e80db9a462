//! The inverse trigonometric functions. Each is a multiple of `π / 4` plus a small angle.

use super::format::Format;
use super::series::odd_polynomial;

#[inline(always)]
pub(super) fn asin<T: Format>(x: T) -> T {
    let (is_steep, angle) = small_asin(x);
    (if is_steep { turned(T::of(2.0), -(angle + angle)) } else { angle }).copysign(x)
}

#[inline(always)]
pub(super) fn acos<T: Format>(x: T) -> T {
    let (is_steep, angle) = small_asin(x);
    let end = if x < T::ZERO { T::of(4.0) } else { T::ZERO };
    let octants = if is_steep { end } else { T::of(2.0) };
    turned(octants, if is_steep { (angle + angle).copysign(x) } else { -angle.copysign(x) })
}

#[inline(always)]
pub(super) fn atan<T: Format>(x: T) -> T {
    let (octants, angle) = first_quadrant(x.abs(), T::ONE, T::ONE);
    turned(octants, angle).copysign(x)
}

#[inline(always)]
pub(super) fn atan2<T: Format>(y: T, x: T) -> T {
    let (rise, run) = (y.abs(), x.abs());
    let unit = if run > T::ONE { T::of(0.5) } else { T::ONE / T::epsilon() };
    let (octants, angle) = first_quadrant(rise, run, unit);
    // Two zeros or two infinities have no quotient.
    let angle = if rise == run { T::ZERO } else { angle };
    let octants = if rise == T::ZERO { T::ZERO } else { octants };
    let is_left = T::ONE.copysign(x) < T::ZERO;
    let octants = if is_left { T::of(4.0) - octants } else { octants };
    turned(octants, if is_left { -angle } else { angle }).copysign(y)
}

/// `octants π / 4 + angle`.
#[inline(always)]
fn turned<T: Format>(octants: T, angle: T) -> T {
    octants * T::OCTANT.0 + (angle + octants * T::OCTANT.1)
}

/// Whether `|x|` is above a half. If so `acos(|x|) / 2`, and otherwise `asin(|x|)`.
#[inline(always)]
fn small_asin<T: Format>(x: T) -> (bool, T) {
    let (size, half) = (x.abs(), T::of(0.5));
    let is_steep = size > half;
    let square = if is_steep { half - half * size } else { size * size };
    let root = square.sqrt();
    (is_steep, odd_polynomial(if is_steep { root } else { size }, square, T::SERIES.asin))
}

/// The angle of `(run, rise)`, as the arguments of [`turned`]. Near the diagonal both are first
/// multiplied by `unit`, so that their sum does not overflow nor their difference underflow.
#[inline(always)]
fn first_quadrant<T: Format>(rise: T, run: T, unit: T) -> (T, T) {
    let (is_flat, is_steep) = (rise < run - rise, run < rise - run);
    let (octants, above, below) = (T::ONE, rise * unit - run * unit, rise * unit + run * unit);
    let choose = |flat, steep, diagonal| {
        let other = if is_steep { steep } else { diagonal };
        if is_flat { flat } else { other }
    };
    let slope = choose(rise, -run, above) / choose(run, rise, below);
    (choose(T::ZERO, T::of(2.0), octants), odd_polynomial(slope, slope * slope, T::SERIES.atan))
}
