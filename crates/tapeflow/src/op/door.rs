//! The one door that every primitive goes through.

use std::ops::Deref;
use std::sync::Arc;

use tapeflow_kernels::FlushDenormals;

use super::{Op, Origin, Several};
use crate::autodiff::Pending;
use crate::error::{ensure, error};
use crate::tensor::with_shared_codes;
use crate::{DType, Error, Result, Tensor, TensorSpec, debugging, ops};

/// An op that a tape can keep. The commonest ops have no attributes, and need no allocation.
#[derive(Debug, Clone)]
pub(crate) enum OpRef {
    Static(&'static dyn Op),
    Shared(Arc<dyn Op>),
}

impl Deref for OpRef {
    type Target = dyn Op;

    #[inline]
    fn deref(&self) -> &dyn Op {
        match self {
            Self::Static(op) => *op,
            Self::Shared(op) => &**op,
        }
    }
}

/// Applies an op that has one output: checks it, runs it, and tells the tapes.
#[track_caller]
pub fn apply(op: impl Op, inputs: impl Into<Several<Tensor>>) -> Tensor {
    enter_one(OpRef::Shared(Arc::new(op)), &mut inputs.into(), Origin::caller())
}

/// As [`apply`], for an op with any number of outputs.
#[track_caller]
pub fn apply_many(op: impl Op, inputs: impl Into<Several<Tensor>>) -> Result<Several<Tensor>> {
    enter(&OpRef::Shared(Arc::new(op)), &mut inputs.into(), Origin::caller())
}

/// As [`apply`], without allocating.
#[inline]
#[track_caller]
pub(crate) fn apply_static(op: &'static dyn Op, inputs: &mut [Tensor]) -> Tensor {
    enter_one(OpRef::Static(op), inputs, Origin::caller())
}

fn enter_one(op: OpRef, inputs: &mut [Tensor], origin: Origin) -> Tensor {
    let output = enter_with(&op, inputs, origin, |op, inputs| Ok([evaluate_one(op, inputs)?]));
    match output {
        Ok([output]) => output,
        Err(error) => Tensor::failed(inputs.first().map_or(DType::F32, Tensor::dtype), error),
    }
}

fn enter(op: &OpRef, inputs: &mut [Tensor], origin: Origin) -> Result<Several<Tensor>> {
    enter_with(op, inputs, origin, evaluate)
}

/// The door itself. It is generic so that a lone output can stay in registers.
#[inline(always)]
fn enter_with<Outputs: AsMut<[Tensor]>>(
    op: &OpRef,
    inputs: &mut [Tensor],
    origin: Origin,
    evaluate: impl FnOnce(&dyn Op, &mut [Tensor]) -> Result<Outputs>,
) -> Result<Outputs> {
    inputs.iter().try_for_each(Tensor::check)?;
    #[cfg(test)]
    crate::ops::checked::note(&**op);
    // Tapes take what they will need first, so that the kernel does not overwrite it.
    let mut pending = Pending::default();
    pending.begin(op, inputs, origin);
    let outputs = evaluate(&**op, inputs)
        .and_then(|mut outputs| debugging::inspect(outputs.as_mut()).map(|()| outputs));
    match outputs {
        Ok(mut outputs) => {
            outputs.as_mut().iter_mut().for_each(Tensor::renew_id);
            pending.finish(outputs.as_mut());
            Ok(outputs)
        }
        Err(error) => {
            pending.finish(&[]);
            Err(locate(error, &**op, inputs, origin))
        }
    }
}

#[cold]
fn locate(error: Error, op: &dyn Op, inputs: &[Tensor], origin: Origin) -> Error {
    error.at(op.name(), inputs.iter().map(Tensor::spec_unchecked), origin)
}

/// Checks and runs an op, unseen by any tape. Kernels use this to call one another.
#[inline]
pub(crate) fn evaluate(op: &dyn Op, inputs: &mut [Tensor]) -> Result<Several<Tensor>> {
    let specs = op.infer(inputs)?;
    specs.iter().try_for_each(|spec| spec.shape.check_limits())?;
    run_checked(op, inputs, &specs)
}

/// As [`evaluate`], for an op with one output.
#[inline]
pub(crate) fn evaluate_one(op: &dyn Op, inputs: &mut [Tensor]) -> Result<Tensor> {
    if let Some(output) = op.shortcut(inputs) {
        return Ok(output);
    }
    let output = evaluate(op, inputs)?.into_only();
    output.ok_or_else(|| error!(InvalidArgument, "expected one output; use `apply_many`"))
}

/// Runs an op whose inputs have been checked, and checks that it gives the outputs it promised.
#[inline]
fn run_checked(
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
