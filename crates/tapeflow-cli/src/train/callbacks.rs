//! What the command adds to a fit.

use tapeflow::distribute::Strategy;
use tapeflow::optimizers::Optimizer;
use tapeflow::train::{Callback, Run};
use tapeflow::{Error, ErrorKind, Result};

use super::learner::Learner;
use super::objective::Regime;
use super::weights::Snapshot;
use crate::messages::{note, print};

/// Checks and announces a run that goes on from a checkpoint.
pub(super) struct Resumption<'a> {
    pub(super) learner: &'a Learner<'a>,
    /// It replaces the rate that the checkpoint holds.
    pub(super) rate: Option<f64>,
    pub(super) steps_per_epoch: usize,
    /// How many lines of settings this release saves.
    pub(super) settings: usize,
}

impl Resumption<'_> {
    /// The first release's checkpoints do not say what was frozen, and it had no training mode.
    fn check_first_release(&self) -> Result<()> {
        let Learner { weights, objective, .. } = self.learner;
        if let Some(label) = weights.left_out.first_changed()? {
            let message = format!(
                "the checkpoint's run trained {label:?}, which this one's --freeze leaves alone"
            );
            return Err(Error::new(ErrorKind::InvalidArgument, message));
        }
        if weights.frozen_in_keras > 0 || objective.regime != Regime::Serving {
            note(
                "up to this checkpoint, layers frozen in Keras were trained and no training mode \
                 was used; a new --checkpoint-dir starts again from the model",
            );
        }
        Ok(())
    }
}

impl Callback for Resumption<'_> {
    fn on_start(&mut self, run: &mut Run) -> Result<()> {
        let Some(saved) = run.saved_settings() else { return Ok(()) };
        if saved.len() < self.settings {
            self.check_first_release()?;
        }
        let (steps, all) = (run.steps_done(), run.epochs().saturating_mul(self.steps_per_epoch));
        if steps <= all {
            note(format_args!("going on from the checkpoint after step {steps} of {all}"));
        }
        self.rate.map_or(Ok(()), |rate| self.learner.optimizer.set_learning_rate(rate))
    }
}

/// Undoes what a signature does to its own variables in validation.
#[derive(Default)]
pub(super) struct PureValidation(Option<Snapshot>);

impl Callback for PureValidation {
    fn on_validation_start(&mut self, run: &mut Run) -> Result<()> {
        self.0 = Some(Snapshot::of(run.model().variables()));
        Ok(())
    }

    fn on_validation_end(&mut self, _: &mut Run) -> Result<()> {
        self.0.take().map_or(Ok(()), |before| before.restore())
    }
}

/// Checks the weights after each step. A model that replaces NaN in its output may still get it in
/// a gradient.
pub(super) struct EachStepFinite;

impl Callback for EachStepFinite {
    fn on_step_end(&mut self, run: &mut Run) -> Result<()> {
        run.check_weights()
    }
}

/// Prints each epoch's measures.
pub(super) struct Report<'a> {
    learner: &'a Learner<'a>,
    pub(super) has_trained: bool,
    has_reported: bool,
}

impl<'a> Report<'a> {
    pub(super) fn new(learner: &'a Learner<'a>) -> Self {
        Self { learner, has_trained: false, has_reported: false }
    }
}

impl Callback for Report<'_> {
    fn on_step_end(&mut self, _: &mut Run) -> Result<()> {
        self.has_trained = true;
        Ok(())
    }

    fn on_epoch_end(&mut self, run: &mut Run) -> Result<()> {
        run.check_weights()?;
        if self.has_trained && !std::mem::replace(&mut self.has_reported, true) {
            let idle = self.learner.idle();
            if !idle.is_empty() {
                note(format_args!(
                    "the loss does not reach these variables, which are left alone: {idle:?}"
                ));
            }
        }
        let mut line = format!("epoch {}/{}:", run.epochs_done(), run.epochs());
        for (name, value) in run.measures().iter() {
            line += &match name {
                "loss" => format!(" loss {value:.6}"),
                "val_loss" => format!("; validation loss {value:.6}"),
                _ => format!(", accuracy {value:.4}"),
            };
        }
        if Strategy::current().is_chief() {
            // A closed terminal or a full disk is no reason to lose the training.
            let _ = print(line);
        }
        Ok(())
    }
}
