//! Metrics, with Keras's names and formulas.

mod metric;

pub use metric::Metric;
