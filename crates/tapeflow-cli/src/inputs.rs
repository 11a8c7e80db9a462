//! The inputs of `run`, `grad` and `bench`, in the batches that a model takes.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Result, ensure};
use clap::Args;
use tapeflow::data::Dataset;
use tapeflow::io::NamedTensors;
use tapeflow::{self as tf, Tensor};

use crate::data::array_file::ArrayFile;
use crate::data::input::Input;
use crate::data::source::Source;
use crate::data::{self, Kind, Reading};
use crate::devices::on_host;
use crate::model::Model;

/// The rows of a batch in Keras's `predict`.
const BATCH_SIZE: usize = 32;

#[derive(Args)]
pub(crate) struct InputsPath {
    /// An npz of the inputs by their names, an npy, a CSV file, a folder of images, or TFRecords
    #[arg(long = "inputs", id = "inputs", value_name = "IN")]
    pub(crate) path: Option<PathBuf>,
    #[command(flatten)]
    reading: Reading,
}

pub(crate) enum Inputs {
    /// Arrays for a signature, whose graph tells whether they may be cut.
    Whole(NamedTensors),
    /// Examples, and the rows of a batch.
    Rows(Arc<dyn Source>, usize),
}

impl InputsPath {
    pub(crate) fn read(&self, model: Model) -> Result<Inputs> {
        let Some(path) = &self.path else { return Ok(Inputs::Whole(NamedTensors::default())) };
        let mut wanted = model.inputs();
        if let (Model::Saved(..), Kind::Arrays) = (model, Kind::of(path)?) {
            wanted.iter_mut().for_each(|input| input.casts_int32 = model.is_from_keras());
            return Ok(Inputs::Whole(ArrayFile::open(path)?.inputs(&wanted, &[])?));
        }
        let source =
            on_host(|| data::open(path, &wanted, &[], model.column_names(), &self.reading))?.source;
        Ok(Inputs::Rows(
            source,
            wanted.iter().find_map(Input::fixed_batch).unwrap_or(BATCH_SIZE).max(1),
        ))
    }
}

impl Inputs {
    pub(crate) fn at_once(&self) -> Result<NamedTensors> {
        match self {
            Self::Whole(arrays) => Ok(arrays.clone()),
            Self::Rows(source, _) => on_host(|| source.inputs(&Vec::from_iter(0..source.len()))),
        }
    }

    /// The outputs of `model` for all rows.
    pub(crate) fn outputs(&self, model: Model) -> Result<NamedTensors> {
        let (source, size) = match (self, model) {
            (Self::Rows(source, size), _) => (source, *size),
            (Self::Whole(arrays), Model::Saved(_, own)) => return Ok(own.call_in_batches(arrays)?),
            (Self::Whole(arrays), _) => return Ok(model.call(arrays)?),
        };
        let mut parts = std::collections::BTreeMap::<String, Vec<Tensor>>::new();
        for (start, batch) in (0..).step_by(size).zip(batches(source, size)) {
            for (name, output) in model.call(&batch?)? {
                let has_rows = output.dims()?.first() == Some(&size.min(source.len() - start));
                ensure!(
                    has_rows || source.len() <= size,
                    "the output {name:?} has no row for each example"
                );
                parts.entry(name).or_default().push(output);
            }
        }
        let whole =
            |mut own: Vec<Tensor>| if own.len() == 1 { own.remove(0) } else { tf::concat(own, 0) };
        Ok(parts.into_iter().map(|(name, own)| (name, whole(own))).collect())
    }
}

/// All rows of `source` in order, `size` at a time.
pub(crate) fn batches(
    source: &Arc<dyn Source>,
    size: usize,
) -> impl Iterator<Item = Result<NamedTensors>> + use<> {
    let (source, len) = (Arc::clone(source), source.len());
    let read = move |start: usize| {
        on_host(|| source.inputs(&Vec::from_iter(start..len.min(start + size))))
    };
    (0..len).step_by(size).map_parallel(read)
}
