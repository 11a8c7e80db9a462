use tapeflow::layers::Dense;
use tapeflow::optimizers::{Optimizer, Sgd};
use tapeflow::{CheckpointReader, Graph, Module, Session};

use crate::prelude::*;
use crate::{fixture, handover, scratch};

/// A session of the graph of TensorFlow 1, in which `w` is 3.
fn restored() -> Result<(Graph, Session)> {
    let graph = Graph::import(fixture("version_1/model.ckpt.meta"))?;
    let session = Session::new(&graph);
    session.restore(fixture("version_1"))?;
    Ok((graph, session))
}

fn run<const N: usize>(
    (graph, session): &(Graph, Session),
    fetches: [&str; N],
    feeds: &[(&str, Tensor)],
) -> Result<[Tensor; N]> {
    let fed: Vec<_> = feeds.iter().map(|(name, _)| graph.tensor(name).unwrap()).collect();
    let feeds: Vec<_> = fed.iter().zip(feeds).map(|(tensor, (_, value))| (tensor, value)).collect();
    session.run(fetches.map(|name| graph.tensor(name).unwrap()), &feeds)
}

#[test]
fn branches_run_one_side_and_share_it_with_their_gradient() -> Result<()> {
    let imported = restored()?;
    for (flag, x, value, slope) in [(true, 2, 12, 12), (true, -2, 1, 1), (false, 2, -2, -1)] {
        let feeds = [("x:0", c([x])), ("flag:0", tf::constant(flag))];
        let found = run(&imported, ["branch:0", "branch_slope:0"], &feeds)?;
        assert_is(tf::concat(found, 0), [value, slope]);
    }
    assert_is(&run(&imported, ["count:0"], &[])?[0], 2);
    Ok(())
}

#[test]
fn a_tensor_inside_a_branch_is_there_only_if_that_is_taken() -> Result<()> {
    let imported = restored()?;
    let inside =
        |flag| run(&imported, ["cond/Neg:0"], &[("x:0", c([2])), ("flag:0", tf::constant(flag))]);
    assert_is(&inside(false)?[0], [-2]);
    assert_fails(inside(true), ErrorKind::InvalidArgument, "not taken");
    Ok(())
}

#[test]
fn branches_and_loops_are_structured_and_can_be_built_on() -> Result<()> {
    let imported @ (graph, session) = &restored()?;
    assert_is(&run(imported, ["loop:0"], &[("x:0", c([1, 2, 3]))])?[0], [1, 5, 18]);
    assert_is(&run(imported, ["loop_slope:0"], &[("x:0", c([1, 2, 3]))])?[0], [13, 4, 1]);
    assert!(graph.to_string().contains("= While(") && graph.to_string().contains("= Case("));

    let (x, flag, w) = (graph.tensor("x:0")?, graph.tensor("flag:0")?, &graph.variables()[0]);
    let slopes = tf::gradients(graph.tensor("loop:0")? + graph.tensor("branch:0")?, (&x, w))?;
    let (of_x, of_w) = session.run(slopes, &[(&x, &c([1, 2, 3])), (&flag, &tf::constant(true))])?;
    assert_is(of_x, [13 + 6, 4 + 12, 1 + 18]);
    assert_is(of_w, 9 + 14);
    Ok(())
}

#[test]
fn a_reference_is_an_alias_and_a_stored_training_op_trains() -> Result<()> {
    let imported @ (graph, session) = &restored()?;
    session.run(graph.operation("train")?, &[(&graph.tensor("x:0")?, &c([1, 2]))])?;
    assert_is(&run(imported, ["after_doubling:0"], &[])?[0], 5.4);

    let folder = scratch();
    session.save(folder.path().join("ckpt"))?;
    let saved = CheckpointReader::open(&folder)?;
    assert!(saved.keys().eq(CheckpointReader::open(fixture("version_1"))?.keys()));
    assert_is(saved.tensor("w")?, 5.4);
    session.run(graph.global_variables_initializer(), &[])?;
    assert_is(&run(imported, ["w:0"], &[])?[0], 3);
    Ok(())
}

#[test]
fn a_placeholder_of_unknown_rank_takes_any() -> Result<()> {
    let imported = restored()?;
    assert_is(&run(&imported, ["scaled:0"], &[("any:0", c(2))])?[0], 6);
    assert_is(&run(&imported, ["scaled:0"], &[("any:0", c([[1]]))])?[0], [[3]]);
    assert_fails(
        run(&imported, ["scaled:0"], &[]),
        ErrorKind::InvalidArgument,
        "\"any\" needs a value",
    );
    assert_fails(
        (imported.0.tensor("scaled:0")? + 1).check(),
        ErrorKind::Unsupported,
        "rank of the placeholder",
    );
    Ok(())
}

#[test]
fn a_frozen_graph_is_fed_anywhere() -> Result<()> {
    let graph = Graph::import(fixture("frozen.pb"))?;
    let imported = (graph.clone(), Session::new(&graph));
    assert_is(&run(&imported, ["y:0"], &[("x:0", c([2]))])?[0], [[96, 102, 108, 114]]);
    assert_is(
        &run(&imported, ["y:0"], &[("x:0", c([2])), ("w/read:0", c(1))])?[0],
        [[32, 34, 36, 38]],
    );
    assert_fails(Graph::import(fixture("arrays.npz")), ErrorKind::Damaged, "is not a graph");
    Ok(())
}

#[test]
fn a_graph_is_exported_with_its_names_and_its_session_saved() -> Result<()> {
    let (graph, outside) = (Graph::new(), v(2));
    let (x, train) = graph.build(|| {
        let x = tf::placeholder("x", DType::F32, [-1, 2]);
        let layers = [Dense::new(2, 3)?, Dense::new(3, 1)?];
        let y = tf::named("y", layers[1].call(tf::tanh(layers[0].call(&x))) * &outside);
        let (variables, loss) =
            (layers.trainable_variables(), tf::reduce_mean(tf::square(y - 1), ..));
        let sgd = Sgd::new(&variables, 0.1)?.momentum(0.5);
        let train = tf::group(|| sgd.apply(&tf::gradients(&loss, &variables)?))?;
        tf::control_dependencies(&train, || tf::named("trained", loss));
        Ok((x, train))
    })?;
    let ((folder, _guard), session, input) =
        (handover("graph"), Session::new(&graph), c([[1, 2], [3, -4]]));
    session.run(graph.global_variables_initializer(), &[])?;
    graph.export(folder.join("graph.pb")).and(session.save(folder.join("ckpt")))?;
    (0..2).try_for_each(|_| session.run(&train, &[(&x, &input)]))?;
    let expected = session.run(graph.tensor("y:0")?, &[(&x, &input)])?;
    tf::io::write(folder.join("after_two_steps.npz"), &[("x", &input), ("y", &expected)].into())?;

    let copy = Graph::import(folder.join("graph.pb"))?;
    let imported = (copy.clone(), Session::new(&copy));
    imported.1.run(copy.operation("init")?, &[])?;
    imported.1.scope(|| tf::io::read(folder.join("ckpt"))?.assign_partial_to(&copy.variables()))?;
    (0..2).try_for_each(|_| run(&imported, ["trained:0"], &[("x:0", input.clone())]).map(drop))?;
    assert_is(&run(&imported, ["y:0"], &[("x:0", input.clone())])?[0], expected);

    let fresh = Session::new(&graph);
    fresh.restore(folder.join("ckpt"))?;
    assert_is(
        fresh.run(&graph.variables()[2], &[])?,
        CheckpointReader::open(folder.join("ckpt"))?.tensor("kernel_1")?,
    );
    Ok(())
}
