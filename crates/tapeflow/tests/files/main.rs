//! TensorFlow's files. Those under `fixtures` were written by TensorFlow, with the script beside
//! them.

#[path = "../common/mod.rs"]
#[allow(dead_code, unused_imports, reason = "not every helper is needed here")]
mod prelude;

mod arrays;
mod checkpoints;
mod exports;
mod graphs;
mod loaded;
mod resuming;

use std::path::{Path, PathBuf};

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name)
}

fn scratch() -> tempfile::TempDir {
    tempfile::tempdir().unwrap()
}

/// The names in a folder, in order.
fn listing(folder: impl AsRef<Path>) -> Vec<String> {
    let name = |entry: std::io::Result<std::fs::DirEntry>| {
        entry.unwrap().file_name().into_string().unwrap()
    };
    let mut names: Vec<_> = folder.as_ref().read_dir().unwrap().map(name).collect();
    names.sort();
    names
}

/// A place for files that the tests under `handover` have TensorFlow read, if they will be run.
fn handover(name: &str) -> (PathBuf, tempfile::TempDir) {
    let temporary = scratch();
    let folder =
        std::env::var_os("TAPEFLOW_HANDOVER").map_or(temporary.path().to_owned(), PathBuf::from);
    (folder.join(name), temporary)
}
