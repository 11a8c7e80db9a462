//! Checks that work in a graph as they do eagerly.

use crate::engine::error::{bail, ensure};
use crate::engine::graph::{Raw, apply_effect, token, with_effects};
use crate::engine::op::{Op, Primitive, Several, compose, try_compose};
use crate::engine::ops::specs;
use crate::engine::tensor::{alike, like};
use crate::{DType, IntoTensor, Result, Tensor, TensorSpec, abs, equal, less_equal, math};

/// Fails with `message` unless every element of `condition` is true. A traced function keeps the
/// assertion, and fails when it is called.
///
/// ```
/// # use tapeflow::{self as tf, Tensor};
/// let root = tf::function(|x: Tensor| {
///     tf::debugging::assert(tf::greater_equal(&x, 0), "x cannot be negative")?;
///     Ok(tf::sqrt(x))
/// });
/// let error = root.call(tf::constant([4.0, -1.0])).unwrap_err();
/// assert!(error.to_string().starts_with("Assert: x cannot be negative: element 1"));
/// ```
#[track_caller]
pub fn assert(condition: impl IntoTensor, message: &str) -> Result<()> {
    try_compose(Assert::NAME, [condition.into_tensor()], |[condition]| {
        check(condition, [], message)
    })
}

/// As [`assert`](fn@assert), that `x` equals `y`. The error shows both.
#[track_caller]
pub fn assert_equal(x: impl IntoTensor, y: impl IntoTensor, message: &str) -> Result<()> {
    try_compose(Assert::NAME, alike(x, y), |[x, y]| check(equal(&x, &y), [x, y], message))
}

/// As [`assert`](fn@assert), that `x` is within `tolerance` of `y`. The error shows both.
#[track_caller]
pub fn assert_near(
    x: impl IntoTensor,
    y: impl IntoTensor,
    tolerance: f64,
    message: &str,
) -> Result<()> {
    try_compose(Assert::NAME, alike(x, y), |[x, y]| {
        check(less_equal(abs(&x - &y), like(tolerance, x.dtype().real())), [x, y], message)
    })
}

/// As [`assert`](fn@assert), that `x` holds no NaN and no infinity. The error shows it.
#[track_caller]
pub fn assert_all_finite(x: impl IntoTensor, message: &str) -> Result<()> {
    try_compose(Assert::NAME, [x.into_tensor()], |[x]| check(math::is_finite(&x), [x], message))
}

/// `x`, after [`assert_all_finite`] has passed on it.
#[track_caller]
pub fn check_numerics(x: impl IntoTensor, message: &str) -> Tensor {
    compose("CheckNumerics", [x.into_tensor()], |[x]| {
        let checked = || {
            check(math::is_finite(&x), [], &format!("{message}: a value is not finite"))
                .map(|()| vec![x.clone()])
        };
        Ok(with_effects(checked)?.remove(0))
    })
}

pub(crate) fn check(
    condition: Tensor,
    shown: impl IntoIterator<Item = Tensor>,
    message: &str,
) -> Result<()> {
    apply_effect(Assert(message.to_owned()), [condition].into_iter().chain(shown).collect())
}

/// Takes a condition, and tensors to show if it does not hold.
#[derive(Debug, PartialEq, Eq, Hash)]
struct Assert(String);

impl Assert {
    const NAME: &str = "Assert";
}

impl Op for Assert {
    fn name(&self) -> &'static str {
        Self::NAME
    }

    fn infer(&self, inputs: &[Tensor]) -> Result<Several<TensorSpec>> {
        let [condition] = specs(inputs)?;
        ensure!(condition.dtype == DType::Bool, DType, "the condition must be bool");
        Ok(token().1.into())
    }

    fn run(&self, inputs: &mut [Tensor], _: &[TensorSpec]) -> Result<Several<Tensor>> {
        if let Some(index) = inputs[0].bytes()?.iter().position(|&holds| holds == 0) {
            let shown: String = inputs[1..].iter().map(|tensor| format!("; {tensor}")).collect();
            bail!(AssertionFailed, "{}: element {index} fails{shown}", self.0);
        }
        Ok(token().0.into())
    }

    fn has_effects(&self) -> bool {
        true
    }
}

impl Primitive for Assert {
    fn may_be_reordered(&self) -> bool {
        true
    }

    fn runs_on_host(&self) -> bool {
        true
    }

    fn export(&self, inputs: &[Tensor], _: &[TensorSpec]) -> Result<Several<Tensor>> {
        let shown = [&[crate::constant(self.0.as_str())], &inputs[1..]].concat();
        let dtypes: Vec<_> = shown.iter().map(Tensor::dtype).collect();
        let operands = [&[crate::reduce_all(&inputs[0], ..)], &shown[..]].concat();
        Ok(Raw::new("Assert", operands).attr("T", dtypes).has_effect().into())
    }
}
