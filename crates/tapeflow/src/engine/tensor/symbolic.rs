//! Tensors that have no elements to read.

use std::any::Any;
use std::sync::Weak;

use super::{Id, Value};
use crate::engine::error::error;
use crate::engine::graph::trace::Symbol;
use crate::{DType, Error, Shape, Tensor, TensorSpec};

impl Tensor {
    /// The spec of every opaque tensor.
    pub(crate) const OPAQUE: TensorSpec = TensorSpec { dtype: DType::Bool, shape: Shape::SCALAR };

    pub(crate) fn symbolic(spec: TensorSpec, symbol: Symbol) -> Self {
        Self::new(spec, Value::Symbolic(symbol))
    }

    /// A symbolic tensor that belongs to no graph. It carries only a spec, for shape rules to read.
    pub(crate) fn unknown(spec: TensorSpec) -> Self {
        Self::symbolic(spec, Symbol { trace: Weak::new(), hint: None })
    }

    pub(crate) fn opaque(value: impl Any + Send + Sync) -> Self {
        Self::new(Self::OPAQUE, Value::Opaque(Box::new(value)))
    }

    pub(crate) fn with_id(self, id: Id) -> Self {
        Self { id, ..self }
    }

    #[inline]
    pub(crate) fn as_symbol(&self) -> Option<&Symbol> {
        if let Value::Symbolic(symbol) = &self.inner.value { Some(symbol) } else { None }
    }

    pub(crate) fn as_opaque<T: Any>(&self) -> Option<&T> {
        if let Value::Opaque(value) = &self.inner.value { value.downcast_ref() } else { None }
    }

    pub(crate) fn is_opaque(&self) -> bool {
        matches!(self.inner.value, Value::Opaque(_))
    }

    /// Whether this is neither symbolic nor failed.
    #[inline]
    pub(crate) fn has_value(&self) -> bool {
        !matches!(self.inner.value, Value::Symbolic(_) | Value::Failed(_))
    }

    /// The value, if a shape rule can know it.
    pub(crate) fn known_value(&self) -> Option<&Self> {
        self.as_symbol().map_or(Some(self), |symbol| symbol.hint.as_ref())
    }
}

#[cold]
pub(super) fn no_value() -> Error {
    error!(
        InvalidArgument,
        "a symbolic tensor has no value; return it from its function or fetch it in a session, \
         branch on it with `cond`, or debug inside `run_functions_eagerly`"
    )
}
