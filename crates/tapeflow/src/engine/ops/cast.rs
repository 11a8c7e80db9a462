//! Changing the dtype.

use bytemuck::{cast_slice, cast_slice_mut};
use half::f16;
use half::slice::HalfFloatSliceExt;
use tapeflow_kernels::map::{Kernel, Map};

use super::elementwise::run_kernel;
use super::specs;
use crate::engine::error::ensure;
use crate::engine::graph::Raw;
use crate::engine::op::{
    Backward, Batch, Cut, Gradients, Keep, Op, Primitive, Several, Upstream, apply_built_in,
    compose,
};
use crate::engine::tensor::{Plain, dispatch};
use crate::{DType, IntoTensor, Result, Tensor, TensorSpec};

/// Converts to `dtype`, as Rust's `as` does: integers wrap, and floats are truncated towards zero
/// and clamped to the integer's range. A complex number loses its imaginary part, and whatever is
/// not zero is true.
#[track_caller]
pub fn cast(x: impl IntoTensor, dtype: DType) -> Tensor {
    apply_built_in(Cast(dtype), x.into_tensor())
}

/// As [`cast`], with no op if there is nothing to do.
#[inline]
pub(crate) fn cast_if_needed(x: Tensor, dtype: DType) -> Tensor {
    if x.dtype() == dtype { x } else { cast(x, dtype) }
}

/// `x` as `f32` if it is in half precision, and otherwise as it is.
#[inline]
pub(crate) fn widen(x: Tensor) -> Tensor {
    let dtype = x.dtype().computed_as();
    cast_if_needed(x, dtype)
}

/// Runs `body` on half-precision `x` as `f32`, where the steps of a formula would round too much.
pub(crate) fn in_full_precision(x: Tensor, body: impl FnOnce(Tensor) -> Tensor) -> Tensor {
    let dtype = x.dtype();
    let result = body(widen(x));
    if dtype.is_half() { cast(result, dtype) } else { result }
}

/// As [`compose`], for inputs of one dtype. In half precision `body` sees them as `f32`, and only
/// its result is rounded, so that no intermediate value, forward or backward, overflows the narrow
/// range.
#[track_caller]
pub(crate) fn compose_in_full_precision<const N: usize>(
    name: &'static str,
    inputs: [Tensor; N],
    body: impl FnOnce([Tensor; N]) -> Result<Tensor>,
) -> Tensor {
    compose(name, inputs, |inputs| {
        let dtype = inputs[0].dtype();
        if !dtype.is_half() {
            return body(inputs);
        }
        inputs.iter().try_fold(dtype, |dtype, x| dtype.same_as(x.dtype()))?;
        Ok(cast(body(inputs.map(widen))?, dtype))
    })
}

/// Runs `body` on real `x` as `f64`, for a product whose factors may leave the range of `f32` on
/// the way.
pub(crate) fn in_double_precision(x: Tensor, body: impl FnOnce(Tensor) -> Tensor) -> Tensor {
    let dtype = x.dtype();
    if !dtype.is_floating() {
        return body(x);
    }
    cast_if_needed(body(cast_if_needed(x, DType::F64)), dtype)
}

/// The largest finite number of a real or complex `dtype`.
pub(crate) fn largest_float(dtype: DType) -> f64 {
    match dtype.real() {
        DType::F16 => f16::MAX.into(),
        DType::BF16 => half::bf16::MAX.into(),
        DType::F32 => f32::MAX.into(),
        _ => f64::MAX,
    }
}

/// The kernel of [`cast`].
pub(crate) fn convert(x: &Tensor, to: DType) -> Result<Tensor> {
    if x.dtype() == to {
        return Ok(x.clone());
    }
    // Computing in `f32` must not cost a half-precision gradient its sparseness.
    if let Some(rows) = x.as_sparse().filter(|_| x.dtype().computed_as() == to.computed_as()) {
        let rows = rows.with_blocks(|block| convert(block, to))?;
        return Ok(Tensor::sparse(TensorSpec::of(to, x.shape()?.clone()), rows));
    }
    let spec = TensorSpec::of(to, x.shape()?.clone());
    run_kernel(cast_kernel(x.dtype(), to)?, 2, &mut [x.clone()], &spec)
}

/// The loop that converts elements.
pub(crate) fn cast_kernel(from: DType, to: DType) -> Result<&'static dyn Kernel> {
    Ok(match (from, to) {
        (DType::F16, DType::F32) => &FromF16,
        (DType::F32, DType::F16) => &ToF16,
        (DType::BF16, DType::F32) => {
            const {
                &Map::<u16, 1, true, _>::new(
                    #[inline(always)]
                    |[bits]| u32::from(bits) << 16,
                )
            }
        }
        (DType::F32, DType::BF16) => {
            const {
                &Map::<f32, 1, true, _>::new(
                    #[inline(always)]
                    |[x]| nearest_bf16(x),
                )
            }
        }
        _ => dispatch!(stored, from, A => dispatch!(stored, to, B => const {
            &Map::<_, 1, false, _>::new(|[stored]| B::narrow(A::load(stored).widen()))
        })),
    })
}

/// The bits of the nearest `bf16`, or of two the even one. It has no branch, so that it vectorises.
#[inline(always)]
fn nearest_bf16(x: f32) -> u16 {
    const QUIET: u32 = 1 << 22;
    let bits = x.to_bits();
    let rounded = bits.wrapping_add(0x7fff + (bits >> 16 & 1));
    (if x.is_nan() { bits | QUIET } else { rounded } >> 16) as u16
}

/// The `half` crate converts whole slices with the processor's own instructions.
struct FromF16;
struct ToF16;

impl Kernel for FromF16 {
    fn run(&self, inputs: &[&[u8]], out: &mut [u8]) {
        cast_slice::<_, f16>(inputs[0]).convert_to_f32_slice(cast_slice_mut(out));
    }
}

impl Kernel for ToF16 {
    fn run(&self, inputs: &[&[u8]], out: &mut [u8]) {
        cast_slice_mut::<_, f16>(out).convert_from_f32_slice(cast_slice(inputs[0]));
    }
}

#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) struct Cast(pub(crate) DType);

impl Op for Cast {
    fn name(&self) -> &'static str {
        "Cast"
    }

    fn infer(&self, inputs: &[Tensor]) -> Result<Several<TensorSpec>> {
        let ([x], to) = (specs(inputs)?, self.0);
        let from = x.dtype;
        ensure!(
            (from == DType::String) == (to == DType::String),
            DType,
            "there is no cast from {from} to {to}"
        );
        Ok(TensorSpec::of(to, x.shape.clone()).into())
    }

    fn run(&self, inputs: &mut [Tensor], _: &[TensorSpec]) -> Result<Several<Tensor>> {
        Ok(convert(&inputs[0], self.0)?.into())
    }

    fn keeps(&self, _: usize) -> Keep {
        Keep::NOTHING
    }

    fn gradient(&self, op: &Backward, dy: Upstream) -> Result<Gradients> {
        Ok(Some(cast_if_needed(dy.first(), op.input_spec(0).dtype)).into())
    }
}

impl Primitive for Cast {
    fn cuts(&self, inputs: &[Tensor], outputs: &[TensorSpec]) -> Result<Vec<Cut>> {
        Cut::outer(inputs, outputs, 0)
    }

    fn may_be_identity(&self) -> bool {
        true
    }

    fn batch(&self, op: &Batch) -> Result<Several<Tensor>> {
        op.leading(1)
    }

    fn export(&self, inputs: &[Tensor], outputs: &[TensorSpec]) -> Result<Several<Tensor>> {
        let (x, from) = (&inputs[0], inputs[0].dtype());
        match self.0 {
            to if to == from => Ok(crate::identity(x).into()),
            DType::Bool => Ok(crate::not_equal(x, 0).into()),
            to => Raw::new("Cast", inputs).attr("SrcT", from).attr("DstT", to).gives(outputs),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bf16_is_rounded_as_the_half_crate_does() {
        for upper in 0..=u32::from(u16::MAX) {
            for lower in [0, 1, 0x7fff, 0x8000, 0x8001, 0xffff] {
                let x = f32::from_bits(upper << 16 | lower);
                assert_eq!(nearest_bf16(x), half::bf16::from_f32(x).to_bits(), "{x:e}");
            }
        }
    }
}
