//! One step of training.

use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Result, ensure};
use clap::ValueEnum;
use tapeflow::distribute::Distributed;
use tapeflow::optimizers::{Adagrad, Adam, AdamW, Optimizer, RmsProp, Sgd};
use tapeflow::{self as tf, GradientTape, Variable};

use super::dataset::Batch;
use super::objective::{Measures, Objective};

#[derive(Clone, Copy, ValueEnum)]
pub(super) enum Method {
    Sgd,
    Adam,
    Adamw,
    Rmsprop,
    Adagrad,
}

impl Method {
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
    keys: Vec<String>,
    variables: Vec<Variable>,
    /// Whether each variable has ever had a gradient.
    reached: Vec<AtomicBool>,
}

impl<'a> Trainer<'a> {
    pub(super) fn new(
        objective: &'a Objective<'a>,
        weights: Vec<(String, Variable)>,
        method: Method,
        rate: f64,
    ) -> Result<Self> {
        let (keys, variables): (Vec<_>, Vec<_>) = weights.into_iter().unzip();
        let reached = keys.iter().map(|_| AtomicBool::new(false)).collect();
        let optimizer =
            objective.strategy.optimizer(objective.model, method.of(&variables, rate)?)?;
        Ok(Self { objective, optimizer, keys, variables, reached })
    }

    pub(super) fn step(&self, batch: Batch) -> tf::Result<Measures> {
        let tape = GradientTape::new().watch_accessed_variables(false);
        tape.watch(&self.variables);
        let (measures, rows) = self.objective.measure_part(batch)?;
        let gradients = tape.gradient(&measures.0, tf::or_none(&self.variables))?;
        for (flag, gradient) in self.reached.iter().zip(&gradients) {
            flag.fetch_or(gradient.is_some(), Ordering::Relaxed);
        }
        self.optimizer.apply_weighted(&gradients, &rows)?;
        self.objective.strategy.weighted_mean(measures, rows)
    }

    /// The variables that are trained, with their keys.
    pub(super) fn weights(&self) -> impl Iterator<Item = (&String, &Variable)> {
        self.keys.iter().zip(&self.variables)
    }

    /// The keys of those that no step has had a gradient for.
    pub(super) fn idle(&self) -> Vec<&String> {
        let flagged = self.keys.iter().zip(&self.reached);
        flagged.filter(|(_, flag)| !flag.load(Ordering::Relaxed)).map(|(key, _)| key).collect()
    }

    pub(super) fn check_finite(&self) -> Result<()> {
        for (key, weight) in self.weights().filter(|(_, weight)| weight.dtype().is_floating()) {
            ensure!(
                tf::reduce_all(tf::math::is_finite(weight), ..).scalar::<bool>()?,
                "the weight {key:?} is no longer finite, so nothing is saved; lower --learning-rate"
            );
        }
        Ok(())
    }
}
