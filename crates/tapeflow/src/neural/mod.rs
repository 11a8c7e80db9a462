//! What a network is built and trained with, written in the engine's ops.

pub mod constraints;
pub mod initializers;
pub mod layers;
pub mod losses;
pub mod metrics;
pub mod optimizers;
pub mod regularizers;
pub mod solvers;

mod containers;
pub(crate) mod copying;
pub(crate) mod labels;
pub(crate) mod module;
