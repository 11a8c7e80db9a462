//! What one tape has seen.

use std::collections::BinaryHeap;

use super::records::{Node, Record, Records};
use crate::engine::control::Control;
use crate::engine::graph;
use crate::engine::op::{Keep, OpRef, Origin, Saved};
use crate::engine::ops::PassOn;
use crate::engine::tensor::{Id, IdMap};
use crate::engine::variable::read_by;
use crate::{Error, Tensor, Variable};

/// The initial capacity of a path, which is enough for a small model's step. It does not grow with
/// the tape, since a long tape may be asked for only a few records.
const USUAL_PATH: usize = 64;

/// The ops that a tape has recorded, which are those that depend on something watched.
#[derive(Default)]
pub(super) struct Log {
    nodes: IdMap<Node>,
    /// For each node, the record that made it, unless it was watched.
    producers: Vec<Option<usize>>,
    pub(super) records: Records,
    pub(super) variables: Vec<Variable>,
    /// The first error of a call that had no way to return it, such as watching a failed tensor.
    pub(super) bad_watch: Option<Error>,
}

impl Log {
    /// An empty log, with as much room as this thread's last one had.
    pub(super) fn new() -> Self {
        let records = Records::recycled();
        let room = records.outputs.capacity();
        let nodes = IdMap::with_capacity_and_hasher(room, Default::default());
        Self { nodes, producers: Vec::with_capacity(room), records, ..Self::default() }
    }

    #[inline]
    pub(super) fn node(&self, id: Id) -> Option<Node> {
        self.nodes.get(&id).copied()
    }

    pub(super) fn nodes_where(&self, is_chosen: impl Fn(Id) -> bool) -> impl Iterator<Item = Node> {
        self.nodes.iter().filter(move |(id, _)| is_chosen(**id)).map(|(_, &node)| node)
    }

    pub(super) fn node_count(&self) -> usize {
        self.producers.len()
    }

    pub(super) fn watch(&mut self, id: Id) -> Node {
        *self.nodes.entry(id).or_insert_with(|| {
            self.producers.push(None);
            self.producers.len() - 1
        })
    }

    pub(super) fn alias(&mut self, id: Id, node: Node) {
        self.nodes.insert(id, node);
    }

    pub(super) fn watch_variable(&mut self, variable: &Variable) -> Node {
        let known = self.node_count();
        let node = self.watch(variable.id());
        if node == known {
            self.variables.push(variable.clone());
        }
        node
    }

    /// Starts the record of an op that is about to run, if `node` finds any of its inputs, and
    /// returns its number.
    #[inline]
    pub(super) fn begin(
        &mut self,
        op: &OpRef,
        origin: Origin,
        inputs: &[Tensor],
        node: impl Fn(&Self, &Tensor) -> Option<Node>,
    ) -> Option<usize> {
        let (first, mut keep) = (self.records.inputs.len(), None);
        for (index, input) in inputs.iter().enumerate() {
            let node = node(self, input);
            if node.is_some() {
                keep = Some(keep.unwrap_or(Keep::NOTHING) | op.keeps(index));
            }
            self.records.input_nodes.push(node);
        }
        let Some(keep) = keep else {
            self.records.input_nodes.truncate(first);
            return None;
        };
        for (index, input) in inputs.iter().enumerate() {
            Saved::push(&mut self.records.inputs, input, keep.contains(Keep::input(index)));
        }
        let inputs = first..first + inputs.len();
        self.records.ops.push(Record {
            op: op.clone(),
            origin,
            inputs,
            outputs: 0..0,
            first_output: 0,
            keep,
        });
        Some(self.records.ops.len() - 1)
    }

    /// Completes a record, or withdraws it if none of `outputs` can carry a gradient.
    #[inline]
    pub(super) fn finish(&mut self, number: usize, outputs: &[Tensor]) {
        let Records { ops, inputs, input_nodes, outputs: saved } = &mut self.records;
        let is_last = number + 1 == ops.len();
        let Some(record) = ops.get_mut(number) else { return };
        if outputs.iter().any(|output| output.dtype().is_differentiable()) {
            record.outputs = saved.len()..saved.len() + outputs.len();
            record.first_output = self.producers.len();
            let control =
                (!record.op.is_built_in()).then(|| record.op.downcast::<Control>()).flatten();
            let depends = control.map(|control| {
                let followed = input_nodes[record.inputs.clone()].iter().enumerate();
                control.dependents_of(
                    &followed.filter_map(|(input, node)| node.map(|_| input)).collect::<Vec<_>>(),
                )
            });
            for (index, output) in outputs.iter().enumerate() {
                if output.dtype().is_differentiable()
                    && depends.as_ref().is_none_or(|own| own[index])
                {
                    self.nodes.insert(output.id(), self.producers.len());
                    output.marks().follow();
                }
                self.producers.push(Some(number));
                Saved::push(saved, output, record.keep.contains(Keep::output(index)));
            }
        } else if is_last {
            // A record that is not the last cannot be removed: its kernel has applied ops of its
            // own. It stays, and no node leads to it.
            inputs.truncate(record.inputs.start);
            input_nodes.truncate(record.inputs.start);
            ops.truncate(number);
        }
    }

    /// Records `node` as a tape would have when it was added. `identify` gives the identity under
    /// which the variable of a handle is watched.
    pub(super) fn record(&mut self, node: &graph::Node, identify: impl Fn(&Tensor) -> Id) {
        let record = match read_by(&*node.op, &node.inputs) {
            Some(_) => {
                let variable = self.node(identify(&node.inputs[0]));
                self.begin(&OpRef::Static(&PassOn::Identity), node.origin, &node.outputs, |_, _| {
                    variable
                })
            }
            None if node.op.blocks_gradients() => None,
            None => self.begin(&node.op, node.origin, &node.inputs, |log, input| {
                log.node(input.id()).filter(|_| !input.is_opaque())
            }),
        };
        if let Some(record) = record {
            self.finish(record, &node.outputs);
        }
    }

    /// The numbers of the records that `nodes` depend on, in order. The walk continues past a node
    /// only if `enter(node, has_record)` is true. The cost does not depend on the rest of the tape,
    /// which may be long and be queried often.
    pub(super) fn records_behind(
        &self,
        nodes: impl IntoIterator<Item = Node>,
        mut enter: impl FnMut(Node, bool) -> bool,
    ) -> Vec<usize> {
        let mut producer = |node: Node| {
            let producer = self.producers[node];
            enter(node, producer.is_some()).then_some(producer).flatten()
        };
        // A record comes after all that it depends on, so its duplicates leave the heap together.
        let mut open: BinaryHeap<_> = nodes.into_iter().filter_map(&mut producer).collect();
        let mut found = Vec::with_capacity(self.records.ops.len().min(USUAL_PATH));
        while let Some(record) = open.pop() {
            if found.last() != Some(&record) {
                found.push(record);
                let inputs = self.records.followed_inputs(&self.records.ops[record]);
                inputs.filter_map(&mut producer).for_each(|earlier| open.push(earlier));
            }
        }
        found.reverse();
        found
    }
}
