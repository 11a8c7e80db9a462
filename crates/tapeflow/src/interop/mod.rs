//! TensorFlow's graphs, in and out: import lowers its ops to ours, and export spells ours in its.

mod convert;
mod export;
mod import;

pub(crate) use convert::{
    dtype_number, dtype_of, encoded, from_array, from_proto, read_entry, role_numbers, role_of,
    roles_in, shape_of, shape_proto, to_array, to_proto, variable_collection,
};
pub(crate) use export::{
    Functions, IntoAttr, Raw, Subgraph, WireType, Writer, graph_def, with_gradient,
};
pub use import::supported_ops;
pub(crate) use import::{
    Binding, Callable, Capture, CustomGradient, Imported, Library, Network, Port, Value,
};
