//! Trading time for memory.

use super::pull_back;
use super::recorder::is_recording;
use super::reroute::Reroute;
use crate::engine::graph::trace::is_tracing;
use crate::engine::graph::{Body, Node, Parameter, Penalties, flatten, refill, with_effects};
use crate::engine::op::{OpRef, Origin, Purity, Upstream, apply_built_in};
use crate::engine::ops::PassOn;
use crate::{Result, Tensor, Traceable, stop_gradient};

/// Gives `function(inputs)`, and has tapes compute its intermediate values again in the backward
/// pass, in place of keeping them.
///
/// The closure is traced, so it cannot read its tensors' values. It may capture tensors and
/// variables. The second run uses the values that the first one read and the random numbers that it
/// drew, and repeats no assignment. If a branch or a loop inside reads a variable or has an effect,
/// or if a float passes between [ranks](crate::distribute), nothing is recomputed.
///
/// ```
/// # use tapeflow::{self as tf, GradientTape, Variable};
/// let w = Variable::new(2.0)?;
/// let tape = GradientTape::new();
/// let y = tf::recompute_grad(tf::constant(3.0), |x| Ok(tf::square(x * &w)))?;
///
/// assert_eq!(tape.gradient(&y, &w)?.scalar::<f64>()?, 36.0);
/// # Ok::<(), tf::Error>(())
/// ```
#[track_caller]
pub fn recompute_grad<I, O>(inputs: I, function: impl FnOnce(I) -> Result<O>) -> Result<O>
where
    I: Traceable<Values = I>,
    O: Traceable<Values = O>,
{
    if !is_tracing() && !is_recording() {
        return function(inputs);
    }
    let (origin, mut arguments) = (Origin::caller().within(NAME), flatten(&inputs));
    let parameters = arguments
        .iter()
        .map(|x| Ok(Parameter::Tensor(x.spec()?.clone())))
        .collect::<Result<Vec<_>>>()?;
    let (body, (structure, penalties)) =
        Body::trace(parameters, |tensors| Penalties::find(|| function(refill(&inputs, tensors))))?;
    let captures = body.captures();
    arguments.extend_from_slice(&captures);
    let mut outputs = with_effects(|| {
        Origin::scope(Some(origin), || run_twice(body.with_extra_parameters(&captures), arguments))
    })?;
    penalties.pass_on(&mut outputs);
    Ok(refill(&structure, outputs))
}

const NAME: &str = "RecomputeGrad";

fn is_pure(node: &Node) -> bool {
    node.op.purity() == Purity::Pure
}

fn carries_gradient(tensor: &Tensor) -> bool {
    tensor.dtype().is_differentiable()
}

fn run_twice(body: Body, mut arguments: Vec<Tensor>) -> Result<Vec<Tensor>> {
    // A gradient cannot pass through an op that must not run again.
    let is_in_the_way = |node: &Node| {
        !is_pure(node) && !node.op.blocks_gradients() && node.outputs.iter().any(carries_gradient)
    };
    if body.nodes.iter().any(is_in_the_way) {
        return body.replay(arguments);
    }

    // The second run is the pure ops alone, with the results of the others as further arguments.
    let pure: Vec<_> = body.nodes.iter().filter(|node| is_pure(node)).cloned().collect();
    let second = Body::with_effects(&pure, body.parameters.clone(), body.results.clone());
    let remembered = second.captures();
    let second = second.with_extra_parameters(&remembered);

    let hidden =
        arguments.iter().map(|x| if carries_gradient(x) { stop_gradient(x) } else { x.clone() });
    let mut outputs = first_run(&body, remembered).replay(hidden.collect())?;
    arguments.extend(outputs.drain(body.results.len()..));

    let rule = move |kept: Vec<Tensor>, dy: Upstream| {
        let gradients = pull_back(kept, dy.connected(), |kept| {
            // Without the barrier, the compiler would merge this run with the first.
            second.replay(
                kept.iter()
                    .map(|x| {
                        if carries_gradient(x) {
                            apply_built_in(PassOn::Barrier, x.clone())
                        } else {
                            x.clone()
                        }
                    })
                    .collect(),
            )
        })?;
        Ok(gradients.into_iter().collect())
    };
    let groups = [outputs, arguments.clone(), Vec::new(), arguments];
    Ok(Reroute::apply(NAME, groups, Box::new(rule))?.into_iter().collect())
}

/// `body`, with `remembered` as further results, and with a `stop_gradient` after each op that is
/// not pure, such as a read of a variable.
fn first_run(body: &Body, mut remembered: Vec<Tensor>) -> Body {
    let mut nodes = Vec::new();
    for node in &body.nodes {
        nodes.push(node.clone());
        let place = nodes.len() - 1;
        for (index, output) in node
            .outputs
            .iter()
            .enumerate()
            .filter(|(_, output)| !is_pure(node) && carries_gradient(output))
        {
            nodes[place].outputs[index].renew_id();
            let read = nodes[place].outputs[index].clone();
            remembered
                .iter_mut()
                .filter(|other| other.id() == output.id())
                .for_each(|other| *other = read.clone());
            nodes.push(Node::new(
                OpRef::Static(&PassOn::StopGradient),
                node.origin,
                read.into(),
                output.clone().into(),
            ));
        }
    }
    Body::with_effects(&nodes, body.parameters.clone(), [&body.results[..], &remembered].concat())
}
