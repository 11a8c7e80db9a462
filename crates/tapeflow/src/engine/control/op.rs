//! The op that runs a traced branch or loop.
//!
//! Which ops run, and how often, is known only at run time. So when its gradient is needed, the op
//! runs its bodies under a tape of its own. It gives that tape, its trail, as a last output for the
//! gradient to read.

use std::fmt;
use std::sync::Arc;

use crate::engine::autodiff::{ForwardOp, Trail};
use crate::engine::context::check_deadline;
use crate::engine::graph::trace::isolated;
use crate::engine::graph::{Body, Node, require_group, token};
use crate::engine::op::StringUse;
use crate::engine::op::{
    Backward, Gradients, Keep, Op, Primitive, Purity, Several, Upstream, apply_opaque_many,
};
use crate::engine::tensor::IdSet;
use crate::engine::variable::read_by;
use crate::{DType, Result, Tensor, TensorSpec, Variable};

#[derive(Debug, Clone, Copy)]
pub(super) enum Flow {
    /// Takes a selector, and has a body for each branch.
    Branch,
    /// Takes this many loop variables. Its bodies are the condition and the step. The step gives
    /// the next loop variables, and then any values to be stacked over the iterations.
    Loop(usize),
}

/// A traced branch or loop. Its inputs are the selector or the loop variables, the captures of all
/// its bodies, and a read of each variable that they read. The reads give tapes somewhere to send
/// the variables' gradients.
#[derive(Clone)]
pub(crate) struct Control {
    plan: Arc<ControlPlan>,
    leaves_trail: bool,
}

pub(crate) struct ControlPlan {
    pub(super) flow: Flow,
    pub(super) bodies: Vec<Body>,
    pub(super) purity: Purity,
    /// The places among the inputs of the handles of the variables that are read.
    pub(super) read_handles: Vec<usize>,
    pub(super) outputs: Vec<TensorSpec>,
    /// The place among the inputs of a loop's number of iterations, if it has that beforehand.
    pub(super) trip_count: Option<usize>,
}

type Call = fn(&Body, Vec<Tensor>) -> Result<Vec<Tensor>>;

impl Control {
    pub(super) fn apply(
        flow: Flow,
        mut inputs: Vec<Tensor>,
        bodies: Vec<Body>,
        outputs: Vec<TensorSpec>,
        trip_count: Option<&Tensor>,
    ) -> Result<Vec<Tensor>> {
        let mut seen = IdSet::default();
        let captures: Vec<_> = bodies
            .iter()
            .flat_map(Body::captures)
            .filter(|capture| seen.insert(capture.id()))
            .collect();
        let reads = bodies
            .iter()
            .flat_map(|body| &body.nodes)
            .filter_map(|node| read_by(&*node.op, &node.inputs));
        let read: IdSet = reads
            .filter(|variable| variable.dtype().is_differentiable())
            .map(|variable| variable.handle().id())
            .collect();

        let read_handles: Vec<_> =
            (0..captures.len()).filter(|&i| read.contains(&captures[i].id())).collect();
        let values = read_handles
            .iter()
            .filter_map(|&i| Variable::of_handle(&captures[i]))
            .map(Variable::value);
        let first_capture = inputs.len();
        inputs.extend(captures.iter().cloned().chain(values));
        let read_handles = read_handles.iter().map(|place| first_capture + place).collect();

        let purity = bodies.iter().map(Body::purity).max().unwrap_or(Purity::Pure);
        if purity == Purity::Changes && outputs.is_empty() {
            require_group()?;
        }
        let bodies = bodies.into_iter().map(|body| body.with_extra_parameters(&captures)).collect();
        let count = outputs.len();
        let trip_count = trip_count.and_then(|own| inputs.iter().position(|x| x.id() == own.id()));
        let plan =
            Arc::new(ControlPlan { flow, bodies, purity, read_handles, outputs, trip_count });
        Ok(apply_opaque_many(Self { plan, leaves_trail: true }, inputs)?
            .into_iter()
            .take(count)
            .collect())
    }

    pub(crate) fn bodies(&self) -> &[Body] {
        &self.plan.bodies
    }

    /// Runs the bodies op by op, so that the active tapes record them. No trail is needed then.
    pub(crate) fn unroll(&self, inputs: &mut [Tensor]) -> Result<Several<Tensor>> {
        let results = self.plan.perform(taken(inputs), Body::unroll)?;
        Ok(results.into_iter().chain([Trail::none()]).collect())
    }
}

fn taken(inputs: &mut [Tensor]) -> Vec<Tensor> {
    inputs.iter_mut().map(Tensor::take_elements).collect()
}

impl ControlPlan {
    /// The purity of the backward pass. A gradient rule that a user wrote may read and update
    /// variables.
    fn purity_of_rules(&self) -> Purity {
        let of_node = |node: &Node| match node.op.downcast::<Control>() {
            Some(inner) => inner.plan.purity_of_rules(),
            None if node.op.is_built_in() || node.op.blocks_gradients() => Purity::Pure,
            None => Purity::Changes,
        };
        self.bodies.iter().flat_map(|body| &body.nodes).map(of_node).max().unwrap_or(Purity::Pure)
    }

    /// Takes the inputs by value, so that a body can write to them in place.
    fn perform(&self, mut inputs: Vec<Tensor>, call: Call) -> Result<Vec<Tensor>> {
        inputs.truncate(inputs.len() - self.read_handles.len());
        let Flow::Loop(carried) = self.flow else {
            let chosen = super::branch::choose(&inputs.remove(0), self.bodies.len())?;
            return call(&self.bodies[chosen], inputs);
        };
        let (captures, mut state) = (&inputs.split_off(carried)[..], inputs);
        let mut collected = vec![Vec::new(); self.outputs.len() - carried];
        for iteration in 0.. {
            if !call(&self.bodies[0], [&state, captures].concat())?[0].scalar()? {
                break;
            }
            check_deadline()?;
            state.extend_from_slice(captures);
            state = call(&self.bodies[1], state).map_err(|error| error.in_iteration(iteration))?;
            collected
                .iter_mut()
                .zip(state.drain(carried..))
                .for_each(|(list, value)| list.push(value));
        }
        if collected.first().is_some_and(Vec::is_empty) {
            for spec in &self.bodies[1].result_specs(&[&state, captures].concat())?[carried..] {
                let sizes = spec.shape.iter().map(Option::unwrap_or_default);
                state.push(crate::zeros(
                    [0].into_iter().chain(sizes).collect::<Vec<_>>(),
                    spec.dtype,
                ));
            }
        } else {
            state.extend(collected.into_iter().map(|list| crate::stack(list, 0)));
        }
        Ok(state)
    }
}

impl Op for Control {
    fn name(&self) -> &'static str {
        if let Flow::Branch = self.plan.flow { "Case" } else { "While" }
    }

    fn infer(&self, _: &[Tensor]) -> Result<Several<TensorSpec>> {
        Ok(self.plan.outputs.iter().cloned().chain([Tensor::OPAQUE]).collect())
    }

    fn run(&self, inputs: &mut [Tensor], _: &[TensorSpec]) -> Result<Several<Tensor>> {
        let (plan, inputs) = (&self.plan, taken(inputs));
        isolated(|| {
            let can_carry_gradients =
                plan.outputs.iter().map(TensorSpec::dtype).any(DType::is_differentiable);
            if !(self.leaves_trail && can_carry_gradients) {
                return Ok(plan
                    .perform(inputs, Body::run)?
                    .into_iter()
                    .chain([Trail::none()])
                    .collect());
            }
            let variables: Vec<_> = plan
                .read_handles
                .iter()
                .filter_map(|&place| Variable::of_handle(&inputs[place]).cloned())
                .collect();
            Trail::record(inputs, &variables, |inputs| plan.perform(inputs, Body::unroll))
        })
    }

    fn keeps(&self, _: usize) -> Keep {
        Trail::keeps(self.plan.outputs.len())
    }

    fn gradient(&self, op: &Backward, dy: Upstream) -> Result<Gradients> {
        Trail::gradient(op, dy, self.plan.purity_of_rules(), ForwardOp::Control(self.plan.clone()))
    }
}

impl Primitive for Control {
    fn use_of_strings(&self) -> StringUse {
        StringUse::Reads
    }

    fn runs_on_host(&self) -> bool {
        true
    }

    fn purity(&self) -> Purity {
        self.plan.purity
    }

    fn for_used_outputs(&self, used: &[bool]) -> Option<Arc<dyn Primitive>> {
        Some(Arc::new(Self { leaves_trail: used.last() == Some(&true), ..self.clone() }))
    }

    fn export(&self, inputs: &[Tensor], _: &[TensorSpec]) -> Result<Several<Tensor>> {
        Ok(self.plan.export(inputs)?.into_iter().chain([token().0]).collect())
    }
}

impl fmt::Debug for Control {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Control").field(&self.plan.flow).finish()
    }
}
