//! Special functions, in double precision. Outside its domain each gives NaN.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use spec_math::cephes64;

/// The inverse of the normal distribution function.
pub fn ndtri(p: f64) -> f64 {
    if (0.0..=1.0).contains(&p) { cephes64::ndtri(p) } else { f64::NAN }
}

/// The inverse of the error function.
pub fn erfinv(y: f64) -> f64 {
    let x = (ndtri((1.0 - y.abs()) / 2.0) * FRAC_1_SQRT_2).copysign(y);
    // Near 0 the subtraction has lost digits, which a step of Newton's method brings back.
    if y.abs() < 0.5 { x - (libm::erf(x) - y) * (x * x).exp() / FRAC_2_SQRT_PI } else { x }
}

/// The logarithmic derivative of the gamma function.
pub fn digamma(x: f64) -> f64 {
    match x {
        0.0 => f64::NEG_INFINITY,
        _ if x.is_nan() || x < 0.0 && x == x.floor() => f64::NAN,
        _ => cephes64::psi(x),
    }
}

/// Hurwitz's zeta function, the sum of `(q + n)⁻ˣ`.
pub fn zeta(x: f64, q: f64) -> f64 {
    /// Below this the sum would take too many terms.
    const LEAST: f64 = -1e6;
    if x >= 1.0 && q >= LEAST { cephes64::zeta(x, q) } else { f64::NAN }
}

/// Derivative number `order` of [`digamma`].
pub fn polygamma(order: f64, x: f64) -> f64 {
    match order {
        0.0 => digamma(x),
        1.0.. if order == order.floor() => {
            let sign = if order % 2.0 == 0.0 { -1.0 } else { 1.0 };
            sign * libm::tgamma(order + 1.0) * zeta(order + 1.0, x)
        }
        _ => f64::NAN,
    }
}

/// The modified Bessel function of order 0, times `exp(-|x|)`.
pub fn bessel_i0e(x: f64) -> f64 {
    cephes64::i0e(x)
}

/// The modified Bessel function of order 1, times `exp(-|x|)`.
pub fn bessel_i1e(x: f64) -> f64 {
    cephes64::i1e(x)
}

/// The regularised lower incomplete gamma function.
pub fn igamma(a: f64, x: f64) -> f64 {
    if a > 0.0 && x >= 0.0 { cephes64::igam(a, x) } else { f64::NAN }
}

/// `1 - igamma(a, x)`.
pub fn igammac(a: f64, x: f64) -> f64 {
    if a > 0.0 && x >= 0.0 { cephes64::igamc(a, x) } else { f64::NAN }
}

/// The derivative of [`igamma`] in `a`.
///
/// That is the sum over `s = a, a + 1, ..` of `xˢ e⁻ˣ / Γ(s + 1)`, whose terms form a bell around
/// `s = x`. Over the whole bell their derivatives cancel, so the side of `a` with less of it is
/// summed.
pub fn igamma_slope(a: f64, x: f64) -> f64 {
    /// Past this, the bell is a normal one to within rounding.
    const LARGE: f64 = 1e10;
    if !(a > 0.0 && x >= 0.0) {
        return f64::NAN;
    }
    if x == 0.0 || x.is_infinite() {
        return 0.0;
    }
    if x > LARGE {
        return -(-(x - a).powi(2) / (2.0 * x)).exp() / (std::f64::consts::TAU * x).sqrt();
    }
    let is_upwards = a >= x || x < 100.0;
    let (mut s, log) = (if is_upwards { a } else { a - 1.0 }, x.ln());
    let mut term = (s * log - x - libm::lgamma(s + 1.0)).exp();
    let (mut factor, mut sum, mut total) = (log - digamma(s + 1.0), 0.0, 0.0);
    while s > 0.0 && term > total * f64::EPSILON / 64.0 {
        (sum, total) = (sum + term * factor, total + term);
        (s, term, factor) = match is_upwards {
            true => (s + 1.0, term * x / (s + 1.0), factor - 1.0 / (s + 1.0)),
            false => (s - 1.0, term * s / x, factor + 1.0 / s),
        };
    }
    if is_upwards { sum } else { -sum }
}

/// The regularised incomplete beta function.
pub fn betainc(a: f64, b: f64, x: f64) -> f64 {
    if a > 0.0 && b > 0.0 && (0.0..=1.0).contains(&x) {
        cephes64::incbet(a, b, x)
    } else {
        f64::NAN
    }
}
