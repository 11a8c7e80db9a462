//! What the proof knows of one tensor.

use crate::Tensor;

/// How a tensor depends on the batch.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(in crate::tensorflow::import) enum Kind {
    /// It is the same for every batch.
    Shared,
    /// It is known here, and depends on the number of rows.
    Counted,
    /// Along `axis` it has `runs` runs, in each of which every row has an equal part, in order.
    Rows { axis: usize, runs: usize },
}

/// A tensor of the body: its value, or else its spec, for each number of rows.
#[derive(Clone)]
pub(super) struct Probe {
    pub(super) kind: Kind,
    pub(super) tensors: Vec<Tensor>,
}

impl Probe {
    pub(super) fn axis(&self) -> Option<usize> {
        if let Kind::Rows { axis, .. } = self.kind { Some(axis) } else { None }
    }

    /// Its value, if that is known and is the same for every batch.
    pub(super) fn constant(&self) -> Option<&Tensor> {
        Some(&self.tensors[0]).filter(|tensor| self.kind == Kind::Shared && tensor.has_value())
    }
}
