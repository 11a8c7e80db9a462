//! What stands for the module `gpu` in a build without that feature. No GPU can be opened, so the
//! compiler drops the code that would use one.

use super::{Device, DeviceInfo, GpuUsage, Placement};
use crate::error::ensure;
use crate::op::{Op, Several};
use crate::{Result, Tensor, TensorSpec};

pub(crate) enum Gpu {}

pub(crate) fn list() -> Vec<DeviceInfo> {
    Vec::new()
}

pub(crate) fn open(device: Device) -> Result<Option<&'static Gpu>> {
    ensure!(
        device == Device::Cpu,
        Unsupported,
        "{device} needs a build of tapeflow with the feature `gpu`"
    );
    Ok(None)
}

#[inline]
pub(crate) fn in_one_submission<R>(body: impl FnOnce() -> Result<R>) -> Result<R> {
    body()
}

pub(crate) fn release_cached() {}

pub(crate) fn taken_by_thread() -> usize {
    0
}

pub(crate) fn can_fuse(_: &dyn Op, _: &[Tensor]) -> bool {
    false
}

impl Gpu {
    pub(crate) fn run(
        &self,
        _: &dyn Op,
        _: &mut [Tensor],
        _: &[TensorSpec],
    ) -> Result<(Several<Tensor>, Placement)> {
        match *self {}
    }

    pub(crate) fn copy_of(&self, _: &Tensor) -> Result<Tensor> {
        match *self {}
    }

    pub(crate) fn finish(&self) -> Result<()> {
        match *self {}
    }

    pub(crate) fn usage(&self) -> GpuUsage {
        match *self {}
    }

    pub(crate) fn set_memory_limit(&self, _: Option<u64>) {
        match *self {}
    }
}
