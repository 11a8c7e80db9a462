//! The tensor: its value, its identity, and how it is made and read.

mod access;
mod display;
mod dtype;
mod element;
mod identity;
mod literal;
#[cfg(feature = "ndarray")]
mod ndarray;
#[cfg(feature = "gpu")]
mod resident;
mod shape;
mod sizes;
mod storage;
mod strings;
mod symbolic;

use std::any::Any;
use std::sync::Arc;

pub use dtype::DType;
pub(crate) use dtype::dispatch;
pub use element::Element;
pub(crate) use element::{Plain, Wide};
pub(crate) use identity::{Id, IdHasher, IdMap, IdSet};
pub use literal::{IntoTensor, Literal, constant};
pub(crate) use literal::{Unseen, adapt, alike, like};
pub use shape::{Integer, Integers, Shape, TensorSpec};
pub(crate) use shape::{MOST_AXES, resolve_axis, sizes_agree};
use storage::Storage;
pub(crate) use strings::with_shared_codes;

use crate::autodiff::Marks;
use crate::error::{ensure, error};
use crate::graph::trace::Symbol;
use crate::ops::RowSparse;
use crate::{Device, Error, Result};

/// A part of a tensor that is less than one in so many is copied, and not shared.
pub(crate) const LEAST_SHARE: usize = 8;

/// An immutable array of any [`DType`]. Cloning one is cheap, and the clone is the same tensor to a
/// gradient tape.
///
/// An op that cannot run returns a *failed* tensor, which later ops pass on, so formulas need no
/// `?`. Whatever reads a value returns a [`Result`]. An op that is given the last reference to a
/// tensor may reuse its memory, so pass by value what you no longer need.
///
/// ```
/// use tapeflow as tf;
///
/// let x = tf::constant([[1.0f32, 2.0], [3.0, 4.0]]);
/// let y = tf::matmul(&x, &x) / 2.0 + [10.0, 20.0];
///
/// assert_eq!(y.dims()?, [2, 2]);
/// assert_eq!(y.slice(tf::s![0]).to_vec::<f32>()?, [13.5, 25.0]);
/// assert_eq!(y.to_string(), "[[13.5 25. ]\n [17.5 31. ]]");
/// # Ok::<(), tf::Error>(())
/// ```
#[derive(Clone)]
pub struct Tensor {
    id: Id,
    inner: Arc<Inner>,
}

struct Inner {
    spec: TensorSpec,
    value: Value,
    marks: Marks,
    /// A copy of the elements on the first GPU that was sent them.
    #[cfg(feature = "gpu")]
    uploaded: std::sync::OnceLock<(crate::Device, tapeflow_gpu::Spare)>,
}

impl Inner {
    #[inline]
    fn new(spec: TensorSpec, value: Value) -> Self {
        Self {
            spec,
            value,
            marks: Marks::default(),
            #[cfg(feature = "gpu")]
            uploaded: Default::default(),
        }
    }

    /// The value, to be changed, if nothing else can see it.
    #[inline]
    fn unshared_value(inner: &mut Arc<Self>) -> Option<&mut Value> {
        let inner = Arc::get_mut(inner)?;
        #[cfg(feature = "gpu")]
        inner.uploaded.take();
        Some(&mut inner.value)
    }
}

enum Value {
    /// Row-major elements, with a dictionary if they are codes of strings.
    Dense(Storage, Option<strings::Dictionary>),
    #[cfg(feature = "gpu")]
    Resident(Box<resident::Resident>),
    Sparse(Box<RowSparse>),
    Symbolic(Symbol),
    /// Something that only certain ops understand: a variable's handle, or a trail.
    Opaque(Box<dyn Any + Send + Sync>),
    Failed(Error),
}

impl Tensor {
    /// The tensor of shape `dims` whose elements, in row-major order, are `values`.
    #[track_caller]
    pub fn from_vec<T: Element>(values: Vec<T>, dims: impl Into<Shape>) -> Result<Self> {
        Self::from_slice(&values, dims)
    }

    /// As [`from_vec`](Self::from_vec), from borrowed values.
    #[track_caller]
    pub fn from_slice<T: Element>(values: &[T], dims: impl Into<Shape>) -> Result<Self> {
        let (shape, len) = (dims.into(), values.len());
        let packed = shape.check_limits().and_then(|()| {
            ensure!(shape.len() == Some(len), Shape, "{len} values do not make shape {shape}");
            T::pack(values, shape)
        });
        match packed {
            Ok(tensor) => Ok(tensor),
            Err(error) => Err(error.here("Constant")),
        }
    }

    /// The type of the elements. A failed tensor has that of its op's first input.
    #[inline]
    pub fn dtype(&self) -> DType {
        self.inner.spec.dtype
    }

    /// The dtype and the shape.
    #[inline]
    pub fn spec(&self) -> Result<&TensorSpec> {
        self.check().map(|()| &self.inner.spec)
    }

    /// The shape.
    #[inline]
    pub fn shape(&self) -> Result<&Shape> {
        Ok(&self.spec()?.shape)
    }

    /// The size of each axis.
    #[inline]
    pub fn dims(&self) -> Result<&[usize]> {
        self.shape()?.dims()
    }

    /// The number of axes.
    #[inline]
    pub fn rank(&self) -> Result<usize> {
        Ok(self.shape()?.rank())
    }

    /// Where the elements are. It is the CPU for a tensor that has none yet.
    #[inline]
    pub fn device(&self) -> Device {
        match &self.inner.value {
            #[cfg(feature = "gpu")]
            Value::Resident(resident) => resident.device(),
            #[cfg(feature = "gpu")]
            Value::Sparse(rows) => rows.device(),
            _ => Device::Cpu,
        }
    }

    /// The error of a failed tensor.
    #[inline]
    pub fn check(&self) -> Result<()> {
        match &self.inner.value {
            Value::Failed(error) => Err(error.clone()),
            _ => Ok(()),
        }
    }

    /// The elements, in row-major order. `T` must be the tensor's own type.
    #[track_caller]
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        self.check()?;
        let (held, asked) = (self.dtype(), T::DTYPE);
        if held != asked {
            return Err(
                error!(DType, "the tensor holds {held}, not {asked}; `cast` converts").here("Read")
            );
        }
        match T::unpack(self) {
            Ok(values) => Ok(values),
            Err(error) => Err(error.here("Read")),
        }
    }

    /// The one element of a tensor that has only one.
    #[track_caller]
    pub fn scalar<T: Element>(&self) -> Result<T> {
        let shape = self.shape()?;
        if shape.len().is_some_and(|len| len != 1) {
            return Err(error!(Shape, "expected one element, found shape {shape}").here("Read"));
        }
        Ok(self.to_vec()?.remove(0))
    }

    #[inline]
    fn new(spec: TensorSpec, value: Value) -> Self {
        Self { id: Id::new(), inner: Arc::new(Inner::new(spec, value)) }
    }

    #[cold]
    pub(crate) fn failed(dtype: DType, error: Error) -> Self {
        Self::new(TensorSpec::of(dtype, Shape::SCALAR), Value::Failed(error))
    }

    /// The tensor in `result`, or else a failed one of `dtype`.
    pub(crate) fn or_failed(dtype: DType, result: Result<Self>) -> Self {
        result.unwrap_or_else(|error| Self::failed(dtype, error))
    }

    /// As [`or_failed`](Self::or_failed), for several.
    pub(crate) fn all_or_failed<const N: usize>(
        dtypes: [DType; N],
        result: Result<[Self; N]>,
    ) -> [Self; N] {
        result.unwrap_or_else(|error| dtypes.map(|dtype| Self::failed(dtype, error.clone())))
    }

    pub(crate) fn sparse(spec: TensorSpec, rows: RowSparse) -> Self {
        Self::new(spec, Value::Sparse(Box::new(rows)))
    }

    #[inline]
    pub(crate) fn id(&self) -> Id {
        self.id
    }

    /// Makes this the same value, but a stranger to every tape.
    #[inline]
    pub(crate) fn renew_id(&mut self) {
        self.id = Id::new();
    }

    #[inline]
    pub(crate) fn marks(&self) -> &Marks {
        &self.inner.marks
    }

    /// The marks, which no other tensor then shares. A tensor with no elements may have none.
    pub(crate) fn marks_mut(&mut self) -> Option<&mut Marks> {
        if Arc::strong_count(&self.inner) > 1 {
            let spec = &self.inner.spec;
            let twin = match self.as_sparse() {
                Some(rows) => Self::sparse(spec.clone(), rows.with_blocks(|x| Ok(x.clone())).ok()?),
                None => self.view(0, spec).ok()?,
            };
            *self = twin.in_place_of(self);
        }
        Some(&mut Arc::get_mut(&mut self.inner)?.marks)
    }

    /// The same tensor to a tape, which holds zeros in no memory in place of an array of numbers.
    pub(crate) fn hollow(&self) -> Self {
        let spec = &self.inner.spec;
        match self.has_value() && spec.dtype.is_numeric() && spec.shape.rank() > 0 {
            true => Self::sparse(spec.clone(), RowSparse::default()).in_place_of(self),
            false => self.clone(),
        }
    }

    /// Gives this new tensor the identity and the marks of `other`.
    pub(crate) fn in_place_of(mut self, other: &Self) -> Self {
        if let Some(inner) = Arc::get_mut(&mut self.inner) {
            inner.marks = other.marks().clone();
        }
        self.with_id(other.id)
    }

    /// The spec, which for a failed tensor is a scalar's.
    #[inline]
    pub(crate) fn spec_unchecked(&self) -> &TensorSpec {
        &self.inner.spec
    }
}

/// The spec of each of `tensors`, or the error of the first that has failed.
pub(crate) fn owned_specs<'a, List: FromIterator<TensorSpec>>(
    tensors: impl IntoIterator<Item = &'a Tensor>,
) -> Result<List> {
    tensors.into_iter().map(|tensor| tensor.spec().cloned()).collect()
}
