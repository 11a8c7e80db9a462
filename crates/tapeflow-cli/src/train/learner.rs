//! The step that the trainer takes on a loaded model.

use std::sync::atomic::{AtomicBool, Ordering};

use tapeflow::layers::Mode;
use tapeflow::optimizers::{Descent, Optimizer};
use tapeflow::train::Step;
use tapeflow::{self as tf, DType, GradientTape, Result};

use super::dataset::Batch;
use super::method::Method;
use super::objective::Objective;
use super::weights::Weights;

pub(super) struct Learner<'a> {
    pub(super) objective: Objective<'a>,
    pub(super) weights: Weights,
    pub(super) optimizer: Descent,
    /// Whether each trained variable has ever had a gradient.
    reached: Vec<AtomicBool>,
}

impl<'a> Learner<'a> {
    pub(super) fn new(
        objective: Objective<'a>,
        weights: Weights,
        method: Method,
        rate: Option<f64>,
    ) -> Result<Self> {
        let variables = weights.trained_variables();
        let mut optimizer = method.of(&variables, rate)?;
        let has_f32_weights = variables.iter().all(|variable| variable.dtype() != DType::F16);
        if objective.predictor.computes_in_f16() && has_f32_weights {
            optimizer = optimizer.dynamic_loss_scale();
        }
        let reached = variables.iter().map(|_| AtomicBool::new(false)).collect();
        Ok(Self { objective, weights, optimizer, reached })
    }

    pub(super) fn step(&self, batch: Batch, step: &mut Step) -> Result<()> {
        let tape = (step.mode() == Mode::Training).then(|| self.tape());
        let loss = self.objective.record(batch, step)?;
        let Some(tape) = tape else { return Ok(()) };

        // A file may hold weights that this output does not use, which `minimize` would refuse.
        let gradients = step.gradients(&self.optimizer, tape, &loss)?;
        let mut updated = Vec::new();
        for (index, variable) in self.optimizer.trained_variables().iter().enumerate() {
            if gradients[index].is_some() {
                self.reached[index].store(true, Ordering::Relaxed);
                updated.push(variable.clone());
            }
        }
        step.apply(&self.optimizer, gradients)?;
        self.objective.constrain(&updated)
    }

    /// Whether a step on `batch` can be traced. It cannot if the model's ranks depend on its
    /// values.
    pub(super) fn is_traceable(&self, batch: Batch) -> bool {
        let variables = self.optimizer.trained_variables();
        let gradients = tf::function(|batch: Batch| {
            let tape = self.tape();
            let (loss, _) = self.objective.measure(batch, Mode::Training)?;
            self.objective.constrain(variables)?;
            tape.gradient(loss, tf::or_none(variables))
        });
        gradients.listing(batch).is_ok()
    }

    fn tape(&self) -> GradientTape {
        let tape = GradientTape::new().watch_accessed_variables(false);
        tape.watch(self.optimizer.trained_variables());
        tape
    }

    /// The names of the variables that no step has had a gradient for.
    pub(super) fn idle(&self) -> Vec<&str> {
        let flagged = self.weights.trained.iter().zip(&self.reached);
        let idle = flagged.filter(|(_, flag)| !flag.load(Ordering::Relaxed));
        idle.map(|(weight, _)| &*weight.label).collect()
    }
}
