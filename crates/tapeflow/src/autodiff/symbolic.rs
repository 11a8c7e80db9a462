//! Gradients of what is already in a graph.

use super::log::Log;
use crate::error::error;
use crate::graph::trace::{current, graph_of};
use crate::nest::{Leaf, leaves};
use crate::op::OpRef;
use crate::variable::read_by;
use crate::{GradientTape, Nest, Result, Sources, ops};

/// Adds to a graph the gradient of the sum of `targets` with respect to `sources`. The graph is its
/// own tape, so nothing needs to have been watched. It works in a [`Graph`](crate::Graph) and in a
/// traced function; otherwise it is like [`GradientTape::gradient`].
#[track_caller]
pub fn gradients<S: Sources>(targets: impl Nest, sources: S) -> Result<S::Gradients> {
    let tensors: Vec<_> = leaves(&targets).into_iter().map(Leaf::peek).collect();
    let Some(trace) = current().or(graph_of(&tensors).ok().flatten()) else {
        return Err(error!(
            InvalidArgument,
            "there is no graph here to differentiate; use a `GradientTape`"
        )
        .here("Gradients"));
    };
    let tape = GradientTape::new();
    tape.stop();
    tape.watch(&sources);
    let mut log = tape.recorder.log.borrow_mut();
    for node in &trace.contents().nodes {
        let read = read_by(&*node.op, &node.inputs).map(|variable| log.node(variable.id()));
        let record = match read {
            Some(variable) => log.begin(
                &OpRef::Static(&ops::PassOn::Identity),
                node.origin,
                &node.outputs,
                |_, _| variable,
            ),
            None if node.op.blocks_gradients() => None,
            None => log.begin(&node.op, node.origin, &node.inputs, |log: &Log, input| {
                log.node(input.id())
            }),
        };
        record.into_iter().for_each(|record| log.finish(record, &node.outputs));
    }
    drop(log);
    if current().is_some() {
        tape.gradient(targets, sources)
    } else {
        trace.enter(|| tape.gradient(targets, sources))
    }
}
