//! Training a model as Keras's `fit` does.

use std::collections::BTreeMap;
use std::sync::{Arc, MutexGuard, PoisonError};

use serde_json::Value;

use super::call::Flow;
use super::compile::Compile;
use super::compile::losses::{Loss, Reduction, loss};
use super::compile::metrics::metric;
use super::compile::optimizer::{innermost, optimizer};
use super::compile::progress::Progress;
use super::compile::settings::per_output;
use super::config::json::{identifier, number, print, unwrapped};
use super::model::{Model, Training, ordered_inputs};
use super::network::Output;
use super::storage::by_path::OPTIMIZER;
use crate::engine::error::{bail, ensure, error};
use crate::engine::op::try_compose;
use crate::engine::ops::cast::cast_if_needed;
use crate::io::NamedTensors;
use crate::layers::{Mode, with_penalties};
use crate::metrics::Metric;
use crate::optimizers::{Descent, Optimizer, Sgd};
use crate::train::{OwnStep, Step, Trainer, aligned, product};
use crate::{
    DType, Error, GradientTape, Module, Result, Tensor, Traceable, Variable, add_n, broadcast_to,
};
use crate::{logical_and, math, reduce_mean, select};

/// A batch for a [`Model`]'s trainer. It is made from `(inputs, labels)` or
/// `(inputs, labels, weights)`, with a weight for each example or for each of its steps.
///
/// Inputs and labels are each one tensor, or [`NamedTensors`] by the names of the model's inputs
/// and outputs.
#[derive(Debug, Clone, Traceable)]
pub struct Batch {
    labels: NamedTensors,
    inputs: NamedTensors,
    weights: Option<Tensor>,
}

/// One tensor, or several by their names.
#[doc(hidden)]
pub trait Columns {
    fn named(self) -> NamedTensors;
}

impl Columns for Tensor {
    fn named(self) -> NamedTensors {
        [("", self)].into()
    }
}

impl Columns for NamedTensors {
    fn named(self) -> Self {
        self
    }
}

impl Columns for BTreeMap<String, Tensor> {
    fn named(self) -> NamedTensors {
        self.into()
    }
}

impl<X: Columns, Y: Columns> From<(X, Y)> for Batch {
    fn from((inputs, labels): (X, Y)) -> Self {
        Self { labels: labels.named(), inputs: inputs.named(), weights: None }
    }
}

impl<X: Columns, Y: Columns> From<(X, Y, Tensor)> for Batch {
    fn from((inputs, labels, weights): (X, Y, Tensor)) -> Self {
        Self { weights: Some(weights), ..(inputs, labels).into() }
    }
}

/// What is measured of one output.
struct Goal {
    loss: Option<Loss>,
    factor: f64,
    /// Each with its name, and whether it counts examples by their weights.
    metrics: Vec<(String, Arc<dyn Metric>, bool)>,
}

impl Model {
    /// Changes the optimizer, the losses or the metrics, as Keras's `compile` does.
    pub fn compile(&mut self, choices: &Compile) -> Result<()> {
        try_compose("Compile", [], |[]| {
            let is_half = |policy: super::unit::Policy| {
                policy.flows == DType::F16 && policy.weights == DType::F32
            };
            let needs_scale =
                self.unit.walk().iter().any(|(_, own)| own.policy.is_some_and(is_half));
            let compiled =
                choices.apply(&self.description.compiled, &self.network.outputs, needs_scale)?;
            let class =
                |compiled: &Value| identifier(innermost(&compiled["optimizer"])).to_lowercase();
            let is_same = class(&compiled) == class(&self.description.compiled);
            let progress = self.progress()?.filter(|_| is_same);
            *self.training() = progress.map_or(Training::NotStarted, Training::Stored);
            self.description
                .remnants
                .tensors
                .retain(|path, _| is_same || !path.starts_with(OPTIMIZER));
            self.description.compiled = compiled;
            Ok(())
        })
    }

    /// The arguments of `compile`, as Keras serialises them in JSON.
    pub fn compile_config(&self) -> Option<String> {
        let compiled = &self.description.compiled;
        compiled.as_object().filter(|fields| !fields.is_empty()).map(|_| print(compiled))
    }

    /// The outputs that have a loss, each with that loss's name in Keras.
    pub fn losses(&self) -> Result<Vec<(&str, String)>> {
        let losses =
            per_output(&self.description.compiled["loss"], &self.network.outputs, "losses")?;
        let name = |loss: &Value| {
            let name = identifier(loss);
            super::config::json::snake_case(
                super::compile::losses::class_called(name).unwrap_or(name),
            )
        };
        let named = self.outputs().zip(losses).filter(|(_, loss)| !loss.is_null());
        Ok(named.map(|((output, _), loss)| (output, name(&loss))).collect())
    }

    /// A trainer that takes the steps of Keras's `fit`, with the model's losses, metrics and
    /// optimizer. [`save`](Self::save) then writes that optimizer's state.
    ///
    /// The optimizer goes on from its state, unless a weight that it has no state for has become
    /// trainable.
    pub fn trainer(&self) -> Result<Trainer<'_, OwnStep<'_, Batch>>> {
        try_compose("Trainer", [], |[]| self.trainer_with(self.optimizer()?))
    }

    /// As [`trainer`](Self::trainer), to `evaluate` with. It needs no optimizer and no trainable
    /// weight, and cannot fit.
    pub fn evaluator(&self) -> Result<Trainer<'_, OwnStep<'_, Batch>>> {
        let idle = Sgd::new(&[Variable::builder(0f32).name("of an evaluator").build()?], 0.0)?;
        try_compose("Trainer", [], |[]| self.trainer_with(Arc::new(idle.into_dyn())))
    }

    fn trainer_with(&self, optimizer: Arc<Descent>) -> Result<Trainer<'_, OwnStep<'_, Batch>>> {
        let (goals, own) = (self.goals()?, Arc::clone(&optimizer));
        Ok(Trainer::with_step(self, optimizer, move |batch, step| {
            self.step(&goals, &own, batch, step)
        }))
    }

    fn training(&self) -> MutexGuard<'_, Training> {
        self.training.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn live_optimizer(&self) -> Option<Arc<Descent>> {
        if let Training::Live(optimizer) = &*self.training() {
            Some(Arc::clone(optimizer))
        } else {
            None
        }
    }

    pub(super) fn progress(&self) -> Result<Option<Progress>> {
        match &*self.training() {
            Training::NotStarted => Ok(None),
            Training::Stored(progress) => Ok(Some(progress.clone())),
            Training::Live(own) => {
                Progress::of(own, &self.description.compiled["optimizer"]).map(Some)
            }
        }
    }

    fn optimizer(&self) -> Result<Arc<Descent>> {
        let (variables, serialized) =
            (self.trainable_variables(), &self.description.compiled["optimizer"]);
        ensure!(
            !serialized.is_null(),
            InvalidArgument,
            "the model was saved uncompiled; call `compile`"
        );
        if let Some(live) = self.live_optimizer().filter(|own| own.trained_variables() == variables)
        {
            return Ok(live);
        }
        let new = Arc::new(optimizer(serialized, &variables)?);
        if let Some(progress) = self.progress()?.filter(|own| own.covers(&variables)) {
            progress.restore(&new, serialized)?;
        }
        *self.training() = Training::Live(Arc::clone(&new));
        Ok(new)
    }

    fn goals(&self) -> Result<Vec<Goal>> {
        let (compiled, outputs) = (&self.description.compiled, &self.network.outputs);
        let of_outputs = |name: &str, what| per_output(&compiled[name], outputs, what);
        let (losses, factors) =
            (of_outputs("loss", "losses")?, of_outputs("loss_weights", "loss weights")?);
        ensure!(
            losses.iter().any(|own| !own.is_null()),
            InvalidArgument,
            "the model has no loss; call `compile`"
        );
        let (plain, weighted) =
            (of_outputs("metrics", "metrics")?, of_outputs("weighted_metrics", "metrics")?);
        let goal = |(index, Output { label, spec, .. }): (usize, &Output)| {
            let has_one_score = spec.shape.rank() < 2 || spec.shape.iter().last() == Some(Some(1));
            let mut metrics: Vec<(String, _, _)> = Vec::new();
            for (listed, is_weighted) in [(&plain[index], false), (&weighted[index], true)] {
                for serialized in flattened(listed) {
                    let (mut name, metric) = metric(serialized, has_one_score)?;
                    if outputs.len() > 1 && !name.starts_with(&format!("{label}_")) {
                        name = format!("{label}_{name}");
                    }
                    while metrics.iter().any(|own| own.0 == name) {
                        name = format!("weighted_{name}");
                    }
                    metrics.push((name, metric, is_weighted));
                }
            }
            let loss = Some(&losses[index]).filter(|own| !own.is_null()).map(loss).transpose()?;
            Ok(Goal { loss, factor: number(&factors[index]).unwrap_or(1.0), metrics })
        };
        outputs.iter().enumerate().map(goal).collect()
    }

    /// The labels of each output. A lone tensor is for the only output that has a loss.
    fn ordered_labels(&self, goals: &[Goal], labels: &NamedTensors) -> Result<Vec<Option<Tensor>>> {
        let (outputs, losses) =
            (&self.network.outputs, goals.iter().filter(|own| own.loss.is_some()).count());
        let is_output = |name: &&str| outputs.iter().any(|own| own.is_called(name));
        let lone = labels
            .iter()
            .find(|(name, _)| labels.names().len() == 1 && losses == 1 && !is_output(name));
        if let (Some(name), None) = (labels.names().find(|name| !is_output(name)), lone) {
            bail!(InvalidArgument, "there are labels for {name:?}, which is no output");
        }
        let of_output = |(output, goal): (&Output, &Goal)| {
            let own = labels.iter().find(|(name, _)| output.is_called(name));
            match own.or(lone.filter(|_| goal.loss.is_some())) {
                None if goal.loss.is_some() => {
                    Err(error!(InvalidArgument, "the output {:?} has no labels", output.label))
                }
                found => Ok(found.map(|(_, labels)| labels.clone())),
            }
        };
        outputs.iter().zip(goals).map(of_output).collect()
    }

    fn step(
        &self,
        goals: &[Goal],
        optimizer: &Descent,
        batch: Batch,
        step: &mut Step,
    ) -> Result<()> {
        let is_training = step.mode() == Mode::Training;
        let inputs =
            ordered_inputs(&self.network, &batch.inputs)?.into_iter().map(Flow::from).collect();
        let labels = self.ordered_labels(goals, &batch.labels)?;
        let tape = is_training.then(GradientTape::new);
        let (outputs, penalties) = with_penalties(self, || self.network.run(inputs, is_training));
        let (outputs, mut means) = (outputs?, Vec::new());

        for (index, goal) in goals.iter().enumerate() {
            let (Some(loss), Some(labels)) = (&goal.loss, &labels[index]) else { continue };
            means.push((
                index,
                reduced(loss, labels, &outputs[index], batch.weights.as_ref(), step)?,
            ));
        }
        let terms = means.iter().map(|(index, mean)| mean * goals[*index].factor).chain(penalties);
        let total =
            add_n(terms.map(|term| cast_if_needed(term, means[0].1.dtype())).collect::<Vec<_>>());
        step.record("loss", &total);
        for (index, mean) in means.iter().filter(|_| means.len() > 1) {
            step.record(&format!("{}_loss", self.network.outputs[*index].label), mean);
        }
        if let Some(tape) = tape {
            // As in Keras, a weight that no loss reaches is left alone.
            let gradients = step.gradients(optimizer, tape, &total)?;
            step.apply(optimizer, gradients)?;
        }

        for ((goal, output), labels) in goals.iter().zip(&outputs).zip(&labels) {
            for ((name, metric, is_weighted), labels) in
                goal.metrics.iter().zip(labels.iter().cycle())
            {
                let weights =
                    product(batch.weights.iter().filter(|_| *is_weighted).chain(&output.mask))?;
                let sums = metric.sums(labels.clone(), output.values.clone(), weights);
                step.add_sums(name.clone(), Arc::clone(metric), sums);
            }
        }
        Ok(())
    }
}

/// The entries of nested lists.
fn flattened(value: &Value) -> Vec<&Value> {
    match unwrapped(value) {
        Value::Null => Vec::new(),
        Value::Array(all) => all.iter().flat_map(flattened).collect(),
        _ => vec![value],
    }
}

/// The loss of one output over a batch.
fn reduced(
    loss: &Loss,
    labels: &Tensor,
    output: &Flow,
    weights: Option<&Tensor>,
    step: &Step,
) -> Result<Tensor> {
    let (mut values, counted) = loss.each(labels.clone(), output)?;
    // Some losses are of the whole batch already.
    if values.rank()? == 0 {
        return Ok(weights.into_iter().fold(values, |loss, own| {
            reduce_mean(cast_if_needed(own.clone(), loss.dtype()), ..) * loss
        }));
    }
    let spread = |x: &Tensor, what| {
        Ok::<_, Error>(broadcast_to(aligned(x, &values, what)?, values.dynamic_shape()))
    };
    let padding = output.mask.as_ref().map(|mask| spread(mask, "the mask")).transpose()?;
    let mask = counted.into_iter().chain(padding).reduce(logical_and);
    let weights = weights
        .map(|own| spread(&cast_if_needed(own.clone(), values.dtype()), "the weights"))
        .transpose()?;
    let kept = |x: Tensor| mask.iter().fold(x, |x, mask| select(mask, x, 0));
    values = kept(weights.iter().fold(values, math::multiply_no_nan));
    Ok(match (loss.reduction, weights, &mask) {
        (Reduction::Sum, ..) => step.sum(values),
        (Reduction::WeightedMean, Some(weights), _) => step.masked_mean(values, kept(weights)),
        (_, _, Some(mask)) => step.masked_mean(values, mask.clone()),
        (_, _, None) => reduce_mean(values, ..),
    })
}
