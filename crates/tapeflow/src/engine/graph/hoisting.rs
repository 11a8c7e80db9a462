//! Taking out of a loop's body what is the same in every iteration.

use super::passes::{OptLevel, specialize};
use super::{Body, Node};
use crate::engine::ops::broadcast::BroadcastTo;
use crate::engine::tensor::IdSet;
use crate::{Tensor, TensorSpec};

/// A body in two parts.
pub(crate) struct Hoisted {
    /// Takes the parameters that do not vary.
    pub(crate) invariant: Body,
    /// Takes those that do, and then the results of `invariant`.
    pub(crate) varying: Body,
}

impl Hoisted {
    /// Splits `body` for arguments of `specs`, of which the first `varying` vary.
    pub(crate) fn new(body: &Body, specs: &[TensorSpec], varying: usize, level: OptLevel) -> Self {
        let body = if level == OptLevel::None { body.lean() } else { specialize(body, specs) };
        let (own, steady) = body.parameters.split_at(varying);
        let invariants = body.invariants(varying);
        // A broadcast costs nothing in the chain that reads it, so it stays beside that.
        let stays = |node: &&Node| {
            level == OptLevel::None
                || !invariants.contains(&node.outputs[0].id())
                || node.op.downcast::<BroadcastTo>().is_some()
        };
        let nodes: Vec<_> = body.nodes.iter().filter(stays).cloned().collect();
        let rest = Body::with_effects(&nodes, own.to_vec(), body.results.clone());
        let mut crossing = rest.captures();
        crossing.retain(|x| invariants.contains(&x.id()));
        Self {
            varying: rest.with_extra_parameters(&crossing),
            invariant: Body::new(&body.nodes, steady.to_vec(), crossing, |_| false),
        }
    }
}

impl Body {
    /// The parameters from number `varying` on, and all that pure ops compute from them alone.
    pub(crate) fn invariants(&self, varying: usize) -> IdSet {
        let (own, steady) = self.parameters.split_at(varying);
        let mut changing: IdSet = own.iter().map(Tensor::id).collect();
        let mut invariants: IdSet = steady.iter().map(Tensor::id).collect();
        for node in &self.nodes {
            let changes = !node.op.is_pure_built_in()
                || node.inputs.iter().any(|x| changing.contains(&x.id()));
            let set = if changes { &mut changing } else { &mut invariants };
            set.extend(node.outputs.iter().map(Tensor::id));
        }
        invariants
    }
}
