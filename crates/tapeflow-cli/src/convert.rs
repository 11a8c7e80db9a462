use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::Args;
use tapeflow::io::{self, Format};

use crate::output::check_free;

/// Converts named tensors between a checkpoint, npz, npy and safetensors, keeping their names
#[derive(Args)]
pub(crate) struct Convert {
    /// A .npz, .npy or .safetensors file; or a checkpoint's prefix or folder, or a SavedModel
    #[arg(value_name = "IN")]
    input: PathBuf,
    /// A .npz, .npy or .safetensors file, or else the prefix of a checkpoint
    #[arg(value_name = "OUT")]
    output: PathBuf,
    /// Replace what is at OUT
    #[arg(long)]
    force: bool,
}

impl Convert {
    pub(crate) fn run(mut self) -> Result<()> {
        ensure!(
            !self.output.is_dir(),
            "{:?} is a folder; name a file or a prefix in it",
            self.output
        );
        let mut replaced = self.output.clone();
        if Format::of(&self.output) == Format::Checkpoint {
            if self.output.extension() == Some("index".as_ref()) {
                self.output.set_extension("");
            } else {
                replaced.as_mut_os_string().push(".index");
            }
        }
        check_free(&replaced, self.force)?;
        Ok(io::write(&self.output, &io::read(&self.input)?)?)
    }
}
