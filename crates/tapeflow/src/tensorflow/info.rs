//! What a file says of a tensor that it holds or takes.

use std::fmt;

use tapeflow_formats::DataType;

use crate::engine::error::ensure;
use crate::tensorflow::{dtype_number, dtype_of};
use crate::{DType, Result, Shape, TensorSpec};

/// Like a [`TensorSpec`], but the dtype may be one that tapeflow lacks, and the rank unknown.
#[derive(Clone, PartialEq, Eq)]
pub struct TensorInfo {
    dtype: i32,
    shape: Option<Shape>,
}

impl TensorInfo {
    pub(crate) fn new(dtype: i32, shape: Option<Shape>) -> Self {
        Self { dtype, shape }
    }

    /// The dtype, if a [`Tensor`](crate::Tensor) can have it.
    pub fn dtype(&self) -> Option<DType> {
        dtype_of(self.dtype).ok()
    }

    /// TensorFlow's name for the dtype, such as `float32`.
    pub fn dtype_name(&self) -> String {
        DataType::name_of(self.dtype).into_owned()
    }

    /// The shape, unless even the rank is unknown.
    pub fn shape(&self) -> Option<&Shape> {
        self.shape.as_ref()
    }

    /// Fails, calling the tensor `what`, unless `found` fits.
    pub(crate) fn check_fit(&self, found: &TensorSpec, what: impl fmt::Display) -> Result<()> {
        let found = Self::from(found);
        ensure!(self.dtype == found.dtype, DType, "{what} should be {self}, but is {found}");
        let fits = self
            .shape()
            .zip(found.shape())
            .is_none_or(|(own, found)| own.is_compatible_with(found));
        ensure!(fits, Shape, "{what} should be {self}, but is {found}");
        Ok(())
    }
}

impl From<&TensorSpec> for TensorInfo {
    fn from(spec: &TensorSpec) -> Self {
        Self::new(dtype_number(spec.dtype), Some(spec.shape.clone()))
    }
}

impl From<&crate::Variable> for TensorInfo {
    fn from(variable: &crate::Variable) -> Self {
        Self::new(dtype_number(variable.dtype()), variable.shape().cloned())
    }
}

impl fmt::Display for TensorInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let shape = self.shape().map_or("of any shape".into(), Shape::to_string);
        write!(f, "{} {shape}", self.dtype_name())
    }
}

impl fmt::Debug for TensorInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
