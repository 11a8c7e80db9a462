//! A check of values that is part of a formula.

use crate::error::ensure;
use crate::op::{Backward, Gradients, Keep, Op, Several, Upstream, apply_built_in};
use crate::{Result, Tensor, TensorSpec, reduce_all};

/// `x`, if all of `condition` holds. Unlike an assertion this is no effect, so it needs no group.
pub(crate) fn require(x: Tensor, condition: Tensor, complaint: &'static str) -> Tensor {
    apply_built_in(Require(complaint), [x, reduce_all(condition, ..)])
}

#[derive(Debug)]
struct Require(&'static str);

impl Op for Require {
    fn name(&self) -> &'static str {
        "Require"
    }

    fn infer(&self, inputs: &[Tensor]) -> Result<Several<TensorSpec>> {
        Ok(inputs[0].spec()?.clone().into())
    }

    fn run(&self, inputs: &mut [Tensor], _: &[TensorSpec]) -> Result<Several<Tensor>> {
        ensure!(inputs[1].scalar()?, InvalidArgument, "{}", self.0);
        Ok(inputs[0].clone().into())
    }

    fn only_manages(&self) -> bool {
        true
    }

    fn keeps(&self, _: usize) -> Keep {
        Keep::NOTHING
    }

    fn gradient(&self, _: &Backward, dy: Upstream) -> Result<Gradients> {
        Ok(Some(dy.first()).into())
    }

    fn spell(&self, inputs: &[Tensor], _: &[TensorSpec]) -> Result<Several<Tensor>> {
        crate::debugging::assert(&inputs[1], self.0).map(|()| inputs[0].clone().into())
    }
}
