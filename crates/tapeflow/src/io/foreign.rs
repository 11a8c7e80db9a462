//! Files that hold a model in a form that is not read, and what to do with them.

use std::io::Read;
use std::path::Path;

use tapeflow_formats::files;

use super::extension;
use crate::Result;
use crate::error::ensure;

/// The marks of zip, gzip, bzip2, xz, Zstandard and tar, each after its place in the file.
const ARCHIVES: [(usize, &[u8]); 6] = [
    (0, b"PK\x03\x04"),
    (0, b"\x1f\x8b\x08"),
    (4, b"1AY&SY"),
    (0, b"\xfd7zXZ\0"),
    (0, b"\x28\xb5\x2f\xfd"),
    (257, b"ustar"),
];

/// Fails, saying what to do, if `path` is named as one of Keras's own files.
pub(crate) fn refuse_keras(path: &Path) -> Result<()> {
    ensure!(
        !matches!(&*extension(path), "keras" | "h5" | "hdf5"),
        Unsupported,
        "Keras's own format holds no graph, and is not supported\n  Export {path:?} as a \
         SavedModel in Python: keras.models.load_model({path:?}).export(\"model\")"
    );
    Ok(())
}

/// As [`refuse_keras`], for a file that is to be read and may be an archive too.
pub(crate) fn refuse_foreign(path: &Path) -> Result<()> {
    refuse_keras(path)?;
    let mut start = Vec::new();
    // Whoever reads the file reports why that cannot be done.
    _ = files::open(path).map(|file| file.take(512).read_to_end(&mut start));
    let is_marked =
        |&(place, mark): &(usize, &[u8])| start.get(place..place + mark.len()) == Some(mark);
    ensure!(
        extension(path) == "npz" || !ARCHIVES.iter().any(is_marked),
        Unsupported,
        "{path:?} is an archive; if it holds a model or a checkpoint, unpack it and name what comes out"
    );
    Ok(())
}
