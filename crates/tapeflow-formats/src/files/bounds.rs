//! Keeping a model from reading files that are not its own.

use std::path::{Component, Path, PathBuf};

use super::Location;
use crate::Result;
use crate::error::{at, error};

/// The files that belong to a model.
#[derive(Debug, Clone)]
pub struct Bounds {
    folder: Location,
    /// The folder in which the model's definition really is. A cache may keep every file of a model
    /// there, and only links to them in the model's own folder.
    store: PathBuf,
}

impl Bounds {
    /// The bounds of the model whose `saved_model.pb` is at `definition`.
    pub fn around(definition: &Location) -> Result<Self> {
        at(definition.path(), || {
            let folder = definition.folder().canonical()?;
            Ok(Self { folder, store: definition.canonical()?.folder().path().to_owned() })
        })
    }

    /// The model's folder, with the links followed.
    pub fn folder(&self) -> &Location {
        &self.folder
    }

    /// Lets go of the files under `subfolder`, if they are in memory.
    pub fn release(&mut self, subfolder: &str) {
        self.folder.release(subfolder);
    }

    /// The file that `path` leads to, if that is one of the model's.
    pub fn admit(&self, path: &Path) -> Result<Location> {
        at(path, || {
            let descends = path.strip_prefix(self.folder.path()).is_ok_and(|rest| {
                rest.components().all(|part| matches!(part, Component::Normal(_)))
            });
            let real = descends.then(|| self.folder.with_path(path).canonical()).transpose()?;
            let is_inside = |real: &Location| {
                real.path().starts_with(self.folder.path()) || real.path().starts_with(&self.store)
            };
            real.filter(is_inside)
                .ok_or_else(|| error!(Io, "a file outside the model's folder is not read"))
        })
    }
}
