//! Ending a fit that has stopped improving.

use super::monitor::{Monitor, Watch};
use crate::train::callback::Callback;
use crate::train::run::Run;
use crate::{Result, Variable};

/// Ends the fit when a measure has stopped improving.
#[derive(Debug)]
pub struct EarlyStopping {
    watch: Watch,
    patience: usize,
    min_delta: f64,
    start_from_epoch: usize,
    restores_best_weights: bool,
    /// Each of the model's variables, and then one that holds its best value.
    best_weights: Vec<(Variable, Variable)>,
}

impl EarlyStopping {
    /// Watches the measure that `monitor` names, such as `"val_loss"`.
    pub fn new(monitor: impl Into<Monitor>) -> Self {
        Self {
            watch: Watch::new(monitor.into()),
            patience: 0,
            min_delta: 0.0,
            start_from_epoch: 0,
            restores_best_weights: false,
            best_weights: Vec::new(),
        }
    }

    /// How many epochs in a row must fail to improve. By default, the first that does ends the fit.
    #[must_use]
    pub fn patience(self, patience: usize) -> Self {
        Self { patience, ..self }
    }

    /// The change that an improvement must exceed. By default, 0.
    #[must_use]
    pub fn min_delta(self, min_delta: f64) -> Self {
        Self { min_delta, ..self }
    }

    /// How many epochs to leave unwatched at the start. By default, none.
    #[must_use]
    pub fn start_from_epoch(self, start_from_epoch: usize) -> Self {
        Self { start_from_epoch, ..self }
    }

    /// Whether the model gets the weights of its best epoch back, however the fit ends. By default,
    /// false.
    #[must_use]
    pub fn restore_best_weights(self, restores_best_weights: bool) -> Self {
        Self { restores_best_weights, ..self }
    }

    fn stop_if_due(&self, run: &mut Run) -> Result<()> {
        if self.watch.record()?.wait >= self.patience.max(1) {
            run.stop();
        }
        Ok(())
    }
}

impl Callback for EarlyStopping {
    fn state(&mut self, run: &Run) -> Result<Vec<(String, Variable)>> {
        let weights = if self.restores_best_weights { run.variables() } else { vec![] };
        let with_copy = |weight: Variable| {
            let copy = weight.empty_twin();
            copy.store(&weight.current()?).map(|()| (weight, copy))
        };
        self.best_weights = weights.into_iter().map(with_copy).collect::<Result<_>>()?;
        // A record is of no use to a callback that restores weights, unless those were kept too.
        let kind = if self.restores_best_weights { "restoring" } else { "stopping" };
        self.watch.reset();
        let (name, record) = self.watch.start(kind, run)?;
        let copies = self.best_weights.iter().enumerate();
        let copies = copies.map(|(index, (_, copy))| (format!("{name}_{index}"), copy.clone()));
        Ok(copies.chain([(name.clone(), record)]).collect())
    }

    /// A run that had stopped does not go on from its checkpoint.
    fn on_start(&mut self, run: &mut Run) -> Result<()> {
        self.stop_if_due(run)
    }

    fn on_epoch_end(&mut self, run: &mut Run) -> Result<()> {
        if run.epochs_done() <= self.start_from_epoch {
            return Ok(());
        }
        if self.watch.judge(run, self.min_delta)?.wait == 0 {
            self.best_weights
                .iter()
                .try_for_each(|(weight, best)| best.store(&weight.current()?))?;
        }
        self.stop_if_due(run)
    }

    fn on_end(&mut self, _: &mut Run) -> Result<()> {
        let best_weights = std::mem::take(&mut self.best_weights);
        if best_weights.is_empty() || !self.watch.record()?.has_best() {
            return Ok(());
        }
        best_weights.iter().try_for_each(|(weight, best)| weight.store(&best.current()?))
    }
}
