//! A trace serves only while the variables that it asked about stay frozen or thawed.

use tapeflow::Module;
use tapeflow::layers::BatchNorm;

use crate::prelude::*;

/// Takes 1 from each of `weights` that a tape watches.
fn descend(weights: &[Variable]) -> Result<()> {
    let tape = GradientTape::new();
    let gradients = tape.gradient(tf::add_n(weights), tf::or_zeros(weights))?;
    weights.iter().zip(gradients).try_for_each(|(weight, gradient)| weight.assign_sub(gradient))
}

/// Calls `step`, which descends on two zeros, before, during and after a freeze of the first.
#[track_caller]
fn assert_follows(weights: &[Variable; 2], step: impl Fn() -> Result<()>) {
    for (is_trainable, expected) in [(true, [-1, -1]), (false, [-1, -2]), (true, [-2, -3])] {
        weights[0].set_trainable(is_trainable);
        step().unwrap();
        assert_is(tf::stack(weights, 0), expected);
    }
}

#[test]
fn a_traced_step_stops_training_what_is_frozen_and_keeps_both_traces() {
    let weights = [v(0), v(0)];
    let step = tf::function(|()| descend(&weights));
    assert_follows(&weights, || step.call(()));
    assert_eq!(step.trace_count(), 2);
}

#[test]
fn so_does_one_that_is_passed_its_variables() {
    let weights = [v(0), v(0)];
    let step = tf::function(|weights: [Variable; 2]| descend(&weights));
    assert_follows(&weights, || step.call(weights.clone()));
}

#[test]
fn so_does_one_whose_tape_is_in_a_function_that_was_traced_before() -> Result<()> {
    let weights = [v(0), v(0)];
    let inner = tf::function(|()| descend(&weights));
    inner.listing(())?;
    let outer = tf::function(|()| inner.call(()));
    assert_follows(&weights, || outer.call(()));
    Ok(())
}

#[test]
fn so_does_one_whose_tape_is_in_a_branch_in_a_loop() {
    let weights = [v(0), v(0)];
    let step = tf::function(|go: Tensor| {
        let once = |n: Tensor| tf::cond(&go, || descend(&weights), || Ok(())).map(|()| n + 1);
        tf::while_loop(tf::constant(0), |n| Ok(tf::less(n, 1)), once)
    });
    assert_follows(&weights, || step.call(tf::constant(true)).map(drop));
}

#[test]
fn a_tape_around_a_branch_or_a_call_follows_too() {
    let weights = [v(0), v(0)];
    let sum = tf::function(|go: Tensor| tf::cond(go, || Ok(tf::add_n(&weights)), || Ok(c(0))));
    let step = |go: Tensor| {
        let tape = GradientTape::new();
        let [a, b] = tape.gradient(sum.call(go)?, tf::or_zeros(&weights))?;
        weights[0].assign_sub(a).and(weights[1].assign_sub(b))
    };
    assert_follows(&weights, || step(tf::constant(true)));

    weights.set_weights(&[c(0), c(0)]).unwrap();
    let step = tf::function(step);
    assert_follows(&weights, || step.call(tf::constant(true)));
}

#[test]
fn merely_asking_counts_and_merely_reading_does_not() -> Result<()> {
    let (asked, read) = (v(1), v(2));
    let function = tf::function(|()| Ok(&read * i32::from(asked.trainable())));
    assert_is(function.call(())?, 2);

    read.set_trainable(false);
    assert_is(function.call(())?, 2);
    assert_eq!(function.trace_count(), 1);

    asked.set_trainable(false);
    assert_is(function.call(())?, 0);
    Ok(())
}

#[test]
fn a_traced_batch_normalisation_keeps_its_statistics_while_it_is_frozen() -> Result<()> {
    for has_weights in [true, false] {
        let norm = BatchNorm::builder(1).momentum(0.5).scale(has_weights).center(has_weights);
        let norm = norm.build()?;
        let step = tf::function(|x: Tensor| Ok(norm.call(x, true)));
        for (is_trainable, mean) in [(true, 4), (false, 4), (true, 6)] {
            norm.set_trainable(is_trainable);
            step.call(c([[7], [9]]))?;
            assert_is(norm.moving_mean(), [mean]);
        }
    }
    Ok(())
}

#[test]
fn a_step_that_freezes_and_thaws_by_itself_is_traced_once() -> Result<()> {
    let weights = [v(0), v(0)];
    let step = tf::function(|()| {
        weights[0].set_trainable(false);
        descend(&weights)?;
        weights[0].set_trainable(true);
        descend(&weights)
    });
    (0..3).try_for_each(|_| step.call(()))?;
    assert_is(tf::stack(&weights, 0), [-3, -6]);
    assert_eq!(step.trace_count(), 1);
    Ok(())
}

#[test]
fn a_frozen_source_is_called_so() -> Result<()> {
    let w = v(1);
    let slope = tf::function(|()| GradientTape::new().gradient(&w * 2, &w));
    assert_is(slope.call(())?, 2);
    w.set_trainable(false);
    assert_fails(slope.call(()), ErrorKind::Unconnected, "it is frozen");
    Ok(())
}
