//! Graphs and sessions.

use std::time::Duration;

use tapeflow::layers::{BatchNorm, Dense};
use tapeflow::optimizers::{Adam, Optimizer};
use tapeflow::{Graph, Module, Session, SessionOptions};

use crate::prelude::*;

struct Fixture {
    graph: Graph,
    session: Session,
    x: Tensor,
    y: Tensor,
    z: Tensor,
    k: Tensor,
    m: Tensor,
    w: Variable,
    increment: Tensor,
}

/// `y = 2x`, `z = y + 1`, `m = 2k`, and a counter that is not initialized.
fn fixture() -> Result<Fixture> {
    let graph = Graph::new();
    graph.build(|| {
        let (x, k, w) = (tf::placeholder("x", DType::F32, [-1]), tf::constant(5f32), v(1));
        let (y, m, increment) = (&x * 2, &k * 2, w.add_and_fetch(1)?);
        Ok(Fixture {
            graph: graph.clone(),
            session: Session::new(&graph),
            z: &y + 1,
            x,
            y,
            k,
            m,
            w,
            increment,
        })
    })
}

#[test]
fn a_placeholder_must_be_fed_a_value_that_fits() -> Result<()> {
    let Fixture { graph, session, x, z, .. } = fixture()?;
    assert_is(session.run(&z, &[(&x, &c([1, 2]))])?, [3, 5]);
    assert_fails(
        session.run(&z, &[]),
        ErrorKind::InvalidArgument,
        "the placeholder \"x\" needs a value",
    );
    assert_fails(session.run(&z, &[(&x, &c([[1]]))]), ErrorKind::Shape, "f32[?]");
    assert_fails(session.run(&z, &[(&x, &tf::constant([1]))]), ErrorKind::DType, "i32");
    assert_fails(
        tf::placeholder("eager", DType::F32, []).check(),
        ErrorKind::InvalidArgument,
        "Graph::build",
    );

    let optional = graph.build(|| Ok(tf::placeholder_with_default("optional", 7f32, [])))?;
    assert_is(session.run(&optional, &[])?, 7);
    assert_is(session.run(&optional * 2, &[(&optional, &c(1))])?, 2);
    Ok(())
}

#[test]
fn a_gradient_passes_to_a_placeholders_default_unless_a_feed_replaces_that() -> Result<()> {
    let (folder, built) = (tapeflow_tests::scratch(), Graph::new());
    let path = folder.path().join("graph.pb");
    built.build(|| {
        let x = tf::placeholder("x", DType::F32, []);
        Ok(tf::named("y", tf::placeholder_with_default("hidden", &x * 2, []) * 3 + &x))
    })?;
    built.export(&path)?;
    for graph in [built, Graph::import(&path)?] {
        let [x, hidden, y] = ["x:0", "hidden:0", "y:0"].map(|name| graph.tensor(name).unwrap());
        let [of_x, of_hidden] = graph.build(|| tf::gradients(&y, [&x, &hidden]))?;
        let (session, one) = (Session::new(&graph), c(1));
        assert_is(session.run(&of_x, &[(&x, &one)])?, 7);
        let both = [(&x, &one), (&hidden, &one)];
        assert_is(session.run(&of_hidden, &both)?, 3);
        assert_fails(session.run(&of_x, &both), ErrorKind::NoGradient, "feed 1 replaces");
    }
    Ok(())
}

#[test]
fn any_tensor_can_be_fed_which_cuts_off_what_is_behind_it() -> Result<()> {
    let Fixture { graph, session, y, z, k, m, .. } = fixture()?;
    assert_is(tf::concat(session.run([&z, &y], &[(&y, &c([10]))])?, 0), [11, 10]);
    assert_is(session.run(&m, &[])?, 10);
    assert_is(session.run(&m, &[(&k, &c(1))])?, 2);
    let halves = graph.build(|| Ok(tf::split([1, 2], 2, 0)))?;
    assert_is(session.run(&halves[0] + &halves[1], &[(&halves[0], &tf::constant([10]))])?, [12]);
    assert_fails(
        session.run(&m, &[(&c(1), &k)]),
        ErrorKind::InvalidArgument,
        "the value goes second",
    );
    Ok(())
}

#[test]
fn only_what_is_needed_runs_and_only_once() -> Result<()> {
    let Fixture { graph, session, m, w, increment, .. } = fixture()?;
    session.run(graph.global_variables_initializer(), &[])?;
    assert_is(tf::stack(<[_; 2]>::from(session.run((&m, &w), &[])?), 0), [10, 1]);
    assert_is(tf::stack(session.run([&increment, &increment], &[])?, 0), [2, 2]);
    let (after, noise) = graph.build(|| {
        Ok((
            tf::control_dependencies(&increment, || w.value()),
            tf::random::normal([], 0, 1, DType::F64),
        ))
    })?;
    assert_is(session.run(&after, &[])?, 3);

    let [first, same] = session.run([&noise, &noise], &[])?;
    assert_is(&first, same);
    assert_ne!(first.scalar::<f64>()?, session.run(&noise, &[])?.scalar::<f64>()?);
    Ok(())
}

#[test]
fn variables_start_uninitialized_and_belong_to_the_session() -> Result<()> {
    let Fixture { graph, session, w, increment, .. } = fixture()?;
    let (other, initializer) = (Session::new(&graph), graph.global_variables_initializer());
    assert_fails(session.run(&w, &[]), ErrorKind::Uninitialized, "initializer");
    session.run(&initializer, &[])?;
    assert_is(session.run(&increment, &[])?, 2);
    assert_eq!(
        [&session, &other].map(|session| session.scope(|| w.is_initialized())),
        [true, false]
    );
    other.scope(|| w.assign(7))?;
    session.run(&initializer, &[])?;
    assert_is(tf::stack([session.run(&w, &[])?, other.run(&w, &[])?], 0), [1, 7]);
    assert_fails(w.assign(1), ErrorKind::InvalidArgument, "Session::scope");
    Ok(())
}

#[test]
fn initializers_run_in_dependency_order() -> Result<()> {
    let Fixture { graph, session, w, .. } = fixture()?;
    let tripled = graph.build(|| Variable::new(&w * 3))?;
    assert_fails(
        session.run(graph.variables_initializer(std::slice::from_ref(&tripled)), &[]),
        ErrorKind::Uninitialized,
        "Variable:0",
    );
    session.run(graph.global_variables_initializer(), &[])?;
    assert_is(session.run(&tripled, &[])?, 3);
    Ok(())
}

#[test]
fn tensors_and_ops_are_found_by_name() -> Result<()> {
    let Fixture { graph, session, m, w, increment, .. } = fixture()?;
    let scoped = graph.build(|| {
        let _ = (tf::named("out", &m), tf::named("out", &increment));
        tf::name_scope("a", || {
            tf::name_scope("b", || Variable::builder(tf::named("out", &m + 1)).name("w").build())
        })
    })?;
    session.run(graph.global_variables_initializer(), &[])?;
    assert_is(session.run(graph.tensor("out:0")?, &[])?, 10);
    assert_is(session.run(graph.tensor("a/b/out:0")?, &[])?, 11);
    let ((), count) = session.run((graph.operation("out_1")?, &w), &[])?;
    assert_is(count, 2);
    assert_eq!(scoped.name(), "a/b/w:0");
    assert!(graph.to_string().contains("Identity(%") && graph.to_string().contains("\"a/b/out\""));

    assert_fails(graph.tensor("out"), ErrorKind::NotFound, "\"out:0\"");
    assert_fails(graph.tensor("out:1"), ErrorKind::NotFound, "1 outputs");
    assert_fails(graph.operation("in"), ErrorKind::NotFound, "\"in\"");
    let stranger = fixture()?;
    assert_fails(
        session.run(&stranger.m, &[]),
        ErrorKind::InvalidArgument,
        "not of this session's graph",
    );
    assert_fails((&m + &stranger.m).check(), ErrorKind::InvalidArgument, "outside");
    Ok(())
}

#[test]
fn symbolic_gradients_need_no_tape() -> Result<()> {
    let Fixture { session, x, z, k, .. } = fixture()?;
    let (of_x, of_k) = tf::gradients(&z * &z, (&x, tf::or_none(&k)))?;
    assert!(of_k.is_none());
    assert_is(
        tf::stack(session.run([&of_x, &tf::gradients(&of_x, &x)?], &[(&x, &c([1, 2]))])?, 0),
        [[12, 20], [8, 8]],
    );
    assert_fails(tf::gradients(&k, &k), ErrorKind::InvalidArgument, "GradientTape");
    Ok(())
}

#[test]
fn a_session_is_the_default_only_in_its_scope_and_on_its_thread() -> Result<()> {
    let Fixture { session, m, .. } = fixture()?;
    session.scope(|| {
        assert_is(m.eval(&[]).unwrap(), 10);
        let elsewhere = std::thread::scope(|scope| scope.spawn(|| m.eval(&[])).join().unwrap());
        assert_fails(elsewhere, ErrorKind::InvalidArgument, "no default session");
    });
    assert_fails(m.eval(&[]), ErrorKind::InvalidArgument, "no default session");
    Ok(())
}

#[test]
fn an_effect_that_nothing_could_fetch_is_an_error_and_a_calls_effects_go_with_its_results()
-> Result<()> {
    let Fixture { graph, session, w, .. } = fixture()?;
    assert_fails(graph.build(|| w.assign(2)), ErrorKind::InvalidArgument, "`group`");
    assert_fails(
        graph.build(|| tf::function(|()| w.assign_add(2)).call(())),
        ErrorKind::InvalidArgument,
        "`group`",
    );
    let bump = tf::function(|x: Tensor| w.assign_add(10).map(|()| x));
    let result = graph.build(|| bump.call(c(0)))?;
    session.run(graph.global_variables_initializer(), &[])?;
    assert_is(session.run((&result, &w), &[])?.1, 11);
    Ok(())
}

#[test]
fn layers_and_an_optimizer_train_in_a_session_as_they_do_eagerly() -> Result<()> {
    let x = c([[1, 2], [3, 5], [0, 7]]);
    let model = || -> Result<_> {
        let dense = Dense::builder(2, 2)
            .kernel_initializer(tf::initializers::Initializer::Value(c([[1, 2], [3, -4]])));
        let model = (dense.build()?, BatchNorm::new(2)?);
        Ok((Adam::new(&model.trainable_variables(), 0.1)?, model))
    };
    let step = |(adam, model): &(Adam, (Dense, BatchNorm)), x: &Tensor| {
        let tape = GradientTape::new();
        let loss = tf::square(model.1.call(tf::tanh(model.0.call(x) * 0.1), true) - x);
        adam.apply(&tape.gradient(loss, model.trainable_variables())?)
    };

    let (graph, eager) = (Graph::new(), model()?);
    let (input, built, train) = graph.build(|| {
        let (input, built) = (tf::placeholder("x", DType::F32, [-1, 2]), model()?);
        let train = tf::group(|| step(&built, &input))?;
        Ok((input, built, train))
    })?;
    let session = Session::with_options(&graph, SessionOptions::default().threads(1));
    session.run(graph.global_variables_initializer(), &[])?;
    for _ in 0..3 {
        step(&eager, &x).and(session.run(&train, &[(&input, &x)]))?;
    }
    for (found, expected) in session.run(built.1.variables(), &[])?.iter().zip(eager.1.variables())
    {
        assert_is(found, expected);
    }
    Ok(())
}

#[test]
fn a_timeout_ends_an_endless_loop_in_its_own_session() -> Result<()> {
    let Fixture { graph, m, .. } = fixture()?;
    let endless = graph.build(|| tf::while_loop(c(0), |_| Ok(tf::constant(true)), Ok))?;
    let hurried =
        Session::with_options(&graph, SessionOptions::default().timeout(Duration::from_millis(20)));
    assert_fails(hurried.run(&endless, &[]), ErrorKind::DeadlineExceeded, "timeout");
    assert_is(Session::new(&graph).run(&m, &[])?, 10);
    Ok(())
}

#[test]
fn threads_run_one_session_at_once() -> Result<()> {
    let Fixture { graph, session, w, increment, .. } = fixture()?;
    session.run(graph.global_variables_initializer(), &[])?;
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| (0..250).for_each(|_| drop(session.run(&increment, &[]).unwrap())));
        }
    });
    assert_is(session.run(&w, &[])?, 1001);
    Ok(())
}

#[test]
fn calls_and_control_dependencies_join_the_graph_outside_build_too() -> Result<()> {
    let Fixture { graph, session, x, m, w, increment, .. } = fixture()?;
    let (count, one) = (v(0), c([1]));
    let counted =
        tf::function(|x: Tensor| count.assign_add(1).map(|()| x * &count)).call(x.clone())?;
    assert_is(&count, 0);
    assert_is(
        tf::concat(
            [session.run(&counted, &[(&x, &one)])?, session.run(&counted, &[(&x, &one)])?],
            0,
        ),
        [1, 2],
    );
    session.run(graph.global_variables_initializer(), &[])?;
    assert_is(session.run((tf::control_dependencies(&increment, || &m + 1), &w), &[])?.1, 2);
    Ok(())
}

#[test]
fn the_gradient_of_a_call_follows_the_effects_that_it_depends_on() -> Result<()> {
    let Fixture { graph, session, x, w, .. } = fixture()?;
    let scale = tf::function(|x: Tensor| w.assign(10).map(|()| x * &w));
    let call = || scale.call(x.clone());
    for y in graph.build(|| Ok([call()?, tf::run_functions_eagerly(call)?]))? {
        session.run(graph.global_variables_initializer(), &[])?;
        assert_is(session.run(tf::gradients(&y, &x)?, &[(&x, &c([3]))])?, [10]);
    }
    Ok(())
}

#[test]
fn initializers_ignore_control_dependencies() -> Result<()> {
    let Fixture { graph, session, z, .. } = fixture()?;
    graph.build(|| {
        tf::control_dependencies(&z, || Adam::new(&Dense::new(1, 1)?.variables(), 0.1))
    })?;
    session.run(graph.global_variables_initializer(), &[])?;
    assert!(session.scope(|| graph.variables().iter().all(Variable::is_initialized)));
    Ok(())
}
