//! Steps on half-precision weights, which would round a small step away.
//!
//! Each such weight has a *master*: its value in `f32`, which takes the steps. An element of the
//! master counts only while it rounds to the weight's, so the weight may be assigned or restored
//! without it.

use super::step::Step;
use crate::device::on_host;
use crate::graph::trace::isolated;
use crate::op::{Op, Several, evaluate};
use crate::ops::cast::cast_if_needed;
use crate::ops::convert;
use crate::{DType, Result, Tensor, TensorSpec, cast, equal, select};

/// The name of the slot.
pub(super) const MASTER: &str = "master";

/// Takes the masters and then what [`Step`] takes. Gives the new masters and then what that gives.
#[derive(Debug)]
pub(super) struct MasterStep {
    pub(super) step: Step,
    /// Where each master's weight is among the step's inputs.
    pub(super) places: Vec<usize>,
}

/// `weight` in `f32`, with the digits that `master` adds to it.
fn refined(weight: &Tensor, master: &Tensor) -> Result<Tensor> {
    let mut wide = cast(weight, DType::F32);
    if master.shape()?.is_compatible_with(weight.shape()?) {
        wide = select(equal(cast(master, weight.dtype()), weight), master, wide);
    }
    wide.check().map(|()| wide)
}

impl MasterStep {
    /// Has `take` do the step in full precision, with `as_dtype` to widen and to round.
    fn around(
        &self,
        inputs: &[Tensor],
        as_dtype: fn(&Tensor, DType) -> Result<Tensor>,
        take: impl FnOnce(&mut [Tensor]) -> Result<Several<Tensor>>,
    ) -> Result<Several<Tensor>> {
        let (masters, inputs) = inputs.split_at(self.places.len());
        let mut wide = inputs.to_vec();
        for (master, &place) in masters.iter().zip(&self.places) {
            wide[place] = refined(&inputs[place], master)?;
        }
        for input in &mut wide {
            *input = as_dtype(input, input.dtype().computed_as())?;
        }
        let outputs = take(&mut wide)?;
        let masters = self.places.iter().map(|&place| Ok(outputs[place].clone()));
        let rounded = outputs.iter().zip(inputs).map(|(new, old)| as_dtype(new, old.dtype()));
        masters.chain(rounded).collect()
    }
}

impl Op for MasterStep {
    fn name(&self) -> &'static str {
        Step::NAME
    }

    fn infer(&self, inputs: &[Tensor]) -> Result<Several<TensorSpec>> {
        let own = self.step.infer(&inputs[self.places.len()..])?;
        let master = |&place: &usize| TensorSpec::of(DType::F32, own[place].shape.clone());
        Ok(self.places.iter().map(master).chain(own.iter().cloned()).collect())
    }

    fn run(&self, inputs: &mut [Tensor], _: &[TensorSpec]) -> Result<Several<Tensor>> {
        isolated(|| on_host(|| self.around(inputs, convert, |wide| evaluate(&self.step, wide))))
    }

    fn spell(&self, inputs: &[Tensor], _: &[TensorSpec]) -> Result<Several<Tensor>> {
        let as_dtype = |x: &Tensor, dtype| Ok(cast_if_needed(x.clone(), dtype));
        self.around(inputs, as_dtype, |wide| self.step.spell(wide, &[]))
    }
}
