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
//! and shapes, and the names of its variables. So a mistake that shows there is an error and not a
//! hang.

mod batches;
mod borrowing;
mod collectives;
mod mean;
#[cfg(feature = "mpi")]
mod mpi;
mod optimizer;
mod variables;
mod world;

use std::cell::Cell;
use std::fmt::Display;

pub(crate) use borrowing::{Change, skips};
pub use collectives::Reduction;
pub use optimizer::Distributed;
pub use variables::{Aggregation, Synchronization};
pub(crate) use variables::{aggregated, check_local_update, localized, values_to_save};
pub(crate) use world::{agree_on, chiefs_number, on_chief};

use crate::{Error, scoped};
use world::World;

thread_local! {
    static CURRENT: Cell<Option<Strategy>> = const { Cell::new(None) };
}

/// Runs `body` as one rank of the job. Call it once, from the main thread.
///
/// Inside it, saving a checkpoint or a SavedModel is a collective, in which rank 0 writes. Only
/// that rank writes summaries. The ranks of one host share its cores, unless
/// [`set_num_threads`](crate::config::set_num_threads) says otherwise.
///
/// Among several ranks, an error is printed and ends the whole job, as a panic does, since the
/// others could be waiting for this one. A lone rank returns its error.
pub fn run<T, E: From<Error> + Display>(
    body: impl FnOnce(Strategy) -> Result<T, E>,
) -> Result<T, E> {
    #[cfg(feature = "mpi")]
    if let Some(job) = mpi::Job::join()? {
        return Ok(job.run(|| body(Strategy::current())));
    }
    // Copies that knew nothing of each other would all write the same files.
    let under_pmix = std::env::var_os("PMIX_RANK").map(|_| "SLURM_STEP_NUM_TASKS");
    for name in ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE"].into_iter().chain(under_pmix) {
        if let Some(size) = std::env::var(name).ok().filter(|size| size != "1") {
            let cause = match cfg!(feature = "mpi") {
                true => "it is linked with another MPI than the launcher's",
                false => "it was built without the feature `mpi`",
            };
            let message = format!("this program was started as one of {size} ranks, but {cause}");
            return Err(Error::new(crate::ErrorKind::Unsupported, message).into());
        }
    }
    body(Strategy::ALONE)
}

/// One rank's place in the job, and its means to work with the others.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Strategy {
    rank: usize,
    size: usize,
}

impl Strategy {
    const ALONE: Self = Self { rank: 0, size: 1 };

    /// That of the [`run`] that this thread is in, and outside any that of a lone rank.
    pub fn current() -> Self {
        CURRENT.get().unwrap_or(Self::ALONE)
    }

    /// Runs `body` with this for [`current`](Self::current), as on a thread that works for the
    /// rank.
    pub(crate) fn scope<R>(self, body: impl FnOnce() -> R) -> R {
        scoped::with(&CURRENT, Some(self), body)
    }

    /// The number of this rank, from 0.
    pub fn rank(self) -> usize {
        self.rank
    }

    /// How many ranks there are.
    pub fn size(self) -> usize {
        self.size
    }

    /// Whether this is rank 0, which speaks for the job.
    pub fn is_chief(self) -> bool {
        self.rank == 0
    }

    /// Runs `body` as if there were no other rank: an assignment is this rank's alone, and this
    /// rank writes what it saves.
    pub fn alone<R>(self, body: impl FnOnce() -> R) -> R {
        World::scope(None, body)
    }
}
