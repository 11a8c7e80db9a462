use crate::engine::ops::cast::widen;
use crate::neural::layers::lora::{Adapter, lora_for};
use crate::{Module, Tensor, Variable, einsum};

/// A linear map into the heads of an attention layer, or out of them.
#[derive(Debug, Module)]
pub(super) struct Projection {
    pub(super) kernel: Variable,
    bias: Option<Variable>,
    lora: Option<Adapter>,
}

impl Projection {
    pub(super) fn new(kernel: Variable, bias: Option<Variable>) -> Self {
        Self { kernel, bias, lora: None }
    }

    /// Applies the projection. Half precision is computed in `f32`.
    pub(super) fn call(&self, equation: &str, x: &Tensor) -> Tensor {
        let linear = |kernel: Tensor| einsum(equation, [x, &kernel]);
        let y = linear(widen(self.kernel.value()));
        let y = self.bias.iter().fold(y, |y, bias| y + widen(bias.value()));
        self.lora.iter().fold(y, |y, lora| lora.adapted(y, linear))
    }
}

lora_for!(Projection, kernel);
