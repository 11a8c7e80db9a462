//! A signature that has been traced, from which both views of a model are written.

use crate::engine::graph::Subgraph;

/// Its function takes the inputs and then the variables' handles.
pub(super) struct Traced {
    pub(super) inputs: Vec<String>,
    pub(super) outputs: Vec<String>,
    pub(super) function: Subgraph,
    /// The node of each of those variables in the graph of objects.
    pub(super) bound: Vec<u32>,
}
