//! The built-in optimizers. Each is a table of its options, and a [`Rule`](super::Rule).

mod adam;
mod adaptive;
mod matrices;
mod momentum;
mod parts;

pub use adam::{Adam, AdamW, Adamax, Lamb, Nadam, ScheduleFreeAdamW};
pub use adaptive::{Adadelta, Adagrad, Ftrl, RmsProp};
pub use matrices::{Adafactor, Muon};
pub use momentum::{Lion, Sgd};
