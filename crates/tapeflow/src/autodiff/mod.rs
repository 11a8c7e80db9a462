//! Reverse-mode differentiation. Nothing here knows any mathematics: the rules belong to the ops.

mod backward;
mod custom;
mod log;
mod recorder;
mod records;
mod sources;
mod tape;

pub use custom::custom_gradient;
pub(crate) use recorder::{Pending, note_access, note_read, without_recording};
pub use sources::{OrNone, OrZeros, Sources, or_none, or_zeros};
pub(crate) use tape::pull_back;
pub use tape::{GradientTape, Paused, Persistent, Plain};
