//! What a kind of device implements.

use std::any::Any;

use super::{Device, GpuUsage};
use crate::engine::graph::Overwrite;
use crate::engine::op::{Primitive, Several};
use crate::{DType, Result, Tensor, TensorSpec};

/// What a backend keeps of a tensor on its device. Only that backend knows the type.
pub(crate) type DeviceMemory = dyn Any + Send + Sync;

/// A write to tensors on a device, which has all the memory that it needs.
pub(crate) type DeviceWrite = Box<dyn FnOnce() -> Result<()>>;

/// A device that a backend has found.
pub(crate) struct Adapter {
    pub(crate) description: String,
    /// Whether it is a driver that computes on the CPU.
    pub(crate) is_emulated: bool,
}

/// An open device other than the CPU. To add a kind of device, implement this, and list the type in
/// `registry.rs`.
///
/// Shape rules, gradient rules and the choice of a device are done elsewhere. The defaults suit a
/// device that has finished an op when [`run`](Self::run) returns, and caches nothing.
pub(crate) trait Backend: Send + Sync {
    /// The devices of this kind that the machine has, the best first.
    fn adapters() -> Vec<Adapter>
    where
        Self: Sized;

    /// Opens the device at index `place` of [`adapters`](Self::adapters). Users know it as
    /// `device`.
    fn open(place: usize, device: Device) -> Result<Self>
    where
        Self: Sized;

    /// The total bytes that this thread has ever allocated on devices of this kind, for the
    /// profiler.
    fn bytes_taken_by_thread() -> usize
    where
        Self: Sized,
    {
        0
    }

    fn device(&self) -> Device;

    /// Runs an op whose shape rule has given `outputs`, on inputs that may be on any device.
    ///
    /// `None` means that there is no kernel for the op or for these inputs, and that their values
    /// are unchanged. The CPU then runs the op. An error is a real failure, and goes to the user.
    fn run(
        &'static self,
        op: &dyn Primitive,
        inputs: &mut [Tensor],
        outputs: &[TensorSpec],
    ) -> Result<Option<Several<Tensor>>>;

    /// Whether the element-wise `op`, computed in `dtype`, may be a link of a chain here.
    fn can_fuse(&self, _op: &dyn Primitive, _dtype: DType) -> bool {
        false
    }

    /// Gets ready to run `chain` on `targets` where they lie, without changing their values.
    /// `None` means that there is no kernel for it, and new values are then computed beside them.
    fn prepare_overwrite(
        &'static self,
        _chain: &Overwrite,
        _targets: &mut [&mut Tensor],
        _operands: &[Tensor],
    ) -> Result<Option<DeviceWrite>> {
        Ok(None)
    }

    /// The elements of `x` from number `start` on, as a dense tensor of `spec` on this device. They
    /// are copied here if `x` is elsewhere.
    fn view(&'static self, x: &Tensor, start: usize, spec: &TensorSpec) -> Result<Tensor>;

    /// Waits for the elements in `memory`, and writes them to `out`.
    fn read(&self, memory: &DeviceMemory, out: &mut [u8]) -> Result<()>;

    fn usage(&self) -> GpuUsage;

    /// Makes it an error for the tensors here to take more than `bytes`.
    fn set_memory_limit(&self, bytes: Option<u64>);

    /// Starts the queued kernels.
    fn submit(&self) -> Result<()> {
        Ok(())
    }

    /// Waits for all the work so far.
    fn finish(&self) -> Result<()> {
        Ok(())
    }

    /// Gives back the memory that is kept for reuse.
    fn release_cached(&self) {}
}
