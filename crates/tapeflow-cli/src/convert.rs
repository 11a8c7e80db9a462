//! The command `convert`.

use std::path::PathBuf;

use anyhow::{Result, anyhow, ensure};
use clap::Args;
use glob::Pattern;
use tapeflow::ErrorKind;
use tapeflow::io::{self, Format, Metadata};

use crate::messages::note;
use crate::output::check_free;

/// Extensions that ask for some other format, and are surely not part of a prefix.
const FOREIGN: [&str; 33] = [
    "arrow", "bin", "csv", "feather", "gguf", "gz", "h5", "hdf5", "jpeg", "jpg", "json", "jsonl",
    "keras", "mat", "onnx", "parquet", "pb", "pbtxt", "pickle", "pkl", "png", "pt", "pth", "tar",
    "tflite", "tfrecord", "tsv", "txt", "wav", "xlsx", "xml", "yaml", "zip",
];

/// Converts named tensors between a checkpoint, npz, npy and safetensors, keeping their names
#[derive(Args)]
pub(crate) struct Convert {
    /// A .npz, .npy or .safetensors file, or the index or the folder of sharded safetensors; or a
    /// checkpoint's prefix or folder, or a SavedModel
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
        let extension =
            self.output.extension().unwrap_or_default().to_string_lossy().to_lowercase();
        ensure!(
            !FOREIGN.contains(&&*extension),
            "a .{extension} file cannot be written; name a .npz, .npy or .safetensors file, or a \
             checkpoint's prefix"
        );
        let (from, to) = (Format::of(&self.input), Format::of(&self.output));
        if to == Format::Checkpoint && extension == "index" {
            self.output.set_extension("");
        }
        let files = self.files(to);
        let check = || files.iter().try_for_each(|file| check_free(file, self.force));
        check()?;
        files.iter().try_for_each(io::check_write)?;

        let is_wanted = |name: &str| !self.skip.iter().any(|pattern| pattern.matches(name));
        let tensors = match from.read_some(&self.input, is_wanted) {
            // Such a file is refused as a whole, so skipping would not help.
            Err(error) if from == Format::Checkpoint && self.input.is_file() => Err(error.into()),
            read => read.map_err(with_hint),
        }?;
        let mut metadata = from.read_metadata(&self.input)?;
        if to != Format::Safetensors && !metadata.is_empty() {
            let names: Vec<_> = metadata.keys().collect();
            note(format_args!("the metadata {names:?} is left out; only safetensors keeps it"));
            metadata = Metadata::new();
        }
        // Another file may have taken the name during the work.
        check()?;
        to.write_with_metadata(&self.output, &tensors, &metadata).map_err(with_hint)
    }

    /// The files that are written.
    fn files(&self, format: Format) -> Vec<PathBuf> {
        let suffixed = |suffix| {
            let mut path = self.output.clone();
            path.as_mut_os_string().push(suffix);
            path
        };
        match format {
            Format::Checkpoint => [".index", ".data-00000-of-00001"].map(suffixed).into(),
            _ => vec![self.output.clone()],
        }
    }
}

fn with_hint(error: tapeflow::Error) -> anyhow::Error {
    match error.kind() {
        ErrorKind::Unsupported => anyhow!("{error:#}\n  --skip GLOB leaves a tensor out"),
        _ => error.into(),
    }
}
