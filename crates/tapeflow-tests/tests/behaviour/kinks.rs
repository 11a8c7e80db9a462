//! Gradients in other dtypes, at kinks, and at extremes.

use tapeflow::{Complex, math, nn};

use crate::prelude::*;

/// The gradients of a function of two scalars.
fn both(f: fn(&Tensor, &Tensor) -> Tensor, x: i32, y: i32) -> Tensor {
    let (x, y) = (c(x), c(y));
    let tape = watching([&x, &y]);
    tf::stack(tape.gradient(f(&x, &y), [&x, &y]).unwrap(), 0)
}

#[test]
fn complex_gradients_are_conjugated() {
    let z = tf::constant(Complex::new(3f32, 4.0));
    assert_is(d(|z| z * z, &z), Complex::new(6.0, -8.0));
    assert_is(d(|z| tf::abs(z), &z), Complex::new(0.6, 0.8));
    assert_is(d(|z| math::real(z * math::conj(z)), &z), Complex::new(6.0, 8.0));
    assert_is(d(|z| math::real(z), &z), 1);
    assert_is(d(|z| math::imag(z), &z), Complex::new(0.0, 1.0));
    assert_is(d(|z| tf::abs(z), &(z * 0)), 0);
}

#[test]
fn half_precision_gradients_keep_their_dtype() {
    for (dtype, at_a_tenth, at_200) in
        [(DType::F16, 0.199951171875, f64::INFINITY), (DType::BF16, 0.2001953125, 119808.0)]
    {
        let gradient = d(|x| x * x, &tf::cast(0.1, dtype));
        assert_eq!(gradient.dtype(), dtype);
        assert_is(gradient, at_a_tenth);
        assert_is(d(|x| x * x * x, &tf::cast(200, dtype)), at_200);
        assert_is(d(|x| x * tf::ones([4096], dtype), &tf::cast(1, dtype)), 4096);
        assert_is(d(|x| (1..4096).fold(x * 1, |sum, _| sum + x), &tf::cast(1, dtype)), 4096);
        assert_is(tf::add_n(vec![tf::cast(1, dtype); 4096]), 4096);
        assert_is(d(|x| tf::gather(x, [0; 4096], 0), &tf::cast([1], dtype)), [4096]);
        assert_is(
            d(|x| tf::reduce_mean(x, ..), &tf::ones([1 << 17], dtype)).slice(s![0]) * 1024,
            1.0 / 128.0,
        );
    }
}

#[test]
fn a_gradient_underflows_through_f16_unless_the_loss_is_scaled() -> Result<()> {
    let loss = |x: &Tensor| tf::cast(tf::cast(x, DType::F16), DType::F32) * 1e-8;
    assert_eq!(d(loss, &c(1)).scalar::<f32>()?, 0.0);
    assert_eq!(d(|x| loss(x) * 1024, &c(1)).scalar::<f32>()?, 1.025_199_9e-5);
    assert_fails((c(1) + tf::constant(1.0)).check(), ErrorKind::DType, "f32 and f64 do not mix");
    Ok(())
}

#[test]
fn kinks_have_tensorflows_slopes() {
    assert_is(d(|x| nn::relu(x), &c(0)), 0);
    assert_is(d(|x| tf::abs(x), &c(0)), 0);
    assert_is(d(|x| nn::leaky_relu(x, 0.2), &c(0)), 0.2);
    assert_is(d(|x| nn::relu6(x), &c([0, 6])), [0, 0]);
    assert_is(d(|x| nn::elu(x), &c([0, 1000])), [1, 1]);
    assert_is(both(|x, y| tf::maximum(x, y), 1, 1), [1, 0]);
    assert_is(both(|x, y| tf::minimum(x, y), 1, 1), [1, 0]);
    assert_is(d(|x| tf::reduce_max(x, ..), &c([3, 1, 3])), [0.5, 0.0, 0.5]);
    assert_is(d(|x| tf::clip_by_value(x, 0, 1), &c([-1, 0, 1, 2])), [0, 1, 1, 0]);
}

#[test]
fn zeros_give_no_nan() {
    assert_is(d(|x| tf::norm(x, ..), &c([0, 0])), [0, 0]);
    assert_is(d(|x| tf::reduce_prod(x, ..), &c([0, 2, 3])), [6, 0, 0]);
    assert_is(d(|x| d(|x| tf::reduce_prod(x, ..), x), &c([0, 0, 3])), [3, 3, 0]);
    assert_is(both(|x, y| tf::pow(x, y), 0, 2), [0, 0]);
    assert_is(both(|x, y| tf::pow(x, y), -2, 2), [-4, 0]);
}

#[test]
fn extremes_give_no_nan() {
    assert_is(d(|x| tf::sigmoid(x), &c([-1000, 1000])), [0, 0]);
    assert_is(d(|x| nn::softplus(x), &c([-1000, 1000])), [0, 1]);
    assert_is(d(|x| nn::gelu(x), &c([-1000, 1000])), [0, 1]);
    assert_is(d(|x| nn::approximate_gelu(x), &c([-1000, 1000])), [0, 1]);
    assert_is(d(|x| tf::reduce_logsumexp(x, ..), &c([1000, 1000])), [0.5, 0.5]);
    assert_is(d(|x| nn::sparse_softmax_cross_entropy_with_logits(1, x), &c([1000, 0])), [1, -1]);
    assert_is(d(|x| nn::sigmoid_cross_entropy_with_logits([1, 0], x), &c([-1000, 1000])), [-1, 1]);
}

#[test]
fn a_root_is_infinitely_steep_at_zero() {
    assert_is(d(|x| tf::sqrt(x), &c(0)), f32::INFINITY);
    assert_is(d(|x| tf::sqrt(tf::reduce_sum(x * x, ..)), &c([0, 0])), [f32::NAN; 2]);
}

#[test]
fn whole_powers_have_finite_derivatives_at_zero() {
    fn nth(order: i32, f: &dyn Fn(&Tensor) -> Tensor, x: &Tensor) -> Tensor {
        if order == 0 { f(x) } else { d(|x| nth(order - 1, f, x), x) }
    }
    let _checking = tf::debugging::enable_check_numerics();
    for (power, factorial) in [(0, 1), (1, 1), (2, 2), (3, 6)] {
        for order in 1..5 {
            assert_is(
                nth(order, &|x| tf::pow(x, power), &c(0)),
                if order == power { factorial } else { 0 },
            );
        }
    }
    // Here the gradient that enters the power depends on `x` too: exp(x²) = 1 + x² + x⁴/2 + ...
    assert_is(nth(4, &|x| tf::exp(tf::pow(x, 2)), &c(0)), 12);
}

#[test]
fn whole_powers_have_every_derivative_eagerly_and_traced() -> Result<()> {
    fn nth(order: i32, power: i32, x: &Tensor) -> Tensor {
        if order == 0 { tf::pow(x, power) } else { d(|x| nth(order - 1, power, x), x) }
    }
    for power in [-3, -1, 0, 1, 2, 3, 7] {
        let points = if power < 0 { [-1.5, 0.25, 2.0] } else { [-1.5, 0.0, 2.0f64] };
        for order in 0..5 {
            let factor = f64::from((0..order).map(|k| power - k).product::<i32>());
            let expected =
                points.map(|x| if factor == 0.0 { 0.0 } else { factor * x.powi(power - order) });
            let traced = tf::function(|x: Tensor| Ok(nth(order, power, &x)));
            assert_is(nth(order, power, &tf::constant(points)), expected);
            assert_is(traced.call(tf::constant(points))?, expected);
        }
    }
    Ok(())
}

#[test]
fn a_whole_exponent_that_only_an_outer_tape_watches_has_its_gradient() -> Result<()> {
    let x = tf::constant(2f64);
    for power in [0.0, 1.0, 3.0f64] {
        let y = tf::constant(power);
        let expected = (power - 1.0).exp2() * (1.0 + power * 2f64.ln());
        assert_is(d(|y| d(|x| tf::pow(x, y), &x), &y), expected);

        let slope = tf::function(|x: Tensor| Ok(d(|x| tf::pow(x, &y), &x)));
        let tape = watching([&y]);
        assert_is(tape.gradient(slope.call(x.clone())?, &y)?, expected);
    }
    Ok(())
}

#[test]
fn a_switch_names_the_op_and_line_of_the_first_nan_or_infinity() {
    let x = c([0, 0]);
    let (tape, checking) = (watching(&x), tf::debugging::enable_check_numerics());
    let (forward, line) = (tf::exp(tf::log(&x)), line!());
    assert_fails(forward.check(), ErrorKind::NotFinite, "Log: element 0 of the result is -inf");
    assert_fails(forward.check(), ErrorKind::NotFinite, &format!("{}:{line}", file!()));

    let (root, line) = (tf::sqrt(tf::reduce_sum(&x * &x, ..)), line!());
    assert_fails(
        tape.gradient(&root, &x),
        ErrorKind::NotFinite,
        &format!("gradient of Sqrt at {}:{line}", file!()),
    );
    drop(checking);
    assert_is(tf::log(&x), [f32::NEG_INFINITY; 2]);
}

#[test]
fn the_side_that_select_does_not_pick_can_poison_the_gradient() {
    let (x, ok) = (c([0, 4]), [false, true]);
    assert_is(d(|x| tf::select(ok, tf::log(x), x), &x), [f32::NAN, 0.25]);
    assert_is(d(|x| tf::select(ok, tf::log(tf::select(ok, x, 1)), x), &x), [1.0, 0.25]);
    assert_is(d(|x| tf::select(ok, tf::sqrt(x), x), &x), [1.0, 0.25]);
}

#[test]
fn an_infinity_shares_a_segments_gradient_and_adds_nothing_to_a_running_logsumexp() {
    let x = c([f32::NEG_INFINITY, f32::NEG_INFINITY, 1.0]);
    assert_is(d(|x| tf::math::segment_max(x, [0, 0, 2]), &x), [0.5, 0.5, 1.0]);
    assert_is(tf::math::cumulative_logsumexp(&x, 0), &x);
    assert_is(d(|x| tf::math::cumulative_logsumexp(x, 0), &x), [0, 0, 1]);
}

#[test]
fn a_nan_is_sorted_as_the_largest_and_equals_no_other() {
    let x = c([f32::NAN, f32::INFINITY, 1.0, f32::NAN]);
    assert_is(tf::argsort(&x, 0, tf::Direction::Ascending), [2, 1, 0, 3]);
    assert_is(tf::argsort(&x, 0, tf::Direction::Descending), [0, 3, 1, 2]);
    assert_is(&tf::unique(x)[1], [0, 1, 2, 3]);
}
