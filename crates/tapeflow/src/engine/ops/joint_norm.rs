//! The norm of an optimizer's gradients.

use tapeflow_kernels::Real;
use tapeflow_kernels::norm::squared_norm;

use super::norms::global_norm;
use crate::engine::op::{Op, Primitive, Several, apply_static};
use crate::engine::tensor::{dispatch, like};
use crate::{DType, Result, Shape, Tensor, TensorSpec};

/// As [`global_norm`], in one pass, and with no gradient. Row-sparse tensors are not made dense.
/// The result is an `f64` if any of `tensors` has double precision, and else an `f32`.
pub(crate) fn joint_norm(tensors: &[Tensor]) -> Tensor {
    apply_static(&JointNorm, &mut tensors.to_vec())
}

#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) struct JointNorm;

impl Op for JointNorm {
    fn name(&self) -> &'static str {
        "JointNorm"
    }

    fn infer(&self, inputs: &[Tensor]) -> Result<Several<TensorSpec>> {
        let is_double = inputs.iter().any(|x| x.dtype().real() == DType::F64);
        Ok(TensorSpec::of(if is_double { DType::F64 } else { DType::F32 }, Shape::SCALAR).into())
    }

    fn run(&self, inputs: &mut [Tensor], outputs: &[TensorSpec]) -> Result<Several<Tensor>> {
        let elements = |x: &Tensor| match x.as_sparse() {
            Some(rows) => rows.summed(x.spec()?).map(|(_, sums)| sums),
            None => Ok(x.clone()),
        };
        let tensors = inputs.iter().map(elements).collect::<Result<Vec<_>>>()?;
        let mut square = 0.0;
        for x in &tensors {
            square += dispatch!(real, x.dtype().real(), T => squared_norm::<T>(x.values()?));
        }
        let mut norm = square.sqrt();
        if square == f64::INFINITY {
            // The squares of `f64` can overflow where the norm does not.
            norm = 0.0;
            for x in &tensors {
                norm = dispatch!(real, x.dtype().real(), T => {
                    x.values::<T>()?.iter().fold(norm, |norm, value| norm.hypot(value.widened()))
                });
            }
        }
        Ok(super::convert(&like(norm, DType::F64), outputs[0].dtype)?.into())
    }

    fn computes_halves_in_f32(&self) -> bool {
        true
    }
}

impl Primitive for JointNorm {
    fn export(&self, inputs: &[Tensor], outputs: &[TensorSpec]) -> Result<Several<Tensor>> {
        // The first tensor sets the precision.
        let first = like(0, outputs[0].dtype);
        Ok(global_norm([&first].into_iter().chain(inputs)).into())
    }
}
