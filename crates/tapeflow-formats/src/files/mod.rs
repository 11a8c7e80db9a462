//! Reading files, and writing them so that a crash leaves the old or the new and nothing between.

mod bounds;
mod lock;
mod staged;

use std::fs::{self, File, Metadata};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use prost::bytes::Bytes;

pub use bounds::Bounds;
pub use lock::Lock;
pub(crate) use staged::{Staged, StagedFolder, copy_access, is_temporary, rehearse};
pub(crate) use staged::{sync, sync_folder};

use crate::Result;
use crate::error::{at, ensure, error};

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

/// Runs `read`, and runs it again if a writer has replaced the file at `path` meanwhile. So a
/// reader of several files needs no lock, which it may have no right to make.
pub fn undisturbed<T>(path: impl Fn() -> PathBuf, mut read: impl FnMut() -> T) -> T {
    const MOST_RETRIES: usize = 1000;
    for _ in 0..MOST_RETRIES {
        // While the file is open, no new one can get its number.
        let name = path();
        let before = open(&name);
        let result = read();
        // One file may have two names in turn.
        let is_same = path() == name
            && before.map_or_else(|_| open(&name).is_err(), |file| is_at(&file, &name));
        if is_same {
            return result;
        }
    }
    read()
}

/// Whether `path` still leads to `file`.
fn is_at(file: &File, path: &Path) -> bool {
    #[cfg(unix)]
    fn identity(metadata: Metadata) -> impl Eq {
        use std::os::unix::fs::MetadataExt;
        (metadata.dev(), metadata.ino())
    }
    #[cfg(not(unix))]
    fn identity(metadata: Metadata) -> impl Eq {
        (metadata.len(), metadata.modified().ok())
    }
    file.metadata().is_ok_and(|own| path.metadata().is_ok_and(|at| identity(own) == identity(at)))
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

/// Whether `path` is spelled as only a folder's can be.
pub fn names_folder(path: &Path) -> bool {
    let text = path.to_string_lossy();
    matches!(text.rsplit(std::path::is_separator).next(), Some("" | "." | ".."))
}

/// Where `path` leads once the links in it are followed, also to what does not exist yet.
pub(crate) fn through_links(path: &Path) -> Result<PathBuf> {
    const MOST_LINKS: usize = 40;
    let mut path: PathBuf = path.components().collect();
    for _ in 0..MOST_LINKS {
        let is_open = |part: &&Path| part.is_symlink() && (*part == path || !part.exists());
        let Some(link) = path.ancestors().find(is_open) else { return Ok(path) };
        let rest = path.components().skip(link.components().count());
        path = folder_of(link).join(link.read_link()?).components().chain(rest).collect();
    }
    Err(error!(Io, "the links go in a circle"))
}

/// As [`through_links`], for a file that is to be written.
pub(crate) fn destination(path: &Path) -> Result<PathBuf> {
    ensure!(!names_folder(path), Io, "expected a file's name, and not a folder's");
    // A pipe or a device may hide behind a link that leads to no path.
    staged::replaced_at(path)?;
    through_links(path)
}

/// The files among `pending` and under them, in order, as paths from `folder`. A link counts as a
/// file.
pub fn files_under(folder: &Path, mut pending: Vec<PathBuf>) -> Vec<PathBuf> {
    let mut found = Vec::new();
    while let Some(path) = pending.pop() {
        match folder.join(&path).symlink_metadata() {
            _ if path.file_name().is_some_and(is_temporary) => {}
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

/// Removes the file at `path`, if there is one.
pub(crate) fn remove(path: &Path) -> Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error.into()),
        _ => Ok(()),
    }
}

/// Replaces the file that `path` leads to with what `fill` writes, and keeps its permissions.
pub fn write(path: &Path, fill: impl FnOnce(&mut BufWriter<&File>) -> Result<()>) -> Result<()> {
    at(path, || Staged::new(&destination(path)?, fill)?.publish())
}

/// As [`write`](fn@write), for bytes that are at hand.
pub fn write_bytes(path: &Path, bytes: &[u8]) -> Result<()> {
    write(path, |out| Ok(out.write_all(bytes)?))
}

/// Fails unless [`write`](fn@write) could put `len` bytes at `path`. It leaves nothing behind.
pub fn check_write(path: &Path, len: u64) -> Result<()> {
    at(path, || rehearse(&destination(path)?, len))
}
