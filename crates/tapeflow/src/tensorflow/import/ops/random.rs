//! Random numbers. The stateless ops give TensorFlow's numbers; the others draw from the thread's
//! generator, whatever seeds they name.

use super::super::call::Call;
use super::entry::table;
use crate::engine::random::gamma::{gamma, gamma_slope};
use crate::engine::random::{
    self, Distribution, PHILOX, Stream, draw, key_counter_algorithm, standard,
};
use crate::{DType, Result, Tensor, cast, concat, constant, s};

const ANY_ALGORITHM: isize = 3;

table! {
    OPS;
    RandomUniform -> output: |c| floats(c, Stream::OfThread, Distribution::Uniform)?;
    RandomStandardNormal -> output: |c| floats(c, Stream::OfThread, Distribution::Normal)?;
    TruncatedNormal -> output: |c| floats(c, Stream::OfThread, Distribution::TruncatedNormal)?;
    RandomUniformInt -> output: |c| integers(c, Stream::OfThread, 1)?;
    RandomShuffle -> output: |c| c.unary(random::shuffle);
    RandomGamma -> output: |c| {
        let shape = [&c.sizes(0)?[..], &c.input(1).dynamic_shape()].concat();
        gamma(Stream::OfThread, shape[..].into(), c.input(1))?
    };
    RandomGammaGrad -> output: |c| c.binary(gamma_slope);
    Multinomial -> output: |c| {
        cast(random::categorical(c.input(0), c.size(1)?), c.attr_or("output_dtype", DType::I64)?)
    };

    StatelessRandomUniform -> output: |c| {
        floats(c, Stream::Seeded(c.input(1)), Distribution::Uniform)?
    };
    StatelessRandomNormal -> output: |c| {
        floats(c, Stream::Seeded(c.input(1)), Distribution::Normal)?
    };
    StatelessTruncatedNormal -> output: |c| {
        floats(c, Stream::Seeded(c.input(1)), Distribution::TruncatedNormal)?
    };
    StatelessRandomUniformInt -> output: |c| integers(c, Stream::Seeded(c.input(1)), 2)?;
    StatelessRandomUniformFullInt -> output: |c| bits(c, Stream::Seeded(c.input(1)))?;
    StatelessMultinomial -> output: |c| {
        let classes = random::stateless_categorical(c.input(0), c.size(1)?, c.input(2));
        cast(classes, c.attr_or("output_dtype", DType::I64)?)
    };

    StatelessRandomGammaV2 -> output: |c| gamma(Stream::Seeded(c.input(1)), c.sizes(0)?, c.input(2))?;
    StatelessRandomGammaV3 -> output: |c| gamma(keyed(c)?, c.sizes(0)?, c.input(4))?;
    StatelessRandomUniformV2 -> output: |c| floats(c, keyed(c)?, Distribution::Uniform)?;
    StatelessRandomNormalV2 -> output: |c| floats(c, keyed(c)?, Distribution::Normal)?;
    StatelessTruncatedNormalV2 -> output: |c| floats(c, keyed(c)?, Distribution::TruncatedNormal)?;
    StatelessRandomUniformIntV2 -> output: |c| integers(c, keyed(c)?, 4)?;
    StatelessRandomUniformFullIntV2 -> output: |c| bits(c, keyed(c)?)?;
    StatelessShuffle -> output: |c| random::shuffled(keyed(c)?, c.input(0));
    StatelessRandomGetAlg -> alg: |_| constant(PHILOX);
    StatelessRandomGetKeyCounter | StatelessRandomGetKeyCounterAlg -> (key, counter, alg): |c| {
        key_counter_algorithm(&Stream::Seeded(c.input(0)).reserve(&0.into())?)
    };
    RngReadAndSkip -> value: |c| {
        check_algorithm(c, 1)?;
        Stream::Of(&c.variable(0)?).reserve(&c.input(2).into())?
    };
}

fn floats(c: &Call, stream: Stream, distribution: Distribution) -> Result<Tensor> {
    standard(stream, distribution, c.sizes(0)?, c.attr_or("dtype", DType::F32)?)
}

fn bits(c: &Call, stream: Stream) -> Result<Tensor> {
    standard(stream, Distribution::Bits, c.sizes(0)?, c.attr_or("dtype", DType::U64)?)
}

fn integers(c: &Call, stream: Stream, bounds: usize) -> Result<Tensor> {
    let (low, high) = (c.input(bounds), c.input(bounds + 1));
    let dtype = low.dtype().require(DType::is_integer)?;
    Ok(draw(stream, Distribution::Uniform, c.sizes(0)?, (low, high), dtype))
}

fn check_algorithm(c: &Call, input: usize) -> Result<()> {
    match c.int(input)? {
        known if known == PHILOX as isize || known == ANY_ALGORITHM => Ok(()),
        other => Err(c.refuse("alg", other)),
    }
}

/// The stream at the key and the counter that follow the first input.
fn keyed(c: &Call) -> Result<Stream<'static>> {
    check_algorithm(c, 3)?;
    Ok(Stream::At(cast(concat([c.input(2).slice(s![..2]), c.input(1)], 0), DType::I64)))
}
