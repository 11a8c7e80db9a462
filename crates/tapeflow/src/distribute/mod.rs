//! Synchronous data-parallel training, on MPI.
//!
//! `mpirun -n N` starts N copies of a program, its *ranks*. Each holds the whole model and takes a
//! part of every batch, and they average their gradients. That needs the feature `mpi`. A program
//! that is started in the ordinary way is one rank, with or without it.
//!
//! ```
//! use tapeflow::optimizers::Sgd;
//! use tapeflow::{self as tf, GradientTape, Module, layers::Dense};
//!
//! tf::distribute::run(|strategy| {
//!     let model = Dense::new(1, 1)?;
//!     let weights = model.trainable_variables();
//!     let sgd = strategy.optimizer(&model, Sgd::new(&weights, 0.1)?)?;
//!     let batch = (tf::constant([[0f32], [1.0], [2.0]]), tf::constant([[1f32], [3.0], [5.0]]));
//!
//!     for _ in 0..300 {
//!         let ((x, y), rows) = strategy.split(&batch)?;
//!         let tape = GradientTape::new();
//!         let loss = tf::reduce_mean(tf::square(model.call(x) - y), ..);
//!         sgd.apply_weighted(&tape.gradient(&loss, &weights)?, rows)?;
//!     }
//!     tf::debugging::assert_near(model.kernel(), [[2.0]], 1e-3, "the slope")
//! })?;
//! # Ok::<(), tf::Error>(())
//! ```
//!
//! A *collective* is a call that the ranks make together. Every rank must make the same ones in the
//! same order, on the thread that called [`run`]. At each, the ranks compare its kind, its dtypes
//! and shapes, and the names of its variables. If they disagree on any of these, the result is an
//! error and not a hang.

mod batches;
mod borrowing;
mod collectives;
mod job;
mod mean;
#[cfg(feature = "mpi")]
mod mpi;
mod optimizer;
mod strategy;
mod variables;
mod world;

pub use crate::engine::variable::{Aggregation, Synchronization};
pub use collectives::Reduction;
pub use job::run;
pub use optimizer::Distributed;
pub use strategy::Strategy;
pub(crate) use variables::{average_statistics, localized, values_to_save};
pub(crate) use world::{agree_on, chiefs_number, on_chief};
