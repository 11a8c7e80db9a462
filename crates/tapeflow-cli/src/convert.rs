//! The command `convert`.

use std::path::PathBuf;

use anyhow::{Result, anyhow, ensure};
use clap::Args;
use glob::Pattern;
use tapeflow::io::{self, Format, Metadata, NamedTensors};
use tapeflow::{ErrorKind, keras};

use crate::messages::note;
use crate::model::load_keras;
use crate::output::check_free;

/// Extensions that ask for some other format, and are surely not part of a prefix.
const FOREIGN: [&str; 33] = [
    "arrow", "bin", "csv", "feather", "gguf", "gz", "h5", "hdf5", "jpeg", "jpg", "json", "jsonl",
    "keras", "mat", "onnx", "parquet", "pb", "pbtxt", "pickle", "pkl", "png", "pt", "pth", "tar",
    "tflite", "tfrecord", "tsv", "txt", "wav", "xlsx", "xml", "yaml", "zip",
];

/// Converts named tensors between a checkpoint, npz, npy and safetensors, keeping their names
///
/// A Keras file gives its weights to those, or becomes another Keras file or a SavedModel.
#[derive(Args)]
pub(crate) struct Convert {
    /// A .npz, .npy or .safetensors file, or the index or the folder of sharded safetensors; or a
    /// checkpoint's prefix or folder, a SavedModel, or a Keras file
    #[arg(value_name = "IN")]
    input: PathBuf,
    /// A .npz, .npy or .safetensors file, or else the prefix of a checkpoint. For a Keras file,
    /// also a .keras, .weights.h5 or .h5 file, or the folder of a SavedModel; a prefix then ends in
    /// .ckpt
    #[arg(value_name = "OUT")]
    output: PathBuf,
    /// Leave out the tensors whose names match; may be repeated
    #[arg(long, value_name = "GLOB")]
    skip: Vec<Pattern>,
    /// Weights for a Keras file's model, in place of its own
    #[arg(long, value_name = "W.weights.h5")]
    weights: Option<PathBuf>,
    /// Replace what is at OUT
    #[arg(long)]
    force: bool,
}

impl Convert {
    pub(crate) fn run(self) -> Result<()> {
        if !keras::is_keras_file(&self.input) {
            ensure!(self.weights.is_none(), "--weights is for a Keras file");
            return self.convert_tensors(None);
        }
        let model = load_keras(&self.input, self.weights.as_deref())?;
        let (extension, is_file) = (self.extension(), keras::is_keras_file(&self.output));
        let is_foreign = FOREIGN.contains(&&*extension) && !is_file;
        if is_foreign || Format::of(&self.output) != Format::Checkpoint || extension == "ckpt" {
            return self.convert_tensors(Some(NamedTensors::of(&model)?));
        }
        ensure!(self.skip.is_empty(), "a model keeps all its weights, so --skip is not for that");
        check_free(&self.output, self.force)?;
        Ok(if is_file { model.save(&self.output) } else { model.export(&self.output) }?)
    }

    fn extension(&self) -> String {
        self.output.extension().unwrap_or_default().to_string_lossy().to_lowercase()
    }

    /// Writes the tensors at the input, or the `weights` of its model.
    fn convert_tensors(mut self, weights: Option<NamedTensors>) -> Result<()> {
        ensure!(
            !self.output.is_dir(),
            "{:?} is a folder; name a file or a prefix in it",
            self.output
        );
        let extension = self.extension();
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
        if let Some(weights) = weights {
            let weights = weights.into_iter().filter(|(name, _)| is_wanted(name)).collect();
            return to.write(&self.output, &weights).map_err(with_hint);
        }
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
