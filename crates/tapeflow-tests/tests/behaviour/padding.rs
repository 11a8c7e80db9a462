//! What a mask hides reaches neither a result nor a gradient.

use tapeflow::layers::{GRU, LSTM, MultiHeadAttention, RecurrentOptions};
use tapeflow::nn::{self, Mask};
use tapeflow::{Module, TensorSpec, math};

use crate::prelude::*;

fn noise(seed: i32, shape: [i32; 3]) -> Tensor {
    tf::random::stateless_normal(shape, [seed, 0], 0, 1, DType::F32)
}

/// Which of four steps are real, in each of two sequences.
fn is_real() -> Tensor {
    tf::constant([[true, true, false, false], [false, true, false, true]])
}

/// Checks that `f` of padded sequences, and its gradients, are the same whatever the padding:
/// eagerly, and traced for any batch and length.
#[track_caller]
fn assert_ignores_padding(
    weights: &[Variable],
    f: impl Fn(&Tensor) -> Result<Tensor> + Send + Sync,
) -> Result<()> {
    let answers = |x: Tensor| {
        let (tape, y) = (watching(&x), f(&x)?);
        let (of_x, of_weights) = tape.gradient(tf::sin(&y), (&x, weights))?;
        Ok([vec![y, of_x], of_weights].concat())
    };
    let traced = tf::function(answers).input_signature([TensorSpec::new(DType::F32, [-1, -1, 3])]);
    let padded =
        |value: f32| tf::select(tf::expand_dims(is_real(), -1), noise(0, [2, 4, 3]), value);
    let expected = answers(padded(0.0))?;
    for x in &expected {
        assert!(tf::reduce_all(math::is_finite(x), ..).scalar::<bool>()?);
    }
    for x in [f32::NAN, f32::INFINITY, -3e38].map(padded) {
        for found in [answers(x.clone())?, traced.call(x)?] {
            found.iter().zip(&expected).for_each(|(found, expected)| assert_is(found, expected));
        }
    }
    Ok(())
}

#[test]
fn a_masked_step_of_an_lstm_or_a_gru_may_hold_anything() -> Result<()> {
    let (lstm, gru) = (LSTM::new(3, 2)?, GRU::new(3, 2)?);
    for backwards in [false, true] {
        let options = || RecurrentOptions::default().mask(is_real()).go_backwards(backwards);
        assert_ignores_padding(&lstm.variables(), |x| Ok(lstm.run(x, options())?.sequences))?;
        assert_ignores_padding(&gru.variables(), |x| Ok(gru.run(x, options())?.state.remove(0)))?;
    }
    Ok(())
}

#[test]
fn a_key_that_no_query_sees_may_hold_anything() -> Result<()> {
    let (layer, query) = (MultiHeadAttention::new(3, 2, 2)?, Variable::new(noise(1, [2, 4, 3]))?);
    let weights = [layer.variables(), vec![query.clone()]].concat();
    for mask in [Mask::Keep, Mask::CausalKeep] {
        let mask = mask(tf::expand_dims(is_real(), 1));
        assert_ignores_padding(&weights, |x| Ok(layer.call(&query, x, mask.clone())))?;
        assert_ignores_padding(&weights[8..], |x| Ok(nn::attention(&query, x, x, mask.clone())))?;
    }
    Ok(())
}

#[test]
fn a_query_that_sees_no_key_may_hold_anything() -> Result<()> {
    let layer = MultiHeadAttention::new(3, 2, 2)?;
    let [rows, columns] = [2, 1].map(|axis| tf::expand_dims(is_real(), axis));
    let mask = Mask::Keep(tf::logical_and(rows, columns));
    assert_ignores_padding(&layer.variables(), |x| Ok(layer.call(x, x, mask.clone())))?;
    assert_ignores_padding(&[], |x| Ok(nn::attention(x, x, x, mask.clone())))
}

#[test]
fn a_later_step_does_not_reach_an_earlier_one_through_causal_attention() {
    let first_two = |x: &Tensor| nn::attention(x, x, x, Mask::Causal).slice(s![.., ..2]);
    let x = noise(2, [2, 2, 3]);
    let padded = tf::concat([x.clone(), tf::fill([2, 1, 3], f32::NAN)], 1);
    assert_is(first_two(&padded), first_two(&x));
    assert_is(d(first_two, &padded), tf::pad(d(first_two, &x), [[0, 0], [0, 1], [0, 0]]));
}

#[test]
fn masked_attention_matches_its_definition_in_values_and_gradients() -> Result<()> {
    let inputs = [(0, [3, 53, 5]), (1, [1, 70, 5]), (2, [3, 70, 7])];
    let inputs = inputs.map(|(seed, shape)| tf::cast(noise(seed, shape), DType::F64));
    let ([q, k, v], tape) = (&inputs, watching(&inputs));
    let is_no_later =
        tf::less_equal(tf::range(0, 70, 1), tf::reshape(tf::range(0, 53, 1), [-1, 1]));
    for shape in [[3, 53, 70], [1, 1, 70], [3, 53, 1]] {
        let flags = tf::greater(noise(3, shape), 0);
        let causal = (Mask::CausalKeep(flags.clone()), tf::logical_and(&flags, &is_no_later));
        for (mask, visible) in [(Mask::Keep(flags.clone()), flags.clone()), causal] {
            let scores = tf::matmul(q, tf::linalg::matrix_transpose(k)) / 5f64.sqrt();
            let weights = tf::exp(scores) * tf::cast(visible, DType::F64);
            let shares = math::divide_no_nan(&weights, tf::reduce_sum(&weights, tf::keep_dims(-1)));
            let (found, expected) = (nn::attention(q, k, v, mask), tf::matmul(shares, v));
            assert_is(&found, &expected);
            let [found, expected] = [found, expected].map(|y| tape.gradient(tf::sin(y), &inputs));
            found?.iter().zip(&expected?).for_each(|(found, expected)| assert_is(found, expected));
        }
    }
    Ok(())
}

#[test]
fn a_row_of_no_segment_may_hold_anything() -> Result<()> {
    let all: [fn(Tensor, Tensor, usize) -> Tensor; 4] = [
        math::unsorted_segment_sum,
        math::unsorted_segment_mean,
        math::unsorted_segment_prod,
        math::unsorted_segment_max,
    ];
    let ids = tf::select(is_real(), 0, -1);
    all.iter().try_for_each(|f| assert_ignores_padding(&[], |x| Ok(f(x.clone(), ids.clone(), 1))))
}
