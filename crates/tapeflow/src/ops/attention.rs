//! Scaled dot-product attention.

use super::cast::cast_if_needed;
use super::create::iota;
use super::matmul::{MatMulOptions, matmul_with};
use super::softmax::softmax;
use crate::op::compose;
use crate::tensor::like;
use crate::{DType, IntoTensor, Tensor};
use crate::{expand_dims, greater_equal, math, matmul, select};

/// Which keys each query may see.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub enum Mask {
    /// All of them.
    #[default]
    None,
    /// Those up to its own position, with the first query level with the first key.
    Causal,
    /// Those where this boolean tensor, which broadcasts to `[..., queries, keys]`, is true. A query
    /// that sees no key gives zeros.
    Keep(Tensor),
}

/// `softmax(query · keyᵀ / √depth) · value`, over the last two axes.
///
/// `query` is `[..., queries, depth]`, `key` is `[..., keys, depth]` and `value` is
/// `[..., keys, features]`. The leading axes, usually batch and heads, broadcast.
#[track_caller]
pub fn attention(
    query: impl IntoTensor,
    key: impl IntoTensor,
    value: impl IntoTensor,
    mask: Mask,
) -> Tensor {
    let query = query.into_tensor();
    let (key, value) = (like(key, query.dtype()), like(value, query.dtype()));
    compose("Attention", [query, key, value], |[query, key, value]| {
        let dtype = query.dtype().require(DType::is_floating)?;
        let scale =
            cast_if_needed(math::rsqrt(query.dim(-1).to_tensor(dtype.computed_as())), dtype);
        let scores = matmul_with(query * scale, key, MatMulOptions::default().transpose_b(true));
        let weights = match mask {
            Mask::None => softmax(scores, -1),
            Mask::Causal => {
                let visible =
                    greater_equal(expand_dims(iota(&scores.dim(-2)), 1), iota(&scores.dim(-1)));
                softmax(select(visible, scores, lowest_score(dtype)), -1)
            }
            Mask::Keep(visible) => {
                visible.shape()?.check_broadcasts_to(scores.shape()?)?;
                select(&visible, softmax(select(&visible, scores, lowest_score(dtype)), -1), 0)
            }
        };
        Ok(matmul(weights, value))
    })
}

/// A finite score for hidden keys: a row of infinite ones would have NaN for its softmax.
fn lowest_score(dtype: DType) -> f64 {
    match dtype {
        DType::F16 => half::f16::MIN.into(),
        DType::F64 => f64::MIN / 2.0,
        _ => f64::from(half::bf16::MIN) / 2.0,
    }
}
