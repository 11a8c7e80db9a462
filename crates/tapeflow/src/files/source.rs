//! What a loader reads: a path, or bytes in memory.

use std::collections::HashSet;
use std::fmt;
use std::path::Path;

use tapeflow_formats::files::{Location, names_folder, stays_inside};
use tapeflow_formats::proto::Bytes;

use crate::Result;
use crate::engine::error::ensure;

/// A file or a folder to load from, on the disk or in memory.
///
/// Every loader takes one in place of a path. [`file`](Self::file) and [`folder`](Self::folder)
/// make one of bytes, which the loader then reads as it would from the disk, with the same checks.
/// It never looks at the disk for a file that is missing from them.
///
/// The bytes are not copied. They may be static, a `Vec<u8>`, an `Arc<[u8]>` or anything else that
/// owns them. A clone shares them.
///
/// ```
/// use tapeflow::io::{self, Source};
///
/// # let folder = tempfile::tempdir().unwrap();
/// # let path = folder.path().join("weights.npz");
/// # io::write(&path, &[("bias", [1, 2])].into())?;
/// # let download = || std::fs::read(&path).unwrap();
/// let bytes: Vec<u8> = download();
/// let weights = io::read(Source::file("weights.npz", bytes))?;
/// assert_eq!(weights["bias"].to_vec::<i32>()?, [1, 2]);
/// # Ok::<(), tapeflow::Error>(())
/// ```
#[derive(Clone)]
pub struct Source(pub(crate) Location);

impl Source {
    /// One file in memory. The extension of its `name` tells its format, and errors quote the name.
    pub fn file(name: impl AsRef<Path>, bytes: impl AsRef<[u8]> + Send + 'static) -> Self {
        let name = name.as_ref();
        Self(Location::in_memory(name, vec![(name.to_owned(), Bytes::from_owner(bytes))]))
    }

    /// A folder in memory, such as a SavedModel's or a checkpoint's. Errors quote its `name`.
    ///
    /// Each file comes with its path in the folder, such as `variables/variables.index`. It is an
    /// error if a path could lead out of the folder, or is given twice.
    pub fn folder(
        name: impl AsRef<Path>,
        files: impl IntoIterator<Item = (impl AsRef<Path>, impl AsRef<[u8]> + Send + 'static)>,
    ) -> Result<Self> {
        let (name, mut seen, mut found) = (name.as_ref(), HashSet::new(), Vec::new());
        for (path, bytes) in files {
            let path = path.as_ref();
            // A model's assets are saved under these paths, which may come from a stranger.
            ensure!(
                stays_inside(path) && !names_folder(path),
                InvalidArgument,
                "{path:?} is not the path of a file inside the folder {name:?}"
            );
            let is_new = seen.insert(Path::new(".").join(path));
            ensure!(is_new, InvalidArgument, "{path:?} is given twice for the folder {name:?}");
            found.push((name.join(path), Bytes::from_owner(bytes)));
        }
        Ok(Self(Location::in_memory(name, found)))
    }
}

/// What a loader takes: a path of any type, or a [`Source`].
#[diagnostic::on_unimplemented(
    message = "nothing can be loaded from `{Self}`",
    label = "expected a path, or a `tf::io::Source` for bytes in memory"
)]
pub trait ToSource {
    /// The source that this names.
    // It borrows, so that a temporary folder which is passed by value outlives the reading.
    fn to_source(&self) -> Source;
}

impl<P: AsRef<Path>> ToSource for P {
    fn to_source(&self) -> Source {
        Source(Location::on_disk(self.as_ref()))
    }
}

impl ToSource for Source {
    fn to_source(&self) -> Source {
        self.clone()
    }
}

impl ToSource for &Source {
    fn to_source(&self) -> Source {
        (*self).clone()
    }
}

impl fmt::Debug for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Source").field(&self.0).finish()
    }
}
