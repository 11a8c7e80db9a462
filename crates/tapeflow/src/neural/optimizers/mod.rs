//! Optimizers, with Keras's formulas and defaults.
//!
//! An optimizer is made for a list of variables, and [`apply`](Optimizer::apply) takes their
//! gradients in the same order. Options are methods that follow `new`; a bad one is reported by
//! `apply`.
//!
//! ```
//! use tapeflow::optimizers::{Optimizer, Sgd};
//! use tapeflow::{self as tf, GradientTape, Variable};
//!
//! let variables = [Variable::new(5.0f32)?];
//! let sgd = Sgd::new(&variables, 0.1)?.momentum(0.5).clip_norm(2.0);
//!
//! for _ in 0..50 {
//!     let tape = GradientTape::new();
//!     let loss = tf::square(&variables[0] - 3.0);
//!     sgd.apply(&tape.gradient(&loss, &variables)?)?;
//! }
//! assert!((variables[0].value().scalar::<f32>()? - 3.0).abs() < 1e-4);
//! # Ok::<(), tf::Error>(())
//! ```
//!
//! Each optimizer is a [`Descent`], which has the options that all share: weight decay, clipping,
//! schedules, groups of variables, accumulation, a moving average and loss scaling. They differ in
//! their [`Rule`], and you can write one of your own.
//!
//! A step clips the gradients, decays the weights, updates them, and applies their constraints. It
//! is compiled, in eager code too. It is atomic, and changes nothing if it fails. The rows of a
//! row-sparse gradient are summed first, so the result is that of the dense gradient; plain SGD and
//! Adagrad then touch only those rows. A complex weight is updated as two real ones, and a
//! half-precision one has `f32` slots. One of those, `master`, holds the weight itself, so steps
//! too small for it add up.

pub mod schedules;

mod averages;
mod descent;
mod limits;
mod loss_scale;
mod optimizer;
mod rule;
mod rules;
mod state;
mod step;
mod weight;

pub use descent::Descent;
pub use optimizer::Optimizer;
pub use rule::{Rule, Slot, Step};
pub use rules::*;
pub(crate) use state::State;
