//! Loops whose values are all small, and keep their shapes.
//!
//! For an op on a few elements, making its tensor costs ten times its arithmetic. So each value of
//! such a loop gets a fixed place in one block of memory, and an iteration is a list of calls of
//! kernels on those places.

mod layout;
mod step;

use std::ops::Range;

use tapeflow_kernels::FlushDenormals;
use tapeflow_kernels::buffer::Buffer;

use self::layout::Layout;
use self::step::Step;
use crate::engine::context::check_deadline;
use crate::engine::error::{error, out_of_memory};
use crate::engine::graph::{Hoisted, Program};
use crate::{Result, Tensor, TensorSpec};

/// The bytes of one value in the block.
type Place = Range<usize>;

pub(super) struct TinyLoop {
    /// The block at the start, with the constants in it.
    template: Vec<u8>,
    /// Where the state is, and then the rows.
    varying: Vec<Place>,
    step: Part,
    condition: Option<Part>,
    /// The specs of the state, and of the rows that the step gives.
    results: Vec<TensorSpec>,
    carried: usize,
}

/// The step or the condition.
struct Part {
    /// Computes what is the same in every iteration.
    invariant: Program,
    /// Where each result of `invariant` goes, unless it is too large and stays a tensor.
    loads: Vec<Option<Place>>,
    /// What needs to be done only once after that, such as a broadcast.
    setup: Vec<Step>,
    steps: Vec<Step>,
    results: Vec<Place>,
}

impl TinyLoop {
    /// `None` unless the loop is of that kind. Its state has `carried` tensors.
    pub(super) fn new(step: &Hoisted, condition: Option<Hoisted>, carried: usize) -> Option<Self> {
        let (body, mut layout) = (&step.varying, Layout::default());
        let varying = &body.parameters[..body.parameters.len() - step.invariant.results.len()];
        let is_steady =
            |(before, after): (&Tensor, &Tensor)| before.spec_unchecked() == after.spec_unchecked();
        varying[..carried].iter().zip(&body.results).all(is_steady).then_some(())?;

        let varying = varying.iter().map(|x| layout.reserve(x)).collect::<Option<Vec<_>>>()?;
        let condition = match condition {
            Some(condition) => Some(layout.part(&condition, &varying, 0)?),
            None => None,
        };
        Some(Self {
            step: layout.part(step, &varying, carried)?,
            template: layout.into_template(),
            results: body.results.iter().map(|x| x.spec_unchecked().clone()).collect(),
            varying,
            condition,
            carried,
        })
    }

    /// Gives the last state and the stacks, and the number of iterations, unless that is 0.
    pub(super) fn run(
        &self,
        state: &[Tensor],
        stacks: &[Tensor],
        wholes: &[Tensor],
        count: Option<usize>,
        is_reversed: bool,
    ) -> Result<Option<(Vec<Tensor>, usize)>> {
        let _flush = FlushDenormals::begin();
        let mut block = Buffer::new(self.template.len()).map_err(out_of_memory)?;
        block.copy_from_slice(&self.template);
        let (own_state, own_rows) = self.varying.split_at(self.carried);
        let (next_state, next_rows) = self.step.results.split_at(self.carried);
        for (place, start) in own_state.iter().zip(state) {
            block[place.clone()].copy_from_slice(start.bytes()?);
        }
        let stacks = stacks.iter().map(Tensor::bytes).collect::<Result<Vec<_>>>()?;

        let prepared = self.condition.as_ref().map(|part| part.prepare(wholes, &mut block));
        let condition = self.condition.as_ref().zip(prepared.transpose()?);
        let goes_on = |done: usize, block: &mut [u8]| match &condition {
            Some((part, large)) => {
                part.run(large, block).map(|()| block[part.results[0].start] != 0)
            }
            None => Ok(count != Some(done)),
        };
        if !goes_on(0, &mut block)? {
            return Ok(None);
        }

        let (large, mut done) = (self.step.prepare(wholes, &mut block)?, 0);
        let mut collected = vec![Vec::<u8>::new(); next_rows.len()];
        while done == 0 || goes_on(done, &mut block)? {
            check_deadline()?;
            let row = count.filter(|_| is_reversed).map_or(done, |count| count - 1 - done);
            for (place, stack) in own_rows.iter().zip(&stacks) {
                block[place.clone()].copy_from_slice(&stack[row * place.len()..][..place.len()]);
            }
            self.step.run(&large, &mut block).map_err(|error| error.in_iteration(done))?;
            for (place, rows) in next_rows.iter().zip(&mut collected) {
                rows.try_reserve(place.len())
                    .map_err(|_| error!(TooLarge, "there is no memory for the loop's results"))?;
                rows.extend_from_slice(&block[place.clone()]);
            }
            for (next, own) in next_state.iter().zip(own_state) {
                block.copy_within(next.clone(), own.start);
            }
            done += 1;
        }

        let (state_specs, row_specs) = self.results.split_at(self.carried);
        let last = |(place, spec): (&Place, &TensorSpec)| {
            Tensor::from_bytes(spec.clone(), &block[place.clone()])
        };
        let stack = |(rows, spec): (Vec<u8>, &TensorSpec)| {
            Tensor::build(&TensorSpec::of(spec.dtype, spec.shape.stacked(Some(done))), |out| {
                let len = (rows.len() / done).max(1);
                match is_reversed {
                    true => out
                        .chunks_mut(len)
                        .zip(rows.rchunks(len))
                        .for_each(|(out, row)| out.copy_from_slice(row)),
                    false => out.copy_from_slice(&rows),
                }
                Ok(())
            })
        };
        let results = own_state.iter().zip(state_specs).map(last);
        let results = results.chain(collected.into_iter().zip(row_specs).map(stack));
        Ok(Some((results.collect::<Result<_>>()?, done)))
    }
}

impl Part {
    /// Puts the invariants in the block, and gives them all as tensors.
    fn prepare(&self, wholes: &[Tensor], block: &mut [u8]) -> Result<Vec<Tensor>> {
        let invariants = self.invariant.execute(wholes.to_vec())?;
        for (place, invariant) in self.loads.iter().zip(&invariants) {
            if let Some(place) = place {
                block[place.clone()].copy_from_slice(invariant.bytes()?);
            }
        }
        self.setup.iter().try_for_each(|step| step.run(&invariants, block))?;
        Ok(invariants)
    }

    #[inline]
    fn run(&self, invariants: &[Tensor], block: &mut [u8]) -> Result<()> {
        self.steps.iter().try_for_each(|step| step.run(invariants, block))
    }
}
