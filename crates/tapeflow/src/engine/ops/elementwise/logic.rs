//! Comparisons, tests and logic. Their results are booleans, so they have no gradient.

use super::arithmetic::{imag, real};
use super::{raw, rows};
use crate::{DType, Tensor};

rows! {
    /// `x == y`.
    pub fn equal(x, y) -> z as Equal, cost 1 {
        bool | signed | unsigned | real | complex | string => x.eq(&y),
    } gradient {}

    /// `x != y`.
    pub fn not_equal(x, y) -> z as NotEqual, cost 1 {
        bool | signed | unsigned | real | complex | string => x.ne(&y),
    } gradient {}

    /// `x < y`.
    pub fn less(x, y) -> z as Less, cost 1 {
        signed | unsigned | real => x.lt(&y),
    } gradient {}

    /// `x <= y`.
    pub fn less_equal(x, y) -> z as LessEqual, cost 1 {
        signed | unsigned | real => x.le(&y),
    } gradient {}

    /// `x > y`.
    pub fn greater(x, y) -> z as Greater, cost 1 {
        signed | unsigned | real => x.gt(&y),
    } gradient {}

    /// `x >= y`.
    pub fn greater_equal(x, y) -> z as GreaterEqual, cost 1 {
        signed | unsigned | real => x.ge(&y),
    } gradient {}

    /// Whether each element is a NaN.
    pub fn is_nan(x) -> y as IsNan, cost 1 {
        real | complex => x.is_nan(),
    } export {
        |x| not_equal(x, x)
    } gradient {}

    /// Whether each element is infinite.
    pub fn is_inf(x) -> y as IsInf, cost 1 {
        real | complex => x.is_infinite(),
    } export {
        |x| of_parts("IsInf", x, logical_or)
    } gradient {}

    /// Whether each element is neither infinite nor a NaN.
    pub fn is_finite(x) -> y as IsFinite, cost 1 {
        real | complex => x.is_finite(),
    } export {
        |x| of_parts("IsFinite", x, logical_and)
    } gradient {}

    /// Whether both are true.
    pub fn logical_and(x, y) -> z as LogicalAnd, cost 1 {
        bool => x & y,
    } gradient {}

    /// Whether either is true.
    pub fn logical_or(x, y) -> z as LogicalOr, cost 1 {
        bool => x | y,
    } gradient {}

    /// Whether exactly one is true.
    pub fn logical_xor(x, y) -> z as LogicalXor, cost 1 {
        bool => x ^ y,
    } export {
        |x, y| not_equal(x, y)
    } gradient {}

    /// Whether it is false.
    pub fn logical_not(x) -> y as LogicalNot, cost 1 {
        bool => !x,
    } gradient {}
}

/// Applies TensorFlow's `test`, which takes only real numbers. For complex `x`, it tests both parts
/// and combines the answers with `join`.
fn of_parts(test: &'static str, x: &Tensor, join: fn(Tensor, Tensor) -> Tensor) -> Tensor {
    let of = |part| raw(test, &[part], DType::Bool);
    if x.dtype().is_complex() { join(of(real(x)), of(imag(x))) } else { of(x.clone()) }
}
