//! One step of training.

use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Result;
use clap::ValueEnum;
use tapeflow::distribute::Distributed;
use tapeflow::optimizers::{Adagrad, Adam, AdamW, Optimizer, RmsProp, Sgd};
use tapeflow::{self as tf, DType, GradientTape, Tensor, Variable};

use super::dataset::Batch;
use super::loss::Measures;
use super::loss_scale::LossScale;
use super::objective::Objective;
use super::weights::Weights;

#[derive(Clone, Copy, ValueEnum)]
pub(super) enum Method {
    Sgd,
    Adam,
    Adamw,
    Rmsprop,
    Adagrad,
}

impl Method {
    /// The learning rate that Keras uses by default.
    fn default_rate(self) -> f64 {
        if let Self::Sgd = self { 1e-2 } else { 1e-3 }
    }

    fn of(self, variables: &[Variable], rate: f64) -> tf::Result<Box<dyn Optimizer>> {
        Ok(match self {
            Self::Sgd => Box::new(Sgd::new(variables, rate)?),
            Self::Adam => Box::new(Adam::new(variables, rate)?),
            Self::Adamw => Box::new(AdamW::new(variables, rate)?),
            Self::Rmsprop => Box::new(RmsProp::new(variables, rate)?),
            Self::Adagrad => Box::new(Adagrad::new(variables, rate)?),
        })
    }
}

pub(super) struct Trainer<'a> {
    pub(super) objective: &'a Objective<'a>,
    pub(super) optimizer: Distributed<Box<dyn Optimizer>>,
    pub(super) weights: Weights,
    variables: Vec<Variable>,
    /// Whether each variable has ever had a gradient.
    reached: Vec<AtomicBool>,
    loss_scale: Option<LossScale>,
}

impl<'a> Trainer<'a> {
    pub(super) fn new(
        objective: &'a Objective<'a>,
        weights: Weights,
        method: Method,
        rate: Option<f64>,
    ) -> Result<Self> {
        let variables = weights.trained_variables();
        let reached = variables.iter().map(|_| AtomicBool::new(false)).collect();
        let rate = rate.unwrap_or(method.default_rate());
        let optimizer =
            objective.strategy.optimizer(objective.model, method.of(&variables, rate)?)?;
        let is_mixed = objective.predictor.computes_in_f16()
            && variables.iter().all(|variable| variable.dtype() != DType::F16);
        let loss_scale = is_mixed.then(LossScale::new).transpose()?;
        Ok(Self { objective, optimizer, weights, variables, reached, loss_scale })
    }

    /// Begins the step that follows this many `steps` and [`updates`](Self::updates).
    pub(super) fn prepare(&self, steps: usize, updates: usize) -> tf::Result<()> {
        self.loss_scale.as_ref().map_or(Ok(()), |scale| scale.set(steps, updates))
    }

    pub(super) fn step(&self, batch: Batch) -> tf::Result<Measures> {
        let tape = GradientTape::new().watch_accessed_variables(false);
        tape.watch(&self.variables);
        let (measures, rows) = self.objective.measure_for_step(batch)?;
        let gradients = self.gradients(tape, &measures.0, &rows)?;
        for (flag, gradient) in self.reached.iter().zip(&gradients) {
            flag.fetch_or(gradient.is_some(), Ordering::Relaxed);
        }
        self.update(&gradients, &rows)?;
        self.objective.strategy.weighted_mean(measures, rows)
    }

    fn gradients(
        &self,
        tape: GradientTape,
        loss: &Tensor,
        rows: &Tensor,
    ) -> tf::Result<Vec<Option<Tensor>>> {
        let sources = tf::or_none(&self.variables);
        let Some(scale) = &self.loss_scale else { return tape.gradient(loss, sources) };
        let factor = scale.factor(rows, self.objective.strategy);
        let scaled = tape.gradient(loss * tf::cast(&factor, loss.dtype()), sources)?;
        let unscale = |gradient: Tensor| &gradient / tf::cast(&factor, gradient.dtype());
        Ok(scaled.into_iter().map(|gradient| gradient.map(unscale)).collect())
    }

    fn update(&self, gradients: &[Option<Tensor>], rows: &Tensor) -> tf::Result<()> {
        let Some(scale) = &self.loss_scale else {
            return self.optimizer.apply_weighted(gradients, rows);
        };
        let has_overflowed = scale.has_overflowed(gradients, self.objective.strategy);
        tf::cond(has_overflowed, || Ok(()), || self.optimizer.apply_weighted(gradients, rows))
    }

    /// Ends a step. As in Keras, a variable that has no gradient is not constrained.
    pub(super) fn constrain(&self) -> Result<()> {
        let flagged = self.variables.iter().zip(&self.reached);
        let reached = flagged.filter(|(_, flag)| flag.load(Ordering::Relaxed));
        self.objective.constrain(&reached.map(|(variable, _)| variable.clone()).collect::<Vec<_>>())
    }

    /// How many steps have changed the weights.
    pub(super) fn updates(&self) -> Result<usize> {
        Ok(self.optimizer.iterations().value().scalar::<i64>()?.try_into()?)
    }

    /// The names of the variables that no step has had a gradient for.
    pub(super) fn idle(&self) -> Vec<&str> {
        let flagged = self.weights.trained.iter().zip(&self.reached);
        let idle = flagged.filter(|(_, flag)| !flag.load(Ordering::Relaxed));
        idle.map(|(weight, _)| &*weight.label).collect()
    }
}
