//! The gradient of a body is a body. What the first must hand to the second are its *residuals*.
//!
//! They are what a tape would keep: all that the rules of its ops may read. So the same residuals
//! serve every order of derivative, and every choice of targets.

use super::backward::BackwardPlan;
use super::log::Log;
use crate::engine::control::{Control, marked};
use crate::engine::graph::{Body, Node};
use crate::engine::op::{Keep, Saved};
use crate::engine::ops::outline::Outline;
use crate::engine::tensor::{Id, IdMap, IdSet};
use crate::engine::variable::read_by;
use crate::{DynamicShape, Result, Tensor};

pub(crate) struct Residuals {
    /// The tensors whose values are kept.
    values: Vec<Tensor>,
    /// For each tensor whose shape is needed and not known, the node that gives its [`Outline`].
    outlines: Vec<Node>,
    /// Computes again the values that need not be kept.
    recomputed: Body,
    /// The places of the parameters that `recomputed` takes.
    pub(crate) parameters: Vec<usize>,
}

impl Residuals {
    /// What the gradient of `body` for any of `sources` needs, and the body's nodes with those that
    /// this adds. A variable's handle stands for its reads. The `invariants` are computed again.
    pub(crate) fn of(body: &Body, sources: &[Tensor], invariants: &IdSet) -> (Vec<Node>, Self) {
        let active = body.dependents_of(sources.iter().map(Tensor::id));
        let (useful, is_active) = (body.ancestors(), |x: &Tensor| active.contains(&x.id()));
        let is_on_path =
            |node: &&Node| node.outputs.iter().any(|x| is_active(x) && useful.contains(&x.id()));

        let ends = body.parameters.iter().chain(&body.results);
        let (mut kept, mut shaped): (Vec<_>, Vec<_>) =
            (Vec::new(), ends.filter(|x| is_active(x) && x.dtype().is_differentiable()).collect());
        for node in body.nodes.iter().filter(is_on_path) {
            kept.extend(kept_by(node, is_active));
            shaped.extend(node.inputs.iter().chain(&*node.outputs));
        }
        let made = body.nodes.iter().flat_map(|node| &*node.outputs);
        let own: IdSet = body.parameters.iter().chain(made).map(Tensor::id).collect();
        let distinct = |tensors: Vec<&Tensor>| {
            let mut left = own.clone();
            tensors.into_iter().filter(|x| left.remove(&x.id())).cloned().collect::<Vec<_>>()
        };

        let (again, values) =
            distinct(kept).into_iter().partition(|x| invariants.contains(&x.id()));
        let mut recomputed = Body::new(&body.nodes, body.parameters.clone(), again, |_| false);
        let uses = recomputed.uses();
        let is_used = |&place: &usize| uses.contains_key(&body.parameters[place].id());
        let parameters: Vec<_> = (0..body.parameters.len()).filter(is_used).collect();
        recomputed.parameters =
            parameters.iter().map(|&place| body.parameters[place].clone()).collect();

        shaped.retain(|x| x.dims().is_err());
        let outlines: Vec<_> = distinct(shaped).iter().map(Outline::node).collect();
        (interleaved(body, &outlines), Self { values, outlines, recomputed, parameters })
    }

    /// The tensors that the forward body must give, for [`send_back`](Self::send_back).
    pub(crate) fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        self.values.iter().chain(self.outlines.iter().map(|node| &node.outputs[0]))
    }

    /// The sizes of the tensors whose shapes are not known. A loop needs them to undo its padding.
    pub(crate) fn sizes(&self) -> impl Iterator<Item = &Tensor> {
        self.outlines.iter().map(|node| &node.outputs[1])
    }

    /// Which of [`sizes`](Self::sizes) are those of the last axes of each tensor.
    pub(crate) fn sizes_by_tensor(&self) -> IdMap<Id> {
        let both = |node: &Node| {
            [&node.inputs[0], &node.outputs[0]].map(|x| (x.id(), node.outputs[1].id()))
        };
        self.outlines.iter().flat_map(both).collect()
    }

    /// Zeros like the parameter `x`, given what stands for the [`tensors`](Self::tensors).
    pub(crate) fn zeros_like(&self, x: &Tensor, kept: &[Tensor]) -> Tensor {
        let shape = match self.outlines.iter().position(|node| node.inputs[0].id() == x.id()) {
            Some(place) => Outline::shape(&kept[self.values.len() + place]),
            None => DynamicShape::from(&x.spec_unchecked().shape),
        };
        crate::zeros(shape, x.dtype())
    }

    /// Applies the backward pass of `body`, and gives the gradient that reaches each of `sources`.
    ///
    /// `arguments` stand for the `parameters`, and `kept` for the [`tensors`](Self::tensors). Each
    /// of `seeds` is a gradient that a tensor of the body starts with.
    pub(crate) fn send_back(
        &self,
        body: &Body,
        arguments: impl IntoIterator<Item = Tensor>,
        kept: impl IntoIterator<Item = Tensor>,
        seeds: impl IntoIterator<Item = (Id, Tensor)>,
        sources: &[Id],
    ) -> Result<Vec<Option<Tensor>>> {
        let (mut saved, mut kept) = (IdMap::default(), kept.into_iter());
        let values: Vec<_> = kept.by_ref().take(self.values.len()).collect();
        for (node, outline) in self.outlines.iter().zip(kept) {
            let spec = node.inputs[0].spec_unchecked().clone();
            saved.insert(node.inputs[0].id(), Saved::Outline(Box::new((spec, outline))));
        }
        let again = self.recomputed.replay(arguments.into_iter().collect())?;
        let values =
            self.values.iter().zip(values).chain(self.recomputed.results.iter().zip(again));
        saved.extend(values.map(|(own, value)| (own.id(), Saved::Value(value))));

        let mut log = Log::default();
        let sources = sources.iter().map(|&source| log.watch(source)).collect();
        body.nodes.iter().for_each(|node| log.record(node, Tensor::id));
        let parameters: IdSet = body.parameters.iter().map(Tensor::id).collect();
        for own in log.records.inputs.iter_mut().chain(&mut log.records.outputs) {
            let Saved::Value(x) = own else { continue };
            if x.as_symbol().is_some() || parameters.contains(&x.id()) {
                *own = saved
                    .get(&x.id())
                    .cloned()
                    .unwrap_or_else(|| Saved::Spec(x.spec_unchecked().clone()));
            }
        }
        let seeds = seeds.into_iter().filter_map(|(id, seed)| Some((log.node(id)?, seed)));
        let (targets, seeds) = seeds.unzip();
        BackwardPlan::new(&mut log, targets, sources, false).run(seeds)
    }
}

/// The inputs and outputs of `node` that its rule reads, for the inputs that are active.
fn kept_by(node: &Node, is_active: impl Fn(&Tensor) -> bool) -> Vec<&Tensor> {
    if let Some(control) = node.op.downcast::<Control>() {
        return control.kept(&node.inputs, &node.outputs);
    }
    if node.op.blocks_gradients() {
        return Vec::new();
    }
    let is_followed = |x: &Tensor| is_active(x) && x.dtype().is_differentiable();
    let active = (0..node.inputs.len()).filter(|&input| is_followed(&node.inputs[input]));
    let keep = active.fold(Keep::NOTHING, |keep, input| keep | node.op.keeps(input));
    let inputs = node.inputs.iter().zip((0..).map(Keep::input));
    let outputs = node.outputs.iter().zip((0..).map(Keep::output));
    inputs.chain(outputs).filter(|&(_, own)| keep.contains(own)).map(|(x, _)| x).collect()
}

/// The nodes of `body`, with each of `outlines` as early as it can be. A later one would keep its
/// tensor alive, and so stop an op from overwriting it.
fn interleaved(body: &Body, outlines: &[Node]) -> Vec<Node> {
    let outlines: IdMap<_> = outlines.iter().map(|node| (node.inputs[0].id(), node)).collect();
    let of = |tensors: &[Tensor]| {
        tensors
            .iter()
            .filter_map(|x| outlines.get(&x.id()))
            .map(|&node| node.clone())
            .collect::<Vec<_>>()
    };
    let mut nodes = of(&body.parameters);
    for node in &body.nodes {
        nodes.push(node.clone());
        nodes.extend(
            of(&node.outputs).into_iter().map(|outline| Node { origin: node.origin, ..outline }),
        );
    }
    nodes
}

impl Tensor {
    /// Whether this may have a gradient, or is a variable's handle.
    pub(crate) fn carries_gradient(&self) -> bool {
        self.dtype().is_differentiable() || self.is_opaque()
    }
}

impl Body {
    /// `sources`, and the tensors whose gradients could reach one of them.
    pub(crate) fn dependents_of(&self, sources: impl IntoIterator<Item = Id>) -> IdSet {
        let mut active: IdSet = sources.into_iter().collect();
        for node in self.nodes.iter().filter(|node| node.passes_gradients()) {
            let is_followed = |x: &Tensor| active.contains(&x.id());
            if !node.differentiable_inputs().any(is_followed) {
                continue;
            }
            let outputs = match node.op.downcast::<Control>() {
                Some(control) => {
                    let is_source = |&input: &usize| {
                        is_followed(&node.inputs[input])
                            && node.inputs[input].dtype().is_differentiable()
                    };
                    let inputs: Vec<_> = (0..node.inputs.len()).filter(is_source).collect();
                    marked(&node.outputs, &control.dependents_of(&inputs))
                }
                None => node.outputs.to_vec(),
            };
            active.extend(outputs.iter().filter(|x| x.carries_gradient()).map(Tensor::id));
        }
        active
    }

    /// The tensors that the gradients of the results could reach.
    pub(super) fn ancestors(&self) -> IdSet {
        let mut useful: IdSet =
            self.results.iter().filter(|x| x.carries_gradient()).map(Tensor::id).collect();
        for node in self.nodes.iter().rev().filter(|node| node.passes_gradients()) {
            if node.outputs.iter().any(|x| useful.contains(&x.id())) {
                useful.extend(node.differentiable_inputs().map(Tensor::id));
            }
        }
        useful
    }
}

impl Node {
    pub(crate) fn passes_gradients(&self) -> bool {
        !self.op.blocks_gradients() || read_by(&*self.op, &self.inputs).is_some()
    }

    /// Whether the op's rule does more than move its gradient and scale it by a fixed number.
    pub(crate) fn has_varying_slope(&self) -> bool {
        !self.op.has_linear_rules()
            || kept_by(self, |_| true).iter().any(|x| x.dtype().is_differentiable())
    }

    /// The inputs to which this op may send a gradient. A read sends it to the handle.
    fn differentiable_inputs(&self) -> impl Iterator<Item = &Tensor> {
        let is_read = read_by(&*self.op, &self.inputs).is_some();
        self.inputs
            .iter()
            .filter(move |x| if is_read { x.is_opaque() } else { x.dtype().is_differentiable() })
    }
}
