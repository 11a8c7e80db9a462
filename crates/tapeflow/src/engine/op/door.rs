//! The one door that every primitive goes through.

use std::sync::Arc;

use super::dispatch::{dispatch, evaluate_one, only};
use super::{BuiltIn, Op, OpRef, Origin, Primitive, Several};
use crate::engine::autodiff::{
    CaptureWatch, Lineage, Pending, is_accumulating, is_overriding, overridden, with_tangents,
};
use crate::engine::context;
use crate::engine::graph::trace;
use crate::{DType, Error, Result, Tensor};

/// Applies an op that has one output: checks it, runs it or adds it to the graph, and tells the
/// tapes.
#[track_caller]
pub fn apply(op: impl Op, inputs: impl Into<Several<Tensor>>) -> Tensor {
    enter_one(OpRef::custom(op), &mut inputs.into(), Origin::caller())
}

/// As [`apply`], for an op with any number of outputs.
#[track_caller]
pub fn apply_many(op: impl Op, inputs: impl Into<Several<Tensor>>) -> Result<Several<Tensor>> {
    enter(&OpRef::custom(op), &mut inputs.into(), Origin::caller())
}

/// As [`apply`], for an op that a compiler may fold, and merge with an equal one.
#[track_caller]
pub(crate) fn apply_built_in(op: impl BuiltIn, inputs: impl Into<Several<Tensor>>) -> Tensor {
    enter_one(OpRef::BuiltIn(Arc::new(op)), &mut inputs.into(), Origin::caller())
}

/// As [`apply_built_in`], for an op with any number of outputs.
#[track_caller]
pub(crate) fn apply_built_in_many(
    op: impl BuiltIn,
    inputs: impl Into<Several<Tensor>>,
) -> Result<Several<Tensor>> {
    enter(&OpRef::BuiltIn(Arc::new(op)), &mut inputs.into(), Origin::caller())
}

/// As [`apply_built_in`], without allocating.
#[inline]
#[track_caller]
pub(crate) fn apply_static(op: &'static dyn BuiltIn, inputs: &mut [Tensor]) -> Tensor {
    enter_one(OpRef::Static(op), inputs, Origin::caller())
}

/// As [`apply`], for one of the library's ops that the compiler must neither fold nor merge.
#[track_caller]
pub(crate) fn apply_opaque(op: impl Primitive, inputs: impl Into<Several<Tensor>>) -> Tensor {
    enter_one(OpRef::Opaque(Arc::new(op)), &mut inputs.into(), Origin::caller())
}

/// As [`apply_opaque`], for an op with any number of outputs.
#[track_caller]
pub(crate) fn apply_opaque_many(
    op: impl Primitive,
    inputs: impl Into<Several<Tensor>>,
) -> Result<Several<Tensor>> {
    enter(&OpRef::Opaque(Arc::new(op)), &mut inputs.into(), Origin::caller())
}

fn enter_one(op: OpRef, inputs: &mut [Tensor], origin: Origin) -> Tensor {
    let output = if op.is_built_in()
        && context::is_plain()
        && !is_accumulating()
        && inputs.iter().all(Tensor::has_value)
    {
        recorded(&op, inputs, origin, |inputs| Ok(renewed([evaluate_one(&*op, inputs)?])))
            .map(|[output]| output)
    } else {
        enter(&op, inputs, origin).and_then(only).map_err(|error| error.at(op.name(), [], origin))
    };
    output.unwrap_or_else(|error| {
        Tensor::failed(inputs.first().map_or(DType::F32, Tensor::dtype), error)
    })
}

/// The door itself.
pub(crate) fn enter(op: &OpRef, inputs: &mut [Tensor], origin: Origin) -> Result<Several<Tensor>> {
    inputs.iter().try_for_each(Tensor::check)?;
    let origin = origin.placed();
    let replacement = is_overriding().then(|| overridden(op));
    let op = replacement.as_ref().unwrap_or(op);
    match is_accumulating() {
        true => with_tangents(op, inputs, origin, |inputs| perform(op, inputs, origin)),
        false => perform(op, inputs, origin),
    }
}

/// Runs or traces an op, and tells the tapes.
fn perform(op: &OpRef, inputs: &mut [Tensor], origin: Origin) -> Result<Several<Tensor>> {
    recorded(op, inputs, origin, |inputs| {
        if trace::is_tracing() {
            return trace::add(op, inputs, origin);
        }
        if let Some(graph) = trace::graph_of(inputs)? {
            return graph.enter(|| trace::add(op, inputs, origin));
        }
        // Only an opaque op can use a watched value that is not among its inputs.
        let watch = (!op.is_built_in()).then(|| CaptureWatch::new(inputs));
        let outputs = dispatch(&**op, origin, inputs, None)?;
        watch.map_or(Ok(()), |watch| watch.check(&outputs))?;
        let mut outputs = renewed(outputs);
        if is_accumulating() {
            outputs.iter_mut().for_each(Tensor::begin_life);
        }
        Ok(outputs)
    })
}

/// Has the tapes record the op that `perform` runs or traces. The function is generic so that a
/// single output can stay in registers.
#[inline(always)]
fn recorded<Outputs: AsMut<[Tensor]>>(
    op: &OpRef,
    inputs: &mut [Tensor],
    origin: Origin,
    perform: impl FnOnce(&mut [Tensor]) -> Result<Outputs>,
) -> Result<Outputs> {
    #[cfg(test)]
    crate::engine::ops::checked::note(op, inputs);
    // Tapes save what they will need first, so that the kernel does not overwrite it.
    let mut pending = Pending::default();
    if context::flag(|flags| &flags.tapes) > 0 && !op.blocks_gradients() {
        pending.begin(op, inputs, origin);
    }
    let lineage = Lineage::of_inputs(inputs).filter(|_| !op.blocks_gradients());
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

/// Gives new identities to a kernel's outputs, which may be its inputs.
#[inline(always)]
fn renewed<Outputs: AsMut<[Tensor]>>(mut outputs: Outputs) -> Outputs {
    outputs.as_mut().iter_mut().for_each(Tensor::renew_id);
    outputs
}

/// Says that `error` happened in `op`.
#[cold]
pub(crate) fn locate(error: Error, op: &dyn Primitive, inputs: &[Tensor], origin: Origin) -> Error {
    error.at(
        op.name(),
        inputs.iter().filter(|input| !input.is_opaque()).map(Tensor::spec_unchecked),
        origin,
    )
}
