//! The loss and the accuracy of an epoch so far.

use std::fmt;

use anyhow::Result;
use tapeflow::{self as tf, DType, Tensor};

use super::dataset::Batch;
use super::loss::Measures;
use crate::devices::on_host;

/// Sums over examples.
#[derive(Clone, Copy, Default)]
pub(super) struct Means {
    examples: f64,
    loss: f64,
    /// How many examples were classified, and how many of them rightly.
    guesses: f64,
    right: f64,
}

impl Means {
    /// Adds what `measure` finds of `batch`.
    pub(super) fn add(
        &mut self,
        batch: Batch,
        measure: impl FnOnce(Batch) -> tf::Result<Measures>,
    ) -> Result<()> {
        let count = batch.1.dims()?[0] as f64;
        let total = |mean: Tensor| {
            on_host(|| tf::cast(mean, DType::F64)).scalar().map(|mean: f64| mean * count)
        };
        let (loss, accuracy) = measure(batch)?;
        self.examples += count;
        self.loss += total(loss)?;
        if let Some(accuracy) = accuracy {
            self.guesses += count;
            self.right += total(accuracy)?;
        }
        Ok(())
    }

    pub(super) fn merge(&mut self, other: Self) {
        *self = Self::from_sums(std::array::from_fn(|i| self.sums()[i] + other.sums()[i]));
    }

    pub(super) fn loss(&self) -> f64 {
        self.loss / self.examples
    }

    pub(super) fn accuracy(&self) -> Option<f64> {
        (self.guesses > 0.0).then(|| self.right / self.guesses)
    }

    pub(super) fn sums(&self) -> [f64; 4] {
        [self.examples, self.loss, self.guesses, self.right]
    }

    pub(super) fn from_sums([examples, loss, guesses, right]: [f64; 4]) -> Self {
        Self { examples, loss, guesses, right }
    }
}

impl fmt::Display for Means {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "loss {:.6}", self.loss())?;
        self.accuracy().map_or(Ok(()), |accuracy| write!(f, ", accuracy {accuracy:.4}"))
    }
}
