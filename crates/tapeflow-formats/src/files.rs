//! Reading files, and writing them so that a crash leaves the old or the new and nothing between.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, BufWriter};
use std::path::{Component, Path, PathBuf};

use prost::bytes::Bytes;
use tempfile::{Builder, TempDir, TempPath};

use crate::Result;
use crate::error::{at, ensure, error};

const TEMPORARY: &str = ".tapeflow-partial-";

/// Opens a file for reading. A pipe or a device could block or never end, and is refused.
pub fn open(path: &Path) -> Result<File> {
    at(path, || {
        ensure!(fs::metadata(path)?.is_file(), Io, "expected a regular file");
        Ok(File::open(path)?)
    })
}

/// All the bytes of a file.
pub fn read(path: &Path) -> Result<Bytes> {
    let mut bytes = Vec::new();
    io::Read::read_to_end(&mut open(path)?, &mut bytes)
        .map_err(|error| crate::Error::from(error).in_file(path))?;
    Ok(bytes.into())
}

/// The folder that holds `path`.
pub fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// `prefix` with `suffix` after its last component.
pub fn suffixed(prefix: &Path, suffix: &str) -> PathBuf {
    let mut path = prefix.as_os_str().to_owned();
    path.push(suffix);
    path.into()
}

/// Making `new` for the path `new/../old` would reveal a file that the caller has not seen.
fn make_folder(folder: &Path) -> Result<()> {
    let is_plain = folder.ancestors().all(|part| !part.ends_with("..") || part.exists());
    ensure!(is_plain, NotFound, "the path goes up from a folder that does not exist");
    Ok(fs::create_dir_all(folder)?)
}

/// A file on the disk, under a temporary name. Dropping it removes it.
pub struct Staged(TempPath);

impl Staged {
    /// Has `fill` write a file in the folder of `path`, which is made if need be.
    pub fn new(
        path: &Path,
        fill: impl FnOnce(&mut BufWriter<&File>) -> Result<()>,
    ) -> Result<Self> {
        let (staged, file) = Self::empty(path)?;
        let mut writer = BufWriter::new(&file);
        fill(&mut writer)?;
        writer.into_inner().map_err(io::IntoInnerError::into_error)?.sync_all()?;
        Ok(staged)
    }

    /// A file for the caller to fill and to sync.
    pub(crate) fn empty(path: &Path) -> Result<(Self, File)> {
        make_folder(folder_of(path))?;
        let made = Builder::new()
            .prefix(TEMPORARY)
            .make_in(folder_of(path), |path| File::create_new(path))?;
        let (file, name) = made.into_parts();
        Ok((Self(name), file))
    }

    /// The same bytes under a second temporary name.
    pub fn twin(&self) -> Result<Self> {
        let link = Builder::new()
            .prefix(TEMPORARY)
            .make_in(folder_of(&self.0), |path| fs::hard_link(&self.0, path));
        match link {
            Ok(link) => Ok(Self(link.into_temp_path())),
            // Not every file system has links.
            Err(_) => Self::new(&self.0, |out| Ok(io::copy(&mut open(&self.0)?, out).map(drop)?)),
        }
    }

    /// Gives the file its name, in place of any that had it.
    pub fn publish(self, path: &Path) -> Result<()> {
        self.0.persist(path).map_err(|failure| failure.error)?;
        sync_folder(folder_of(path))
    }
}

/// Replaces the file at `path` with what `fill` writes.
pub fn write(path: &Path, fill: impl FnOnce(&mut BufWriter<&File>) -> Result<()>) -> Result<()> {
    at(path, || Staged::new(path, fill)?.publish(path))
}

/// As [`write`](fn@write), for bytes that are at hand.
pub fn write_bytes(path: &Path, bytes: &[u8]) -> Result<()> {
    write(path, |out| Ok(io::Write::write_all(out, bytes)?))
}

/// As [`write`](fn@write), with the bytes of another file.
pub fn copy(from: &Path, to: &Path) -> Result<()> {
    let mut source = open(from)?;
    write(to, |out| Ok(io::copy(&mut source, out).map(drop)?))
}

/// A folder under a temporary name, beside the place where it will go. Dropping it removes it.
pub struct StagedFolder {
    folder: TempDir,
    target: PathBuf,
}

impl StagedFolder {
    /// An empty folder that is to become `path`.
    pub fn new(path: &Path) -> Result<Self> {
        // A link to a folder goes on pointing at it.
        let target = path.canonicalize().unwrap_or_else(|_| path.components().collect());
        at(path, || {
            make_folder(folder_of(&target))?;
            Ok(Self {
                folder: Builder::new().prefix(TEMPORARY).tempdir_in(folder_of(&target))?,
                target,
            })
        })
    }

    /// Where it is for now.
    pub fn path(&self) -> &Path {
        self.folder.path()
    }

    /// Gives the folder its name. Of the entries of an old folder there, those that `is_replaced`
    /// does not name are kept.
    pub fn publish(self, is_replaced: impl Fn(&OsStr) -> bool) -> Result<()> {
        let Self { mut folder, target } = self;
        at(&target, || {
            sync_folder(folder.path())?;
            if target.exists() {
                exchange(folder.path(), &target)?;
                // Until they are back, this folder holds the only copy of the other entries.
                folder.disable_cleanup(true);
                for entry in fs::read_dir(folder.path())? {
                    let name = entry?.file_name();
                    if !is_replaced(&name) {
                        fs::rename(folder.path().join(&name), target.join(&name))?;
                    }
                }
                folder.disable_cleanup(false);
            } else {
                fs::rename(folder.path(), &target)?;
            }
            sync_folder(folder_of(&target))
        })
    }
}

/// Swaps two folders, in one step where the file system can.
fn exchange(new: &Path, old: &Path) -> Result<()> {
    #[cfg(any(target_os = "linux", target_os = "macos"))]
    {
        use rustix::fs::{CWD, RenameFlags, renameat_with};
        if renameat_with(CWD, new, CWD, old, RenameFlags::EXCHANGE).is_ok() {
            return Ok(());
        }
    }
    let aside = suffixed(new, "-old");
    fs::rename(old, &aside)?;
    fs::rename(new, old).inspect_err(|_| _ = fs::rename(&aside, old))?;
    Ok(fs::rename(aside, new)?)
}

/// Makes a renaming last.
fn sync_folder(folder: &Path) -> Result<()> {
    if cfg!(unix) {
        File::open(folder)?.sync_all()?;
    }
    Ok(())
}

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
