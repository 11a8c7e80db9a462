//! The GPU kernels of tapeflow: arrays in, arrays out, through `wgpu`.
//!
//! This crate is an implementation detail of `tapeflow` and makes no promise of stability. It knows
//! nothing of tensors, and describes work in the same terms as `tapeflow-kernels`. Callers check
//! shapes and indices first.
//!
//! A kernel only queues its work. Nothing waits for it but [`Gpu::read`] and [`Gpu::wait`].

#![forbid(unsafe_code)]

mod array;
mod driver;
mod error;
mod kernels;
mod pipelines;
mod pool;
mod queue;
mod shader;
mod spare;

pub use array::{Array, Element, Operand};
pub use driver::{AdapterInfo, adapters};
pub use error::{Error, Result};
pub use kernels::descent::Clipping;
pub use kernels::index::Merge;
pub use kernels::map::{Formula, Link};
pub use kernels::product::Matrices;
pub use kernels::random::Distribution;
pub use kernels::reduce::Fold;
pub use kernels::windows::Part;
pub use pool::{Memory, taken_by_thread};
pub use queue::Traffic;
pub use spare::Spare;

/// One open adapter. Threads may share it, and their work runs in the order in which it came.
pub struct Gpu {
    driver: driver::Driver,
    pipelines: pipelines::Pipelines,
    pool: pool::Pool,
    queue: queue::Queue,
    spares: spare::Spares,
}

impl Gpu {
    /// Opens the adapter that has this place among the [`adapters`].
    pub fn open(number: usize) -> Result<Self> {
        Ok(Self {
            driver: driver::Driver::open(number)?,
            pipelines: Default::default(),
            pool: Default::default(),
            queue: Default::default(),
            spares: Default::default(),
        })
    }
}

/// Locks `mutex`, whose contents are whole even after a panic.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
