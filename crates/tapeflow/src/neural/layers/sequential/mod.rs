//! A model that is a list of layers.

mod builder;
mod lambda;
mod model;
mod shortcuts;
mod step;
mod summary;

pub use builder::SequentialBuilder;
pub use model::Sequential;
pub use summary::Summary;

#[cfg(feature = "keras")]
pub(crate) use {
    lambda::{DropMask, Map},
    step::snake_case,
    summary::grouped,
};
