//! Calling a body under tapes and accumulators. The call is one op, compiled forward and backward.

use std::fmt;
use std::sync::Arc;

use super::forward::{Dual, innermost_follower};
use super::recorder::{any_tape_follows, is_recording, note_access};
use super::residuals::Residuals;
use super::tangents::push_forward;
use crate::engine::control::marked;
use crate::engine::graph::trace::{is_tracing, isolated};
use crate::engine::graph::{Body, LruCache, Node, Parameter};
use crate::engine::op::{
    Backward, Gradients, Keep, Op, OpRef, Origin, Primitive, Purity, Several, StringUse, Upstream,
    enter,
};
use crate::engine::tensor::{Id, IdMap, IdSet};
use crate::{Result, Tensor, TensorSpec, Variable};

/// What a body keeps for its calls under tapes and accumulators.
pub(crate) struct Derived {
    /// The constants and the variables that it has captured, and that could be watched.
    captures: Vec<Tensor>,
    has_effects: bool,
    /// It is `None` if a gradient rule is a user's, which may need values and so cannot be traced.
    stages: Option<Vec<Stage>>,
    /// For each choice of the arguments and captures that have tangents, the body that takes those
    /// too, and which results have one.
    with_tangents: LruCache<Vec<bool>, Result<(Body, Vec<bool>)>>,
}

impl Body {
    /// Calls the body on values or on symbols, as the tapes and the accumulators should see it.
    pub(crate) fn call(&self, arguments: Vec<Tensor>) -> Result<Vec<Tensor>> {
        if is_tracing() || arguments.iter().any(|x| x.as_symbol().is_some()) {
            return self.replay(arguments);
        }
        if !is_recording() {
            return self.run(arguments);
        }
        let derived = self.derived.get_or_init(|| Box::new(Derived::of(self)));
        let inputs = [&arguments[..], &derived.captures].concat();
        if let Some((accumulator, duals)) = innermost_follower(&inputs) {
            // A tape's backward pass needs the tangents of what it has kept, so both see every op.
            let pushed = (!any_tape_follows(&inputs)).then(|| derived.with_tangents(self, &duals));
            let Some(pushed) = pushed.transpose()?.flatten() else {
                return self.replay(arguments);
            };
            let (body, has_tangent) = pushed.as_ref().as_ref().map_err(Clone::clone)?;
            let tangents = duals.into_iter().filter_map(|dual| dual.tangent);
            return accumulator.computing(&inputs, || {
                let mut results = body.call(arguments.into_iter().chain(tangents).collect())?;
                let mut tangents = results.split_off(has_tangent.len()).into_iter();
                let dual = |(value, &has): (_, &bool)| Dual {
                    value,
                    tangent: has.then(|| tangents.next()).flatten(),
                };
                Ok(results.into_iter().zip(has_tangent).map(dual).collect())
            });
        }
        if !any_tape_follows(&inputs) {
            drop(inputs);
            return self.run(arguments);
        }
        inputs.iter().filter_map(Variable::of_handle).for_each(note_access);
        // A variable that the body gives its first value cannot be read before the call.
        let is_ready = !derived.has_effects
            || inputs.iter().filter_map(Variable::of_handle).all(Variable::is_initialized);
        drop(inputs);
        let Some(stages) = derived.stages.as_ref().filter(|_| is_ready) else {
            return self.replay(arguments);
        };
        self.with_lineages(arguments, |arguments| {
            let mut values: IdMap<_> =
                self.parameters.iter().map(Tensor::id).zip(arguments).collect();
            let find = |values: &IdMap<Tensor>, tensors: &[Tensor]| {
                tensors.iter().map(|x| values.get(&x.id()).unwrap_or(x).clone()).collect()
            };
            for stage in stages {
                let results = stage.call(find(&values, &stage.inputs))?;
                values.extend(stage.body.results.iter().map(Tensor::id).zip(results));
            }
            Ok(find(&values, &self.results))
        })
    }
}

type Pushed = Arc<Result<(Body, Vec<bool>)>>;

impl Derived {
    fn of(body: &Body) -> Self {
        let has_users_rule = body.nodes.iter().any(|node| node.op.is_users());
        Self {
            captures: watchable_captures(body),
            has_effects: body.purity() == Purity::Changes,
            stages: (!has_users_rule).then(|| Stage::all(body)),
            with_tangents: LruCache::default(),
        }
    }

    /// `None` if the tangents cannot be traced. An error then belongs to the one that needs it.
    fn with_tangents(&self, body: &Body, inputs: &[Dual]) -> Result<Option<Pushed>> {
        let tangents = inputs.iter().filter_map(|dual| dual.tangent.as_ref());
        if self.stages.is_none() || tangents.clone().any(|tangent| tangent.check().is_err()) {
            return Ok(None);
        }
        let has_tangent: Vec<_> = inputs.iter().map(|dual| dual.tangent.is_some()).collect();
        let trace = || {
            let owners = marked(&[&body.parameters[..], &self.captures].concat(), &has_tangent);
            let spec = |owner: &Tensor| {
                Variable::of_handle(owner).map_or(owner.spec().cloned(), Variable::traced_spec)
            };
            let specs = owners.iter().map(spec).collect::<Result<Vec<_>>>()?;
            let parameters = body
                .parameters
                .iter()
                .map(Parameter::like)
                .chain(specs.into_iter().map(Parameter::Tensor));
            Body::trace(parameters, |mut values| {
                let tangents = values.split_off(body.parameters.len());
                let tangents: Vec<_> = owners.iter().map(Tensor::id).zip(tangents).collect();
                let results = push_forward(
                    body,
                    values.into_iter().map(Dual::constant).collect(),
                    &tangents,
                    &|_, tangent| tangent,
                )?;
                let has_tangent = results.iter().map(|dual| dual.tangent.is_some()).collect();
                let (values, tangents): (Vec<_>, Vec<_>) =
                    results.into_iter().map(|own| (own.value, own.tangent)).unzip();
                Ok((
                    values.into_iter().chain(tangents.into_iter().flatten()).collect(),
                    has_tangent,
                ))
            })
        };
        let pushed = self.with_tangents.get(&has_tangent, || Ok(isolated(trace)))?;
        Ok(pushed.is_ok().then_some(pushed))
    }
}

fn watchable_captures(body: &Body) -> Vec<Tensor> {
    let is_watchable = |x: &Tensor| x.has_value() && x.carries_gradient();
    body.captures().into_iter().filter(is_watchable).collect()
}

/// A run of a body's nodes. A stage ends after each result that another is computed from, so that a
/// tape can differentiate the second with respect to the first.
struct Stage {
    body: Body,
    /// The body's parameters, and then its watchable captures.
    inputs: Vec<Tensor>,
    /// The inputs that a gradient could reach.
    useful: IdSet,
    /// The op for each choice of the inputs that the tapes follow.
    calls: LruCache<Vec<bool>, Call>,
}

impl Stage {
    fn all(body: &Body) -> Vec<Self> {
        let (useful, results): (_, IdSet) =
            (body.ancestors(), body.results.iter().map(Tensor::id).collect());
        let is_useful = |node: &&Node| {
            !node.op.blocks_gradients() && node.outputs.iter().any(|x| useful.contains(&x.id()))
        };
        let read = body.nodes.iter().filter(is_useful).flat_map(|node| &*node.inputs);
        let read: IdSet = read.filter(|x| x.dtype().is_differentiable()).map(Tensor::id).collect();
        let is_last = |node: &Node| {
            node.outputs.iter().any(|x| results.contains(&x.id()) && read.contains(&x.id()))
        };

        let made = body.nodes.iter().flat_map(|node| &*node.outputs);
        let own: IdSet = body.parameters.iter().chain(made).map(Tensor::id).collect();
        let (mut stages, mut needed) = (Vec::new(), results.clone());
        for nodes in body.nodes.split_inclusive(is_last).rev() {
            let outputs = nodes.iter().flat_map(|node| &*node.outputs);
            let outputs = outputs.filter(|x| needed.contains(&x.id())).cloned().collect();
            let mut body = Body::with_effects(nodes, Vec::new(), outputs);
            body.parameters =
                body.captures().into_iter().filter(|x| own.contains(&x.id())).collect();
            needed.extend(body.parameters.iter().map(Tensor::id));
            let inputs = [body.parameters.clone(), watchable_captures(&body)].concat();
            stages.push(Self {
                useful: body.ancestors(),
                inputs,
                body,
                calls: LruCache::default(),
            });
        }
        stages.reverse();
        stages
    }

    fn call(&self, mut inputs: Vec<Tensor>) -> Result<Vec<Tensor>> {
        let is_source = |(own, input): (&Tensor, &Tensor)| {
            self.useful.contains(&own.id()) && any_tape_follows(std::slice::from_ref(input))
        };
        let sources: Vec<_> = self.inputs.iter().zip(&inputs).map(is_source).collect();
        let captures = inputs.split_off(self.body.parameters.len());
        if !sources.contains(&true) {
            return isolated(|| self.body.execute(inputs));
        }
        let call = self.calls.get(&sources, || Ok(Call::new(self, &sources)))?;

        let all = [&inputs[..], &captures].concat();
        let values = marked(&all, &sources)
            .into_iter()
            .map(|x| Variable::of_handle(&x).map_or(x.clone(), Variable::operand));
        // The tapes are to see only the values of the sources.
        inputs.iter_mut().filter(|x| !x.is_opaque()).for_each(Tensor::renew_id);
        inputs.extend(values);
        drop(all);
        let outputs =
            enter(&OpRef::Opaque(call.clone()), &mut inputs, Origin::caller())?.into_iter();
        Ok(outputs
            .take(call.results)
            .enumerate()
            .map(|(place, x)| call.as_seen(place, x))
            .collect())
    }
}

/// A call of a body. Its inputs are the arguments, which no tape follows, and then the value of each
/// source. Its outputs are the results and then the residuals.
pub(super) struct Call {
    forward: Body,
    sources: Vec<Id>,
    residuals: Residuals,
    /// How many of the outputs are the body's own results.
    results: usize,
    /// For each output, whether it depends on a source.
    is_active: Vec<bool>,
    purity: Purity,
    /// For each choice of outputs that have gradients and then of sources that are wanted, the
    /// backward body, and which sources it reaches. It takes the residuals and those gradients.
    backward: LruCache<Vec<bool>, (Body, Vec<bool>)>,
}

impl Call {
    fn new(stage: &Stage, sources: &[bool]) -> Self {
        // Each read would be a residual of its own, and the backward body could not tell that they
        // are one weight.
        let (body, sources) = (&stage.body.with_merged_reads(), marked(&stage.inputs, sources));
        let (nodes, residuals) = Residuals::of(body, &sources, &IdSet::default());
        let outputs: Vec<_> = body.results.iter().chain(residuals.tensors()).cloned().collect();
        let active = body.dependents_of(sources.iter().map(Tensor::id));
        Self {
            results: body.results.len(),
            is_active: outputs.iter().map(|output| active.contains(&output.id())).collect(),
            forward: Body::with_effects(&nodes, body.parameters.clone(), outputs),
            sources: sources.iter().map(Tensor::id).collect(),
            residuals,
            purity: body.purity(),
            backward: LruCache::default(),
        }
    }

    pub(super) fn body(&self) -> &Body {
        &self.forward
    }

    /// The `output` of this number, as a constant to the tapes if it depends on no source.
    fn as_seen(&self, number: usize, mut output: Tensor) -> Tensor {
        if !self.is_active[number] && !output.is_opaque() {
            output.renew_id();
        }
        output
    }

    fn trace_backward(&self, has_gradient: &[bool], wanted: &[bool]) -> Result<(Body, Vec<bool>)> {
        let (kept, seeded) =
            (&self.forward.results[self.results..], marked(&self.forward.results, has_gradient));
        Body::trace(kept.iter().chain(&seeded).map(Parameter::like), |mut kept| {
            let seeds =
                seeded.iter().map(Tensor::id).zip(kept.split_off(kept.len() - seeded.len()));
            let found = self.residuals.send_back(
                &self.forward,
                [],
                kept,
                seeds,
                &marked(&self.sources, wanted),
            )?;
            let is_reached = found.iter().map(Option::is_some).collect();
            Ok((found.into_iter().flatten().collect(), is_reached))
        })
    }
}

impl Op for Call {
    fn name(&self) -> &'static str {
        "Call"
    }

    fn infer(&self, _: &[Tensor]) -> Result<Several<TensorSpec>> {
        Ok(self.forward.results.iter().map(|result| result.spec_unchecked().clone()).collect())
    }

    fn run(&self, inputs: &mut [Tensor], _: &[TensorSpec]) -> Result<Several<Tensor>> {
        let mut arguments: Vec<_> = inputs.iter_mut().map(Tensor::take).collect();
        arguments.truncate(self.forward.parameters.len());
        isolated(|| self.forward.execute(arguments)).map(Several::from)
    }

    fn keeps(&self, _: usize) -> Keep {
        Keep::outputs_from(self.results)
    }

    fn gradient(&self, op: &Backward, dy: Upstream) -> Result<Gradients> {
        let (dy, first) = (dy.connected(), self.forward.parameters.len());
        let wanted = (first..op.input_count()).map(|input| op.wants(input));
        let key: Vec<_> = dy.iter().map(Option::is_some).chain(wanted).collect();
        let (has_gradient, wanted) = key.split_at(dy.len());
        let backward =
            self.backward.get(&key, || isolated(|| self.trace_backward(has_gradient, wanted)))?;

        let kept = (self.results..dy.len()).map(|output| self.as_seen(output, op.output(output)));
        let mut found =
            backward.0.call(kept.chain(dy.into_iter().flatten()).collect())?.into_iter();
        let mut is_reached = backward.1.iter();
        let gradient = |input| (op.wants(input) && *is_reached.next()?).then(|| found.next())?;
        Ok((0..op.input_count()).map(gradient).collect())
    }
}

impl Primitive for Call {
    fn use_of_strings(&self) -> StringUse {
        StringUse::Reads
    }

    fn runs_on_host(&self) -> bool {
        true
    }

    fn purity(&self) -> Purity {
        self.purity
    }
}

impl fmt::Debug for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Call")
    }
}
