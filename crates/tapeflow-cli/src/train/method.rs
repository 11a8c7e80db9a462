//! Which of the library's optimizers the flags ask for.

use clap::ValueEnum;
use tapeflow::optimizers::{Adagrad, Adam, AdamW, Descent, RmsProp, Sgd};
use tapeflow::{Result, Variable};

#[derive(Clone, Copy, ValueEnum)]
pub(super) enum Method {
    Sgd,
    Adam,
    Adamw,
    Rmsprop,
    Adagrad,
}

impl Method {
    /// Without a `rate`, the optimizer has Keras's.
    pub(super) fn of(self, variables: &[Variable], rate: Option<f64>) -> Result<Descent> {
        let rate = rate.unwrap_or(if let Self::Sgd = self { 1e-2 } else { 1e-3 });
        Ok(match self {
            Self::Sgd => Sgd::new(variables, rate)?.into_dyn(),
            Self::Adam => Adam::new(variables, rate)?.into_dyn(),
            Self::Adamw => AdamW::new(variables, rate)?.into_dyn(),
            Self::Rmsprop => RmsProp::new(variables, rate)?.into_dyn(),
            Self::Adagrad => Adagrad::new(variables, rate)?.into_dyn(),
        })
    }
}
