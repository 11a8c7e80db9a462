//! The tangents of an op's outputs, and of a body's results.
//!
//! Forward mode has no rules of its own. A gradient rule is linear in the outputs' gradients, so
//! differentiating it with respect to those gives the Jacobian's product with a tangent.

use super::forward::Dual;
use crate::engine::context;
use crate::engine::control::Control;
use crate::engine::graph::{Body, Node};
use crate::engine::op::{Backward, OpRef, Origin, Saved, Several, Upstream};
use crate::engine::ops::create::iota;
use crate::engine::ops::dims::product;
use crate::engine::tensor::{Id, IdMap, like};
use crate::engine::variable::read_by;
use crate::{DType, Error, GradientTape, Result, Tensor};
use crate::{cast, fill, or_none, reshape, sin, zeros_like};

/// Applies the ops of `body`, each with those that compute its tangents. `others` holds further
/// tangents, by the identity of a parameter or a capture. A handle's tangent is that of its reads.
/// Each tangent that an op gives goes through `mask`.
pub(crate) fn push_forward(
    body: &Body,
    mut arguments: Vec<Dual>,
    others: &[(Id, Tensor)],
    mask: &dyn Fn(&Node, Tensor) -> Tensor,
) -> Result<Vec<Dual>> {
    let others: IdMap<_> = others.iter().cloned().collect();
    for (argument, parameter) in arguments.iter_mut().zip(&body.parameters) {
        argument.tangent = argument.tangent.take().or_else(|| others.get(&parameter.id()).cloned());
    }
    let capture = |x: &Tensor| Dual { value: x.clone(), tangent: others.get(&x.id()).cloned() };
    body.interpret(arguments, capture, |node, mut inputs| {
        let apply =
            |inputs: &[Dual]| node.apply(inputs.iter().map(|own| own.value.clone()).collect());
        if read_by(&*node.op, &node.inputs).is_some() {
            return Ok(vec![Dual {
                value: apply(&inputs)?[0].clone(),
                tangent: inputs[0].tangent.clone(),
            }]);
        }
        inputs.iter_mut().filter(|own| own.value.is_opaque()).for_each(|own| own.tangent = None);
        if node.op.blocks_gradients() || inputs.iter().all(|own| own.tangent.is_none()) {
            return Ok(apply(&inputs)?.into_iter().map(Dual::constant).collect());
        }
        let mut duals = match node.op.downcast::<Control>() {
            Some(control) => through_control(control, &inputs, node.origin, || apply(&inputs))?,
            None => through_op(&node.op, node.origin, &inputs, &apply(&inputs)?),
        };
        duals.iter_mut().for_each(|own| own.tangent = own.tangent.take().map(|x| mask(node, x)));
        Ok(duals)
    })
}

/// The outputs of a branch or a loop, with their tangents. If those cannot be computed, they fail,
/// and the outputs are what `apply` gives.
pub(super) fn through_control(
    control: &Control,
    inputs: &[Dual],
    origin: Origin,
    apply: impl FnOnce() -> Result<Several<Tensor>>,
) -> Result<Vec<Dual>> {
    Origin::scope(Some(origin), || match control.with_tangents(inputs) {
        Ok(doubled) => doubled.apply(),
        Err(error) => {
            Ok(apply()?.into_iter().map(|value| without_tangent(value, &error)).collect())
        }
    })
}

/// The `outputs` that `op` gave for `inputs`, with their tangents. A tangent that cannot be computed
/// is a failed tensor, which is an error only for a target that depends on it.
pub(super) fn through_op(
    op: &OpRef,
    origin: Origin,
    inputs: &[Dual],
    outputs: &[Tensor],
) -> Vec<Dual> {
    let origin = origin.in_gradient_of(op.name());
    let tangents = |chosen: &[usize]| {
        let transposed = || Origin::scope(Some(origin), || transposed(op, inputs, outputs, chosen));
        // The ops of a rule are not those that an override is meant for.
        context::with_flag(|flags| &flags.is_overriding, false, transposed).map_err(|error| {
            error.at(op.name(), inputs.iter().map(|own| own.value.spec_unchecked()), origin)
        })
    };
    let mut duals: Vec<_> = outputs.iter().cloned().map(Dual::constant).collect();
    let all: Vec<_> =
        (0..outputs.len()).filter(|&own| outputs[own].dtype().is_differentiable()).collect();
    match tangents(&all) {
        Ok(found) => all.iter().zip(found).for_each(|(&place, found)| duals[place].tangent = found),
        // One output may have a derivative where another has none, as in a decomposition.
        Err(error) => all.iter().for_each(|&place| {
            let alone = if all.len() > 1 { tangents(&[place]) } else { Err(error.clone()) };
            duals[place] = match alone {
                Ok(mut found) => Dual { value: outputs[place].clone(), tangent: found.remove(0) },
                Err(error) => without_tangent(outputs[place].clone(), &error),
            };
        }),
    }
    duals
}

fn without_tangent(value: Tensor, error: &Error) -> Dual {
    let failed = || Tensor::failed(value.dtype(), error.clone());
    Dual { tangent: value.dtype().is_differentiable().then(failed), value }
}

/// The tangents of the `chosen` among `outputs`.
fn transposed(
    op: &OpRef,
    inputs: &[Dual],
    outputs: &[Tensor],
    chosen: &[usize],
) -> Result<Vec<Option<Tensor>>> {
    if chosen.is_empty() {
        return Ok(Vec::new());
    }
    let probes: Vec<_> =
        chosen.iter().map(|&place| probe(&outputs[place], op.is_built_in())).collect();
    let mut upstream = vec![None; outputs.len()];
    chosen.iter().zip(&probes).for_each(|(&place, probe)| upstream[place] = Some(probe.clone()));
    let tape = GradientTape::new().watch_accessed_variables(false);
    tape.watch(&probes);

    let values: Several<_> = inputs.iter().map(|own| Saved::Value(own.value.clone())).collect();
    let results: Several<_> = outputs.iter().cloned().map(Saved::Value).collect();
    let wanted: Several<_> = inputs.iter().map(|own| own.tangent.is_some()).collect();
    let backward = Backward { inputs: &values, outputs: &results, wanted: &wanted };
    let mut gradients =
        op.gradient(&backward, Upstream { gradients: &mut upstream, outputs: &results })?;
    backward.check(&mut gradients)?;

    let pairs = gradients
        .into_iter()
        .zip(inputs)
        .filter_map(|(pulled, own)| pulled.zip(own.tangent.clone()));
    let (pulled, tangents): (Vec<_>, Vec<_>) = pairs.unzip();
    // A rule that gives plain zeros has no transpose, but it does connect its input.
    let is_connected = !pulled.is_empty() && chosen.len() == 1;
    let found = tape.gradient_with(pulled, tangents, or_none(&probes))?.into_iter().zip(&probes);
    Ok(found
        .map(|(found, probe)| found.or_else(|| is_connected.then(|| zeros_like(probe))))
        .collect())
}

/// A gradient of `output` at which to transpose a rule. Any values will do for a linear one. They
/// are small, so that a rule that clips its gradient leaves them alone. For a user's rule they also
/// follow no pattern, so that one that inspects its gradient sees the general case.
pub(super) fn probe(output: &Tensor, is_built_in: bool) -> Tensor {
    const SIZE: f64 = 1.0 / 1024.0;

    let (shape, dtype) = (output.dynamic_shape(), output.dtype());
    if is_built_in {
        return fill(shape, like(SIZE, dtype));
    }
    let places = cast(iota(&product(&*shape)), DType::F32);
    reshape(cast(sin(places + 1) * SIZE, dtype), shape)
}
