//! Gradients of what is already in a graph.

use super::log::Log;
use crate::engine::error::error;
use crate::engine::graph::Node;
use crate::engine::graph::trace::{under_way, within_graph_of};
use crate::engine::nest::{Leaf, leaves};
use crate::engine::op::{OpRef, Origin};
use crate::engine::ops;
use crate::engine::variable::read_by;
use crate::{GradientTape, Nest, Result, Sources};

/// Adds to a graph the gradient of the sum of `targets` with respect to `sources`. The graph is its
/// own tape, so nothing needs to have been watched. It works in a [`Graph`](crate::Graph) and in a
/// traced function; otherwise it is like [`GradientTape::gradient`].
#[track_caller]
pub fn gradients<S: Sources>(targets: impl Nest, sources: S) -> Result<S::Gradients> {
    let tensors: Vec<_> = leaves(&targets).into_iter().map(Leaf::peek).collect();
    let origin = Origin::caller();
    within_graph_of(&tensors, || {
        let traces = under_way();
        if traces.is_empty() {
            let error = error!(
                InvalidArgument,
                "there is no graph here to differentiate; use a `GradientTape`"
            );
            return Err(error.at("Gradients", [], origin));
        }
        let tape = GradientTape::new();
        tape.stop();
        tape.watch(&sources);
        // Inside a branch or a loop, the path may start outside it.
        for trace in traces {
            trace
                .contents()
                .nodes
                .iter()
                .for_each(|node| record(&mut tape.recorder.log.borrow_mut(), node));
        }
        Origin::scope(Some(origin), || tape.gradient(targets, sources))
    })
}

/// Records `node` as a tape would have when it was added.
fn record(log: &mut Log, node: &Node) {
    let read = read_by(&*node.op, &node.inputs).map(|variable| log.node(variable.id()));
    let record = match read {
        Some(variable) => {
            log.begin(&OpRef::Static(&ops::PassOn::Identity), node.origin, &node.outputs, |_, _| {
                variable
            })
        }
        None if node.op.blocks_gradients() => None,
        None => log.begin(&node.op, node.origin, &node.inputs, |log, input| log.node(input.id())),
    };
    if let Some(record) = record {
        log.finish(record, &node.outputs);
    }
}
