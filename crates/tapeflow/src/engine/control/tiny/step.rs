//! The instructions of a tiny loop. Each writes to a place that comes after all that it reads.

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use smallvec::SmallVec;
use tapeflow_kernels::Real;
use tapeflow_kernels::gemm::{Matrix, Multiply, Store, gemm};
use tapeflow_kernels::map::Kernel;

use super::Place;
use crate::engine::error::out_of_memory;
use crate::engine::graph::Node;
use crate::engine::op::{Several, locate};
use crate::{DType, Result, Tensor, TensorSpec};

pub(super) enum Step {
    /// An element-wise kernel, on operands that have the result's shape.
    Map {
        kernel: &'static dyn Kernel,
        inputs: SmallVec<[Place; 3]>,
        output: Place,
    },
    /// Copies to each element of the output the one that has its number in the block.
    Pick {
        sources: Vec<u32>,
        output: Place,
    },
    /// Adds each element of the input to the one of the output that has its number, and divides.
    Sum {
        dtype: DType,
        input: Place,
        targets: Vec<u32>,
        divisor: f64,
        output: Place,
    },
    Product {
        dtype: DType,
        operands: [Stored; 2],
        output: Place,
    },
    /// Any other op, for which tensors are made.
    Other {
        node: Box<Node>,
        inputs: Vec<Operand>,
        specs: Vec<TensorSpec>,
        outputs: Vec<Place>,
    },
}

/// Where a matrix is, its rows and columns there, and whether it is to be transposed.
pub(super) type Stored = (Place, [usize; 2], bool);

/// Where a value is.
#[derive(Clone)]
pub(super) enum Operand {
    Block(Place),
    /// The invariant of this number.
    Invariant(usize),
    Constant(Tensor),
}

impl Step {
    #[inline]
    pub(super) fn run(&self, invariants: &[Tensor], block: &mut [u8]) -> Result<()> {
        match self {
            Self::Map { kernel, inputs, output } => {
                let (before, out) = split(block, output);
                let mut operands: [&[u8]; 3] = [&[]; 3];
                operands
                    .iter_mut()
                    .zip(inputs)
                    .for_each(|(own, place)| *own = &before[place.clone()]);
                kernel.run(&operands[..inputs.len()], out);
            }
            Self::Pick { sources, output } => {
                let (before, out) = split(block, output);
                match out.len().checked_div(sources.len()) {
                    Some(1) => pick::<u8>(before, sources, out),
                    Some(2) => pick::<u16>(before, sources, out),
                    Some(4) => pick::<u32>(before, sources, out),
                    Some(8) => pick::<u64>(before, sources, out),
                    _ => pick::<[u64; 2]>(before, sources, out),
                }
            }
            Self::Sum { dtype, input, targets, divisor, output } => {
                let (before, out) = split(block, output);
                let sum = if *dtype == DType::F32 { sum::<f32> } else { sum::<f64> };
                sum(&before[input.clone()], targets, *divisor, out);
            }
            Self::Product { dtype, operands, output } => {
                let (before, out) = split(block, output);
                let multiply = if *dtype == DType::F32 { multiply::<f32> } else { multiply::<f64> };
                multiply(before, operands, out)?;
            }
            Self::Other { node, inputs, specs, outputs } => {
                let tensor = |(operand, model): (&Operand, &Tensor)| match operand {
                    Operand::Block(place) => {
                        Tensor::from_bytes(model.spec_unchecked().clone(), &block[place.clone()])
                    }
                    Operand::Invariant(index) => Ok(invariants[*index].clone()),
                    Operand::Constant(value) => Ok(value.clone()),
                };
                let mut inputs =
                    inputs.iter().zip(&*node.inputs).map(tensor).collect::<Result<Several<_>>>()?;
                let results = node.op.run(&mut inputs, specs);
                let results =
                    results.map_err(|error| locate(error, &*node.op, &node.inputs, node.origin))?;
                for (place, result) in outputs.iter().zip(&*results) {
                    block[place.clone()].copy_from_slice(result.bytes()?);
                }
            }
        }
        Ok(())
    }
}

/// What comes before `place` in `block`, and the place itself.
#[inline]
fn split<'a>(block: &'a mut [u8], place: &Place) -> (&'a [u8], &'a mut [u8]) {
    let (before, rest) = block.split_at_mut(place.start);
    (before, &mut rest[..place.len()])
}

fn pick<T: Pod>(block: &[u8], sources: &[u32], out: &mut [u8]) {
    let elements = cast_slice::<_, T>(block);
    for (out, &source) in cast_slice_mut(out).iter_mut().zip(sources) {
        *out = elements[source as usize];
    }
}

/// The totals are in `f64`, so that a sum of `f32` does not overflow on the way.
fn sum<T: Real>(input: &[u8], targets: &[u32], divisor: f64, out: &mut [u8]) {
    let out = cast_slice_mut::<_, T>(out);
    let mut totals = SmallVec::<[f64; 32]>::from_elem(0.0, out.len());
    for (term, &target) in cast_slice::<_, T>(input).iter().zip(targets) {
        totals[target as usize] += term.widened();
    }
    out.iter_mut().zip(totals).for_each(|(out, total)| *out = T::of(total / divisor));
}

fn multiply<T: Multiply>(block: &[u8], operands: &[Stored; 2], out: &mut [u8]) -> Result<()> {
    let matrix = |(place, [rows, cols], is_transposed): &Stored| {
        let matrix = Matrix::<T>::new(cast_slice(&block[place.clone()]), *rows, *cols);
        if *is_transposed { matrix.transposed() } else { matrix }
    };
    let (a, b) = (matrix(&operands[0]), matrix(&operands[1]));
    gemm(a, b, cast_slice_mut(out), Store::Overwrite).map_err(out_of_memory)
}
