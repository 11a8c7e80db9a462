//! Reading a checkpoint by its keys.

use std::fmt;
use std::path::{Path, PathBuf};

use tapeflow_formats::bundle::{Entry, Reader, index_path};
use tapeflow_formats::files::{Bounds, folder_of, undisturbed};
use tapeflow_formats::model::{DEFINITION, definition_in, variables_prefix};
use tapeflow_formats::proto::{Message, TrackableObject, TrackableObjectGraph};
use tapeflow_formats::state::State;

use super::{CheckpointManager, OBJECT_GRAPH};
use crate::error::{error, from_file, some_of};
use crate::interop::read_entry;
use crate::io::TensorInfo;
use crate::{Result, Tensor};

/// The tensors of a checkpoint, by their keys. Each is read, and its checksum verified, when it is
/// asked for.
///
/// ```
/// use tapeflow::{Checkpoint, CheckpointReader, Variable};
///
/// # let folder = tempfile::tempdir().unwrap();
/// # let prefix = folder.path().join("ckpt");
/// Checkpoint::new().track("step", Variable::new(7i64)?).write(&prefix)?;
///
/// let reader = CheckpointReader::open(&prefix)?;
/// assert_eq!(reader.tensor("step/.ATTRIBUTES/VARIABLE_VALUE")?.scalar::<i64>()?, 7);
/// # Ok::<(), tapeflow::Error>(())
/// ```
pub struct CheckpointReader(pub(crate) Reader);

impl CheckpointReader {
    /// Reads the index of a checkpoint. `path` is its prefix or one of its files; or a folder,
    /// which means its latest or its only checkpoint; or a SavedModel, which means its variables.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let names_folder = path.ends_with("checkpoint") || path.ends_with(DEFINITION);
        let extension =
            path.extension().and_then(|extension| extension.to_str()).unwrap_or_default();
        let prefix = match extension {
            _ if index_path(path).is_file() => path.to_owned(),
            _ if path.is_dir() => return Self::in_folder(path),
            _ if names_folder && path.is_file() => return Self::in_folder(folder_of(path)),
            "index" | "meta" => path.with_extension(""),
            _ if extension.starts_with("data-") => path.with_extension(""),
            _ => crate::io::refuse_foreign(path).map(|()| path.to_owned())?,
        };
        Reader::open(&prefix).map(Self).map_err(from_file)
    }

    fn in_folder(folder: &Path) -> Result<Self> {
        let definition = || definition_in(folder);
        let of_model = || Self::of_model(Bounds::around(&definition()).map_err(from_file)?);
        let of_list = || Reader::open(&latest_or_only(folder)?).map(Self).map_err(from_file);
        undisturbed(definition, || match definition().is_file() {
            true => of_model(),
            false => State::undisturbed(folder, of_list),
        })
    }

    /// The variables of the SavedModel that lies within `bounds`.
    pub(crate) fn of_model(bounds: Bounds) -> Result<Self> {
        Reader::open_within(&variables_prefix(bounds.folder()), Some(bounds))
            .map(Self)
            .map_err(from_file)
    }

    /// The prefix of the checkpoint's files.
    pub fn prefix(&self) -> &Path {
        self.0.prefix()
    }

    /// The keys, in order.
    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.0.entries().map(Entry::key)
    }

    /// Whether there is a tensor under `key`.
    pub fn contains(&self, key: &str) -> bool {
        self.0.entry(key).is_some()
    }

    /// The dtype and the shape of the tensor under `key`, without reading it.
    pub fn info(&self, key: &str) -> Result<TensorInfo> {
        let entry = self.entry(key)?;
        Ok(TensorInfo::new(entry.dtype_number(), Some(entry.dims().map_err(from_file)?.into())))
    }

    /// The tensor under `key`. One that was saved in slices is put together.
    pub fn tensor(&self, key: &str) -> Result<Tensor> {
        read_entry(self.entry(key)?)
    }

    fn entry<'a>(&'a self, key: &'a str) -> Result<Entry<'a>> {
        self.0.entry(key).ok_or_else(|| {
            error!(
                NotFound,
                "there is no key {key:?} in {:?}, which has {}",
                self.prefix(),
                some_of(self.keys())
            )
        })
    }

    /// The objects, which a checkpoint of TensorFlow 1 does not have.
    pub(crate) fn objects(&self) -> Result<Option<Vec<TrackableObject>>> {
        if !self.contains(OBJECT_GRAPH) {
            return Ok(None);
        }
        let graph =
            TrackableObjectGraph::decode(&*self.tensor(OBJECT_GRAPH)?.scalar::<Box<[u8]>>()?);
        Ok(Some(graph.map_err(|error| error!(Damaged, "{error}, in {:?}", self.prefix()))?.nodes))
    }
}

fn latest_or_only(folder: &Path) -> Result<PathBuf> {
    if let Some(latest) = CheckpointManager::new(folder).latest()? {
        return Ok(latest);
    }
    let entries = folder.read_dir().map_err(|error| error!(Io, "{error}, in {folder:?}"))?;
    let paths = entries.flatten().map(|entry| entry.path());
    match &paths.filter(|path| path.extension() == Some("index".as_ref())).collect::<Vec<_>>()[..] {
        [only] => Ok(only.with_extension("")),
        [] => Err(error!(NotFound, "there is no checkpoint in {folder:?}")),
        several => Err(error!(
            InvalidArgument,
            "{folder:?} holds {} checkpoints, and no file `checkpoint` says which is the latest; \
             name one",
            several.len()
        )),
    }
}

impl fmt::Debug for CheckpointReader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("CheckpointReader").field(&self.prefix()).finish()
    }
}
