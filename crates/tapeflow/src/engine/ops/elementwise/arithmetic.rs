//! Arithmetic, rounding, and the parts of complex numbers.

use num_complex::Complex;
use tapeflow_kernels::math::POW;
use tapeflow_kernels::{Number, Ordered, Real};

use super::expression::{Pick, RealFunctions};
use super::functions::log;
use super::logic::{equal, greater, greater_equal, is_inf, less_equal, logical_or, not_equal};
use super::{raw, rows};
use crate::engine::error::ensure;
use crate::engine::op::compose;
use crate::engine::ops::cast::compose_in_full_precision;
use crate::engine::tensor::{alike, like};
use crate::{IntoTensor, Result, Tensor, cast, select, stop_gradient, zeros_like};

rows! {
    /// `x + y`. Integers wrap.
    pub fn add(x, y) -> z as Add, cost 1 {
        signed | unsigned | real | complex => x.plus(y),
    } export {
        |x, y| raw("AddV2", &[x, y], x.dtype())
    } gradient {
        |dz| dz,
        |dz| dz,
    }

    /// `x - y`. Integers wrap.
    pub fn subtract(x, y) -> z as Sub, cost 1 {
        signed | unsigned => x.wrapping_sub(y),
        real | complex => x - y,
    } gradient {
        |dz| dz,
        |dz| -dz,
    }

    /// `x - peak`, but 0 where both are positive infinity.
    pub(crate) fn gap(x, peak) -> z as Gap, cost 1 {
        real => x.gap(peak),
    } export {
        |x, peak| select(equal(minimum(x, peak), f64::INFINITY), 0, x - peak)
    } gradient {
        |dz| dz,
        |dz| -dz,
    }

    /// `to - from`, for interpolating. An infinite `from` is not subtracted, since it would cancel
    /// itself when it is added back.
    pub(crate) fn rise(from, to) -> z as Rise, cost 1 {
        real => from.is_infinite().pick(to, to - from),
    } export {
        |from, to| to - select(is_inf(from), 0, from)
    } gradient {
        |dz| -dz,
        |dz| dz,
    }

    /// `x * y`. Integers wrap.
    pub fn multiply(x, y) -> z as Mul, cost 1 {
        signed | unsigned | real | complex => x.times(y),
    } gradient {
        |dz, y| dz * y,
        |dz, x| dz * x,
    }

    /// `x * y`, but 0 wherever `y` is, even if `x` is infinite or NaN.
    pub fn multiply_no_nan(x, y) -> z as MulNoNan, cost 1 {
        real | complex => y.eq(&T::ZERO).pick(T::ZERO, x * y),
    } gradient {
        |dz, y| multiply_no_nan(dz, y),
        |dz, x| multiply_no_nan(x, dz),
    }

    /// `x / y`. For integers, see [`floordiv`].
    pub fn divide(x, y) -> z as Div, cost 2 {
        real => x / y,
        complex => quotient(x, y),
    } export {
        |x, y| raw("RealDiv", &[x, y], x.dtype())
    } gradient {
        |dz, y| dz / y,
        |dz, y, z| -dz * z / y,
    }

    /// `x / y`, but 0 wherever `y` is.
    pub fn divide_no_nan(x, y) -> z as DivNoNan, cost 2 {
        real => y.eq(&0.0).pick(0.0, x / y),
        complex => if y == T::ZERO { T::ZERO } else { quotient(x, y) },
    } gradient {
        |dz, y| divide_no_nan(dz, y),
        |dz, y, z| divide_no_nan(-dz * z, y),
    }

    /// `x / y`, rounded down. Dividing an integer by zero is an error.
    pub fn floordiv(x, y) -> z as FloorDiv, cost 8, check no_integer_zero_divisor {
        #[cpu] signed => x.wrapping_div(y) - T::from(x.wrapping_rem(y) != 0 && (x < 0) != (y < 0)),
        unsigned => x / y,
        #[cpu] real => (x / y).floor(),
    } gradient {}

    /// The remainder of [`floordiv`], which has the sign of `y`.
    pub fn floormod(x, y) -> z as FloorMod, cost 16, check no_integer_zero_divisor {
        #[cpu] signed => towards_divisor(x.wrapping_rem(y), y),
        unsigned => x % y,
        #[scalar] real => towards_divisor(x % y, y),
    } gradient {
        |dz| dz,
        |dz, x, y| -dz * floordiv(x, y),
    }

    /// `x / y`, rounded towards zero. Dividing an integer by zero is an error.
    pub fn truncatediv(x, y) -> z as TruncateDiv, cost 8, check no_integer_zero_divisor {
        #[cpu] signed | unsigned => x.wrapping_div(y),
        #[cpu] real => (x / y).trunc(),
    } export {
        |x, y| raw("TruncateDiv", &[x, y].map(stop_gradient), x.dtype())
    } gradient {}

    /// The remainder of [`truncatediv`], which has the sign of `x`.
    pub fn truncatemod(x, y) -> z as TruncateMod, cost 16, check no_integer_zero_divisor {
        #[cpu] signed | unsigned => x.wrapping_rem(y),
        #[scalar] real => x % y,
    } export {
        |x, y| match x.dtype().is_integer() {
            true => raw("TruncateMod", &[x, y], x.dtype()),
            false => floormod(abs(x), abs(y)) * select(crate::less(x, 0), like(-1, x.dtype()), 1),
        }
    } gradient {
        |dz| dz,
        |dz, x, y| -dz * truncatediv(x, y),
    }

    /// `x` to the power `y`. A negative integer exponent is an error.
    ///
    /// A small whole power is a product. With a constant whole exponent, derivatives of every order
    /// are finite at 0.
    pub fn pow(x, y) -> z as Pow, cost 8, kernels POW, check no_negative_integer_exponent {
        #[cpu] signed | unsigned => integer_power(x, y as u64),
        #[gpu] real => x.power(y),
        complex => complex_power(x, y),
    } gradient {
        |dz, x, y| multiply_no_nan(multiply_no_nan(pow(x, exponent_of_slope(x, y)), y), dz),
        |dz, x, z| {
            let has_log = if x.dtype().is_complex() { not_equal(x, 0) } else { greater(x, 0) };
            multiply_no_nan(log(select(has_log, x, 1)), dz * z)
        },
    }

    /// `y - 1`, but 0 at 0⁰, whose slope is 0 and must not be reached by way of infinity.
    pub(crate) fn lower_exponent(x, y) -> z as LowerExponent, cost 1 {
        real | complex => (x.eq(&T::ZERO) & y.eq(&T::ZERO)).pick(y, y - T::ONE),
    } export {
        |x, y| y - cast(logical_or(not_equal(x, 0), not_equal(y, 0)), y.dtype())
    } gradient {
        |dz| zeros_like(dz),
        |dz| dz,
    }

    /// The larger, or NaN if either is. On a tie, `x` gets the gradient.
    pub fn maximum(x, y) -> z as Maximum, cost 1 {
        signed | unsigned | real => x.larger(y),
    } gradient {
        |dz, x, y| select(greater_equal(x, y), dz, 0),
        |dz, x, y| select(greater_equal(x, y), 0, dz),
    }

    /// The smaller, or NaN if either is. On a tie, `x` gets the gradient.
    pub fn minimum(x, y) -> z as Minimum, cost 1 {
        signed | unsigned | real => x.smaller(y),
    } gradient {
        |dz, x, y| select(less_equal(x, y), dz, 0),
        |dz, x, y| select(less_equal(x, y), 0, dz),
    }

    /// `-x`.
    pub fn negative(x) -> y as Neg, cost 1 {
        signed => x.wrapping_neg(),
        real | complex => -x,
    } gradient {
        |dy| -dy,
    }

    /// `x * x`.
    pub fn square(x) -> y as Square, cost 1 {
        signed | unsigned | real | complex => x.times(x),
    } gradient {
        |dy, x| dy * x * 2,
    }

    /// `1 / x`.
    pub fn reciprocal(x) -> y as Reciprocal, cost 2 {
        real => 1.0 / x,
        complex => quotient(T::ONE, x),
    } gradient {
        |dy, y| -dy * y * y,
    }

    /// The absolute value, which is real. Its gradient at 0 is 0.
    pub fn abs(x) -> y as Abs, cost 1 {
        signed => x.wrapping_abs(),
        unsigned => x,
        real => x.abs(),
        complex => x.norm(),
    } export {
        |x| raw(if x.dtype().is_complex() { "ComplexAbs" } else { "Abs" }, &[x], x.dtype().real())
    } gradient {
        |dy, x| cast(dy, x.dtype()) * super::conjugate(sign(x)),
    }

    /// -1, 0 or 1, or `x / abs(x)` for a complex number. NaN stays NaN.
    pub fn sign(x) -> y as Sign, cost 1 {
        signed => x.signum(),
        unsigned => x.min(1),
        real => x.eq(&0.0).pick(x, x.signum()),
        complex => if x == T::ZERO { x } else { x.unscale(x.norm()) },
    } gradient {
        |dy, x, y| match x.dtype().is_complex() {
            true => divide_no_nan(times_i(imag(dy * y)), x),
            false => zeros_like(dy),
        },
    }

    /// Rounds down. No gradient passes.
    pub fn floor(x) -> y as Floor, cost 1 {
        real => x.floor(),
    } gradient {}

    /// Rounds up. No gradient passes.
    pub fn ceil(x) -> y as Ceil, cost 1 {
        real => x.ceil(),
    } gradient {}

    /// Rounds to the nearest whole number, and halves to the even one. No gradient passes.
    pub fn round(x) -> y as Round, cost 1 {
        signed | unsigned => x,
        real => x.round_ties_even(),
    } gradient {}

    /// The complex numbers with these parts.
    pub fn complex(real, imag) -> z as MakeComplex, cost 1 {
        #[cpu] real => Complex::new(real, imag),
    } export {
        |real, imag| raw("Complex", &[real, imag], real.dtype().complex())
    } gradient {
        |dz| self::real(dz),
        |dz| -self::imag(dz),
    }

    /// The real part.
    pub fn real(x) -> y as RealPart, cost 1 {
        real => x,
        complex => x.re,
    } export {
        |x| if x.dtype().is_complex() { raw("Real", &[x], x.dtype().real()) } else { x.clone() }
    } gradient {
        |dy| dy,
    }

    /// The imaginary part.
    pub fn imag(x) -> y as ImagPart, cost 1 {
        real => T::ZERO,
        complex => x.im,
    } export {
        |x| if x.dtype().is_complex() { raw("Imag", &[x], x.dtype().real()) } else { zeros_like(x) }
    } gradient {
        |dy| times_i(-dy),
    }

    /// The complex conjugate.
    pub fn conj(x) -> y as Conj, cost 1 {
        real => x,
        complex => x.conj(),
    } export {
        |x| if x.dtype().is_complex() { raw("Conj", &[x], x.dtype()) } else { x.clone() }
    } gradient {
        |dy| conj(dy),
    }

    /// The angle from the positive real axis, between -π and π.
    pub fn angle(x) -> y as Angle, cost 32 {
        #[cpu] real => x.is_nan().pick(x, x.lt(&0.0).pick(T::of(std::f64::consts::PI), 0.0)),
        complex => x.arg(),
    } export {
        |x| match x.dtype().is_complex() {
            true => raw("Angle", &[x], x.dtype().real()),
            false => cast(crate::less(x, 0), x.dtype()) * std::f64::consts::PI,
        }
    } gradient {
        |dy, x| match x.dtype().is_complex() {
            true => divide_no_nan(times_i(-dy), x),
            false => zeros_like(dy),
        },
    }
}

/// `(x - y)²`.
#[track_caller]
pub fn squared_difference(x: impl IntoTensor, y: impl IntoTensor) -> Tensor {
    compose_in_full_precision("SquaredDifference", alike(x, y), |[x, y]| {
        let difference = x - y;
        Ok(if difference.dtype().is_complex() {
            conj(&difference) * difference
        } else {
            square(difference)
        })
    })
}

/// Clamps `x` between two bounds. The gradient reaches `x` on the bounds too.
#[track_caller]
pub fn clip_by_value(x: impl IntoTensor, min: impl IntoTensor, max: impl IntoTensor) -> Tensor {
    let x = x.into_tensor();
    let (min, max) = (like(min, x.dtype()), like(max, x.dtype()));
    compose("ClipByValue", [x, min, max], |[x, min, max]| Ok(maximum(minimum(x, max), min)))
}

fn times_i(real: Tensor) -> Tensor {
    complex(0, real)
}

/// Smith's division, which does not overflow where the quotient does not.
pub(super) fn quotient<T: Real>(x: Complex<T>, y: Complex<T>) -> Complex<T> {
    let swap = |z: Complex<T>| Complex::new(z.im, -z.re);
    let (x, y) = if y.re.abs() >= y.im.abs() { (x, y) } else { (swap(x), swap(y)) };
    let slope = if y.im == T::ZERO { T::ZERO } else { y.im / y.re };
    Complex::new(x.re + x.im * slope, x.im - x.re * slope).unscale(y.re + y.im * slope)
}

/// Moves a truncated remainder to the divisor's side of zero.
fn towards_divisor<T: Ordered>(remainder: T, divisor: T) -> T {
    let is_opposed = remainder != T::ZERO && (remainder < T::ZERO) != (divisor < T::ZERO);
    if is_opposed { remainder.plus(divisor) } else { remainder }
}

/// The power of `x` in the derivative of `x^y`. It is an op on `y` even where the value of `y` is
/// known, since an outer tape may watch that.
fn exponent_of_slope(x: &Tensor, y: &Tensor) -> Tensor {
    match y.as_scalar::<f64>().or(y.as_scalar::<f32>().map(f64::from)) {
        Some(value) if value.abs() >= f32::MIN_POSITIVE.into() => y - 1,
        // Higher derivatives must not take the exponent for a function of `x`.
        _ => lower_exponent(stop_gradient(x), y),
    }
}

fn complex_power<T: Real>(x: Complex<T>, y: Complex<T>) -> Complex<T>
where
    Complex<T>: Number,
{
    const MOST_FACTORS: f64 = 8.0;
    let factors = y.re.abs().widened();
    if y.im == T::ZERO && factors <= MOST_FACTORS && factors.fract() == 0.0 {
        let base = if y.re < T::ZERO { quotient(Number::ONE, x) } else { x };
        let product = integer_power(base, factors as u64);
        // An overflow on the way can leave a NaN where the polar form has none.
        if product.re.is_finite() && product.im.is_finite() {
            return product;
        }
    }
    if x == Number::ZERO && y.re > T::ZERO { Number::ZERO } else { x.powc(y) }
}

fn integer_power<T: Number>(base: T, exponent: u64) -> T {
    (0..u64::BITS - exponent.leading_zeros()).rev().fold(T::ONE, |power, bit| {
        let squared = power.times(power);
        if exponent >> bit & 1 == 1 { squared.times(base) } else { squared }
    })
}

fn no_integer_zero_divisor(inputs: &[Tensor]) -> Result<()> {
    let is_fine = !inputs[1].dtype().is_integer() || !inputs[1].integers()?.contains(&0);
    ensure!(is_fine, InvalidArgument, "an integer is divided by zero");
    Ok(())
}

fn no_negative_integer_exponent(inputs: &[Tensor]) -> Result<()> {
    let is_fine = !inputs[1].dtype().is_integer() || inputs[1].integers()?.iter().all(|&y| y >= 0);
    ensure!(is_fine, InvalidArgument, "an integer is raised to a negative power");
    Ok(())
}

#[cfg(test)]
mod tests {
    use crate::{self as tf, Complex, GradientTape, Result, Tensor};

    #[test]
    fn derivatives_of_a_whole_power_are_rows_with_no_logarithm() -> Result<()> {
        fn nth(order: usize, x: &Tensor) -> Result<Tensor> {
            let Some(lower) = order.checked_sub(1) else { return Ok(tf::pow(x, 3)) };
            let tape = GradientTape::new();
            tape.watch(x);
            tape.gradient(nth(lower, x)?, x)
        }
        for order in 1..5 {
            let listing = tf::function(|x| nth(order, &x)).listing(tf::constant([1f32, 2.0]))?;
            assert!(!listing.contains("Log") && !listing.contains("Cast"), "{listing}");
        }
        Ok(())
    }

    #[test]
    fn whole_powers_of_complex_numbers_are_products() -> Result<()> {
        let z = Complex::new(1f64, 1.0);
        assert_eq!(tf::pow([z], 3).to_vec::<Complex<f64>>()?, [Complex::new(-2.0, 2.0)]);
        assert_eq!(tf::pow([z], -2).to_vec::<Complex<f64>>()?, [Complex::new(0.0, -0.5)]);
        Ok(())
    }
}
