//! Traced functions.

use std::cell::Cell;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::lru::LruCache;
use super::penalties::{Penalties, are_penalties_wanted};
use super::retracing::{Form, Retracing};
use super::trace::{is_tracing, within_graph_of};
use super::{Argument, Body, Parameter, Takes, Traceable, flatten, layout, refill, with_effects};
use crate::engine::autodiff::is_overriding;
use crate::engine::context::{self, Settings};
use crate::engine::error::ensure;
use crate::engine::op::Origin;
use crate::engine::tensor::owned_specs;
use crate::engine::variable::{Aliases, Freezes};
use crate::{Result, Tensor, TensorSpec, Variable, identity};

/// Whether ops run as they are called, as opposed to being added to a graph.
pub fn executing_eagerly() -> bool {
    !is_tracing()
}

/// Runs `body` with every [`Function`] on this thread calling its closure instead of its graph, so
/// that values can be printed.
pub fn run_functions_eagerly<R>(body: impl FnOnce() -> R) -> R {
    context::with_settings(Settings { runs_eagerly: true, ..context::settings() }, body)
}

pub(crate) fn runs_eagerly() -> bool {
    context::settings().runs_eagerly
}

/// Makes a function that traces `body` into a graph, and from then on runs the graph.
///
/// The closure runs once for each structure, dtype and shape of its argument, on symbolic tensors
/// that have no values. Host values and tensors that it captures are fixed then; variables are
/// read and updated at each call, in program order. Ops whose results go unused are dropped, errors
/// and all. Variables in the argument share a trace with others of the same dtype, shape and
/// trainability, unless one is passed twice, or is both passed and captured. The closure runs again
/// if a variable whose training mattered to it has been [frozen](crate::Module::set_trainable) or
/// thawed.
///
/// The closure takes its argument by value, and [`call`](Function::call) takes references too.
///
/// ```
/// use tapeflow::{self as tf, GradientTape, Tensor, Variable};
///
/// let w = Variable::new(0.0f32)?;
/// let step = tf::function(|goal: Tensor| {
///     let tape = GradientTape::new();
///     let loss = tf::square(&w - goal);
///     w.assign_sub(tape.gradient(&loss, &w)? * 0.25)?;
///     Ok(loss)
/// });
///
/// let goal = tf::constant(4.0f32);
/// assert_eq!(step.call(&goal)?.scalar::<f32>()?, 16.0);
/// assert_eq!(step.call(&goal)?.scalar::<f32>()?, 4.0);
/// assert_eq!(step.trace_count(), 1);
/// # Ok::<(), tf::Error>(())
/// ```
#[track_caller]
pub fn function<'a, A: Traceable, R: Traceable>(
    body: impl Fn(A) -> Result<R> + Send + Sync + 'a,
) -> Function<'a, A, R> {
    Function {
        closure: Box::new(body),
        signature: None,
        traces: LruCache::default(),
        trace_count: AtomicUsize::new(0),
        retracing: Retracing::of_caller(),
    }
}

/// What [`function`] makes. Threads may call one at once. It keeps the 64 traces that it used last.
pub struct Function<'a, A, R: Traceable> {
    closure: Box<dyn Fn(A) -> Result<R> + Send + Sync + 'a>,
    signature: Option<Vec<TensorSpec>>,
    /// All traces have the same key, so that two threads never trace the closure at once.
    traces: LruCache<(), Traced<R::Values>>,
    trace_count: AtomicUsize,
    retracing: Retracing,
}

struct Traced<R> {
    form: Form,
    aliases: Aliases,
    freezes: Freezes,
    /// Takes the arguments, and then `symbolic_captures`.
    body: Body,
    /// If the closure adds to a loss, the body that gives those terms too.
    penalized: Option<(Body, Penalties)>,
    /// Tensors of an enclosing trace.
    symbolic_captures: Vec<Tensor>,
    result: R,
}

impl<A: Traceable, R: Traceable> Function<'_, A, R> {
    /// Has one trace serve all arguments that fit `specs`, and refuses others. There is a spec for
    /// each tensor of the argument, in order; variables have none.
    #[must_use]
    pub fn input_signature(self, specs: impl IntoIterator<Item = TensorSpec>) -> Self {
        Self { signature: Some(specs.into_iter().collect()), ..self }
    }

    /// For a function that the library makes, and whose user can give it no signature: what a note
    /// on retracing calls it, and what the note advises.
    pub(crate) fn noted_as(mut self, subject: &'static str, cure: &'static str) -> Self {
        self.retracing.reword(subject, cure);
        self
    }

    /// How many times the closure has been traced.
    pub fn trace_count(&self) -> usize {
        self.trace_count.load(Ordering::Relaxed)
    }

    /// Calls the function on what its closure takes. A variable in the result is returned as its
    /// value.
    ///
    /// A tensor, a variable, a struct or a tuple may be lent, as in `f.call((&x, &y))`. No element
    /// is copied either way, but only what is given by value can have its memory reused.
    #[track_caller]
    pub fn call<B: Argument<A>>(&self, argument: B) -> Result<R::Values>
    where
        A: Takes<B>,
    {
        let (origin, argument) = (Origin::caller(), argument.into_argument());
        let tensors = flatten(&argument);
        let symbolic = tensors.iter().find(|x| x.as_symbol().is_some()).cloned();
        within_graph_of(symbolic.as_slice(), || self.dispatch(argument, tensors))
            .map_err(|error| error.at("Function", [], origin))
    }

    /// The graph that `argument` would run, as text.
    pub fn listing<B: Argument<A>>(&self, argument: B) -> Result<String>
    where
        A: Takes<B>,
    {
        self.inspect(argument.into_argument(), Body::to_string)
    }

    pub(crate) fn inspect<T>(&self, argument: A, look: impl FnOnce(&Body) -> T) -> Result<T> {
        let tensors = flatten(&argument);
        Ok(look(&self.trace_for(&argument, &tensors, self.specs(&tensors)?)?.body))
    }

    fn dispatch(&self, argument: A, mut tensors: Vec<Tensor>) -> Result<R::Values> {
        let specs = self.specs(&tensors)?;
        // An override must reach the ops of this call, and not stay in a trace for later ones.
        if runs_eagerly() || is_overriding() {
            let mut structure = None;
            let results = with_effects(|| {
                // As in a trace, give each argument its own identity, so that tapes tell it from
                // other uses of the same tensor.
                let apart = |x: Tensor| if x.dtype().is_differentiable() { identity(x) } else { x };
                let argument = refill(&argument, tensors.into_iter().map(apart));
                Ok(flatten(structure.insert((self.closure)(argument)?.into_values())))
            })?;
            results.iter().try_for_each(Tensor::check)?;
            return Ok(refill(&structure.expect("the closure has returned"), results));
        }
        let traced = self.trace_for(&argument, &tensors, specs)?;
        drop(argument);
        tensors.extend_from_slice(&traced.symbolic_captures);

        let is_symbolic = is_tracing() || tensors.iter().any(|tensor| tensor.as_symbol().is_some());
        if is_symbolic {
            traced.aliases.tell_caller(&tensors);
            traced.freezes.tell_caller();
        }
        let penalized = traced.penalized.as_ref().filter(|_| are_penalties_wanted());
        let body = penalized.map_or(&traced.body, |(body, _)| body);
        let mut results = if is_symbolic {
            within_graph_of(&traced.symbolic_captures, || with_effects(|| body.replay(tensors)))?
        } else {
            self.retracing.check_compilations(body, &tensors);
            body.call(tensors)?
        };
        penalized.iter().for_each(|(_, penalties)| penalties.pass_on(&mut results));
        Ok(refill(&traced.result, results))
    }

    /// The specs to trace with: one for each of `tensors` that is not a variable's handle.
    fn specs(&self, tensors: &[Tensor]) -> Result<Vec<TensorSpec>> {
        let tensors = tensors.iter().filter(|tensor| Variable::of_handle(tensor).is_none());
        let specs: Vec<_> = owned_specs(tensors)?;
        let Some(signature) = &self.signature else { return Ok(specs) };
        let (declared, given) = (signature.len(), specs.len());
        ensure!(
            declared == given,
            InvalidArgument,
            "the signature has {declared} tensors, and the argument {given}"
        );
        for (index, (declared, given)) in signature.iter().zip(&specs).enumerate() {
            declared.check_fit(given, format_args!("tensor {index} of the argument"))?;
        }
        Ok(signature.clone())
    }

    fn trace_for(
        &self,
        argument: &A,
        tensors: &[Tensor],
        specs: Vec<TensorSpec>,
    ) -> Result<Arc<Traced<R::Values>>> {
        let (form, is_stale) = (Form { layout: layout(argument), specs }, Cell::new(false));
        let fits = |traced: &Traced<_>| {
            let is_alike = traced.form == form && traced.aliases.hold_for(tensors);
            is_stale.set(is_stale.get() || is_alike);
            is_alike && traced.freezes.hold()
        };
        self.retracing.count_use();
        self.traces.get_where(&(), fits, || {
            let traced = self.trace(argument, tensors, form.clone())?;
            // Freezing is done on purpose, and a call inside another trace is paid for only once.
            if !is_stale.get() && !is_tracing() {
                self.retracing.count_trace(&form);
            }
            Ok(traced)
        })
    }

    fn trace(&self, argument: &A, tensors: &[Tensor], form: Form) -> Result<Traced<R::Values>> {
        let mut remaining = form.specs.iter().cloned();
        let parameter = |tensor| match Variable::of_handle(tensor) {
            Some(variable) => variable
                .stand_in()
                .map(|stand_in| Some(Parameter::Variable(stand_in.handle())))
                .transpose(),
            None => remaining.next().map(|spec| Ok(Parameter::Tensor(spec))),
        };
        let parameters = tensors.iter().filter_map(parameter).collect::<Result<Vec<_>>>()?;
        self.trace_count.fetch_add(1, Ordering::Relaxed);
        let (body, (result, aliases, freezes, penalties)) = Body::trace(parameters, |tensors| {
            let call = || Origin::scope(None, || (self.closure)(refill(argument, tensors.clone())));
            let call = || Penalties::find(|| call().map(R::into_values));
            let ((found, freezes), aliases) = Aliases::find(&tensors, || Freezes::find(call));
            let (results, (result, penalties)) = found?;
            Ok((results, (result, aliases, freezes, penalties)))
        })?;

        let mut symbolic_captures = body.captures();
        symbolic_captures.retain(|capture| capture.as_symbol().is_some());
        let (mut body, mut penalized) = (body.with_extra_parameters(&symbolic_captures), None);
        if !penalties.is_empty() {
            let own = body.results[..body.results.len() - penalties.count].to_vec();
            let plain = Body::with_effects(&body.nodes, body.parameters.clone(), own);
            penalized = Some((std::mem::replace(&mut body, plain), penalties));
        }
        Ok(Traced { form, aliases, freezes, body, penalized, symbolic_captures, result })
    }
}

impl<A: Traceable, R: Traceable> fmt::Debug for Function<'_, A, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Function").field("trace_count", &self.trace_count()).finish_non_exhaustive()
    }
}
