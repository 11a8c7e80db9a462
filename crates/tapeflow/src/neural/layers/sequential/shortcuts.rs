//! The common layers, with their defaults, as methods of the builder.

use super::builder::SequentialBuilder;
use crate::neural::layers::{Dense, Dropout};

impl SequentialBuilder {
    /// Adds a [`Dense`] layer.
    #[track_caller]
    pub fn dense(self, units: usize) -> Self {
        self.sized(|inputs, dtype| Dense::builder(inputs, units).dtype(dtype).build())
    }

    /// Adds a [`Dropout`] layer.
    #[track_caller]
    pub fn dropout(self, rate: f64) -> Self {
        self.made_for(|_| Dropout::new(rate))
    }
}
