//! Branches and loops as TensorFlow has them.

use super::loops::{Until, trace_loop};
use super::op::{Control, Flow, Gives, Takes};
use crate::engine::graph::{Attribute, Body, Parameter, Raw, Subgraph, WireType};
use crate::engine::op::{Origin, Purity};
use crate::engine::ops::dims::product;
use crate::engine::ops::pad::pad_by;
use crate::{DType, Dim, DynamicShape, Result, Tensor, TensorSpec};
use crate::{cast, constant, gather, greater, less, reshape, slice};

impl Control {
    /// Adds TensorFlow's `If`, `Case` or `While` for this op to the trace.
    pub(super) fn export_as_raw(&self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let mut arguments = inputs[..self.takes.len()].to_vec();
        let count = self.selector(inputs).filter(|_| self.flow != Flow::Branch);
        arguments.extend(count.map(|count| cast(count, DType::I32)));

        // Constants are written inside the bodies.
        let is_passed =
            |&place: &usize| !arguments[place].has_value() || arguments[place].is_opaque();
        let passed: Vec<_> = (self.carried()..arguments.len()).filter(is_passed).collect();
        let captures: Vec<_> = passed.iter().map(|&place| arguments[place].clone()).collect();
        let inside = |state: &[Tensor], captures: &[Tensor]| {
            let mut arguments = arguments.clone();
            arguments[..state.len()].clone_from_slice(state);
            passed.iter().zip(captures).for_each(|(&place, x)| arguments[place] = x.clone());
            arguments
        };
        match self.flow {
            Flow::Branch => self.export_branch(&inputs[inputs.len() - 1], captures, &inside),
            Flow::Loop { .. } => self.export_loop(&arguments, captures, &inside),
        }
    }

    fn export_branch(
        &self,
        selector: &Tensor,
        captures: Vec<Tensor>,
        inside: Inside,
    ) -> Result<Vec<Tensor>> {
        let types: Vec<_> = captures.iter().map(WireType::of).collect();
        let outputs = &self.outputs[..self.gives.len()];
        let results: Vec<_> = outputs.iter().cloned().map(WireType::Tensor).collect();
        let arm = |body: &Body| {
            let (body, ()) = Body::trace(captures.iter().map(Parameter::like), |x| {
                Ok((body.replay(inside(&[], &x))?, ()))
            })?;
            Ok(Subgraph { body, inputs: types.clone(), outputs: results.clone() })
        };
        let mut arms = self.bodies.iter().map(arm).collect::<Result<Vec<_>>>()?;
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
        // No gradient reads the number of the arm, since it has the selector.
        Ok(raw.purity(self.purity).gives(outputs)?.into_iter().chain([constant(0i64)]).collect())
    }

    /// TensorFlow's gradient of a loop expects its state to start with a counter and a limit. After
    /// those come our state, a list for each result that is stacked, and the captures.
    ///
    /// Where the number of `trips` is known, the lists have that length from the start. The
    /// converters to ONNX and to LiteRT take no other lists.
    fn export_loop(
        &self,
        arguments: &[Tensor],
        captures: Vec<Tensor>,
        inside: Inside,
    ) -> Result<Vec<Tensor>> {
        let (step, state) = (&self.bodies[0], &arguments[..self.carried()]);
        let (carried, trips) = (&self.outputs[..state.len()], arguments.get(self.takes.len()));
        let stacked = &self.outputs[state.len()..self.gives.len()];
        let lists: Vec<_> = (state.len()..)
            .zip(stacked)
            .flat_map(|(place, spec)| self.lists_for(place, spec))
            .collect();
        // What is stacked is often a part of the state, whose first value tells its unknown sizes.
        let likely_shape = |list: &List| {
            let (result, is_whole) = (&step.results[list.result], list.holds == Holds::Whole);
            let is_state = |&place: &usize| {
                [&step.parameters[place], &step.results[place]]
                    .iter()
                    .any(|x| x.id() == result.id())
                    && carried[place].shape == result.spec_unchecked().shape
            };
            let place = (0..state.len()).find(is_state).filter(|_| is_whole);
            place.map_or(stated(&list.spec), |place| crate::shape(&state[place]))
        };
        let shapes: Vec<_> = lists.iter().map(likely_shape).collect();
        let empty: Vec<_> = lists
            .iter()
            .zip(&shapes)
            .map(|(list, shape)| new_list(&list.spec, shape, trips))
            .collect();

        // tf2onnx tests the condition on the counter from before the step, and so needs the limit.
        let counters = [constant(0), trips.cloned().unwrap_or_else(|| constant(-1))];
        let operands = [&counters, state, &empty, &captures].concat();
        let (lists_at, captures_at) = (2 + state.len(), 2 + state.len() + lists.len());
        let mut types: Vec<_> = operands.iter().map(WireType::of).collect();
        types.splice(2..lists_at, carried.iter().cloned().map(WireType::Tensor));
        types[lists_at..captures_at].fill(WireType::List);
        let parameters = || {
            operands.iter().zip(&types).map(|(operand, wire)| match wire {
                WireType::Tensor(spec) => Parameter::Tensor(spec.clone()),
                _ => Parameter::like(operand),
            })
        };

        let (test, ()) = Body::trace(parameters(), |x| {
            let arguments = inside(&x[2..lists_at], &x[captures_at..]);
            let counted = || Ok(vec![less(&x[0], &arguments[self.takes.len()])]);
            Ok((self.condition().map_or_else(counted, |test| test.replay(arguments.clone()))?, ()))
        })?;
        let (body, ()) = Body::trace(parameters(), |mut x| {
            let (index, arguments) =
                self.with_rows(&x[0], inside(&x[2..lists_at], &x[captures_at..]));
            let results = step.replay(arguments)?;
            x[0] = &x[0] + 1;
            x[2..lists_at].clone_from_slice(&results[..state.len()]);
            for (own, list) in x[lists_at..].iter_mut().zip(&lists) {
                let element = list.holds.of(&results[list.result]);
                let spec = element.spec()?.clone();
                let raw = match trips {
                    Some(_) => on_list(
                        "TensorListSetItem",
                        vec![own.clone(), index.clone(), element],
                        &spec,
                    ),
                    None => on_list("TensorListPushBack", vec![own.clone(), element], &spec),
                };
                *own = raw.gives_one(Tensor::OPAQUE);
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

        let (count, mut outputs) = (trips.unwrap_or(&results[0]), results[2..lists_at].to_vec());
        for ((filled, shape), List { spec, holds, .. }) in
            results[lists_at..].iter().zip(shapes).zip(&lists)
        {
            if *holds == Holds::Elements {
                let sizes = outputs.pop().expect("the sizes come before the elements");
                outputs.push(padded_stack(filled, sizes, spec.dtype)?);
                continue;
            }
            // An empty list can be stacked only if it is told the whole shape of its elements.
            let shape = match shape.has_value() {
                true => shape,
                false => crate::select(greater(count, 0), stated(spec), shape),
            };
            outputs.push(
                on_list("TensorListStack", vec![filled.clone(), shape], spec)
                    .gives_one(spec.clone()),
            );
        }
        outputs.push(cast(count, DType::I64));
        Ok(outputs)
    }

    /// The number of the rows for an `iteration`, and `arguments` with those in place of the stacks.
    fn with_rows(&self, iteration: &Tensor, mut arguments: Vec<Tensor>) -> (Tensor, Vec<Tensor>) {
        let count = arguments.split_off(self.takes.len());
        let index = match self.flow {
            Flow::Loop { is_reversed: true } => &count[0] - 1 - iteration,
            _ => iteration.clone(),
        };
        let stacks = self.carried()..self.varying();
        arguments[stacks.clone()].iter_mut().for_each(|stack| *stack = gather(&*stack, &index, 0));
        for place in stacks {
            if let Takes::Cropped(sizes) = self.takes[place] {
                let (mut shape, last) =
                    (arguments[place].dynamic_shape(), DynamicShape::from(&arguments[sizes]));
                let stated = self.bodies[0].parameters[place].spec_unchecked().shape.iter();
                let sizes = shape.iter_mut().zip(stated).rev().zip(last.iter().rev());
                sizes
                    .filter(|((_, stated), _)| stated.is_none())
                    .for_each(|((own, _), size)| *own = size.clone());
                arguments[place] = slice(&arguments[place], vec![0; shape.len()], shape);
            }
        }
        (index, arguments)
    }

    /// The lists from which the stack `spec` of a result is made. TensorFlow stacks only elements of
    /// one shape.
    fn lists_for(&self, result: usize, spec: &TensorSpec) -> Vec<List> {
        let row = &self.bodies[0].results[result].spec_unchecked().shape;
        let list = |holds, spec| List { result, holds, spec };
        if self.gives[result] == Gives::Stack || row.known().is_some() {
            return vec![list(Holds::Whole, spec.clone())];
        }
        vec![
            list(Holds::Sizes, TensorSpec::new(DType::I64, [-1, row.rank() as i64])),
            list(Holds::Elements, TensorSpec::new(spec.dtype, [-1, -1])),
        ]
    }
}

/// A list that an exported loop fills, and the spec of its stack.
struct List {
    result: usize,
    holds: Holds,
    spec: TensorSpec,
}

/// What a list gets of the step's result.
#[derive(Clone, Copy, PartialEq)]
enum Holds {
    Whole,
    Sizes,
    /// The elements, as a vector.
    Elements,
}

impl Holds {
    fn of(self, result: &Tensor) -> Tensor {
        match self {
            Self::Whole => result.clone(),
            Self::Sizes => result.dynamic_shape().to_vector(DType::I64),
            Self::Elements => reshape(result, [product(&*result.dynamic_shape())]),
        }
    }
}

/// The stack of tensors that have these `sizes` and the `elements` in this list, each padded to the
/// size of the largest.
fn padded_stack(elements: &Tensor, sizes: Tensor, dtype: DType) -> Result<Tensor> {
    let specs = [TensorSpec::new(dtype, [-1]), TensorSpec::new(DType::I64, [-1])];
    let operands = vec![elements.clone(), constant([-1]), constant([0i64; 0])];
    let joined = on_list("TensorListConcatV2", operands, &specs[0]).attr("shape_type", DType::I32);
    let (all, largest) =
        (joined.gives(&specs)?[0].clone(), crate::maximum(crate::reduce_max(&sizes, 0), 0));

    let step = |start: Tensor, sizes: Tensor| {
        let (len, margins) =
            (crate::reduce_prod(&sizes, ..), DynamicShape::from(&largest - &sizes));
        let own = reshape(slice(&all, [Dim::from(&start)], [Dim::from(&len)]), sizes);
        let margins: Vec<_> = margins.iter().map(|after| [0.into(), after.clone()]).collect();
        Ok((start + len, pad_by(own, &margins, crate::zeros([], dtype))?))
    };
    let count = Until::Counted(sizes.dim(0));
    Ok(trace_loop(constant(0i64), sizes, &step, count, Origin::caller())?.1)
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

/// Gives the arguments of a body, and then a loop's count, from the state and the captures that are
/// passed.
type Inside<'a> = &'a dyn Fn(&[Tensor], &[Tensor]) -> Vec<Tensor>;
