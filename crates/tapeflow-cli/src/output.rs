//! Where results go.

use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use clap::Args;
use tapeflow::io::{Format, NamedTensors};

use crate::arrays::format_of;

#[derive(Args)]
pub(crate) struct ArraysOutput {
    /// Where to write the arrays
    #[arg(long, value_name = "OUT.npz")]
    output: PathBuf,
    /// Replace the file even if it is the inputs, or is not named as an npz or an npy
    #[arg(long)]
    force: bool,
}

impl ArraysOutput {
    /// Fails if writing would replace anything but earlier results.
    pub(crate) fn check(&self, inputs: Option<&Path>) -> Result<()> {
        let holds_results = matches!(Format::of(&self.output), Format::Npz | Format::Npy);
        let is_inputs = inputs
            .is_some_and(|inputs| inputs.canonicalize().ok() == self.output.canonicalize().ok());
        ensure!(!self.output.is_dir(), "{:?} is a folder; name a file in it", self.output);
        check_free(&self.output, self.force || holds_results && !is_inputs)
    }

    pub(crate) fn write(&self, arrays: &NamedTensors) -> Result<()> {
        Ok(format_of(&self.output).write(&self.output, arrays)?)
    }
}

/// Fails if something is at `path`, other than an empty file or folder, unless it `may_replace`
/// that.
pub(crate) fn check_free(path: &Path, may_replace: bool) -> Result<()> {
    let is_empty = match path.read_dir() {
        Ok(mut entries) => entries.next().is_none(),
        Err(_) => !path.metadata().is_ok_and(|metadata| metadata.len() > 0 || !metadata.is_file()),
    };
    ensure!(is_empty || may_replace, "{path:?} exists; --force replaces it");
    Ok(())
}

/// Prints a line. A reader that has stopped reading, as `head` does, is no error.
pub(crate) fn print(text: impl std::fmt::Display) -> Result<()> {
    match writeln!(std::io::stdout(), "{text}") {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}
