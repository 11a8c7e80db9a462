//! The files of a SavedModel.

use std::path::{Path, PathBuf};

use tapeflow_formats::bundle::{self, index_of};
use tapeflow_formats::files::{self, Bounds, Location};
use tapeflow_formats::keras_metadata;
use tapeflow_formats::model::{
    self, ASSETS, COMPANIONS, Companions, DEFINITION, KERAS_METADATA, Model, Occupant, VARIABLES,
    variables_of,
};
use tapeflow_formats::proto::Bytes;

use crate::distribute::{Strategy, on_chief};
use crate::engine::error::{ensure, error};
use crate::files::from_file;
use crate::tensorflow::recognize;
use crate::{CheckpointReader, Result, Tensor};

/// The folder of a model that has been loaded.
pub(super) struct Folder {
    pub(super) bounds: Bounds,
    definition: PathBuf,
    /// The files among the [`COMPANIONS`], by their paths in the folder.
    companions: Vec<PathBuf>,
}

impl Folder {
    /// Also gives the bytes of the definition, and the checkpoint if there is one. They are of one
    /// model, also while another is being saved there.
    pub(super) fn open(path: &Location) -> Result<(Self, Bytes, Option<CheckpointReader>)> {
        let definition = || recognize::model_definition(path);
        files::undisturbed(definition, |definition| {
            recognize::check_model(path, definition)?;
            let bytes = recognize::read_message(definition, "SavedModel")?;
            let mut bounds = Bounds::around(definition).map_err(from_file)?;
            let companions = bounds.folder().files_under(&COMPANIONS);
            let has_checkpoint = index_of(&variables_of(bounds.folder())).exists();
            let checkpoint = has_checkpoint.then(|| CheckpointReader::of_model(bounds.clone()));
            // A model from memory would otherwise hold its weights twice for as long as it lives.
            bounds.release(VARIABLES);
            let definition = definition.path().to_owned();
            Ok((Self { bounds, definition, companions }, bytes, checkpoint.transpose()?))
        })
    }

    pub(super) fn definition_path(&self) -> &Path {
        &self.definition
    }

    /// The error of a model that has variables and no checkpoint.
    pub(super) fn missing_checkpoint(&self) -> crate::Error {
        error!(
            NotFound,
            "the model has variables, but {:?} is missing",
            index_of(&variables_of(self.bounds.folder()))
        )
    }

    /// The path of an asset, as the graph takes it. Whatever reads it checks where it leads.
    pub(super) fn asset(&self, name: &str) -> Tensor {
        crate::constant(&*self.bounds.folder().path().join(ASSETS).join(name).to_string_lossy())
    }

    pub(super) fn assets(&self) -> Vec<PathBuf> {
        self.companions
            .iter()
            .filter(|file| file.starts_with(ASSETS))
            .map(|file| self.bounds.folder().path().join(file))
            .collect()
    }

    /// The layers that Keras 2 has described, if it saved the model.
    pub(super) fn keras_layers(&self) -> tapeflow_formats::Result<Vec<keras_metadata::Layer>> {
        match self.companions()?.iter().find(|(_, place)| place == Path::new(KERAS_METADATA)) {
            Some((path, _)) => {
                keras_metadata::layers(&path.read()?).map_err(|error| error.in_file(path.path()))
            }
            None => Ok(Vec::new()),
        }
    }

    /// Where each companion is now, and its place in the folder.
    fn companions(&self) -> tapeflow_formats::Result<Companions> {
        let bounds = match model::moved_to(self.bounds.folder()) {
            None => self.bounds.clone(),
            Some(moved) => Bounds::around(&moved.join(DEFINITION))?,
        };
        let found =
            |file: &PathBuf| Ok((bounds.admit(&bounds.folder().path().join(file))?, file.clone()));
        self.companions.iter().map(found).collect()
    }

    /// Fails unless a model with these companions, and `len` bytes besides, could be saved at `path`.
    pub(super) fn check_write(&self, path: &Path, len: u64) -> Result<()> {
        let folder = &destination(path)?;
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

fn destination(path: &Path) -> Result<PathBuf> {
    ensure!(!path.as_os_str().is_empty(), InvalidArgument, "the path for the model is empty");
    let folder = recognize::model_folder(&Location::on_disk(path)).to_owned();
    recognize::refuse_keras(&folder)?;
    match folder.ancestors().skip(1).find(|above| above.is_file()) {
        Some(file) => Err(error!(InvalidArgument, "{file:?} is not a folder")),
        None => Ok(folder),
    }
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
        let folder = &destination(path)?;
        let companions = &|| source.map_or(Ok(Vec::new()), Folder::companions);
        let replaces = match if_taken {
            IfTaken::Replace => &[Occupant::Nothing, Occupant::Model][..],
            IfTaken::Fail => &[Occupant::Nothing],
        };
        let obstacle = Model { definition, variables, companions }.write(folder, replaces);
        obstacle.map_err(from_file)?.map_or(Ok(()), |occupant| Err(refusal(folder, occupant)))
    })
}
