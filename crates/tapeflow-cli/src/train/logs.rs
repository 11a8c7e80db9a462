//! What `--logdir` gets, laid out as Keras does it.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::path::PathBuf;

use tapeflow::summary::Writer;
use tapeflow::{Function, Result};

use super::dataset::Batch;
use super::means::Means;
use super::objective::Measures;
use super::trainer::Trainer;

const TRAIN: &str = "train";
const VALIDATION: &str = "validation";

pub(super) struct Logs {
    folder: Option<PathBuf>,
    runs: BTreeMap<&'static str, Writer>,
}

impl Logs {
    /// Without a folder, nothing is written.
    pub(super) fn new(folder: Option<PathBuf>) -> Self {
        Self { folder, runs: BTreeMap::new() }
    }

    pub(super) fn graph(&mut self, step: &Function<Batch, Measures>, batch: Batch) -> Result<()> {
        self.write(TRAIN, |writer| writer.function_graph(step, batch))
    }

    pub(super) fn step(&mut self, step: usize, loss: f64) -> Result<()> {
        self.write(TRAIN, |writer| writer.scalar("batch_loss", loss, step as u64))
    }

    pub(super) fn epoch(
        &mut self,
        epoch: usize,
        trained: Means,
        held_out: Option<Means>,
        trainer: &Trainer,
    ) -> Result<()> {
        let epoch = epoch as u64;
        for (run, means) in
            [(TRAIN, trained)].into_iter().chain(held_out.map(|means| (VALIDATION, means)))
        {
            self.write(run, |writer| {
                writer.scalar("epoch_loss", means.loss(), epoch)?;
                means
                    .accuracy()
                    .map_or(Ok(()), |accuracy| writer.scalar("epoch_accuracy", accuracy, epoch))
            })?;
        }
        self.write(TRAIN, |writer| {
            let mut real = trainer.weights().filter(|(_, weight)| weight.dtype().is_floating());
            real.try_for_each(|(key, weight)| {
                writer.histogram(&format!("weights/{key}"), weight, epoch)
            })
        })
    }

    fn write(&mut self, run: &'static str, body: impl FnOnce(&Writer) -> Result<()>) -> Result<()> {
        let Some(folder) = &self.folder else { return Ok(()) };
        match self.runs.entry(run) {
            Entry::Occupied(writer) => body(writer.get()),
            Entry::Vacant(place) => body(place.insert(Writer::new(folder.join(run))?)),
        }
    }
}
