//! The tape, as users hold it.

use std::fmt;
use std::marker::PhantomData;
use std::rc::Rc;

use super::backward::BackwardPlan;
use super::clock::{self, Time};
use super::log::Log;
use super::recorder::Recorder;
use super::records::Node;
use super::sources::{Answers, Unconnected};
use crate::engine::error::ensure;
use crate::engine::nest::{Leaf, leaves, slots};
use crate::engine::op::{Gradients, try_compose};
use crate::engine::ops::require::require_shape;
use crate::{Nest, Result, Sources, Tensor, Variable};

/// Records ops, so that it can differentiate them.
///
/// A tape records on its own thread from the moment it is made. It watches each trainable variable
/// that is read, and whatever is passed to [`watch`](Self::watch). A plain tape answers once; a
/// [`persistent`](GradientTape::persistent) one answers many times. Asking for a gradient is an
/// error if another thread has meanwhile computed a part of the target from a source.
///
/// An outer tape records the backward pass of an inner one, which gives derivatives of any order:
///
/// ```
/// use tapeflow::{self as tf, GradientTape, Variable};
///
/// let x = Variable::new(2.0)?;
///
/// let outer = GradientTape::new();
/// let inner = GradientTape::new();
/// let y = &x * &x * &x;
/// let slope = inner.gradient(&y, &x)?;
/// let curvature = outer.gradient(&slope, &x)?;
///
/// assert_eq!((slope.scalar::<f64>()?, curvature.scalar::<f64>()?), (12.0, 12.0));
/// # Ok::<(), tf::Error>(())
/// ```
///
/// Asking a plain tape twice does not compile:
///
/// ```compile_fail,E0382
/// # let x = tapeflow::Variable::new(2.0).unwrap();
/// let tape = tapeflow::GradientTape::new();
/// let y = &x * &x;
/// let first = tape.gradient(&y, &x);
/// let second = tape.gradient(&y, &x);
/// ```
///
/// Nor does sending a tape to another thread, whose ops it could not see:
///
/// ```compile_fail,E0277
/// let tape = tapeflow::GradientTape::new();
/// std::thread::spawn(move || tape.reset());
/// ```
#[must_use = "a tape records only while it lives"]
pub struct GradientTape<Kind = Plain> {
    pub(super) recorder: Rc<Recorder>,
    _kind: PhantomData<Kind>,
}

/// Marks a [`GradientTape`] that answers once.
#[derive(Debug)]
pub enum Plain {}

/// Marks a [`GradientTape`] that answers any number of times.
#[derive(Debug)]
pub enum Persistent {}

impl GradientTape<Plain> {
    /// Starts a tape that answers once.
    #[expect(
        clippy::new_without_default,
        reason = "making a tape has an effect: it starts to record"
    )]
    pub fn new() -> Self {
        Self::start()
    }

    /// The gradient of the sum of all elements of `targets`, with respect to each of `sources`.
    ///
    /// A source that no gradient reaches is an error, unless it is wrapped in
    /// [`or_none`](crate::or_none) or [`or_zeros`](crate::or_zeros).
    #[track_caller]
    pub fn gradient<S: Sources>(self, targets: impl Nest, sources: S) -> Result<S::Gradients> {
        self.answer(&leaves(&targets), None, &sources, false)
    }

    /// As [`gradient`](Self::gradient), with each target's elements weighted by an output gradient
    /// of its shape and dtype. `None` stands for ones.
    #[track_caller]
    pub fn gradient_with<S: Sources>(
        self,
        targets: impl Nest,
        output_gradients: impl Nest,
        sources: S,
    ) -> Result<S::Gradients> {
        self.answer(&leaves(&targets), Some(&slots(&output_gradients)), &sources, false)
    }
}

impl GradientTape<Persistent> {
    /// Starts a tape that answers any number of times. Until it is [stopped](Self::stop), it
    /// records its own backward passes too, and so can differentiate its own answers.
    pub fn persistent() -> Self {
        Self::start()
    }

    /// As a plain tape's `gradient`, keeping the tape.
    #[track_caller]
    pub fn gradient<S: Sources>(&self, targets: impl Nest, sources: S) -> Result<S::Gradients> {
        self.answer(&leaves(&targets), None, &sources, true)
    }

    /// As a plain tape's `gradient_with`, keeping the tape.
    #[track_caller]
    pub fn gradient_with<S: Sources>(
        &self,
        targets: impl Nest,
        output_gradients: impl Nest,
        sources: S,
    ) -> Result<S::Gradients> {
        self.answer(&leaves(&targets), Some(&slots(&output_gradients)), &sources, true)
    }
}

impl<Kind> GradientTape<Kind> {
    fn start() -> Self {
        Self { recorder: Recorder::start(Log::new(), None), _kind: PhantomData }
    }

    /// Sets whether reading a trainable variable watches it. By default it does.
    pub fn watch_accessed_variables(self, watch: bool) -> Self {
        self.recorder.watches_variables.set(watch);
        self
    }

    /// Records from now on what is computed from these tensors and variables.
    #[track_caller]
    pub fn watch(&self, values: impl Nest) {
        self.note_if_out_of_sight();
        let mut log = self.recorder.log.borrow_mut();
        for leaf in leaves(&values) {
            match leaf {
                Leaf::Variable(variable) => _ = log.watch_variable(variable),
                Leaf::Tensor(tensor) => match tensor.check() {
                    Ok(()) if tensor.dtype().is_differentiable() => {
                        log.watch(tensor.id());
                        tensor.marks().follow();
                    }
                    Ok(()) => {}
                    Err(error) => _ = log.bad_watch.get_or_insert(error),
                },
            }
        }
    }

    /// The variables that are watched, in the order of their creation.
    pub fn watched_variables(&self) -> Vec<Variable> {
        let mut variables = self.recorder.log.borrow().variables.clone();
        variables.sort_by_key(Variable::id);
        variables
    }

    /// Pauses this tape, and no other, until the guard is dropped. What is computed meanwhile is a
    /// constant to this tape.
    #[track_caller]
    pub fn stop_recording(&self) -> Paused {
        self.note_if_out_of_sight();
        let mut gaps = self.recorder.gaps.borrow_mut();
        gaps.push(clock::tick()..Time::MAX);
        let mut paused = Paused::new(&self.recorder);
        paused.gap = Some(gaps.len() - 1);
        paused
    }

    /// Stops recording for good. What was recorded can still be differentiated.
    pub fn stop(&self) {
        self.recorder.stop();
    }

    /// Forgets every op and every watch.
    pub fn reset(&self) {
        self.recorder.reset();
    }

    /// Saves the error for the gradient to report, since the calling method cannot return one.
    #[track_caller]
    fn note_if_out_of_sight(&self) {
        if let Err(error) = self.recorder.check_in_sight() {
            self.recorder.log.borrow_mut().bad_watch.get_or_insert(error.here("GradientTape"));
        }
    }

    #[track_caller]
    fn answer<S: Sources>(
        &self,
        targets: &[Leaf],
        output_gradients: Option<&[Option<Leaf>]>,
        sources: &S,
        persist: bool,
    ) -> Result<S::Gradients> {
        if !persist {
            self.stop();
        }
        try_compose("Gradient", [], |[]| {
            self.recorder.check_in_sight()?;
            let seeds = seeds(targets, output_gradients)?;
            sources.collect(&mut Answers::new(differentiate(
                &self.recorder,
                seeds,
                &leaves(sources),
                persist,
            )?))
        })
    }
}

/// Each target that can carry a gradient, with the output gradient that it starts from.
fn seeds<'a>(
    targets: &[Leaf<'a>],
    given: Option<&[Option<Leaf>]>,
) -> Result<Vec<(Leaf<'a>, Tensor)>> {
    let (count, given_count) = (targets.len(), given.map_or(targets.len(), <[_]>::len));
    ensure!(
        count == given_count,
        InvalidArgument,
        "there are {given_count} output gradients for {count} targets"
    );
    let mut seeds = Vec::new();
    for (index, &target) in targets.iter().enumerate() {
        let value = target.peek();
        let spec = value.spec()?;
        let checked = |seed: Tensor| {
            spec.check_fit(seed.spec()?, format_args!("output gradient {index}"))?;
            require_shape(seed, &value.dynamic_shape(), "an output gradient")
        };
        let seed = given.and_then(|given| given[index]).map(Leaf::read).map(checked).transpose()?;
        if spec.dtype.is_differentiable() {
            seeds.push((target, seed.unwrap_or_else(|| crate::ones_like(&value))));
        }
    }
    Ok(seeds)
}

/// For each of `sources`, its gradient or why it has none.
pub(super) fn differentiate(
    recorder: &Recorder,
    seeds: Vec<(Leaf, Tensor)>,
    sources: &[Leaf],
    persist: bool,
) -> Result<Vec<Result<Tensor, Unconnected>>> {
    let targets: Vec<_> = seeds.iter().map(|&(target, _)| target).collect();
    recorder.check_complete(&targets, sources)?;
    let mut log = recorder.log.borrow_mut();
    for source in sources {
        if let Leaf::Tensor(tensor) = source {
            tensor.check()?;
        }
    }

    // A target that the tape never saw can still be its own source.
    let (mut target_nodes, mut seen, mut unseen) = (Vec::new(), Vec::new(), Vec::new());
    for (target, seed) in seeds {
        match log.node(target.id()) {
            Some(node) => {
                target_nodes.push(node);
                seen.push(seed);
            }
            None => unseen.push((target.id(), seed)),
        }
    }
    let watches_variables = recorder.watches_variables.get();
    let places: Vec<_> =
        sources.iter().map(|&source| locate(&log, source, watches_variables)).collect();
    let mut source_nodes = Vec::with_capacity(places.len());
    source_nodes.extend(places.iter().flatten());
    let plan = BackwardPlan::new(&mut log, target_nodes, source_nodes, persist);
    drop(log);

    let mut sums = plan.run(seen)?.into_iter();
    let answer = |(source, place): (&Leaf, Result<Node, Unconnected>)| match place {
        Ok(_) => sums.next().flatten().ok_or(Unconnected::OffThePath),
        Err(reason) => {
            let own_seeds = unseen.iter().filter(|(id, _)| *id == source.id());
            own_seeds.map(|(_, seed)| seed.clone()).reduce(crate::add).ok_or(reason)
        }
    };
    let answers: Vec<_> = sources.iter().zip(places).map(answer).collect();
    answers.iter().flatten().try_for_each(Tensor::check)?;
    Ok(answers)
}

fn locate(log: &Log, source: Leaf, watches_variables: bool) -> Result<Node, Unconnected> {
    match (log.node(source.id()), source) {
        _ if !source.dtype().is_differentiable() => Err(Unconnected::NotDifferentiable),
        (Some(node), _) => Ok(node),
        (None, Leaf::Variable(variable)) if variable.is_frozen() => Err(Unconnected::Frozen),
        (None, Leaf::Variable(variable)) if !variable.trainable() => Err(Unconnected::NotTrainable),
        (None, Leaf::Variable(_)) if watches_variables => Err(Unconnected::NotRead),
        (None, _) => Err(Unconnected::NotWatched),
    }
}

impl<Kind> Drop for GradientTape<Kind> {
    fn drop(&mut self) {
        self.stop();
        // A guard may outlive the tape, and must not keep its records alive.
        self.reset();
    }
}

impl<Kind> fmt::Debug for GradientTape<Kind> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ops = self.recorder.log.borrow().records.ops.len();
        f.debug_struct("GradientTape").field("ops", &ops).finish_non_exhaustive()
    }
}

/// The guard of [`GradientTape::stop_recording`].
#[must_use = "the tape records again as soon as this is dropped"]
pub struct Paused {
    recorder: Rc<Recorder>,
    /// The index of this pause in the recorder's `gaps`, if the user asked for it.
    gap: Option<usize>,
}

impl Paused {
    pub(super) fn new(recorder: &Rc<Recorder>) -> Self {
        recorder.pauses.set(recorder.pauses.get() + 1);
        Self { recorder: recorder.clone(), gap: None }
    }
}

impl Drop for Paused {
    fn drop(&mut self) {
        self.recorder.pauses.set(self.recorder.pauses.get() - 1);
        if let Some(gap) = self.gap {
            self.recorder.gaps.borrow_mut()[gap].end = clock::tick();
        }
    }
}

impl fmt::Debug for Paused {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Paused")
    }
}

/// Runs `function` on `inputs` and sends `upstream` back through it. A fused op's rule uses this to
/// differentiate its definition in ordinary ops.
pub(crate) fn pull_back(
    inputs: impl IntoIterator<Item = Tensor>,
    upstream: Gradients,
    function: impl FnOnce(&[Tensor]) -> Result<Vec<Tensor>>,
) -> Result<Gradients> {
    pull_back_boxed(&mut inputs.into_iter(), upstream, Box::new(function))
}

type Definition<'a> = Box<dyn FnOnce(&[Tensor]) -> Result<Vec<Tensor>> + 'a>;

/// Not generic, so that it is compiled once and not for each rule.
fn pull_back_boxed(
    inputs: &mut dyn Iterator<Item = Tensor>,
    upstream: Gradients,
    function: Definition,
) -> Result<Gradients> {
    // Fresh identities keep the gradients apart when one tensor is passed twice.
    let inputs: Vec<_> = inputs.map(crate::identity).collect();
    let tape = GradientTape::new().watch_accessed_variables(false);
    tape.watch(&inputs);
    let outputs = function(&inputs)?.into_iter().zip(upstream);
    let (targets, seeds): (Vec<_>, Vec<_>) =
        outputs.filter_map(|(output, seed)| Some((output, seed?))).unzip();
    Ok(tape.gradient_with(targets, seeds, crate::or_none(&inputs))?.into())
}

/// As [`pull_back`], for only the `wanted` inputs. Unconnected ones get zeros.
pub(crate) fn pull_back_some(
    inputs: &[Tensor],
    wanted: &[usize],
    seeds: Vec<Option<Tensor>>,
    function: impl FnOnce(&[Tensor]) -> Result<Vec<Tensor>>,
) -> Result<Vec<Tensor>> {
    let sources = || wanted.iter().map(|&input| inputs[input].clone());
    let gradients = pull_back(sources(), seeds.into(), |watched| {
        let mut inputs = inputs.to_vec();
        wanted.iter().zip(watched).for_each(|(&input, x)| inputs[input] = x.clone());
        function(&inputs)
    })?;
    let or_zeros = |(gradient, source): (Option<Tensor>, Tensor)| {
        gradient.unwrap_or_else(|| crate::zeros_like(source))
    };
    Ok(gradients.into_iter().zip(sources()).map(or_zeros).collect())
}

/// Applies to `dy` the transpose of `linear`, a linear function of a tensor of `shape`.
pub(crate) fn transposed(
    shape: crate::DynamicShape,
    dy: &Tensor,
    linear: impl FnOnce(&Tensor) -> Result<Tensor>,
) -> Result<Tensor> {
    let zeros = crate::zeros(shape, dy.dtype());
    let gradients =
        pull_back([zeros.clone()], Some(dy.clone()).into(), |x| Ok(vec![linear(&x[0])?]))?;
    Ok(gradients[0].clone().unwrap_or(zeros))
}
