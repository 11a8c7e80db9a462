//! The op that runs a region in chunks.

use std::fmt;
use std::ops::Range;
use std::sync::{Mutex, OnceLock, PoisonError};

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

/// For each output that is joined along its first axis, where a lane's next rows go.
type Rooms<'a> = Vec<Option<&'a mut [u8]>>;

/// The spec of a chunk that has `taken` of the `units` of `spec`, along `axis`.
pub(super) fn chunk_spec(spec: &TensorSpec, axis: usize, taken: usize, units: usize) -> TensorSpec {
    let size = spec.shape.size(axis).map(|size| size / units * taken);
    TensorSpec::of(spec.dtype, spec.shape.with_size(axis, size))
}

impl Sharded {
    /// The units of a lane's chunks.
    fn units_of(&self, lane: usize) -> impl Iterator<Item = Range<usize>> {
        part(self.chunks, 1, lane, self.lanes).map(|chunk| part(self.units, 1, chunk, self.chunks))
    }

    /// For each output, the lane's parts of it, or its one sum. An output that has one of `rooms`
    /// is copied there instead, while its chunk is still in the cache.
    fn run_lane(
        &self,
        lane: usize,
        inputs: &[Tensor],
        rooms: &mut Rooms,
    ) -> Result<Vec<Vec<Tensor>>> {
        // With views of its own, a thread does not contend with the others for reference counts.
        let inputs = inputs.iter().map(|x| x.view(0, x.spec()?)).collect::<Result<Vec<_>>>()?;
        let start = |(axis, spec): (&Option<usize>, _)| match axis {
            Some(_) => Ok(Vec::new()),
            None => Ok(vec![Tensor::zeroed(spec)?]),
        };
        let mut outputs =
            self.outputs.iter().zip(&*self.specs).map(start).collect::<Result<Vec<_>>>()?;

        for units in self.units_of(lane) {
            let argument = |(x, axis): (&Tensor, &Option<usize>)| {
                let Some(axis) = *axis else { return Ok(x.clone()) };
                let spec = chunk_spec(x.spec()?, axis, units.len(), self.units);
                match axis {
                    0 => x.brief_view(x.spec()?.count()? / self.units * units.start, &spec),
                    _ => read_part(x, axis, x.dims()?[axis] / self.units * units.start, &spec),
                }
            };
            let mut arguments =
                inputs.iter().zip(&self.inputs).map(argument).collect::<Result<Vec<_>>>()?;
            let sums = outputs.iter_mut().zip(&self.outputs).filter(|(_, axis)| axis.is_none());
            arguments.extend(sums.filter_map(|(sum, _)| sum.pop()));
            let program = self.programs.iter().find(|(len, _)| *len == units.len());
            let results = program.expect("a program for each length").1.execute(arguments)?;
            for ((parts, room), part) in outputs.iter_mut().zip(&mut *rooms).zip(results) {
                let bytes = part.bytes()?;
                match room.as_mut().and_then(|room| room.split_off_mut(..bytes.len())) {
                    Some(room) => room.copy_from_slice(bytes),
                    None => parts.push(part),
                }
            }
        }
        Ok(outputs)
    }

    /// Each lane's rows of each of `stacks`.
    fn rooms_in<'a>(&self, stacks: &'a mut [Option<Tensor>]) -> Result<Vec<Mutex<Rooms<'a>>>> {
        let mut rooms: Vec<Rooms> = (0..self.lanes).map(|_| Vec::new()).collect();
        for stack in stacks {
            let mut rest = stack.as_mut().map(Tensor::bytes_mut).transpose()?;
            let unit = rest.as_ref().map_or(0, |all| all.len() / self.units);
            for (lane, rooms) in rooms.iter_mut().enumerate() {
                let len = self.units_of(lane).map(|units| units.len() * unit).sum();
                rooms.push(rest.as_mut().and_then(|rest| rest.split_off_mut(..len)));
            }
        }
        Ok(rooms.into_iter().map(Mutex::new).collect())
    }

    fn run_lanes(&self, inputs: &[Tensor]) -> Result<Several<Tensor>> {
        let by_rows = |(axis, spec): (&Option<usize>, _)| {
            (*axis == Some(0)).then(|| Tensor::uninit(spec)).transpose()
        };
        let mut stacks =
            self.outputs.iter().zip(&*self.specs).map(by_rows).collect::<Result<Vec<_>>>()?;
        let rooms = self.rooms_in(&mut stacks)?;
        let lanes: Vec<_> = (0..self.lanes).map(|_| OnceLock::new()).collect();
        let context = Context::current();
        threads::run(self.lanes, &|lane| {
            // The pool is busy with the lanes, so a lane keeps the count that the pool gave it.
            let count = Some(threads::count());
            let mut rooms = rooms[lane].lock().unwrap_or_else(PoisonError::into_inner);
            let run = || {
                context.enter(|| {
                    threads::with_count(count, || self.run_lane(lane, inputs, &mut rooms))
                })
            };
            lanes[lane].get_or_init(|| buffer::with_local_cache(run));
        });
        let mut lanes =
            lanes.into_iter().filter_map(OnceLock::into_inner).collect::<Result<Vec<_>>>()?;
        drop(rooms);
        let whole = |(index, spec): (usize, &TensorSpec)| {
            if let Some(stack) = stacks[index].take() {
                return Ok(stack);
            }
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
