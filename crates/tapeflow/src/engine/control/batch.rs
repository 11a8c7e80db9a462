//! The batching rule of a branch or a loop in which all examples take the same path.

use super::draft::Draft;
use super::op::{Control, Gives, Takes};
use crate::Result;
use crate::engine::batching::Rewriter;
use crate::engine::error::ensure;
use crate::engine::graph::{Body, Parameter};
use crate::engine::op::Mapped;
use crate::engine::ops::reshape::swap_leading_axes;

const DIVERGES: &str = "the examples may take different paths through a branch or a loop";

impl Control {
    pub(crate) fn batched(&self, inputs: &[Mapped], rewriter: &Rewriter) -> Result<Vec<Mapped>> {
        let selector = self.selector(inputs);
        let has_own_sizes =
            |takes: &Takes| matches!(*takes, Takes::Cropped(sizes) if inputs[sizes].is_batched);
        let diverges =
            selector.is_some_and(|own| own.is_batched) || self.takes.iter().any(has_own_sizes);
        ensure!(!diverges, Unsupported, "{DIVERGES}");

        let (carried, mut arguments) = (self.carried(), inputs[..self.takes.len()].to_vec());
        let mut is_batched = vec![false; self.gives.len()];
        (0..carried).for_each(|place| is_batched[place] = arguments[place].is_batched);
        let bodies = loop {
            for place in (0..carried).filter(|&place| is_batched[place]) {
                arguments[place] = Mapped::batched(rewriter.extent.stacked(&arguments[place]));
            }
            let known = is_batched.clone();
            let trace = |index| self.batched_body(index, &arguments, &mut is_batched, rewriter);
            let bodies = (0..self.bodies.len()).map(trace).collect::<Result<Vec<_>>>()?;
            if known == is_batched {
                break bodies;
            }
        };

        // A loop needs the axis of its iterations first, and a batch needs its own.
        let turned = |Mapped { tensor, is_batched }, is_stack: bool| Mapped {
            tensor: if is_batched && is_stack { swap_leading_axes(tensor) } else { tensor },
            is_batched,
        };
        let argument = |(&takes, argument): (&Takes, Mapped)| {
            (takes, turned(argument, matches!(takes, Takes::Row | Takes::Cropped(_))).tensor)
        };
        let draft = Draft {
            flow: self.flow,
            bodies,
            arguments: self.takes.iter().zip(arguments).map(argument).collect(),
            gives: self.gives.clone(),
            selector: selector.map(|selector| selector.tensor.clone()),
        };
        let output = |(place, tensor)| match self.gives.get(place) {
            Some(&gives) => {
                turned(Mapped { tensor, is_batched: is_batched[place] }, gives != Gives::Value)
            }
            None => Mapped::shared(tensor),
        };
        Ok(draft.apply()?.into_iter().enumerate().map(output).collect())
    }

    /// Marks in `is_batched` the results that differ between examples, and stacks all marked ones.
    fn batched_body(
        &self,
        index: usize,
        arguments: &[Mapped],
        is_batched: &mut [bool],
        rewriter: &Rewriter,
    ) -> Result<Body> {
        let (body, extent) = (&self.bodies[index], &rewriter.extent);
        let parameters =
            body.parameters.iter().zip(arguments).map(|(own, argument)| {
                match argument.is_batched {
                    true => Parameter::Tensor(extent.spec_for(own.spec_unchecked())),
                    false => Parameter::like(own),
                }
            });
        let traced = Body::trace(parameters, |x| {
            let mapped = |(tensor, argument): (_, &Mapped)| Mapped {
                tensor,
                is_batched: argument.is_batched,
            };
            let results =
                rewriter.rewrite(body, x.into_iter().zip(arguments).map(mapped).collect())?;
            if index >= self.workers().len() {
                ensure!(!results[0].is_batched, Unsupported, "{DIVERGES}");
                return Ok((vec![results[0].tensor.clone()], ()));
            }
            let result = |(result, is_batched): (Mapped, &mut bool)| {
                *is_batched |= result.is_batched;
                if *is_batched { extent.stacked(&result) } else { result.tensor }
            };
            Ok((results.into_iter().zip(is_batched).map(result).collect(), ()))
        });
        Ok(traced?.0)
    }
}
