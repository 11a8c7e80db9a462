use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use clap::Args;
use glob::Pattern;
use tapeflow::ErrorKind;
use tapeflow::io::{self, Format, NamedTensors};

use crate::output::check_free;

/// Extensions that ask for some other format, and are surely not part of a prefix.
const FOREIGN: [&str; 12] =
    ["bin", "csv", "gguf", "h5", "hdf5", "json", "keras", "onnx", "pb", "pt", "pth", "tflite"];

/// Converts named tensors between a checkpoint, npz, npy and safetensors, keeping their names
#[derive(Args)]
pub(crate) struct Convert {
    /// A .npz, .npy or .safetensors file; or a checkpoint's prefix or folder, or a SavedModel
    #[arg(value_name = "IN")]
    input: PathBuf,
    /// A .npz, .npy or .safetensors file, or else the prefix of a checkpoint
    #[arg(value_name = "OUT")]
    output: PathBuf,
    /// Leave out the tensors whose names match; may be repeated
    #[arg(long, value_name = "GLOB")]
    skip: Vec<Pattern>,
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
            let extension =
                self.output.extension().unwrap_or_default().to_string_lossy().to_lowercase();
            ensure!(
                !FOREIGN.contains(&&*extension),
                "a .{extension} file cannot be written; name a .npz, .npy or .safetensors file, or \
                 a checkpoint's prefix"
            );
            if extension == "index" {
                self.output.set_extension("");
            } else {
                replaced.as_mut_os_string().push(".index");
            }
        }
        check_free(&replaced, self.force)?;
        match self.read().and_then(|tensors| io::write(&self.output, &tensors)) {
            Err(error) if error.kind() == ErrorKind::Unsupported && !self.input.is_file() => {
                bail!("{error:#}\n  --skip GLOB leaves a tensor out")
            }
            done => Ok(done?),
        }
    }

    fn read(&self) -> tapeflow::Result<NamedTensors> {
        Format::of(&self.input)
            .read_some(&self.input, |name| !self.skip.iter().any(|pattern| pattern.matches(name)))
    }
}
