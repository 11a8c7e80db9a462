//! The activation functions. The commonest have a fused gradient, which is itself differentiable.

use std::f64::consts::TAU;

use tapeflow_kernels::math::{self, Elementary, ErrorFunction};
use tapeflow_kernels::{Number, Ordered};

use super::arithmetic::{abs, minimum, square};
use super::functions::{exp, expm1};
use super::logic::{greater, less, logical_and};
use super::rows;
use crate::op::compose;
use crate::{IntoTensor, Tensor, select, zeros_like};

rows! {
    /// The hyperbolic tangent.
    pub fn tanh(x) -> y as Tanh, cost 5 {
        real | complex => Elementary::tanh(x),
    } gradient {
        |dy, y| tanh_gradient(dy, y),
    }

    pub(crate) fn tanh_gradient(dy, y) -> dx as TanhGrad, cost 1 {
        real | complex => dy * (T::ONE - y * y),
    } spelled {
        |dy, y| dy * (1 - square(y))
    } gradient {
        |g, y| tanh_gradient(g, y),
        |g, dy, y| g * dy * y * -2,
    }

    /// `1 / (1 + exp(-x))`.
    pub fn sigmoid(x) -> y as Sigmoid, cost 5 {
        real | complex => Elementary::sigmoid(x),
    } gradient {
        |dy, y| sigmoid_gradient(dy, y),
    }

    pub(crate) fn sigmoid_gradient(dy, y) -> dx as SigmoidGrad, cost 1 {
        real | complex => dy * y * (T::ONE - y),
    } spelled {
        |dy, y| dy * y * (1 - y)
    } gradient {
        |g, y| sigmoid_gradient(g, y),
        |g, dy, y| g * dy * (1 - y * 2),
    }

    /// `max(x, 0)`. Its gradient at 0 is 0.
    pub fn relu(x) -> y as Relu, cost 1 {
        signed | unsigned | real => x.larger(T::ZERO),
    } gradient {
        |dy, y| relu_gradient(dy, y),
    }

    pub(crate) fn relu_gradient(dy, y) -> dx as ReluGrad, cost 1 {
        real => if y > 0.0 { dy } else { 0.0 },
    } spelled {
        |dy, y| select(greater(y, 0), dy, 0)
    } gradient {
        |g, y| relu_gradient(g, y),
        |g| zeros_like(g),
    }

    /// `min(max(x, 0), 6)`. Its gradient at 0 and at 6 is 0.
    pub fn relu6(x) -> y as Relu6, cost 1 {
        signed | unsigned | real => x.larger(T::ZERO).smaller(6 as T),
    } gradient {
        |dy, y| select(logical_and(greater(y, 0), less(y, 6)), dy, 0),
    }

    /// `x` where it is positive, and `alpha * x` elsewhere. TensorFlow's default `alpha` is 0.2.
    pub fn leaky_relu(x, alpha) -> y as LeakyRelu, cost 1 {
        real => if x > 0.0 { x } else { alpha * x },
    } spelled {
        |x, alpha| select(greater(x, 0), x, alpha * x)
    } gradient {
        |dy, x, alpha| dy * select(greater(x, 0), 1, alpha),
        |dy, x| dy * minimum(x, 0),
    }

    /// `log(1 + exp(x))`, without overflow.
    pub fn softplus(x) -> y as Softplus, cost 10 {
        real => math::softplus(x),
    } gradient {
        |dy, x| dy * sigmoid(x),
    }

    /// The exact Gaussian error linear unit, `x / 2 * (1 + erf(x / √2))`.
    pub fn gelu(x) -> y as Gelu, cost 8 {
        real => x * x.normal().0,
    } spelled {
        |x| x * normal_distribution(x)
    } gradient {
        |dy, x| gelu_gradient(dy, x),
    }

    pub(crate) fn gelu_gradient(dy, x) -> dx as GeluGrad, cost 8 {
        real => {
            let (distribution, density) = x.normal();
            dy * (distribution + x * density)
        },
    } spelled {
        |dy, x| dy * (normal_distribution(x) + x * exp(square(x) * -0.5) / TAU.sqrt())
    } gradient {
        |g, x| gelu_gradient(g, x),
        |g, dy, x| g * dy * exp(square(x) * -0.5) * (2 - square(x)) / TAU.sqrt(),
    }
}

/// `x` where it is not negative, and `exp(x) - 1` elsewhere.
#[track_caller]
pub fn elu(x: impl IntoTensor) -> Tensor {
    compose("Elu", [x.into_tensor()], |[x]| Ok(select(less(&x, 0), expm1(minimum(&x, 0)), &x)))
}

/// The scaled [`elu`] of self-normalising networks.
#[track_caller]
pub fn selu(x: impl IntoTensor) -> Tensor {
    const SCALE: f64 = 1.050_700_987_355_480_5;
    const ALPHA: f64 = 1.673_263_242_354_377_2;
    compose("Selu", [x.into_tensor()], |[x]| {
        Ok(select(less(&x, 0), expm1(minimum(&x, 0)) * ALPHA, &x) * SCALE)
    })
}

/// [`gelu`] in the form with `tanh`, which GPT-2 and BERT were trained with.
#[track_caller]
pub fn approximate_gelu(x: impl IntoTensor) -> Tensor {
    compose("ApproximateGelu", [x.into_tensor()], |[x]| {
        // `(1 + tanh(z)) / 2` is `sigmoid(2z)`, which does not cancel for a negative `z`.
        Ok(sigmoid((square(&x) * 0.044_715 + 1) * &x * (16.0 / TAU).sqrt()) * x)
    })
}

/// `x * sigmoid(x)`, also called swish.
#[track_caller]
pub fn silu(x: impl IntoTensor) -> Tensor {
    compose("Silu", [x.into_tensor()], |[x]| Ok(sigmoid(&x) * x))
}

/// `x / (1 + abs(x))`.
#[track_caller]
pub fn softsign(x: impl IntoTensor) -> Tensor {
    compose("Softsign", [x.into_tensor()], |[x]| Ok(&x / (abs(&x) + 1)))
}

fn normal_distribution(x: &Tensor) -> Tensor {
    crate::math::erfc(x * -std::f64::consts::FRAC_1_SQRT_2) * 0.5
}
