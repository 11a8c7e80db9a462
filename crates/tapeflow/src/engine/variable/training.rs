//! How training treats a variable: what it costs, and where it may go.

use std::fmt;
use std::sync::Arc;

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

    /// Tells this function from any other that is alive.
    pub(crate) fn address(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }
}

impl fmt::Debug for WeightFunction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a function")
    }
}

impl Variable {
    pub(crate) fn regularizer(&self) -> Option<&WeightFunction> {
        self.0.regularizer.as_ref()
    }

    pub(crate) fn constraint(&self) -> Option<&WeightFunction> {
        self.0.constraint.as_ref()
    }
}
