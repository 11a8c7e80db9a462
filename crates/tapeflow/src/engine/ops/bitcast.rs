//! Reading the same bytes as another dtype.

use std::cmp::Ordering;

use super::specs;
use crate::engine::error::ensure;
use crate::engine::graph::Raw;
use crate::engine::op::{Batch, Op, Primitive, Several, apply_built_in};
use crate::engine::tensor::sizes_agree;
use crate::{DType, IntoTensor, Result, Tensor, TensorSpec};

/// The bytes of `x` as numbers of `dtype`. A narrower type adds a last axis, and a wider one takes
/// the last axis away. No gradient passes.
#[track_caller]
pub fn bitcast(x: impl IntoTensor, dtype: DType) -> Tensor {
    apply_built_in(Bitcast(dtype), x.into_tensor())
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct Bitcast(DType);

impl Op for Bitcast {
    fn name(&self) -> &'static str {
        "Bitcast"
    }

    fn infer(&self, inputs: &[Tensor]) -> Result<Several<TensorSpec>> {
        let [x] = specs(inputs)?;
        let (from, to) = (
            x.dtype.require(DType::is_numeric)?.width(),
            self.0.require(DType::is_numeric)?.width(),
        );
        let mut sizes: Vec<_> = x.shape.iter().collect();
        match from.cmp(&to) {
            Ordering::Greater => sizes.push(Some(from / to)),
            Ordering::Equal => {}
            Ordering::Less => {
                let fits = sizes.pop().is_some_and(|last| sizes_agree(last, Some(to / from)));
                ensure!(fits, Shape, "the last axis should have size {}", to / from);
            }
        }
        Ok(TensorSpec::of(self.0, sizes.into_iter().collect()).into())
    }

    fn run(&self, inputs: &mut [Tensor], outputs: &[TensorSpec]) -> Result<Several<Tensor>> {
        Ok(Tensor::from_bytes(outputs[0].clone(), inputs[0].bytes()?)?.into())
    }
}

impl Primitive for Bitcast {
    fn blocks_gradients(&self) -> bool {
        true
    }

    fn batch(&self, op: &Batch) -> Result<Several<Tensor>> {
        op.leading(1)
    }

    fn export(&self, inputs: &[Tensor], outputs: &[TensorSpec]) -> Result<Several<Tensor>> {
        Raw::of("Bitcast", inputs).attr("type", self.0).gives(outputs)
    }
}
