//! Several element-wise ops as one, whose intermediate values never leave the L1 cache.

use std::fmt;
use std::hash::{Hash, Hasher};

use smallvec::SmallVec;
use tapeflow_kernels::map::{self, Kernel, Link, Operand};

use super::{Row, operand};
use crate::engine::op::{Op, OpRef, Primitive, Several};
use crate::engine::ops::select::Select;
use crate::{DType, Result, Tensor, TensorSpec};

/// Fused element-wise ops. Only the compiler makes a chain, for inputs whose shapes it has checked.
/// All its outputs have one shape.
#[derive(Clone)]
pub(crate) struct Chain {
    pub(crate) links: Vec<Link<'static>>,
    /// The op of each link and the dtype that it computes in, for a backend to render.
    #[allow(dead_code, reason = "a build may have no backend")]
    pub(crate) ops: Vec<(OpRef, DType)>,
    pub(crate) cost: usize,
    pub(crate) outputs: Several<TensorSpec>,
}

impl Chain {
    /// The kernel of `op` for inputs of `dtype`, and its cost, if it can be a link.
    pub(crate) fn kernel_of(
        op: &dyn Primitive,
        dtype: DType,
    ) -> Option<(&'static dyn Kernel, usize)> {
        match op.downcast::<Row>() {
            Some(row) if row.check.is_none() || !dtype.is_integer() => {
                Some((row.kernel(dtype).ok()?.0, row.cost))
            }
            _ => op.downcast::<Select>().map(|_| (&map::Select as &dyn Kernel, 1)),
        }
    }

    /// Calls `produce` with a function that applies the chain in place to a piece of input number
    /// `slot`, turning it into the same piece of the chain's one output. `others` are the rest of
    /// the inputs.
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
        // Each output reuses the memory of an input that nothing else holds, if there is one.
        let mut reused_by = SmallVec::<[_; 8]>::from_elem(None, inputs.len());
        let mut outputs = Several::default();
        for (output, spec) in specs.iter().enumerate() {
            let is_spare = |input: &Tensor| input.spec_unchecked() == spec && input.is_unshared();
            outputs.push(
                match (0..inputs.len()).find(|&i| reused_by[i].is_none() && is_spare(&inputs[i])) {
                    Some(spare) => {
                        reused_by[spare] = Some(output);
                        inputs[spare].take()
                    }
                    None => Tensor::uninit(spec)?,
                },
            );
        }
        let mut operands = SmallVec::<[_; 8]>::new();
        for (input, output) in inputs.iter().zip(reused_by) {
            operands.push(
                output.map_or_else(|| operand(input), |output| Ok(Operand::InPlace(output)))?,
            );
        }
        let bytes = outputs.iter_mut().map(Tensor::bytes_mut).collect::<Result<_>>()?;
        map::run(&self.links, &operands, specs[0].shape.dims()?, self.cost, (0, bytes));
        Ok(outputs)
    }
}

impl Primitive for Chain {}

/// Chains are made after duplicates have been merged, so none needs to equal another.
impl PartialEq for Chain {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
    }
}

impl Eq for Chain {}

impl Hash for Chain {
    fn hash<H: Hasher>(&self, state: &mut H) {
        std::ptr::hash(self, state);
    }
}

impl fmt::Debug for Chain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Chain of {}", self.links.len())
    }
}
