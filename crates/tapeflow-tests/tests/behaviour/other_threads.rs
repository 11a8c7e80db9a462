//! A tape records its own thread. What another computes is never left out of a gradient in silence.

use std::thread;

use tapeflow::data::Dataset;
use tapeflow::{ForwardAccumulator, Graph, Session};

use crate::prelude::*;

fn elsewhere<R: Send>(work: impl FnOnce() -> R + Send) -> R {
    thread::scope(|scope| scope.spawn(work).join().unwrap())
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(gradient: Result<T>) {
    assert_fails(gradient, ErrorKind::Unconnected, "`stop_gradient`");
}

#[test]
fn a_part_of_the_loss_from_another_thread_is_refused_unless_it_is_made_a_constant() -> Result<()> {
    let (w, tape) = (v(3), GradientTape::persistent());
    let part = elsewhere(|| &w * 10);
    assert_refused(tape.gradient(&w * &w + &part, &w));
    assert_refused(tape.gradient(&part, tf::or_zeros(&w)));
    assert_refused(tape.gradient(&part, tf::or_none(&w)));
    assert_refused(tape.jacobian(&(&w * &part), &w));

    assert_is(tape.gradient(&w * &w + tf::stop_gradient(&part), &w)?, 6);
    assert_is(tape.gradient(&w * elsewhere(|| tf::stop_gradient(&w * 10)), &w)?, 30);
    Ok(())
}

#[test]
fn so_is_a_part_that_starts_from_a_tensor_on_the_tape() {
    let x = c([1, 2, 3, 4, 5, 6]);
    let tape = watching(&x);
    let hidden = tf::sin(&x);
    for start in [&x, &hidden] {
        assert_refused(tape.gradient(&x + elsewhere(|| tf::square(start)), &x));
        assert_refused(tape.gradient(&x + elsewhere(|| tf::identity(start)), &x));
        assert_refused(tape.gradient(&x + elsewhere(|| start.slice(s![0])), &x));
    }
}

#[test]
fn a_part_is_found_through_compiled_calls_and_further_threads() -> Result<()> {
    let (w, tape) = (v(3), GradientTape::persistent());
    let (scaled, double) =
        (tf::function(|x: Tensor| Ok(x * &w)), tf::function(|x: Tensor| Ok(x * 2)));
    assert_refused(tape.gradient(&w + elsewhere(|| scaled.call(c(2)))?, &w));
    let part = elsewhere(|| &w * 10);
    assert_refused(tape.gradient(&w + double.call(part.clone())?, &w));
    assert_refused(tape.gradient(&w + tf::function(|x: Tensor| Ok(x * &part)).call(c(1))?, &w));
    assert_refused(tape.gradient(&w + elsewhere(|| &part + 1), &w));
    Ok(())
}

#[test]
fn parts_from_a_parallel_map_are_refused() {
    let (w, tape) = (v(3), GradientTape::new());
    let shared = w.clone();
    let parts: Vec<_> = (1..5).map_parallel(move |k| &shared * k).collect();
    assert_refused(tape.gradient(tf::add_n(parts) + &w, &w));
}

#[test]
fn forward_mode_refuses_a_part_from_another_thread() -> Result<()> {
    let x = c(3);
    let forward = ForwardAccumulator::new(&x, c(1))?;
    assert_refused(forward.jvp(&x + elsewhere(|| &x * 10)));
    Ok(())
}

#[test]
fn one_source_among_very_many_variables_is_found() {
    let (weights, tape) = ((0..1000).map(v).collect::<Vec<_>>(), GradientTape::persistent());
    let part = elsewhere(|| weights.iter().fold(c(0), |sum, w| sum + w));
    for w in [0, 499, 999].map(|place| &weights[place]) {
        assert_refused(tape.gradient(&part + w, w));
    }
}

#[test]
fn a_batch_from_a_loader_thread_is_plain_data() -> Result<()> {
    let (w, teacher, tape) = (v(3), v(2), GradientTape::persistent());
    let mut batches = (1..4).map(move |k| c([k, k]) * &teacher).prefetch(1);
    for slope in [4, 8, 12] {
        assert_is(tape.gradient(batches.next().unwrap() * &w, &w)?, slope);
    }
    let batch = elsewhere(|| tf::sqrt(c([4, 9])));
    tape.watch(&batch);
    assert_is(tape.gradient(&batch * &w, &batch)?, [3, 3]);
    Ok(())
}

#[test]
fn what_the_tape_would_not_have_recorded_on_its_own_thread_is_a_constant() -> Result<()> {
    let w = v(3);
    // This tape has each part below marked as it is made.
    let _earlier = GradientTape::new();
    let before = elsewhere(|| &w * 10);
    let tape = GradientTape::persistent();
    let paused = {
        let _gap = tape.stop_recording();
        elsewhere(|| &w * 10)
    };
    let whole = elsewhere(|| tf::cast(tf::cast(&w * 10, DType::I32), DType::F32));
    let graph = Graph::new();
    let fetch = graph.build(|| Ok(&w * 10))?;
    let fetched = elsewhere(|| Session::new(&graph).run(&fetch, &[]))?;
    for constant in [before, paused, whole, fetched] {
        assert_is(tape.gradient(constant * &w, &w)?, 30);
    }
    Ok(())
}

#[test]
fn a_custom_gradient_may_compute_its_value_on_another_thread() -> Result<()> {
    let x = c(3);
    let tape = watching(&x);
    let square = tf::custom_gradient(&x, |x| {
        Ok((elsewhere(|| &x * &x), move |dy: Tensor| Ok(dy * 2 * &x)))
    })?;
    assert_is(tape.gradient(square, &x)?, 6);
    Ok(())
}

#[test]
fn a_trace_refuses_what_another_thread_computes_from_a_variable() -> Result<()> {
    let w = v(3);
    let part = || elsewhere(|| &w * 10);
    let slope = |part: &dyn Fn() -> Tensor| GradientTape::new().gradient(part() + &w, &w);
    assert_refused(tf::function(|()| slope(&part)).call(()));
    assert_refused(tf::function(|x: Tensor| Ok(part() * x)).call(c(1)));
    assert_refused(tf::function(|()| Ok(part())).call(()));
    assert_refused(Graph::new().build(|| tf::gradients(part() + &w, &w)));

    assert_is(tf::function(|()| slope(&|| tf::stop_gradient(part()))).call(())?, 1);
    assert_is(tf::function(|()| slope(&|| elsewhere(|| c(2) * 10))).call(())?, 1);
    let earlier = part();
    assert_is(tf::function(|()| slope(&|| earlier.clone())).call(())?, 1);
    Ok(())
}

#[test]
fn a_batch_from_many_other_variables_is_plain_data() -> Result<()> {
    let teacher = || (0..200).map(|_| v(1)).collect::<Vec<_>>();
    let (older, student, newer) = (teacher(), v(3), teacher());
    let tape = GradientTape::new();
    let batch = elsewhere(|| tf::add_n(older.iter().chain(&newer)));
    assert_is(tape.gradient(batch * &student, &student)?, 400);
    Ok(())
}
