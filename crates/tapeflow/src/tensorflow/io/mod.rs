//! Named tensors in files: NumPy's `.npy` and `.npz`, safetensors, and checkpoints.
//! They are read from a path, or from a [`Source`] in memory.
//!
//! ```
//! use tapeflow::io::{self, NamedTensors};
//! use tapeflow::layers::Dense;
//!
//! # let folder = tempfile::tempdir().unwrap();
//! # let path = folder.path().join("dense.safetensors");
//! let (trained, fresh) = (Dense::new(3, 2)?, Dense::new(3, 2)?);
//! io::write(&path, &NamedTensors::of(&trained)?)?;
//!
//! let weights = io::read(&path)?;
//! assert_eq!(weights["kernel"].dims()?, [3, 2]);
//! weights.assign_to(&fresh)?;
//! # Ok::<(), tapeflow::Error>(())
//! ```

mod format;

use std::path::Path;

use tapeflow_formats::files;

pub use super::info::TensorInfo;
pub use crate::files::{NamedTensors, Source, ToSource};
pub use format::{Format, Metadata};

use crate::Result;
use crate::files::from_file;

/// Reads a file of the format that its extension names.
pub fn read(source: impl ToSource) -> Result<NamedTensors> {
    let source = source.to_source();
    Format::of(&source).read(source)
}

/// Writes a file of the format that its extension names.
pub fn write(path: impl AsRef<Path>, tensors: &NamedTensors) -> Result<()> {
    Format::of(&path).write(path, tensors)
}

/// Fails unless a file could be written at `path`, which is better known before the work than after
/// it. It leaves nothing behind.
pub fn check_write(path: impl AsRef<Path>) -> Result<()> {
    files::check_write(path.as_ref(), 1).map_err(from_file)
}
