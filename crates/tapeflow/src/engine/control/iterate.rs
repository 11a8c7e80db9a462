//! Running a traced loop.

use std::sync::Arc;

use super::op::{Control, Flow};
use super::stacks::{Rows, stack_rows};
use super::tiny::TinyLoop;
use crate::engine::context::{check_deadline, is_plain};
use crate::engine::graph::{Body, Hoisted, LruCache, OptLevel, Program};
use crate::engine::ops::dims::checked_size;
use crate::engine::tensor::owned_specs;
use crate::{Result, Tensor, TensorSpec};

/// A loop's step, compiled for each list of its parameters' specs.
pub(super) type Programs = LruCache<(Vec<TensorSpec>, OptLevel), Step>;

pub(super) struct Step {
    /// The specs of the state and the rows.
    specs: Vec<TensorSpec>,
    /// Computes, from the whole arguments, what is the same in every iteration.
    invariant: Program,
    /// Takes the state, the rows, and the results of `invariant`.
    varying: Program,
    results: Vec<TensorSpec>,
    tiny: Option<TinyLoop>,
}

impl Control {
    /// Gives the last state and the stacks, and the number of iterations.
    pub(super) fn iterate(
        &self,
        mut state: Vec<Tensor>,
        count: Option<Tensor>,
    ) -> Result<(Vec<Tensor>, usize)> {
        let count = count.map(|count| checked_size(count.integers()?[0])).transpose()?;
        let (wholes, carried) = (state.split_off(self.varying()), self.carried());
        let rows = Rows::new(state.split_off(carried), &self.takes[carried..], carried, count)?;
        let first = || self.step_for([owned_specs(&state)?, rows.specs()].concat(), &wholes);
        let is_reversed = self.flow == Flow::Loop { is_reversed: true };

        if is_plain()
            && rows.are_even()
            && count != Some(0)
            && let Some(tiny) = &first()?.tiny
            && let Some(done) = tiny.run(&state, rows.stacks(), &wholes, count, is_reversed)?
        {
            return Ok(done);
        }

        let mut collected = vec![Vec::new(); self.gives.len() - carried];
        let (mut done, mut prepared) = (0, None::<(Arc<Step>, Vec<Tensor>)>);
        while count != Some(done) && self.goes_on(&state, &wholes)? {
            check_deadline()?;
            rows.append(
                count.filter(|_| is_reversed).map_or(done, |count| count - 1 - done),
                &mut state,
            )?;
            let fits = |step: &Step| step.specs.iter().eq(state.iter().map(Tensor::spec_unchecked));
            let (step, invariants) = match prepared.take().filter(|(step, _)| fits(step)) {
                Some(same) => prepared.insert(same),
                None => {
                    let step = self.step_for(owned_specs(&state)?, &wholes)?;
                    let invariants = step.invariant.execute(wholes.clone());
                    prepared.insert((step, invariants.map_err(|error| error.in_iteration(done))?))
                }
            };
            state.extend_from_slice(invariants);
            state = step.varying.execute(state).map_err(|error| error.in_iteration(done))?;
            collected.iter_mut().zip(state.drain(carried..)).for_each(|(all, row)| all.push(row));
            done += 1;
        }

        if done == 0 && !collected.is_empty() {
            let step = self.step_for([owned_specs(&state)?, rows.specs()].concat(), &wholes)?;
            state.extend(step.results[carried..].iter().map(no_rows));
            return Ok((state, 0));
        }
        for (mut rows, &gives) in collected.into_iter().zip(&self.gives[carried..]) {
            if is_reversed {
                rows.reverse();
            }
            state.push(stack_rows(rows, gives)?);
        }
        Ok((state, done))
    }

    fn goes_on(&self, state: &[Tensor], wholes: &[Tensor]) -> Result<bool> {
        self.condition()
            .map_or(Ok(true), |test| test.execute([state, wholes].concat())?[0].scalar())
    }

    /// The step for a state and rows of these `specs`.
    fn step_for(&self, mut specs: Vec<TensorSpec>, wholes: &[Tensor]) -> Result<Arc<Step>> {
        let (varying, level) = (specs.len(), self.bodies[0].level());
        specs.extend(wholes.iter().map(|whole| whole.spec_unchecked().clone()));
        let key = (specs, level);
        self.programs.get(&key, || {
            let hoist = |body: &Body| Hoisted::new(body, &key.0, varying, level);
            let step = hoist(&self.bodies[0]);
            let may_be_tiny = matches!(level, OptLevel::Cpu { .. });
            let tiny = may_be_tiny
                .then(|| TinyLoop::new(&step, self.condition().map(hoist), self.carried()));
            Ok(Step {
                specs: key.0[..varying].to_vec(),
                results: owned_specs(&step.varying.results)?,
                invariant: Program::compile(step.invariant, level),
                varying: Program::compile(step.varying, level),
                tiny: tiny.flatten(),
            })
        })
    }
}

/// The stack of no rows of `spec`.
fn no_rows(spec: &TensorSpec) -> Tensor {
    let sizes = spec.shape.stacked(None).iter().map(Option::unwrap_or_default).collect::<Vec<_>>();
    crate::zeros(sizes, spec.dtype)
}
