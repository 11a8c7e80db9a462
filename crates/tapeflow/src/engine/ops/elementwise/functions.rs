//! Roots, exponentials, logarithms, trigonometry and the error function.

use std::f64::consts::FRAC_2_SQRT_PI;

use tapeflow_kernels::Number;
use tapeflow_kernels::math::{COS, Elementary, ErrorFunction, SIN, TAN, Trigonometry};

use super::arithmetic::{abs, maximum, square};
use super::expression::Pick;
use super::logic::is_inf;
use super::rows;
use crate::{Tensor, select, stop_gradient};

rows! {
    /// The square root. Its gradient at 0 is infinite.
    pub fn sqrt(x) -> y as Sqrt, cost 2 {
        real | complex => x.sqrt(),
    } gradient {
        |dy, y| sqrt_gradient(dy, y),
    }

    /// `dy / 2y`, but 0 wherever `dy` is, so that a root that nothing uses does no harm.
    pub(crate) fn sqrt_gradient(dy, y) -> dx as SqrtGrad, cost 2 {
        real | complex => dy.eq(&T::ZERO).pick(T::ZERO, dy / (y + y)),
    } export {
        |dy, y| crate::select(crate::equal(dy, 0), 0, dy / (y + y))
    } gradient {
        |g, y| sqrt_gradient(g, y),
        |g, y, dx| sqrt_gradient(g * dx * -2, y),
    }

    /// `1 / sqrt(x)`.
    pub fn rsqrt(x) -> y as Rsqrt, cost 3 {
        real | complex => T::ONE / x.sqrt(),
    } gradient {
        |dy, y| dy * -0.5 * y * y * y,
    }

    /// `e` to the power `x`.
    pub fn exp(x) -> y as Exp, cost 4 {
        real | complex => Elementary::exp(x),
    } gradient {
        |dy, y| dy * y,
    }

    /// `exp(x) - 1`, accurate near zero.
    pub fn expm1(x) -> y as Expm1, cost 4 {
        real | complex => Elementary::expm1(x),
    } gradient {
        |dy, x| dy * exp(x),
    }

    /// The natural logarithm.
    pub fn log(x) -> y as Log, cost 4 {
        real | complex => Elementary::log(x),
    } gradient {
        |dy, x| dy / x,
    }

    /// `log(1 + x)`, accurate near zero.
    pub fn log1p(x) -> y as Log1p, cost 6 {
        real | complex => Elementary::log1p(x),
    } gradient {
        |dy, x| dy / (x + 1),
    }

    /// The sine.
    pub fn sin(x) -> y as Sin, cost 5, kernels SIN {
        #[gpu] real => x.sin(),
        complex => x.sin(),
    } gradient {
        |dy, x| dy * cos(x),
    }

    /// The cosine.
    pub fn cos(x) -> y as Cos, cost 5, kernels COS {
        #[gpu] real => x.cos(),
        complex => x.cos(),
    } gradient {
        |dy, x| -dy * sin(x),
    }

    /// The tangent.
    pub fn tan(x) -> y as Tan, cost 10, kernels TAN {
        complex => -T::I * Elementary::tanh(T::I * x),
    } gradient {
        |dy, y| dy * (square(y) + 1),
    }

    /// The inverse sine.
    pub fn asin(x) -> y as Asin, cost 5 {
        #[cpu] real => Trigonometry::asin(x),
        complex => x.asin(),
    } gradient {
        |dy, x| dy * rsqrt((1 - x) * (1 + x)),
    }

    /// The inverse cosine.
    pub fn acos(x) -> y as Acos, cost 5 {
        #[cpu] real => Trigonometry::acos(x),
        complex => x.acos(),
    } gradient {
        |dy, x| -dy * rsqrt((1 - x) * (1 + x)),
    }

    /// The inverse tangent.
    pub fn atan(x) -> y as Atan, cost 5 {
        #[cpu] real => Trigonometry::atan(x),
        complex => x.atan(),
    } gradient {
        |dy, x| dy / (square(x) + 1),
    }

    /// The angle of the point `(x, y)`, between -π and π.
    pub fn atan2(y, x) -> z as Atan2, cost 7 {
        #[cpu] real => Trigonometry::atan2(y, x),
    } gradient {
        |dz, y, x| dz * over_squared_radius(x, y),
        |dz, y, x| -dz * over_squared_radius(y, x),
    }

    /// The hyperbolic sine.
    pub fn sinh(x) -> y as Sinh, cost 5 {
        #[cpu] real => Trigonometry::sinh(x),
        complex => x.sinh(),
    } gradient {
        |dy, x| dy * cosh(x),
    }

    /// The hyperbolic cosine.
    pub fn cosh(x) -> y as Cosh, cost 5 {
        #[cpu] real => Trigonometry::cosh(x),
        complex => x.cosh(),
    } gradient {
        |dy, x| dy * sinh(x),
    }

    /// The inverse hyperbolic sine.
    pub fn asinh(x) -> y as Asinh, cost 10 {
        #[cpu] real => Trigonometry::asinh(x),
        // On the left the formula cancels, so use that the function is odd.
        complex => if x.re < 0.0 { -(-x).asinh() } else { x.asinh() },
    } gradient {
        |dy, y| dy / cosh(y),
    }

    /// The inverse hyperbolic cosine.
    pub fn acosh(x) -> y as Acosh, cost 10 {
        #[cpu] real => Trigonometry::acosh(x),
        complex => x.acosh(),
    } gradient {
        |dy, y| dy / sinh(y),
    }

    /// The inverse hyperbolic tangent.
    pub fn atanh(x) -> y as Atanh, cost 10 {
        #[cpu] real => Trigonometry::atanh(x),
        complex => (x.log1p() - (-x).log1p()) * 0.5,
    } gradient {
        |dy, x| dy / ((1 - x) * (1 + x)),
    }

    /// The error function.
    pub fn erf(x) -> y as Erf, cost 8 {
        real => ErrorFunction::erf(x),
    } gradient {
        |dy, x| dy * exp(-square(x)) * FRAC_2_SQRT_PI,
    }

    /// `1 - erf(x)`, accurate for large `x`.
    pub fn erfc(x) -> y as Erfc, cost 8 {
        real => ErrorFunction::erfc(x),
    } gradient {
        |dy, x| dy * exp(-square(x)) * -FRAC_2_SQRT_PI,
    }
}

/// `a / (a² + b²)`, in units of the larger, where the squares neither overflow nor underflow.
fn over_squared_radius(a: &Tensor, b: &Tensor) -> Tensor {
    let unit = stop_gradient(maximum(abs(a), abs(b)));
    let [a, b] = [a, b].map(|side| select(is_inf(side), 1, side / &unit));
    &a / (square(&a) + square(b)) / unit
}
