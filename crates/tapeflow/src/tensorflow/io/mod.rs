//! Named tensors in files: NumPy's `.npy` and `.npz`, safetensors, and checkpoints.
//! They are read from a path, or from a [`Source`] in memory. Also the ops that decode and encode
//! images.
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
pub use crate::data::decode::bytes::decode_base64;
pub use crate::data::decode::images::{decode_image, encode_jpeg, encode_png};
pub use crate::files::{NamedTensors, Source, ToSource};
pub use format::{Format, Metadata};

use crate::files::from_file;
use crate::{Result, Tensor};

/// Reads a file of the format that its extension names.
pub fn read(source: impl ToSource) -> Result<NamedTensors> {
    let source = source.to_source();
    Format::of(&source).read(source)
}

/// The bytes of a file, as a scalar string, which is what the ops that decode take.
pub fn read_file(source: impl ToSource) -> Result<Tensor> {
    let bytes = Tensor::of_string(&source.to_source().0.read().map_err(from_file)?);
    bytes.check().map(|()| bytes)
}

/// Writes `contents` to a file, which appears whole or not at all.
pub fn write_file(path: impl AsRef<Path>, contents: &[u8]) -> Result<()> {
    files::write_bytes(path.as_ref(), contents).map_err(from_file)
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
