//! The op that runs a region in chunks.

use std::fmt;
use std::sync::OnceLock;

use tapeflow_kernels::buffer;
use tapeflow_kernels::threads::{self, part};

use crate::engine::graph::program::Program;
use crate::engine::op::{Op, Primitive, Several, evaluate_one};
use crate::engine::ops::elementwise::arithmetic;
use crate::engine::ops::join::{joined, read_part};
use crate::{Context, Result, Tensor, TensorSpec};

/// Runs a region on a batch of `units`, divided into `chunks`. Each of the `lanes` takes
/// consecutive chunks in order and keeps its own sums, so the result does not depend on which
/// thread runs a lane.
pub(super) struct Sharded {
    pub(super) units: usize,
    pub(super) chunks: usize,
    pub(super) lanes: usize,
    /// The axes of the inputs and of the outputs, as in a [`Cut`](crate::engine::op::Cut).
    pub(super) inputs: Vec<Option<usize>>,
    pub(super) outputs: Vec<Option<usize>>,
    pub(super) specs: Several<TensorSpec>,
    /// The program for each length of chunk, in units. It takes the inputs, and then the running
    /// sums.
    pub(super) programs: Vec<(usize, Program)>,
    /// The program for the whole batch, with the original ops.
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
        // With views of its own, a thread does not contend with the others for reference counts.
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
        let context = Context::current();
        threads::run(self.lanes, &|lane| {
            // The pool is busy with the lanes, so a lane keeps the count that the pool gave it.
            let count = Some(threads::count());
            let run =
                || context.enter(|| threads::with_count(count, || self.run_lane(lane, inputs)));
            lanes[lane].get_or_init(|| buffer::with_local_cache(run));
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
        // An error should show the shapes that the user knows, and not a chunk's. So after a
        // failure the whole batch is run again.
        self.run_lanes(inputs).or_else(|_| Ok(self.plain.execute(inputs.to_vec())?.into()))
    }
}

impl Primitive for Sharded {}

impl fmt::Debug for Sharded {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Sharded in {}", self.chunks)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engine::context::settings;
    use crate::engine::graph::{Body, Parameter};
    use crate::{self as tf, DType};

    /// Gives the number of threads that it may use, and whether it has a deadline.
    #[derive(Debug)]
    struct Report;

    impl Op for Report {
        fn name(&self) -> &'static str {
            "Report"
        }

        fn infer(&self, _: &[Tensor]) -> Result<Several<TensorSpec>> {
            Ok(TensorSpec::new(DType::I32, [2]).into())
        }

        fn run(&self, _: &mut [Tensor], _: &[TensorSpec]) -> Result<Several<Tensor>> {
            Ok(tf::constant([threads::count() as i32, settings().deadline.is_some().into()]).into())
        }
    }

    #[test]
    fn each_lane_has_one_thread_and_the_deadline_of_the_caller() -> Result<()> {
        let no_parameters = std::iter::empty::<Parameter>();
        let (body, ()) = Body::trace(no_parameters, |_| Ok((vec![tf::op::apply(Report, [])], ())))?;
        let sharded = Sharded {
            units: 2,
            chunks: 2,
            lanes: 2,
            inputs: Vec::new(),
            outputs: vec![Some(0)],
            specs: TensorSpec::new(DType::I32, [4]).into(),
            programs: vec![(1, Program::schedule(&body))],
            plain: Program::schedule(&body),
        };
        let run = || threads::with_count(Some(2), || sharded.run_lanes(&[]));
        let reports = tf::with_timeout(std::time::Duration::from_secs(3600), run)?;
        assert_eq!(reports[0].to_vec::<i32>()?, [1, 1, 1, 1]);
        Ok(())
    }
}
