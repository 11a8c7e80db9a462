//! The loss that training minimises, as a function of a batch.

use anyhow::{Context, Result, bail, ensure};
use tapeflow::distribute::Strategy;
use tapeflow::layers::Mode;
use tapeflow::saved_model::{Predictor, SavedModel, Signature};
use tapeflow::train::Step;
use tapeflow::{self as tf, DType, Module, Tensor, Variable};

use super::dataset::{Batch, Dataset};
use super::loss::{Loss, Measures};
use super::weights::{Snapshot, Weights};
use crate::devices::on_host;

/// How a step runs the model.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Regime {
    /// In the file's training mode, with its regularisers.
    Training,
    /// With the regularisers, but in inference, since `--freeze` names batch statistics.
    FrozenStatistics,
    /// As the signature does.
    Serving,
}

pub(super) struct Objective<'a> {
    pub(super) model: &'a SavedModel,
    pub(super) signature: &'a Signature,
    pub(super) output: &'a str,
    pub(super) predictor: Predictor<'a>,
    pub(super) regime: Regime,
    pub(super) loss: Loss,
}

/// This rank's part of `batch`, and how much that counts. A rank that is alone may have sparse
/// inputs.
fn own_part(batch: Batch) -> Result<(Batch, Tensor)> {
    let strategy = Strategy::current();
    if strategy.size() == 1 {
        return Ok((batch, tf::constant(1)));
    }
    let ((labels, inputs, weights), rows) =
        strategy.split((batch.labels, batch.inputs, batch.weights))?;
    Ok((Batch { labels: labels.into(), inputs: inputs.into(), weights }, rows))
}

impl Objective<'_> {
    /// The measures of `batch`, in a step of the trainer.
    pub(super) fn measure(&self, batch: Batch, mode: Mode) -> tf::Result<Measures> {
        let is_training = mode == Mode::Training && self.regime == Regime::Training;
        let prediction = self.predictor.predict(&batch.inputs, is_training)?;
        self.loss.measure(batch.labels.get(self.output)?, batch.weights.as_ref(), prediction)
    }

    /// Records the measures of `batch`, and gives its loss.
    pub(super) fn record(&self, batch: Batch, step: &mut Step) -> tf::Result<Tensor> {
        let (loss, accuracy) = self.measure(batch, step.mode())?;
        step.record("loss", &loss);
        accuracy.into_iter().for_each(|accuracy| step.record("accuracy", accuracy));
        Ok(loss)
    }

    /// Whether measuring `batch` can be traced.
    pub(super) fn is_traceable(&self, batch: Batch) -> bool {
        tf::function(|batch: Batch| Ok(self.measure(batch, Mode::Inference)?.0))
            .listing(batch)
            .is_ok()
    }

    /// The loss of `batch` over all ranks, outside a fit.
    fn try_out(&self, batch: Batch, mode: Mode) -> Result<f64> {
        let (part, rows) = own_part(batch)?;
        let loss = Strategy::current().weighted_mean(self.measure(part, mode)?.0, rows)?;
        Ok(on_host(|| tf::cast(loss, DType::F64)).scalar()?)
    }

    /// Fails unless the labels suit what the model makes of the first batch, or if the inputs hold
    /// values that spoil the loss.
    pub(super) fn check(&self, data: &Dataset) -> Result<()> {
        let non_finite = data.non_finite.clone();
        // A comparison or a maximum may hide a NaN, so a finite loss would not prove it harmless.
        if !self.predictor.may_expect_nan()
            && let Some(nan) = data.nan()?
        {
            bail!(nan);
        }
        let (Batch { inputs, .. }, _) = own_part(data.first()?)?;
        let output =
            self.without_effects(|| Ok(self.signature.call(inputs)?.remove(self.output)?));
        output
            .and_then(|output| on_host(|| self.loss.check(&data.labels(self.output)?, &output)))
            .with_context(|| format!("with the examples in {:?}", data.path))?;
        // Where the inputs are finite, the first batch shows whether the model is sound.
        let batches = if non_finite.is_some() { data.len() } else { 1 };
        let losses = data.epoch(0).take(batches).map(|batch| self.try_out(batch?, Mode::Inference));
        let loss: f64 = self.without_effects(|| losses.sum())?;
        ensure!(
            loss.is_finite(),
            "the loss is {loss} before the first step: {}",
            non_finite.unwrap_or(format!("the model cannot take the examples in {:?}", data.path))
        );
        Ok(())
    }

    /// Applies the weights' constraints. Each rank has the same weights, so it does this alone.
    pub(super) fn constrain(&self, variables: &[Variable]) -> tf::Result<()> {
        Strategy::current().alone(|| self.predictor.constrain(variables))
    }

    pub(super) fn check_constraints(&self, weights: &Weights) -> Result<()> {
        self.without_effects(|| Ok(self.constrain(&weights.trained_variables())?)).context(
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
        let first_changed = |mode| {
            self.without_effects(|| {
                self.try_out(data.first()?, mode)?;
                Ok(weights.frozen_statistics.first_changed()?)
            })
        };
        if let Some(label) = first_changed(Mode::Inference)? {
            bail!("--freeze names {label:?}, which the signature itself changes");
        }
        if self.regime == Regime::Training && first_changed(Mode::Training)?.is_some() {
            self.regime = Regime::FrozenStatistics;
        }
        Ok(())
    }

    /// Runs `body`, and undoes what the model has done to its own variables.
    fn without_effects<R>(&self, body: impl FnOnce() -> Result<R>) -> Result<R> {
        let before = Snapshot::of(self.model.variables());
        let done = body();
        before.restore()?;
        done
    }
}
