//! What Keras's `compile` is given: an optimizer, losses and metrics.

pub(super) mod choices;
pub(super) mod losses;
pub(super) mod metrics;
pub(super) mod optimizer;
pub(super) mod progress;
pub(super) mod settings;

pub use choices::Compile;
