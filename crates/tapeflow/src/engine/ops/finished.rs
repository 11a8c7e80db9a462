//! A product or a convolution, fused with the element-wise ops that follow it.

use bytemuck::cast_slice_mut;
use smallvec::SmallVec;
use tapeflow_kernels::Real;
use tapeflow_kernels::epilogue::{Epilogue, Output, Step, Term};
use tapeflow_kernels::gemm::Store;

use super::conv::Conv2d;
use super::elementwise::chain::Chain;
use super::matmul::MatMul;
use crate::engine::op::{Op, Primitive, Several};
use crate::engine::tensor::dispatch;
use crate::{Result, Tensor, TensorSpec};

/// An op that can take each piece of its result through an epilogue.
#[derive(Debug, Clone)]
pub(crate) enum Producer {
    /// A forward convolution.
    Conv(Conv2d),
    /// A single product.
    Product(MatMul),
    /// The same, added to a third input.
    AddedProduct(MatMul),
}

/// An op that is done in the registers.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Simple {
    /// Each of these takes the next input, which is one row or the whole.
    Add,
    Subtract,
    Multiply,
    AtLeast(f32),
    AtMost(f32),
}

/// Only the compiler makes this op. Its inputs are the producer's, those of the steps, and the
/// chain's others.
#[derive(Debug, Clone)]
pub(crate) struct Finished {
    pub(crate) producer: Producer,
    /// The producer's own result, which may have another shape than this op's.
    pub(crate) produced: TensorSpec,
    pub(crate) steps: Vec<Simple>,
    /// What follows the steps, and the number of its input that they give.
    pub(crate) chain: Option<(Chain, usize)>,
    pub(crate) output: TensorSpec,
}

impl Finished {
    /// The length of a row of the result.
    pub(crate) fn width(&self) -> usize {
        self.produced.shape.known().and_then(<[_]>::last).copied().unwrap_or_default()
    }

    /// Calls `produce` with the epilogue. `rest` are the inputs after the producer's.
    pub(super) fn with_epilogue<T: Real>(
        &self,
        mut rest: &[Tensor],
        produce: impl FnOnce(Epilogue<T>) -> Result<()>,
    ) -> Result<()> {
        let mut term = || -> Result<_> {
            let values = rest.split_off_first().expect("an input for each step").values()?;
            let row_stride = if values.len() == self.width() { 0 } else { self.width() };
            Ok(Term { values, row_stride })
        };
        let mut steps = SmallVec::<[_; 6]>::new();
        for step in &self.steps {
            steps.push(match *step {
                Simple::Add => Step::Add(term()?),
                Simple::Subtract => Step::Subtract(term()?),
                Simple::Multiply => Step::Multiply(term()?),
                Simple::AtLeast(bound) => Step::AtLeast(T::of(bound.into())),
                Simple::AtMost(bound) => Step::AtMost(T::of(bound.into())),
            });
        }
        let Some((chain, slot)) = &self.chain else {
            return produce(Epilogue { steps: &steps, finish: None });
        };
        chain.finishing(*slot, rest, self.output.shape.dims()?, |finish| {
            let finish = |first, run: &mut [T]| finish(first, cast_slice_mut(run));
            produce(Epilogue { steps: &steps, finish: Some(&finish) })
        })
    }
}

impl Op for Finished {
    fn name(&self) -> &'static str {
        match self.producer {
            Producer::Conv(_) => "ConvAndChain",
            Producer::Product(_) | Producer::AddedProduct(_) => "MatMulAndChain",
        }
    }

    fn infer(&self, _: &[Tensor]) -> Result<Several<TensorSpec>> {
        Ok(self.output.clone().into())
    }

    fn run(&self, inputs: &mut [Tensor], _: &[TensorSpec]) -> Result<Several<Tensor>> {
        let (mut out, own, store) = match self.producer {
            Producer::AddedProduct(_) => (inputs[2].take(), 3, Store::Accumulate),
            _ => (Tensor::uninit(&self.output)?, 2, Store::Overwrite),
        };
        let operands = [&inputs[0], &inputs[1]];
        dispatch!(real, self.output.dtype, T => self.with_epilogue::<T>(&inputs[own..], |epilogue| {
            let out = Output::new(out.values_mut()?, epilogue);
            match &self.producer {
                Producer::Conv(conv) => {
                    conv.forward((inputs[0].values()?, conv.window(operands)?), &inputs[1], out)
                }
                Producer::Product(op) | Producer::AddedProduct(op) => op.single(operands, out, store),
            }
        })?);
        Ok(if *out.spec()? == self.output { out } else { out.view(0, &self.output)? }.into())
    }
}

impl Primitive for Finished {}
