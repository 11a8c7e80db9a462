//! Drawing indices.

use super::uniform;
use crate::op::compose;
use crate::{
    DType, Dim, Direction, IntoTensor, Tensor, argmax, argsort, cast, expand_dims, gather, log,
};

/// The rows of `x`, along its first axis, in a random order.
#[track_caller]
pub fn shuffle(x: impl IntoTensor) -> Tensor {
    compose("RandomShuffle", [x.into_tensor()], |[x]| {
        let keys = uniform([x.dim(0)], 0, 1, DType::F64);
        Ok(gather(x, argsort(keys, 0, Direction::Ascending), 0))
    })
}

/// For each row of `logits`, `count` classes as `i64`, each drawn with the probability that the softmax
/// gives it.
#[track_caller]
pub fn categorical(logits: impl IntoTensor, count: impl Into<Dim>) -> Tensor {
    let count = count.into();
    compose("Multinomial", [logits.into_tensor()], |[logits]| {
        logits
            .dtype()
            .require(DType::is_floating)
            .and(logits.shape()?.of_rank::<2>("logits of shape [batch, classes]"))?;
        // The largest of the logits with Gumbel's noise has exactly that distribution.
        let noise =
            uniform([logits.dim(0), count, logits.dim(1)], f64::MIN_POSITIVE, 1, DType::F64);
        Ok(argmax(expand_dims(cast(logits, DType::F64), 1) - log(-log(noise)), -1))
    })
}
