//! The special functions of statistics, which are computed in double precision.

use std::f64::consts::{PI, TAU};

use tapeflow_kernels::math::{DIGAMMA, Elementary, LGAMMA};
use tapeflow_kernels::{Real, special};

use super::arithmetic::{divide_no_nan, minimum, quotient, sign, square};
use super::expression::Pick;
use super::functions::{exp, log, log1p};
use super::logic::{equal, not_equal};
use super::rows;
use crate::engine::error::error;
use crate::engine::graph::Raw;
use crate::engine::op::{
    Backward, Batch, Gradients, Op, Primitive, Several, Upstream, apply_built_in, compose,
};
use crate::engine::tensor::like;
use crate::{DType, IntoTensor, Result, Tensor, TensorSpec, broadcast_to, cast, select};

rows! {
    /// The logarithm of the absolute value of the gamma function.
    pub fn lgamma(x) -> y as Lgamma, cost 24, kernels LGAMMA {} gradient {
        |dy, x| dy * digamma(x),
    }

    /// The derivative of [`lgamma`].
    pub fn digamma(x) -> y as Digamma, cost 24, kernels DIGAMMA {} gradient {
        |dy, x| dy * polygamma(1, x),
    }

    /// Derivative number `order` of [`digamma`]. The order has no gradient.
    pub fn polygamma(order, x) -> z as Polygamma, cost 256 {
        #[scalar] real => T::of(special::polygamma(order.widened(), x.widened())),
    } gradient {
        |dz| no_rule(&dz, "the order"),
        |dz, order, x| dz * polygamma(order + 1, x),
    }

    /// Hurwitz's zeta function, the sum of `(q + n)⁻ˣ` over `n` from 0. Only `q` has a gradient.
    pub fn zeta(x, q) -> z as Zeta, cost 256 {
        #[scalar] real => T::of(special::zeta(x.widened(), q.widened())),
    } gradient {
        |dz| no_rule(&dz, "the exponent"),
        |dz, x, q| -dz * x * zeta(x + 1, q),
    }

    /// The inverse of [`erf`](crate::math::erf).
    pub fn erfinv(x) -> y as Erfinv, cost 64 {
        #[scalar] real => T::of(special::erfinv(x.widened())),
    } gradient {
        |dy, y| dy * exp(square(y)) * (PI.sqrt() / 2.0),
    }

    /// The inverse of the standard normal distribution function.
    pub fn ndtri(x) -> y as Ndtri, cost 64 {
        #[scalar] real => T::of(special::ndtri(x.widened())),
    } gradient {
        |dy, y| dy * exp(square(y) / 2) * TAU.sqrt(),
    }

    /// The modified Bessel function of order 0, times `exp(-abs(x))`.
    pub fn bessel_i0e(x) -> y as BesselI0e, cost 64 {
        #[scalar] real => T::of(special::bessel_i0e(x.widened())),
    } gradient {
        |dy, x, y| dy * (bessel_i1e(x) - sign(x) * y),
    }

    /// The modified Bessel function of order 1, times `exp(-abs(x))`.
    pub fn bessel_i1e(x) -> y as BesselI1e, cost 64 {
        #[scalar] real => T::of(special::bessel_i1e(x.widened())),
    } gradient {
        |dy, x, y|
            dy * select(equal(x, 0), 0.5, bessel_i0e(x) - sign(x) * y - divide_no_nan(y, x)),
    }

    /// The regularised lower incomplete gamma function. In `a`, it has a first derivative only.
    pub fn igamma(a, x) -> z as Igamma, cost 256 {
        #[scalar] real => T::of(special::igamma(a.widened(), x.widened())),
    } gradient {
        |dz, a, x| dz * igamma_slope(a, x),
        |dz, a, x| dz * gamma_density(a, x),
    }

    /// `1 - igamma(a, x)`, accurate where [`igamma`] is near 1.
    pub fn igammac(a, x) -> z as Igammac, cost 256 {
        #[scalar] real => T::of(special::igammac(a.widened(), x.widened())),
    } gradient {
        |dz, a, x| -dz * igamma_slope(a, x),
        |dz, a, x| -dz * gamma_density(a, x),
    }

    pub(crate) fn igamma_slope(a, x) -> z as IgammaGradA, cost 4096 {
        #[scalar] real => T::of(special::igamma_slope(a.widened(), x.widened())),
    } gradient {
        |dz| no_rule(&dz, "a second derivative in `a`"),
        |dz, a, x| dz * gamma_density(a, x) * (log(x) - digamma(a)),
    }

    /// `x * log(y)`, but 0 wherever `x` is.
    pub fn xlogy(x, y) -> z as Xlogy, cost 5 {
        #[cpu] real => x.eq(&0.0).pick(x, x * Elementary::log(y)),
        complex => if x == T::ZERO { x } else { x * y.ln() },
    } gradient {
        |dz, y| dz * log(y),
        |dz, x, y| dz * xdivy(x, y),
    }

    /// `x * log(1 + y)`, but 0 wherever `x` is.
    pub fn xlog1py(x, y) -> z as Xlog1py, cost 7 {
        #[cpu] real => x.eq(&0.0).pick(x, x * Elementary::log1p(y)),
        complex => if x == T::ZERO { x } else { x * (y + 1.0).ln() },
    } gradient {
        |dz, y| dz * log1p(y),
        |dz, x, y| dz * xdivy(x, y + 1),
    }

    /// `x / y`, but 0 wherever `x` is. As in TensorFlow, so is its gradient there.
    pub fn xdivy(x, y) -> z as Xdivy, cost 2 {
        real => x.eq(&0.0).pick(x, x / y),
        complex => if x == T::ZERO { x } else { quotient(x, y) },
    } gradient {
        |dz, x, y| dz * xdivy(cast(not_equal(x, 0), y.dtype()), y),
        |dz, y, z| -dz * xdivy(z, y),
    }
}

/// Stands for a gradient that there is no formula for.
fn no_rule(like: &Tensor, what: &str) -> Tensor {
    Tensor::failed(
        like.dtype(),
        error!(NoGradient, "there is no rule for {what}; `stop_gradient` treats it as a constant"),
    )
}

/// In double precision, since the terms are large and nearly cancel.
fn gamma_density(a: &Tensor, x: &Tensor) -> Tensor {
    let (dtype, [a, x]) = (x.dtype(), [a, x].map(|operand| cast(operand, DType::F64)));
    // For an infinite `x`, the exponent below would be infinity minus infinity.
    let x = minimum(x, 1e300);
    cast(exp(xlogy(&a - 1, &x) - x - lgamma(a)), dtype)
}

/// The regularised incomplete beta function. Only `x` has a gradient.
#[track_caller]
pub fn betainc(a: impl IntoTensor, b: impl IntoTensor, x: impl IntoTensor) -> Tensor {
    let x = x.into_tensor();
    compose("Betainc", [like(a, x.dtype()), like(b, x.dtype()), x], |operands| {
        let all = &operands[0] + &operands[1] + &operands[2];
        let shape = all.check().map(|()| all.dynamic_shape())?;
        Ok(apply_built_in(Betainc, operands.map(|operand| broadcast_to(operand, shape.clone()))))
    })
}

/// Takes three tensors of one shape.
#[derive(Debug, PartialEq, Eq, Hash)]
struct Betainc;

impl Op for Betainc {
    fn name(&self) -> &'static str {
        "Betainc"
    }

    fn infer(&self, inputs: &[Tensor]) -> Result<Several<TensorSpec>> {
        inputs[0].dtype().require(DType::is_floating)?;
        Ok(inputs[0].spec()?.clone().into())
    }

    fn run(&self, inputs: &mut [Tensor], outputs: &[TensorSpec]) -> Result<Several<Tensor>> {
        let [a, b, x] = [0, 1, 2].map(|index| inputs[index].widened());
        let values =
            a?.zip(b?).zip(x?).map(|((a, b), x)| special::betainc(a.real(), b.real(), x.real()));
        Ok(crate::engine::ops::convert(
            &Tensor::from_vec(values.collect(), outputs[0].shape.clone())?,
            outputs[0].dtype,
        )?
        .into())
    }

    fn gradient(&self, op: &Backward, dy: Upstream) -> Result<Gradients> {
        // In double precision, since the terms are large and nearly cancel.
        let ([a, b, x], dy) =
            ([0, 1, 2].map(|index| cast(op.input(index), DType::F64)), dy.first());
        let log_beta = lgamma(&a) + lgamma(&b) - lgamma(&a + &b);
        let density = exp(xlogy(a - 1, &x) + xlog1py(b - 1, -x) - log_beta);
        let of_x = cast(cast(&dy, DType::F64) * density, dy.dtype());
        Ok([Some(no_rule(&dy, "`a`")), Some(no_rule(&dy, "`b`")), Some(of_x)].into())
    }
}

impl Primitive for Betainc {
    fn batch(&self, op: &Batch) -> Result<Several<Tensor>> {
        op.leading(3)
    }

    fn export(&self, inputs: &[Tensor], outputs: &[TensorSpec]) -> Result<Several<Tensor>> {
        Raw::of("Betainc", inputs).gives(outputs)
    }
}
