//! Steps on half-precision weights, which would round a small step away.
//!
//! Each such weight has a *master*: its value in `f32`, which takes the steps. An element of the
//! master is used only while it rounds to the weight's element. So a weight may be assigned or
//! restored without its master.

use crate::engine::device::on_host;
use crate::engine::graph::trace::isolated;
use crate::engine::op::{Op, Primitive, Several, evaluate};
use crate::engine::ops::cast::cast_if_needed;
use crate::engine::ops::convert;
use crate::engine::ops::descent::OptimizerStep;
use crate::{DType, Result, Tensor, TensorSpec, cast, equal, select};

/// The name of the slot.
pub(super) const MASTER: &str = "master";

/// An [`OptimizerStep`] whose inputs and outputs are preceded by the masters.
#[derive(Debug)]
pub(super) struct MasterStep {
    pub(super) step: OptimizerStep,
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
    /// Widens the inputs, has `take` do the step in full precision, and rounds the results.
    /// `as_dtype` does both conversions.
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
        OptimizerStep::NAME
    }

    fn infer(&self, inputs: &[Tensor]) -> Result<Several<TensorSpec>> {
        let own = self.step.infer(&inputs[self.places.len()..])?;
        let master = |&place: &usize| TensorSpec::of(DType::F32, own[place].shape.clone());
        Ok(self.places.iter().map(master).chain(own.iter().cloned()).collect())
    }

    fn run(&self, inputs: &mut [Tensor], _: &[TensorSpec]) -> Result<Several<Tensor>> {
        isolated(|| on_host(|| self.around(inputs, convert, |wide| evaluate(&self.step, wide))))
    }
}

impl Primitive for MasterStep {
    fn export(&self, inputs: &[Tensor], _: &[TensorSpec]) -> Result<Several<Tensor>> {
        let as_dtype = |x: &Tensor, dtype| Ok(cast_if_needed(x.clone(), dtype));
        self.around(inputs, as_dtype, |wide| self.step.export(wide, &[]))
    }
}
