//! Lowering the learning rate when a fit has stopped improving.

use super::monitor::{Monitor, Watch};
use crate::engine::error::ensure;
use crate::engine::ops::convert;
use crate::neural::optimizers::Optimizer;
use crate::train::callback::Callback;
use crate::train::run::Run;
use crate::{DType, Result, Variable, constant};

/// Lowers the learning rate when a measure has stopped improving. It adds each epoch's rate to the
/// history, as `learning_rate`.
#[derive(Debug)]
pub struct ReduceLrOnPlateau {
    watch: Watch,
    factor: f64,
    patience: usize,
    min_delta: f64,
    cooldown: usize,
    min_lr: f64,
}

impl ReduceLrOnPlateau {
    /// Watches the measure that `monitor` names, such as `"val_loss"`.
    pub fn new(monitor: impl Into<Monitor>) -> Self {
        let watch = Watch::new(monitor.into());
        Self { watch, factor: 0.1, patience: 10, min_delta: 1e-4, cooldown: 0, min_lr: 0.0 }
    }

    /// What the rate is multiplied by. By default, 0.1.
    #[must_use]
    pub fn factor(self, factor: f64) -> Self {
        Self { factor, ..self }
    }

    /// How many epochs in a row must fail to improve. By default, 10.
    #[must_use]
    pub fn patience(self, patience: usize) -> Self {
        Self { patience, ..self }
    }

    /// The change that an improvement must exceed. By default, 10⁻⁴.
    #[must_use]
    pub fn min_delta(self, min_delta: f64) -> Self {
        Self { min_delta, ..self }
    }

    /// How many epochs to wait after a change, before counting again. By default, none.
    #[must_use]
    pub fn cooldown(self, cooldown: usize) -> Self {
        Self { cooldown, ..self }
    }

    /// The rate below which it does not go. By default, 0.
    #[must_use]
    pub fn min_lr(self, min_lr: f64) -> Self {
        Self { min_lr, ..self }
    }
}

impl Callback for ReduceLrOnPlateau {
    fn state(&mut self, run: &Run) -> Result<Vec<(String, Variable)>> {
        let factor = self.factor;
        ensure!(
            (0.0..1.0).contains(&factor),
            InvalidArgument,
            "a factor of {factor} lowers no rate"
        );
        ensure!(
            !run.optimizer().has_schedule(),
            InvalidArgument,
            "a schedule sets the learning rate, so `ReduceLrOnPlateau` cannot lower it"
        );
        self.watch.reset();
        Ok(vec![self.watch.start("plateau", run)?])
    }

    fn on_epoch_end(&mut self, run: &mut Run) -> Result<()> {
        let variable = run.optimizer().learning_rate().clone();
        let rate: f64 = convert(&variable.current()?, DType::F64)?.scalar()?;
        run.record("learning_rate", rate);

        let mut record = self.watch.judge(run, self.min_delta)?;
        if record.cooldown > 0 {
            record.cooldown -= 1;
            // The epoch that ends the rest is the first to count.
            record.wait = usize::from(record.cooldown == 0 && record.wait > 0);
        }
        let lower = convert(&constant((rate * self.factor).max(self.min_lr)), variable.dtype())?;
        let is_lower = convert(&lower, DType::F64)?.scalar::<f64>()? < rate;
        if record.wait >= self.patience.max(1) && is_lower {
            variable.store(&lower)?;
            (record.wait, record.cooldown) = (0, self.cooldown);
        }
        self.watch.keep(record)
    }
}
