//! Tensors as a GPU's kernels take and give them.

use tapeflow_gpu::{Array, Element, Formula, Matrices, Operand};
use tapeflow_kernels::strided::View;

use super::{Gpu, from_gpu, no_kernel};
use crate::error::ensure;
use crate::op::Several;
use crate::ops::reshape::read_view;
use crate::tensor::LEAST_SHARE;
use crate::{DType, Device, Result, Tensor, TensorSpec};

/// What a GPU calls `dtype`, if it has it.
pub(crate) fn element(dtype: DType) -> Result<Element> {
    match dtype {
        DType::F32 => Ok(Element::F32),
        DType::I32 => Ok(Element::I32),
        DType::I64 => Ok(Element::I64),
        DType::Bool => Ok(Element::Bool),
        _ => Err(no_kernel()),
    }
}

impl Gpu {
    /// As [`element`], if this adapter has it too.
    fn held(&self, dtype: DType) -> Option<Element> {
        element(dtype).ok().filter(|&kind| self.holds(kind))
    }

    /// The elements of `x`. If they must be copied here, the copy may serve next time.
    pub(crate) fn array(&'static self, x: &Tensor) -> Result<Array> {
        x.array_on(self, || match x.as_sparse() {
            Some(rows) => rows.dense_on(self, x.spec()?),
            None => self.upload(element(x.dtype())?, x.bytes()?).map_err(from_gpu),
        })
    }

    /// Those of the first `N` inputs, which must be `f32`.
    pub(crate) fn floats<const N: usize>(&'static self, inputs: &[Tensor]) -> Result<[Array; N]> {
        if inputs[..N].iter().any(|x| x.dtype() != DType::F32) {
            return Err(no_kernel());
        }
        let arrays: Vec<_> = inputs[..N].iter().map(|x| self.array(x)).collect::<Result<_>>()?;
        Ok(std::array::from_fn(|index| arrays[index].clone()))
    }

    /// `x`, broadcast to `dims`.
    pub(crate) fn operand(&'static self, x: &Tensor, dims: &[usize]) -> Result<Operand> {
        self.viewed(x, View::broadcast(x.dims()?, dims))
    }

    fn viewed(&'static self, x: &Tensor, view: View) -> Result<Operand> {
        let kind = self.held(x.dtype()).ok_or_else(no_kernel)?;
        Ok(match x.device() == Device::Cpu && x.spec()?.count()? == 1 {
            true => Operand::scalar(kind, x.bytes()?),
            false => Operand::Array(self.array(x)?, view),
        })
    }

    /// The last two axes of `x`, with the others broadcast to `batch`.
    pub(crate) fn matrices(&'static self, x: &Tensor, batch: &[usize]) -> Result<Matrices> {
        let (own, &dims) = x.dims()?.split_last_chunk().expect("two axes were checked");
        let [array] = self.floats(std::slice::from_ref(x))?;
        Ok(Matrices { array, batch: View::broadcast(own, batch), dims, is_transposed: false })
    }

    /// The tensor of `spec` that a kernel has made.
    pub(crate) fn tensor(
        &'static self,
        made: tapeflow_gpu::Result<Array>,
        spec: &TensorSpec,
    ) -> Result<Tensor> {
        made.map(|array| Tensor::resident(self, array, spec)).map_err(from_gpu)
    }

    /// As [`tensor`](Self::tensor), for an op with one output.
    pub(crate) fn output(
        &'static self,
        made: tapeflow_gpu::Result<Array>,
        specs: &[TensorSpec],
    ) -> Result<Several<Tensor>> {
        self.outputs(made.map(Some), specs)
    }

    /// As [`tensor`](Self::tensor), for an op with several.
    pub(crate) fn outputs(
        &'static self,
        made: tapeflow_gpu::Result<impl IntoIterator<Item = Array>>,
        specs: &[TensorSpec],
    ) -> Result<Several<Tensor>> {
        let arrays = made.map_err(from_gpu)?.into_iter().zip(specs);
        Ok(arrays.map(|(array, spec)| Tensor::resident(self, array, spec)).collect())
    }

    pub(crate) fn stale(&'static self, spec: &TensorSpec) -> Result<Tensor> {
        self.tensor(self.allocate(element(spec.dtype)?, spec.count()?), spec)
    }

    pub(crate) fn zeroed(&'static self, spec: &TensorSpec) -> Result<Tensor> {
        self.tensor(self.collect(&Operand::Scalar(element(spec.dtype)?, 0), spec.count()?), spec)
    }

    /// Copies `x`, broadcast to `dims`, over what `view` shows of `out`.
    pub(crate) fn write_view(
        &'static self,
        x: &Tensor,
        dims: &[usize],
        view: &View,
        out: &mut Tensor,
    ) -> Result<()> {
        self.write(&self.operand(x, dims)?, view, out.array_mut(self)?).map_err(from_gpu)
    }

    /// `x`, moved here.
    pub(crate) fn copy_of(&'static self, x: &Tensor) -> Result<Tensor> {
        let (device, dtype) = (self.device, x.dtype());
        ensure!(self.held(dtype).is_some(), DType, "{device} cannot hold {dtype}");
        Ok(Tensor::resident(self, self.array(x)?, x.spec()?))
    }

    /// `formula` of `inputs`, which broadcast to `spec`.
    pub(crate) fn apply(
        &'static self,
        formula: Formula,
        inputs: &[Tensor],
        spec: &TensorSpec,
    ) -> Result<Tensor> {
        self.tensor(self.map_one(formula, &self.operands(inputs, spec)?, spec.count()?), spec)
    }

    /// Each of `inputs`, broadcast to `spec`.
    pub(crate) fn operands(
        &'static self,
        inputs: &[Tensor],
        spec: &TensorSpec,
    ) -> Result<Vec<Operand>> {
        inputs.iter().map(|x| self.operand(x, spec.shape.dims()?)).collect()
    }

    /// As [`read_view`]. A small part is copied, so that it does not keep the rest alive.
    pub(crate) fn read_view(
        &'static self,
        x: &Tensor,
        view: &View,
        spec: &TensorSpec,
    ) -> Result<Tensor> {
        let (len, whole) = (spec.count()?, x.spec()?.count()?);
        let is_shared = x.as_sparse().is_none() && len >= whole / LEAST_SHARE;
        match view.contiguous_start() {
            _ if len == 0 => Tensor::stale(spec),
            Some(start) if is_shared => x.view(start, spec),
            _ => self.tensor(self.collect(&self.viewed(x, view.clone())?, len), spec),
        }
    }

    /// As [`read_view`](Self::read_view), for a part of `x`. The host cuts its own tensors, which
    /// may be whole datasets.
    pub(crate) fn read_part(
        &'static self,
        x: &Tensor,
        view: &View,
        spec: &TensorSpec,
    ) -> Result<Tensor> {
        match x.device() {
            Device::Cpu => read_view(x, view, spec),
            Device::Gpu(_) => self.read_view(x, view, spec),
        }
    }
}
