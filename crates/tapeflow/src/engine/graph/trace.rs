//! Graphs under construction, and the thread's stack of the traces that are under way.

use std::any::Any;
use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, Weak};

use super::Node;
use crate::engine::autodiff::{ThreadWatch, without_recording};
use crate::engine::context::{self, Defer};
use crate::engine::error::{ensure, error};
use crate::engine::op::{OpRef, Origin, Purity, Several, evaluate, inferred};
use crate::engine::ops::PassOn;
use crate::{Result, Tensor, TensorSpec, Variable};

/// A growing list of ops.
#[derive(Default)]
pub(crate) struct Trace {
    /// Whether this is a user's [`Graph`](super::Graph), whose ops have names and run only if
    /// fetched.
    pub(crate) is_graph: bool,
    /// The file that the graph started from.
    pub(crate) imported: OnceLock<Box<dyn GraphFile>>,
    contents: Mutex<Contents>,
}

/// What a graph asks of the file that it was imported from. The importer implements this.
pub(crate) trait GraphFile: Any + Send + Sync {
    /// The tensor called `name`, if the file has its node.
    fn tensor(&self, name: &str) -> Option<Tensor>;

    /// The token that stands for running the node called `name`, if the file has it.
    fn operation(&self, name: &str) -> Option<Tensor>;

    /// The values of `fetches`, or `None` if a fetched or a `fed` tensor is not from the file.
    fn run(
        &self,
        fed: &[Tensor],
        values: &[Tensor],
        fetches: &[Tensor],
    ) -> Option<Result<Vec<Tensor>>>;
}

#[derive(Default, Clone)]
pub(crate) struct Contents {
    pub(crate) nodes: Vec<Node>,
    pub(super) names: Names,
    /// The graph's variables, each with the result of the op that initializes it.
    pub(crate) variables: Vec<(Variable, Option<Tensor>)>,
    variable_names: Names,
    /// The nodes that each [`group`](crate::group) added, whose effects keep their order.
    pub(crate) groups: Vec<Range<usize>>,
}

impl Contents {
    /// `wanted`, with a suffix if a variable in `scope` has that name.
    pub(crate) fn claim_for_variable(&mut self, scope: &str, wanted: &str) -> String {
        let name = self.variable_names.claim(&format!("{scope}{wanted}"), self.variables.len());
        name[scope.len()..].to_owned()
    }
}

/// The names that are taken. Each maps to the index of its owner, and to the last suffix that was
/// tried on it.
#[derive(Default, Clone)]
pub(super) struct Names(HashMap<Arc<str>, (usize, usize)>);

impl Names {
    /// Gives the owner at `place` the name `wanted`, with a suffix if that is taken.
    fn claim(&mut self, wanted: &str, place: usize) -> Arc<str> {
        let mut name = Arc::<str>::from(wanted);
        while self.0.contains_key(&name)
            && let Some((_, suffix)) = self.0.get_mut(wanted)
        {
            *suffix += 1;
            name = format!("{wanted}_{suffix}").into();
        }
        self.0.insert(name.clone(), (place, 0));
        name
    }

    pub(super) fn place_of(&self, name: &str) -> Option<usize> {
        self.0.get(name).map(|&(place, _)| place)
    }
}

/// What a symbolic tensor has in place of a value.
pub(crate) struct Symbol {
    pub(crate) trace: Weak<Trace>,
    /// The value, if it is a few integers or flags that are known already, for shape rules to read.
    pub(crate) hint: Option<Tensor>,
}

/// One thread's work on a trace.
pub(crate) struct Frame {
    pub(super) trace: Arc<Trace>,
    /// The name scopes, each followed by a slash.
    pub(super) scope: String,
    /// The name of the next op, in place of its kind.
    pub(super) next_name: Option<String>,
    /// What each new op must run after.
    pub(super) after: Vec<Tensor>,
    /// One output of each op with an effect, while effects are being gathered.
    pub(super) effects: Option<Vec<Tensor>>,
    /// Whether each new read or effect must run after the last of `effects`.
    pub(super) chains_effects: bool,
    other_threads: ThreadWatch,
}

impl Frame {
    /// What a new op must run after.
    fn dependencies(&self, purity: Purity) -> Vec<Tensor> {
        let chained =
            self.effects.as_ref().filter(|_| self.chains_effects && purity != Purity::Pure);
        self.after.iter().chain(chained.and_then(|effects| effects.last())).cloned().collect()
    }
}

#[inline]
pub(crate) fn is_tracing() -> bool {
    context::flag(|flags| &flags.is_tracing)
}

fn frames<R: Default>(visit: impl FnOnce(&mut Vec<Frame>) -> R) -> R {
    context::stacks(|stacks| visit(&mut stacks.traces.borrow_mut()))
}

fn change_frames<R: Default>(change: impl FnOnce(&mut Vec<Frame>) -> R) -> R {
    frames(|frames| {
        let result = change(frames);
        context::flags(|flags| flags.is_tracing.set(!frames.is_empty()));
        result
    })
}

pub(super) fn with_frame<R>(visit: impl FnOnce(&mut Frame) -> R) -> Option<R> {
    is_tracing().then(|| frames(|frames| frames.last_mut().map(visit))).flatten()
}

/// Whether ops are being added to a user's [`Graph`](super::Graph).
pub(crate) fn is_building_graph() -> bool {
    with_frame(|frame| frame.trace.is_graph) == Some(true)
}

/// The trace that ops are being added to.
pub(crate) fn current() -> Option<Arc<Trace>> {
    with_frame(|frame| frame.trace.clone())
}

/// All the traces that are under way, the outermost first.
pub(crate) fn under_way() -> Vec<Arc<Trace>> {
    frames(|frames| frames.iter().map(|frame| frame.trace.clone()).collect())
}

/// Runs `body`. If no trace is under way and `tensors` belong to a graph, its ops are added to that
/// graph.
pub(crate) fn within_graph_of<R>(tensors: &[Tensor], body: impl FnOnce() -> R) -> R {
    match graph_of(tensors) {
        Ok(Some(graph)) if !is_tracing() => graph.enter(body),
        _ => body(),
    }
}

/// The name scopes that are open, each followed by a slash.
pub(crate) fn scope() -> String {
    with_frame(|frame| frame.scope.clone()).unwrap_or_default()
}

/// Runs `body` eagerly and unseen by any tape, whatever is going on around it.
pub(crate) fn isolated<R>(body: impl FnOnce() -> R) -> R {
    fn suspend() -> impl Sized {
        let mut outer = change_frames(std::mem::take);
        Defer(move || change_frames(|frames| *frames = std::mem::take(&mut outer)))
    }
    let _restore = suspend();
    without_recording(body)
}

/// The [`Graph`](super::Graph) that the first symbolic tensor among `tensors` belongs to, or `None`
/// if none is symbolic.
pub(crate) fn graph_of(tensors: &[Tensor]) -> Result<Option<Arc<Trace>>> {
    let Some(symbol) = tensors.iter().find_map(Tensor::as_symbol) else { return Ok(None) };
    symbol.trace.upgrade().filter(|trace| trace.is_graph).map(Some).ok_or_else(escaped)
}

fn escaped() -> crate::Error {
    error!(
        InvalidArgument,
        "a symbolic tensor is used outside the function, branch, loop or graph that made it; \
         return it from there, and use the result"
    )
}

impl Trace {
    pub(super) fn new_graph() -> Arc<Self> {
        Arc::new(Self { is_graph: true, ..Self::default() })
    }

    pub(crate) fn contents(&self) -> MutexGuard<'_, Contents> {
        self.contents.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A tensor of this trace that no op makes.
    pub(crate) fn symbol(self: &Arc<Self>, spec: TensorSpec) -> Tensor {
        Tensor::symbolic(spec, Symbol { trace: Arc::downgrade(self), hint: None })
    }

    /// Runs `body` with its ops added to this trace.
    pub(crate) fn enter<R>(self: &Arc<Self>, body: impl FnOnce() -> R) -> R {
        let _leave = self.push_frame();
        body()
    }

    /// Dropping the result pops the frame.
    fn push_frame(self: &Arc<Self>) -> impl Sized {
        let frame = Frame {
            trace: self.clone(),
            scope: String::new(),
            next_name: None,
            after: Vec::new(),
            effects: None,
            chains_effects: false,
            other_threads: ThreadWatch::start(),
        };
        change_frames(|frames| frames.push(frame));
        Defer(|| drop(change_frames(Vec::pop)))
    }
}

/// Fails if one of `tensors` has failed, or is symbolic and not of a trace that is under way.
pub(crate) fn check_visible<'a>(tensors: impl IntoIterator<Item = &'a Tensor>) -> Result<()> {
    let is_visible = |symbol: &Symbol| {
        frames(|frames| {
            frames.iter().any(|frame| Arc::as_ptr(&frame.trace) == symbol.trace.as_ptr())
        })
    };
    tensors.into_iter().try_for_each(|tensor| {
        if tensor.as_symbol().is_none_or(is_visible) { tensor.check() } else { Err(escaped()) }
    })
}

/// Fails if another thread has computed one of `tensors` from a variable since the outermost trace
/// started.
pub(super) fn check_own_work(tensors: &[Tensor]) -> Result<()> {
    let check =
        |outermost: &Frame| tensors.iter().try_for_each(|x| outermost.other_threads.check(x));
    frames(|frames| frames.first().map(check)).unwrap_or(Ok(()))
}

/// Adds an op to the current trace, and gives its symbolic outputs.
pub(crate) fn add(op: &OpRef, inputs: &[Tensor], origin: Origin) -> Result<Several<Tensor>> {
    let after = with_frame(|frame| frame.dependencies(op.purity())).unwrap_or_default();
    check_visible(inputs.iter().chain(&after))?;
    if !op.blocks_gradients() {
        check_own_work(inputs)?;
    }
    let specs = inferred(&**op, inputs)?;
    let has_effects = op.purity() == Purity::Changes;
    ensure!(
        !specs.is_empty() || !has_effects,
        InvalidArgument,
        "an op with an effect needs an output to be traced"
    );
    let mut hints = hints(op, inputs, &specs).into_iter().flatten();

    let outputs = with_frame(|frame| {
        let symbol = |spec| {
            Tensor::symbolic(
                spec,
                Symbol { trace: Arc::downgrade(&frame.trace), hint: hints.next() },
            )
        };
        let outputs: Several<Tensor> = specs.into_iter().map(symbol).collect();
        if let Some(effects) = frame.effects.as_mut().filter(|_| has_effects) {
            effects.push(outputs[0].clone());
        }
        let (mut contents, name) = (frame.trace.contents(), frame.next_name.take());
        let name = frame.trace.is_graph.then(|| {
            let (own, place) = (name.as_deref().unwrap_or(op.name()), contents.nodes.len());
            contents.names.claim(&format!("{}{own}", frame.scope), place)
        });
        let inputs = inputs.iter().cloned().collect();
        contents.nodes.push(Node {
            name,
            after,
            ..Node::new(op.clone(), origin, inputs, outputs.clone())
        });
        outputs
    });
    outputs.ok_or_else(escaped)
}

/// Evaluates an op on small tensors of integers or flags while tracing, since shapes are made of
/// those.
fn hints(op: &OpRef, inputs: &[Tensor], specs: &[TensorSpec]) -> Option<Several<Tensor>> {
    let is_shape = |spec: &TensorSpec| {
        (spec.dtype.is_integer() || spec.dtype == crate::DType::Bool)
            && spec.shape.len().is_some_and(|len| len <= 64)
    };
    let is_hidden = op.downcast() == Some(&PassOn::AtRunTime);
    if is_hidden || !op.is_pure_built_in() || !specs.iter().all(is_shape) {
        return None;
    }
    let known = |input: &Tensor| {
        input.known_value().filter(|value| is_shape(value.spec_unchecked())).cloned()
    };
    evaluate(&**op, &mut inputs.iter().map(known).collect::<Option<Vec<_>>>()?).ok()
}
