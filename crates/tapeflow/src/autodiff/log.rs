//! What one tape has seen.

use smallvec::SmallVec;

use crate::op::{Keep, OpRef, Origin, Saved};
use crate::tensor::{Id, IdMap};
use crate::{Error, Tensor, Variable};

/// A tensor or a variable that the tape follows. Nodes are numbered as they appear.
pub(super) type Node = usize;

/// One op, with as much of its inputs and outputs as its gradient rule needs.
#[derive(Clone)]
pub(super) struct Record {
    pub(super) op: OpRef,
    pub(super) origin: Origin,
    /// The node of each input that the tape follows.
    pub(super) inputs: SmallVec<[Option<Node>; 2]>,
    /// The outputs are this node and those after it.
    pub(super) first_output: Node,
    /// The inputs, and then the outputs.
    pub(super) saved: SmallVec<[Saved; 3]>,
    keep: Keep,
}

impl Record {
    /// A record that has yet to be given its outputs. `nodes` are those of `inputs`.
    #[inline]
    pub(super) fn begin(
        op: &OpRef,
        origin: Origin,
        inputs: &[Tensor],
        nodes: SmallVec<[Option<Node>; 2]>,
    ) -> Self {
        let followed = nodes.iter().enumerate().filter(|(_, node)| node.is_some());
        let keep = followed.fold(Keep::NOTHING, |keep, (index, _)| keep | op.keeps(index));
        let mut saved = SmallVec::new();
        for (index, input) in inputs.iter().enumerate() {
            saved.push(Saved::new(input, keep.contains(Keep::input(index))));
        }
        Self { op: op.clone(), origin, inputs: nodes, first_output: 0, saved, keep }
    }

    pub(super) fn outputs(&self) -> std::ops::Range<Node> {
        self.first_output..self.first_output + self.saved.len() - self.inputs.len()
    }
}

/// The ops that depend on something watched, in the order in which they ran.
#[derive(Default)]
pub(super) struct Log {
    nodes: IdMap<Node>,
    /// For each node, the record that made it, unless it was watched.
    producers: Vec<Option<usize>>,
    pub(super) records: Vec<Record>,
    pub(super) variables: Vec<Variable>,
    /// The error of the first failed tensor that was watched.
    pub(super) bad_watch: Option<Error>,
}

impl Log {
    #[inline]
    pub(super) fn node(&self, id: Id) -> Option<Node> {
        self.nodes.get(&id).copied()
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

    pub(super) fn watch_variable(&mut self, variable: &Variable) -> Node {
        let known = self.node_count();
        let node = self.watch(variable.id());
        if node == known {
            self.variables.push(variable.clone());
        }
        node
    }

    #[inline]
    pub(super) fn append(&mut self, mut record: Record, outputs: &[Tensor]) {
        record.first_output = self.node_count();
        for (index, output) in outputs.iter().enumerate() {
            if output.dtype().is_differentiable() {
                self.nodes.insert(output.id(), self.node_count());
            }
            self.producers.push(Some(self.records.len()));
            record.saved.push(Saved::new(output, record.keep.contains(Keep::output(index))));
        }
        self.records.push(record);
    }

    /// Marks the records that `nodes` depend on. The walk goes behind a node only if `enter`, which
    /// is told whether the node has a record, says so.
    pub(super) fn walk_back(
        &self,
        nodes: impl IntoIterator<Item = Node>,
        mut enter: impl FnMut(Node, bool) -> bool,
    ) -> Vec<bool> {
        let mut reached = vec![false; self.records.len()];
        let mut stack: Vec<Node> = nodes.into_iter().collect();
        while let Some(node) = stack.pop() {
            let producer = self.producers[node];
            if enter(node, producer.is_some())
                && let Some(record) = producer
                && !std::mem::replace(&mut reached[record], true)
            {
                stack.extend(self.records[record].inputs.iter().flatten());
            }
        }
        reached
    }
}
