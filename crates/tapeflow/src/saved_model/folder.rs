//! The files of a SavedModel.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use tapeflow_formats::bundle::{self, index_path};
use tapeflow_formats::model::{
    self, ASSETS, COMPANIONS, Companions, DEFINITION, KERAS_METADATA, Model, Occupant,
    variables_prefix,
};
use tapeflow_formats::proto::Bytes;
use tapeflow_formats::{files, keras_metadata};

use crate::distribute::{Strategy, on_chief};
use crate::error::{bail, ensure, error, from_file};
use crate::{CheckpointReader, Result, Tensor};

/// The folder of a model that has been loaded.
pub(super) struct Folder {
    pub(super) bounds: files::Bounds,
    definition: PathBuf,
    /// The files among the [`COMPANIONS`], from the folder.
    companions: Vec<PathBuf>,
}

impl Folder {
    /// Also gives the bytes of the definition, and the checkpoint if there is one. They are of one
    /// model, also while another is being saved there.
    pub(super) fn open(path: &Path) -> Result<(Self, Bytes, Option<CheckpointReader>)> {
        let definition = || match path.is_dir() || path.ends_with(DEFINITION) {
            true => model::definition_in(folder_named(path)),
            false => path.to_owned(),
        };
        files::undisturbed(definition, || {
            let (folder, bytes) = Self::read(path, definition())?;
            let checkpoint = folder.checkpoint()?;
            Ok((folder, bytes, checkpoint))
        })
    }

    fn read(path: &Path, definition: PathBuf) -> Result<(Self, Bytes)> {
        let folder = files::folder_of(&definition);
        if !path.is_dir() {
            crate::io::refuse_foreign(path)?;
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
        let companions = files::files_under(bounds.folder(), COMPANIONS.map(PathBuf::from).into());
        Ok((Self { bounds, definition, companions }, bytes))
    }

    pub(super) fn definition_path(&self) -> &Path {
        &self.definition
    }

    fn checkpoint(&self) -> Result<Option<CheckpointReader>> {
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

    /// The layers that Keras 2 has described, if it saved the model.
    pub(super) fn keras_layers(&self) -> tapeflow_formats::Result<Vec<keras_metadata::Layer>> {
        match self.companions()?.iter().find(|(_, place)| place == Path::new(KERAS_METADATA)) {
            Some((path, _)) => {
                keras_metadata::layers(&files::read(path)?).map_err(|error| error.in_file(path))
            }
            None => Ok(Vec::new()),
        }
    }

    /// Where each companion is now, and its place in the folder.
    fn companions(&self) -> tapeflow_formats::Result<Companions> {
        let bounds = match model::present_folder(self.bounds.folder()) {
            same if same == self.bounds.folder() => self.bounds.clone(),
            moved => files::Bounds::around(&moved.join(DEFINITION))?,
        };
        let found = |file: &PathBuf| Ok((bounds.admit(&bounds.folder().join(file))?, file.clone()));
        self.companions.iter().map(found).collect()
    }

    /// Fails unless a model with these companions, and `len` bytes besides, could be saved at `path`.
    pub(super) fn check_write(&self, path: &Path, len: u64) -> Result<()> {
        let folder = destination(path)?;
        if Occupant::of(folder) == Occupant::Other {
            return Err(refusal(folder, Occupant::Other));
        }
        let companions = self.companions().map_err(from_file)?;
        match Strategy::current().is_chief() {
            true => model::check_write(folder, &companions, len).map_err(from_file),
            false => Ok(()),
        }
    }
}

/// The folder of the model that `path` names, itself or by its definition.
fn folder_named(path: &Path) -> &Path {
    if path.ends_with(DEFINITION) && !path.is_dir() { files::folder_of(path) } else { path }
}

fn destination(path: &Path) -> Result<&Path> {
    ensure!(!path.as_os_str().is_empty(), InvalidArgument, "the path for the model is empty");
    let folder = folder_named(path);
    crate::io::refuse_keras(folder)?;
    let blocker = folder.ancestors().skip(1).find(|above| above.is_file());
    blocker.map_or(Ok(folder), |file| Err(error!(InvalidArgument, "{file:?} is not a folder")))
}

fn refusal(folder: &Path, occupant: Occupant) -> crate::Error {
    match occupant {
        Occupant::Model => error!(InvalidArgument, "{folder:?} holds a model already"),
        _ => error!(
            InvalidArgument,
            "{folder:?} exists, and is neither a SavedModel nor an empty folder"
        ),
    }
}

/// What a save does where there is a model already.
#[derive(Clone, Copy)]
pub(super) enum IfTaken {
    Replace,
    Fail,
}

/// Writes a model's folder, with the companions of the one that it was loaded from.
pub(super) fn write(
    path: &Path,
    definition: &[u8],
    variables: &bundle::Tensors,
    source: Option<&Folder>,
    if_taken: IfTaken,
) -> Result<()> {
    on_chief("the saving of a model", || {
        ensure!(
            crate::executing_eagerly(),
            InvalidArgument,
            "a model cannot be saved inside a trace or `Graph::build`"
        );
        let folder = destination(path)?;
        let companions = &|| source.map_or(Ok(Vec::new()), Folder::companions);
        let replaces = match if_taken {
            IfTaken::Replace => &[Occupant::Nothing, Occupant::Model][..],
            IfTaken::Fail => &[Occupant::Nothing],
        };
        let obstacle = Model { definition, variables, companions }.write(folder, replaces);
        obstacle.map_err(from_file)?.map_or(Ok(()), |occupant| Err(refusal(folder, occupant)))
    })
}
