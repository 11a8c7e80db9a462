//! Named tensors in files: NumPy's `.npy` and `.npz`, safetensors, and checkpoints.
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

mod foreign;
mod format;
mod info;
mod named;

use std::path::Path;

use tapeflow_formats::files;

pub(crate) use foreign::{refuse_foreign, refuse_keras};
pub use format::{Format, Metadata};
pub use info::TensorInfo;
pub use named::NamedTensors;

use crate::Result;
use crate::error::from_file;

/// Reads a file of the format that its extension names.
pub fn read(path: impl AsRef<Path>) -> Result<NamedTensors> {
    Format::of(&path).read(path)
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

fn extension(path: &Path) -> String {
    path.extension().unwrap_or_default().to_string_lossy().to_lowercase()
}
