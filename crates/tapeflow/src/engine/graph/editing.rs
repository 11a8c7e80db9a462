//! Looking through a body, and making other bodies of it.

use super::{Body, Node};
use crate::engine::control::{Control, marked};
use crate::engine::op::{OpRef, Purity, Several, enter};
use crate::engine::tensor::{IdMap, IdSet};
use crate::engine::variable::{read_by, tell_tapes};
use crate::{Result, Tensor};

impl Body {
    /// How many times each tensor is read, by a node or as a result.
    pub(crate) fn uses(&self) -> IdMap<usize> {
        let mut uses = IdMap::default();
        for tensor in self.nodes.iter().flat_map(|node| &*node.inputs).chain(&self.results) {
            *uses.entry(tensor.id()).or_default() += 1;
        }
        uses
    }

    /// The node that makes each tensor.
    pub(crate) fn producers(&self) -> IdMap<&Node> {
        let outputs = |node: &'_ Node| node.outputs.iter().map(Tensor::id).collect::<Several<_>>();
        self.nodes
            .iter()
            .flat_map(|node| outputs(node).into_iter().map(move |id| (id, node)))
            .collect()
    }

    /// Whether any op passes the test. A branch or a loop stands for the ops inside it.
    pub(crate) fn any_node(&self, is_such: &dyn Fn(&Node) -> bool) -> bool {
        self.nodes.iter().any(|node| match node.op.downcast::<Control>() {
            Some(control) => control.bodies().iter().any(|body| body.any_node(is_such)),
            None => is_such(node),
        })
    }

    pub(crate) fn with_results(&self, results: Vec<Tensor>) -> Self {
        Self::with_effects(&self.nodes, self.parameters.clone(), results)
    }

    /// This body, with each use of a key of `replacements` turned into a use of its value. A
    /// parameter that is replaced keeps its place, and is no longer read.
    pub(crate) fn with_replaced(&self, replacements: &IdMap<Tensor>) -> Self {
        let replaced = |x: &Tensor| replacements.get(&x.id()).unwrap_or(x).clone();
        let node = |node: &Node| Node {
            inputs: node.inputs.iter().map(replaced).collect(),
            after: node.after.iter().map(replaced).collect(),
            ..node.clone()
        };
        let parameter = |own: &Tensor| match replacements.contains_key(&own.id()) {
            true => Tensor::unknown(own.spec_unchecked().clone()),
            false => own.clone(),
        };
        Self::with_effects(
            &self.nodes.iter().map(node).collect::<Vec<_>>(),
            self.parameters.iter().map(parameter).collect(),
            self.results.iter().map(replaced).collect(),
        )
    }

    /// This body, reading each variable only once between effects.
    pub(crate) fn with_merged_reads(&self) -> Self {
        let (mut first_reads, mut replacements) = (IdMap::<&Tensor>::default(), IdMap::default());
        for node in &self.nodes {
            if node.op.purity() == Purity::Changes {
                first_reads.clear();
            } else if let (Some(_), [handle]) = (read_by(&*node.op, &node.inputs), &*node.inputs) {
                let first = *first_reads.entry(handle.id()).or_insert(&node.outputs[0]);
                replacements.insert(node.outputs[0].id(), first.clone());
            }
        }
        self.with_replaced(&replacements)
    }

    /// This body, with its branches and loops giving only what it reads. It has no gradient then.
    pub(crate) fn lean(&self) -> Self {
        let (mut nodes, used) = (self.nodes.clone(), self.needed());
        nodes.iter_mut().for_each(|node| node.narrow(|_, x| used.contains(&x.id()), |_| false));
        Self::with_effects(&nodes, self.parameters.clone(), self.results.clone())
    }

    /// The tensors that are read, or waited for.
    pub(super) fn needed(&self) -> IdSet {
        self.nodes.iter().flat_map(Node::needs).chain(&self.results).map(Tensor::id).collect()
    }

    /// Calls `apply` on each node with the values of its inputs, and gives those of the results. The
    /// values may be of any kind. `capture` gives one for a tensor from outside.
    pub(crate) fn interpret<V: Clone>(
        &self,
        arguments: Vec<V>,
        capture: impl Fn(&Tensor) -> V,
        mut apply: impl FnMut(&Node, Vec<V>) -> Result<Vec<V>>,
    ) -> Result<Vec<V>> {
        let mut values: IdMap<V> = self.parameters.iter().map(Tensor::id).zip(arguments).collect();
        let find = |values: &IdMap<V>, tensors: &[Tensor]| {
            tensors
                .iter()
                .map(|x| values.get(&x.id()).cloned().unwrap_or_else(|| capture(x)))
                .collect()
        };
        for node in &self.nodes {
            let outputs = apply(node, find(&values, &node.inputs))?;
            values.extend(node.outputs.iter().map(Tensor::id).zip(outputs));
        }
        Ok(find(&values, &self.results))
    }
}

impl Node {
    /// Sends this node's op through the door with other inputs.
    pub(crate) fn apply(&self, mut inputs: Vec<Tensor>) -> Result<Several<Tensor>> {
        let mut outputs = enter(&self.op, &mut inputs, self.origin)?;
        tell_tapes(&*self.op, &inputs, &mut outputs, self.origin);
        Ok(outputs)
    }

    /// Has a branch or a loop drop the outputs that fail `is_used`, which is also told whether one
    /// was asked for. The inputs that pass `is_constant` go into its bodies.
    pub(crate) fn narrow(
        &mut self,
        is_used: impl Fn(bool, &Tensor) -> bool,
        is_constant: impl Fn(&Tensor) -> bool,
    ) {
        let Some(control) = self.op.downcast::<Control>() else { return };
        let outputs = self.outputs.iter().enumerate();
        let mut used: Vec<_> =
            outputs.map(|(place, x)| is_used(place < control.asked(), x)).collect();
        let constants: Vec<_> = self.inputs.iter().map(|x| is_constant(x).then_some(x)).collect();
        let narrowed = control.narrowed(&mut used, &constants);
        (self.op, self.outputs) = (OpRef::Opaque(narrowed), marked(&self.outputs, &used).into());
    }
}
