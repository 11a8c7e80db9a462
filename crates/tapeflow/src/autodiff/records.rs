//! Recorded ops, with as much of their inputs and outputs as their gradient rules need.

use std::cell::Cell;
use std::ops::Range;

use crate::op::{Keep, OpRef, Origin, Saved};

/// A tensor or a variable that a tape follows. Nodes are numbered as they appear.
pub(super) type Node = usize;

/// One op.
#[derive(Clone)]
pub(super) struct Record {
    pub(super) op: OpRef,
    pub(super) origin: Origin,
    /// Its places in [`Records::inputs`] and [`Records::input_nodes`].
    pub(super) inputs: Range<usize>,
    /// Its places in [`Records::outputs`].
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

/// The most entries that a list may have room for, to be kept for the next tape.
const MOST_RECYCLED: usize = 1 << 14;

thread_local! {
    /// Empty lists from an earlier tape. Fresh ones would be faulted in again at every step.
    static SPARE: Cell<Option<Records>> = const { Cell::new(None) };
}

impl Records {
    pub(super) fn recycled() -> Self {
        SPARE.try_with(Cell::take).ok().flatten().unwrap_or_default()
    }

    pub(super) fn recycle(mut self) {
        if self.inputs.capacity().max(self.outputs.capacity()) <= MOST_RECYCLED {
            self.ops.clear();
            self.inputs.clear();
            self.input_nodes.clear();
            self.outputs.clear();
            let _ = SPARE.try_with(|spare| spare.set(Some(self)));
        }
    }

    pub(super) fn nodes_into(&self, record: &Record) -> impl Iterator<Item = Node> {
        self.input_nodes[record.inputs.clone()].iter().flatten().copied()
    }

    /// A copy of the records that `kept` marks.
    pub(super) fn selected(&self, kept: &[bool]) -> Self {
        let mut copy = Self::recycled();
        for (record, _) in self.ops.iter().zip(kept).filter(|(_, kept)| **kept) {
            let (inputs, outputs) = (copy.inputs.len(), copy.outputs.len());
            copy.inputs.extend_from_slice(&self.inputs[record.inputs.clone()]);
            copy.input_nodes.extend_from_slice(&self.input_nodes[record.inputs.clone()]);
            copy.outputs.extend_from_slice(&self.outputs[record.outputs.clone()]);
            let (inputs, outputs) = (inputs..copy.inputs.len(), outputs..copy.outputs.len());
            copy.ops.push(Record { inputs, outputs, ..record.clone() });
        }
        copy
    }

    /// Keeps the records that `kept` marks, and frees what the others saved.
    pub(super) fn retain(mut self, kept: &[bool]) -> Self {
        let mut kept = kept.iter();
        self.ops.retain(|record| {
            let is_kept = kept.next() == Some(&true);
            if !is_kept {
                self.inputs[record.inputs.clone()].fill(Saved::NOTHING);
                self.outputs[record.outputs.clone()].fill(Saved::NOTHING);
            }
            is_kept
        });
        self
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
