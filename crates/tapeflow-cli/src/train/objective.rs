//! What is to be made small.

use anyhow::Result;
use tapeflow::distribute::Strategy;
use tapeflow::saved_model::{SavedModel, Signature};
use tapeflow::{self as tf, Module, Tensor};

use super::dataset::{Batch, Dataset};
use super::loss::Loss;
use super::means::Means;
use crate::devices::on_host;

/// The loss of a batch, and for a classifier its accuracy.
pub(super) type Measures = (Tensor, Option<Tensor>);

pub(super) struct Objective<'a> {
    pub(super) strategy: Strategy,
    pub(super) model: &'a SavedModel,
    pub(super) signature: &'a Signature,
    pub(super) output: &'a str,
    pub(super) loss: Loss,
}

impl Objective<'_> {
    /// Those of this rank's part of `batch`, and its number of rows.
    pub(super) fn measure_part(&self, batch: Batch) -> tf::Result<(Measures, Tensor)> {
        let ((inputs, labels), rows) = self.strategy.split(batch)?;
        Ok((self.loss.measure(&labels, self.signature.call(inputs)?.get(self.output)?), rows))
    }

    fn measure(&self, batch: Batch) -> tf::Result<Measures> {
        let (measures, rows) = self.measure_part(batch)?;
        self.strategy.weighted_mean(measures, rows)
    }

    /// Fails unless the labels suit what the model makes of the first batch.
    pub(super) fn check(&self, data: &Dataset) -> Result<()> {
        let ((inputs, _), _) = self.strategy.split(data.first()?)?;
        self.without_effects(|| {
            let predictions = self.signature.call(inputs)?.remove(self.output)?;
            on_host(|| self.loss.check(&data.labels, &predictions))
        })
    }

    pub(super) fn evaluate(&self, data: &Dataset) -> Result<Means> {
        let mut means = Means::default();
        self.without_effects(|| {
            data.epoch(0).try_for_each(|batch| means.add(batch, |batch| self.measure(batch)))
        })?;
        Ok(means)
    }

    /// Runs `body`, and undoes what the model has done to its own variables.
    fn without_effects(&self, body: impl FnOnce() -> Result<()>) -> Result<()> {
        let mut variables = self.model.variables();
        variables.retain(tf::Variable::is_initialized);
        let before: Vec<_> = variables.iter().map(tf::Variable::value).collect();
        body()?;
        let undo = || {
            variables.iter().zip(before).try_for_each(|(variable, value)| variable.assign(value))
        };
        Ok(self.strategy.alone(undo)?)
    }
}
