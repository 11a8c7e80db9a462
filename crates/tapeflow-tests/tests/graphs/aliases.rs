//! A variable that reaches a traced function in two ways is still one variable.

use tapeflow::layers::Dense;
use tapeflow::optimizers::{Optimizer, Sgd};
use tapeflow::{ForwardAccumulator, Module};

use crate::prelude::*;

/// The derivative of `p² q` for `p`, which is `3 p²` if they are the same.
fn slope(p: &Variable, q: &Variable) -> Result<Tensor> {
    let tape = GradientTape::new();
    tape.gradient(p * p * q, p)
}

#[test]
fn a_variable_that_is_both_an_argument_and_captured_gets_its_whole_gradient() -> Result<()> {
    let model = Dense::new(1, 1)?;
    model.kernel().assign([[3.0f32]])?;
    let step = |weights: Vec<Variable>| {
        let tape = GradientTape::new();
        let decay = tf::add_n(weights.iter().map(tf::nn::l2_loss)) * 0.01;
        let loss = tf::reduce_sum(tf::square(model.call([[1.0f32]])), ..) + decay;
        Ok(tape.gradient(&loss, &weights)?.remove(0))
    };
    assert_is(step(model.trainable_variables())?, [[6.03]]);
    assert_is(tf::function(step).call(model.trainable_variables())?, [[6.03]]);
    Ok(())
}

#[test]
fn each_way_of_repeating_a_variable_has_its_own_trace() -> Result<()> {
    let (w, other, third) = (v(2), v(5), v(7));
    let with_captured = tf::function(|p: Variable| slope(&p, &w));
    for (p, expected) in [(&other, 20), (&w, 12), (&third, 28), (&w, 12)] {
        assert_is(with_captured.call(p.clone())?, expected);
    }
    let of_two = tf::function(|[p, q]: [Variable; 2]| slope(&p, &q));
    for (pair, expected) in [([&w, &w], 12), ([&w, &other], 20), ([&other, &other], 75)] {
        assert_is(of_two.call(pair.map(Variable::clone))?, expected);
    }
    assert_eq!([with_captured.trace_count(), of_two.trace_count()], [2, 2]);
    Ok(())
}

#[test]
fn a_function_knows_what_the_functions_that_it_calls_capture() -> Result<()> {
    let (w, other) = (v(2), v(5));
    for is_traced_before in [false, true] {
        let inner = tf::function(|p: Variable| slope(&p, &w));
        let times_w = tf::function(|x: Tensor| tf::cond(true, || Ok(&x * &w), || Ok(c(0))));
        if is_traced_before {
            inner
                .call(other.clone())
                .and(inner.call(w.clone()))
                .and(times_w.call(c(1)))?
                .check()?;
        }
        let passes_on = tf::function(|p: Variable| inner.call(p));
        let has_the_tape = tf::function(|p: Variable| {
            let tape = GradientTape::new();
            tape.gradient(times_w.call(&p * &p)?, &p)
        });
        for (p, expected) in [(&other, 20), (&w, 12), (&other, 20)] {
            assert_is(passes_on.call(p.clone())?, expected);
            assert_is(has_the_tape.call(p.clone())?, expected);
        }
    }
    Ok(())
}

#[test]
fn a_captured_source_gets_the_gradient_of_its_use_as_an_argument() -> Result<()> {
    let (w, other) = (v(2), v(5));
    let reverse = tf::function(|p: Variable| {
        let tape = GradientTape::new();
        tape.gradient(&p * &p, tf::or_zeros(&w))
    });
    let forward = tf::function(|p: Variable| ForwardAccumulator::new(&w, c(1))?.jvp(&p * &w));
    for (p, of_reverse, of_forward) in [(&other, 0, 5), (&w, 4, 4)] {
        assert_is(reverse.call(p.clone())?, of_reverse);
        assert_is(forward.call(p.clone())?, of_forward);
    }
    Ok(())
}

#[test]
fn a_captured_optimizer_takes_the_gradient_of_weights_that_are_passed() -> Result<()> {
    let weights = [v(2)];
    let sgd = Sgd::new(&weights, 0.125)?;
    let step = tf::function(|p: Variable| sgd.apply(&[slope(&p, &weights[0])?]));
    step.call(weights[0].clone())?;
    assert_is(&weights[0], 0.5);
    Ok(())
}

#[test]
fn each_tensor_argument_is_a_source_of_its_own_traced_or_not() -> Result<()> {
    let x = c(2);
    let f = tf::function(|[a, b]: [Tensor; 2]| Ok(d(|a| a * &b * &x, &a)));
    assert_is(f.call([x.clone(), x.clone()])?, 4);
    assert_is(tf::run_functions_eagerly(|| f.call([x.clone(), x.clone()]))?, 4);
    Ok(())
}

#[test]
fn a_variable_is_known_again_in_a_function_that_was_traced_before() -> Result<()> {
    let (w, other) = (v(2), v(5));
    let inner = tf::function(|[p, q]: [Variable; 2]| slope(&p, &q));
    for order in [[(&other, 20), (&w, 12)], [(&w, 12), (&other, 20)]].repeat(2) {
        let outer = tf::function(|p: Variable| inner.call([p, w.clone()]));
        for (p, expected) in order {
            assert_is(outer.call(p.clone())?, expected);
        }
    }
    Ok(())
}
