//! Watching one measure for its best value.

use crate::engine::error::{ensure, error};
use crate::train::measures::VALIDATION;
use crate::train::run::Run;
use crate::{Result, Variable, constant};

/// The measure that a callback watches, and which way is better.
///
/// A plain name is enough for a loss or an error, which should fall, and for an accuracy, an AUC,
/// a precision, a recall, a score or an IoU, which should rise.
#[derive(Debug, Clone)]
pub struct Monitor {
    name: String,
    should_rise: Option<bool>,
}

impl Monitor {
    /// A measure that should fall.
    pub fn min(name: &str) -> Self {
        Self { name: name.to_owned(), should_rise: Some(false) }
    }

    /// A measure that should rise.
    pub fn max(name: &str) -> Self {
        Self { name: name.to_owned(), should_rise: Some(true) }
    }
}

impl From<&str> for Monitor {
    fn from(name: &str) -> Self {
        const FALLING: &[&str] = &["loss", "error"];
        const RISING: &[&str] = &["accuracy", "auc", "precision", "recall", "score", "iou", "io_u"];
        let is_among = |endings: &[&str]| endings.iter().any(|ending| name.ends_with(ending));
        let should_rise = (is_among(FALLING) || is_among(RISING)).then(|| is_among(RISING));
        Self { name: name.to_owned(), should_rise }
    }
}

/// A [`Monitor`], with the best value so far and two counts of epochs.
#[derive(Debug)]
pub(super) struct Watch {
    monitor: Monitor,
    /// The [`Record`], where a checkpoint can keep it. It is made when a fit starts.
    state: Option<Variable>,
}

#[derive(Clone, Copy)]
pub(super) struct Record {
    /// It is negated if the measure should rise, so that less is always better.
    best: f64,
    /// The epochs since the best one.
    pub(super) wait: usize,
    /// The epochs for which the callback is still to rest.
    pub(super) cooldown: usize,
}

impl Watch {
    pub(super) fn new(monitor: Monitor) -> Self {
        Self { monitor, state: None }
    }

    /// Forgets the record.
    pub(super) fn reset(&mut self) {
        self.state = None;
    }

    /// The record's variable, with its name in the checkpoint of a callback of this `kind`.
    pub(super) fn start(&mut self, kind: &str, run: &Run) -> Result<(String, Variable)> {
        let Monitor { name, should_rise } = &self.monitor;
        ensure!(
            should_rise.is_some(),
            InvalidArgument,
            "it is not known whether {name:?} should rise or fall; use `Monitor::max` or `min`"
        );
        ensure!(
            run.has_validation || !name.starts_with(VALIDATION),
            InvalidArgument,
            "a callback watches {name:?}, and the fit has no validation data"
        );
        if self.state.is_none() {
            self.state =
                Some(Variable::builder([f64::INFINITY, 0.0, 0.0]).trainable(false).build()?);
        }
        let goal = if *should_rise == Some(true) { "max" } else { "min" };
        Ok((format!("{kind}_{goal}_{name}"), self.state()?.clone()))
    }

    fn state(&self) -> Result<&Variable> {
        self.state.as_ref().ok_or_else(|| error!(InvalidArgument, "`state` was not called first"))
    }

    pub(super) fn record(&self) -> Result<Record> {
        let words: Vec<f64> = self.state()?.current()?.to_vec()?;
        Ok(Record { best: words[0], wait: words[1] as usize, cooldown: words[2] as usize })
    }

    pub(super) fn keep(&self, Record { best, wait, cooldown }: Record) -> Result<()> {
        self.state()?.store(&constant([best, wait as f64, cooldown as f64]))
    }

    /// Counts the epoch that has ended. The record's `wait` is 0 if that has beaten the best by
    /// more than `min_delta`.
    pub(super) fn judge(&self, run: &Run, min_delta: f64) -> Result<Record> {
        let (value, record) = (run.measures().get(&self.monitor.name)?, self.record()?);
        let value = if self.monitor.should_rise == Some(true) { -value } else { value };
        let record = match value + min_delta.abs() < record.best {
            true => Record { best: value, wait: 0, ..record },
            false => Record { wait: record.wait + 1, ..record },
        };
        self.keep(record).map(|()| record)
    }
}

impl Record {
    pub(super) fn has_best(self) -> bool {
        self.best < f64::INFINITY
    }
}
