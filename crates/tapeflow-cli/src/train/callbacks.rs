//! What the command adds to a fit.

use tapeflow::Result;
use tapeflow::distribute::Strategy;
use tapeflow::optimizers::Optimizer;
use tapeflow::train::{Callback, Run};

use crate::messages::{note, print};

/// Announces a run that goes on from a checkpoint.
pub(super) struct Resumption {
    /// It replaces the rate that the checkpoint holds.
    pub(super) rate: Option<f64>,
    pub(super) steps_per_epoch: usize,
}

impl Callback for Resumption {
    fn on_start(&mut self, run: &mut Run) -> Result<()> {
        if run.saved_settings().is_none() {
            return Ok(());
        }
        let (steps, all) = (run.steps_done(), run.epochs().saturating_mul(self.steps_per_epoch));
        if steps <= all {
            note(format_args!("going on from the checkpoint after step {steps} of {all}"));
        }
        self.rate.map_or(Ok(()), |rate| run.optimizer().set_learning_rate(rate))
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
#[derive(Default)]
pub(super) struct Report {
    pub(super) has_trained: bool,
}

impl Callback for Report {
    fn on_step_end(&mut self, _: &mut Run) -> Result<()> {
        self.has_trained = true;
        Ok(())
    }

    fn on_epoch_end(&mut self, run: &mut Run) -> Result<()> {
        run.check_weights()?;
        let mut line = format!("epoch {}/{}:", run.epochs_done(), run.epochs());
        for (name, value) in run.measures().iter() {
            line += &match name {
                "loss" => format!(" loss {value:.6}"),
                "val_loss" => format!("; validation loss {value:.6}"),
                _ => format!(
                    ", {} {value:.4}",
                    name.strip_prefix("val_").unwrap_or(name).escape_debug()
                ),
            };
        }
        if Strategy::current().is_chief() {
            // A closed terminal or a full disk is no reason to lose the training.
            let _ = print(line);
        }
        Ok(())
    }
}
