//! Export. Each primitive's `spell` traces it again in simpler ops, until only [`Raw`] ones are
//! left, and the [`Writer`] turns those into nodes.

mod graph;
mod raw;
mod writer;

pub(crate) use graph::graph_def;
pub(crate) use raw::{IntoAttr, Raw, Subgraph, WireType, with_gradient};
pub(crate) use writer::{Functions, Writer};
