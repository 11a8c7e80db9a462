//! Tensors whose elements are on a GPU.

use std::sync::{Arc, OnceLock};

use tapeflow_gpu::Array;

use super::access::byte_len;
use super::{Inner, Storage, Tensor, Value};
use crate::device::gpu::{Gpu, from_gpu};
use crate::{Device, Result, TensorSpec};

pub(super) struct Resident {
    gpu: &'static Gpu,
    array: Array,
    /// The elements, once the host has asked for them.
    fetched: OnceLock<Storage>,
}

impl Resident {
    fn new(gpu: &'static Gpu, array: Array) -> Box<Self> {
        Box::new(Self { gpu, array, fetched: OnceLock::new() })
    }

    pub(super) fn device(&self) -> Device {
        self.gpu.device()
    }

    pub(super) fn storage(&self, spec: &TensorSpec) -> Result<&Storage> {
        if let Some(storage) = self.fetched.get() {
            return Ok(storage);
        }
        let read = |out: &mut [u8]| self.gpu.read(&self.array, out).map_err(from_gpu);
        let storage = Storage::build(byte_len(spec)?, read)?;
        Ok(self.fetched.get_or_init(|| storage))
    }
}

impl Tensor {
    pub(crate) fn resident(gpu: &'static Gpu, array: Array, spec: &TensorSpec) -> Self {
        Self::new(spec.clone(), Value::Resident(Resident::new(gpu, array)))
    }

    /// The elements on `gpu`: those that are there, or else what `upload` gives, which is kept while
    /// the GPU has room.
    pub(crate) fn array_on(
        &self,
        gpu: &'static Gpu,
        upload: impl FnOnce() -> Result<Array>,
    ) -> Result<Array> {
        if let Value::Resident(own) = &self.inner.value
            && own.device() == gpu.device()
        {
            return Ok(own.array.clone());
        }
        let (device, spare) = self.inner.uploaded.get_or_init(|| (gpu.device(), gpu.spare()));
        if *device == gpu.device() { spare.get_or_make(upload) } else { upload() }
    }

    /// Moves the elements to `gpu`, and copies them if anything else can see them.
    pub(crate) fn array_mut(&mut self, gpu: &'static Gpu) -> Result<&mut Array> {
        let value = Value::Resident(Resident::new(gpu, gpu.array(self)?));
        self.inner = Arc::new(Inner::new(self.inner.spec.clone(), value));
        let Some(Inner { value: Value::Resident(own), .. }) = Arc::get_mut(&mut self.inner) else {
            unreachable!("the tensor was just made resident and unshared")
        };
        gpu.unshare(&mut own.array).map_err(from_gpu)?;
        Ok(&mut own.array)
    }
}
