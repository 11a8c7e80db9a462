//! Branches and loops, and their gradients, as TensorFlow has them.

use super::branch::branch;
use super::loops::trace_loop;
use super::op::{ControlPlan, Flow};
use crate::engine::autodiff::pull_back_some;
use crate::engine::error::ensure;
use crate::engine::graph::{Attribute, Body, Node, Parameter, Raw, Subgraph, WireType};
use crate::engine::op::{OpRef, Origin, Purity};
use crate::engine::ops::PassOn;
use crate::engine::tensor::IdMap;
use crate::engine::variable::read_by;
use crate::{DType, Result, Tensor, TensorSpec, Variable};
use crate::{cast, constant, gather, greater, zeros_like};

impl ControlPlan {
    /// How many inputs come before the captures.
    fn leading(&self) -> usize {
        if let Flow::Loop(carried) = self.flow { carried } else { 1 }
    }

    /// Replays a body on `inputs`, which are laid out like the op's. Unless the op may change a
    /// variable, the variables' values among `inputs` replace the body's reads.
    fn replay(&self, body: usize, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let (arguments, reads) = inputs.split_at(inputs.len() - self.read_handles.len());
        let (body, skipped) = (&self.bodies[body], usize::from(matches!(self.flow, Flow::Branch)));
        let handles = self.read_handles.iter().map(|&place| body.parameters[place - skipped].id());
        let values: IdMap<&Tensor> =
            handles.zip(reads).filter(|_| self.purity < Purity::Changes).collect();
        let frozen = |node: &Node| match read_by(&*node.op, &node.inputs)
            .and_then(|_| values.get(&node.inputs[0].id()))
        {
            Some(&value) => Node {
                op: OpRef::Static(&PassOn::Identity),
                inputs: value.clone().into(),
                ..node.clone()
            },
            None => node.clone(),
        };
        let nodes: Vec<_> = body.nodes.iter().map(frozen).collect();
        Body::with_effects(&nodes, body.parameters.clone(), body.results.clone())
            .replay(arguments[skipped..].to_vec())
    }

    /// Adds TensorFlow's `If`, `Case` or `While` for this op to the trace.
    pub(super) fn export(&self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        // Constants are written inside the bodies.
        let is_passed = |&place: &usize| !inputs[place].has_value() || inputs[place].is_opaque();
        let passed: Vec<_> = (self.leading()..inputs.len()).filter(is_passed).collect();
        let captures: Vec<_> = passed.iter().map(|&place| inputs[place].clone()).collect();
        let replay = |body: usize, state: &[Tensor], captures: &[Tensor]| {
            let mut inputs = inputs.to_vec();
            inputs[..state.len()].clone_from_slice(state);
            passed.iter().zip(captures).for_each(|(&place, x)| inputs[place] = x.clone());
            self.replay(body, &inputs)
        };
        match self.flow {
            Flow::Branch => self.export_branch(&inputs[0], captures, &replay),
            Flow::Loop(carried) => {
                let trips = self.trip_count.map(|place| cast(&inputs[place], DType::I32));
                self.export_loop(&inputs[..carried], trips, captures, &replay)
            }
        }
    }

    fn export_branch(
        &self,
        selector: &Tensor,
        captures: Vec<Tensor>,
        replay: Replay,
    ) -> Result<Vec<Tensor>> {
        let types: Vec<_> = captures.iter().map(WireType::of).collect();
        let results: Vec<_> = self.outputs.iter().cloned().map(WireType::Tensor).collect();
        let arm = |body| {
            let (body, ()) =
                Body::trace(captures.iter().map(parameter), |x| Ok((replay(body, &[], &x)?, ())))?;
            Ok(Subgraph { body, inputs: types.clone(), outputs: results.clone() })
        };
        let mut arms = (0..self.bodies.len()).map(arm).collect::<Result<Vec<_>>>()?;
        let is_pure = self.purity == Purity::Pure;
        let raw = if selector.dtype() == DType::Bool {
            let op = if is_pure { "StatelessIf" } else { "If" };
            Raw::new(op, [vec![selector.clone()], captures].concat())
                .attr("Tcond", DType::Bool)
                .attr("then_branch", arms.remove(0))
                .attr("else_branch", arms.remove(0))
        } else {
            let index = crate::clip_by_value(cast(selector, DType::I64), -1, arms.len());
            let op = if is_pure { "StatelessCase" } else { "Case" };
            Raw::new(op, [vec![cast(index, DType::I32)], captures].concat()).attr("branches", arms)
        };
        let raw = raw
            .attr("Tin", &*types)
            .attr("Tout", &*results)
            .attr("output_shapes", Attribute::Shapes(results));
        Ok(raw.purity(self.purity).gives(&self.outputs)?.to_vec())
    }

    /// TensorFlow's gradient of a loop expects its state to start with a counter and a limit. After
    /// those come our state, a list for each result that is stacked, and the captures.
    ///
    /// Where the number of `trips` is known, the lists have that length from the start. The
    /// converters to ONNX and to LiteRT take no other lists.
    fn export_loop(
        &self,
        state: &[Tensor],
        trips: Option<Tensor>,
        captures: Vec<Tensor>,
        replay: Replay,
    ) -> Result<Vec<Tensor>> {
        let (step, (carried, stacked)) = (&self.bodies[1], self.outputs.split_at(state.len()));
        // What is stacked is often a part of the state, whose first value tells its unknown sizes.
        let likely_shape = |(spec, result): (&TensorSpec, &Tensor)| {
            let is_state = |&place: &usize| {
                [&step.parameters[place], &step.results[place]]
                    .iter()
                    .any(|x| x.id() == result.id())
                    && carried[place].shape == result.spec_unchecked().shape
            };
            (0..state.len())
                .find(is_state)
                .map_or(stated(spec), |place| crate::shape(&state[place]))
        };
        let shapes: Vec<_> =
            stacked.iter().zip(&step.results[state.len()..]).map(likely_shape).collect();
        let new_list = |(spec, shape)| new_list(spec, shape, trips.as_ref());
        let lists: Vec<_> = stacked.iter().zip(&shapes).map(new_list).collect();
        let counters = [constant(0), constant(-1)];
        let operands = [&counters, state, &lists, &captures].concat();

        let (lists_at, captures_at) = (2 + state.len(), 2 + self.outputs.len());
        let mut types: Vec<_> = operands.iter().map(WireType::of).collect();
        types.splice(2..lists_at, carried.iter().cloned().map(WireType::Tensor));
        types[lists_at..captures_at].fill(WireType::List);
        let parameters = || {
            operands.iter().zip(&types).map(|(operand, wire)| match wire {
                WireType::Tensor(spec) => Parameter::Tensor(spec.clone()),
                _ => parameter(operand),
            })
        };
        let (test, ()) = Body::trace(parameters(), |x| {
            Ok((replay(0, &x[2..lists_at], &x[captures_at..])?, ()))
        })?;
        let (body, ()) = Body::trace(parameters(), |mut x| {
            let results = replay(1, &x[2..lists_at], &x[captures_at..])?;
            let index = x[0].clone();
            x[0] = &index + 1;
            x[2..lists_at].clone_from_slice(&results[..state.len()]);
            for (list, element) in x[lists_at..].iter_mut().zip(&results[state.len()..]) {
                let (op, operands) = match trips {
                    Some(_) => {
                        ("TensorListSetItem", vec![list.clone(), index.clone(), element.clone()])
                    }
                    None => ("TensorListPushBack", vec![list.clone(), element.clone()]),
                };
                *list = on_list(op, operands, element.spec()?).gives_one(Tensor::OPAQUE);
            }
            Ok((x, ()))
        })?;

        let flag = vec![WireType::Tensor(TensorSpec::new(DType::Bool, []))];
        let specs: Vec<_> = types.iter().map(WireType::spec).collect();
        let results = Raw::new(
            if self.purity == Purity::Pure { "StatelessWhile" } else { "While" },
            operands,
        )
        .attr("T", &*types)
        .attr("output_shapes", Attribute::Shapes(types.clone()))
        .attr("parallel_iterations", 1usize)
        .attr("cond", Subgraph { body: test, inputs: types.clone(), outputs: flag })
        .attr("body", Subgraph { body, inputs: types.clone(), outputs: types })
        .purity(self.purity)
        .gives(&specs)?;
        let count = trips.as_ref().unwrap_or(&results[0]);
        let stacks =
            results[lists_at..].iter().zip(shapes).zip(stacked).map(|((list, shape), spec)| {
                // An empty list can be stacked only if it is told the whole shape of its elements.
                let shape = match shape.has_value() {
                    true => shape,
                    false => crate::select(greater(count, 0), stated(spec), shape),
                };
                on_list("TensorListStack", vec![list.clone(), shape], spec).gives_one(spec.clone())
            });
        Ok(results[2..lists_at].iter().cloned().chain(stacks).collect())
    }

    /// The gradients of the `wanted` among `inputs`, as branches and loops that compute the forward
    /// values again.
    pub(crate) fn backward(
        &self,
        inputs: &[Tensor],
        seeds: &[Option<Tensor>],
        wanted: &[usize],
    ) -> Result<Vec<Tensor>> {
        ensure!(
            self.purity < Purity::Changes,
            Unsupported,
            "the gradient of a branch or a loop that has effects cannot be exported"
        );
        let Flow::Loop(carried) = self.flow else {
            let arm = |body| {
                move || pull_back_some(inputs, wanted, seeds.to_vec(), |x| self.replay(body, x))
            };
            return branch(
                inputs[0].clone(),
                (0..self.bodies.len()).map(arm).collect(),
                Origin::caller(),
            );
        };
        let (start, rest) = inputs.split_at(carried);
        let test = |(_, state): &(Tensor, Vec<Tensor>)| {
            Ok(self.replay(0, &[state, rest].concat())?.remove(0))
        };
        let step = |(count, state): (Tensor, Vec<Tensor>)| {
            let next = self.replay(1, &[&state, rest].concat())?[..carried].to_vec();
            Ok(((count + 1, next), state))
        };
        let ((count, end), history) =
            trace_loop((constant(0i64), start.to_vec()), &test, &step, None, Origin::caller())?;

        // The gradients of the state go from step to step, and those of the captures add up.
        let flowing: Vec<_> =
            (0..carried).filter(|&place| start[place].dtype().is_differentiable()).collect();
        let sources: Vec<_> = flowing
            .iter()
            .chain(wanted.iter().filter(|&&place| place >= carried))
            .copied()
            .collect();
        let seed = |place: usize| seeds.get(place).cloned().flatten();
        let first = |&place: &usize| match end.get(place) {
            Some(last) => seed(place).unwrap_or_else(|| zeros_like(last)),
            None => zeros_like(&inputs[place]),
        };
        let step_back = |(count, sums): (Tensor, Vec<Tensor>)| {
            let index = count - 1;
            let state: Vec<_> = history.iter().map(|states| gather(states, &index, 0)).collect();
            let stacked = (carried..self.outputs.len())
                .map(|place| seed(place).map(|dy| gather(dy, &index, 0)));
            let mut seeds: Vec<_> = std::iter::repeat_n(None, carried).chain(stacked).collect();
            flowing.iter().zip(&sums).for_each(|(&place, dy)| seeds[place] = Some(dy.clone()));
            let mut gradients =
                pull_back_some(&[&state, rest].concat(), &sources, seeds, |x| self.replay(1, x))?;
            gradients
                .iter_mut()
                .zip(sums)
                .skip(flowing.len())
                .for_each(|(gradient, sum)| *gradient += sum);
            Ok((index, gradients))
        };
        let start = (count, sources.iter().map(first).collect());
        let (_, gradients) =
            crate::while_loop(start, |(count, _)| Ok(greater(count, 0)), step_back)?;
        Ok(sources
            .iter()
            .zip(gradients)
            .filter(|(place, _)| wanted.contains(place))
            .map(|(_, x)| x)
            .collect())
    }
}

fn on_list(op: &'static str, operands: Vec<Tensor>, spec: &TensorSpec) -> Raw {
    Raw::new(op, operands).attr("element_dtype", spec.dtype)
}

/// The list that a loop fills for the stack `spec`, whose elements are likely to have `shape`.
fn new_list(spec: &TensorSpec, shape: &Tensor, trips: Option<&Tensor>) -> Tensor {
    let list = |op, operands| {
        on_list(op, operands, spec).attr("shape_type", DType::I32).gives_one(Tensor::OPAQUE)
    };
    match trips.cloned() {
        None => list("EmptyTensorList", vec![stated(spec), constant(-1)]),
        Some(trips) if shape.has_value() => list("TensorListReserve", vec![stated(spec), trips]),
        // LiteRT reserves only elements of a fixed shape, but makes a list of any tensor. For
        // tf2onnx the list must then be resized, here to the length that it has.
        Some(trips) => {
            let sizes = crate::concat([crate::expand_dims(&trips, 0), shape.clone()], 0);
            let zeros = crate::zeros(sizes, spec.dtype);
            let rows = list("TensorListFromTensor", vec![zeros, stated(spec)]);
            Raw::new("TensorListResize", [rows, trips]).gives_one(Tensor::OPAQUE)
        }
    }
}

/// The shape of an element of the stack `spec`, with -1 for a size that is not known.
fn stated(spec: &TensorSpec) -> Tensor {
    crate::DynamicShape::from(&crate::DynamicShape::from(&spec.shape)[1..]).to_vector(DType::I32)
}

/// Replays a body, given the state and the captures that are passed.
type Replay<'a> = &'a dyn Fn(usize, &[Tensor], &[Tensor]) -> Result<Vec<Tensor>>;

fn parameter(operand: &Tensor) -> Parameter {
    match Variable::of_handle(operand) {
        Some(_) => Parameter::Variable(operand.clone()),
        None => Parameter::Tensor(operand.spec_unchecked().clone()),
    }
}
