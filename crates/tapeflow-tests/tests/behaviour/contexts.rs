//! Carrying a thread's scopes to other threads.

use std::thread;
use std::time::Duration;

use tapeflow::data::Dataset;
use tapeflow::{Context, Graph, Session};

use crate::prelude::*;

/// A loop that only a deadline ends.
fn endless() -> Result<Tensor> {
    tf::while_loop(c(1), |x: &Tensor| Ok(tf::less(x, 2)), |x| Ok(tf::sin(x)))
}

fn elsewhere<R: Send>(context: &Context, body: impl FnOnce() -> R + Send) -> R {
    thread::scope(|scope| scope.spawn(|| context.enter(body)).join().unwrap())
}

#[test]
fn the_workers_of_a_dataset_keep_to_the_deadline_of_the_caller() {
    let items = tf::with_timeout(Duration::from_millis(10), || {
        let mapped = (0..3).map_parallel(|_| endless());
        mapped.chain((0..2).map(|_| endless()).prefetch(1)).collect::<Vec<_>>()
    });
    assert_eq!(items.len(), 5);
    for item in items {
        assert_fails(item, ErrorKind::DeadlineExceeded, "timeout");
    }
}

#[test]
fn the_workers_of_a_dataset_may_clean_up_what_the_caller_checks_for() -> Result<()> {
    let _checking = tf::debugging::enable_check_numerics();
    let cleaned = |x: Tensor| tf::select(tf::math::is_nan(&x), 0, x).scalar::<f32>();
    let roots = [-1, 4].into_iter().map_parallel(move |x| cleaned(tf::sqrt(c(x))));
    assert_eq!(roots.collect::<Result<Vec<_>>>()?, [0.0, 2.0]);
    Ok(())
}

#[test]
fn a_context_carries_the_switches_for_debugging() -> Result<()> {
    let context = tf::run_functions_eagerly(|| {
        let _checking = tf::debugging::enable_check_numerics();
        Context::current()
    });
    assert_fails(elsewhere(&context, || tf::sqrt(c(-1)).check()), ErrorKind::NotFinite, "Sqrt");

    let double = tf::function(|x: Tensor| Ok(x * 2));
    elsewhere(&context, || double.call(c(1)))?;
    assert_eq!(double.trace_count(), 0);
    Ok(())
}

#[test]
fn a_context_carries_the_default_session_and_the_profiler() -> Result<()> {
    let graph = Graph::new();
    let count = graph.build(|| Variable::new(3f32))?;
    let session = Session::new(&graph);
    session.run(graph.global_variables_initializer(), &[])?;

    let (square, profile) = tf::profiler::profile(|| {
        elsewhere(&session.scope(Context::current), || tf::square(&count).scalar::<f32>())
    });
    assert_eq!(square?, 9.0);
    assert!(profile.ops().iter().any(|op| op.name == "Square"));
    Ok(())
}

#[test]
fn a_context_replaces_that_of_the_thread_and_is_left_even_by_a_panic() -> Result<()> {
    let (free, late) = (Context::current(), tf::with_timeout(Duration::ZERO, Context::current));
    let double = tf::function(|x: Tensor| Ok(x * 2));
    late.enter(|| {
        assert_fails(double.call(c(1)), ErrorKind::DeadlineExceeded, "timeout");
        free.enter(|| double.call(c(1)))
    })?;

    let panics = std::panic::AssertUnwindSafe(|| late.enter(|| panic!("on purpose")));
    assert!(std::panic::catch_unwind(panics).is_err());
    double.call(c(1)).map(drop)
}

#[test]
fn a_context_does_not_carry_a_tape() -> Result<()> {
    let x = Variable::new(3f32)?;
    let tape = GradientTape::new();
    let y = elsewhere(&Context::current(), || tf::square(&x)) + &x;
    assert_fails(tape.gradient(y, &x), ErrorKind::Unconnected, "another thread");
    Ok(())
}
