//! The shape of a tensor as a value, for a gradient that needs no more of it.

use crate::engine::graph::Node;
use crate::engine::op::{Op, OpRef, Origin, Primitive, Several};
use crate::{DType, Dim, DynamicShape, Result, Shape, Tensor, TensorSpec, zeros};

/// Gives a tensor that has an axis of size 0 and then the input's axes, and the input's sizes.
///
/// The first takes no memory. Unlike with the sizes, a body that is compiled for it knows the shape.
#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) struct Outline;

impl Outline {
    /// A node that outlines `x`.
    pub(crate) fn node(x: &Tensor) -> Node {
        let outputs = Self::specs(&x.spec_unchecked().shape).map(Tensor::unknown);
        Node::new(OpRef::Static(&Self), Origin::caller(), x.clone().into(), outputs.into())
    }

    /// The first output for a tensor of `shape`.
    pub(crate) fn of(shape: &[Dim]) -> Tensor {
        zeros([&[0.into()], shape].concat(), DType::Bool)
    }

    /// Both outputs for a tensor of `shape`, in ordinary ops.
    pub(crate) fn composed(shape: &[Dim]) -> Several<Tensor> {
        [Self::of(shape), DynamicShape::from(shape).to_vector(DType::I64)].into()
    }

    /// Both outputs for a tensor of shape `dims`.
    pub(crate) fn computed(dims: &[usize]) -> Result<Several<Tensor>> {
        let [outline, _] = Self::specs(&dims.into());
        let sizes = dims.iter().map(|&size| size as i64).collect();
        Ok([Tensor::uninit(&outline)?, Tensor::from_vec(sizes, [dims.len()])?].into())
    }

    /// The shape that `outline` stands for.
    pub(crate) fn shape(outline: &Tensor) -> DynamicShape {
        outline.dynamic_shape()[1..].into()
    }

    fn specs(shape: &Shape) -> [TensorSpec; 2] {
        [
            TensorSpec::of(DType::Bool, shape.stacked(Some(0))),
            TensorSpec::new(DType::I64, [shape.rank()]),
        ]
    }
}

impl Op for Outline {
    fn name(&self) -> &'static str {
        "Outline"
    }

    fn infer(&self, inputs: &[Tensor]) -> Result<Several<TensorSpec>> {
        Ok(Self::specs(inputs[0].shape()?).into())
    }

    fn run(&self, inputs: &mut [Tensor], _: &[TensorSpec]) -> Result<Several<Tensor>> {
        Self::computed(inputs[0].dims()?)
    }
}

impl Primitive for Outline {
    fn runs_on_host(&self) -> bool {
        true
    }

    fn export(&self, inputs: &[Tensor], _: &[TensorSpec]) -> Result<Several<Tensor>> {
        Ok(Self::composed(&inputs[0].dynamic_shape()))
    }
}
