//! Attention with a cache, against attention to the whole sequence at once.

use tapeflow_tests::scratch;
use tf::TensorSpec;
use tf::layers::{KeyValueCache, Layer, Mode, MultiHeadAttention};
use tf::nn::{self, Mask};
use tf::saved_model::{Exporter, SavedModel};

use crate::attention::{noise, randomized};
use crate::prelude::*;

fn layer(dtype: DType) -> Result<MultiHeadAttention> {
    let builder = MultiHeadAttention::builder(3, 4, 2).num_key_value_heads(2).value_dim(3);
    randomized(builder.causal(true).rotary(100.0).dtype(dtype).build()?)
}

/// Has `step` take 40 steps: a prompt, single steps, and several at once again. Joins its results.
fn in_pieces(step: impl Fn(&[tf::SliceItem]) -> Result<Tensor>) -> Result<Tensor> {
    let pieces = [0, 3, 4, 5, 39, 40].windows(2).map(|ends| step(&s![.., ends[0]..ends[1]]));
    Ok(tf::concat(pieces.collect::<Result<Vec<_>>>()?, 1))
}

#[test]
fn pieces_give_what_the_whole_does_eagerly_traced_and_exported() -> Result<()> {
    let (layer, folder) = (layer(DType::F64)?, scratch());
    // The first sequence is padded at its start, and the second in its middle.
    let is_real = tf::not_equal(tf::math::floordiv(tf::range(0, 40, 1), 2), [[0], [2]]);
    let x = tf::select(tf::expand_dims(&is_real, 2), noise(0, [2, 40, 3]), f64::NAN);
    let (whole, _) = layer.forward_masked(x.clone(), Some(is_real.clone()), Mode::Inference);

    let cache = layer.new_cache(2, 45)?;
    let eager = |(x, mask): (Tensor, Tensor)| Ok(layer.call_cached(x, &cache, Some(mask)));
    let specs = [TensorSpec::new(DType::F64, [-1; 3]), TensorSpec::new(DType::Bool, [-1; 2])];
    let traced = tf::function(eager).input_signature(specs.clone());
    let inputs = ["x", "mask"].into_iter().zip(specs);
    Exporter::new(&(&layer, &cache))
        .signature("step", inputs, |given| {
            Ok([("y", eager((given["x"].clone(), given["mask"].clone()))?)])
        })?
        .save(&folder)?;
    let loaded = SavedModel::load(&folder)?;
    let exported = loaded.signature("step")?;

    let steps: [&dyn Fn((Tensor, Tensor)) -> Result<Tensor>; 3] =
        [&eager, &|given| traced.call(given), &|(x, mask)| {
            exported.call([("x", x), ("mask", mask)])?.remove("y")
        }];
    for step in steps {
        assert_is(in_pieces(|piece| step((x.slice(piece), is_real.slice(piece))))?, &whole);
        cache.reset()?;
    }
    Ok(())
}

#[test]
fn half_precision_generates_too() -> Result<()> {
    let (layer, x) = (layer(DType::F16)?, tf::cast(noise(0, [1, 40, 3]), DType::F16));
    let cache = layer.new_cache(1, 40)?;
    let found = in_pieces(|piece| Ok(layer.call_cached(x.slice(piece), &cache, None)))?;
    tf::debugging::assert_near(found, layer.forward(x, Mode::Inference), 5e-3, "")
}

#[test]
fn one_trace_serves_every_position_until_the_cache_is_full() -> Result<()> {
    let (cache, x) = (KeyValueCache::new([2, 3, 6, 4], DType::F64)?, noise(0, [2, 3, 6, 4]));
    let whole = nn::attention(&x, &x, &x, Mask::Causal);
    let step = tf::function(|x: Tensor| Ok(cache.attend(&x, &x, &x, None)));
    for position in 0..6 {
        let piece = s![.., .., position..=position];
        assert_is(step.call(x.slice(piece))?, whole.slice(piece));
    }
    let next = x.slice(s![.., .., ..1]);
    for result in [cache.attend(&next, &next, &next, None).check(), step.call(next).map(drop)] {
        assert_fails(result, ErrorKind::AssertionFailed, "the cache is full: it has room for 6");
    }
    assert_eq!((step.trace_count(), cache.position().scalar::<i64>()?), (1, 6));
    Ok(())
}

#[test]
fn steps_that_do_not_fit_leave_the_cache_as_it_was() -> Result<()> {
    let cache = KeyValueCache::new([2, 2, 6, 4], DType::F64)?;
    let attend = |query: [i32; 4], key: [i32; 4]| {
        cache.attend(noise(0, query), noise(1, key), noise(2, key), None).check()
    };
    assert_fails(attend([1, 2, 3, 4], [1, 2, 3, 4]), ErrorKind::Shape, "the query");
    assert_fails(attend([2, 2, 3, 4], [2, 1, 3, 4]), ErrorKind::Shape, "the key");
    assert_fails(attend([2, 2, 3, 4], [2, 2, 1, 4]), ErrorKind::Shape, "the key");
    assert_fails(attend([2, 3, 3, 4], [2, 2, 3, 4]), ErrorKind::Shape, "3 heads of queries");
    assert_fails(attend([2, 2, 7, 4], [2, 2, 7, 4]), ErrorKind::AssertionFailed, "full");
    assert_eq!(cache.position().scalar::<i64>()?, 0);
    Ok(())
}

#[test]
fn a_gradient_through_a_cache_is_an_error() -> Result<()> {
    let (cache, x) = (KeyValueCache::new([1, 1, 4, 2], DType::F64)?, noise(0, [1, 1, 2, 2]));
    let (tape, query) = (watching(&x), tf::ones_like(&x));
    let y = cache.attend(query, &x, &x, None) + &x;
    assert_fails(tape.gradient(y, &x), ErrorKind::NoGradient, "a cache is for generation");
    Ok(())
}
