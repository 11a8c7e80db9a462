//! How ops reach the elements of their inputs and fill those of their outputs.

use std::sync::Arc;

use bytemuck::Pod;
use tapeflow_kernels::buffer::Memo;

use super::{Inner, MAX_VIEW_RATIO, Plain, Storage, Value, Wide, dispatch};
use crate::engine::device::backend;
use crate::engine::error::{ensure, try_with_capacity};
use crate::engine::ops::RowSparse;
use crate::{Element, Result, Shape, Tensor, TensorSpec};

#[inline]
pub(super) fn byte_len(spec: &TensorSpec) -> Result<usize> {
    Ok(spec.count()? * spec.dtype.width())
}

impl Tensor {
    /// The tensor whose bytes `fill` writes, all of them.
    #[inline]
    pub(crate) fn build(
        spec: &TensorSpec,
        fill: impl FnOnce(&mut [u8]) -> Result<()>,
    ) -> Result<Self> {
        Ok(Self::new(spec.clone(), Value::Dense(Storage::build(byte_len(spec)?, fill)?, None)))
    }

    /// The tensor whose elements `fill` writes, all of them.
    pub(crate) fn build_as<T: Pod>(
        spec: &TensorSpec,
        mut fill: impl FnMut(&mut [T]) -> Result<()>,
    ) -> Result<Self> {
        Self::build_dyn(spec, &mut |bytes| fill(bytemuck::cast_slice_mut(bytes)))
    }

    /// [`build`](Self::build), compiled once for all the ops and dtypes.
    #[inline(never)]
    fn build_dyn(spec: &TensorSpec, fill: &mut dyn FnMut(&mut [u8]) -> Result<()>) -> Result<Self> {
        Self::build(spec, fill)
    }

    /// A tensor of arbitrary values, for a kernel to fill through [`values_mut`](Self::values_mut).
    pub(crate) fn uninit(spec: &TensorSpec) -> Result<Self> {
        Self::build(spec, |_| Ok(()))
    }

    pub(crate) fn zeroed(spec: &TensorSpec) -> Result<Self> {
        let mut tensor = Self::uninit(spec)?;
        tensor.bytes_mut()?.fill(0);
        Ok(tensor)
    }

    pub(crate) fn from_bytes(spec: TensorSpec, bytes: &[u8]) -> Result<Self> {
        Ok(Self::new(spec, Value::Dense(Storage::copy_of(bytes)?, None)))
    }

    /// The elements from number `start` on, under another shape, without a copy.
    pub(crate) fn view(&self, start: usize, spec: &TensorSpec) -> Result<Self> {
        self.view_within(start, spec, MAX_VIEW_RATIO)
    }

    /// As [`view`](Self::view), for a part that will be dropped before the whole, and so is shared
    /// however small it is.
    pub(crate) fn brief_view(&self, start: usize, spec: &TensorSpec) -> Result<Self> {
        self.view_within(start, spec, usize::MAX)
    }

    fn view_within(&self, start: usize, spec: &TensorSpec, ratio: usize) -> Result<Self> {
        if let Some(backend) = backend(self.device())? {
            return backend.view(self, start, spec);
        }
        let start = start * spec.dtype.width();
        let storage = self.storage()?.part(start..start + byte_len(spec)?, ratio)?;
        Ok(Self::new(spec.clone(), Value::Dense(storage, self.pool().cloned())))
    }

    /// The same elements, in the host's memory.
    pub(crate) fn host_copy(&self) -> Result<Self> {
        let value = Value::Dense(self.storage()?.clone(), self.pool().cloned());
        Ok(Self::new(self.inner.spec.clone(), value))
    }

    /// The same elements, copied if they came from a `Vec` that is not aligned to a cache line.
    /// Vector loops are faster on aligned memory, which repays a copy of what many steps will use.
    pub(crate) fn line_aligned(self) -> Result<Self> {
        match &self.inner.value {
            Value::Dense(storage, None) if storage.is_off_cache_lines() => {
                Ok(Self::from_bytes(self.inner.spec.clone(), storage.bytes())?.in_place_of(&self))
            }
            _ => Ok(self),
        }
    }

    #[inline]
    fn storage(&self) -> Result<&Storage> {
        match &self.inner.value {
            Value::Dense(storage, _) => Ok(storage),
            Value::Resident(resident) => resident.storage(&self.inner.spec),
            Value::Sparse(rows) => rows.dense(&self.inner.spec)?.storage(),
            Value::Symbolic(_) | Value::Opaque(_) => Err(super::symbolic::no_value()),
            Value::Failed(error) => Err(error.clone()),
        }
    }

    #[inline]
    pub(crate) fn bytes(&self) -> Result<&[u8]> {
        Ok(self.storage()?.bytes())
    }

    /// Where kernels may keep copies of these elements in other forms, such as packed weights.
    pub(crate) fn memo(&self) -> Option<&Memo> {
        self.storage().ok()?.memo()
    }

    /// The elements, as the type that stores this dtype.
    pub(crate) fn values<T: Pod>(&self) -> Result<&[T]> {
        Ok(bytemuck::cast_slice(self.bytes()?))
    }

    /// The value, if this is a scalar of type `T`.
    #[inline]
    pub(crate) fn as_scalar<T: Element + Pod>(&self) -> Option<T> {
        match &*self.inner {
            Inner { spec, value: Value::Dense(storage, _), .. }
                if spec.dtype == T::DTYPE && spec.shape.rank() == 0 =>
            {
                bytemuck::try_pod_read_unaligned(storage.bytes()).ok()
            }
            _ => None,
        }
    }

    /// The scalar `value`, in place of this scalar of the same type if nothing else can see it.
    #[inline]
    pub(crate) fn with_scalar<T: Element + Pod>(&mut self, value: T) -> Self {
        if Arc::strong_count(&self.inner) == 1
            && let Some(Value::Dense(storage, _)) = Inner::unshared_value(&mut self.inner)
        {
            *storage = Storage::scalar(value);
            return self.clone();
        }
        Self::new(
            TensorSpec::of(T::DTYPE, Shape::SCALAR),
            Value::Dense(Storage::scalar(value), None),
        )
    }

    /// Moves this tensor out, and leaves a placeholder that has no elements.
    pub(crate) fn take(&mut self) -> Self {
        thread_local! {
            static NOTHING: Tensor = Tensor::opaque(());
        }
        std::mem::replace(self, NOTHING.try_with(Self::clone).unwrap_or_else(|_| Self::opaque(())))
    }

    /// Moves this tensor out, and leaves one [without elements](Self::without_elements) for errors
    /// to describe.
    pub(crate) fn take_elements(&mut self) -> Self {
        let stand_in = self.without_elements();
        std::mem::replace(self, stand_in)
    }

    /// Whether writing to this tensor would need no copy.
    #[inline]
    pub(crate) fn is_unshared(&self) -> bool {
        Arc::strong_count(&self.inner) == 1
            && matches!(&self.inner.value, Value::Dense(storage, _) if storage.is_unshared())
    }

    /// The bytes, after copying them if anything else can see them.
    #[inline]
    pub(crate) fn bytes_mut(&mut self) -> Result<&mut [u8]> {
        if !self.is_unshared() {
            let value = Value::Dense(Storage::copy_of(self.bytes()?)?, self.pool().cloned());
            self.inner = Arc::new(Inner::new(self.inner.spec.clone(), value));
        }
        let bytes = Inner::unshared_value(&mut self.inner).and_then(|value| match value {
            Value::Dense(storage, _) => storage.unshared_bytes(),
            _ => None,
        });
        Ok(bytes.expect("the tensor was just made dense and unshared"))
    }

    /// As [`bytes_mut`](Self::bytes_mut), as the type that stores this dtype.
    pub(crate) fn values_mut<T: Pod>(&mut self) -> Result<&mut [T]> {
        Ok(bytemuck::cast_slice_mut(self.bytes_mut()?))
    }

    /// The elements of any dtype but string.
    pub(crate) fn widened(&self) -> Result<Box<dyn Iterator<Item = Wide> + '_>> {
        dispatch!(stored, self.dtype(), T => {
            Ok(Box::new(self.values()?.iter().map(|&stored| T::load(stored).widen())))
        })
    }

    /// The elements of an integer tensor.
    pub(crate) fn integers(&self) -> Result<Vec<i64>> {
        self.map_integers(|value| Ok(value.try_into().unwrap_or(i64::MAX)))
    }

    /// As [`integers`](Self::integers), for a shape rule, which may run before there is a value.
    pub(crate) fn known_integers(&self) -> Result<Option<Vec<i64>>> {
        self.known_value().map(Self::integers).transpose()
    }

    /// The elements of an integer tensor, which must all be below `len` and not negative.
    pub(crate) fn indices(&self, len: usize) -> Result<Vec<usize>> {
        self.map_integers(|index| {
            ensure!(
                (0..len as i128).contains(&index),
                OutOfRange,
                "index {index} is not in 0..{len}"
            );
            Ok(index as usize)
        })
    }

    fn map_integers<U>(&self, convert: impl Fn(i128) -> Result<U>) -> Result<Vec<U>> {
        dispatch!(integer, self.dtype(), T => {
            let values = self.values::<T>()?;
            let mut converted = try_with_capacity(values.len())?;
            for &value in values {
                converted.push(convert(value.into())?);
            }
            Ok(converted)
        })
    }

    pub(crate) fn as_sparse(&self) -> Option<&RowSparse> {
        match &self.inner.value {
            Value::Sparse(rows) => Some(rows),
            _ => None,
        }
    }

    /// The rows of a sparse tensor that nothing else can see.
    pub(crate) fn as_unshared_sparse(&mut self) -> Option<&mut RowSparse> {
        match Inner::unshared_value(&mut self.inner)? {
            Value::Sparse(rows) => Some(rows),
            _ => None,
        }
    }
}
