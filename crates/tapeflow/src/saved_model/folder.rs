//! The files of a SavedModel.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use tapeflow_formats::bundle::index_path;
use tapeflow_formats::files;
use tapeflow_formats::proto::Bytes;

use crate::distribute::on_chief;
use crate::error::{bail, ensure, error, from_file};
use crate::{CheckpointReader, Result, Tensor};

pub(crate) const DEFINITION: &str = "saved_model.pb";
const VARIABLES: &str = "variables";
const ASSETS: &str = "assets";
/// What goes with a model into a copy of it.
const COMPANIONS: [&str; 3] = [ASSETS, "assets.extra", "keras_metadata.pb"];
/// What describes a model and is not kept. The fingerprint has a hash of the old variables.
const OUTDATED: [&str; 4] = ["fingerprint.pb", "saved_model.pbtxt", "saved_model.cpb", "debug"];

/// The prefix of the checkpoint of the model in `folder`.
pub(crate) fn variables_prefix(folder: &Path) -> PathBuf {
    folder.join(VARIABLES).join(VARIABLES)
}

/// The folder of a model that has been loaded.
pub(super) struct Folder {
    pub(super) bounds: files::Bounds,
    definition: PathBuf,
    /// The files among the [`COMPANIONS`], from the folder.
    companions: Vec<PathBuf>,
}

impl Folder {
    /// Also gives the bytes of the definition.
    pub(super) fn open(path: &Path) -> Result<(Self, Bytes)> {
        let (folder, definition) = match path.is_dir() {
            true => (path, path.join(DEFINITION)),
            false => (files::folder_of(path), path.to_owned()),
        };
        if !path.is_dir() {
            crate::io::refuse_keras(path)?;
        }
        let other_form = |extension| {
            definition.with_extension(extension).is_file()
                && (!definition.is_file() || definition.extension() == Some(OsStr::new(extension)))
        };
        ensure!(
            !other_form("pbtxt"),
            Unsupported,
            "the model in {folder:?} is saved as text; load it in TensorFlow and save it again"
        );
        ensure!(
            !other_form("cpb"),
            Unsupported,
            "the model in {folder:?} is saved in chunks, which are not supported"
        );
        if !definition.is_file() {
            let inner = folder
                .read_dir()
                .into_iter()
                .flatten()
                .flatten()
                .map(|entry| entry.path())
                .filter(|inner| inner.join(DEFINITION).is_file())
                .max();
            let hint = inner
                .filter(|_| path.is_dir())
                .map_or(String::new(), |inner| format!("; there is one in {inner:?}"));
            bail!(NotFound, "there is no SavedModel at {path:?}{hint}");
        }
        let bytes = files::read(&definition).map_err(from_file)?;
        let bounds = files::Bounds::around(&definition).map_err(from_file)?;
        let companions = files_under(bounds.folder(), COMPANIONS.map(PathBuf::from).into());
        Ok((Self { bounds, definition, companions }, bytes))
    }

    pub(super) fn definition_path(&self) -> &Path {
        &self.definition
    }

    pub(super) fn checkpoint(&self) -> Result<Option<CheckpointReader>> {
        let exists = index_path(&variables_prefix(self.bounds.folder())).exists();
        exists.then(|| CheckpointReader::of_model(self.bounds.clone())).transpose()
    }

    /// The error of a model that has variables and no checkpoint.
    pub(super) fn missing_checkpoint(&self) -> crate::Error {
        error!(
            NotFound,
            "the model has variables, but {:?} is missing",
            index_path(&variables_prefix(self.bounds.folder()))
        )
    }

    /// The path of an asset, as the graph takes it. Whatever reads it checks where it leads.
    pub(super) fn asset(&self, name: &str) -> Tensor {
        crate::constant(&*self.bounds.folder().join(ASSETS).join(name).to_string_lossy())
    }

    pub(super) fn assets(&self) -> Vec<PathBuf> {
        self.companions
            .iter()
            .filter(|file| file.starts_with(ASSETS))
            .map(|file| self.bounds.folder().join(file))
            .collect()
    }

    /// Where each companion is now, and its place in the folder.
    pub(super) fn companions(&self) -> Result<Vec<(PathBuf, &Path)>> {
        let found = |file| {
            Ok((self.bounds.admit(&self.bounds.folder().join(file)).map_err(from_file)?, file))
        };
        self.companions.iter().map(PathBuf::as_path).map(found).collect()
    }
}

/// The files among `pending` and under them, in order. A link counts as a file.
fn files_under(folder: &Path, mut pending: Vec<PathBuf>) -> Vec<PathBuf> {
    let mut found = Vec::new();
    while let Some(path) = pending.pop() {
        match folder.join(&path).symlink_metadata() {
            Ok(metadata) if metadata.is_dir() => {
                let entries = folder.join(&path).read_dir().into_iter().flatten().flatten();
                pending.extend(entries.map(|entry| path.join(entry.file_name())));
            }
            Ok(_) => found.push(path),
            Err(_) => {}
        }
    }
    found.sort();
    found
}

/// The folder that `path` names, if a model may be written there.
pub(super) fn destination(path: &Path) -> Result<&Path> {
    let path = if path.ends_with(DEFINITION) { files::folder_of(path) } else { path };
    crate::io::refuse_keras(path)?;
    let is_empty = || path.read_dir().is_ok_and(|mut entries| entries.next().is_none());
    let is_free = !path.exists() || path.join(DEFINITION).is_file() || is_empty();
    ensure!(
        is_free,
        InvalidArgument,
        "{path:?} exists, and is neither a SavedModel nor an empty folder"
    );
    let blocker = path.ancestors().skip(1).find(|folder| folder.is_file());
    blocker.map_or(Ok(path), |file| Err(error!(InvalidArgument, "{file:?} is not a folder")))
}

/// Writes a model's folder, of which `fill` writes all but the definition. It is given the folder
/// and the prefix of the checkpoint.
pub(super) fn write(
    path: &Path,
    definition: &[u8],
    fill: impl FnOnce(&Path, &Path) -> Result<()>,
) -> Result<()> {
    on_chief("the saving of a model", || {
        ensure!(
            crate::executing_eagerly(),
            InvalidArgument,
            "a model cannot be saved inside a trace or `Graph::build`"
        );
        let path = destination(path)?;
        let staged = files::StagedFolder::new(path).map_err(from_file)?;
        files::write_bytes(&staged.path().join(DEFINITION), definition).map_err(from_file)?;
        fill(staged.path(), &variables_prefix(staged.path()))?;
        let is_replaced = |name: &OsStr| {
            [DEFINITION, VARIABLES]
                .iter()
                .chain(&COMPANIONS)
                .chain(&OUTDATED)
                .any(|own| name == *own)
        };
        staged.publish(is_replaced).map_err(from_file)
    })
}
