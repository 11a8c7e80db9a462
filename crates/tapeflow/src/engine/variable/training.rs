//! How training treats a variable: whether it is frozen, what it costs, and where it may go.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::Variable;
use crate::Tensor;

/// A regulariser or a constraint.
#[derive(Clone)]
pub(crate) struct WeightFunction(Arc<dyn Fn(Tensor) -> Tensor + Send + Sync>);

impl WeightFunction {
    pub(crate) fn new(function: impl Fn(Tensor) -> Tensor + Send + Sync + 'static) -> Self {
        Self(Arc::new(function))
    }

    pub(crate) fn call(&self, weight: Tensor) -> Tensor {
        self.0(weight)
    }
}

impl fmt::Debug for WeightFunction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a function")
    }
}

impl Variable {
    /// Whether tapes watch this variable automatically. They do not while it is
    /// [frozen](crate::Module::set_trainable).
    pub fn trainable(&self) -> bool {
        self.0.role.trainable && !self.is_frozen()
    }

    /// Whether the variable was made trainable, and is not so now.
    pub(crate) fn is_frozen(&self) -> bool {
        self.0.is_frozen.load(Ordering::Relaxed)
    }

    pub(crate) fn set_frozen(&self, is_frozen: bool) {
        self.0.is_frozen.store(is_frozen && self.0.role.trainable, Ordering::Relaxed);
    }

    pub(crate) fn regularizer(&self) -> Option<&WeightFunction> {
        self.0.regularizer.as_ref()
    }

    pub(crate) fn constraint(&self) -> Option<&WeightFunction> {
        self.0.constraint.as_ref()
    }
}
