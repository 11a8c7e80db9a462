//! Custom gradients.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use tapeflow::custom_gradient;

use crate::prelude::*;

/// `f`, whose gradient is `factor` times the incoming one.
fn with_slope(factor: i32, f: impl Fn(&Tensor) -> Tensor, x: &Tensor) -> Tensor {
    custom_gradient(x, |x| Ok((f(&x), move |dy: Tensor| Ok(dy * factor)))).unwrap()
}

#[test]
fn a_custom_gradient_replaces_the_derived_one() {
    let naive = |x: &Tensor| tf::log(1 + tf::exp(x));
    let stable = |x: &Tensor| {
        custom_gradient(x, |x| {
            Ok((naive(&x), move |dy: Tensor| Ok(dy * (1 - 1 / (1 + tf::exp(&x))))))
        })
        .unwrap()
    };
    assert_is(d(naive, &c(100)), f32::NAN);
    assert_is(d(stable, &c([100, 0])), [1.0, 0.5]);
}

#[test]
fn higher_orders_differentiate_the_backward_function_and_its_captures() {
    let of_input = |x: &Tensor| {
        custom_gradient(x, |x| Ok((&x * &x * &x, move |dy: Tensor| Ok(dy * 10 * &x * &x)))).unwrap()
    };
    let of_intermediate = |x: &Tensor| {
        let forward = |x: Tensor| {
            let k = &x * &x;
            Ok((&k * &x, move |dy: Tensor| Ok(dy * 3 * &k)))
        };
        custom_gradient(x, forward).unwrap()
    };
    assert_is(d(of_input, &c(2)), 40);
    assert_is(d(|x| d(of_input, x), &c(2)), 40);
    assert_is(d(of_intermediate, &c(2)), 12);
    assert_is(d(|x| d(of_intermediate, x), &c(2)), 12);
}

#[test]
fn custom_gradients_nest_and_the_outermost_wins() {
    let inner = |x: &Tensor| with_slope(100, Tensor::clone, x);
    assert_is(d(|x| with_slope(7, inner, x), &c(1)), 7);
    assert_is(d(|x| inner(&inner(x)), &c(1)), 10000);
}

#[test]
fn a_backward_function_may_have_a_custom_gradient_too() {
    fn backward(x: &Tensor, dy: &Tensor) -> Result<Tensor> {
        custom_gradient((x, dy), |(x, dy)| {
            Ok((2 * x * &dy, move |ddy: Tensor| Ok((ddy * &dy * 7, None::<Tensor>))))
        })
    }
    let square = |x: &Tensor| {
        custom_gradient(x, |x| Ok((&x * &x, move |dy: Tensor| backward(&x, &dy)))).unwrap()
    };
    assert_is(d(square, &c(3)), 6);
    assert_is(d(|x| d(square, x), &c(3)), 7);
}

#[test]
fn variables_enter_as_inputs() -> Result<()> {
    let (x, w) = (c(3), v(2));
    let tape = watching(&x);
    let y = custom_gradient((&x, &w), |(x, w)| {
        Ok((&x * &w, move |dy: Tensor| Ok((&dy * &w, dy * &x * 10))))
    })?;
    assert_is(tf::stack(<[_; 2]>::from(tape.gradient(&y, (&x, &w))?), 0), [2, 30]);
    Ok(())
}

#[test]
fn capturing_a_watched_value_is_an_error() -> Result<()> {
    let (x, k, w) = (c(3), c(5), v(2));
    let tape = watching([&x, &k]);
    let through =
        |f: &dyn Fn(Tensor) -> Tensor| custom_gradient(&x, |x| Ok((f(x), |dy: Tensor| Ok(dy))));
    assert_fails(through(&|x| x * &k), ErrorKind::NoGradient, "not among its inputs");
    assert_fails(through(&|x| x * &w), ErrorKind::NoGradient, "not among its inputs");
    assert_fails(through(&|_| k.clone()), ErrorKind::NoGradient, "not among its inputs");
    assert_is(tape.gradient(through(&|x| x * tf::stop_gradient(&k * &w) * c(4))?, &x)?, 1);
    Ok(())
}

#[test]
fn a_backward_function_gets_zeros_for_unused_outputs_and_may_give_none() -> Result<()> {
    let (a, b) = (c(1), c(2));
    let tape = watching([&a, &b]);
    let backward = |(first, second): (Tensor, Tensor)| {
        Ok([Some(first * 3 + tf::reduce_sum(second + 1, ..)), None])
    };
    let (y, _) = custom_gradient([&a, &b], |[a, b]| Ok(((a, tf::stack([&b, &b], 0)), backward)))?;
    assert_some(tape.gradient(&y, tf::or_none([&a, &b]))?, [Some(5), None]);
    Ok(())
}

#[test]
fn what_a_backward_function_returns_is_checked() {
    let x = c(1);
    let tape = watching(&x);
    let giving = |gradients: Vec<Tensor>| {
        let y = custom_gradient(&x, |x| Ok((x, move |_: Tensor| Ok(gradients.clone()))))?;
        tape.gradient(y, &x)
    };
    assert_fails(giving(vec![c(1), c(1)]), ErrorKind::InvalidArgument, "2 gradients for 1");
    assert_fails(giving(vec![c([1, 2, 3])]), ErrorKind::Shape, "should be f32[]");
    assert_fails(giving(vec![tf::constant(1.0)]), ErrorKind::DType, "f64[]");
}

#[test]
fn a_backward_function_runs_once_and_only_if_it_leads_to_a_source() -> Result<()> {
    let (x, other, calls) = (c(1), c(1), Arc::new(AtomicUsize::new(0)));
    let (tape, counter) = (watching([&x, &other]), calls.clone());
    let backward = move |dy: Tensor| {
        counter.fetch_add(1, Ordering::Relaxed);
        Ok(dy)
    };
    let k = custom_gradient(&x, |x| Ok((x * 2, backward)))?;
    let y = (&k * &k + &k) * &other;

    assert_is(tape.gradient(&y, &other)?, 6);
    assert_is(tape.gradient(&x * 3, &x)?, 3);
    assert_eq!(calls.load(Ordering::Relaxed), 0);
    assert_is(tape.gradient(&y, &x)?, 5);
    assert_eq!(calls.load(Ordering::Relaxed), 1);
    Ok(())
}

#[test]
fn a_backward_function_computes_with_denormals_as_its_caller_does() -> Result<()> {
    let x = Variable::new(1.0)?;
    let tape = GradientTape::new();
    let y = tf::custom_gradient(x.value(), |x| {
        let backward = |dy: Tensor| {
            let denormal = std::hint::black_box(f64::MIN_POSITIVE) / 4.0;
            Ok(dy * (std::hint::black_box(denormal) / f64::MIN_POSITIVE))
        };
        Ok((x, backward))
    })?;
    assert_eq!(tape.gradient(y * 2, &x)?.scalar::<f64>()?, 0.5);
    Ok(())
}
