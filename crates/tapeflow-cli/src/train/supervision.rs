//! The options that `train` and `evaluate` share, and the labelled examples that they name.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use tapeflow::distribute::Strategy;
use tapeflow::{self as tf, DType, Tensor};

use crate::data::input::{Input, is_finite};
use crate::data::source::{CLASS, Column, Examples, Source};
use crate::data::{self, Kind, Reading};
use crate::model::{Model, ModelPath, SignatureName};

#[derive(Args)]
pub(super) struct Supervision {
    #[command(flatten)]
    pub(super) model: ModelPath,
    #[command(flatten)]
    pub(super) signature: SignatureName,
    /// The examples: an npz, a CSV file, a folder with a subfolder of images for each class, or
    /// TFRecords
    #[arg(long, value_name = "D")]
    pub(super) data: PathBuf,
    /// The array, column or feature that holds the labels; may be repeated
    #[arg(long, value_name = "[OUTPUT=]KEY")]
    labels: Vec<String>,
    /// The output that the labels are for [default: the only one]
    #[arg(long, value_name = "OUTPUT")]
    of: Option<String>,
    /// The array, column or feature that holds a weight for each example
    #[arg(long, value_name = "KEY")]
    sample_weights: Option<String>,
    /// mse, sparse-cross-entropy, cross-entropy or binary-cross-entropy, or for a Keras file any of
    /// Keras's; may be repeated [default: the Keras file's]
    #[arg(long, value_name = "[OUTPUT=]LOSS")]
    pub(super) loss: Vec<String>,
    /// Take the outputs for logits, and not probabilities
    #[arg(long)]
    pub(super) from_logits: bool,
    /// What to measure of a Keras file's model, by Keras's names [default: the file's]
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    pub(super) metrics: Option<Vec<String>>,
    /// The examples of one step, which the ranks of an MPI job share
    #[arg(long, default_value = "32", value_name = "N")]
    pub(super) batch_size: NonZeroUsize,
    #[command(flatten)]
    reading: Reading,
}

/// Examples as their file has them.
pub(super) struct Labelled {
    pub(super) path: PathBuf,
    pub(super) source: Arc<dyn Source>,
    pub(super) labels: Vec<Labels>,
    pub(super) weights: Option<Tensor>,
    /// The only size of batch that the model takes, if it has one.
    pub(super) fixed_batch: Option<usize>,
}

pub(super) struct Labels {
    pub(super) output: String,
    /// What the file calls them.
    pub(super) key: String,
    pub(super) column: Column,
}

impl Supervision {
    /// Each output that has labels, with their keys. Several keys are the columns of one array.
    fn targets<'a>(
        &'a self,
        model: Model<'a>,
        is_folder: bool,
    ) -> Result<Vec<(&'a str, Vec<&'a str>)>> {
        let mut keys: Vec<_> = self.labels.iter().map(String::as_str).collect();
        if keys.is_empty() {
            ensure!(
                is_folder,
                "--labels must name the array, the column or the feature of the labels"
            );
            keys.push(CLASS);
        }
        let (outputs, with_loss): (Vec<_>, Vec<_>) = match model {
            Model::Keras(own) if self.of.is_none() => (
                own.outputs().map(|own| own.0).collect(),
                own.losses()?.into_iter().map(|own| own.0).collect(),
            ),
            _ => Default::default(),
        };
        let mut targets = Vec::<(_, Vec<_>)>::new();
        for (place, &key) in keys.iter().enumerate() {
            let called = |name| model.output_name(Some(name)).ok();
            let given = key.split_once('=').and_then(|(name, key)| Some((called(name)?, key)));
            let in_order = [&outputs, &with_loss].into_iter().find(|own| own.len() == keys.len());
            let implied =
                called(key).filter(|_| outputs.len() > 1).or(in_order.map(|own| own[place]));
            let (output, key) = match given.or(implied.map(|output| (output, key))) {
                Some(found) => found,
                None => (model.output_name(self.of.as_deref())?, key),
            };
            match targets.iter_mut().find(|own| own.0 == output) {
                Some((_, keys)) => keys.push(key),
                None => targets.push((output, vec![key])),
            }
        }
        Ok(targets)
    }

    pub(super) fn read(&self, model: Model) -> Result<Labelled> {
        self.read_at(&self.data, model, model.column_names())
    }

    /// Examples whose table, if they are one, should have the `known` columns.
    pub(super) fn read_at(
        &self,
        path: &Path,
        model: Model,
        known: Option<Vec<String>>,
    ) -> Result<Labelled> {
        let targets = self.targets(model, matches!(Kind::of(path)?, Kind::Images))?;
        let keys = targets.iter().flat_map(|own| &own.1).copied();
        let keys: Vec<_> = keys.chain(self.sample_weights.as_deref()).collect();
        let inputs = model.inputs();
        let Examples { source, mut columns } =
            data::open(path, &inputs, &keys, known, &self.reading)?;
        for (key, Column { values, .. }) in keys.iter().zip(&columns) {
            let dtype = values.dtype();
            ensure!(
                !dtype.is_complex(),
                "the labels in {path:?} hold {dtype}, and not real numbers"
            );
            if let Some(place) = source.place_of_false(&is_finite(values))? {
                bail!("the labels {key:?} of {path:?} hold NaN or an infinity{place}");
            }
        }
        let weights = self.sample_weights.as_ref().and_then(|_| columns.pop()).map(|column| {
            ensure!(
                column.names.is_none(),
                "they hold text, such as {}",
                first_text(&column, &*source)?
            );
            let is_sound = tf::greater_equal(tf::cast(&column.values, DType::F32), 0);
            source
                .place_of_false(&is_sound)?
                .map_or(Ok(()), |place| bail!("one is below 0{place}"))?;
            Ok(tf::cast(column.values, DType::F32))
        });
        let weights =
            weights.transpose().with_context(|| format!("the sample weights of {path:?}"))?;
        let mut columns = columns.into_iter();
        let labels = targets.into_iter().map(|(output, keys)| {
            let (own, key) = (columns.by_ref().take(keys.len()).collect(), keys.join(", "));
            let column = side_by_side(own, &*source)
                .with_context(|| format!("the labels {key:?} of {path:?}"))?;
            Ok(Labels { output: output.to_owned(), key, column })
        });
        let labels = labels.collect::<Result<_>>()?;
        let fixed_batch = fixed_batch(&inputs, &*source, model)?;
        Ok(Labelled { path: path.to_owned(), source, labels, weights, fixed_batch })
    }
}

/// A part of a sparse input has a first size that is not the batch's.
fn fixed_batch(inputs: &[Input], source: &dyn Source, model: Model) -> Result<Option<usize>> {
    let fixed =
        inputs.iter().filter(|own| source.has_rows_of(&own.name)).find_map(Input::fixed_batch);
    // Keras takes any batch, unless a layer keeps a state for each of its rows.
    let fixed = fixed.filter(|_| !matches!(model, Model::Keras(own) if !own.is_stateful()));
    let is_alone = Strategy::current().size() == 1;
    if let Some(fixed) = fixed {
        ensure!(is_alone, "the model takes only batches of {fixed}, so ranks cannot share one");
    }
    Ok(fixed)
}

fn side_by_side(mut columns: Vec<Column>, source: &dyn Source) -> Result<Column> {
    if columns.len() == 1 {
        return Ok(columns.remove(0));
    }
    let numbers = columns.iter().map(|own| {
        ensure!(
            own.names.is_none(),
            "several columns must hold numbers, and not {}",
            first_text(own, source)?
        );
        Ok(tf::reshape(tf::cast(&own.values, DType::F64), [source.len() as i64, -1]))
    });
    Ok(Column { values: tf::concat(numbers.collect::<Result<Vec<_>>>()?, 1), names: None })
}

/// The first text in `column` that is no number, and where that is.
pub(super) fn first_text(column: &Column, source: &dyn Source) -> Result<String> {
    let names = column.names.as_deref().unwrap_or_default();
    let is_number: Vec<_> = names.iter().map(|name| name.parse::<f64>().is_ok()).collect();
    let values = tf::cast(&column.values, DType::I32).to_vec::<i32>()?;
    let at = values.iter().position(|&own| !is_number[own as usize]).unwrap_or(0);
    Ok(format!(
        "{:?} in {}",
        names[values[at] as usize],
        source.place(at / (values.len() / source.len()))
    ))
}
