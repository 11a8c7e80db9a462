//! Import. A graph is interpreted in terms of our public ops, so the same code computes a model's
//! values, shows them to a tape, or adds them to a trace.
//!
//! A [`Network`] is a graph's nodes. A [`Plan`](plan::Plan) is those that some fetches need, in
//! order, and nothing is lowered or refused until a plan needs it. The tables in `ops` lower each
//! node.

mod batches;
mod bindings;
mod call;
mod callable;
mod carry;
mod flow;
mod gradients;
mod graph;
mod library;
mod limits;
mod list;
mod network;
mod ops;
mod plan;
mod planner;
mod rows;
mod scopes;
mod table;
mod value;

pub(crate) use bindings::Binding;
pub(crate) use callable::Callable;
pub(crate) use gradients::{Capture, CustomGradient};
pub(crate) use graph::Imported;
pub(crate) use library::Library;
pub(crate) use network::{Network, Port};
pub(super) use ops::output_name;
pub use ops::supported_ops;
pub(crate) use value::Value;
