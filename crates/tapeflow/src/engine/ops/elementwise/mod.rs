//! Element-wise ops. Each is a row of a table, whose grammar is in `table.rs`.

pub(crate) mod activations;
pub(crate) mod arithmetic;
pub(crate) mod bits;
pub(crate) mod chain;
pub(crate) mod expression;
pub(crate) mod functions;
pub(crate) mod logic;
pub(crate) mod special;

mod half;
mod table;

use std::borrow::Borrow;
use std::fmt;
use std::hash::{Hash, Hasher};

use bytemuck::{bytes_of, bytes_of_mut};
use smallvec::SmallVec;
use tapeflow_kernels::Real;
use tapeflow_kernels::map::{self, Kernel, Operand};

use self::expression::Expression;
pub(crate) use self::half::InHalfPrecision;
use self::table::rows;
use super::specs;
use crate::engine::graph::Raw;
use crate::engine::op::StringUse;
use crate::engine::op::{
    Backward, Batch, Cut, Gradients, Keep, Op, Primitive, Several, Upstream, apply_static,
};
use crate::{DType, Element, Result, Shape, Tensor, TensorSpec};

/// One element-wise op.
pub(crate) struct Row {
    name: &'static str,
    cost: usize,
    check: Option<Check>,
    /// The kernel for inputs of a dtype, and the dtype of its result.
    kernel: fn(DType) -> Option<(&'static dyn Kernel, DType)>,
    /// The same formula as data, unless it is for the CPU alone.
    #[allow(dead_code, reason = "a build may have no backend")]
    pub(crate) expression: fn(DType) -> Option<Expression>,
    partials: &'static [Partial],
    export: Option<Export>,
}

type Export = fn(&[Tensor]) -> Tensor;
type Check = fn(&[Tensor]) -> Result<()>;

/// The gradient of one argument of a [`Row`].
struct Partial {
    keeps: Keep,
    rule: fn(&Backward, Tensor) -> Tensor,
}

impl Row {
    #[inline]
    #[track_caller]
    pub(crate) fn apply(&'static self, inputs: &mut [Tensor]) -> Tensor {
        if inputs[0].dtype().is_half() {
            return self.apply_to_halves(inputs);
        }
        apply_static(self, inputs)
    }

    pub(crate) fn kernel(&self, dtype: DType) -> Result<(&'static dyn Kernel, DType)> {
        (self.kernel)(dtype.computed_as()).ok_or_else(|| dtype.unsupported())
    }

    /// The result, if it and the inputs are all scalars of type `T`. Denormals are left to the
    /// general path, since switching the processor to flush them takes longer than this whole
    /// function.
    #[inline(always)]
    fn run_on_scalars<T: Real + Element>(&self, inputs: &mut [Tensor]) -> Option<Tensor> {
        let (kernel, _) = (self.kernel)(T::DTYPE).filter(|&(_, result)| result == T::DTYPE)?;
        let (mut values, mut result) = ([T::ZERO; 2], T::ZERO);
        for (value, input) in values.iter_mut().zip(&*inputs) {
            *value = input.as_scalar().filter(|value: &T| !value.is_subnormal())?;
        }
        kernel.run(values.each_ref().map(bytes_of).get(..inputs.len())?, bytes_of_mut(&mut result));
        (!result.is_subnormal()).then(|| inputs[0].with_scalar(result))
    }
}

impl Op for Row {
    fn name(&self) -> &'static str {
        self.name
    }

    fn infer(&self, inputs: &[Tensor]) -> Result<Several<TensorSpec>> {
        let [first] = specs(inputs)?;
        let mut shape = first.shape.clone();
        for other in inputs[1..].iter().map(Tensor::spec_unchecked) {
            first.dtype.same_as(other.dtype)?;
            if other.shape != shape {
                shape = shape.broadcast(&other.shape)?;
            }
        }
        let dtype = match self.kernel(first.dtype)?.1 {
            DType::F32 if first.dtype.is_half() => first.dtype,
            dtype => dtype,
        };
        Ok(TensorSpec::of(dtype, shape).into())
    }

    fn run(&self, inputs: &mut [Tensor], outputs: &[TensorSpec]) -> Result<Several<Tensor>> {
        self.check.map_or(Ok(()), |check| check(inputs))?;
        let (kernel, _) = self.kernel(inputs[0].dtype())?;
        Ok(run_kernel(kernel, self.cost, inputs, &outputs[0])?.into())
    }

    fn computes_halves_in_f32(&self) -> bool {
        true
    }

    fn keeps(&self, input: usize) -> Keep {
        self.partials.get(input).map_or(Keep::NOTHING, |partial| partial.keeps)
    }

    fn gradient(&self, op: &Backward, dy: Upstream) -> Result<Gradients> {
        let dy = conjugate(dy.first());
        let gradient = |index: usize, dy| {
            let gradient = op.unbroadcast(index, (self.partials.get(index)?.rule)(op, dy));
            Some(conjugate(super::cast::cast_if_needed(gradient, op.input_spec(index).dtype)))
        };
        // The last rule is handed `dy` itself, and may overwrite it.
        Ok(match (op.wants(0), op.wants(1)) {
            (true, true) => Several::pair(gradient(0, dy.clone()), gradient(1, dy)),
            (false, true) => Several::pair(None, gradient(1, dy)),
            (_, false) => gradient(0, dy).into(),
        })
    }
}

impl Primitive for Row {
    fn use_of_strings(&self) -> StringUse {
        StringUse::Compares
    }

    fn cuts(&self, inputs: &[Tensor], outputs: &[TensorSpec]) -> Result<Vec<Cut>> {
        Cut::outer(inputs, outputs, 0)
    }

    fn fast_path(&self, inputs: &mut [Tensor]) -> Option<Tensor> {
        match inputs.first()?.dtype() {
            DType::F32 => self.run_on_scalars::<f32>(inputs),
            DType::F64 => self.run_on_scalars::<f64>(inputs),
            _ => None,
        }
    }

    fn batch(&self, op: &Batch) -> Result<Several<Tensor>> {
        op.broadcasting()
    }

    fn export(&self, inputs: &[Tensor], outputs: &[TensorSpec]) -> Result<Several<Tensor>> {
        let output = self
            .export
            .map_or_else(|| raw(self.name, inputs, outputs[0].dtype), |export| export(inputs));
        Ok(output.into())
    }
}

/// No two rows have the same name.
impl PartialEq for Row {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

impl Eq for Row {}

impl Hash for Row {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.name.hash(state);
    }
}

impl fmt::Debug for Row {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name)
    }
}

/// TensorFlow's element-wise `op`, which gives `dtype`.
fn raw(op: &'static str, inputs: &[impl Borrow<Tensor>], dtype: DType) -> Tensor {
    let inputs: Vec<Tensor> = inputs.iter().map(|input| input.borrow().clone()).collect();
    let shape = inputs.iter().try_fold(Shape::SCALAR, |shape, x| shape.broadcast(x.shape()?));
    let raw = match inputs[0].dtype() {
        DType::Bool if op.starts_with("Logical") => Raw::new(op, inputs),
        from if from.is_complex() != dtype.is_complex() && dtype != DType::Bool => {
            Raw::of(op, inputs).attr("Tout", dtype)
        }
        _ => Raw::of(op, inputs),
    };
    Tensor::or_failed(dtype, shape.map(|shape| raw.gives_one(TensorSpec::of(dtype, shape))))
}

/// The conjugate, at no cost for a real tensor.
#[inline]
pub(crate) fn conjugate(x: Tensor) -> Tensor {
    if x.dtype().is_complex() { arithmetic::conj(x) } else { x }
}

/// Runs an element-wise kernel. The result overwrites an input that nothing else holds, if there is
/// one.
pub(crate) fn run_kernel(
    kernel: &dyn Kernel,
    cost: usize,
    inputs: &mut [Tensor],
    output: &TensorSpec,
) -> Result<Tensor> {
    /// Up to this many elements, setting up blocks and threads costs more than the kernel.
    const FEW: usize = 64;

    let dims = output.shape.dims()?;
    let is_alike = |input: &Tensor| input.spec_unchecked().shape == output.shape;
    if dims.iter().product::<usize>() <= FEW && inputs.iter().all(is_alike) {
        let blocks = inputs.iter().map(Tensor::bytes).collect::<Result<Several<_>>>()?;
        return Tensor::build(output, |out| {
            kernel.run(&blocks, out);
            Ok(())
        });
    }

    let spare =
        inputs.iter().position(|input| input.spec_unchecked() == output && input.is_unshared());
    let (before, rest) = inputs.split_at_mut(spare.unwrap_or(inputs.len()));
    let mut operands = before.iter().map(operand).collect::<Result<SmallVec<[_; 3]>>>()?;
    let Some((reused, after)) = rest.split_first_mut() else {
        return Tensor::build(output, |out| {
            map::run_one(kernel, &operands, dims, cost, out);
            Ok(())
        });
    };
    operands.push(Operand::InPlace(0));
    for input in after.iter() {
        operands.push(operand(input)?);
    }
    map::run_one(kernel, &operands, dims, cost, reused.bytes_mut()?);
    Ok(reused.clone())
}

fn operand(input: &Tensor) -> Result<Operand<'_>> {
    Ok(Operand::Array { bytes: input.bytes()?, dims: input.dims()? })
}
