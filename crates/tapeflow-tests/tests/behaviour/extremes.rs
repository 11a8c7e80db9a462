//! Results at the edges of the floats' range, and after very many terms, worked out on paper.

use tapeflow::layers::{BatchNorm, Dense, Embedding, LayerNorm};
use tapeflow::losses::{self, Scores};
use tapeflow::nn::{self, Mask, Padding};
use tapeflow::{IntoTensor, math, random};

use crate::prelude::*;

const INFINITY: f32 = f32::INFINITY;

fn values(x: impl IntoTensor) -> Vec<f64> {
    tf::cast(x, DType::F64).to_vec().unwrap()
}

/// Checks each value to a part in a thousand, and a zero to 10⁻⁶.
#[track_caller]
fn assert_close(found: impl IntoTensor, expected: &[f64]) {
    let found = values(found);
    let is_close =
        |(a, b): (&f64, &f64)| (a - b).abs() <= if *b == 0.0 { 1e-6 } else { 1e-3 * b.abs() };
    let is_same = found.len() == expected.len() && found.iter().zip(expected).all(is_close);
    assert!(is_same, "found {found:?}, not {expected:?}");
}

#[test]
fn the_gradient_of_the_deviation_of_equal_values_is_zero() {
    // The means of the last two are not exact.
    for value in [2.0, 0.1, 3.3e30] {
        for count in [3, 7] {
            let x = tf::fill([count], c(value));
            assert_is(math::reduce_std(&x, ..), 0);
            assert_is(d(|x| math::reduce_std(x, ..), &x), tf::zeros_like(&x));
        }
    }
}

#[test]
fn huge_finite_gradients_are_clipped_to_the_global_norm() {
    for scale in [1e20, 8e37] {
        let (clipped, _) = tf::clip_by_global_norm([3f32 * scale, 4.0 * scale], 1.0);
        assert_close(tf::stack(clipped, 0), &[0.6, 0.8]);
    }
}

#[test]
fn the_norm_of_huge_values_does_not_overflow() {
    assert_close(tf::norm([3e20f32, 4e20], ..), &[5e20]);
    assert_close(tf::norm([3e200, 4e200], ..), &[5e200]);
    assert_close(tf::norm([tf::Complex::new(3e20f32, 4e20)], ..), &[5e20]);
}

#[test]
fn the_norm_of_tiny_values_does_not_underflow() {
    assert_close(tf::norm([3e-30f32, 4e-30], ..), &[5e-30]);
    assert_close(tf::norm([3e-200, 4e-200], ..), &[5e-200]);
}

#[test]
fn layer_norm_standardises_huge_values() -> Result<()> {
    assert_close(LayerNorm::new(2)?.call([[1e20f32, -1e20]]), &[1.0, -1.0]);
    assert_close(nn::layer_norm([1e200, -1e200], 1, 0, 1e-3), &[1.0, -1.0]);
    Ok(())
}

#[test]
fn normalising_huge_equal_values_gives_zeros() -> Result<()> {
    let x = tf::fill([7, 7], 3.3e30f32);
    assert_close(LayerNorm::new(7)?.call(&x), &[0.0; 49]);
    assert_close(BatchNorm::new(7)?.call(&x, true), &[0.0; 49]);
    Ok(())
}

#[test]
fn f16_attention_is_the_same_with_a_mask_that_hides_nothing() {
    let x = tf::cast([[200.0; 4]; 2], DType::F16);
    let attend = |mask| nn::attention(&x, &x, tf::cast([[1.0], [3.0]], DType::F16), mask);
    assert_close(attend(Mask::None), &[2.0, 2.0]);
    assert_close(attend(Mask::Keep(tf::constant([[true; 2]; 2]))), &[2.0, 2.0]);
}

#[test]
fn the_gradient_of_approximate_gelu_in_f16_is_one_at_300() {
    assert_close(d(|x| nn::approximate_gelu(x), &tf::cast([300.0], DType::F16)), &[1.0]);
}

#[test]
fn gated_activations_have_their_limits_at_the_infinities() {
    let activations: [fn(Tensor) -> Tensor; 3] = [nn::silu, nn::gelu, nn::approximate_gelu];
    for f in activations {
        for dtype in [DType::F16, DType::F32, DType::F64] {
            let x = tf::cast([-INFINITY, INFINITY], dtype);
            let slope = |x: &Tensor| d(|x| f(x.clone()), x);
            assert_is(f(x.clone()), [0.0, INFINITY]);
            assert_is(slope(&x), [0, 1]);
            assert_is(d(slope, &x), [0, 0]);
        }
    }
}

#[test]
fn probabilities_of_zero_and_one_have_a_finite_loss_in_every_dtype() {
    for dtype in [DType::F16, DType::BF16, DType::F32] {
        let (labels, p) = ([[1, 0]], tf::cast([[0, 1]], dtype));
        let all = [
            losses::binary_crossentropy(labels, &p, Scores::Probabilities),
            losses::categorical_crossentropy(labels, &p, Scores::Probabilities),
            losses::sparse_categorical_crossentropy([0], &p, Scores::Probabilities),
            losses::kl_divergence(labels, &p),
        ];
        // Each is about -log(10⁻⁷).
        all.iter().for_each(|loss| assert!((values(loss)[0] - 16.1).abs() < 0.15, "{loss}"));
    }
}

#[test]
fn one_infinite_pixel_makes_no_nan_in_a_3x3_convolution_or_in_its_gradients() -> Result<()> {
    let mut pixels = vec![1.0f32; 16 * 16 * 16];
    pixels[(7 * 16 + 7) * 16] = INFINITY;
    let (image, filters) =
        (Tensor::from_vec(pixels, [1, 16, 16, 16])?, tf::ones([3, 3, 16, 16], DType::F32));
    let (plain, tape) = (tf::ones_like(&image), GradientTape::persistent());
    tape.watch((&plain, &filters));
    let convolve = |x: &Tensor| nn::conv2d(x, &filters, [1, 1], Padding::Same);
    let traced = tf::function(|x: Tensor| Ok(nn::relu(convolve(&x) + 1)));

    let of_filters = values(tape.gradient(convolve(&image), &filters)?);
    let reads_it = |index: usize| (index / 16).is_multiple_of(16);
    assert!((0..).zip(of_filters).all(|(i, x)| x > 0.0 && x.is_infinite() == reads_it(i)));
    let (y, of_image) = (convolve(&image), tape.gradient_with(convolve(&plain), &image, &plain)?);
    drop(tape);
    for found in [y, of_image, traced.call(image)?] {
        for (pixel, channels) in values(found).chunks(16).enumerate() {
            let is_near = (pixel / 16).abs_diff(7).max((pixel % 16).abs_diff(7)) <= 1;
            assert!(channels.iter().all(|&x| x > 0.0 && x.is_infinite() == is_near), "at {pixel}");
        }
    }
    Ok(())
}

#[test]
fn long_sums_in_half_precision_do_not_stall() -> Result<()> {
    const COUNT: usize = 4096;
    for dtype in [DType::F16, DType::BF16] {
        let (ones, ids) = (tf::ones([COUNT, 1], dtype), tf::zeros([COUNT], DType::I32));
        let (one, dense) = (tf::ones([1], dtype), Dense::builder(1, 1).dtype(dtype).build()?);
        let embedding = Embedding::builder(1, 1).dtype(dtype).build()?;
        let tape = GradientTape::persistent();
        for sum in [
            tf::reduce_sum(&ones, 0),
            tf::cumsum(&ones, 0).slice(s![-1]),
            tf::add_n(vec![&one; COUNT]),
            tf::matmul(tf::transpose(&ones, [1, 0]), &ones),
            tf::scatter_nd(tf::expand_dims(&ids, 1), &ones, [1, 1]),
            math::segment_sum(&ones, &ids),
            math::segment_mean(&ones, &ids) * COUNT,
            math::bincount(&ids, Some(&ones.slice(s![.., 0])), 1),
            tf::range(tf::zeros([], dtype), 2 * COUNT, 1).slice(s![COUNT]),
            nn::avg_pool1d(tf::expand_dims(&ones, 0), COUNT, 1, Padding::Valid) * COUNT,
            d(|x| x * &ones, &one),
            d(|x| tf::gather(x, &ids, 0), &one),
            d(|x| tf::tile(x, [COUNT]), &one),
            d(|x| tf::repeat(x, COUNT as i64, 0), &one),
            d(|x| tf::reduce_max(x, ..), &ones).slice(s![0]) * COUNT * COUNT,
            tape.gradient(dense.call(&ones), dense.bias().unwrap())?,
            tape.gradient(embedding.call(&ids), embedding.embeddings())?,
        ] {
            assert_close(sum, &[COUNT as f64]);
        }
    }
    Ok(())
}

#[test]
fn long_sums_in_f32_do_not_drift() {
    // One by one, these add up to about 1% too much.
    const COUNT: usize = 1 << 20;
    let (terms, ids) = (tf::fill([COUNT], 0.1f32), tf::zeros([COUNT], DType::I32));
    let taken = tf::tensor_scatter_nd_sub([0f32], tf::expand_dims(&ids, 1), &terms);
    for sum in [tf::cumsum(&terms, 0).slice(s![-1]), math::segment_sum(&terms, &ids), -taken] {
        assert_close(sum, &[0.1 * COUNT as f64]);
    }
}

#[test]
fn bounds_whose_distance_overflows_give_values_between_them() {
    for (dtype, bound) in [(DType::F16, 6e4), (DType::F32, 3e38)] {
        let drawn = values(random::stateless_uniform([1000], [1, 2], -bound, bound, dtype));
        assert!(drawn.iter().all(|x| x.abs() <= bound * 1.001));
        assert!(drawn.iter().any(|&x| x > bound * 0.9) && drawn.iter().any(|&x| x < bound * -0.9));
    }
    assert_close(tf::range(-3e38f32, 3e38, 2.5e38), &[-3e38, -0.5e38, 2e38]);
}
