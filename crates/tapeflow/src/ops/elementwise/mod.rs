//! Element-wise ops, as rows of tables.
//!
//! A row holds an op's function, its kernel for each class of dtype, and its gradient:
//!
//! ```text
//! /// The doc comment.
//! pub fn divide(x, y) -> z as Div, cost 2 {
//!     real | complex => x / y,
//! } gradient {
//!     |dz, y| dz / y,
//!     |dz, y, z| -dz * z / y,
//! }
//! ```
//!
//! - `cost` is the kernel's time for one element, where an addition takes 1.
//! - A kernel is an expression of the arguments as elements of type `T`. The classes are `bool` (as
//!   bytes), `signed`, `unsigned`, `real`, `complex` and `string` (as codes). Its type is the
//!   result's.
//! - There is one gradient for each argument, or none at all. After the incoming gradient, it names
//!   the arguments and the result that it reads, and a tape keeps just those. Broadcasting is
//!   undone, and the dtype restored, for it. For complex numbers it multiplies by the plain
//!   derivative; the conjugations that TensorFlow's convention needs are applied around it. It
//!   never sees half precision, which `half.rs` widens for it.
//! - The row's name is that of TensorFlow's op, unless `spelled { |x, y| .. }` before the gradient
//!   says how to export it.
//! - `check f` after the cost has `f` vet the values of integer inputs first.
//!
//! A row's kernel for GPUs, if it has one, is in `device/gpu/formulas.rs`.

pub(crate) mod activations;
pub(crate) mod arithmetic;
pub(crate) mod bits;
pub(crate) mod chain;
pub(crate) mod functions;
pub(crate) mod logic;
pub(crate) mod special;

mod half;

use std::borrow::Borrow;
use std::fmt;

use bytemuck::{bytes_of, bytes_of_mut};
use smallvec::SmallVec;
use tapeflow_kernels::Real;
use tapeflow_kernels::map::{self, Kernel, Map, Operand};

use super::specs;
#[cfg(feature = "gpu")]
use crate::device::gpu::{Gpu, formula_of};
use crate::interop::Raw;
use crate::op::{Backward, Cut, Gradients, Keep, Op, Several, Upstream, apply_static};
use crate::{DType, Element, Result, Shape, Tensor, TensorSpec};

/// One element-wise op.
pub(crate) struct Row {
    name: &'static str,
    cost: usize,
    check: Option<Check>,
    /// The kernel for inputs of a dtype, and the dtype of its result.
    kernel: fn(DType) -> Option<(&'static dyn Kernel, DType)>,
    partials: &'static [Partial],
    spelling: Option<Spelling>,
}

type Spelling = fn(&[Tensor]) -> Tensor;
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

    /// The result, if the inputs and it are all scalars of type `T`. Switching the processor to
    /// flush denormals takes longer than all of this, so those are left to the long way.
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

    #[cfg(feature = "gpu")]
    fn launch(
        &self,
        gpu: &'static Gpu,
        inputs: &mut [Tensor],
        outputs: &[TensorSpec],
    ) -> Result<Several<Tensor>> {
        Ok(gpu.apply(formula_of(self, inputs[0].dtype())?, inputs, &outputs[0])?.into())
    }

    fn cuts(&self, inputs: &[Tensor], outputs: &[TensorSpec]) -> Result<Vec<Cut>> {
        Cut::outer(inputs, outputs, 0)
    }

    fn shortcut(&self, inputs: &mut [Tensor]) -> Option<Tensor> {
        match inputs.first()?.dtype() {
            DType::F32 => self.run_on_scalars::<f32>(inputs),
            DType::F64 => self.run_on_scalars::<f64>(inputs),
            _ => None,
        }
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

    fn spell(&self, inputs: &[Tensor], outputs: &[TensorSpec]) -> Result<Several<Tensor>> {
        let output = self
            .spelling
            .map_or_else(|| raw(self.name, inputs, outputs[0].dtype), |spell| spell(inputs));
        Ok(output.into())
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

/// Runs an element-wise kernel, into the memory of an input if one has it to spare.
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

/// Pairs a kernel with the dtype of its function's result.
fn typed<T, U: Element, const N: usize, const HOT: bool, F: Fn([T; N]) -> U>(
    kernel: &'static Map<T, N, HOT, F>,
) -> (&'static dyn Kernel, DType)
where
    Map<T, N, HOT, F>: Kernel,
{
    (kernel, U::DTYPE)
}

/// Defines the functions and rows of a table; see the module's documentation.
macro_rules! rows {
    ($(
        $(#[$doc:meta])*
        $visibility:vis fn $function:ident $arguments:tt -> $result:ident as $row:ident,
            cost $cost:literal $(, check $check:path)? {
            $($($class:ident)|+ => $kernel:expr,)+
        } $(spelled { |$($operand:ident),+| $spelling:expr })? gradient {
            $(|$dy:ident $(, $read:ident)*| $rule:expr,)*
        }
    )*) => {$(
        $crate::ops::elementwise::rows!(
            @function $(#[$doc])* $visibility $function $arguments $row
        );

        #[allow(non_upper_case_globals, unused_variables, reason = "a kernel may ignore its input")]
        pub(crate) static $row: $crate::ops::elementwise::Row = {
            $crate::ops::elementwise::rows!(@operands Operand $arguments $result);
            $crate::ops::elementwise::Row {
                name: stringify!($row),
                cost: $cost,
                check: $crate::ops::elementwise::rows!(@optional $($check)?),
                kernel: |dtype| {
                    $($($crate::ops::elementwise::rows!(@$class dtype $arguments $kernel);)+)+
                    None
                },
                spelling: $crate::ops::elementwise::rows!(@optional $(|inputs| {
                    let [$($operand),+] = inputs else { unreachable!("an input for each name") };
                    $spelling
                })?),
                partials: &[$($crate::ops::elementwise::Partial {
                    keeps: $crate::op::Keep::NOTHING $(.and(Operand::$read.keep()))*,
                    rule: |op, $dy| {
                        $(let $read = &Operand::$read.read(op);)*
                        $rule
                    },
                }),*],
            }
        };
    )*};

    (@function $(#[$doc:meta])* $visibility:vis $function:ident ($x:ident) $row:ident) => {
        $(#[$doc])*
        #[track_caller]
        $visibility fn $function($x: impl $crate::IntoTensor) -> $crate::Tensor {
            $row.apply(&mut [$x.into_tensor()])
        }
    };
    (
        @function $(#[$doc:meta])* $visibility:vis $function:ident ($x:ident, $y:ident) $row:ident
    ) => {
        $(#[$doc])*
        #[track_caller]
        $visibility fn $function(
            $x: impl $crate::IntoTensor,
            $y: impl $crate::IntoTensor,
        ) -> $crate::Tensor {
            use $crate::tensor::{Unseen, alike};
            $row.apply(&mut alike(Unseen($x), Unseen($y)))
        }
    };

    (@operands $Operand:ident ($($argument:ident),+) $result:ident) => {
        #[allow(dead_code, non_camel_case_types)]
        enum $Operand { $($argument,)+ $result }

        #[allow(dead_code)]
        impl $Operand {
            const fn keep(self) -> $crate::op::Keep {
                match self {
                    Self::$result => $crate::op::Keep::output(0),
                    argument => $crate::op::Keep::input(argument as usize),
                }
            }

            fn read(self, op: &$crate::op::Backward) -> $crate::Tensor {
                match self {
                    Self::$result => op.output(0),
                    argument => op.input(argument as usize),
                }
            }
        }
    };

    (@optional) => { None };
    (@optional $value:expr) => { Some($value) };

    (@bool $($rest:tt)*) => { $crate::ops::elementwise::rows!(@each [Bool u8] $($rest)*) };
    (@string $($rest:tt)*) => { $crate::ops::elementwise::rows!(@each [String u32] $($rest)*) };
    (@signed $($rest:tt)*) => {
        $crate::ops::elementwise::rows!(@each [I8 i8, I16 i16, I32 i32, I64 i64] $($rest)*)
    };
    (@unsigned $($rest:tt)*) => {
        $crate::ops::elementwise::rows!(@each [U8 u8, U16 u16, U32 u32, U64 u64] $($rest)*)
    };
    (@real $($rest:tt)*) => { $crate::ops::elementwise::rows!(@each [F32 f32, F64 f64] $($rest)*) };
    (@complex $($rest:tt)*) => {
        $crate::ops::elementwise::rows!(
            @each [Complex64 num_complex::Complex<f32>, Complex128 num_complex::Complex<f64>]
            $($rest)*
        )
    };
    (@each [$($variant:ident $type:ty),+] $dtype:ident $arguments:tt $kernel:expr) => {$(
        if $dtype == $crate::DType::$variant {
            type T = $type;
            return Some($crate::ops::elementwise::rows!(@kernel T $arguments $kernel));
        }
    )+};
    (@kernel $T:ident ($($argument:ident),+) $kernel:expr) => {
        $crate::ops::elementwise::typed(const {
            const IS_HOT: bool = <$T as tapeflow_kernels::Number>::IS_HOT;
            &tapeflow_kernels::map::Map::<$T, _, IS_HOT, _>::new(
                #[inline(always)]
                |[$($argument),+]| $kernel,
            )
        })
    };
}
pub(crate) use rows;
