//! The backward pass.

use std::collections::BTreeMap;

use tapeflow_kernels::FlushDenormals;

use super::log::Log;
use super::records::{Node, Record, Records};
use crate::engine::control::Control;
use crate::engine::op::{Backward, Gradients, Indexing, Origin, Saved, Upstream, apply_static};
use crate::engine::ops;
use crate::engine::ops::cast::cast_if_needed;
use crate::engine::ops::reshape::Reshape;
use crate::{DType, Result, Tensor, reshape};

/// The ops that lie between some sources and some targets, ready to be run backwards.
///
/// It is separate from the [`Log`] because a persistent tape records its own backward pass.
pub(super) struct BackwardPlan {
    /// The ops in the order of recording. Every use of a tensor comes after the op that made it, so
    /// in reverse order each op finds its outputs' gradients complete.
    records: Records,
    roles: Vec<Role>,
    targets: Vec<Node>,
    sources: Vec<Node>,
}

#[derive(Clone, Copy, PartialEq)]
enum Role {
    Irrelevant,
    /// Depends on a source.
    Link,
    Source,
}

impl BackwardPlan {
    /// Moves the records out of `log`, or copies them if the log must `persist`.
    pub(super) fn new(
        log: &mut Log,
        targets: Vec<Node>,
        sources: Vec<Node>,
        persist: bool,
    ) -> Self {
        // Nothing that came before the first source can depend on one.
        let first = sources.iter().copied().min().unwrap_or(Node::MAX);
        let path = log.records_behind(targets.iter().copied(), |node, _| node > first);
        if persist {
            let (records, mut new) = log.records.excerpt(&path);
            let mut ends = [targets, sources];
            ends.iter_mut().flatten().for_each(|node| *node = new.of(*node));
            return Self::of_records(records, new.count, ends, || true);
        }
        let (mut path, mut number) = (path.into_iter().peekable(), 0);
        let is_on_path = || {
            number += 1;
            path.next_if_eq(&(number - 1)).is_some()
        };
        let records = std::mem::take(&mut log.records);
        Self::of_records(records, log.node_count(), [targets, sources], is_on_path)
    }

    /// Keeps the records that depend on a source and lead to a target. `is_on_path` is called once
    /// for each record, in order, and says whether it leads to a target.
    fn of_records(
        mut records: Records,
        node_count: usize,
        [targets, sources]: [Vec<Node>; 2],
        mut is_on_path: impl FnMut() -> bool,
    ) -> Self {
        let mut roles = vec![Role::Irrelevant; node_count];
        sources.iter().for_each(|&source| roles[source] = Role::Source);
        records.retain(|record, inputs| {
            let is_link = is_on_path()
                && inputs.iter().flatten().any(|&input| roles[input] != Role::Irrelevant);
            for role in &mut roles[record.output_nodes()] {
                if is_link && *role == Role::Irrelevant {
                    *role = Role::Link;
                }
            }
            is_link
        });
        Self { records, roles, targets, sources }
    }

    /// Sends back a seed for each target, and returns the gradient that reaches each source. Saved
    /// values and other gradients are freed as soon as they have been used.
    pub(super) fn run(mut self, seeds: Vec<Tensor>) -> Result<Vec<Option<Tensor>>> {
        let mut sums = Sums { totals: vec![None; self.roles.len()], widened: BTreeMap::new() };
        for (&node, seed) in self.targets.iter().zip(seeds) {
            sums.add(node, seed)?;
        }
        let (mut upstream, mut wanted) = (Vec::new(), Vec::new());
        let mut flush = None;
        while let Some(record) = self.records.ops.last() {
            // Switching the processor for each kernel costs as much as a small one. A user's rule
            // still runs with the setting of its caller.
            if record.op.is_built_in() != flush.is_some() {
                flush = record.op.is_built_in().then(FlushDenormals::begin);
            }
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
                let rule = || match record.op.as_indexing() {
                    Some(indexing) => {
                        self.apply_indexing_rule(record, indexing, &op, dy, nodes, &mut sums)
                    }
                    None => {
                        match (!record.op.is_built_in()).then(|| record.op.downcast()).flatten() {
                            Some(control) => apply_control_rule(control, &op, dy, nodes, &mut sums),
                            None => apply_rule(record, &op, dy, nodes, &mut sums),
                        }
                    }
                };
                Origin::scope(Some(origin), rule)
                    .map_err(|error| error.at(name, op.inputs.iter().map(Saved::spec), origin))?;
            }
            self.records.pop();
        }
        self.records.recycle();
        Ok(self.sources.iter().map(|&source| sums.finish(source).clone()).collect())
    }

    /// As [`apply_rule`], for an op that picks a part of its input. Once that input has a running
    /// sum, the gradient is added to just that part of the sum.
    fn apply_indexing_rule(
        &self,
        record: &Record,
        indexing: &dyn Indexing,
        op: &Backward,
        dy: Upstream,
        nodes: &[Option<Node>],
        sums: &mut Sums,
    ) -> Result<()> {
        let Some(input) = nodes[0] else { return Ok(()) };
        let (whole, reshaped) = self.behind_views(input);
        let Some(sum) = sums.take_widened(whole) else {
            apply_rule(record, op, dy, nodes, sums)?;
            // Move the sum behind the views, where the next part will look for it.
            return match (sums.finish(input).take(), reshaped) {
                (None, _) => Ok(()),
                (Some(sum), None) => sums.add(whole, sum),
                (Some(sum), Some(original)) => sums.add(whole, reshape(sum, original.shape())),
            };
        };
        let dy = cast_if_needed(dy.first(), sum.dtype());
        let sum = match reshaped {
            None => indexing.add_to_part(op, sum, dy),
            Some(original) => reshape(
                indexing.add_to_part(op, reshape(sum, op.input_shape(0)), dy),
                original.shape(),
            ),
        };
        sums.totals[whole].insert(sum).check()
    }

    /// Follows `node` back through reshapes and identities, such as the reads of a variable.
    /// Returns the node that it reaches, and that node's saved tensor if there was a reshape on the
    /// way.
    fn behind_views(&self, mut node: Node) -> (Node, Option<&Saved>) {
        let mut reshaped = None;
        while self.roles[node] != Role::Source
            && let Some(view) = self.records.producer_of(node)
            && let Some(input) = self.records.input_nodes[view.inputs.start]
        {
            if view.op.downcast::<Reshape>().is_some() {
                reshaped = Some(&self.records.inputs[view.inputs.start]);
            } else if view.op.downcast() != Some(&ops::PassOn::Identity) {
                break;
            }
            node = input;
        }
        (node, reshaped)
    }
}

/// Runs one op's rule, checks what it gives, and adds that to the sums of the input `nodes`.
#[inline(always)]
fn apply_rule(
    record: &Record,
    op: &Backward,
    dy: Upstream,
    nodes: &[Option<Node>],
    sums: &mut Sums,
) -> Result<()> {
    let mut result = record.op.gradient(op, dy);
    let gradients = result.as_mut().map_err(|error| error.clone())?;
    add_gradients(gradients, op, nodes, sums)
}

#[inline(always)]
fn add_gradients(
    gradients: &mut Gradients,
    op: &Backward,
    nodes: &[Option<Node>],
    sums: &mut Sums,
) -> Result<()> {
    op.check(gradients)?;
    for (gradient, node) in gradients.iter_mut().zip(nodes) {
        if let Some((gradient, node)) = gradient.take().zip(*node) {
            sums.add(node, gradient)?;
        }
    }
    Ok(())
}

/// As [`apply_rule`], for a branch or a loop, which takes over the sums that its inputs have so far.
fn apply_control_rule(
    control: &Control,
    op: &Backward,
    dy: Upstream,
    nodes: &[Option<Node>],
    sums: &mut Sums,
) -> Result<()> {
    let sum = |(input, node): (usize, &Option<Node>)| {
        let is_taken = op.wants(input)
            && control.adds_to_sum_of(input)
            && !op.input_spec(input).dtype.is_half();
        sums.totals[node.filter(|_| is_taken)?].take()
    };
    let taken = nodes.iter().enumerate().map(sum).collect();
    add_gradients(&mut control.gradients_onto(op, dy, taken)?, op, nodes, sums)
}

/// The gradient that has reached each node so far.
struct Sums {
    totals: Vec<Option<Tensor>>,
    /// The half-precision nodes, with their dtypes, whose totals are kept in `f32`. In half
    /// precision, a long sum would stop growing.
    widened: BTreeMap<Node, DType>,
}

impl Sums {
    #[inline]
    fn add(&mut self, node: Node, term: Tensor) -> Result<()> {
        let total = match self.take_widened(node) {
            None => term,
            Some(sum) if term.dtype().is_half() => {
                apply_static(&ops::AddN, &mut [sum, crate::cast(term, DType::F32)])
            }
            Some(sum) => apply_static(&ops::AddN, &mut [sum, term]),
        };
        self.totals[node].insert(total).check()
    }

    /// Takes out the total of a node, to add to it.
    #[inline]
    fn take_widened(&mut self, node: Node) -> Option<Tensor> {
        let sum = self.totals[node].take()?;
        if !sum.dtype().is_half() {
            return Some(sum);
        }
        self.widened.insert(node, sum.dtype());
        Some(crate::cast(sum, DType::F32))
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
