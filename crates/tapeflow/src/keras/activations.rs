//! Keras's activation functions, by name.

use serde_json::Value;

use super::call::Flow;
use super::config::json::identifier;
use super::config::version::Version;
use crate::engine::error::error;
use crate::{Direction, Result, Tensor, keep_dims, nn};
use crate::{abs, cast, clip_by_value, cumsum, exp, greater, greater_equal, less_equal, math};
use crate::{maximum, ones_like, reduce_sum, select, sign, sort, split, sqrt, square, tanh};

#[derive(Clone, Copy)]
pub(super) struct Activation {
    pub(super) function: fn(Tensor) -> Tensor,
    gives_probabilities: bool,
}

impl Activation {
    pub(super) fn apply(self, x: Tensor) -> Flow {
        let logits = self.gives_probabilities.then(|| x.clone());
        Flow { values: (self.function)(x), mask: None, logits }
    }
}

/// The activation that an option names. None is the identity.
pub(super) fn activation(option: &Value, version: Version) -> Result<Activation> {
    let name = if option.is_null() { "linear" } else { identifier(option) };
    let function = function(name, version)
        .ok_or_else(|| error!(Unsupported, "the activation {name:?} is not supported"))?;
    Ok(Activation { function, gives_probabilities: matches!(name, "softmax" | "sigmoid") })
}

pub(super) fn function(name: &str, version: Version) -> Option<fn(Tensor) -> Tensor> {
    Some(match name {
        "linear" => |x| x,
        "relu" => nn::relu,
        "relu6" => nn::relu6,
        "leaky_relu" => |x| nn::leaky_relu(x, 0.2),
        "elu" | "celu" => nn::elu,
        "selu" => nn::selu,
        "gelu" => nn::gelu,
        "silu" | "swish" => nn::silu,
        "mish" => |x| tanh(nn::softplus(&x)) * x,
        "sigmoid" => nn::sigmoid,
        "tanh" => tanh,
        "softmax" | "softmax_v2" => |x| nn::softmax(x, -1),
        "log_softmax" | "log_softmax_v2" => |x| nn::log_softmax(x, -1),
        "log_sigmoid" => math::log_sigmoid,
        "softplus" => nn::softplus,
        "softsign" => nn::softsign,
        "exponential" => exp,
        "hard_sigmoid" if version.is_keras_2() => |x| clip_by_value(x * 0.2 + 0.5, 0, 1),
        "hard_sigmoid" => hard_sigmoid,
        "hard_silu" | "hard_swish" => |x| hard_sigmoid(x.clone()) * x,
        "hard_tanh" => |x| clip_by_value(x, -1, 1),
        "hard_shrink" => |x| select(greater(abs(&x), 0.5), x, 0),
        "soft_shrink" => |x| select(greater(abs(&x), 0.5), &x - sign(&x) * 0.5, 0),
        "tanh_shrink" => |x| &x - tanh(&x),
        "squareplus" => |x| (sqrt(square(&x) + 4) + x) / 2,
        "sparse_sigmoid" => |x| clip_by_value((x + 1) / 2, 0, 1),
        "sparse_plus" => |x| {
            let curve = select(greater_equal(&x, 1), &x, square(&x + 1) / 4);
            select(less_equal(x, -1), 0, curve)
        },
        "glu" => |x| {
            let halves = split(x, 2, -1);
            nn::sigmoid(&halves[1]) * &halves[0]
        },
        "sparsemax" => sparsemax,
        _ => return None,
    })
}

fn hard_sigmoid(x: Tensor) -> Tensor {
    nn::relu6(x + 3) / 6
}

/// The nearest probabilities to each row.
fn sparsemax(x: Tensor) -> Tensor {
    let sorted = sort(&x, -1, Direction::Descending);
    let is_kept = greater(&sorted * cumsum(ones_like(&x), -1) + 1, cumsum(&sorted, -1));
    let count = reduce_sum(cast(&is_kept, x.dtype()), keep_dims(-1));
    maximum(x - (reduce_sum(select(is_kept, sorted, 0), keep_dims(-1)) - 1) / count, 0)
}
