//! Attention against Keras, and against its definition.

use tf::layers::*;
use tf::nn::{self, Mask};
use tf::{Module, TensorSpec, math};

use crate::answers::{REAL_STEPS, check};
use crate::prelude::*;

#[test]
fn multi_head_attention_matches_keras() -> Result<()> {
    let own = MultiHeadAttention::new(4, 2, 3)?;
    check("attention", &own, |layer, x| Ok(vec![layer.call(&x[0], &x[0], Mask::Causal)]))?;
    let cross = MultiHeadAttention::builder(4, 2, 3).value_dim(2).value_features(6);
    check("attention_cross", &cross.output_features(5).build()?, |layer, x| {
        let mask = Mask::Keep(tf::expand_dims(REAL_STEPS, 1));
        Ok(vec![layer.call_with_key(&x[0], &x[1], &x[2], mask)])
    })
}

#[test]
fn a_mask_with_two_axes_is_not_guessed_at() -> Result<()> {
    let (layer, x) = (MultiHeadAttention::new(4, 2, 3)?, tf::ones([2, 2, 4], DType::F32));
    let mask = Mask::Keep(tf::ones([2, 2], DType::Bool));
    assert_fails(layer.call(&x, &x, mask).check(), ErrorKind::Shape, "[batch, queries, keys]");
    Ok(())
}

/// The same numbers for the same arguments.
pub(crate) fn noise(seed: i32, shape: impl Into<tf::DynamicShape>) -> Tensor {
    tf::random::stateless_normal(shape, [seed, 0], 0, 1, DType::F64)
}

/// `layer`, with none of its weights 0.
pub(crate) fn randomized<L: Module>(layer: L) -> Result<L> {
    for (seed, weight) in (100..).zip(layer.trainable_variables()) {
        weight.assign(tf::cast(noise(seed, weight.value().dims()?) / 2, weight.dtype()))?;
    }
    Ok(layer)
}

#[test]
fn grouped_query_attention_matches_keras() -> Result<()> {
    let own = MultiHeadAttention::builder(4, 6, 3).num_key_value_heads(2).causal(true).build()?;
    check("grouped_query", &own, |layer, x| Ok(vec![layer.forward(x[0].clone(), Mode::Training)]))?;
    let cross = MultiHeadAttention::builder(4, 4, 2).num_key_value_heads(1).value_features(6);
    check("multi_query", &cross.use_bias(false).build()?, |layer, x| {
        Ok(vec![layer.call(&x[0], &x[1], Mask::Keep(tf::expand_dims(REAL_STEPS, 1)))])
    })
}

#[test]
fn as_a_layer_it_takes_a_pair_or_a_mask_of_steps_as_keras_does() -> Result<()> {
    let builder = MultiHeadAttention::builder(4, 2, 3);
    check("attention_pair", &builder.clone().build()?, |layer, x| {
        Ok(vec![layer.forward((x[0].clone(), x[1].clone()), Mode::Inference)])
    })?;
    for (case, causal) in [("attention_padded", false), ("attention_padded_causal", true)] {
        check(case, &builder.clone().causal(causal).build()?, |layer, x| {
            let padded = tf::select(tf::expand_dims(REAL_STEPS, 2), &x[0], f32::NAN);
            let (y, mask) =
                layer.forward_masked(padded, Some(tf::constant(REAL_STEPS)), Mode::Training);
            tf::debugging::assert_equal(mask.unwrap(), REAL_STEPS, "the mask")?;
            Ok(vec![y])
        })?;
    }
    Ok(())
}

#[test]
fn bad_options_and_masks_are_named() -> Result<()> {
    let builder = || MultiHeadAttention::builder(4, 4, 3);
    assert_fails(builder().num_key_value_heads(3).build(), ErrorKind::Shape, "among 3 heads");
    assert_fails(builder().rotary(1e4).build(), ErrorKind::Shape, "even depth");
    assert_fails(builder().dropout(1.0).build(), ErrorKind::InvalidArgument, "dropout rate");
    let (layer, x) = (builder().build()?, tf::ones([2, 5, 4], DType::F32));
    let masked = |mask| layer.forward_masked(x.clone(), Some(mask), Mode::Inference).0.check();
    assert_fails(masked(tf::ones([2, 1], DType::Bool)), ErrorKind::Shape, "the mask");
    assert_fails(masked(tf::ones([2, 5], DType::F32)), ErrorKind::DType, "the mask");
    assert_fails(nn::rotary_embedding(&x, 0, 0.0).check(), ErrorKind::InvalidArgument, "base");
    assert_fails(nn::rotary_embedding(&x, [0; 5], 1e4).check(), ErrorKind::Shape, "the offset");
    Ok(())
}

#[test]
fn every_causal_mask_matches_its_definition_and_ignores_what_it_hides() -> Result<()> {
    let with_gradients = |x: &[Tensor], attend: &dyn Fn(&[Tensor]) -> Tensor| {
        let (tape, y) = (watching(x), attend(x));
        Ok([tape.gradient(tf::sin(&y), x)?, vec![y]].concat())
    };
    type Masker = fn(Tensor) -> Mask;
    let masks: [(Masker, bool); 3] =
        [(Mask::CausalKeep, false), (Mask::CausalAtEndKeep, true), (|_| Mask::CausalAtEnd, true)];
    for (number, (mask, is_at_end)) in masks.into_iter().enumerate() {
        let run = |(x, flags): (Vec<Tensor>, Tensor)| {
            with_gradients(&x, &|x| nn::attention(&x[0], &x[1], &x[2], mask(flags.clone())))
        };
        let dtypes = [DType::F64, DType::F64, DType::F64, DType::Bool];
        let traced = tf::function(run).input_signature(dtypes.map(|d| TensorSpec::new(d, [-1; 3])));
        for (queries, keys) in [(1, 70), (37, 70), (70, 37), (33, 33), (3, 1), (2, 0), (0, 2)] {
            for shape in [[2, 1, keys], [2, queries, 1], [1, queries, keys]] {
                let flags = tf::logical_or(tf::greater(noise(3, shape), 0), number == 2);
                let offset = if is_at_end { keys - queries } else { 0 };
                let positions = tf::expand_dims(tf::range(offset, offset + queries, 1), 1);
                let visible =
                    tf::logical_and(&flags, tf::less_equal(tf::range(0, keys, 1), positions));
                let x = [noise(0, [2, queries, 5]), noise(1, [2, keys, 5]), noise(2, [2, keys, 3])];
                let expected = with_gradients(&x, &|x| {
                    let scores = tf::einsum("bqd,bkd->bqk", &x[..2]) / 5f64.sqrt();
                    let weights = tf::exp(scores) * tf::cast(&visible, DType::F64);
                    let totals = tf::reduce_sum(&weights, tf::keep_dims(-1));
                    tf::matmul(math::divide_no_nan(weights, totals), &x[2])
                })?;
                let spoil = |(x, axis): (&Tensor, i32)| {
                    tf::select(tf::expand_dims(tf::reduce_any(&visible, axis), 2), x, f64::NAN)
                };
                let given = (x.iter().zip([2, 1, 1]).map(spoil).collect(), flags);
                for found in [run(given.clone())?, traced.call(given)?] {
                    found.iter().zip(&expected).for_each(|(found, own)| assert_is(found, own));
                }
            }
        }
    }
    Ok(())
}

#[test]
fn dropout_zeroes_whole_weights_in_training_and_adds_a_variable_only_if_used() -> Result<()> {
    tf::random::set_seed(0);
    let builder = MultiHeadAttention::builder(40, 1, 40).use_bias(false).causal(true);
    assert_eq!(builder.clone().dropout(0.0).build()?.variables().len(), 4);
    // With one-hot steps, and values and an output that pass them on, the result is the weights.
    let (layer, eye) = (builder.dropout(0.25).build()?, tf::eye(40, DType::F32));
    for kernel in &layer.trainable_variables()[2..] {
        kernel.assign(tf::reshape(&eye, kernel.value().dims()?))?;
    }
    let x = tf::expand_dims(eye, 0);
    let weights = layer.forward(x.clone(), Mode::Inference);
    assert_is(tf::reduce_sum(&weights, 2), tf::ones([1, 40], DType::F32));
    let train = tf::function(|x: Tensor| Ok(layer.forward(x, Mode::Training)));
    let all = [layer.forward(x.clone(), Mode::Training), train.call(x.clone())?, train.call(x)?];
    for dropped in &all {
        let is_kept = tf::not_equal(dropped, 0);
        assert_is(dropped, tf::select(&is_kept, &weights / 0.75, 0));
        // Of 820 weights, 615 are kept on average, with a deviation of 12.
        let kept = tf::reduce_sum(tf::cast(is_kept, DType::I32), ..).scalar::<i32>()?;
        assert!((565..665).contains(&kept), "{kept}");
    }
    assert_ne!(all[1].to_vec::<f32>()?, all[2].to_vec::<f32>()?);
    Ok(())
}

#[test]
fn rotary_positions_multiply_each_pair_by_a_complex_phase() -> Result<()> {
    let (x, offsets) = (noise(0, [2, 3, 6]), [[0], [100_000]]);
    let speeds = [1.0, 500f64.powf(-1.0 / 3.0), 500f64.powf(-2.0 / 3.0)];
    let positions = tf::cast(tf::range(0, 3, 1) + tf::constant(offsets), DType::F64);
    let angles = tf::expand_dims(positions, 2) * tf::constant(speeds);
    let by_phase = |x: &Tensor| {
        let pairs = tf::complex(x.slice(s![..., ..3]), x.slice(s![..., 3..]));
        let turned = pairs * tf::exp(tf::complex(tf::zeros_like(&angles), &angles));
        tf::concat([math::real(&turned), math::imag(&turned)], 2)
    };
    let turn = |x: &Tensor| nn::rotary_embedding(x, offsets, 500.0);
    let traced = tf::function(|x: Tensor| Ok(turn(&x)))
        .input_signature([TensorSpec::new(DType::F64, [-1, -1, 6])]);
    assert_is(traced.call(x.clone())?, by_phase(&x));
    assert_is(d(|x| tf::sin(turn(x)), &x), d(|x| tf::sin(by_phase(x)), &x));
    for (dtype, tolerance) in [(DType::F32, 1e-6), (DType::F16, 5e-3)] {
        let found = tf::cast(turn(&tf::cast(&x, dtype)), DType::F64);
        tf::debugging::assert_near(found, by_phase(&x), tolerance, "")?;
    }
    Ok(())
}

#[test]
fn a_rotary_layer_turns_its_queries_and_keys() -> Result<()> {
    let builder = MultiHeadAttention::builder(3, 2, 4).use_bias(false).dtype(DType::F64);
    let (layer, x) = (randomized(builder.rotary(50.0).build()?)?, noise(0, [2, 5, 3]));
    let kernels: Vec<_> = layer.variables().iter().map(Variable::value).collect();
    let heads = |index: usize| tf::einsum("btf,fhd->bhtd", [&x, &kernels[index]]);
    let turned = |index| nn::rotary_embedding(heads(index), 0, 50.0);
    let mixed = nn::attention(turned(0), turned(1), heads(2), Mask::Causal);
    let expected = tf::einsum("bhtd,hdf->btf", [&mixed, &kernels[3]]);
    assert_is(layer.call(&x, &x, Mask::Causal), &expected);
    assert_is(layer.call(x.slice(s![.., 3..]), &x, Mask::CausalAtEnd), expected.slice(s![.., 3..]));
    Ok(())
}
