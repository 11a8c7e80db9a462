//! A fit that is under way, as its callbacks see it.

use std::collections::BTreeMap;

use super::measures::{History, Measures};
use super::sums::Sums;
use crate::distribute::{Reduction, Strategy};
use crate::engine::device::on_host;
use crate::engine::error::bail;
use crate::engine::tensor::IdSet;
use crate::math::{is_finite, reduce_all};
use crate::neural::optimizers::Optimizer;
use crate::{Module, Result, Variable};

/// A fit that is under way. All that it tells is the same on every rank.
pub struct Run<'a> {
    pub(super) model: &'a dyn Module,
    pub(super) optimizers: &'a [Box<dyn Optimizer + 'a>],
    /// The trained variables that the model does not hold, such as those of a loss.
    pub(super) other_weights: Vec<Variable>,
    /// The variables of the callbacks.
    pub(super) callback_state: BTreeMap<String, Variable>,
    pub(super) epochs: usize,
    /// How many batches the data has said that this epoch has.
    pub(super) batches: Option<usize>,
    pub(super) has_validation: bool,
    pub(super) progress: Progress,
    pub(super) last_step: Sums,
    pub(super) wants_to_stop: bool,
    /// How many epochs all callbacks have seen and saved.
    pub(super) settled_epochs: usize,
    pub(super) saved_settings: Option<Vec<String>>,
    /// The variables that must stay finite.
    pub(super) guarded: Vec<Variable>,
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

impl<'a> Run<'a> {
    /// The model.
    pub fn model(&self) -> &dyn Module {
        self.model
    }

    /// The optimizer, or the first of several.
    pub fn optimizer(&self) -> &'a (impl Optimizer + 'a) {
        &self.optimizers[0]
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

    /// If the run has gone on from a checkpoint, the settings that it was saved with.
    pub fn saved_settings(&self) -> Option<&[String]> {
        self.saved_settings.as_deref()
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

    /// The variables of the model, and the others that are trained.
    pub(super) fn variables(&self) -> Vec<Variable> {
        let mut variables = (self.model, &self.other_weights).variables();
        variables.retain(Variable::is_initialized);
        variables
    }

    /// Adds a callback's variables. A name that is taken gets a mark, so each callback of a kind
    /// keeps its own.
    pub(super) fn keep_state(&mut self, state: Vec<(String, Variable)>) {
        for (mut name, variable) in state {
            while self.callback_state.contains_key(&name) {
                name.push('+');
            }
            self.callback_state.insert(name, variable);
        }
    }

    pub(super) fn trains(&self, variable: &Variable) -> bool {
        trained(self.optimizers).any(|other| other == variable)
    }

    /// Fails if a variable has been thawed that no optimizer would train.
    pub(super) fn check_thawed(&self) -> Result<()> {
        for (path, variable) in &self.model.named_variables() {
            if variable.is_thawed() && !self.trains(variable) {
                bail!(
                    InvalidArgument,
                    "the variable {path:?} has been thawed, and the optimizer does not train it; \
                     make the optimizer while the variable is trainable"
                );
            }
        }
        Ok(())
    }

    /// Guards the trained weights, and the model's own state, such as batch statistics. A model may
    /// start some of that at an infinity.
    pub(super) fn guard_weights(&mut self) -> Result<()> {
        self.guarded = trained(self.optimizers).cloned().collect();
        for state in self.model.variables() {
            let may_change = !state.trainable() && !state.is_frozen() && state.is_initialized();
            if may_change && holds_finite(&state)? {
                self.guarded.push(state);
            }
        }
        Ok(())
    }

    /// Fails if training has made a weight NaN or infinite, as a finite loss may. A fit checks this
    /// before each checkpoint, and at its end.
    pub fn check_weights(&self) -> Result<()> {
        for weight in &self.guarded {
            if !holds_finite(weight)? {
                let (name, steps) = (weight.name(), self.progress.steps);
                let named = self.model.named_variables().into_iter().find(|(_, own)| own == weight);
                let path = named.map(|(path, _)| format!(" at {path:?}")).unwrap_or_default();
                bail!(
                    NotFinite,
                    "the weight {name:?}{path} is no longer finite after step {steps}"
                );
            }
        }
        Ok(())
    }
}

fn trained<'a>(optimizers: &'a [Box<dyn Optimizer + 'a>]) -> impl Iterator<Item = &'a Variable> {
    optimizers.iter().flat_map(|optimizer| optimizer.trained_variables())
}

/// The variables that `optimizers` train and `model` lacks.
pub(super) fn other_weights(
    model: &dyn Module,
    optimizers: &[Box<dyn Optimizer + '_>],
) -> Vec<Variable> {
    let mut seen: IdSet = model.variables().iter().map(Variable::id).collect();
    trained(optimizers).filter(|variable| seen.insert(variable.id())).cloned().collect()
}

fn holds_finite(variable: &Variable) -> Result<bool> {
    match variable.dtype().is_floating() {
        true => reduce_all(is_finite(variable.current()?), ..).scalar(),
        false => Ok(true),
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
