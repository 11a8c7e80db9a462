//! A part of a file's graph, as a function of tensors.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::call::Interpreter;
use super::interpreter;
use super::library::Library;
use super::network::{Network, Port};
use super::plan::Plan;
use super::planner::Planner;
use super::surprise::is_surprise;
use super::value::Value;
use crate::engine::autodiff::is_overriding;
use crate::engine::error::{bail, error};
use crate::engine::graph::trace::{is_tracing, within_graph_of};
use crate::engine::graph::{Body, LruCache, Parameter, runs_eagerly, token, with_effects};
use crate::engine::op::Purity;
use crate::engine::profiler::note_untraced;
use crate::engine::tensor::owned_specs;
use crate::{Error, ErrorKind, Result, Tensor, TensorSpec};

/// A function or a part of a graph. Its arguments are the caller's tensors, followed by the `bound`
/// values.
pub(crate) struct Callable {
    library: Arc<Library>,
    source: Source,
    bound: Vec<Value>,
    /// The unsupported ops that it needs, each with the name of a node that uses it.
    missing: BTreeMap<String, String>,
    /// For each list of specs, its trace, or why it cannot be traced.
    traces: LruCache<Vec<TensorSpec>, Result<Body>>,
}

enum Source {
    Function(String),
    Plan(Plan),
}

impl Callable {
    pub(crate) fn of_function(
        library: &Arc<Library>,
        name: &str,
        bound: Vec<Value>,
    ) -> Result<Self> {
        let missing = library.missing_ops(&library.function(name)?.plan)?;
        Ok(Self {
            library: library.clone(),
            source: Source::Function(name.to_owned()),
            bound,
            missing,
            traces: LruCache::default(),
        })
    }

    /// Takes the values of `feeds`, of which `bound` are the last, and gives those of `fetches`.
    pub(crate) fn of_graph(
        library: &Arc<Library>,
        network: &Network,
        feeds: &[Port],
        bound: Vec<Value>,
        fetches: &[Port],
    ) -> Result<Self> {
        let plan = Planner::plan(network, feeds, fetches)?;
        let missing = library.missing_ops(&plan)?;
        // A missing feed is reported now, before the run can have any effect.
        if let Some(unfed) = plan
            .vertices()
            .iter()
            .find(|vertex| vertex.def.op == "Placeholder" && missing.is_empty())
        {
            bail!(InvalidArgument, "the placeholder {:?} needs a value", unfed.def.name);
        }
        Ok(Self {
            library: library.clone(),
            source: Source::Plan(plan),
            bound,
            missing,
            traces: LruCache::default(),
        })
    }

    /// Adds the unsupported ops of `function` to this callable's. That function makes one of the
    /// bound values.
    pub(crate) fn needs(&mut self, function: &str) -> Result<()> {
        self.missing.extend(self.library.missing_ops(&self.library.function(function)?.plan)?);
        Ok(())
    }

    pub(crate) fn missing_ops(&self) -> impl Iterator<Item = &str> {
        self.missing.keys().map(String::as_str)
    }

    /// Fails, with every op that is missing, unless none is.
    pub(crate) fn check(&self) -> Result<()> {
        if self.missing.is_empty() {
            return Ok(());
        }
        let ops: Vec<_> = self.missing_ops().map(|op| op.escape_debug().to_string()).collect();
        let nodes: String = ops
            .iter()
            .zip(self.missing.values())
            .map(|(op, node)| format!("\n  {op} is the op of the node {node:?}"))
            .collect();
        Err(error!(
            Unsupported,
            "unsupported op{} {}{nodes}",
            if ops.len() > 1 { "s" } else { "" },
            ops.join(", ")
        ))
    }

    /// Runs node by node, or adds to the trace that is under way.
    pub(crate) fn values(&self, arguments: Vec<Tensor>) -> Result<Vec<Value>> {
        self.check()?;
        let arguments =
            arguments.into_iter().map(Value::from).chain(self.bound.iter().cloned()).collect();
        match &self.source {
            Source::Function(name) => self.library.call(name, arguments),
            Source::Plan(plan) => interpreter::run(plan, &self.library, arguments),
        }
    }

    pub(super) fn interpret(&self, arguments: Vec<Tensor>) -> Result<Vec<Tensor>> {
        let tensor = |value: &Value| {
            let tensor = if let Value::Done(_) = value { token().0 } else { value.tensor() };
            tensor.check().map(|()| tensor)
        };
        self.values(arguments)?.iter().map(tensor).collect()
    }

    /// Runs compiled, unless a trace must see the ops, or they cannot be traced.
    pub(crate) fn call(&self, arguments: Vec<Tensor>) -> Result<Vec<Tensor>> {
        let specs: Vec<_> = owned_specs(&arguments)?;
        let symbolic = arguments.iter().find(|x| !x.has_value()).cloned();
        if is_tracing() || symbolic.is_some() || is_overriding() || runs_eagerly() {
            return within_graph_of(symbolic.as_slice(), || {
                with_effects(|| self.interpret(arguments))
            });
        }
        let traced = self.traces.get(&specs, || match self.trace(&specs) {
            Err(error) if is_transient(&error) => Err(error),
            lasting => Ok(lasting),
        });
        let obstacle = match traced.as_deref() {
            Ok(Ok(body)) if body.purity() == Purity::Changes => return body.call(arguments),
            // With no effects to repeat, a call that the trace does not fit may start again.
            Ok(Ok(body)) => match body.call(arguments.clone()) {
                Err(error) if is_surprise(&error) => error,
                results => return results,
            },
            Err(error) if error.kind() == ErrorKind::DeadlineExceeded => return Err(error.clone()),
            Ok(Err(error)) | Err(error) => error.clone(),
        };
        note_untraced(&obstacle);
        self.interpret(arguments)
    }

    /// A trace needs every rank and axis beforehand, and every branch to be sound, even one that is
    /// never taken. So a call that cannot be traced may still run node by node.
    fn trace(&self, specs: &[TensorSpec]) -> Result<Body> {
        let parameters = specs.iter().cloned().map(Parameter::Tensor);
        Ok(Body::trace(parameters, |arguments| Ok((self.interpret(arguments)?, ())))?.0)
    }
}

/// Whether a trace that failed with `error` might succeed at the next call.
fn is_transient(error: &Error) -> bool {
    use ErrorKind::*;
    matches!(error.kind(), DeadlineExceeded | TooLarge | Uninitialized | Io | Device)
}
