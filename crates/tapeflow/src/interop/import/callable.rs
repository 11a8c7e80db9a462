//! A part of a file's graph, as a function of tensors.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::library::Library;
use super::network::{Network, Port};
use super::plan::Plan;
use super::planner::Planner;
use super::value::Value;
use crate::autodiff::{is_overriding, is_recording};
use crate::deadline::check_deadline;
use crate::error::{bail, error};
use crate::graph::trace::{is_tracing, within_graph_of};
use crate::graph::{Body, Parameter, Recent, runs_eagerly, token, with_effects};
use crate::op::Purity;
use crate::tensor::owned_specs;
use crate::{Result, Tensor, TensorSpec};

/// Takes tensors, which are followed by values that are bound to it.
pub(crate) struct Callable {
    library: Arc<Library>,
    source: Source,
    bound: Vec<Value>,
    /// The ops that it needs and we lack, each with a node that has it.
    missing: BTreeMap<String, String>,
    /// The trace for each list of specs, unless it has none.
    traces: Recent<(Vec<TensorSpec>, Option<Body>)>,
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
            traces: Recent::default(),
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
        // Found now, so that the run has no effect at all.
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
            traces: Recent::default(),
        })
    }

    /// Counts as its own the ops that `function` lacks, which makes something that is bound to it.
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
            Source::Plan(plan) => plan.run(&self.library, arguments),
        }
    }

    pub(super) fn interpret(&self, arguments: Vec<Tensor>) -> Result<Vec<Tensor>> {
        let tensor = |value: &Value| {
            let tensor = if let Value::Done(_) = value { token().0 } else { value.tensor() };
            tensor.check().map(|()| tensor)
        };
        self.values(arguments)?.iter().map(tensor).collect()
    }

    pub(crate) fn call(&self, arguments: Vec<Tensor>) -> Result<Vec<Tensor>> {
        let specs: Vec<_> = owned_specs(&arguments)?;
        let symbolic = arguments.iter().find(|x| !x.has_value()).cloned();
        if is_tracing() || symbolic.is_some() || is_recording() || is_overriding() || runs_eagerly()
        {
            return within_graph_of(symbolic.as_slice(), || {
                with_effects(|| self.interpret(arguments))
            });
        }
        let traced = match self.traces.find(|(own, _)| *own == specs) {
            Some(traced) => traced,
            None => {
                // A trace needs every rank and axis beforehand, and every branch to be sound. Where
                // that is too much to ask, the values decide, and the run reports any real error.
                let trace = Body::trace(specs.iter().cloned().map(Parameter::Tensor), |x| {
                    Ok((self.interpret(x)?, ()))
                });
                // A trace that ran out of time may succeed at the next call.
                check_deadline()?;
                self.traces.insert((specs, trace.ok().map(|(body, ())| body)))
            }
        };
        match &traced.1 {
            // Likewise a list in a compiled loop, whose elements must have one shape.
            Some(body) if body.purity() < Purity::Changes => {
                body.run(arguments.clone()).or_else(|_| self.interpret(arguments))
            }
            Some(body) => body.run(arguments),
            None => self.interpret(arguments),
        }
    }
}
