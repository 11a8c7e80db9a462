//! The gradient of a branch is a branch, and that of a loop is a loop that runs the other way.

use super::draft::Draft;
use super::op::{Control, Flow, Gives, Takes};
use crate::engine::error::ensure;
use crate::engine::graph::{Body, Parameter};
use crate::engine::op::{Backward, Gradients, Upstream};
use crate::engine::ops::cast::cast_if_needed;
use crate::engine::ops::create::iota;
use crate::engine::ops::gather::{Along, Gather};
use crate::engine::ops::outline::Outline;
use crate::engine::ops::scatter::scatter_into_zeros;
use crate::engine::tensor::{Id, IdMap, IdSet};
use crate::engine::variable::read_by;
use crate::{DType, DynamicShape, Result, Tensor, TensorSpec, reshape, zeros};

/// The parameters of a backward body: the spec of each, what it takes, and of which tensor.
#[derive(Default)]
struct Signature {
    parameters: Vec<Parameter>,
    arguments: Vec<(Takes, Tensor)>,
}

impl Signature {
    /// Adds a parameter like `model`, and gives its place.
    fn add(&mut self, model: &Tensor, takes: Takes, argument: Tensor) -> usize {
        self.parameters.push(Parameter::like(model));
        self.arguments.push((takes, argument));
        self.arguments.len() - 1
    }
}

impl Control {
    /// Whether [`gradients_onto`](Self::gradients_onto) takes a sum for this input.
    pub(crate) fn adds_to_sum_of(&self, input: usize) -> bool {
        input >= self.varying()
    }

    /// The gradient of each wanted input, added to its one of `sums`. Handing a sum down lets a
    /// body that picks a part of a tensor add to that part alone, however deep it is nested.
    pub(crate) fn gradients_onto(
        &self,
        op: &Backward,
        dy: Upstream,
        sums: Vec<Option<Tensor>>,
    ) -> Result<Gradients> {
        ensure!(!self.residuals.is_empty(), NoGradient, "the op has kept nothing for a gradient");
        let (dy, count) = (dy.connected(), op.input_count());
        let wanted: Vec<_> = (0..count).filter(|&input| op.wants(input)).collect();
        let mut found = match self.flow {
            Flow::Branch => self.gradients_of_branch(op, &dy, &wanted, sums)?,
            Flow::Loop { is_reversed } => {
                self.gradients_of_loop(op, &dy, &wanted, sums, is_reversed)?
            }
        }
        .into_iter();
        Ok((0..count).map(|input| op.wants(input).then(|| found.next())??).collect())
    }

    /// For each output, whether its gradient could reach one of `inputs`.
    pub(crate) fn dependents_of(&self, inputs: &[usize]) -> Vec<bool> {
        let (state, mut depends) = (self.active_state(inputs), vec![false; self.outputs.len()]);
        for body in self.workers() {
            let active = body.dependents_of(self.sources(body, &[inputs, &state].concat()));
            depends
                .iter_mut()
                .zip(&body.results)
                .for_each(|(own, x)| *own |= active.contains(&x.id()));
        }
        state.into_iter().for_each(|place| depends[place] = true);
        depends
    }

    /// The parameter that gets the gradient of an input. For a variable's value it is the handle.
    fn parameter_of(&self, input: usize) -> usize {
        input.checked_sub(self.takes.len()).map_or(input, |variable| self.variables[variable])
    }

    fn gradients_of_branch(
        &self,
        op: &Backward,
        dy: &[Option<Tensor>],
        wanted: &[usize],
        sums: Vec<Option<Tensor>>,
    ) -> Result<Vec<Option<Tensor>>> {
        let (mut bodies, mut arguments) = (Vec::new(), Vec::new());
        let mut is_reached = vec![false; wanted.len()];
        for (arm, residuals) in self.bodies.iter().zip(&self.residuals) {
            let mut signature = Signature::default();
            let mut add = |model: &Tensor, argument| signature.add(model, Takes::Whole, argument);
            for (place, parameter) in arm.parameters.iter().enumerate() {
                add(parameter, op.input(place));
            }
            let (mut kept, mut seeds, mut outlines) = (IdMap::default(), Vec::new(), Vec::new());
            for &input in wanted {
                let sum = sums[input].clone().map(|sum| add(&self.loosest(op, input), sum));
                seeds.extend(sum.map(|sum| (arm.parameters[self.parameter_of(input)].id(), sum)));
                let outline = Outline::of(&op.input_shape(input));
                outlines.push(add(&outline, outline.clone()));
            }
            for (place, result) in arm.results.iter().enumerate() {
                kept.insert(result.id(), add(result, op.output(place)));
                seeds.extend(dy[place].clone().map(|dy| (result.id(), add(result, dy))));
            }

            let sources = self.sources(arm, wanted);
            let (body, ()) = Body::trace(signature.parameters, |x| {
                let inputs = residuals.parameters.iter().map(|&place| x[place].clone());
                let kept = residuals.tensors().map(|own| x[kept[&own.id()]].clone());
                let seeds = seeds.iter().map(|&(id, place)| (id, x[place].clone()));
                let found = residuals.send_back(arm, inputs, kept, seeds, &sources)?;
                is_reached.iter_mut().zip(&found).for_each(|(any, own)| *any |= own.is_some());
                let or_zeros = |((found, &input), &outline): ((Option<_>, _), &usize)| {
                    let shape = || Outline::shape(&x[outline]);
                    found.unwrap_or_else(|| {
                        self.zeros_for(input, shape(), op.input_spec(input).dtype)
                    })
                };
                Ok((found.into_iter().zip(wanted).zip(&outlines).map(or_zeros).collect(), ()))
            })?;
            bodies.push(body);
            arguments = signature.arguments;
        }
        drop(sums);
        let (gives, selector) = (vec![Gives::Value; wanted.len()], op.input(op.input_count() - 1));
        let draft =
            Draft { flow: Flow::Branch, bodies, arguments, gives, selector: Some(selector) };
        Ok(draft
            .apply()?
            .into_iter()
            .zip(is_reached)
            .map(|(own, is_reached)| is_reached.then_some(own))
            .collect())
    }

    fn gradients_of_loop(
        &self,
        op: &Backward,
        dy: &[Option<Tensor>],
        wanted: &[usize],
        mut sums: Vec<Option<Tensor>>,
        is_reversed: bool,
    ) -> Result<Vec<Option<Tensor>>> {
        let (step, residuals, carried) = (&self.bodies[0], &self.residuals[0], self.carried());
        let active = self.active_state(wanted);
        let is_row = |input: &usize| (carried..self.varying()).contains(input);
        let rows: Vec<_> = wanted.iter().copied().filter(is_row).collect();
        let wholes: Vec<_> =
            wanted.iter().copied().filter(|&own| self.adds_to_sum_of(own)).collect();
        let sources = self.sources(step, &[&active[..], &wholes, &rows].concat());
        // In half precision, a long sum would stop growing.
        let had_sum: Vec<_> = wholes.iter().map(|&input| sums[input].is_some()).collect();
        let start = |&input: &usize| {
            let dtype = op.input_spec(input).dtype.computed_as();
            sums[input]
                .take()
                .unwrap_or_else(|| self.zeros_for(input, op.input_shape(input), dtype))
        };
        let starts: Vec<_> = wholes.iter().map(start).collect();

        let count = match self.condition() {
            Some(_) => op.output(self.gives.len()),
            None => op.input(op.input_count() - 1),
        };
        // The backward loop takes its rows the other way, and these then count its iterations.
        let iterations = iota(&(&count).into());
        let iterations = if is_reversed { iterations } else { &count - 1 - iterations };
        let seeded = step.results.iter().zip(dy).filter(|(_, dy)| dy.is_some());
        let dormant = self.dormant(seeded.map(|(result, _)| result.id()), false);

        // A part of the state gets a gradient from the loop's end, or from a part that has one.
        let mut flowing: Vec<_> = active.iter().copied().filter(|&own| dy[own].is_some()).collect();
        let (body, arguments, is_reached) = loop {
            let (mut signature, mut seeds) = (Signature::default(), Vec::new());
            for (start, &id) in starts.iter().zip(&sources[active.len()..]) {
                seeds.push((id, signature.add(start, Takes::State, start.clone())));
            }
            for &place in &flowing {
                let last = dy[place].clone().unwrap_or_else(|| op.zeros_like_output(place));
                let parameter = signature.add(&step.parameters[place], Takes::State, last);
                seeds.push((step.results[place].id(), parameter));
            }
            let kept = self.add_rows(op, dy, &mut signature, &mut seeds);
            let iteration = signature.add(&count, Takes::Row, iterations.clone());
            let add_whole = |&place: &usize| {
                signature.add(&step.parameters[place], Takes::Whole, op.input(place))
            };
            let inputs: Vec<_> = residuals.parameters.iter().map(add_whole).collect();

            let (body, (reached, is_reached)) = Body::trace(signature.parameters, |x| {
                let inputs = inputs.iter().map(|&place| x[place].clone());
                let kept: Vec<_> =
                    residuals.tensors().map(|own| x[kept[&own.id()]].clone()).collect();
                let seeds = seeds.iter().map(|&(id, place)| (id, x[place].clone()));
                let masked = dormant.with_masked_rules(step, &x[iteration]);
                let found = residuals.send_back(&masked, inputs, kept.clone(), seeds, &sources)?;
                let (of_state, found) = found.split_at(active.len());
                let (of_wholes, of_rows) = found.split_at(wholes.len());

                let or_zeros = |(&place, found): (&usize, &Option<Tensor>)| {
                    found
                        .clone()
                        .unwrap_or_else(|| residuals.zeros_like(&step.parameters[place], &kept))
                };
                let of_state = || active.iter().zip(of_state);
                let results = (of_wholes.iter().flatten().cloned())
                    .chain(of_state().filter(|(place, _)| flowing.contains(place)).map(or_zeros))
                    .chain(rows.iter().zip(of_rows).map(or_zeros));
                let reached =
                    of_state().filter(|(place, own)| own.is_some() || flowing.contains(place));
                let has_grown = |((sum, start), &had_sum): ((&Tensor, &Tensor), &bool)| {
                    had_sum || sum.id() != start.id()
                };
                let is_reached: Vec<_> =
                    (of_wholes.iter().flatten().zip(&x).zip(&had_sum).map(has_grown))
                        .chain(flowing.iter().map(|_| true))
                        .chain(of_rows.iter().map(Option::is_some))
                        .collect();
                Ok((
                    results.collect(),
                    (reached.map(|(&place, _)| place).collect::<Vec<_>>(), is_reached),
                ))
            })?;
            if std::mem::replace(&mut flowing, reached) == flowing {
                break (body, signature.arguments, is_reached);
            }
        };
        drop(starts);

        let stacked = |&input: &usize| match self.takes[input] {
            Takes::Cropped(_) => Gives::Padded,
            _ => Gives::Stack,
        };
        let mut gives = vec![Gives::Value; wholes.len() + flowing.len()];
        gives.extend(rows.iter().map(stacked));
        let flow = Flow::Loop { is_reversed: !is_reversed };
        let draft = Draft { flow, bodies: vec![body], arguments, gives, selector: Some(count) };
        let outputs = draft.apply_with_late_products(wholes.len())?;

        let places = [wholes, flowing, rows.clone()].concat();
        let gradient = |&input: &usize| {
            let place =
                places.iter().position(|&own| own == input).filter(|&place| is_reached[place])?;
            Some(match is_row(&input) {
                // With no iteration, nothing else tells the sizes of the rows.
                true => reshape(&outputs[place], op.input_shape(input)),
                false => cast_if_needed(outputs[place].clone(), op.input_spec(input).dtype),
            })
        };
        Ok(wanted.iter().map(gradient).collect())
    }

    /// Has the backward step take a row of each of the loop's stacks, and of its gradient if it has
    /// one, which it adds to `seeds`. Gives the parameter for each result of the forward step.
    fn add_rows(
        &self,
        op: &Backward,
        dy: &[Option<Tensor>],
        signature: &mut Signature,
        seeds: &mut Vec<(Id, usize)>,
    ) -> IdMap<usize> {
        let (results, first) = (&self.bodies[0].results, signature.arguments.len());
        let stacks = self.carried()..results.len();
        let kept: IdMap<_> = results[stacks.clone()].iter().map(Tensor::id).zip(first..).collect();
        let sizes = self.residuals[0].sizes_by_tensor();
        let takes = |place: usize| match sizes.get(&results[place].id()) {
            Some(sizes) if self.gives[place] != Gives::Stack => Takes::Cropped(kept[sizes]),
            _ => Takes::Row,
        };
        for place in stacks.clone() {
            signature.add(&results[place], takes(place), op.output(place));
        }
        for place in stacks {
            let add = |dy| (results[place].id(), signature.add(&results[place], takes(place), dy));
            seeds.extend(dy[place].clone().map(add));
        }
        kept
    }

    /// The identities in `body` of the parameters that get the gradients of `inputs`.
    fn sources(&self, body: &Body, inputs: &[usize]) -> Vec<Id> {
        inputs.iter().map(|&input| body.parameters[self.parameter_of(input)].id()).collect()
    }

    /// The parts of a loop's state that come to depend on the `wanted` inputs.
    fn active_state(&self, wanted: &[usize]) -> Vec<usize> {
        let (step, mut inputs) = (&self.bodies[0], wanted.to_vec());
        while self.carried() > 0 {
            let (known, active) = (inputs.len(), step.dependents_of(self.sources(step, &inputs)));
            let is_new = |place: &usize| {
                active.contains(&step.results[*place].id()) && !inputs.contains(place)
            };
            inputs.extend((0..self.carried()).filter(is_new).collect::<Vec<_>>());
            if inputs.len() == known {
                break;
            }
        }
        inputs.retain(|&input| input < self.carried());
        inputs
    }

    /// A stand-in for an input, with the spec that the bodies were traced for.
    fn loosest(&self, op: &Backward, input: usize) -> Tensor {
        let traced = self.bodies[0].parameters[..].get(input).map(Tensor::spec_unchecked);
        Tensor::unknown(TensorSpec::clone(traced.unwrap_or(op.input_spec(input))))
    }

    /// Zeros to which the gradient of an input may be added. They are row-sparse if that may be.
    fn zeros_for(&self, input: usize, shape: DynamicShape, dtype: DType) -> Tensor {
        if shape.is_empty() || !self.looks_up(input) {
            return zeros(shape, dtype);
        }
        let none = zeros([&[0.into()], &shape[1..]].concat(), dtype);
        scatter_into_zeros(Along::ROWS, none, crate::constant([0i64; 0]), shape)
    }

    /// Whether a body gathers rows of an input.
    fn looks_up(&self, input: usize) -> bool {
        self.workers().iter().any(|body| {
            let mut same: IdSet = self.sources(body, &[input]).into_iter().collect();
            body.nodes.iter().any(|node| {
                let mut uses =
                    (0..node.inputs.len()).filter(|&own| same.contains(&node.inputs[own].id()));
                if let Some(inner) = node.op.downcast::<Self>() {
                    return uses.any(|own| {
                        own < inner.takes.len() + inner.variables.len() && inner.looks_up(own)
                    });
                }
                let is_operand = uses.next() == Some(0);
                if is_operand
                    && (node.op.may_be_identity() || read_by(&*node.op, &node.inputs).is_some())
                {
                    same.insert(node.outputs[0].id());
                }
                is_operand && node.op.downcast() == Some(&Gather(Along::ROWS))
            })
        })
    }
}
