//! Keras's names for the closures in a layer, which are known only by what they compute.

use serde_json::{Value, json};

use crate::engine::error::{ensure, error};
use crate::engine::variable::WeightFunction;
use crate::keras::activations::function;
use crate::keras::compile::settings::object;
use crate::keras::config::version::Version;
use crate::keras::penalties::{OfWeight, constraint, regularizer};
use crate::{DType, Result, Tensor, abs, bitcast, cast, constant, less_equal, norm, random};
use crate::{reduce_all, reduce_max};

const ACTIVATIONS: &str = "linear relu relu6 leaky_relu elu selu gelu silu sigmoid tanh softmax \
                           log_softmax log_sigmoid softplus softsign exponential";

/// The name of the activation that gives the bits of `given`, on values of every size in a tensor
/// of this `rank`.
pub(super) fn activation(
    given: &(dyn Fn(Tensor) -> Tensor + Send + Sync),
    rank: usize,
) -> Result<&'static str> {
    let dims = [vec![2; rank.clamp(1, 6) - 1], vec![64]].concat();
    let probes = [1e-3, 1.0, 1e1, 1e3, 1e30]
        .map(|scale| random::stateless_normal(&dims[..], [1, 2], 0, scale, DType::F32));
    let results = |own: &dyn Fn(Tensor) -> Tensor| {
        probes.each_ref().map(|x| bitcast(own(x.clone()), DType::U32).to_vec::<u32>().ok())
    };
    let expected = results(given);
    let is_it = |name: &&str| {
        function(name, Version::OF_OUR_LAYERS).is_some_and(|own| results(&own) == expected)
    };
    let name = ACTIVATIONS.split_whitespace().find(is_it);
    name.ok_or_else(|| error!(Unsupported, "the function is none of Keras's activations"))
}

/// Whether two functions agree on small, middling and large weights of this shape.
fn agree(given: &WeightFunction, candidate: Option<OfWeight>, dims: &[usize]) -> bool {
    let agree_at = |scale: f64| {
        let x = random::stateless_normal(dims, [1, 2], 0, scale, DType::F64);
        let (a, b) = (given.call(x.clone()), candidate.as_ref()?(x));
        reduce_all(less_equal(abs(&a - b), reduce_max(abs(a), ..) * 1e-5), ..).scalar::<bool>().ok()
    };
    [1e-3, 1.0, 1e3].into_iter().all(|scale| agree_at(scale) == Some(true))
}

/// The factors of a regulariser are found from two of its values.
pub(super) fn penalty(given: &WeightFunction) -> Result<Value> {
    let at = |weight: f64| {
        cast(given.call(constant([weight])), DType::F64).scalar::<f64>().unwrap_or(f64::NAN)
    };
    let l2 = (at(2.0) - 2.0 * at(1.0)) / 2.0;
    let rounded = |factor: f64| if factor > 1e-12 * at(1.0) { factor } else { 0.0 };
    let found =
        object("regularizers", "L1L2", json!({"l1": rounded(at(1.0) - l2), "l2": rounded(l2)}));
    ensure!(
        agree(given, regularizer(&found)?, &[5, 7]),
        Unsupported,
        "a regulariser is not `l1_l2`"
    );
    Ok(found)
}

pub(super) fn limit(given: &WeightFunction, dims: &[usize]) -> Result<Value> {
    let shrunk = given.call(random::stateless_normal(dims, [1, 2], 0, 1e6, DType::F64));
    let mut candidates = vec![object("constraints", "NonNeg", json!({}))];
    for axes in [vec![0], (0..dims.len().saturating_sub(1)).collect()] {
        let most = reduce_max(norm(&shrunk, axes.clone()), ..).scalar::<f64>()? as f32;
        candidates.push(object("constraints", "UnitNorm", json!({"axis": axes})));
        candidates.push(object("constraints", "MaxNorm", json!({"axis": axes, "max_value": most})));
    }
    let found =
        candidates.into_iter().find(|own| constraint(own).is_ok_and(|own| agree(given, own, dims)));
    found.ok_or_else(|| {
        error!(Unsupported, "a constraint is not `non_neg`, `unit_norm` or `max_norm`")
    })
}
