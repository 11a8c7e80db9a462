//! Finding the logits behind a model's probabilities.
//!
//! A probability that has rounded to 0 or 1 has no gradient, just where the model is most wrong. So
//! a cross-entropy is computed from the logits, as Keras computes it.

use crate::engine::graph::Node;
use crate::engine::op::enter;
use crate::{Result, Tensor};

/// What makes a model's output, apart from ops that only reshape, pick or convert it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum LastLayer {
    /// A softmax along the last axis.
    Softmax,
    /// A sigmoid.
    Sigmoid,
    /// A layer with a bias and no activation, whose outputs may be any numbers.
    Linear,
    /// Anything else, or what cannot be traced.
    Other,
}

impl LastLayer {
    /// That of `output`, which `nodes` compute.
    pub(super) fn of(nodes: &[Node], output: &Tensor) -> Self {
        Ending::of(nodes, output).map_or(Self::Other, |ending| ending.layer)
    }

    /// The logits, if `output` is being traced and comes from this activation.
    pub(super) fn logits(self, output: &Tensor) -> Result<Option<Tensor>> {
        let trace = output.as_symbol().and_then(|symbol| symbol.trace.upgrade());
        let ending = trace.and_then(|trace| Ending::of(&trace.contents().nodes, output));
        let is_activation = matches!(self, Self::Softmax | Self::Sigmoid);
        let Some(ending) = ending.filter(|ending| is_activation && ending.layer == self) else {
            return Ok(None);
        };
        let apply = |logits: Tensor, node: &Node| {
            let mut inputs = node.inputs.clone();
            inputs[0] = logits;
            Ok(enter(&node.op, &mut inputs, node.origin)?[0].clone())
        };
        ending.afterwards.iter().rev().try_fold(ending.input, apply).map(Some)
    }
}

/// The last layer, what it takes, and the ops that follow it, the last first.
struct Ending {
    layer: LastLayer,
    input: Tensor,
    afterwards: Vec<Node>,
}

impl Ending {
    fn of(nodes: &[Node], output: &Tensor) -> Option<Self> {
        let (node, afterwards) = source(nodes, output)?;
        let (layer, input) = match node.op.name() {
            "Softmax" => (LastLayer::Softmax, node.inputs[0].clone()),
            "Sigmoid" => (LastLayer::Sigmoid, node.inputs[0].clone()),
            "Add" if node.inputs.iter().any(|term| is_variable(nodes, term)) => {
                (LastLayer::Linear, node.outputs[0].clone())
            }
            _ => (LastLayer::Softmax, written_out_softmax(nodes, node)?),
        };
        let commutes = layer != LastLayer::Softmax || afterwards.iter().all(keeps_last_axis);
        commutes.then_some(Self { layer, input, afterwards })
    }
}

fn maker<'a>(nodes: &'a [Node], tensor: &Tensor) -> Option<&'a Node> {
    nodes.iter().rfind(|node| node.outputs.iter().any(|output| output.id() == tensor.id()))
}

/// The node that computes the elements of `tensor`, and the later ones that only hand them on.
fn source<'a>(nodes: &'a [Node], tensor: &Tensor) -> Option<(&'a Node, Vec<Node>)> {
    let (mut node, mut afterwards) = (maker(nodes, tensor)?, Vec::new());
    while matches!(
        node.op.name(),
        "Identity" | "EnsureShape" | "Require" | "Reshape" | "Transpose" | "Slice" | "Cast"
    ) && node.inputs[0].dtype().is_floating()
    {
        afterwards.push(node.clone());
        node = maker(nodes, &node.inputs[0])?;
    }
    Some((node, afterwards))
}

fn is_variable(nodes: &[Node], tensor: &Tensor) -> bool {
    source(nodes, tensor).is_some_and(|(node, _)| node.op.name() == "ReadVariable")
}

/// Whether the last axis of the node's output is the whole last axis of its input.
fn keeps_last_axis(node: &Node) -> bool {
    let (input, output) = (&node.inputs[0], &node.outputs[0]);
    let (Ok(from @ [.., _]), Ok(to @ [.., _])) = (input.dims(), output.dims()) else {
        return false;
    };
    let is_same_axis = || {
        let cuts = node.op.cuts(&node.inputs, std::slice::from_ref(output.spec_unchecked()));
        let last = [from, to].map(|dims| Some(dims.len() - 1));
        cuts.iter().flatten().any(|cut| [cut.inputs[0], cut.outputs[0]] == last)
    };
    from.last() == to.last() && (!matches!(node.op.name(), "Transpose" | "Slice") || is_same_axis())
}

/// The `z` of `exp(z) / sum(exp(z))` along the last axis, as older versions of Keras write the
/// softmax of a sequence or an image.
fn written_out_softmax(nodes: &[Node], quotient: &Node) -> Option<Tensor> {
    let ("Div", [powers, total]) = (quotient.op.name(), &quotient.inputs[..]) else {
        return None;
    };
    let (exp, sum) = (maker(nodes, powers)?, maker(nodes, total)?);
    let (_, leading) = powers.dims().ok()?.split_last()?;
    let is_softmax = [exp.op.name(), sum.op.name()] == ["Exp", "Sum"]
        && sum.inputs[0].id() == powers.id()
        && total.dims().ok()? == [leading, &[1]].concat();
    is_softmax.then(|| exp.inputs[0].clone())
}
