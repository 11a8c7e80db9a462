//! Tensors whose elements are on a backend's device.

use std::sync::OnceLock;

use super::access::byte_len;
use super::{Storage, Tensor, Value};
use crate::engine::device::{Backend, DeviceMemory};
use crate::{Device, Result, TensorSpec};

pub(super) struct Resident {
    pub(super) backend: &'static dyn Backend,
    memory: Box<DeviceMemory>,
    /// The elements, once the host has asked for them.
    fetched: OnceLock<Storage>,
}

/// A tensor's cached copy on another device. Only the first device that needs one may keep it.
pub(super) type Upload = OnceLock<(Device, Box<DeviceMemory>)>;

impl Resident {
    pub(super) fn storage(&self, spec: &TensorSpec) -> Result<&Storage> {
        if let Some(storage) = self.fetched.get() {
            return Ok(storage);
        }
        let storage = Storage::build(byte_len(spec)?, |out| self.backend.read(&*self.memory, out))?;
        Ok(self.fetched.get_or_init(|| storage))
    }
}

#[allow(dead_code, reason = "these are for backends, and a build may have none")]
impl Tensor {
    /// The tensor whose elements `backend` keeps in `memory`.
    pub(crate) fn resident(
        backend: &'static dyn Backend,
        memory: Box<DeviceMemory>,
        spec: &TensorSpec,
    ) -> Self {
        let resident = Resident { backend, memory, fetched: OnceLock::new() };
        Self::new(spec.clone(), Value::Resident(Box::new(resident)))
    }

    /// What was given to [`resident`](Self::resident), if this tensor is on `device`.
    pub(crate) fn memory_on(&self, device: Device) -> Option<&DeviceMemory> {
        let Value::Resident(own) = &self.inner.value else { return None };
        (own.backend.device() == device).then_some(&*own.memory)
    }

    /// Gives this tensor the elements of `other`, and keeps its identity.
    pub(crate) fn replace_value(&mut self, other: Self) {
        self.inner = other.inner;
    }

    /// The copy that `device` caches of this tensor, which lives elsewhere. `make` creates it on
    /// the first call, and it lasts until the tensor is written to. Returns `None` if another
    /// device has cached a copy first.
    pub(crate) fn kept_by(
        &self,
        device: Device,
        make: impl FnOnce() -> Box<DeviceMemory>,
    ) -> Option<&DeviceMemory> {
        let (keeper, kept) = self.inner.upload.first()?.get_or_init(|| (device, make()));
        (*keeper == device).then_some(&**kept)
    }
}
