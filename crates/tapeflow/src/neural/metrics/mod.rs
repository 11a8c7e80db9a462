//! Metrics, with Keras's names and formulas.

mod accuracy;
mod classes;
mod errors;
mod metric;
mod weights;

pub use accuracy::{Accuracy, TopKCategoricalAccuracy};
pub use errors::{
    MeanAbsoluteError, MeanAbsolutePercentageError, MeanSquaredError, RootMeanSquaredError,
};
pub use metric::Metric;
