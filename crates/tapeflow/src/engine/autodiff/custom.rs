//! Replacing the derivative of a piece of a program.

use super::capture::CaptureWatch;
use super::reroute::{Reroute, Rule};
use crate::engine::context;
use crate::engine::error::ensure;
use crate::engine::graph::{Body, Node, Parameter, flatten, refill, trace};
use crate::engine::nest::{Leaf, leaves, rebuild, slots};
use crate::engine::op::Origin;
use crate::engine::tensor::IdSet;
use crate::engine::variable::read_by;
use crate::{Nest, Result, Tensor};

const NAME: &str = "CustomGradient";

/// Runs `forward` on `inputs`, and has tapes differentiate it with the function that it returns.
///
/// `forward` receives `inputs` with each variable read, and returns its outputs and a backward
/// function. The backward function maps the outputs' gradients to one gradient, or `None`, for each
/// input. Higher derivatives differentiate the backward function, with whatever it has captured.
///
/// Whatever needs a gradient must be among `inputs`. It is an error if the outputs depend on any
/// other watched tensor or variable, since its gradient would be lost.
///
/// ```
/// use tapeflow::{self as tf, Tensor};
///
/// // Rounds on the way forward, and lets the gradient straight through.
/// fn quantize(x: &Tensor) -> tf::Result<Tensor> {
///     tf::custom_gradient(x, |x| Ok((tf::round(x), |dy: Tensor| Ok(dy))))
/// }
///
/// let x = tf::Variable::new(2.4)?;
/// let tape = tf::GradientTape::new();
/// let y = tf::square(quantize(&x.value())?);
///
/// assert_eq!(tape.gradient(&y, &x)?.scalar::<f64>()?, 4.0);
/// # Ok::<(), tf::Error>(())
/// ```
#[track_caller]
pub fn custom_gradient<I, O, B, G>(
    inputs: I,
    forward: impl FnOnce(I::Of<Tensor>) -> Result<(O, B)>,
) -> Result<O>
where
    I: Nest,
    O: Nest<Of<Tensor> = O> + Send + Sync + 'static,
    B: Fn(O) -> Result<G> + Send + Sync + 'static,
    G: Nest,
{
    let mut values = Vec::new();
    for leaf in leaves(&inputs) {
        values.push(leaf.read());
    }
    let watch = CaptureWatch::new(&values);
    let trace = trace::current().map(|trace| (trace.clone(), trace.contents().nodes.len()));

    let (outputs, backward) = forward(rebuild(&inputs, values.iter().cloned()))?;

    let mut results: Vec<Tensor> = leaves(&outputs).into_iter().map(Leaf::read).collect();
    if let Err(error) = watch.check(&results) {
        return Err(error.here(NAME));
    }

    results.iter_mut().for_each(|result| result.forget_uses_of(&values));

    // Only the structure is kept, so that the tape does not hold the outputs.
    let structure = outputs.map_leaves(&mut |_| crate::constant(false));
    let backward = move |dy: Vec<Tensor>| {
        let gradients = Origin::scope(None, || backward(rebuild(&structure, dy)))?;
        Ok(slots(&gradients).into_iter().map(|slot| slot.map(Leaf::read)).collect())
    };
    let (barred, kept, rule): (_, _, Box<Rule>) = match trace {
        None => (Vec::new(), Vec::new(), Box::new(move |_, dy| backward(dy.all()))),
        Some((trace, first_node)) => {
            let barred =
                captured_in_graph(&trace.contents().nodes[first_node..], &values, &results);
            let (kept, rule) = traced_rule(&results, backward);
            (barred, kept, rule)
        }
    };
    Ok(rebuild(&outputs, Reroute::apply(NAME, [results, values, barred, kept], rule)?))
}

/// Traces a backward function now, since the symbolic tensors that it has captured will mean
/// nothing later. Returns those tensors and the rule. If tracing fails, the rule reports the error
/// when the gradient is asked for.
fn traced_rule(
    outputs: &[Tensor],
    backward: impl FnOnce(Vec<Tensor>) -> Result<Vec<Option<Tensor>>>,
) -> (Vec<Tensor>, Box<Rule>) {
    /// A backward function may call the function whose gradient it defines, and without a limit it
    /// would be traced for ever.
    const MAX_DEPTH: usize = 5;
    let parameters =
        outputs.iter().map(|output| Parameter::Tensor(output.spec_unchecked().clone()));
    let depth = context::flag(|flags| &flags.gradient_depth);
    let traced = Body::trace(parameters, |dy| {
        ensure!(
            depth < MAX_DEPTH,
            NoGradient,
            "a graph holds custom gradients of custom gradients only {MAX_DEPTH} deep"
        );
        context::with_flag(|flags| &flags.gradient_depth, depth + 1, || backward(dy))
            .map(|gradients| (flatten(&gradients), gradients))
    });
    let kept = traced.as_ref().map_or(Vec::new(), |(body, _)| body.captures());
    let traced = traced.map(|(body, structure)| (body.with_extra_parameters(&kept), structure));
    let rule: Box<Rule> = Box::new(move |kept, dy| {
        let (body, structure) = traced.as_ref().map_err(Clone::clone)?;
        Ok(refill(structure, body.replay([dy.all(), kept].concat())?))
    });
    (kept, rule)
}

/// The tensors and reads of variables, other than `inputs`, that a gradient of `outputs` would
/// reach through `nodes`. While tracing, it is not yet known whether a tape will watch them.
fn captured_in_graph(nodes: &[Node], inputs: &[Tensor], outputs: &[Tensor]) -> Vec<Tensor> {
    let mut seen: IdSet = inputs.iter().map(Tensor::id).collect();
    let mut fresh = |tensors: &[Tensor]| {
        let fresh = tensors.iter().filter(|x| x.dtype().is_differentiable() && seen.insert(x.id()));
        fresh.map(|x| (x.id(), x.clone())).collect::<Vec<_>>()
    };
    let mut open: std::collections::BTreeMap<_, _> = fresh(outputs).into_iter().collect();
    for node in nodes.iter().rev().filter(|node| read_by(&*node.op, &node.inputs).is_none()) {
        let closed = node.outputs.iter().filter_map(|output| open.remove(&output.id())).count();
        if closed > 0 && !node.op.blocks_gradients() {
            open.extend(fresh(&node.inputs));
        }
    }
    open.into_values().collect()
}
