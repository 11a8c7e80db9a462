//! Giving each value of a tiny loop its place, and each op its instruction.

use super::step::{Operand, Step, Stored};
use super::{Part, Place};
use crate::engine::graph::{Hoisted, Node, Program};
use crate::engine::op::{evaluate_one, run_checked};
use crate::engine::ops::AddN;
use crate::engine::ops::broadcast::{BroadcastTo, SumTo, stretch};
use crate::engine::ops::cast::{Cast, cast_kernel};
use crate::engine::ops::elementwise::arithmetic;
use crate::engine::ops::elementwise::chain::Chain;
use crate::engine::ops::gather::Gather;
use crate::engine::ops::join::{Concat, Split};
use crate::engine::ops::matmul::MatMul;
use crate::engine::ops::reduce::{Reduce, Reduction};
use crate::engine::ops::reshape::{Reshape, Transpose};
use crate::engine::ops::scatter::ScatterIntoZeros;
use crate::engine::ops::slice::{Slice, SliceUpdate};
use crate::engine::tensor::IdMap;
use crate::{DType, Shape, Tensor, TensorSpec};

/// From this many elements on, the ordinary program's kernels make up for its overhead.
const MAX_ELEMENTS: usize = 512;

/// Places start at multiples of this, so that no vector straddles two cache lines.
const ALIGNMENT: usize = 64;

#[derive(Default)]
pub(super) struct Layout {
    block: Vec<u8>,
    operands: IdMap<Operand>,
    /// The starts of the places that do not change from one iteration to the next.
    steady: Vec<usize>,
    setup: Vec<Step>,
    steps: Vec<Step>,
}

impl Layout {
    pub(super) fn into_template(self) -> Vec<u8> {
        self.block
    }

    /// A new place for a value like `model`, if that is small and holds plain numbers.
    pub(super) fn reserve(&mut self, model: &Tensor) -> Option<Place> {
        let is_plain = !model.is_opaque() && model.dtype() != DType::String;
        self.reserve_for(model.spec_unchecked()).filter(|_| is_plain)
    }

    fn reserve_for(&mut self, spec: &TensorSpec) -> Option<Place> {
        let len = spec.shape.len().filter(|&len| len <= MAX_ELEMENTS)? * spec.dtype.width();
        let start = self.block.len();
        self.block.resize(start + len.max(1).next_multiple_of(ALIGNMENT), 0);
        Some(start..start + len)
    }

    /// Lays out `part`, whose first parameters are at `varying`. Its first `carried` results will
    /// be copied there, one after another.
    pub(super) fn part(
        &mut self,
        part: &Hoisted,
        varying: &[Place],
        carried: usize,
    ) -> Option<Part> {
        let body = &part.varying;
        // A row-sparse gradient must not become dense on the way.
        let fits =
            |node: &Node| node.is_plain() && node.op.downcast::<ScatterIntoZeros>().is_none();
        body.nodes.iter().all(fits).then_some(())?;

        let (own, invariants) = body.parameters.split_at(varying.len());
        let own = own.iter().map(Tensor::id).zip(varying.iter().cloned().map(Operand::Block));
        self.operands = own.collect();
        let mut loads = Vec::new();
        for (index, invariant) in invariants.iter().enumerate() {
            let place = self.reserve(invariant);
            self.steady.extend(place.as_ref().map(|place| place.start));
            let operand = place.clone().map_or(Operand::Invariant(index), Operand::Block);
            self.operands.insert(invariant.id(), operand);
            loads.push(place);
        }
        body.nodes.iter().try_for_each(|node| self.node(node))?;

        let mut results =
            body.results.iter().map(|x| self.place_of(x)).collect::<Option<Vec<_>>>()?;
        for (result, model) in results.iter_mut().zip(&body.results).take(carried) {
            // Another part of the state may have been overwritten before this one is read.
            if varying[..carried].contains(result) {
                let sources = numbered(result, model.spec_unchecked());
                *result = self.pick(&sources, model.spec_unchecked(), false)?;
            }
        }
        let (setup, steps) = (std::mem::take(&mut self.setup), std::mem::take(&mut self.steps));
        Some(Part { invariant: Program::schedule(&part.invariant), loads, setup, steps, results })
    }

    /// Where `x` is. A small constant gets its place now.
    fn operand(&mut self, x: &Tensor) -> Operand {
        if let Some(operand) = self.operands.get(&x.id()) {
            return operand.clone();
        }
        let operand = match self.reserve(x).zip(x.bytes().ok()) {
            Some((place, bytes)) => {
                self.block[place.clone()].copy_from_slice(bytes);
                self.steady.push(place.start);
                Operand::Block(place)
            }
            None => Operand::Constant(x.clone()),
        };
        self.operands.insert(x.id(), operand.clone());
        operand
    }

    fn place_of(&mut self, x: &Tensor) -> Option<Place> {
        if let Operand::Block(place) = self.operand(x) { Some(place) } else { None }
    }

    /// Fails if an output of `node` is too large.
    fn node(&mut self, node: &Node) -> Option<()> {
        let own_step = self.moved(node).or_else(|| Some(vec![self.computed(node)?]));
        let outputs = own_step.or_else(|| {
            let inputs = node.inputs.iter().map(|x| self.operand(x)).collect();
            let outputs =
                node.outputs.iter().map(|x| self.reserve(x)).collect::<Option<Vec<_>>>()?;
            let specs = node.outputs.iter().map(|x| x.spec_unchecked().clone()).collect();
            self.steps.push(Step::Other {
                node: Box::new(node.clone()),
                inputs,
                specs,
                outputs: outputs.clone(),
            });
            Some(outputs)
        })?;
        let outputs = outputs.into_iter().map(Operand::Block);
        self.operands.extend(node.outputs.iter().map(Tensor::id).zip(outputs));
        Some(())
    }

    /// The outputs of an op that only moves elements. Which goes where is found by running the op
    /// on their numbers.
    fn moved(&mut self, node: &Node) -> Option<Vec<Place>> {
        macro_rules! is {
            ($($op:ty),+) => { $(node.op.downcast::<$op>().is_some())||+ };
        }
        let moved = match () {
            () if is!(Reshape) => return Some(vec![self.place_of(&node.inputs[0])?]),
            () if is!(BroadcastTo, Gather, Slice, Split, Transpose) => 1,
            () if is!(SliceUpdate) => 2,
            () if is!(Concat) => node.inputs.len(),
            () => return None,
        };
        let (mut inputs, mut is_steady) = (node.inputs.to_vec(), true);
        inputs[moved..].iter().all(Tensor::has_value).then_some(())?;
        for input in &mut inputs[..moved] {
            let place = self.place_of(input)?;
            is_steady &= self.steady.contains(&place.start);
            *input = numbered(&place, input.spec_unchecked());
        }
        let specs = node.outputs.iter().map(Tensor::spec_unchecked);
        let small = |spec: &TensorSpec| {
            spec.shape.len().filter(|&len| len <= MAX_ELEMENTS).map(|_| of_numbers(&spec.shape))
        };
        let numbers = specs.clone().map(small).collect::<Option<Vec<_>>>()?;
        let sources = run_checked(&*node.op, &mut inputs, &numbers).ok()?;
        sources
            .iter()
            .zip(specs)
            .map(|(sources, spec)| self.pick(sources, spec, is_steady))
            .collect()
    }

    /// The output of an element-wise op, a sum or a matrix product.
    fn computed(&mut self, node: &Node) -> Option<Place> {
        let (op, first, spec) = (&*node.op, node.inputs.first()?, node.outputs[0].spec_unchecked());
        let kernel = match op.downcast::<Cast>() {
            Some(_) => cast_kernel(first.dtype(), spec.dtype).ok(),
            None if op.downcast::<AddN>().is_some() && node.inputs.len() == 2 => {
                Some(arithmetic::Add.kernel(spec.dtype).ok()?.0)
            }
            None => Chain::kernel_of(op, first.dtype()).map(|(kernel, _)| kernel),
        };
        if let Some(kernel) = kernel {
            let inputs = node
                .inputs
                .iter()
                .map(|x| self.broadcast(x, &spec.shape))
                .collect::<Option<_>>()?;
            return self.step(spec, |output| Step::Map { kernel, inputs, output });
        }

        let dtype = Some(spec.dtype).filter(|dtype| dtype.is_floating())?;
        if let Some(MatMul(is_transposed)) = op.downcast() {
            let mut operand = |side: usize| {
                let (place, dims) =
                    (self.place_of(&node.inputs[side])?, node.inputs[side].dims().ok()?);
                Some((place, dims.try_into().ok()?, is_transposed[side]))
            };
            let (a, b) = (operand(0)?, operand(1)?);
            let operands = [a, self.by_rows(b, dtype)?];
            return self.step(spec, |output| Step::Product { dtype, operands, output });
        }

        let (dims, input) = (first.dims().ok()?, self.place_of(first)?);
        let (kept, is_mean) = match op.downcast::<Reduce>() {
            Some(Reduce { reduction: reduction @ (Reduction::Sum | Reduction::Mean), axes }) => {
                let axes = axes.resolve(dims.len()).ok()?;
                let size = |axis: usize| Some(if axes.contains(axis) { 1 } else { dims[axis] });
                ((0..dims.len()).map(size).collect(), *reduction == Reduction::Mean)
            }
            _ => (op.downcast::<SumTo>().map(|_| spec.shape.clone())?, false),
        };
        let totals = numbered(&(0..0), &TensorSpec::of(dtype, kept));
        let targets: Vec<u32> =
            stretch(&totals, &of_numbers(first.shape().ok()?)).ok()?.to_vec().ok()?;
        let divisor = if is_mean { targets.len() as f64 / spec.shape.len()? as f64 } else { 1.0 };
        self.step(spec, |output| Step::Sum { dtype, input, targets, divisor, output })
    }

    /// A right operand, stored by rows if that needs to be done only once. The product would
    /// otherwise pack it every time.
    fn by_rows(&mut self, matrix: Stored, dtype: DType) -> Option<Stored> {
        let (place, [rows, cols], true) = matrix.clone() else { return Some(matrix) };
        if !self.steady.contains(&place.start) {
            return Some(matrix);
        }
        let sources = numbered(&place, &TensorSpec::new(dtype, [rows, cols]));
        let sources = evaluate_one(&Transpose::of_matrix(), &mut [sources]).ok()?;
        Some((
            self.pick(&sources, &TensorSpec::new(dtype, [cols, rows]), true)?,
            [cols, rows],
            false,
        ))
    }

    fn step(&mut self, spec: &TensorSpec, step: impl FnOnce(Place) -> Step) -> Option<Place> {
        let output = self.reserve_for(spec)?;
        self.steps.push(step(output.clone()));
        Some(output)
    }

    /// The place of `x` broadcast to `shape`.
    fn broadcast(&mut self, x: &Tensor, shape: &Shape) -> Option<Place> {
        let (place, spec) = (self.place_of(x)?, x.spec_unchecked());
        if spec.shape.len() == shape.len() {
            return Some(place);
        }
        shape.len().filter(|&len| len <= MAX_ELEMENTS)?;
        let sources = stretch(&numbered(&place, spec), &of_numbers(shape)).ok()?;
        self.pick(
            &sources,
            &TensorSpec::of(spec.dtype, shape.clone()),
            self.steady.contains(&place.start),
        )
    }

    /// A new place of `spec`, which gets the elements whose numbers are `sources`.
    fn pick(&mut self, sources: &Tensor, spec: &TensorSpec, is_steady: bool) -> Option<Place> {
        let output = self.reserve_for(spec)?;
        let step = Step::Pick { sources: sources.to_vec().ok()?, output: output.clone() };
        if is_steady {
            self.steady.push(output.start);
            self.setup.push(step);
        } else {
            self.steps.push(step);
        }
        Some(output)
    }
}

fn of_numbers(shape: &Shape) -> TensorSpec {
    TensorSpec::of(DType::U32, shape.clone())
}

/// The number in the block of each element of a value of `spec` at `place`.
fn numbered(place: &Place, spec: &TensorSpec) -> Tensor {
    let first = (place.start / spec.dtype.width()) as u32;
    let numbers = (first..).take(spec.shape.len().unwrap_or_default()).collect();
    Tensor::or_failed(DType::U32, Tensor::from_vec(numbers, spec.shape.clone()))
}
