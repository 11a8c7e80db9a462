//! The backward pass.

use smallvec::SmallVec;

use super::log::{Log, Node, Record};
use crate::error::ensure;
use crate::op::{Backward, Gradients, Origin, Upstream, apply_static};
use crate::{Result, Tensor, ops};

/// The ops that lie between some sources and some targets, ready to be run backwards.
///
/// It is apart from the [`Log`] because a persistent tape records its own backward pass.
pub(super) struct Plan {
    /// In the order in which they ran. Every use of a tensor comes after the op that made it, so in
    /// reverse each op finds its outputs' gradients complete.
    records: Vec<Record>,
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
            log.records.iter().zip(&mut on_path).filter(|(_, reached)| **reached)
        {
            *on_path =
                record.inputs.iter().flatten().any(|&input| roles[input] != Role::Irrelevant);
            for role in &mut roles[record.outputs()] {
                if *on_path && *role == Role::Irrelevant {
                    *role = Role::Link;
                }
            }
        }

        let mut on_path = on_path.into_iter();
        let records = if persist {
            log.records.iter().filter(|_| on_path.next() == Some(true)).cloned().collect()
        } else {
            log.records.retain(|_| on_path.next() == Some(true));
            std::mem::take(&mut log.records)
        };
        Self { records, roles }
    }

    /// Sends `seeds` back, and returns by node the gradients that reach the sources. Saved values
    /// and other gradients are freed as soon as they have been used.
    pub(super) fn run(
        mut self,
        seeds: impl IntoIterator<Item = (Node, Tensor)>,
    ) -> Result<Vec<Option<Tensor>>> {
        let mut sums = vec![None; self.roles.len()];
        for (node, seed) in seeds {
            accumulate(&mut sums[node], seed)?;
        }
        while let Some(record) = self.records.last() {
            let upstream: Gradients = record
                .outputs()
                .map(|node| {
                    if self.roles[node] == Role::Source {
                        sums[node].clone()
                    } else {
                        sums[node].take()
                    }
                })
                .collect();
            if upstream.iter().any(Option::is_some) {
                let (name, inputs) = (record.op.name(), &record.saved[..record.inputs.len()]);
                let origin = record.origin.in_gradient_of(name);
                Origin::scope(Some(origin), || self.step(record, upstream, &mut sums)).map_err(
                    |error| error.at(name, inputs.iter().map(|input| input.spec()), origin),
                )?;
            }
            self.records.truncate(self.records.len() - 1);
        }
        Ok(sums)
    }

    fn step(
        &self,
        record: &Record,
        gradients: Gradients,
        sums: &mut [Option<Tensor>],
    ) -> Result<()> {
        let (inputs, outputs) = record.saved.split_at(record.inputs.len());
        let leads_to_source =
            |node: &Option<Node>| node.is_some_and(|node| self.roles[node] != Role::Irrelevant);
        let wanted: SmallVec<[bool; 8]> = record.inputs.iter().map(leads_to_source).collect();

        let op = Backward { inputs, outputs, wanted: &wanted };
        let mut gradients = record.op.gradient(&op, Upstream { gradients, outputs })?;

        let (given, count) = (gradients.len(), inputs.len());
        let is_complete = given <= count && !wanted[given..].contains(&true);
        ensure!(is_complete, InvalidArgument, "the rule gave {given} gradients for {count} inputs");
        for (index, gradient) in gradients.iter_mut().enumerate() {
            if let (true, Some(node), Some(gradient)) =
                (wanted[index], record.inputs[index], gradient.take())
            {
                inputs[index]
                    .spec()
                    .check_fit(gradient.spec()?, format_args!("the gradient of input {index}"))?;
                accumulate(&mut sums[node], gradient)?;
            }
        }
        Ok(())
    }
}

#[inline]
fn accumulate(sum: &mut Option<Tensor>, term: Tensor) -> Result<()> {
    let total = match sum.take() {
        Some(sum) => apply_static(&ops::AddN, &mut [sum, term]),
        None => term,
    };
    sum.insert(total).check()
}
