//! What the tests of the library, those of the command, and the fuzz targets share.

#![forbid(unsafe_code)]

pub mod damage;
pub mod prelude;

use std::path::{Path, PathBuf};

/// The path of a file that TensorFlow wrote, with a script that lies beside it.
pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures").join(name)
}

/// A folder that is removed when it is dropped.
pub fn scratch() -> tempfile::TempDir {
    tempfile::tempdir().unwrap()
}

/// The names in a folder, in order.
pub fn listing(folder: impl AsRef<Path>) -> Vec<String> {
    let name = |entry: std::io::Result<std::fs::DirEntry>| {
        entry.unwrap().file_name().into_string().unwrap()
    };
    let mut names: Vec<_> = folder.as_ref().read_dir().unwrap().map(name).collect();
    names.sort();
    names
}

/// A place for files that the tests under `handover` have TensorFlow read, if they will be run.
pub fn handover(name: &str) -> (PathBuf, tempfile::TempDir) {
    let temporary = scratch();
    let folder =
        std::env::var_os("TAPEFLOW_HANDOVER").map_or(temporary.path().to_owned(), PathBuf::from);
    (folder.join(name), temporary)
}

/// Open MPI's launcher, for `ranks` on however few cores. It ends a job that hangs.
pub fn mpirun(ranks: usize) -> std::process::Command {
    let mut command = std::process::Command::new("mpirun");
    command.args([
        "--allow-run-as-root",
        "--oversubscribe",
        "--bind-to",
        "none",
        "--timeout",
        "120",
    ]);
    command.args(["--mca", "mpi_yield_when_idle", "1", "-n", &ranks.to_string()]);
    command
}
