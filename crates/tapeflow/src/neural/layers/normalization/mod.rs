//! Normalisation, of inputs whose features are last.

mod batch;
mod group;
mod options;
mod rows;

pub use batch::{BatchNorm, BatchNormBuilder};
pub use group::{GroupNorm, GroupNormBuilder};
pub use rows::{LayerNorm, LayerNormBuilder, RmsNorm, RmsNormBuilder};
