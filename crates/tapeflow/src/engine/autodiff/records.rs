//! Recorded ops, with as much of their inputs and outputs as their gradient rules need.

use std::cell::Cell;
use std::collections::HashMap;
use std::hash::BuildHasherDefault;
use std::ops::Range;

use crate::engine::op::{Keep, OpRef, Origin, Saved};
use crate::engine::tensor::IdHasher;

/// A tensor or a variable that a tape follows. Nodes are numbered as they appear.
pub(super) type Node = usize;

type NodeMap<V> = HashMap<Node, V, BuildHasherDefault<IdHasher>>;

/// New numbers for some of a tape's nodes, with no gaps between them.
#[derive(Default)]
pub(super) struct Renumbering {
    numbers: NodeMap<Node>,
    pub(super) count: usize,
}

impl Renumbering {
    pub(super) fn of(&mut self, node: Node) -> Node {
        *self.numbers.entry(node).or_insert_with(|| {
            self.count += 1;
            self.count - 1
        })
    }
}

/// One op.
#[derive(Clone)]
pub(super) struct Record {
    pub(super) op: OpRef,
    pub(super) origin: Origin,
    /// The op's range in [`Records::inputs`] and [`Records::input_nodes`].
    pub(super) inputs: Range<usize>,
    /// The op's range in [`Records::outputs`].
    pub(super) outputs: Range<usize>,
    pub(super) first_output: Node,
    pub(super) keep: Keep,
}

impl Record {
    pub(super) fn output_nodes(&self) -> Range<Node> {
        self.first_output..self.first_output + self.outputs.len()
    }
}

/// Ops in the order in which they ran. The lists are flat, so that recording allocates nothing.
#[derive(Default)]
pub(super) struct Records {
    pub(super) ops: Vec<Record>,
    pub(super) inputs: Vec<Saved>,
    /// The node of each input that the tape follows.
    pub(super) input_nodes: Vec<Option<Node>>,
    pub(super) outputs: Vec<Saved>,
}

/// Lists with a larger capacity than this are freed, and not kept for the next tape.
const MAX_RECYCLED: usize = 1 << 14;

thread_local! {
    /// Empty lists from an earlier tape. Fresh ones would be faulted in again at every step.
    static SPARE: Cell<Option<Records>> = const { Cell::new(None) };
}

impl Records {
    pub(super) fn recycled() -> Self {
        SPARE.try_with(Cell::take).ok().flatten().unwrap_or_default()
    }

    pub(super) fn recycle(mut self) {
        if self.inputs.capacity().max(self.outputs.capacity()) <= MAX_RECYCLED {
            self.ops.clear();
            self.inputs.clear();
            self.input_nodes.clear();
            self.outputs.clear();
            let _ = SPARE.try_with(|spare| spare.set(Some(self)));
        }
    }

    pub(super) fn followed_inputs(&self, record: &Record) -> impl Iterator<Item = Node> {
        self.input_nodes[record.inputs.clone()].iter().flatten().copied()
    }

    /// The record that produced `node`. The search is binary, so it can miss a record whose outputs
    /// were numbered out of order.
    pub(super) fn producer_of(&self, node: Node) -> Option<&Record> {
        let later = self.ops.partition_point(|record| record.first_output <= node);
        self.ops[..later].last().filter(|record| record.output_nodes().contains(&node))
    }

    /// A copy of the `chosen` records, with their nodes renumbered.
    pub(super) fn excerpt(&self, chosen: &[usize]) -> (Self, Renumbering) {
        let (mut copy, mut new) = (Self::recycled(), Renumbering::default());
        new.numbers.reserve(chosen.len());
        for record in chosen.iter().map(|&number| &self.ops[number]) {
            let (inputs, outputs) = (copy.inputs.len(), copy.outputs.len());
            let nodes = &self.input_nodes[record.inputs.clone()];
            copy.input_nodes.extend(nodes.iter().map(|node| node.map(|node| new.of(node))));
            copy.inputs.extend_from_slice(&self.inputs[record.inputs.clone()]);
            copy.outputs.extend_from_slice(&self.outputs[record.outputs.clone()]);

            let first_output = new.count;
            new.numbers.extend(record.output_nodes().zip(first_output..));
            new.count += record.outputs.len();
            let (inputs, outputs) = (inputs..copy.inputs.len(), outputs..copy.outputs.len());
            copy.ops.push(Record { inputs, outputs, first_output, ..record.clone() });
        }
        (copy, new)
    }

    /// Keeps the records for which `keep(record, input_nodes)` is true, and frees what the others
    /// saved.
    pub(super) fn retain(&mut self, mut keep: impl FnMut(&Record, &[Option<Node>]) -> bool) {
        self.ops.retain(|record| {
            let is_kept = keep(record, &self.input_nodes[record.inputs.clone()]);
            if !is_kept {
                self.inputs[record.inputs.clone()].fill(Saved::NOTHING);
                self.outputs[record.outputs.clone()].fill(Saved::NOTHING);
            }
            is_kept
        });
    }

    /// Frees the last record and what it saved.
    #[inline]
    pub(super) fn pop(&mut self) {
        if let Some(record) = self.ops.last() {
            self.inputs.truncate(record.inputs.start);
            self.outputs.truncate(record.outputs.start);
            self.ops.truncate(self.ops.len() - 1);
        }
    }
}
