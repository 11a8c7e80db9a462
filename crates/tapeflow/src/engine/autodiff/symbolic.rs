//! Gradients of what is already in a graph.

use crate::engine::error::error;
use crate::engine::graph::trace::{under_way, within_graph_of};
use crate::engine::nest::{Leaf, leaves};
use crate::engine::op::Origin;
use crate::{GradientTape, Nest, Result, Sources, Tensor, Variable};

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
        let identify =
            |handle: &Tensor| Variable::of_handle(handle).map_or(handle.id(), Variable::id);
        for trace in traces {
            let log = &mut tape.recorder.log.borrow_mut();
            trace.contents().nodes.iter().for_each(|node| log.record(node, identify));
        }
        Origin::scope(Some(origin), || tape.gradient(targets, sources))
    })
}
