//! Several element-wise ops as one, whose intermediate values never leave the L1 cache.

use std::fmt;

use smallvec::SmallVec;
#[cfg(feature = "gpu")]
use tapeflow_gpu::Formula;
use tapeflow_kernels::map::{self, Kernel, Link, Operand};

use super::{Row, operand};
#[cfg(feature = "gpu")]
use crate::device::gpu::{Gpu, formula_of, no_kernel};
use crate::op::{Op, Several};
use crate::ops::select::Select;
use crate::{DType, Result, Tensor, TensorSpec};

/// Only a compiler makes one, for inputs whose shapes it has checked. Its outputs have one shape.
#[derive(Clone)]
pub(crate) struct Chain {
    pub(crate) links: Vec<Link<'static>>,
    /// Those of the links, if each has one.
    #[cfg(feature = "gpu")]
    pub(crate) formulas: Option<Vec<Formula>>,
    pub(crate) cost: usize,
    pub(crate) outputs: Several<TensorSpec>,
}

impl Chain {
    /// The kernel of `op` for inputs of `dtype`, and its cost, if it can be a link.
    pub(crate) fn kernel_of(op: &dyn Op, dtype: DType) -> Option<(&'static dyn Kernel, usize)> {
        match op.downcast::<Row>() {
            Some(row) if row.check.is_none() || !dtype.is_integer() => {
                Some((row.kernel(dtype).ok()?.0, row.cost))
            }
            _ => op.downcast::<Select>().map(|_| (&map::Select as &dyn Kernel, 1)),
        }
    }

    /// What a GPU computes for the link that `op` is.
    #[cfg(feature = "gpu")]
    pub(crate) fn formula_of(op: &dyn Op, inputs: &[Tensor]) -> Option<Formula> {
        formula_of(op, inputs.last()?.dtype()).ok()
    }

    /// Lends `produce` what turns a run of input number `slot` into that of the one output, in
    /// place. `others` are the rest of the inputs.
    pub(crate) fn finishing<R>(
        &self,
        slot: usize,
        others: &[Tensor],
        dims: &[usize],
        produce: impl FnOnce(&(dyn Fn(usize, &mut [u8]) + Sync)) -> Result<R>,
    ) -> Result<R> {
        let mut operands = others.iter().map(operand).collect::<Result<SmallVec<[_; 8]>>>()?;
        operands.insert(slot, Operand::InPlace(0));
        produce(&|first, run| {
            map::run(&self.links, &operands, dims, self.cost, (first, smallvec::smallvec![run]));
        })
    }
}

impl Op for Chain {
    fn name(&self) -> &'static str {
        "Chain"
    }

    fn infer(&self, _: &[Tensor]) -> Result<Several<TensorSpec>> {
        Ok(self.outputs.clone())
    }

    fn run(&self, inputs: &mut [Tensor], specs: &[TensorSpec]) -> Result<Several<Tensor>> {
        // Each output takes over the memory of an input, if one has it to spare.
        let mut heirs = SmallVec::<[_; 8]>::from_elem(None, inputs.len());
        let mut outputs = Several::default();
        for (output, spec) in specs.iter().enumerate() {
            let is_spare = |input: &Tensor| input.spec_unchecked() == spec && input.is_unshared();
            outputs.push(
                match (0..inputs.len()).find(|&i| heirs[i].is_none() && is_spare(&inputs[i])) {
                    Some(spare) => {
                        heirs[spare] = Some(output);
                        inputs[spare].take()
                    }
                    None => Tensor::stale(spec)?,
                },
            );
        }
        let mut operands = SmallVec::<[_; 8]>::new();
        for (input, heir) in inputs.iter().zip(heirs) {
            operands.push(heir.map_or_else(|| operand(input), |heir| Ok(Operand::InPlace(heir)))?);
        }
        let bytes = outputs.iter_mut().map(Tensor::bytes_mut).collect::<Result<_>>()?;
        map::run(&self.links, &operands, specs[0].shape.dims()?, self.cost, (0, bytes));
        Ok(outputs)
    }

    #[cfg(feature = "gpu")]
    fn launch(
        &self,
        gpu: &'static Gpu,
        inputs: &mut [Tensor],
        outputs: &[TensorSpec],
    ) -> Result<Several<Tensor>> {
        let formulas = self.formulas.as_ref().ok_or_else(no_kernel)?;
        let links = self.links.iter().zip(formulas).map(|(link, &formula)| tapeflow_gpu::Link {
            formula,
            inputs: &link.inputs,
            is_output: link.slot < outputs.len(),
        });
        let operands = gpu.operands(inputs, &outputs[0])?;
        gpu.outputs(gpu.map(&links.collect::<Vec<_>>(), &operands, outputs[0].count()?), outputs)
    }
}

impl fmt::Debug for Chain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // Kernels have no names, so the address tells one chain from another.
        write!(f, "Chain of {} at {self:p}", self.links.len())
    }
}
