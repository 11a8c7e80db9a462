//! Labelled examples, in batches.

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use tapeflow::data::{Batches, Dataset as _};
use tapeflow::io::NamedTensors;
use tapeflow::train::Data;
use tapeflow::{self as tf, DType, Error, ErrorKind, Tensor, Traceable, keras};

use super::class_weights::ClassWeights;
use super::classes::Coding;
use super::supervision::Labelled;
use crate::checksum::checksum;
use crate::data::Kind;
use crate::data::input::is_finite;
use crate::data::source::Source;
use crate::devices::on_host;
use crate::messages::{describe, note};

/// The labels come first, since a trainer counts the rows of the first tensor, and the parts of a
/// sparse input have others.
#[derive(Clone, Traceable)]
pub(super) struct Batch {
    /// By their outputs.
    pub(super) labels: NamedTensors,
    pub(super) inputs: NamedTensors,
    pub(super) weights: Option<Tensor>,
}

impl From<Batch> for keras::Batch {
    fn from(Batch { labels, inputs, weights }: Batch) -> Self {
        match weights {
            Some(weights) => (inputs, labels, weights).into(),
            None => (inputs, labels).into(),
        }
    }
}

/// All the examples of a file.
#[derive(Clone)]
struct Examples {
    source: Arc<dyn Source>,
    /// Each with its output, and the length of the vectors that it becomes if it is classes.
    labels: Vec<(String, Tensor, Option<usize>)>,
    weights: Option<Tensor>,
}

impl Examples {
    fn batch(&self, rows: &Tensor) -> Result<Batch> {
        let labels = self.labels.iter().map(|(output, all, one_hot)| {
            let own = tf::gather(all, rows, 0);
            let vectors = |own, len| tf::one_hot(tf::reshape(tf::cast(own, DType::I32), [-1]), len);
            (output, one_hot.iter().copied().fold(own, vectors))
        });
        let numbers: Vec<_> = rows.as_slice::<u32>()?.iter().map(|&row| row as usize).collect();
        let weights = self.weights.as_ref().map(|all| tf::gather(all, rows, 0));
        Ok(Batch { labels: labels.collect(), inputs: self.source.inputs(&numbers)?, weights })
    }
}

#[derive(Clone)]
pub(super) struct Dataset {
    pub(super) path: PathBuf,
    examples: Examples,
    /// The rows of the file that this has.
    rows: Tensor,
    batch_size: usize,
    fixed_batch: Option<usize>,
    /// Those rows, in batches.
    batches: Batches<Tensor>,
    /// Says where the inputs hold NaN or an infinity, if they do.
    pub(super) non_finite: Option<String>,
}

impl Dataset {
    /// All of `data`, in order. There is a coding for each of its labels.
    pub(super) fn new(data: Labelled, codings: &[Coding], batch_size: usize) -> Result<Self> {
        let labels = data.labels.iter().zip(codings).map(|(labels, coding)| {
            Ok((labels.output.clone(), coding.numbered(&data, labels)?, coding.one_hot))
        });
        let labels = labels.collect::<Result<_>>()?;
        let Labelled { path, source, weights, fixed_batch, .. } = data;
        let len = u32::try_from(source.len()).context("there are more than 2³² examples")?;
        let (rows, examples) =
            (tf::constant(Vec::from_iter(0..len)), Examples { source, labels, weights });
        let batches = Batches::new(rows.clone(), batch_size)?;
        let mut all =
            Self { path, examples, rows, batch_size, fixed_batch, batches, non_finite: None };
        all.non_finite = all.flaw("NaN or an infinity", is_finite)?;
        Ok(all)
    }

    /// Without a `seed`, the examples keep their order.
    pub(super) fn shuffled(self, seed: Option<u64>) -> Self {
        Self { batches: seed.into_iter().fold(self.batches, Batches::shuffle), ..self }
    }

    /// The examples to train on, and this `share` to validate on. As in Keras's `fit` those are the
    /// last, unless the examples come class by class.
    pub(super) fn split(self, share: f64, seed: u64) -> Result<[Self; 2]> {
        let (len, path) = (self.examples.source.len(), &self.path);
        let kept = (len as f64 * (1.0 - share)).floor() as usize;
        ensure!(0 < kept && kept < len, "--validation-split {share} cannot part {len} examples");
        let mut all = Batches::new(self.rows.clone(), 1 << 12)?;
        let is_folder = matches!(Kind::of(path)?, Kind::Images);
        if is_folder || self.is_sorted_by_class()? {
            if !is_folder {
                note(format_args!(
                    "{path:?} is sorted by class, so --seed draws the rows to validate on"
                ));
            }
            all = all.shuffle(!seed);
        }
        let (mut is_kept, mut count) = (vec![false; len], 0);
        for rows in all.epoch(0) {
            for &row in rows.as_slice::<u32>()? {
                (is_kept[row as usize], count) = (count < kept, count + 1);
            }
        }
        let part = |side: bool, count| {
            let mut rows = Vec::with_capacity(count);
            rows.extend((0u32..).zip(&is_kept).filter(|own| *own.1 == side).map(|own| own.0));
            let rows = tf::constant(rows);
            anyhow::Ok(Self {
                batches: Batches::new(rows.clone(), self.batch_size)?,
                rows,
                ..self.clone()
            })
        };
        Ok([part(true, kept)?, part(false, len - kept)?])
    }

    /// Whether each label, of far fewer than there are rows, has one run of rows.
    fn is_sorted_by_class(&self) -> Result<bool> {
        const MAX_WIDTH: usize = 1 << 12;
        let (labels, len) = (&self.examples.labels[0].1, self.examples.source.len());
        if labels.rank()? > 2 || labels.dims()?.get(1) > Some(&MAX_WIDTH) {
            return Ok(false);
        }
        let values = tf::cast(labels, DType::F32).to_vec::<f32>()?;
        let bits: Vec<_> = values.into_iter().map(f32::to_bits).collect();
        let mut runs: Vec<_> = bits.chunks((bits.len() / len).max(1)).collect();
        runs.dedup();
        Ok((2..=len / 2).contains(&runs.len())
            && HashSet::<_>::from_iter(&runs).len() == runs.len())
    }

    pub(super) fn weigh_classes(&mut self, by: &ClassWeights, codings: &[Coding]) -> Result<()> {
        let ([(_, labels, _)], [coding]) = (&self.examples.labels[..], codings) else {
            bail!("several outputs have labels");
        };
        let weights =
            self.examples.weights.iter().fold(by.of(labels, coding, &self.rows)?, |all, own| {
                let missing = own.rank().unwrap_or(0)..all.rank().unwrap_or(0);
                all * missing.fold(own.clone(), |own, _| tf::expand_dims(own, -1))
            });
        self.examples.weights = Some(weights.check().map(|()| weights)?);
        Ok(())
    }

    /// Fails unless the model takes these batches.
    pub(super) fn check_batches(&self) -> Result<()> {
        let count = self.rows.dims()?[0];
        let Some(fixed) = self.fixed_batch else { return Ok(()) };
        ensure!(
            fixed == self.batch_size.min(count) && count.is_multiple_of(fixed),
            "the model takes only batches of {fixed}; use --batch-size {fixed}, and a multiple of \
             that many examples, not {count}"
        );
        Ok(())
    }

    /// The number of batches in an epoch.
    pub(super) fn len(&self) -> usize {
        self.batches.len()
    }

    pub(super) fn first(&self) -> Result<Batch> {
        let rows = self.rows_of_epoch(0).next().context("there are no examples")?;
        on_host(|| self.examples.batch(&rows))
    }

    /// The labels of `output`, or those of a batch if they are all made alike.
    pub(super) fn labels(&self, output: &str) -> Result<Tensor> {
        match self.examples.labels.iter().find(|own| own.0 == output) {
            Some((_, all, None)) => Ok(all.clone()),
            _ => Ok(self.first()?.labels.remove(output)?),
        }
    }

    /// Says where the inputs hold NaN, if they do.
    pub(super) fn nan(&self) -> Result<Option<String>> {
        let flaw = |_| self.flaw("NaN", |array| tf::logical_not(tf::math::is_nan(array)));
        self.non_finite.as_ref().map_or(Ok(None), flaw)
    }

    fn flaw(&self, what: &str, is_sound: fn(&Tensor) -> Tensor) -> Result<Option<String>> {
        let found = on_host(|| self.examples.source.flaw(is_sound))?;
        Ok(found.map(|(name, place)| {
            format!("the input {name:?} in {:?} holds {what}{place}", self.path)
        }))
    }

    /// Tells these examples from others, and from the same in another order.
    pub(super) fn fingerprint(&self) -> Result<String> {
        let (Examples { source, labels, weights }, count) = (&self.examples, self.rows.dims()?[0]);
        let chosen = (count < source.len()).then_some(&self.rows);
        let others = labels.iter().map(|own| &own.1).chain(weights).chain(chosen);
        let checksum = checksum(source.checksum()?, others.cloned())?;
        Ok(format!("{count} examples of checksum {checksum:08x}"))
    }

    /// The rows of each batch.
    fn rows_of_epoch(&self, epoch: usize) -> impl Iterator<Item = Tensor> {
        let mut batches = self.batches.epoch(epoch);
        (0..batches.len()).map(move |_| on_host(|| batches.next()).expect("it has that many"))
    }

    pub(super) fn epoch(&self, epoch: usize) -> Box<dyn Iterator<Item = tf::Result<Batch>> + '_> {
        let (rows, examples) = (self.rows_of_epoch(epoch), self.examples.clone());
        let is_slow = examples.source.is_slow();
        // A file that cannot be read leaves the training so far whole, which this kind tells.
        let unreadable = |error| Error::new(ErrorKind::Io, describe(&error));
        let read = move |rows: Tensor| on_host(|| examples.batch(&rows)).map_err(unreadable);
        if is_slow { Box::new(rows.map_parallel(read)) } else { Box::new(rows.map(read)) }
    }
}

impl Data for &Dataset {
    type Batch = Batch;

    fn batches(
        &self,
        epoch: usize,
        _: Option<u64>,
    ) -> tf::Result<impl Iterator<Item = tf::Result<Batch>>> {
        Ok(self.epoch(epoch))
    }
}
