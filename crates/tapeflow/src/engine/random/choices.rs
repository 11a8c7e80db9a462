//! Drawing indices, and seeds.

use super::{Distribution, Stream, standard};
use crate::engine::error::ensure;
use crate::engine::graph::Raw;
use crate::engine::op::{Op, Primitive, Several, apply_built_in, compose};
use crate::engine::ops::create::iota;
use crate::engine::ops::require::require;
use crate::math::{cumsum, exp, is_finite, reduce_max};
use crate::*;

/// The rows of `x`, along its first axis, in a random order.
#[track_caller]
pub fn shuffle(x: impl IntoTensor) -> Tensor {
    shuffled(Stream::OfThread, x.into_tensor())
}

/// As [`shuffle`], always the same for a `seed` of two integers.
#[track_caller]
pub fn stateless_shuffle(x: impl IntoTensor, seed: impl IntoTensor) -> Tensor {
    shuffled(Stream::Seeded(seed.into_tensor()), x.into_tensor())
}

#[track_caller]
pub(crate) fn shuffled(stream: Stream, x: Tensor) -> Tensor {
    compose("RandomShuffle", [x], |[x]| {
        if x.rank()? == 0 {
            return Ok(x);
        }
        let order = apply_built_in(Shuffle, [stream.reserve(&x.dim(0))?, iota(&x.dim(0))]);
        Ok(gather(x, order, 0))
    })
}

/// Takes a place in a stream and a vector of `i64`.
#[derive(Debug, PartialEq, Eq, Hash)]
struct Shuffle;

impl Op for Shuffle {
    fn name(&self) -> &'static str {
        "RandomShuffle"
    }

    fn infer(&self, inputs: &[Tensor]) -> Result<Several<TensorSpec>> {
        super::stream::check_place(&inputs[0])?;
        Ok(inputs[1].spec()?.clone().into())
    }

    fn run(&self, inputs: &mut [Tensor], outputs: &[TensorSpec]) -> Result<Several<Tensor>> {
        let mut items = inputs[1].to_vec::<i64>()?;
        let (len, mut bits) = (items.len(), vec![0; items.len()]);
        super::stream::decode(&inputs[0])?.map(&mut bits, |[word]| word as usize);
        (0..len).for_each(|place| items.swap(place, place + bits[place] % (len - place)));
        Ok(Tensor::from_vec(items, outputs[0].shape.clone())?.into())
    }
}

impl Primitive for Shuffle {
    fn export(&self, inputs: &[Tensor], outputs: &[TensorSpec]) -> Result<Several<Tensor>> {
        let operands = [&inputs[1..], &super::stream::key_counter_algorithm(&inputs[0])].concat();
        Raw::of("StatelessShuffle", operands).gives(outputs)
    }
}

/// For each row of `logits`, `count` classes as `i64`, each drawn with the probability that the
/// softmax gives it. A logit that is not finite is never drawn.
#[track_caller]
pub fn categorical(logits: impl IntoTensor, count: impl Into<Dim>) -> Tensor {
    classes(Stream::OfThread, logits.into_tensor(), count.into())
}

/// As [`categorical`], always the same for a `seed` of two integers.
#[track_caller]
pub fn stateless_categorical(
    logits: impl IntoTensor,
    count: impl Into<Dim>,
    seed: impl IntoTensor,
) -> Tensor {
    classes(Stream::Seeded(seed.into_tensor()), logits.into_tensor(), count.into())
}

#[track_caller]
fn classes(stream: Stream, logits: Tensor, count: Dim) -> Tensor {
    compose("Multinomial", [logits], |[logits]| {
        logits.dtype().require(DType::is_floating)?;
        logits.shape()?.of_rank::<2>("logits of shape [batch, classes]")?;
        let logits = cast(stop_gradient(logits), DType::F64);
        let logits = select(is_finite(&logits), logits, f64::NEG_INFINITY);
        let peaks = reduce_max(&logits, keep_dims(1));
        let peaks = require(peaks.clone(), is_finite(peaks), "a row has no finite logit");
        let totals = cumsum(exp(&logits - peaks), 1);
        let shares =
            standard(stream, Distribution::Uniform, [logits.dim(0), count].into(), DType::F64)?;
        let drawn = searchsorted(&totals, shares * totals.slice(s![.., -1..]), Side::Right);
        Ok(cast(drawn, DType::I64))
    })
}

/// `count` new seeds from one, as the rows of a matrix.
#[track_caller]
pub fn split(seed: impl IntoTensor, count: impl Into<Dim>) -> Tensor {
    let shape = [count.into(), 2.into()].into();
    compose("RandomSplit", [seed.into_tensor()], |[seed]| {
        standard(Stream::Seeded(seed.clone()), Distribution::Bits, shape, seed.dtype())
    })
}

/// A new seed from `seed` and an integer, such as the number of a step.
#[track_caller]
pub fn fold_in(seed: impl IntoTensor, data: impl IntoTensor) -> Tensor {
    compose("RandomFoldIn", [seed.into_tensor(), data.into_tensor()], |[seed, data]| {
        ensure!(data.rank()? == 0, Shape, "what is folded into a seed is one integer");
        let first =
            standard(Stream::Seeded(seed), Distribution::Bits, [0; 0].into(), data.dtype())?;
        Ok(stack([first, data], 0))
    })
}
