//! The loss that training minimises, as a function of a batch.

use anyhow::{Context, Result, bail, ensure};
use tapeflow::distribute::Strategy;
use tapeflow::saved_model::{Predictor, SavedModel, Signature};
use tapeflow::{self as tf, Module, Tensor, Variable};

use super::dataset::{Batch, Dataset};
use super::loss::{Loss, Measures};
use super::means::Means;
use super::weights::{Snapshot, Weights};
use crate::devices::on_host;

/// What measures a batch, and may learn from it.
pub(super) type Measure<'a> = &'a dyn Fn(Batch) -> tf::Result<Measures>;

/// How a step runs the model.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Mode {
    /// In the file's training mode, with its regularisers.
    Training,
    /// With the regularisers, but in inference, since `--freeze` names batch statistics.
    FrozenStatistics,
    /// As the signature does.
    Serving,
}

pub(super) struct Objective<'a> {
    pub(super) strategy: Strategy,
    pub(super) model: &'a SavedModel,
    pub(super) signature: &'a Signature,
    pub(super) output: &'a str,
    pub(super) predictor: Predictor<'a>,
    pub(super) mode: Mode,
    pub(super) loss: Loss,
}

impl Objective<'_> {
    /// The measures of this rank's part of `batch` in a training step, and its number of rows.
    pub(super) fn measure_for_step(&self, batch: Batch) -> tf::Result<(Measures, Tensor)> {
        self.measure_part(batch, self.mode == Mode::Training)
    }

    /// The measures of the whole batch, in inference.
    pub(super) fn measure(&self, batch: Batch) -> tf::Result<Measures> {
        let (measures, rows) = self.measure_part(batch, false)?;
        self.strategy.weighted_mean(measures, rows)
    }

    fn measure_part(&self, batch: Batch, is_training: bool) -> tf::Result<(Measures, Tensor)> {
        let ((inputs, labels), rows) = self.strategy.split(batch)?;
        let prediction = self.predictor.predict(&inputs.into_iter().collect(), is_training)?;
        Ok((self.loss.measure(&labels, prediction)?, rows))
    }

    /// Fails unless the labels suit what the model makes of the first batch, or if the inputs hold
    /// values that spoil the loss.
    pub(super) fn check(&self, data: &Dataset) -> Result<()> {
        let non_finite = data.non_finite()?;
        // A comparison or a maximum may hide a NaN, so a finite loss would not prove it harmless.
        if non_finite.is_some()
            && !self.predictor.may_expect_nan()
            && let Some(nan) = data.nan()?
        {
            bail!(nan);
        }
        let ((inputs, _), _) = self.strategy.split(data.first()?)?;
        let output =
            self.without_effects(|| Ok(self.signature.call(inputs)?.remove(self.output)?));
        output
            .and_then(|output| on_host(|| self.loss.check(&data.labels, &output)))
            .with_context(|| format!("with the examples in {:?}", data.path))?;
        // Where the inputs are finite, the first batch shows whether the model is sound.
        let batches = if non_finite.is_some() { data.len() } else { 1 };
        let loss = self.mean_of(data.epoch(0).take(batches), &|batch| self.measure(batch))?.loss();
        ensure!(
            loss.is_finite(),
            "the loss is {loss} before the first step: {}",
            non_finite.unwrap_or(format!("the model cannot take the examples in {:?}", data.path))
        );
        Ok(())
    }

    /// Applies the weights' constraints. Each rank has the same weights, so it does this alone.
    pub(super) fn constrain(&self, variables: &[Variable]) -> Result<()> {
        Ok(self.strategy.alone(|| self.predictor.constrain(variables))?)
    }

    pub(super) fn check_constraints(&self, weights: &Weights) -> Result<()> {
        self.without_effects(|| self.constrain(&weights.trained_variables())).context(
            "a constraint cannot be applied (--freeze leaves its weight alone, and \
             --inference-mode trains without it)",
        )
    }

    /// Whether the output may have steps of padding, which Keras would leave out of the loss.
    pub(super) fn may_count_padding(&self) -> bool {
        let output = self.signature.outputs().find(|(name, _)| *name == self.output);
        let shape = output.and_then(|(_, info)| info.shape());
        self.predictor.has_masks() == Some(true) && shape.is_none_or(|shape| shape.rank() > 2)
    }

    /// Leaves the training mode if it would change statistics that `--freeze` names. A frozen layer
    /// must use its stored ones, and a file has that only for the model as a whole.
    pub(super) fn spare_frozen_statistics(
        &mut self,
        weights: &Weights,
        data: &Dataset,
    ) -> Result<()> {
        if weights.frozen_statistics.is_empty() {
            return Ok(());
        }
        let first_changed = |is_training| {
            self.without_effects(|| {
                self.measure_part(data.first()?, is_training)?;
                weights.frozen_statistics.first_changed()
            })
        };
        if let Some(label) = first_changed(false)? {
            bail!("--freeze names {label:?}, which the signature itself changes");
        }
        if self.mode == Mode::Training && first_changed(true)?.is_some() {
            self.mode = Mode::FrozenStatistics;
        }
        Ok(())
    }

    pub(super) fn evaluate(&self, data: &Dataset, measure: Measure) -> Result<Means> {
        self.mean_of(data.epoch(0), measure)
    }

    fn mean_of(&self, mut batches: impl Iterator<Item = Batch>, measure: Measure) -> Result<Means> {
        let mut means = Means::default();
        self.without_effects(|| batches.try_for_each(|batch| means.add(batch, measure)))?;
        Ok(means)
    }

    /// Runs `body`, and undoes what the model has done to its own variables.
    fn without_effects<R>(&self, body: impl FnOnce() -> Result<R>) -> Result<R> {
        let before = Snapshot::of(self.model.variables());
        let done = body();
        before.restore()?;
        done
    }
}
