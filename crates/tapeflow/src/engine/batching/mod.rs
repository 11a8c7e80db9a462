//! Batching: computing a body for many examples at once, with one op where it has one for each.
//!
//! Each primitive has its rule beside it. The axis of the examples is always the first.

mod diagonal;
mod map;
mod plan;
mod rewrite;

pub(crate) use diagonal::{responses, unit_vector};
pub use map::{map_fn, vectorized_map};
pub(crate) use rewrite::Rewriter;
