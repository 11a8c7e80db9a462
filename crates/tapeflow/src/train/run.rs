//! A fit that is under way, as its callbacks see it.

use super::measures::{History, Measures};
use super::sums::Sums;
use crate::distribute::{Reduction, Strategy};
use crate::engine::device::on_host;
use crate::engine::error::ensure;
use crate::math::{is_finite, reduce_all};
use crate::neural::optimizers::Optimizer;
use crate::{Module, Result, Variable};

/// A fit that is under way. All that it tells is the same on every rank.
pub struct Run<'a> {
    pub(super) model: &'a dyn Module,
    pub(super) optimizers: &'a [Box<dyn Optimizer + 'a>],
    /// The variables of the callbacks.
    pub(super) callback_state: Vec<Variable>,
    pub(super) epochs: usize,
    /// How many batches the data has said that this epoch has.
    pub(super) batches: Option<usize>,
    pub(super) has_validation: bool,
    pub(super) progress: Progress,
    pub(super) last_step: Sums,
    pub(super) wants_to_stop: bool,
    /// How many epochs all callbacks have seen and saved.
    pub(super) settled_epochs: usize,
}

/// How far a run has come. With the variables, it is all that the run needs to go on.
#[derive(Default)]
pub(super) struct Progress {
    pub(super) seed: u64,
    pub(super) steps: usize,
    /// How many epochs have ended.
    pub(super) epoch: usize,
    /// How many steps the next epoch has taken, and their sums.
    pub(super) batch: usize,
    pub(super) sums: Sums,
    pub(super) history: History,
}

impl Run<'_> {
    /// The model.
    pub fn model(&self) -> &dyn Module {
        self.model
    }

    /// The optimizer, or the first of several.
    pub fn optimizer(&self) -> &dyn Optimizer {
        &*self.optimizers[0]
    }

    /// How many epochs were asked for.
    pub fn epochs(&self) -> usize {
        self.epochs
    }

    /// How many epochs have ended, those before a checkpoint included.
    pub fn epochs_done(&self) -> usize {
        self.progress.epoch
    }

    /// How many steps have been taken, in all epochs.
    pub fn steps_done(&self) -> usize {
        self.progress.steps
    }

    /// The measures of this epoch so far, or between epochs those of the last one.
    pub fn measures(&self) -> Measures {
        match self.progress.batch {
            0 => self.progress.history.0.last().cloned().unwrap_or_default(),
            _ => self.progress.sums.measures(),
        }
    }

    /// The measures of the last step alone.
    pub fn step_measures(&self) -> Measures {
        self.last_step.measures()
    }

    /// The measures of the epochs that have ended.
    pub fn history(&self) -> &History {
        &self.progress.history
    }

    /// Adds a measure to the last epoch that has ended, for the history and for later callbacks.
    pub fn record(&mut self, name: &str, value: f64) {
        if let Some(last) = self.progress.history.0.last_mut() {
            last.set(name, value);
        }
    }

    /// Ends the run before its next step, on all ranks. An epoch that is cut short is not
    /// validated, and is not in the history.
    pub fn stop(&mut self) {
        self.wants_to_stop = true;
    }

    /// Fails if training has made a weight NaN or infinite, as a finite loss may.
    pub(super) fn check_weights(&self) -> Result<()> {
        let trained = self.optimizers.iter().flat_map(|optimizer| optimizer.trained_variables());
        for weight in trained.filter(|weight| weight.dtype().is_floating()) {
            let is_sound: bool = reduce_all(is_finite(weight.current()?), ..).scalar()?;
            let (name, steps) = (weight.name(), self.progress.steps);
            ensure!(
                is_sound,
                NotFinite,
                "the weight {name:?} is no longer finite after step {steps}"
            );
        }
        Ok(())
    }
}

/// Whether each flag is set on any rank. A clock and a signal are each rank's own, but all must act
/// at the same step.
pub(super) fn on_any_rank<const N: usize>(flags: [bool; N]) -> Result<[bool; N]> {
    let strategy = Strategy::current();
    if strategy.size() == 1 {
        return Ok(flags);
    }
    let votes = on_host(|| strategy.all_reduce(flags.map(i32::from), Reduction::Sum));
    let votes: Vec<i32> = votes.to_vec()?;
    Ok(std::array::from_fn(|index| votes[index] > 0))
}
