//! TensorFlow's files: checkpoints, SavedModels, graphs, summaries and arrays.

pub mod io;
pub mod raw_ops;
pub mod saved_model;
pub mod summary;

mod checkpoint;
mod convert;
mod export;
mod graph_files;
mod import;
mod info;
mod recognize;

pub use crate::files::RestoreReport;
pub use checkpoint::{Checkpoint, CheckpointManager, CheckpointReader};
pub(crate) use convert::{
    dtype_number, dtype_of, encoded, from_array, from_proto, read_entry, role_numbers, role_of,
    roles_in, shape_of, shape_proto, to_array, to_proto, variable_collection,
};
pub(crate) use export::{Functions, Writer, attr, graph_def};
pub use graph_files::ImportedNode;
#[cfg(feature = "keras")]
pub(crate) use import::apply_op;
pub use import::supported_ops;
pub(crate) use import::{
    Binding, Callable, Capture, CustomGradient, Imported, Library, Network, Port, TableBinding,
    Value,
};
