//! The ops of a loop's step that no derivative has reached yet.
//!
//! A part of the state may have no derivative at first, and get one in a later iteration: its last
//! value is not used, or its first is a constant. Every iteration runs the same body, so zeros stand
//! in until then. An op whose slope is infinite would turn those into NaN, where an eager loop skips
//! the op. So what its rule gives is dropped until its first real derivative arrives.

use std::fmt;
use std::sync::Arc;

use super::op::Control;
use crate::engine::graph::{Body, Node};
use crate::engine::op::{Backward, Gradients, Keep, Op, OpRef, Primitive, Several, Upstream};
use crate::engine::tensor::{Id, IdMap};
use crate::{Result, Tensor, TensorSpec, greater_equal, select, zeros};

/// For the first output of each such op, the number of iterations for which it is dormant.
pub(super) struct Dormant(IdMap<u32>);

impl Control {
    /// For derivatives that start at the `seeds` of the step, and go forwards or backwards.
    pub(super) fn dormant(&self, seeds: impl IntoIterator<Item = Id>, is_forward: bool) -> Dormant {
        let step = &self.bodies[0];
        let nodes: Vec<_> = step.nodes.iter().filter(|node| node.passes_gradients()).collect();
        let mut links: Vec<_> =
            nodes.iter().map(|node| (&*node.inputs, &*node.outputs, 0)).collect();
        let state = step.results.chunks(1).zip(step.parameters.chunks(1)).take(self.carried());
        links.extend(state.map(|(result, parameter)| (result, parameter, 1)));
        if !is_forward {
            links.iter_mut().for_each(|(from, to, _)| std::mem::swap(from, to));
            links.reverse();
        }

        // The first iteration in which each tensor has a derivative.
        let mut arrivals: IdMap<u32> = seeds.into_iter().map(|seed| (seed, 0)).collect();
        let earliest = |arrivals: &IdMap<u32>, tensors: &[Tensor]| {
            tensors.iter().filter_map(|x| arrivals.get(&x.id()).copied()).min()
        };
        let mut has_changed = true;
        while std::mem::take(&mut has_changed) {
            for &(from, to, delay) in &links {
                let Some(arrival) = earliest(&arrivals, from) else { continue };
                for x in to.iter().filter(|x| x.carries_gradient()) {
                    let known = arrivals.entry(x.id()).or_insert(u32::MAX);
                    has_changed |= arrival + delay < *known;
                    *known = (arrival + delay).min(*known);
                }
            }
        }
        let wait = |node: &Node| {
            let wait = earliest(&arrivals, if is_forward { &node.inputs } else { &node.outputs })?;
            (wait > 0 && node.has_varying_slope()).then_some((node.outputs.first()?.id(), wait))
        };
        Dormant(nodes.into_iter().filter_map(wait).collect())
    }
}

impl Dormant {
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The `derivative` that the rule of `node` gives, or zeros if it is dormant in `iteration`.
    pub(super) fn mask(&self, node: &Node, iteration: &Tensor, derivative: Tensor) -> Tensor {
        match self.0.get(&node.outputs[0].id()) {
            Some(&wait) => masked(derivative, iteration, wait),
            None => derivative,
        }
    }

    /// `step` for the backward pass of one `iteration`.
    pub(super) fn with_masked_rules(&self, step: &Body, iteration: &Tensor) -> Body {
        let mut nodes = step.nodes.clone();
        for node in &mut nodes {
            if let Some(&wait) = node.outputs.first().and_then(|x| self.0.get(&x.id())) {
                let (op, iteration) = (node.op.clone(), iteration.clone());
                node.op = OpRef::Opaque(Arc::new(Masked { op, iteration, wait }));
            }
        }
        Body::with_effects(&nodes, step.parameters.clone(), step.results.clone())
    }
}

fn masked(derivative: Tensor, iteration: &Tensor, wait: u32) -> Tensor {
    let nothing = zeros([], derivative.dtype());
    select(greater_equal(iteration, wait), derivative, nothing)
}

/// `op`, with gradients of zero until `iteration` reaches `wait`.
struct Masked {
    op: OpRef,
    iteration: Tensor,
    wait: u32,
}

impl Op for Masked {
    fn name(&self) -> &'static str {
        self.op.name()
    }

    fn infer(&self, inputs: &[Tensor]) -> Result<Several<TensorSpec>> {
        self.op.infer(inputs)
    }

    fn run(&self, inputs: &mut [Tensor], outputs: &[TensorSpec]) -> Result<Several<Tensor>> {
        self.op.run(inputs, outputs)
    }

    fn keeps(&self, input: usize) -> Keep {
        self.op.keeps(input)
    }

    fn gradient(&self, op: &Backward, dy: Upstream) -> Result<Gradients> {
        let mask = |gradient| masked(gradient, &self.iteration, self.wait);
        Ok(self.op.gradient(op, dy)?.into_iter().map(|gradient| gradient.map(mask)).collect())
    }
}

impl Primitive for Masked {}

impl fmt::Debug for Masked {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Masked").field(&self.op).finish()
    }
}
