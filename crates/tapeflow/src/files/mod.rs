//! What the readers and writers of files share: those of records in `data`, and those of models,
//! checkpoints and arrays in `tensorflow`.

mod assign;
mod error;
mod named;
mod source;
mod trace;

pub use assign::RestoreReport;
pub(crate) use assign::{Assignments, VALUE_SUFFIX, assign, by_name};
pub(crate) use error::from_file;
pub use named::NamedTensors;
pub use source::{Source, ToSource};
