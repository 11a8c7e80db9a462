//! Export. Each primitive's `export` traces it again in simpler ops, until only
//! [`Raw`](crate::engine::graph::Raw) ones are left, and the [`Writer`] turns those into nodes.

mod attributes;
mod graph;
mod writer;

pub(crate) use attributes::attr;
pub(crate) use graph::graph_def;
pub(crate) use writer::{Functions, Writer};
