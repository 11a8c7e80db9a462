//! The GPUs that are open, and running an op on one.

mod arrays;
mod formulas;

use std::cell::Cell;
use std::ops::Deref;
use std::sync::OnceLock;

pub(crate) use arrays::element;
pub(crate) use formulas::{arithmetic, can_fuse, formula_of};
pub(crate) use tapeflow_gpu::taken_by_thread;

use super::placement::check_fallback;
use super::{Device, DeviceInfo, GpuUsage, Placement};
use crate::error::error;
use crate::op::{Op, Several, run_checked};
use crate::profiler::is_profiling;
use crate::{Error, ErrorKind, Result, Tensor, TensorSpec, scoped};

/// Eager ops are submitted when so many wait, so that the GPU works while the host goes on.
const MOST_QUEUED: usize = 256;

/// One for each adapter, from the first time that any is asked for.
static GPUS: OnceLock<Vec<OnceLock<Result<Gpu>>>> = OnceLock::new();

thread_local! {
    static IS_IN_GRAPH: Cell<bool> = const { Cell::new(false) };
}

/// An open GPU. It has the methods of the kernels too.
pub struct Gpu {
    device: Device,
    kernels: tapeflow_gpu::Gpu,
}

impl Deref for Gpu {
    type Target = tapeflow_gpu::Gpu;

    fn deref(&self) -> &Self::Target {
        &self.kernels
    }
}

pub(crate) fn list() -> impl Iterator<Item = DeviceInfo> {
    (0..=u8::MAX).zip(tapeflow_gpu::adapters()).map(|(number, adapter)| DeviceInfo {
        device: Device::Gpu(number),
        description: adapter.name,
        is_emulated: adapter.is_software,
    })
}

/// The GPU that `device` is, if it is one.
pub(crate) fn open(device: Device) -> Result<Option<&'static Gpu>> {
    if let Device::Gpu(number) = device { numbered(number).map(Some) } else { Ok(None) }
}

fn numbered(number: u8) -> Result<&'static Gpu> {
    let (device, place) = (Device::Gpu(number), usize::from(number));
    let failure = |cause| from_gpu(cause).within(format_args!("opening {device}"));
    let gpus = GPUS.get_or_init(|| list().map(|_| OnceLock::new()).collect());
    let cell = gpus.get(place).ok_or_else(|| failure(tapeflow_gpu::Error::NoAdapter))?;
    let open = || Ok(Gpu { device, kernels: tapeflow_gpu::Gpu::open(place).map_err(failure)? });
    cell.get_or_init(open).as_ref().map_err(Clone::clone)
}

fn all_open() -> impl Iterator<Item = &'static Gpu> {
    GPUS.get().into_iter().flatten().filter_map(|cell| cell.get()?.as_ref().ok())
}

/// Runs the ops of a graph, and then submits what they have queued.
#[inline]
pub(crate) fn in_one_submission<R>(body: impl FnOnce() -> Result<R>) -> Result<R> {
    if GPUS.get().is_none() || IS_IN_GRAPH.get() {
        return body();
    }
    let result = scoped::with(&IS_IN_GRAPH, true, body)?;
    // A GPU that has failed says so when its values are read, and is no concern of other graphs.
    all_open().for_each(|gpu| _ = gpu.submit());
    Ok(result)
}

pub(crate) fn release_cached() {
    all_open().for_each(|gpu| gpu.release_cached());
}

/// What [`Op::launch`] gives when it has changed nothing, and the CPU should run the op.
pub(crate) fn no_kernel() -> Error {
    error!(Unsupported, "there is no kernel for this on a GPU")
}

impl Gpu {
    pub(crate) fn device(&self) -> Device {
        self.device
    }

    /// Runs an op whose inputs have been checked, here if it can.
    pub(crate) fn run(
        &'static self,
        op: &dyn Op,
        inputs: &mut [Tensor],
        specs: &[TensorSpec],
    ) -> Result<(Several<Tensor>, Placement)> {
        let outputs = match op.launch(self, inputs, specs) {
            Err(error) if error.kind() == ErrorKind::Unsupported => {
                check_fallback(self.device)?;
                return Ok((run_checked(op, inputs, specs)?, Placement::Fallback));
            }
            outputs => outputs?,
        };
        if is_profiling() {
            self.finish()?;
        } else if !IS_IN_GRAPH.get() && self.queued() >= MOST_QUEUED {
            self.submit().map_err(from_gpu)?;
        }
        Ok((outputs, Placement::Gpu))
    }

    pub(crate) fn finish(&self) -> Result<()> {
        self.wait().map_err(from_gpu)
    }

    pub(crate) fn usage(&self) -> GpuUsage {
        let (memory, traffic) = (self.memory(), self.traffic());
        GpuUsage {
            bytes_in_use: memory.in_use,
            peak_bytes: memory.peak,
            submissions: traffic.submissions,
            reads: traffic.reads,
        }
    }
}

pub(crate) fn from_gpu(error: tapeflow_gpu::Error) -> Error {
    use tapeflow_gpu::Error as Cause;
    let kind = match error {
        Cause::NoKernel => return no_kernel(),
        Cause::NoAdapter => ErrorKind::NotFound,
        Cause::TooLarge { .. } | Cause::OutOfMemory { .. } => ErrorKind::TooLarge,
        Cause::Lost(_) | Cause::Driver(_) => ErrorKind::Device,
    };
    Error::new(kind, format!("GPU: {error}"))
}
