//! The activation functions. The commonest have a fused gradient, which is itself differentiable.

use std::f64::consts::{FRAC_2_SQRT_PI, SQRT_2, TAU};

use tapeflow_kernels::math::{Elementary, ErrorFunction, SIGMOID, SILU, TANH};
use tapeflow_kernels::{Number, Ordered, Real};

use super::arithmetic::{abs, clip_by_value, maximum, minimum, square};
use super::expression::{Pick, RealFunctions};
use super::functions::{exp, expm1};
use super::logic::{greater, less, logical_and};
use super::rows;
use crate::engine::ops::cast::{compose_in_full_precision, largest_float};
use crate::{IntoTensor, Tensor, select, zeros_like};

/// Past this, the normal density and the tail of its distribution are 0, even in `f64`.
const NORMAL_REACH: f64 = 40.0;
/// Past this, the sigmoid is 0 or 1, even in `f64`.
const SIGMOID_REACH: f64 = 750.0;

// The gate of `approximate_gelu` is the sigmoid of a cubic with these coefficients. That equals
// `(1 + tanh(z)) / 2` for half the cubic, and does not cancel for a negative `z`.
const LINEAR: f64 = FRAC_2_SQRT_PI * SQRT_2;
const CUBIC: f64 = 0.044_715 * LINEAR;

rows! {
    /// The hyperbolic tangent.
    pub fn tanh(x) -> y as Tanh, cost 5, kernels TANH {
        #[gpu] real => Elementary::tanh(x),
        complex => Elementary::tanh(x),
    } gradient {
        |dy, y| tanh_gradient(dy, y),
    }

    pub(crate) fn tanh_gradient(dy, y) -> dx as TanhGrad, cost 1 {
        real | complex => dy * (T::ONE - y * y),
    } export {
        |dy, y| dy * (1 - square(y))
    } gradient {
        |g, y| tanh_gradient(g, y),
        |g, dy, y| g * dy * y * -2,
    }

    /// `1 / (1 + exp(-x))`.
    pub fn sigmoid(x) -> y as Sigmoid, cost 5, kernels SIGMOID {
        #[gpu] real => Elementary::sigmoid(x),
        complex => Elementary::sigmoid(x),
    } gradient {
        |dy, y| sigmoid_gradient(dy, y),
    }

    pub(crate) fn sigmoid_gradient(dy, y) -> dx as SigmoidGrad, cost 1 {
        real | complex => dy * y * (T::ONE - y),
    } export {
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
        real => y.gt(&0.0).pick(dy, 0.0),
    } export {
        |dy, y| select(greater(y, 0), dy, 0)
    } gradient {
        |g, y| relu_gradient(g, y),
        |g| zeros_like(g),
    }

    /// `min(max(x, 0), 6)`. Its gradient at 0 and at 6 is 0.
    pub fn relu6(x) -> y as Relu6, cost 1 {
        #[cpu] signed | unsigned => x.clamp(0, 6),
        real => x.larger(0.0).smaller(6.0),
    } gradient {
        |dy, y| relu6_gradient(dy, y),
    }

    pub(crate) fn relu6_gradient(dy, y) -> dx as Relu6Grad, cost 1 {
        real => (y.gt(&0.0) & y.lt(&6.0)).pick(dy, 0.0),
    } export {
        |dy, y| select(logical_and(greater(y, 0), less(y, 6)), dy, 0)
    } gradient {
        |g, y| relu6_gradient(g, y),
        |g| zeros_like(g),
    }

    /// `x` where it is positive, and `alpha * x` elsewhere. TensorFlow's default `alpha` is 0.2.
    pub fn leaky_relu(x, alpha) -> y as LeakyRelu, cost 1 {
        real => x.gt(&0.0).pick(x, (alpha.eq(&0.0) & x.lt(&0.0)).pick(0.0, alpha * x)),
    } export {
        |x, alpha| select(greater(x, 0), x, alpha * x)
    } gradient {
        |dy, x, alpha| dy * select(greater(x, 0), 1, alpha),
        |dy, x| dy * minimum(x, 0),
    }

    /// `log(1 + exp(x))`, without overflow.
    pub fn softplus(x) -> y as Softplus, cost 10 {
        real => x.softplus(),
    } gradient {
        |dy, x| dy * sigmoid(x),
    }

    /// The exact Gaussian error linear unit, `x / 2 * (1 + erf(x / √2))`.
    pub fn gelu(x) -> y as Gelu, cost 8 {
        real => x.larger(T::of(-NORMAL_REACH)) * x.normal().0,
    } export {
        |x| gelu_by_erf(maximum(-NORMAL_REACH, x))
    } gradient {
        |dy, x| gelu_gradient(dy, x),
    }

    pub(crate) fn gelu_gradient(dy, x) -> dx as GeluGrad, cost 8 {
        real => {
            let (distribution, density) = x.normal();
            dy * (distribution + x.clamp(T::of(-NORMAL_REACH), T::of(NORMAL_REACH)) * density)
        },
    } export {
        |dy, x| dy * (normal_distribution(x) + within_reach(x) * normal_density(x))
    } gradient {
        |g, x| gelu_gradient(g, x),
        |g, dy, x| g * dy * normal_density(x) * (2 - square(within_reach(x))),
    }

    /// [`gelu`] in the form with `tanh`, which GPT-2 and BERT were trained with.
    pub fn approximate_gelu(x) -> y as ApproximateGelu, cost 6 {
        real => {
            let gate = Elementary::sigmoid((x * x * T::of(CUBIC) + T::of(LINEAR)) * x);
            x.larger(T::of(-NORMAL_REACH)) * gate
        },
    } export {
        |x| maximum(-NORMAL_REACH, x) * cubic_gate(&within_reach(x))
    } gradient {
        |dy, x| approximate_gelu_gradient(dy, x),
    }

    pub(crate) fn approximate_gelu_gradient(dy, x) -> dx as ApproximateGeluGrad, cost 7 {
        real => {
            let x = x.clamp(T::of(-NORMAL_REACH), T::of(NORMAL_REACH));
            let gate = Elementary::sigmoid((x * x * T::of(CUBIC) + T::of(LINEAR)) * x);
            dy * gate * (1.0 + x * (1.0 - gate) * (x * x * T::of(3.0 * CUBIC) + T::of(LINEAR)))
        },
    } export {
        |dy, x| {
            let (x, gate) = (within_reach(x), cubic_gate(&within_reach(x)));
            dy * &gate * (&x * (1 - gate) * cubic_slope(&x) + 1)
        }
    } gradient {
        |g, x| approximate_gelu_gradient(g, x),
        |g, dy, x| {
            let x = within_reach(x);
            let (gate, slope) = (cubic_gate(&x), cubic_slope(&x));
            let bend = square(&x) * (6.0 * CUBIC) + x * square(&slope) * (1 - &gate * 2);
            sigmoid_gradient(g * dy, gate) * (slope * 2 + bend)
        },
    }

    /// `x * sigmoid(x)`, also called swish.
    pub fn silu(x) -> y as Silu, cost 6, kernels SILU {
        #[gpu] real => x.larger(T::of(-SIGMOID_REACH)) * Elementary::sigmoid(x),
        complex => x * Elementary::sigmoid(x),
    } export {
        |x| sigmoid(x) * if x.dtype().is_complex() { x.clone() } else { maximum(-SIGMOID_REACH, x) }
    } gradient {
        |dy, x| silu_gradient(dy, x),
    }

    pub(crate) fn silu_gradient(dy, x) -> dx as SiluGrad, cost 6 {
        real => {
            let gate = Elementary::sigmoid(x);
            dy * gate * (1.0 + x.clamp(T::of(-SIGMOID_REACH), T::of(SIGMOID_REACH)) * (1.0 - gate))
        },
        complex => dy * Elementary::sigmoid(x) * (T::ONE + x * Elementary::sigmoid(-x)),
    } export {
        |dy, x| dy * sigmoid(x) * (within_sigmoid_reach(x) * sigmoid(-x) + 1)
    } gradient {
        |g, x| silu_gradient(g, x),
        |g, dy, x| {
            let gate = sigmoid(x);
            sigmoid_gradient(g * dy, &gate) * (within_sigmoid_reach(x) * (1 - gate * 2) + 2)
        },
    }

    /// `x / (1 + abs(x))`.
    pub fn softsign(x) -> y as Softsign, cost 2 {
        // A GPU's division may give 0 for a huge divisor.
        real => x.abs().gt(&1e30).pick(x.signum(), x / (1.0 + x.abs())),
    } export {
        |x| {
            let largest = largest_float(x.dtype());
            let x = clip_by_value(x, -largest, largest);
            &x / (abs(&x) + 1)
        }
    } gradient {
        |dy, x| softsign_gradient(dy, x),
    }
}

/// `x` where it is not negative, and `exp(x) - 1` elsewhere.
#[track_caller]
pub fn elu(x: impl IntoTensor) -> Tensor {
    compose_in_full_precision("Elu", [x.into_tensor()], |[x]| {
        Ok(select(less(&x, 0), expm1(minimum(&x, 0)), &x))
    })
}

/// The scaled [`elu`] of self-normalising networks.
#[track_caller]
pub fn selu(x: impl IntoTensor) -> Tensor {
    const SCALE: f64 = 1.050_700_987_355_480_5;
    const ALPHA: f64 = 1.673_263_242_354_377_2;
    compose_in_full_precision("Selu", [x.into_tensor()], |[x]| {
        Ok(select(less(&x, 0), expm1(minimum(&x, 0)) * ALPHA, &x) * SCALE)
    })
}

/// The derivative of the argument of the sigmoid in [`approximate_gelu`].
fn cubic_slope(x: &Tensor) -> Tensor {
    square(x) * (3.0 * CUBIC) + LINEAR
}

fn cubic_gate(x: &Tensor) -> Tensor {
    sigmoid((square(x) * CUBIC + LINEAR) * x)
}

pub(crate) fn softsign_gradient(dy: Tensor, x: &Tensor) -> Tensor {
    let divisor = abs(x) + 1;
    dy / &divisor / divisor
}

/// Clamps `x`, so that an infinity cannot meet a 0 in a product and give NaN.
fn within_reach(x: &Tensor) -> Tensor {
    clip_by_value(x, -NORMAL_REACH, NORMAL_REACH)
}

fn within_sigmoid_reach(x: &Tensor) -> Tensor {
    if x.dtype().is_complex() { x.clone() } else { clip_by_value(x, -SIGMOID_REACH, SIGMOID_REACH) }
}

fn normal_density(x: &Tensor) -> Tensor {
    exp(square(within_reach(x)) * -0.5) / TAU.sqrt()
}

fn normal_distribution(x: &Tensor) -> Tensor {
    crate::math::erfc(x * -std::f64::consts::FRAC_1_SQRT_2) * 0.5
}

/// The converter to LiteRT knows this very form for its own op, and ONNX has `erf` but not `erfc`.
fn gelu_by_erf(x: Tensor) -> Tensor {
    (&x * 0.5) * (crate::math::erf(x * std::f64::consts::FRAC_1_SQRT_2) + 1)
}
