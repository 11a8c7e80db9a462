//! A tape as a value in a graph, for the gradient of a branch or a loop. Which ops those run is
//! known only at run time.
//!
//! The op that leaves a trail gives it as its last output. The op's gradient is a [`Retrace`],
//! which runs the backward pass on the trail. A `Retrace` keeps recording while it does, and so
//! leaves a trail too. One op thus serves every order of derivative, uses the very values that the
//! forward run read and drew, and takes memory linear in the length of that run.

use std::fmt;
use std::sync::{Arc, Mutex, PoisonError};

use super::backward::BackwardPlan;
use super::log::Log;
use super::recorder::{Recorder, is_recording};
use crate::engine::context::Defer;
use crate::engine::control;
use crate::engine::error::error;
use crate::engine::graph::token;
use crate::engine::graph::trace::{is_tracing, isolated};
use crate::engine::op::{
    Backward, Gradients, Keep, Op, Primitive, Purity, Several, Upstream, apply_opaque_many,
};
use crate::engine::tensor::{Id, IdSet};
use crate::{Result, Tensor, TensorSpec, Variable};

/// The tape of what an op did, and which of its tensors stand for the op's inputs and outputs.
pub(crate) struct Trail {
    log: Arc<Mutex<Log>>,
    inputs: Vec<Option<Id>>,
    outputs: Vec<Id>,
}

impl Trail {
    /// The placeholder for a trail that nothing will read.
    pub(crate) fn none() -> Tensor {
        Tensor::opaque(())
    }

    /// What a tape must keep of an op whose trail follows `outputs` other outputs. The trail holds
    /// every value that the backward pass reads, so the op may overwrite its inputs.
    pub(crate) fn keeps(outputs: usize) -> Keep {
        Keep::INPUTS_WITHOUT_ELEMENTS | Keep::output(outputs)
    }

    /// Records `work`, and returns its results followed by the trail. The last of `inputs` stand
    /// for `variables`, and get the gradients of the reads of those variables inside `work`.
    pub(crate) fn record(
        mut inputs: Vec<Tensor>,
        variables: &[Variable],
        work: impl FnOnce(Vec<Tensor>) -> Result<Vec<Tensor>>,
    ) -> Result<Several<Tensor>> {
        let mut log = Log::default();
        let tensors = inputs.len() - variables.len();
        let mut ids: Vec<_> =
            inputs[..tensors].iter_mut().map(|input| watch_anew(&mut log, input)).collect();
        // Two arguments may turn out to be one variable, whose gradient counts once.
        let mut seen = IdSet::default();
        for variable in variables {
            log.watch_variable(variable);
            ids.push(seen.insert(variable.id()).then_some(variable.id()));
        }
        let results = recording(&mut log, true, || work(inputs))?;
        Ok(Self::after(results, Arc::new(Mutex::new(log)), ids))
    }

    fn after(
        results: Vec<Tensor>,
        log: Arc<Mutex<Log>>,
        inputs: Vec<Option<Id>>,
    ) -> Several<Tensor> {
        let trail = Self { log, inputs, outputs: results.iter().map(Tensor::id).collect() };
        results.into_iter().chain([Tensor::opaque(trail)]).collect()
    }

    /// The gradient rule of any op that leaves a trail. `purity` covers the gradient rules of all
    /// the ops on the trail.
    pub(crate) fn gradient(
        op: &Backward,
        dy: Upstream,
        purity: Purity,
        forward: ForwardOp,
    ) -> Result<Gradients> {
        let dy = dy.connected();
        let seeded: Vec<_> = (0..dy.len()).filter(|&output| dy[output].is_some()).collect();
        let wanted: Vec<_> = (0..op.input_count()).filter(|&input| op.wants(input)).collect();
        let inputs = (0..op.input_count()).map(|input| op.input(input));
        let inputs: Vec<_> =
            inputs.chain([op.output(dy.len() - 1)]).chain(dy.into_iter().flatten()).collect();

        // In a graph, it is the compiler that finds out whether the new trail is needed.
        let leaves_trail =
            is_recording() || is_tracing() || inputs.iter().any(|x| x.as_symbol().is_some());
        let retrace = Retrace { seeded, wanted, leaves_trail, purity, forward };
        let mut gradients = apply_opaque_many(retrace, inputs)?.into_iter();
        Ok((0..op.input_count())
            .map(|input| op.wants(input).then(|| gradients.next()).flatten())
            .collect())
    }
}

/// Gives `tensor` an identity of its own, and watches that if it can carry a gradient.
fn watch_anew(log: &mut Log, tensor: &mut Tensor) -> Option<Id> {
    tensor.dtype().is_differentiable().then(|| {
        tensor.renew_id();
        log.watch(tensor.id());
        tensor.id()
    })
}

/// Lends `log` to a tape while `work` runs.
fn recording<R>(log: &mut Log, is_on: bool, work: impl FnOnce() -> R) -> R {
    let recorder = Recorder::start(std::mem::take(log));
    recorder.watches_variables.set(false);
    recorder.pauses.set(usize::from(!is_on));
    let _return = Defer(|| {
        recorder.stop();
        *log = recorder.log.take();
    });
    work()
}

/// The backward pass over a trail. Its inputs are the forward op's inputs, the trail, and the
/// gradients of the `seeded` outputs. It gives the gradients of the `wanted` inputs, with zeros for
/// those that the run left unconnected.
#[derive(Clone)]
pub(crate) struct Retrace {
    seeded: Vec<usize>,
    wanted: Vec<usize>,
    leaves_trail: bool,
    purity: Purity,
    forward: ForwardOp,
}

/// The op that left a trail. A file cannot hold a trail, so an exported gradient runs this op
/// again.
#[derive(Clone)]
pub(crate) enum ForwardOp {
    Control(Arc<control::ControlPlan>),
    Retrace(Arc<Retrace>),
}

impl Retrace {
    /// How many of this op's `count` inputs are the forward op's. Only their specs are read.
    pub(crate) fn forward_inputs(&self, count: usize) -> usize {
        count - self.seeded.len() - 1
    }

    /// Computes the gradients without the trail, by running the forward op again.
    fn redo(&self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let (inputs, given) = inputs.split_at(inputs.len() - self.seeded.len());
        let (inputs, mut seeds) = (&inputs[..inputs.len() - 1], Vec::new());
        for (&output, seed) in self.seeded.iter().zip(given) {
            seeds.resize(output, None);
            seeds.push(Some(seed.clone()));
        }
        match &self.forward {
            ForwardOp::Control(plan) => plan.backward(inputs, &seeds, &self.wanted),
            ForwardOp::Retrace(earlier) => {
                pull_back_some(inputs, &self.wanted, seeds, |inputs| earlier.redo(inputs))
            }
        }
    }
}

/// As [`pull_back`](super::pull_back), for only the `wanted` inputs. Unconnected ones get zeros.
pub(crate) fn pull_back_some(
    inputs: &[Tensor],
    wanted: &[usize],
    seeds: Vec<Option<Tensor>>,
    function: impl FnOnce(&[Tensor]) -> Result<Vec<Tensor>>,
) -> Result<Vec<Tensor>> {
    let sources = || wanted.iter().map(|&input| inputs[input].clone());
    let gradients = super::pull_back(sources(), seeds.into(), |watched| {
        let mut inputs = inputs.to_vec();
        wanted.iter().zip(watched).for_each(|(&input, x)| inputs[input] = x.clone());
        function(&inputs)
    })?;
    let or_zeros = |(gradient, source): (Option<Tensor>, Tensor)| {
        gradient.unwrap_or_else(|| crate::zeros_like(source))
    };
    Ok(gradients.into_iter().zip(sources()).map(or_zeros).collect())
}

impl fmt::Debug for Retrace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Retrace").field("wanted", &self.wanted).finish_non_exhaustive()
    }
}

impl Op for Retrace {
    fn name(&self) -> &'static str {
        "Retrace"
    }

    fn infer(&self, inputs: &[Tensor]) -> Result<Several<TensorSpec>> {
        Ok(self
            .wanted
            .iter()
            .map(|&input| inputs[input].spec_unchecked().clone())
            .chain([Tensor::OPAQUE])
            .collect())
    }

    fn run(&self, inputs: &mut [Tensor], _: &[TensorSpec]) -> Result<Several<Tensor>> {
        let (inputs, seeds) = inputs.split_at_mut(inputs.len() - self.seeded.len());
        let trail = inputs.last().and_then(Tensor::as_opaque::<Trail>);
        let trail = trail.ok_or_else(|| error!(InvalidArgument, "the forward op left no trail"))?;
        let mut log = trail.log.lock().unwrap_or_else(PoisonError::into_inner);

        let mut seeds: Vec<_> = seeds.iter_mut().map(Tensor::take_elements).collect();
        let seed_ids: Vec<_> = seeds
            .iter_mut()
            .filter(|_| self.leaves_trail)
            .map(|seed| watch_anew(&mut log, seed))
            .collect();
        let seed =
            |(&output, seed): (&usize, Tensor)| Some((log.node(trail.outputs[output])?, seed));
        let (targets, seeds) = self.seeded.iter().zip(seeds).filter_map(seed).unzip();
        let sources: Vec<_> =
            self.wanted.iter().map(|&input| log.node(trail.inputs[input]?)).collect();

        let plan =
            BackwardPlan::new(&mut log, targets, sources.iter().flatten().copied().collect(), true);
        let gradients = isolated(|| -> Result<_> {
            let mut sums = recording(&mut log, self.leaves_trail, || plan.run(seeds))?.into_iter();
            let gradient = |(&input, source): (&usize, &Option<usize>)| {
                source
                    .and_then(|_| sums.next()?)
                    .unwrap_or_else(|| crate::zeros_like(&inputs[input]))
            };
            Ok(self.wanted.iter().zip(&sources).map(gradient).collect())
        })?;
        let ids = trail.inputs.iter().copied().chain([None]).chain(seed_ids).collect();
        Ok(Trail::after(gradients, trail.log.clone(), ids))
    }

    fn keeps(&self, _: usize) -> Keep {
        Trail::keeps(self.wanted.len())
    }

    fn gradient(&self, op: &Backward, dy: Upstream) -> Result<Gradients> {
        Trail::gradient(op, dy, self.purity, ForwardOp::Retrace(Arc::new(self.clone())))
    }
}

impl Primitive for Retrace {
    fn runs_on_host(&self) -> bool {
        true
    }

    fn purity(&self) -> Purity {
        self.purity
    }

    fn for_used_outputs(&self, used: &[bool]) -> Option<Arc<dyn Primitive>> {
        Some(Arc::new(Self { leaves_trail: used.last() == Some(&true), ..self.clone() }))
    }

    fn export(&self, inputs: &[Tensor], _: &[TensorSpec]) -> Result<Several<Tensor>> {
        Ok(self.redo(inputs)?.into_iter().chain([token().0]).collect())
    }
}
