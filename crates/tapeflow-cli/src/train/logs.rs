//! What `--logdir` gets, laid out as Keras does it.

use std::path::Path;

use tapeflow::summary::Writer;
use tapeflow::{Function, Result};

use super::dataset::Batch;
use super::loss::Measures;
use super::means::Means;
use super::trainer::Trainer;
use crate::messages::note;

/// A log that can no longer be written is given up, since the training is worth more.
#[derive(Default)]
pub(super) struct Logs {
    train: Option<Writer>,
    validation: Option<Writer>,
}

impl Logs {
    pub(super) fn new(folder: &Path, has_validation: bool) -> Result<Self> {
        Ok(Self {
            train: Some(Writer::new(folder.join("train"))?),
            validation: has_validation
                .then(|| Writer::new(folder.join("validation")))
                .transpose()?,
        })
    }

    pub(super) fn graph(&mut self, step: &Function<Batch, Measures>, batch: Batch) {
        write(&mut self.train, |writer| writer.function_graph(step, batch));
    }

    pub(super) fn step(&mut self, step: usize, loss: f64) {
        write(&mut self.train, |writer| writer.scalar("batch_loss", loss, step as u64));
    }

    pub(super) fn epoch(
        &mut self,
        epoch: usize,
        trained: Means,
        held_out: Option<Means>,
        trainer: &Trainer,
    ) {
        let epoch = epoch as u64;
        let scalars = |writer: &Writer, means: Means| {
            writer.scalar("epoch_loss", means.loss(), epoch)?;
            means.accuracy().map_or(Ok(()), |share| writer.scalar("epoch_accuracy", share, epoch))
        };
        write(&mut self.train, |writer| {
            scalars(writer, trained)?;
            let mut real =
                trainer.weights.trained.iter().filter(|own| own.variable.dtype().is_floating());
            real.try_for_each(|weight| {
                writer.histogram(&format!("weights/{}", weight.key), &weight.variable, epoch)
            })
        });
        if let Some(means) = held_out {
            write(&mut self.validation, |writer| scalars(writer, means));
        }
    }
}

fn write(run: &mut Option<Writer>, body: impl FnOnce(&Writer) -> Result<()>) {
    if let Some(Err(error)) = run.as_ref().map(body) {
        note(format_args!("the training goes on without its log: {error:#}"));
        *run = None;
    }
}
