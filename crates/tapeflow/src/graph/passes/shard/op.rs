//! The op that runs a region in chunks.

use std::fmt;
use std::sync::OnceLock;

use tapeflow_kernels::buffer;
use tapeflow_kernels::threads::{self, part};

use crate::graph::program::Program;
use crate::op::{Op, Several, evaluate_one};
use crate::ops::elementwise::arithmetic;
use crate::ops::join::{joined, read_part};
use crate::profiler::Recorder;
use crate::{Result, Tensor, TensorSpec};

/// A batch of `units` in `chunks`, of which each of `lanes` takes a run, in order. So the sums do
/// not depend on which thread takes a lane.
pub(super) struct Sharded {
    pub(super) units: usize,
    pub(super) chunks: usize,
    pub(super) lanes: usize,
    /// The axes of the inputs and of the outputs, as in a [`Cut`](crate::op::Cut).
    pub(super) inputs: Vec<Option<usize>>,
    pub(super) outputs: Vec<Option<usize>>,
    pub(super) specs: Several<TensorSpec>,
    /// For a chunk of so many units. It takes the inputs, and then the sums so far.
    pub(super) programs: Vec<(usize, Program)>,
    /// For the whole batch, with the ops as they were.
    pub(super) plain: Program,
}

/// The spec of a chunk that has `taken` of the `units` of `spec`, along `axis`.
pub(super) fn chunk_spec(spec: &TensorSpec, axis: usize, taken: usize, units: usize) -> TensorSpec {
    let size = spec.shape.size(axis).map(|size| size / units * taken);
    TensorSpec::of(spec.dtype, spec.shape.with_size(axis, size))
}

impl Sharded {
    /// For each output, the lane's parts of it, or its one sum.
    fn run_lane(&self, lane: usize, inputs: &[Tensor]) -> Result<Vec<Vec<Tensor>>> {
        // Views of its own spare a thread from counting references together with the others.
        let inputs = inputs.iter().map(|x| x.view(0, x.spec()?)).collect::<Result<Vec<_>>>()?;
        let start = |(axis, spec): (&Option<usize>, _)| match axis {
            Some(_) => Ok(Vec::new()),
            None => Ok(vec![Tensor::zeroed(spec)?]),
        };
        let mut outputs =
            self.outputs.iter().zip(&*self.specs).map(start).collect::<Result<Vec<_>>>()?;

        for chunk in part(self.chunks, 1, lane, self.lanes) {
            let units = part(self.units, 1, chunk, self.chunks);
            let argument = |(x, axis): (&Tensor, &Option<usize>)| {
                let Some(axis) = *axis else { return Ok(x.clone()) };
                let spec = chunk_spec(x.spec()?, axis, units.len(), self.units);
                read_part(x, axis, x.dims()?[axis] / self.units * units.start, &spec)
            };
            let mut arguments =
                inputs.iter().zip(&self.inputs).map(argument).collect::<Result<Vec<_>>>()?;
            let sums = outputs.iter_mut().zip(&self.outputs).filter(|(_, axis)| axis.is_none());
            arguments.extend(sums.filter_map(|(sum, _)| sum.pop()));
            let program = self.programs.iter().find(|(len, _)| *len == units.len());
            let results = program.expect("a program for each length").1.execute(arguments)?;
            outputs.iter_mut().zip(results).for_each(|(parts, part)| parts.push(part));
        }
        Ok(outputs)
    }

    fn run_lanes(&self, inputs: &[Tensor]) -> Result<Several<Tensor>> {
        let lanes: Vec<_> = (0..self.lanes).map(|_| OnceLock::new()).collect();
        let recorder = Recorder::current();
        threads::run(self.lanes, &|lane| {
            let run = || Recorder::scope(recorder.as_ref(), || self.run_lane(lane, inputs));
            lanes[lane].get_or_init(|| buffer::hoarding(run));
        });
        let mut lanes =
            lanes.into_iter().filter_map(OnceLock::into_inner).collect::<Result<Vec<_>>>()?;
        let whole = |(index, spec): (usize, &TensorSpec)| {
            let mut parts = lanes.iter_mut().flat_map(|lane| std::mem::take(&mut lane[index]));
            if let Some(axis) = self.outputs[index] {
                return joined(&parts.collect::<Vec<_>>(), axis, spec);
            }
            let first = parts.next().expect("there is a lane");
            parts.try_fold(first, |sum, part| evaluate_one(&arithmetic::Add, &mut [sum, part]))
        };
        self.specs.iter().enumerate().map(whole).collect()
    }
}

impl Op for Sharded {
    fn name(&self) -> &'static str {
        "Sharded"
    }

    fn infer(&self, _: &[Tensor]) -> Result<Several<TensorSpec>> {
        Ok(self.specs.clone())
    }

    fn run(&self, inputs: &mut [Tensor], _: &[TensorSpec]) -> Result<Several<Tensor>> {
        // An error should show the shapes that the user knows, and not those of a chunk.
        self.run_lanes(inputs).or_else(|_| Ok(self.plain.execute(inputs.to_vec())?.into()))
    }
}

impl fmt::Debug for Sharded {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Sharded in {}", self.chunks)
    }
}
