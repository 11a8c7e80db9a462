//! Keeping a model from reading files that are not its own.

use std::path::{Component, Path, PathBuf};

use super::folder_of;
use crate::Result;
use crate::error::{at, error};

/// The files that belong to a model.
#[derive(Debug, Clone)]
pub struct Bounds {
    folder: PathBuf,
    /// Where the model's definition really is. A cache may keep every file of a model there, and
    /// only links to them in its folder.
    store: PathBuf,
}

impl Bounds {
    /// Those of the model whose definition is at `path`.
    pub fn around(path: &Path) -> Result<Self> {
        at(path, || {
            Ok(Self {
                folder: folder_of(path).canonicalize()?,
                store: folder_of(&path.canonicalize()?).to_owned(),
            })
        })
    }

    /// The real path of the model's folder.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// The real path of `path`, if that is one of the model's files.
    pub fn admit(&self, path: &Path) -> Result<PathBuf> {
        at(path, || {
            let climbs = path.components().any(|part| part == Component::ParentDir);
            let real = (path.starts_with(&self.folder) && !climbs)
                .then(|| path.canonicalize())
                .transpose()?;
            let is_inside =
                |real: &PathBuf| real.starts_with(&self.folder) || real.starts_with(&self.store);
            real.filter(is_inside)
                .ok_or_else(|| error!(Io, "a file outside the model's folder is not read"))
        })
    }
}
