//! Joining a job, and leaving it. No other file names MPI's calls.

use std::fmt::Display;
use std::num::NonZero;
use std::rc::Rc;
use std::sync::{Mutex, PoisonError};

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use mpi::collective::SystemOperation;
use mpi::datatype::PartitionMut;
use mpi::environment::Universe;
use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator, CommunicatorCollectives, Equivalence, Root};
use tapeflow_kernels::threads;

use super::Strategy;
use super::world::{Link, World, fingerprint};
use crate::engine::context::Defer;
use crate::engine::error::{ensure, error};
use crate::{DType, Result};

/// How many ranks this process has found, once it has looked. MPI can be started only once.
static SIZE: Mutex<Option<i32>> = Mutex::new(None);

pub(super) struct Job(Universe);

impl Job {
    /// `None` if this process is the only rank.
    pub(super) fn join() -> Result<Option<Self>> {
        let mut size = SIZE.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(size) = *size {
            ensure!(size == 1, InvalidArgument, "a job can call `distribute::run` only once");
            return Ok(None);
        }
        let (universe, _) = mpi::initialize_with_threading(mpi::Threading::Funneled)
            .ok_or_else(|| error!(InvalidArgument, "something else has started MPI already"))?;
        Ok((*size.insert(universe.world().size()) > 1).then_some(Self(universe)))
    }

    pub(super) fn run<T, E: Display>(self, body: impl FnOnce() -> Result<T, E>) -> T {
        let ranks = self.0.world();
        // Leaving in the ordinary way would wait for ranks that are waiting for this one.
        let fail = |error: &dyn Display| -> ! {
            // The line is written in one call, so that the launcher and other ranks cannot
            // interleave their output with it.
            let line = format!("error on rank {}: {error:#}\n", ranks.rank());
            eprint!("{line}");
            ranks.abort(1)
        };
        let _on_panic = Defer(|| {
            if std::thread::panicking() {
                ranks.abort(101)
            }
        });
        share_cores(&ranks);
        let world =
            Rc::new(World { link: Box::new(self.0.world()), borrowing: Default::default() });
        let value = World::scope(Some(world.clone()), body).unwrap_or_else(|error| fail(&error));
        world
            .meet(&["the end of `distribute::run`".into()], [0; 2])
            .unwrap_or_else(|error| fail(&error));
        value
    }
}

/// Divides this rank's cores among the ranks that may run on the very same cores. A launcher may
/// instead have given each rank its own.
fn share_cores(ranks: &SimpleCommunicator) {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let own = fingerprint(status.lines().find(|line| line.starts_with("Cpus_allowed_list")));
    let host = ranks.split_shared(0);
    let mut all = vec![0u64; host.size() as usize];
    host.all_gather_into(&own, &mut all[..]);
    let cores = std::thread::available_parallelism().map_or(1, NonZero::get);
    if threads::count() == cores {
        threads::set_count(cores / all.iter().filter(|&&theirs| theirs == own).count());
    }
}

impl Link for SimpleCommunicator {
    fn strategy(&self) -> Strategy {
        Strategy { rank: self.rank() as usize, size: self.size() as usize }
    }

    fn gather(&self, own: &[u8], lens: &[i32], all: &mut [u8]) {
        let starts: Vec<_> =
            lens.iter().scan(0, |end, len| Some(std::mem::replace(end, *end + len))).collect();
        self.all_gather_varcount_into(own, &mut PartitionMut::new(all, lens, starts));
    }

    fn sum(&self, dtype: DType, own: &[u8], total: &mut [u8]) {
        fn sum<T: Pod + Equivalence>(ranks: &SimpleCommunicator, own: &[u8], total: &mut [u8]) {
            ranks.all_reduce_into(
                cast_slice::<_, T>(own),
                cast_slice_mut::<_, T>(total),
                SystemOperation::sum(),
            );
        }
        match dtype {
            DType::F32 => sum::<f32>(self, own, total),
            DType::F64 => sum::<f64>(self, own, total),
            _ => sum::<i64>(self, own, total),
        }
    }

    fn broadcast(&self, bytes: &mut [u8]) {
        self.process_at_rank(0).broadcast_into(bytes);
    }
}
