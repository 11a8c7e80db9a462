//! Splits a body into the chains that can overwrite its parameters, and all that comes before.

use std::collections::BTreeMap;

use tapeflow_kernels::map::Source;

use super::overwrite::{Overwrite, kernel_of};
use crate::Tensor;
use crate::engine::graph::passes::{OptLevel, optimize};
use crate::engine::graph::program::Program;
use crate::engine::graph::{Body, Node};
use crate::engine::tensor::{Id, IdMap, IdSet};

/// A specialized body, whose results are the new values of its first parameters.
pub(super) struct Split {
    /// Gives the *prepared* values, which are all that the chains read besides their targets. If
    /// one of them is another chain's target, that is then shared, and so is copied before it is
    /// written.
    pub(super) first: Program,
    /// The parameters that `first` takes.
    pub(super) arguments: Vec<usize>,
    pub(super) chains: Vec<Overwrite>,
    /// Each parameter whose new value is a prepared one, and the number of that.
    pub(super) replacements: Vec<(usize, usize)>,
}

/// Tensors, each listed once.
#[derive(Default)]
struct Listed {
    tensors: Vec<Tensor>,
    places: IdMap<usize>,
}

impl Listed {
    fn place_of(&mut self, x: &Tensor) -> usize {
        *self.places.entry(x.id()).or_insert_with(|| {
            self.tensors.push(x.clone());
            self.tensors.len() - 1
        })
    }
}

impl Split {
    pub(super) fn new(body: &Body, level: OptLevel) -> Self {
        let (last, early) = last_nodes(body);
        let mut prepared = Listed::default();
        let (mut target_of, mut replacements) = (IdMap::default(), Vec::new());
        let made_last: IdSet = last.iter().map(|node| node.outputs[0].id()).collect();
        for (index, (new, old)) in body.results.iter().zip(&body.parameters).enumerate() {
            if made_last.contains(&new.id()) {
                target_of.insert(new.id(), index);
            } else if new.id() != old.id() {
                replacements.push((index, prepared.place_of(new)));
            }
        }
        let chain = |nodes: Vec<&Node>| chain(&nodes, &body.parameters, &target_of, &mut prepared);
        let chains = connected(last).map(chain).collect();

        let used = early.iter().flat_map(|node| &*node.inputs).chain(&prepared.tensors);
        let used: IdSet = used.map(Tensor::id).collect();
        let parameters = body.parameters.iter().cloned().enumerate();
        let (arguments, parameters) = parameters.filter(|(_, x)| used.contains(&x.id())).unzip();
        let first = optimize(Body::with_effects(&early, parameters, prepared.tensors), level);
        Self { first: Program::schedule(&first), arguments, chains, replacements }
    }
}

fn is_alike(x: &Tensor, y: &Tensor) -> bool {
    x.spec_unchecked().shape == y.spec_unchecked().shape
}

/// The element-wise nodes whose values only such nodes of their own shape need, and the others.
/// Scalars are among the others, so what all variables share is computed once.
fn last_nodes(body: &Body) -> (Vec<&Node>, Vec<Node>) {
    let (mut needed_early, mut results) = (IdSet::default(), IdSet::default());
    for (new, old) in body.results.iter().zip(&body.parameters) {
        if !results.insert(new.id()) || new.spec_unchecked() != old.spec_unchecked() {
            needed_early.insert(new.id());
        }
    }
    let (mut last, mut early) = (Vec::new(), Vec::new());
    for node in body.nodes.iter().rev() {
        let is_last = kernel_of(node).is_some() && {
            let (result, len) = (&node.outputs[0], |x: &Tensor| x.spec_unchecked().shape.len());
            result.spec_unchecked().shape.rank() > 0
                && !needed_early.contains(&result.id())
                && node.inputs.iter().all(|x| is_alike(x, result) || len(x) == Some(1))
        };
        let inputs = node.inputs.iter().filter(|x| !(is_last && is_alike(x, &node.outputs[0])));
        needed_early.extend(inputs.map(Tensor::id));
        if is_last { last.push(node) } else { early.push(node.clone()) }
    }
    last.reverse();
    early.reverse();
    (last, early)
}

/// `nodes` in groups that share no array, each in its order.
fn connected(nodes: Vec<&Node>) -> impl Iterator<Item = Vec<&Node>> {
    let mut parents = IdMap::<Id>::default();
    let root = |parents: &IdMap<Id>, x: &Tensor| {
        let ancestors = std::iter::successors(Some(x.id()), |id| parents.get(id).copied());
        ancestors.last().unwrap_or(x.id())
    };
    for node in &nodes {
        for input in node.inputs.iter().filter(|x| is_alike(x, &node.outputs[0])) {
            let (own, other) = (root(&parents, &node.outputs[0]), root(&parents, input));
            parents.extend((own != other).then_some((own, other)));
        }
    }
    let (mut firsts, mut groups) = (IdMap::default(), BTreeMap::<_, Vec<_>>::new());
    for (index, node) in nodes.into_iter().enumerate() {
        let first = *firsts.entry(root(&parents, &node.outputs[0])).or_insert(index);
        groups.entry(first).or_default().push(node);
    }
    groups.into_values()
}

/// The chain of `nodes`. `target_of` has the parameter that each result overwrites.
fn chain(
    nodes: &[&Node],
    parameters: &[Tensor],
    target_of: &IdMap<usize>,
    prepared: &mut Listed,
) -> Overwrite {
    let target = |node: &&Node| target_of.get(&node.outputs[0].id()).copied();
    let mut targets: Vec<_> = nodes.iter().filter_map(target).collect();
    targets.sort_unstable();
    let mut operands = Listed::default();
    targets.iter().for_each(|&index| _ = operands.place_of(&parameters[index]));

    let link_of: IdMap<_> = nodes.iter().map(|node| node.outputs[0].id()).zip(0..).collect();
    let mut source = |x: &Tensor| match link_of.get(&x.id()) {
        Some(&link) => Source::Link(link),
        None => Source::Operand(operands.place_of(x)),
    };
    let link = |node: &&Node| {
        let own = target(node).and_then(|index| targets.binary_search(&index).ok());
        (node.inputs.iter().map(&mut source).collect(), own)
    };
    let wiring = nodes.iter().map(link).collect();
    let reads = operands.tensors[targets.len()..].iter().map(|x| prepared.place_of(x)).collect();
    Overwrite::new(nodes, wiring, &operands.tensors, targets, reads)
}
