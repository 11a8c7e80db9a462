//! Ops that compute.

use tapeflow::nn::{self, Conv2dOptions, Mask, Padding};
use tapeflow::{Complex, MatMulOptions, math};

use crate::prelude::*;

const NAN: f32 = f32::NAN;
const INFINITY: f32 = f32::INFINITY;

#[test]
fn real_functions_match_the_standard_library() {
    macro_rules! check {
        ($x:literal: $($ours:ident $theirs:expr),*) => {$(
            assert_is(math::$ours($x), $theirs($x));
            assert_is(math::$ours(c([$x; 19])), [$theirs($x); 19]);
        )*};
    }
    check!(0.75: sin f64::sin, cos f64::cos, tan f64::tan, asin f64::asin, acos f64::acos,
        atan f64::atan);
    check!(-0.75: sinh f64::sinh, cosh f64::cosh, tanh f64::tanh, asinh f64::asinh,
        atanh f64::atanh);
    check!(2.5: acosh f64::acosh, exp f64::exp, expm1 f64::exp_m1, log f64::ln, log1p f64::ln_1p,
        sqrt f64::sqrt);
    check!(-2.5: floor f64::floor, ceil f64::ceil, round f64::round_ties_even, abs f64::abs,
        reciprocal f64::recip);
    assert_is(math::rsqrt(4.0), 0.5);
    assert_is(math::erf(0.5) + math::erfc(0.5), 1);
    assert_is(math::erf(0.5), 0.520_499_877_813_046_5);
    assert_is(tf::atan2(1.0, -1.0), 0.75 * std::f64::consts::PI);
}

#[test]
fn activations_match_their_definitions() {
    let x = c([-1, 7]);
    assert_is(nn::relu6(&x), [0, 6]);
    assert_is(nn::leaky_relu(&x, 0.2), [-0.2, 7.0]);
    assert_is(nn::elu(&x), [-0.632_120_56, 7.0]);
    assert_is(nn::selu(&x), [-1.111_330_7, 7.354_907]);
    assert_is(nn::gelu(&x), [-0.158_655_25, 7.0]);
    assert_is(nn::approximate_gelu(&x), [-0.158_808, 7.0]);
    assert_is(nn::silu(&x), [-0.268_941_42, 6.993_623]);
    assert_is(nn::softplus(&x), [0.313_261_7, 7.000_911]);
    assert_is(nn::softsign(&x), [-0.5, 0.875]);
}

#[test]
fn nan_passes_through_maxima() {
    let x = c([NAN, 1.0]);
    for y in [
        tf::maximum(&x, 1),
        tf::maximum(1, &x),
        tf::minimum(1, &x),
        nn::relu(&x),
        nn::relu6(&x),
        tf::sign(&x),
    ] {
        assert_is(y, [NAN, 1.0]);
    }
    assert_is(tf::reduce_min(tf::reverse(&x, 0), ..), NAN);
    assert_is(tf::reduce_max(&x, ..), NAN);
    assert_is(
        nn::max_pool2d(tf::reshape(&x, [1, 1, 2, 1]), [1, 2], [1, 1], Padding::Valid),
        [[[[NAN]]]],
    );
}

#[test]
fn integers_wrap_and_divide_as_in_python() {
    assert_is(math::floordiv([7, -7, 7, i32::MIN], [2, 2, -2, -1]), [3, -4, -4, i32::MIN]);
    assert_is(math::floormod([7, -7, 7, i32::MIN], [2, 2, -2, -1]), [1, 1, -1, 0]);
    assert_is(c([-7.5, 7.5]) % [2, -2], [0.5, -0.5]);
    assert_is(tf::pow([2i8, -3, 5], [7, 3, 0]), [-128, -27, 1]);
    assert_is(tf::reduce_mean([[-100i8, -101], [100, 101]], 1), [-100, 100]);
    assert_fails(math::floordiv([1], 0).check(), ErrorKind::InvalidArgument, "divided by zero");
    assert_fails(tf::pow(2, -1).check(), ErrorKind::InvalidArgument, "negative power");
}

#[test]
fn complex_division_does_not_overflow() {
    let big = tf::constant(Complex::new(3e30f32, 4e30));
    assert_is(&big / math::conj(&big), Complex::new(-0.28, 0.96));
    assert_is(tf::pow([Complex::new(0.0, 2.0), Complex::new(0.0, 0.0)], 2), [-4, 0]);
}

#[test]
fn casts_convert_as_rust_does() {
    assert_is(tf::cast([-1.9, 300.0], DType::I8), [-1, 127]);
    assert_is(tf::cast([-1, 300], DType::U8), [255, 44]);
    assert_is(
        tf::cast([Complex::new(0.0, 1.0), Complex::new(0.0, 0.0)], DType::Bool),
        [true, false],
    );
    assert_is(tf::cast(c([2049, 70000]), DType::F16), [2048.0, INFINITY]);
    assert_is(tf::cast(f32::from_bits(0x3f80_8001), DType::BF16), 1.0078125);
    assert_fails(tf::cast("1", DType::F32).check(), ErrorKind::DType, "string");
}

#[test]
fn reductions_take_any_set_of_axes() {
    let x = tf::reshape(tf::range(0.0, 12, 1), [2, 3, 2]);
    assert_is(tf::reduce_sum(&x, [0, -1]), [14, 22, 30]);
    assert_is(tf::reduce_mean(&x, tf::keep_dims([1, 2])), [[[2.5]], [[8.5]]]);
    assert_is(tf::reduce_prod(&x + 1, [0, 1]), [10395, 46080]);
    assert_is(tf::reduce_min(&x, Vec::<i32>::new()), &x);
    assert_is(math::reduce_variance(&x, 2), [[0.25; 3]; 2]);
    assert_is(tf::reduce_all([[true, false], [true, true]], 1), [false, true]);
    assert_is(tf::reduce_any([[false, false], [true, false]], 0), [true, false]);
    assert_is(tf::reduce_logsumexp(c([[-INFINITY; 2], [0.0; 2]]), 1), [-INFINITY, 2f32.ln()]);
    assert_is(tf::argmin([[3, 1, 1], [0, 0, 5]], 1), [1, 0]);
}

#[test]
fn empty_reductions_give_their_identities() {
    let empty = tf::zeros([0, 2], DType::F32);
    assert_is(tf::reduce_sum(&empty, 0), [0, 0]);
    assert_is(tf::reduce_prod(&empty, ..), 1);
    assert_is(tf::reduce_max(&empty, ..), -INFINITY);
    assert_is(tf::reduce_mean(&empty, ..), NAN);
}

#[test]
fn matrix_products_broadcast_and_transpose() {
    let (rows, columns) =
        (tf::constant([[[[1, 2]]], [[[3, 4]]]]), tf::constant([[[1], [0]], [[1], [1]]]));
    assert_is(tf::matmul(&rows, &columns), [[[[1]], [[3]]], [[[3]], [[7]]]]);
    let both = MatMulOptions::default().transpose_a(true).transpose_b(true);
    assert_is(tf::matmul_with(c([[1, 2]]), [[3], [4]], both), [[3, 4], [6, 8]]);
    assert_is(tf::matmul(tf::zeros([1, 0], DType::F32), tf::zeros([0, 2], DType::F32)), [[0, 0]]);
}

#[test]
fn windows_slide_as_in_tensorflow() {
    let images = tf::reshape(tf::range(0f32, 32, 1), [1, 4, 4, 2]);
    let filters = tf::reshape(tf::range(-5f32, 7, 1), [2, 3, 2, 1]);
    let flat = |x| tf::reshape(x, [-1]);
    let dilated =
        Conv2dOptions::default().dilations([2, 2]).padding(Padding::Explicit([[1, 0], [0, 2]]));
    assert_is(flat(nn::conv2d(&images, &filters, [2, 2], Padding::Same)), [218, 68, 314, 4]);
    assert_is(flat(nn::conv2d_with(&images, &filters, dilated)), [114, 134, 168, 160, 136, 128]);
    assert_is(
        flat(nn::avg_pool2d(&images, [3, 3], [2, 2], Padding::Same)),
        [10, 11, 13, 14, 22, 23, 25, 26],
    );
    assert_is(
        flat(nn::max_pool2d(-images, [3, 3], [3, 3], Padding::Same)),
        [0, -1, -4, -5, -16, -17, -20, -21],
    );
}

#[test]
fn cross_entropies_match_their_definitions() {
    let logits = tf::log([[1.0, 3.0], [0.0, 1.0]]);
    assert_is(nn::softmax(&logits, 0), [[1.0, 0.75], [0.0, 0.25]]);
    assert_is(nn::sparse_softmax_cross_entropy_with_logits([0, 1], &logits), [4f64.ln(), 0.0]);
    assert_is(nn::softmax_cross_entropy_with_logits([[1, 0], [0, 1]], &logits), [4f64.ln(), 0.0]);
    assert_is(
        nn::sigmoid_cross_entropy_with_logits([0.25], [3f64.ln()]),
        [4f64.ln() - 0.25 * 3f64.ln()],
    );
}

#[test]
fn attention_weighs_values_by_scaled_scores() {
    // The scores are 0 and log(3), after division by the root of the depth.
    let (query, key, value) =
        ([[1.0; 4]; 2], tf::constant([[0.0; 4], [3f64.ln() / 2.0; 4]]), [[4.0], [8.0]]);
    assert_is(nn::attention(query, &key, value, Mask::None), [[7], [7]]);
    assert_is(nn::attention(query, &key, value, Mask::Causal), [[4], [7]]);
    assert_is(
        nn::attention(query, &key, value, Mask::Keep(tf::constant([[false; 2], [false, true]]))),
        [[0], [8]],
    );
}

#[test]
fn fused_attention_matches_its_definition_in_values_and_gradients() -> Result<()> {
    for (heads, queries, keys) in [(3, 53, 70), (2, 70, 29), (1, 130, 401)] {
        let draw = |seed, shape: [i32; 3]| {
            tf::random::stateless_normal(shape, [seed, 0], 0, 1, DType::F64)
        };
        let inputs =
            [draw(0, [heads, queries, 19]), draw(1, [1, keys, 19]), draw(2, [heads, keys, 7])];
        let ([q, k, v], dy, tape) = (&inputs, draw(3, [heads, queries, 7]), watching(&inputs));
        let is_later =
            tf::less(tf::expand_dims(tf::range(0, queries, 1), 1), tf::range(0, keys, 1));
        for (mask, penalty) in [(Mask::None, 0.0), (Mask::Causal, f64::INFINITY)] {
            let scores = tf::matmul(q, tf::linalg::matrix_transpose(k)) / 19f64.sqrt();
            let weights = tf::exp(scores - tf::select(&is_later, penalty, 0));
            let expected = tf::matmul(&weights / tf::reduce_sum(&weights, tf::keep_dims(-1)), v);
            let found = nn::attention(q, k, v, mask);
            assert_is(&found, &expected);
            let [found, expected] = [found, expected].map(|y| tape.gradient_with(y, &dy, &inputs));
            found?.iter().zip(&expected?).for_each(|(found, expected)| assert_is(found, expected));
        }
    }
    Ok(())
}
