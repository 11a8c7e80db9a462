//! A file of examples and their labels.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use tapeflow::data::Batches;
use tapeflow::io::NamedTensors;
use tapeflow::saved_model::Signature;
use tapeflow::train::Data;
use tapeflow::{self as tf, DType, Tensor};

use super::composite::Composite;
use crate::arrays::{ArrayFile, Input, is_finite, place_of_false};
use crate::devices::on_host;

/// Some labels, and their inputs. The labels come first, since a trainer counts the rows of the
/// first tensor, and the parts of a sparse input have others.
pub(super) type Batch = (Tensor, NamedTensors);

pub(super) struct Dataset {
    pub(super) path: PathBuf,
    /// The labels, the dense inputs, and the number of each row.
    batches: Batches<(Batch, Tensor)>,
    composites: Vec<Composite>,
    inputs: NamedTensors,
    pub(super) labels: Tensor,
    /// The inputs that are scalars, and so the same for every batch.
    settings: NamedTensors,
}

impl Dataset {
    /// Without a `seed`, the examples keep their order.
    pub(super) fn read(
        path: &Path,
        labels: &str,
        signature: &Signature,
        batch_size: usize,
        seed: Option<u64>,
    ) -> Result<Self> {
        let (file, key) = (ArrayFile::open(path)?, labels);
        let mut labels = file.read(key).context("--labels")?;
        let is_real = labels.dtype() != DType::String && !labels.dtype().is_complex();
        ensure!(is_real, "the labels in {path:?} hold {}, and not real numbers", labels.dtype());
        let (settings, inputs): (Vec<_>, Vec<_>) = file
            .inputs(&Input::all_of(signature), Some(key))?
            .into_iter()
            .partition(|(_, array)| matches!(array.dims(), Ok([])));
        // Labels that were saved as one row.
        if let (&[1, count], Some((_, input))) = (labels.dims()?, inputs.first())
            && count > 1
            && input.dims()?[0] == count
        {
            labels = on_host(|| tf::reshape(&labels, [count]));
        }
        if let Some(place) = place_of_false(&on_host(|| is_finite(&labels)))? {
            bail!("the labels {key:?} of {path:?} hold NaN or an infinity{place}");
        }
        let count = labels.dims()?.first().copied().unwrap_or(0);
        ensure!(count > 0 && !inputs.is_empty(), "{path:?} holds no examples");
        let mut dense: BTreeMap<_, _> = inputs.iter().cloned().collect();
        let composites = on_host(|| Composite::take_all(&mut dense, count));
        for (name, array) in &dense {
            let rows = array.dims()?[0];
            ensure!(rows == count, "{path:?} has {count} labels, but {rows} rows of {name:?}");
        }
        let is_alone = tapeflow::distribute::Strategy::current().size() == 1;
        let mut of_rows = signature.inputs().filter(|(name, _)| dense.contains_key(*name));
        let fixed = of_rows.find_map(|(_, info)| info.shape()?.iter().next()?);
        if let Some(fixed) = fixed {
            ensure!(is_alone, "the model takes only batches of {fixed}, so ranks cannot share one");
            let fits = fixed == batch_size.min(count) && count.is_multiple_of(fixed);
            ensure!(
                fits,
                "the model takes only batches of {fixed}; use --batch-size {fixed}, and a multiple \
                 of that many examples, not {count}"
            );
        }
        ensure!(is_alone || composites.is_empty(), "ranks cannot share a sparse or a ragged input");
        let (inputs, rows) =
            (inputs.into_iter().collect(), tf::constant((0..count).collect::<Vec<_>>()));
        let batches =
            Batches::new(((labels.clone(), dense.into_iter().collect()), rows), batch_size)?;
        Ok(Self {
            path: path.to_owned(),
            batches: seed.into_iter().fold(batches, Batches::shuffle),
            composites,
            inputs,
            labels,
            settings: settings.into_iter().collect(),
        })
    }

    /// The number of batches in an epoch.
    pub(super) fn len(&self) -> usize {
        self.batches.len()
    }

    pub(super) fn first(&self) -> Result<Batch> {
        self.epoch(0).next().context("there are no examples")
    }

    /// Says where the inputs hold NaN, if they do.
    pub(super) fn nan(&self) -> Result<Option<String>> {
        self.flaw("NaN", |array| tf::logical_not(tf::math::is_nan(array)))
    }

    /// Says where the inputs hold NaN or an infinity, if they do.
    pub(super) fn non_finite(&self) -> Result<Option<String>> {
        self.flaw("NaN or an infinity", is_finite)
    }

    fn flaw(&self, what: &str, is_sound: fn(&Tensor) -> Tensor) -> Result<Option<String>> {
        let arrays = self.inputs.iter().chain(self.settings.iter());
        for (name, array) in arrays.filter(|(_, array)| array.dtype().is_differentiable()) {
            let flags = on_host(|| match self.composites.iter().find(|own| own.has(name)) {
                Some(composite) => composite.sound_rows(is_sound),
                None => Ok(is_sound(array)),
            });
            if let Some(place) = place_of_false(&flags?)? {
                return Ok(Some(format!(
                    "the input {name:?} in {:?} holds {what}{place}",
                    self.path
                )));
            }
        }
        Ok(None)
    }

    /// Tells these examples from others, and from the same in another order.
    pub(super) fn fingerprint(&self) -> Result<String> {
        let arrays = self.inputs.iter().chain(self.settings.iter()).map(|(_, array)| array);
        let checksum = checksum(arrays.chain([&self.labels]).cloned())?;
        Ok(format!("{} examples of checksum {checksum:08x}", self.labels.dims()?[0]))
    }

    pub(super) fn epoch(&self, epoch: usize) -> impl ExactSizeIterator<Item = Batch> {
        self.batches.epoch(epoch).map(|((labels, inputs), rows)| {
            let rows = rows.as_slice().expect("the numbers of rows are `i64`");
            let parts = self.composites.iter().flat_map(|own| on_host(|| own.gather(rows)));
            (labels, inputs.into_iter().chain(parts).chain(self.settings.clone()).collect())
        })
    }
}

impl Data for &Dataset {
    type Batch = Batch;

    fn batches(
        &self,
        epoch: usize,
        _: Option<u64>,
    ) -> tf::Result<impl Iterator<Item = tf::Result<Batch>>> {
        Ok(self.epoch(epoch).map(Ok))
    }
}

/// The CRC of the bytes of `tensors`, of which it copies only a little at a time.
pub(super) fn checksum(tensors: impl IntoIterator<Item = Tensor>) -> tf::Result<u32> {
    const RUN: usize = 1 << 20;
    let mut crc = 0;
    for flat in tensors.into_iter().map(|tensor| tf::reshape(tensor, [-1])) {
        for start in (0..flat.dims()?[0]).step_by(RUN) {
            let run = flat.slice(tf::s![start..start + RUN]);
            let bytes = match run.dtype() {
                DType::String => run.to_vec::<Box<[u8]>>()?.join(&0),
                DType::Bool => tf::cast(run, DType::U8).to_vec()?,
                _ => tf::bitcast(run, DType::U8).to_vec()?,
            };
            crc = crc32c::crc32c_append(crc, &bytes);
        }
    }
    Ok(crc)
}
