//! The natural logarithm. A denormal number counts as zero.
//!
//! With `x = 2^n (1 + f)` and `s = f / (2 + f)`, the logarithm is `n log(2) + 2 atanh(s)`.

use super::format::{Format, exact_sum};
use super::series::{self, polynomial};

#[inline(always)]
pub(super) fn log<T: Format>(x: T) -> T {
    let log = with_limits(x, ordinary_log(T::SERIES.log, x));
    if x < T::ZERO { T::nan() } else { log }
}

#[inline(always)]
pub(super) fn log1p<T: Format>(x: T) -> T {
    let sum = T::ONE + x;
    let rounding = (x - (sum - T::ONE)) / sum;
    (log(sum) + if rounding.is_nan() { T::ZERO } else { rounding }).copysign(x)
}

/// The logarithm of a positive normal number, as precise as `series` is.
#[inline(always)]
pub(super) fn ordinary_log<T: Format>(series: &[T], x: T) -> T {
    let (n, m) = x.exponent_and_rest();
    let f = m - T::ONE;
    let s = f / (T::of(2.0) + f);
    let series = s * s * polynomial(s * s, series);
    n * T::LN_2_PARTS.0 + (f - s * (f - series) + n * T::LN_2_PARTS.1)
}

/// `log`, or the logarithm of `x` if that is 0, infinite or NaN.
#[inline(always)]
pub(super) fn with_limits<T: Format>(x: T, log: T) -> T {
    let log = if x < T::HIGHEST { log } else { x };
    if x < T::min_positive_value() { T::LOWEST } else { log }
}

/// The logarithm of a positive normal number to about 63 bits, as a sum whose first term has 26.
#[inline(always)]
pub(super) fn long_log(x: f64) -> (f64, f64) {
    const THIRD: f64 = 1.0 / 3.0;

    let (n, m) = x.exponent_and_rest();
    let (f, inverse) = (m - 1.0, 1.0 / (m + 1.0));
    // `s = high + low`, where `high` is so short that its cube is exact.
    let high = (f * inverse).leading(17);
    let low = (f - 2.0 * high - high * f.upper_half() - high * (f - f.upper_half())) * inverse;
    let (s, cube) = (high + low, high * high * high);
    // `s³ / 3 = third + rest`.
    let third = (cube * THIRD).upper_half();
    let rest = (cube - 3.0 * third) * THIRD + low * (high * s + low * low * THIRD);
    let square = high * high + low * (high + s);
    let tail = 3.0 * (third + rest) * square * polynomial(square, series::LONG_LOG);

    let (atanh, first_loss) = exact_sum(high, third);
    let (sum, second_loss) = exact_sum(n * f64::LN_2_PARTS.0, 2.0 * atanh);
    let small = 2.0 * (first_loss + rest + low) + (second_loss + n * f64::LN_2_PARTS.1) + tail;
    let upper = (sum + small).upper_half();
    (upper, sum - upper + small)
}
