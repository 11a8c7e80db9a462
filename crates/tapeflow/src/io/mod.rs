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

mod info;
mod named;

use std::collections::BTreeMap;
use std::io::BufReader;
use std::path::Path;

use tapeflow_formats::{Array, files, npy, npz, safetensors};

pub use info::TensorInfo;
pub use named::NamedTensors;

use crate::checkpoint::{OBJECT_GRAPH, graph_of_keys, write_entries};
use crate::error::{bail, ensure, from_file};
use crate::interop::{from_array, to_array};
use crate::{CheckpointReader, Result};

/// A way to store named tensors.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Format {
    /// One NumPy array, which is named as its file is. It is read in any order of axes and of
    /// bytes. NumPy has no bfloat16, so that is written as the float32 of the same value.
    Npy,
    /// An archive of those, which is read compressed or not.
    Npz,
    /// Hugging Face's format, which has no strings and no `Complex128`.
    Safetensors,
    /// TensorFlow's format, by its keys. The graph of objects is not read, and is written anew from
    /// the keys, so a shared variable keeps only its first path.
    Checkpoint,
}

/// Reads a file of the format that its extension names.
pub fn read(path: impl AsRef<Path>) -> Result<NamedTensors> {
    Format::of(&path).read(path)
}

/// Writes a file of the format that its extension names.
pub fn write(path: impl AsRef<Path>, tensors: &NamedTensors) -> Result<()> {
    Format::of(&path).write(path, tensors)
}

fn extension(path: &Path) -> String {
    path.extension().unwrap_or_default().to_string_lossy().to_lowercase()
}

impl Format {
    /// The format that the extension of `path` names. A checkpoint's prefix may have any other.
    pub fn of(path: impl AsRef<Path>) -> Self {
        match &*extension(path.as_ref()) {
            "npy" => Self::Npy,
            "npz" => Self::Npz,
            "safetensors" => Self::Safetensors,
            _ => Self::Checkpoint,
        }
    }

    /// Reads all the tensors of a file.
    pub fn read(self, path: impl AsRef<Path>) -> Result<NamedTensors> {
        self.read_some(path, |_| true)
    }

    /// Reads the tensors of a file whose names are wanted.
    pub fn read_some(
        self,
        path: impl AsRef<Path>,
        is_wanted: impl Fn(&str) -> bool,
    ) -> Result<NamedTensors> {
        let path = path.as_ref();
        let file = || files::open(path).map(BufReader::new).map_err(from_file);
        let here = |error: tapeflow_formats::Error| from_file(error.in_file(path));
        let tensor = |array: tapeflow_formats::Result<(String, Array)>| {
            array.map_err(here).and_then(|(name, array)| Ok((name, from_array(array)?)))
        };
        let is_kept =
            |read: &Result<(String, _)>| !matches!(read, Ok((name, _)) if !is_wanted(name));
        match self {
            Self::Npy => {
                let name = path.file_stem().unwrap_or_default().to_string_lossy().into_owned();
                [tensor(npy::read(file()?).map(|array| (name, array)))]
                    .into_iter()
                    .filter(is_kept)
                    .collect()
            }
            Self::Npz => npz::read(file()?).map_err(here)?.map(tensor).filter(is_kept).collect(),
            Self::Safetensors => {
                safetensors::read(file()?).map_err(here)?.map(tensor).filter(is_kept).collect()
            }
            Self::Checkpoint => {
                let reader = CheckpointReader::open(path)?;
                reader
                    .keys()
                    .filter(|key| *key != OBJECT_GRAPH && is_wanted(key))
                    .map(|key| Ok((key, reader.tensor(key)?)))
                    .collect()
            }
        }
    }

    /// Writes a file, in place of any that is there. If that fails, nothing has changed.
    pub fn write(self, path: impl AsRef<Path>, tensors: &NamedTensors) -> Result<()> {
        let path = path.as_ref();
        let arrays = || {
            tensors
                .iter()
                .map(|(name, tensor)| Ok((name, to_array(tensor)?)))
                .collect::<Result<Vec<_>>>()
        };
        let written = match self {
            Self::Npy => {
                let arrays = arrays()?;
                ensure!(
                    arrays.len() == 1,
                    InvalidArgument,
                    "an npy file holds one array, not {}",
                    arrays.len()
                );
                files::write(path, |out| npy::write(out, &arrays[0].1))
            }
            Self::Npz => {
                arrays().map(|arrays| files::write(path, |out| npz::write(out, &arrays)))?
            }
            Self::Safetensors => {
                arrays().map(|arrays| files::write(path, |out| safetensors::write(out, &arrays)))?
            }
            Self::Checkpoint => {
                refuse_keras(path)?;
                let mut entries: BTreeMap<_, _> =
                    graph_of_keys(tensors.names()).transpose()?.into_iter().collect();
                entries.extend(tensors.clone());
                return write_entries(path, &entries, &BTreeMap::new());
            }
        };
        written.map_err(from_file)
    }
}

/// Fails, saying what to do, if `path` is named as one of Keras's own files.
pub(crate) fn refuse_keras(path: &Path) -> Result<()> {
    if matches!(&*extension(path), "keras" | "h5" | "hdf5") {
        bail!(
            Unsupported,
            "Keras's own format holds no graph, and is not supported\n  Export {path:?} as a \
             SavedModel in Python: keras.models.load_model({path:?}).export(\"model\")"
        );
    }
    Ok(())
}
