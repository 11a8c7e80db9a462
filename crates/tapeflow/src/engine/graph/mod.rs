//! Graphs: recording ops in place of running them, and running them later.
//!
//! A graph is the list of the ops that went through the door, in order, joined by their tensors'
//! identities. Traced functions, the bodies of branches and loops, and sessions all use this one
//! form.

mod argument;
mod body;
mod building;
mod dependence;
mod editing;
mod effects;
mod function;
mod hoisting;
mod listing;
mod lru;
mod passes;
mod penalties;
mod placeholder;
mod program;
mod raw;
mod retracing;
mod session;
mod structure;
pub(crate) mod trace;
mod transaction;

pub(crate) use argument::by_value;
pub use argument::{Argument, Takes};
pub(crate) use body::{Body, Node, Parameter};
pub(crate) use building::naming;
pub use building::{Graph, name_scope, named};
pub use effects::{Operation, control_dependencies, group};
pub(crate) use effects::{apply_effect, gather, initializing, require_group, token, with_effects};
pub(crate) use function::runs_eagerly;
pub use function::{Function, executing_eagerly, function, run_functions_eagerly};
pub(crate) use hoisting::Hoisted;
pub(crate) use lru::LruCache;
pub(crate) use passes::OptLevel;
pub use passes::without_passes;
pub(crate) use penalties::{Penalties, add_penalty, collecting_penalties};
pub use placeholder::{placeholder, placeholder_with_default};
pub(crate) use program::Program;
pub(crate) use raw::{Attribute, GradientFunction, Raw, Subgraph, WireType, with_gradient};
pub use retracing::set_retracing_notes;
pub(crate) use session::session_variable;
pub use session::{Session, SessionOptions};
pub use structure::Traceable;
pub(crate) use structure::{flatten, layout, refill};
pub(crate) use transaction::{Formula, Overwrite, Transaction, Values};
