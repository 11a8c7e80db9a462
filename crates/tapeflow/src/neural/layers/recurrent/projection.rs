//! The product of an input or a state with the weights of a cell's gates.

use crate::{Tensor, concat, matmul, split};

/// A kernel whose columns are those of some gates, with what dropout keeps of its input. The same is
/// kept at every step.
pub(super) enum Projection {
    Whole {
        kernel: Tensor,
        kept: Option<Tensor>,
    },
    /// Each gate has a dropout of its own.
    ByGate(Vec<Projection>),
}

impl Projection {
    /// `kept` has no factors, those for all gates, or those for each gate.
    pub(super) fn new(kernel: Tensor, mut kept: Vec<Tensor>) -> Self {
        if kept.len() <= 1 {
            return Self::Whole { kernel, kept: kept.pop() };
        }
        let gates = split(kernel, kept.len(), 1).into_iter().zip(kept);
        Self::ByGate(gates.map(|(kernel, kept)| Self::new(kernel, vec![kept])).collect())
    }

    pub(super) fn of(&self, x: &Tensor) -> Tensor {
        match self {
            Self::Whole { kernel, kept: None } => matmul(x, kernel),
            Self::Whole { kernel, kept: Some(kept) } => matmul(x * kept, kernel),
            Self::ByGate(gates) => concat(gates.iter().map(|gate| gate.of(x)), -1),
        }
    }

    /// The projection of each of the `count` gates.
    pub(super) fn into_gates(self, count: usize) -> Vec<Self> {
        match self {
            Self::Whole { kernel, kept } => {
                let gate = |kernel| Self::Whole { kernel, kept: kept.clone() };
                split(kernel, count, 1).into_iter().map(gate).collect()
            }
            Self::ByGate(gates) => gates,
        }
    }
}
