//! Starting a job, and stepping out of it.

use std::fmt::Display;

use super::strategy::Strategy;
use super::world::World;
use crate::Error;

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
    if let Some(job) = super::mpi::Job::join()? {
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

impl Strategy {
    /// Runs `body` as if there were no other rank: an assignment is this rank's alone, and this
    /// rank writes what it saves.
    pub fn alone<R>(self, body: impl FnOnce() -> R) -> R {
        World::scope(None, body)
    }
}
