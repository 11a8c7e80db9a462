//! The one door that every primitive goes through.

use std::ops::Deref;
use std::sync::Arc;

use tapeflow_kernels::FlushDenormals;

use super::{Op, Origin, Purity, Several};
use crate::autodiff::{CaptureWatch, Lineage, Pending, is_overriding, overridden};
use crate::error::{ensure, error};
use crate::graph::trace;
use crate::profiler::{Timing, is_profiling};
use crate::tensor::with_shared_codes;
use crate::{DType, Error, Result, Tensor, TensorSpec, debugging, device, ops};

/// An op that a tape or a graph can keep.
#[derive(Debug, Clone)]
pub(crate) enum OpRef {
    /// The commonest ops have no attributes, and need no allocation.
    Static(&'static dyn Op),
    BuiltIn(Arc<dyn Op>),
    /// A user's op, or one that holds a closure or a graph.
    Foreign(Arc<dyn Op>),
}

impl OpRef {
    /// Whether the op's `Debug` text says all that there is to know about it.
    pub(crate) fn is_built_in(&self) -> bool {
        !matches!(self, Self::Foreign(_))
    }

    /// Whether it is safe to run the op ahead of its time.
    pub(crate) fn is_transparent(&self) -> bool {
        self.is_built_in() && self.purity() == Purity::Pure
    }
}

impl Deref for OpRef {
    type Target = dyn Op;

    #[inline]
    fn deref(&self) -> &dyn Op {
        match self {
            Self::Static(op) => *op,
            Self::BuiltIn(op) | Self::Foreign(op) => &**op,
        }
    }
}

/// Applies an op that has one output: checks it, runs it or adds it to the graph, and tells the
/// tapes.
#[track_caller]
pub fn apply(op: impl Op, inputs: impl Into<Several<Tensor>>) -> Tensor {
    enter_one(OpRef::Foreign(Arc::new(op)), &mut inputs.into(), Origin::caller())
}

/// As [`apply`], for an op with any number of outputs.
#[track_caller]
pub fn apply_many(op: impl Op, inputs: impl Into<Several<Tensor>>) -> Result<Several<Tensor>> {
    enter(&OpRef::Foreign(Arc::new(op)), &mut inputs.into(), Origin::caller())
}

/// As [`apply`], for an op that a compiler may fold and merge with its twins.
#[track_caller]
pub(crate) fn apply_built_in(op: impl Op, inputs: impl Into<Several<Tensor>>) -> Tensor {
    enter_one(OpRef::BuiltIn(Arc::new(op)), &mut inputs.into(), Origin::caller())
}

/// As [`apply_built_in`], for an op with any number of outputs.
#[track_caller]
pub(crate) fn apply_built_in_many(
    op: impl Op,
    inputs: impl Into<Several<Tensor>>,
) -> Result<Several<Tensor>> {
    enter(&OpRef::BuiltIn(Arc::new(op)), &mut inputs.into(), Origin::caller())
}

/// As [`apply_built_in`], without allocating.
#[inline]
#[track_caller]
pub(crate) fn apply_static(op: &'static dyn Op, inputs: &mut [Tensor]) -> Tensor {
    enter_one(OpRef::Static(op), inputs, Origin::caller())
}

fn enter_one(op: OpRef, inputs: &mut [Tensor], origin: Origin) -> Tensor {
    let output = if op.is_built_in() && origin.device().is_none() && is_plainly_eager(inputs) {
        recorded(&op, inputs, origin, |inputs| computed([evaluate_one(&*op, inputs)?]))
            .map(|[output]| output)
    } else {
        enter(&op, inputs, origin).and_then(only).map_err(|error| error.at(op.name(), [], origin))
    };
    output.unwrap_or_else(|error| {
        Tensor::failed(inputs.first().map_or(DType::F32, Tensor::dtype), error)
    })
}

#[inline]
fn is_plainly_eager(inputs: &[Tensor]) -> bool {
    inputs.iter().all(Tensor::has_value)
        && !trace::is_tracing()
        && !is_overriding()
        && !is_profiling()
}

/// The door itself.
pub(crate) fn enter(op: &OpRef, inputs: &mut [Tensor], origin: Origin) -> Result<Several<Tensor>> {
    inputs.iter().try_for_each(Tensor::check)?;
    let origin = origin.placed();
    let replacement = is_overriding().then(|| overridden(op));
    let op = replacement.as_ref().unwrap_or(op);
    recorded(op, inputs, origin, |inputs| {
        if trace::is_tracing() {
            return trace::add(op, inputs, origin);
        }
        if let Some(graph) = trace::graph_of(inputs)? {
            return graph.enter(|| trace::add(op, inputs, origin));
        }
        let _timing = Timing::of(&**op, origin);
        let evaluate = |inputs: &mut [Tensor]| match origin.device() {
            Some(device) => device::evaluate_on(device, &**op, inputs),
            None => evaluate(&**op, inputs),
        };
        if op.is_built_in() {
            return computed(evaluate(inputs)?);
        }
        let watch = CaptureWatch::new(inputs);
        let outputs = evaluate(inputs)?;
        watch.check(&outputs).and_then(|()| computed(outputs))
    })
}

/// Has the tapes record what `perform` does. It is generic so that a lone output can stay in
/// registers.
#[inline(always)]
fn recorded<Outputs: AsMut<[Tensor]>>(
    op: &OpRef,
    inputs: &mut [Tensor],
    origin: Origin,
    perform: impl FnOnce(&mut [Tensor]) -> Result<Outputs>,
) -> Result<Outputs> {
    #[cfg(test)]
    crate::ops::checked::note(op, inputs);
    // Tapes take what they will need first, so that the kernel does not overwrite it.
    let (mut pending, mut lineage) = (Pending::default(), None);
    if !op.blocks_gradients() {
        pending.begin(op, inputs, origin);
        lineage = Lineage::of_inputs(inputs);
    }
    match perform(inputs) {
        Ok(mut outputs) => {
            if let Some(lineage) = lineage {
                lineage.pass_to(outputs.as_mut());
            }
            pending.finish(outputs.as_mut());
            Ok(outputs)
        }
        Err(error) => {
            pending.finish(&[]);
            Err(locate(error, &**op, inputs, origin))
        }
    }
}

/// Vets a kernel's outputs, which may be its inputs, and makes them new tensors.
#[inline(always)]
fn computed<Outputs: AsMut<[Tensor]>>(mut outputs: Outputs) -> Result<Outputs> {
    debugging::inspect(outputs.as_mut())?;
    outputs.as_mut().iter_mut().for_each(Tensor::renew_id);
    Ok(outputs)
}

fn only(outputs: Several<Tensor>) -> Result<Tensor> {
    outputs
        .into_only()
        .ok_or_else(|| error!(InvalidArgument, "expected one output; use `apply_many`"))
}

/// Says that `error` happened in `op`.
#[cold]
pub(crate) fn locate(error: Error, op: &dyn Op, inputs: &[Tensor], origin: Origin) -> Error {
    error.at(
        op.name(),
        inputs.iter().filter(|input| !input.is_opaque()).map(Tensor::spec_unchecked),
        origin,
    )
}

/// Checks the inputs of an op, and gives the specs of its outputs.
#[inline]
pub(crate) fn inferred(op: &dyn Op, inputs: &[Tensor]) -> Result<Several<TensorSpec>> {
    let specs = op.infer(inputs)?;
    specs.iter().try_for_each(|spec| spec.shape.check_limits())?;
    Ok(specs)
}

/// Checks an op and runs it on the CPU, unseen by any tape. Kernels use this to call one another.
#[inline]
pub(crate) fn evaluate(op: &dyn Op, inputs: &mut [Tensor]) -> Result<Several<Tensor>> {
    let specs = inferred(op, inputs)?;
    run_checked(op, inputs, &specs)
}

/// As [`evaluate`], for an op with one output.
#[inline]
pub(crate) fn evaluate_one(op: &dyn Op, inputs: &mut [Tensor]) -> Result<Tensor> {
    if let Some(output) = op.shortcut(inputs) {
        return Ok(output);
    }
    evaluate(op, inputs).and_then(only)
}

/// Runs an op whose inputs have been checked, and checks that it gives the outputs it promised.
#[inline]
pub(crate) fn run_checked(
    op: &dyn Op,
    inputs: &mut [Tensor],
    specs: &[TensorSpec],
) -> Result<Several<Tensor>> {
    let _flush = FlushDenormals::begin();
    let has = |is_special: fn(DType) -> bool| inputs.iter().any(|input| is_special(input.dtype()));
    let outputs = if has(DType::is_half) && op.computes_halves_in_f32() {
        run_in_f32(op, inputs, specs)?
    } else if has(|dtype| dtype == DType::String) {
        with_shared_codes(inputs, |inputs| op.run(inputs, specs))?
    } else {
        op.run(inputs, specs)?
    };

    let (promised, given) = (specs.len(), outputs.len());
    ensure!(
        promised == given,
        InvalidArgument,
        "the op promised {promised} outputs and gave {given}"
    );
    for (spec, output) in specs.iter().zip(outputs.iter()) {
        spec.check_fit(output.spec()?, "an output")?;
    }
    Ok(outputs)
}

fn run_in_f32(op: &dyn Op, inputs: &[Tensor], specs: &[TensorSpec]) -> Result<Several<Tensor>> {
    let widened = inputs.iter().map(|input| ops::convert(input, input.dtype().computed_as()));
    let mut widened = widened.collect::<Result<Vec<_>>>()?;
    let wide_spec =
        |spec: &TensorSpec| TensorSpec::of(spec.dtype.computed_as(), spec.shape.clone());
    let outputs = run_checked(op, &mut widened, &specs.iter().map(wide_spec).collect::<Vec<_>>())?;
    outputs.iter().zip(specs).map(|(output, spec)| ops::convert(output, spec.dtype)).collect()
}
