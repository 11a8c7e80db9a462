//! The backward pass.

use std::collections::BTreeMap;

use super::log::Log;
use super::records::{Node, Record, Records};
use crate::error::ensure;
use crate::op::{Backward, Origin, Saved, Upstream, apply_static};
use crate::ops::cast::cast_if_needed;
use crate::{DType, Result, Tensor, ops};

/// The ops that lie between some sources and some targets, ready to be run backwards.
///
/// It is apart from the [`Log`] because a persistent tape records its own backward pass.
pub(super) struct Plan {
    /// Every use of a tensor comes after the op that made it, so in reverse each op finds its
    /// outputs' gradients complete.
    records: Records,
    roles: Vec<Role>,
}

#[derive(Clone, Copy, PartialEq)]
enum Role {
    Irrelevant,
    /// Depends on a source.
    Link,
    Source,
}

impl Plan {
    /// Takes the records out of `log`, unless it must `persist`.
    pub(super) fn new(log: &mut Log, targets: &[Node], sources: &[Node], persist: bool) -> Self {
        let mut on_path = log.walk_back(targets.iter().copied(), |_, _| true);
        let mut roles = vec![Role::Irrelevant; log.node_count()];
        sources.iter().for_each(|&source| roles[source] = Role::Source);
        for (record, on_path) in
            log.records.ops.iter().zip(&mut on_path).filter(|(_, reached)| **reached)
        {
            *on_path = log.records.nodes_into(record).any(|input| roles[input] != Role::Irrelevant);
            for role in &mut roles[record.output_nodes()] {
                if *on_path && *role == Role::Irrelevant {
                    *role = Role::Link;
                }
            }
        }

        let records = if persist {
            log.records.selected(&on_path)
        } else {
            std::mem::take(&mut log.records).retain(&on_path)
        };
        Self { records, roles }
    }

    /// Sends `seeds` back, and returns by node the gradients that reach the sources. Saved values
    /// and other gradients are freed as soon as they have been used.
    pub(super) fn run(
        mut self,
        seeds: impl IntoIterator<Item = (Node, Tensor)>,
    ) -> Result<Vec<Option<Tensor>>> {
        let mut sums = Sums { totals: vec![None; self.roles.len()], widened: BTreeMap::new() };
        for (node, seed) in seeds {
            sums.add(node, seed)?;
        }
        let (mut upstream, mut wanted) = (Vec::new(), Vec::new());
        while let Some(record) = self.records.ops.last() {
            upstream.clear();
            for node in record.output_nodes() {
                let total = sums.finish(node);
                upstream.push(if self.roles[node] == Role::Source {
                    total.clone()
                } else {
                    total.take()
                });
            }
            if upstream.iter().any(Option::is_some) {
                let nodes = &self.records.input_nodes[record.inputs.clone()];
                wanted.clear();
                wanted.extend(
                    nodes
                        .iter()
                        .map(|node| node.is_some_and(|node| self.roles[node] != Role::Irrelevant)),
                );
                let op = Backward {
                    inputs: &self.records.inputs[record.inputs.clone()],
                    outputs: &self.records.outputs[record.outputs.clone()],
                    wanted: &wanted,
                };
                let (name, dy) =
                    (record.op.name(), Upstream { gradients: &mut upstream, outputs: op.outputs });
                let origin = record.origin.in_gradient_of(name);
                Origin::scope(Some(origin), || step(record, &op, dy, nodes, &mut sums))
                    .map_err(|error| error.at(name, op.inputs.iter().map(Saved::spec), origin))?;
            }
            self.records.pop();
        }
        self.records.recycle();
        while let Some((&node, _)) = sums.widened.first_key_value() {
            sums.finish(node);
        }
        Ok(sums.totals)
    }
}

/// Runs one op's rule, checks what it gives, and adds that to the sums of the input `nodes`.
#[inline]
fn step(
    record: &Record,
    op: &Backward,
    dy: Upstream,
    nodes: &[Option<Node>],
    sums: &mut Sums,
) -> Result<()> {
    let mut result = record.op.gradient(op, dy);
    let gradients = result.as_mut().map_err(|error| error.clone())?;
    let (given, count) = (gradients.len(), nodes.len());
    let is_complete = given <= count && !op.wanted[given..].contains(&true);
    ensure!(is_complete, InvalidArgument, "the rule gave {given} gradients for {count} inputs");
    for (index, gradient) in gradients.iter_mut().enumerate() {
        if let (true, Some(node), Some(gradient)) =
            (op.wanted[index], nodes[index], gradient.take())
        {
            op.input_spec(index)
                .check_fit(gradient.spec()?, format_args!("the gradient of input {index}"))?;
            sums.add(node, gradient)?;
        }
    }
    Ok(())
}

/// The gradient that has reached each node so far.
struct Sums {
    totals: Vec<Option<Tensor>>,
    /// The half-precision nodes whose totals are kept in `f32`, where a long sum does not stall.
    widened: BTreeMap<Node, DType>,
}

impl Sums {
    #[inline]
    fn add(&mut self, node: Node, term: Tensor) -> Result<()> {
        let total = match self.totals[node].take() {
            None => term,
            Some(sum) if term.dtype().is_half() => {
                self.widened.insert(node, term.dtype());
                apply_static(&ops::AddN, &mut [sum, term].map(|x| cast_if_needed(x, DType::F32)))
            }
            Some(sum) => apply_static(&ops::AddN, &mut [sum, term]),
        };
        self.totals[node].insert(total).check()
    }

    /// The total of a node that will get no more terms.
    #[inline]
    fn finish(&mut self, node: Node) -> &mut Option<Tensor> {
        if !self.widened.is_empty()
            && let Some(dtype) = self.widened.remove(&node)
        {
            self.totals[node] = self.totals[node].take().map(|total| crate::cast(total, dtype));
        }
        &mut self.totals[node]
    }
}
