//! Layers, losses and schedules against Keras, whose answers `fixtures/keras_answers.py` wrote.

use std::sync::LazyLock;

use tf::io::NamedTensors;
use tf::layers::*;
use tf::losses::{self, Scores};
use tf::nn::{Mask, Padding};
use tf::optimizers::schedules::*;
use tf::optimizers::{Optimizer, Sgd};
use tf::{Module, TensorSpec};

use crate::prelude::*;

static ANSWERS: LazyLock<NamedTensors> =
    LazyLock::new(|| tf::io::read(tapeflow_tests::fixture("keras.npz")).unwrap());

const REAL_STEPS: [[bool; 5]; 2] =
    [[false, true, true, false, true], [true, true, true, false, false]];

/// A case's arrays of one kind.
fn stored(case: &str, kind: &str) -> Vec<Tensor> {
    (0..).map_while(|index| ANSWERS.get(&format!("{case}/{kind}{index}")).ok().cloned()).collect()
}

fn assert_stored(case: &str, kind: &str, found: &[Tensor]) -> Result<()> {
    let (expected, name) = (stored(case, kind), format!("{case}/{kind}"));
    assert_eq!(found.len(), expected.len(), "{name}");
    found.iter().zip(expected).try_for_each(|(found, expected)| {
        assert_eq!((found.dtype(), found.dims()?), (expected.dtype(), expected.dims()?), "{name}");
        tf::debugging::assert_near((found - &expected) / (tf::abs(expected) + 1), 0, 5e-6, &name)
    })
}

/// Holds values and gradients against a case, eagerly and in a trace that knows no size.
fn check<M: Module + Sync>(
    case: &str,
    module: &M,
    call: impl Fn(&M, &[Tensor]) -> Result<Vec<Tensor>> + Sync,
) -> Result<()> {
    let (inputs, weights) = (stored(case, "x"), module.variables());
    assert!(!inputs.is_empty(), "there is no case {case}");
    weights.iter().zip(stored(case, "w")).try_for_each(|(weight, value)| weight.assign(value))?;
    let answers = |inputs: Vec<Tensor>| {
        let tape = GradientTape::new();
        tape.watch(&inputs);
        let results = call(module, &inputs)?;
        let target: Vec<_> = results.iter().map(tf::sin).collect();
        Ok((results, tape.gradient(target, (&inputs, &weights))?))
    };
    let any_size = |x: &Tensor| TensorSpec::new(x.dtype(), vec![-1; x.rank().unwrap()]);
    let traced = tf::function(answers).input_signature(inputs.iter().map(any_size));
    for (results, (of_inputs, of_weights)) in [answers(inputs.clone())?, traced.call(inputs)?] {
        assert_stored(case, "y", &results)?;
        assert_stored(case, "dx", &of_inputs)?;
        assert_stored(case, "dw", &of_weights)?;
    }
    Ok(())
}

#[test]
fn conv1d_matches_keras() -> Result<()> {
    let conv = |width| Conv1D::builder(3, 4, [width]);
    for (case, layer) in [
        ("conv1d", conv(3)),
        ("conv1d_same", conv(4).strides([2]).padding(Padding::Same)),
        ("conv1d_causal", conv(3).dilations([2]).padding(Padding::Causal)),
    ] {
        check(case, &layer.build()?, |layer, x| Ok(vec![layer.call(&x[0])]))?;
    }
    Ok(())
}

#[test]
fn conv2d_transpose_matches_keras() -> Result<()> {
    let conv = || Conv2DTranspose::builder(2, 3, [3, 2]);
    for (case, layer) in [
        ("transpose", conv()),
        ("transpose_strided", conv().strides([2, 3])),
        ("transpose_same", conv().strides([2, 2]).padding(Padding::Same).use_bias(false)),
    ] {
        check(case, &layer.build()?, |layer, x| Ok(vec![layer.call(&x[0])]))?;
    }
    Ok(())
}

#[test]
fn depthwise_conv2d_matches_keras() -> Result<()> {
    let conv = || DepthwiseConv2D::builder(2, 2, [2, 3]);
    for (case, layer) in [
        ("depthwise", conv()),
        ("depthwise_same", conv().strides([2, 2]).padding(Padding::Same)),
        ("depthwise_dilated", conv().dilations([2, 1])),
    ] {
        check(case, &layer.build()?, |layer, x| Ok(vec![layer.call(&x[0])]))?;
    }
    Ok(())
}

/// Backwards, over some steps only, and from the state that follows the sequences in `x`.
fn masked(x: &[Tensor]) -> RecurrentOptions {
    RecurrentOptions::default().initial_state(x[1..].to_vec()).mask(REAL_STEPS).go_backwards(true)
}

fn flattened(result: Recurred) -> Vec<Tensor> {
    [vec![result.sequences], result.state].concat()
}

#[test]
fn lstm_matches_keras() -> Result<()> {
    let lstm = LSTM::new(3, 4)?;
    assert_stored("lstm", "first_bias", &[lstm.bias().value()])?;
    let recurrent = lstm.recurrent_kernel().value();
    assert_is(tf::einsum("ik,jk->ij", [&recurrent, &recurrent]), tf::eye(4, DType::F32));
    check("lstm", &lstm, |lstm, x| Ok(vec![lstm.call(&x[0])]))?;
    check("lstm_masked", &lstm, |lstm, x| lstm.run(&x[0], masked(x)).map(flattened))
}

#[test]
fn gru_matches_keras() -> Result<()> {
    let gru = GRU::new(3, 4)?;
    assert_stored("gru", "first_bias", &[gru.bias().value()])?;
    check("gru", &gru, |gru, x| Ok(vec![gru.call(&x[0])]))?;
    check("gru_masked", &gru, |gru, x| gru.run(&x[0], masked(x)).map(flattened))
}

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
fn losses_match_keras() -> Result<()> {
    let of = |case: &str, loss: &(dyn Fn(Tensor, Tensor) -> Tensor + Sync)| {
        check(case, &(), |(), x| Ok(vec![loss(stored(case, "truth").remove(0), x[0].clone())]))
    };
    of("mean_squared_error", &losses::mean_squared_error)?;
    of("mean_absolute_error", &losses::mean_absolute_error)?;
    of("log_cosh", &losses::log_cosh)?;
    of("cosine_similarity", &losses::cosine_similarity)?;
    of("hinge", &losses::hinge)?;
    of("hinge_of_flags", &losses::hinge)?;
    of("kl_divergence", &losses::kl_divergence)?;
    of("huber", &|truth, x| losses::huber(truth, x, 0.7))?;
    for (suffix, scores) in [("", Scores::Probabilities), ("_of_logits", Scores::Logits)] {
        let case = |kind| format!("{kind}_crossentropy{suffix}");
        of(&case("binary"), &|truth, x| losses::binary_crossentropy(truth, x, scores))?;
        of(&case("categorical"), &|truth, x| losses::categorical_crossentropy(truth, x, scores))?;
        of(&case("sparse_categorical"), &|truth, x| {
            losses::sparse_categorical_crossentropy(truth, x, scores)
        })?;
    }
    Ok(())
}

#[test]
fn a_loss_does_not_broadcast_its_truth() {
    let loss = losses::mean_squared_error([1, 2], c([[1], [2]]));
    assert_fails(loss.check(), ErrorKind::Shape, "the truth");
}

#[test]
fn a_saturated_half_precision_probability_has_a_finite_loss() {
    let certain = tf::cast([1.0], DType::F16);
    let loss = losses::binary_crossentropy([0], certain, Scores::Probabilities);
    assert_is(loss, tf::cast(-f32::EPSILON.ln(), DType::F16));
}

#[test]
fn a_mask_with_two_axes_is_not_guessed_at() -> Result<()> {
    let (layer, x) = (MultiHeadAttention::new(4, 2, 3)?, tf::ones([2, 2, 4], DType::F32));
    let mask = Mask::Keep(tf::ones([2, 2], DType::Bool));
    assert_fails(layer.call(&x, &x, mask).check(), ErrorKind::Shape, "[batch, queries, keys]");
    Ok(())
}

#[test]
fn clipping_matches_tensorflow() -> Result<()> {
    check("clip_by_norm", &(), |(), x| Ok(vec![tf::clip_by_norm(&x[0], 1, 1)]))?;
    for (case, limit) in [("clip_by_global_norm", 1), ("within_global_norm", 9)] {
        check(case, &(), |(), x| {
            let (clipped, norm) = tf::clip_by_global_norm(x, limit);
            Ok([clipped, vec![norm]].concat())
        })?;
    }
    Ok(())
}

fn check_schedule(case: &str, schedule: impl Schedule + Clone) -> Result<()> {
    for is_traced in [false, true] {
        let weight = [v(0)];
        let sgd = Sgd::new(&weight, 9.0)?.schedule(schedule.clone());
        let step = |slope: Tensor| sgd.apply(&[slope]).map(|()| weight[0].value());
        let traced = tf::function(step);
        let path = (0..12).map(|_| if is_traced { traced.call(c(-1)) } else { step(c(-1)) });
        assert_stored(case, "y", &[tf::stack(path.collect::<Result<Vec<_>>>()?, 0)])?;
        assert_eq!(traced.trace_count(), usize::from(is_traced));
    }
    Ok(())
}

#[test]
fn schedules_match_keras_eagerly_and_in_one_trace() -> Result<()> {
    check_schedule("exponential", ExponentialDecay::new(0.5, 4, 0.3))?;
    check_schedule("staircase", ExponentialDecay::new(0.5, 4, 0.3).staircase(true))?;
    check_schedule("cosine", CosineDecay::new(0.5, 8).alpha(0.1))?;
    check_schedule("warm_up", WarmUp::new(3, CosineDecay::new(0.5, 6)))?;
    check_schedule("piecewise", PiecewiseConstantDecay::new(0.5, [(2, 0.2), (7, 0.05)]))
}
