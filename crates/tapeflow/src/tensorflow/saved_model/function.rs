//! The Python functions that a model of TensorFlow 2 holds, as their traces.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use tapeflow_formats::proto::{FunctionSpec, Structured, StructuredValue};

use super::Structure;
use super::objects::Objects;
use super::signature::{Deferred, with_known_sizes};
use super::structure::{entries, items};
use crate::engine::error::{ensure, error};
use crate::engine::op::Origin;
use crate::{Result, Tensor};

/// A function that was saved with a model's objects. It has a trace for each kind of arguments that
/// it had been called with, and a call runs the first that fits. Keep it between calls, since it
/// holds what has been compiled.
///
/// ```no_run
/// # use tapeflow::{self as tf, saved_model::SavedModel};
/// # let x = tf::constant(0.0);
/// let model = SavedModel::load("keras_2_model")?;
/// let call = model.function("__call__")?;
/// let y = call.call_with([x.into()], [("training", true.into())])?.tensor()?.clone();
/// # Ok::<(), tf::Error>(())
/// ```
pub struct SavedFunction {
    objects: Arc<Objects>,
    path: String,
    traces: Vec<(String, Deferred)>,
    /// The names of the parameters that may be given by their place.
    parameters: Vec<String>,
    defaults: BTreeMap<String, StructuredValue>,
}

impl SavedFunction {
    /// The function at a path of attributes, if there is one.
    pub(super) fn at(objects: &Arc<Objects>, path: &str) -> Option<Self> {
        let node = path.split('/').try_fold(0, |node, name| objects.child(node, name))?;
        Self::of(objects, node, path)
    }

    /// The function that `node` is, if it is one. Errors call it `path`.
    pub(super) fn of(objects: &Arc<Objects>, node: usize, path: &str) -> Option<Self> {
        let (saved, traces) = (objects.graph.nodes[node].function.as_ref(), objects.traces(node));
        let spec = saved.and_then(|function| function.spec.as_ref());
        (!traces.is_empty()).then(|| Self::new(objects, path, traces, spec))
    }

    fn new(
        objects: &Arc<Objects>,
        path: &str,
        traces: &[String],
        spec: Option<&FunctionSpec>,
    ) -> Self {
        let field = |name: &str| match &spec?.fullargspec.as_ref()?.kind {
            Some(Structured::NamedTuple(tuple)) => {
                tuple.fields.iter().find(|field| field.name == name)?.value.as_ref()
            }
            _ => None,
        };
        let list = |name| field(name).and_then(items).unwrap_or_default();
        let name = |name: &StructuredValue| {
            if let Some(Structured::Text(name)) = &name.kind { name.clone() } else { String::new() }
        };
        let is_method = spec.is_some_and(|spec| spec.is_method);
        let parameters: Vec<_> =
            list("args").into_iter().skip(is_method.into()).map(name).collect();
        let by_place =
            parameters.iter().map(String::as_str).rev().zip(list("defaults").into_iter().rev());
        let by_name = field("kwonlydefaults").and_then(entries).unwrap_or_default();
        Self {
            objects: objects.clone(),
            path: path.to_owned(),
            traces: traces.iter().map(|name| (name.clone(), objects.deferred(name))).collect(),
            defaults: by_place
                .chain(by_name)
                .map(|(name, value)| (name.to_owned(), value.clone()))
                .collect(),
            parameters,
        }
    }

    /// Calls it with these arguments in order. The parameters after them take their defaults.
    #[track_caller]
    pub fn call(&self, arguments: impl IntoIterator<Item = Structure>) -> Result<Structure> {
        self.call_with(arguments, [])
    }

    /// As [`call`](Self::call), with further arguments by their names.
    #[track_caller]
    pub fn call_with<'a>(
        &self,
        arguments: impl IntoIterator<Item = Structure>,
        keywords: impl IntoIterator<Item = (&'a str, Structure)>,
    ) -> Result<Structure> {
        let keywords = keywords.into_iter().map(|(name, value)| (name.to_owned(), value));
        let mut given = BTreeMap::new();
        for (name, value) in self.named(arguments).chain(keywords) {
            value.check()?;
            ensure!(
                !given.contains_key(&name),
                InvalidArgument,
                "the argument {name:?} is given twice"
            );
            given.insert(name, value);
        }
        Origin::scope(Some(Origin::caller()), || self.run(&given))
    }

    /// Pairs each of `arguments` with the name of its parameter, or else with its number.
    fn named<T>(
        &self,
        arguments: impl IntoIterator<Item = T>,
    ) -> impl Iterator<Item = (String, T)> {
        arguments.into_iter().enumerate().map(|(place, value)| {
            (self.parameters.get(place).cloned().unwrap_or(place.to_string()), value)
        })
    }

    /// The arguments that a trace was made for, in the order in which it takes their tensors.
    fn patterns(&self, trace: &str) -> Result<Vec<(String, &StructuredValue)>> {
        let both = self.objects.trace(trace)?.inputs.as_ref().and_then(items).unwrap_or_default();
        let [by_place, by_name] = both[..] else {
            return Err(error!(Damaged, "the arguments of {trace:?} are not described"));
        };
        let by_name = entries(by_name)
            .unwrap_or_default()
            .into_iter()
            .map(|(name, value)| (name.to_owned(), value));
        Ok(self.named(items(by_place).unwrap_or_default()).chain(by_name).collect())
    }

    /// What each trace takes as its first argument.
    pub(super) fn first_arguments(&self) -> impl Iterator<Item = &StructuredValue> {
        self.traces.iter().filter_map(|(trace, _)| Some(self.patterns(trace).ok()?.first()?.1))
    }

    /// Whether a trace was made with the argument `flag` true.
    pub(super) fn is_traced_with(&self, flag: &str) -> bool {
        let mut patterns = self.traces.iter().flat_map(|(trace, _)| self.patterns(trace)).flatten();
        patterns.any(|(name, own)| name == flag && Structure::Bool(true).fits(own, &mut Vec::new()))
    }

    /// The tensors of `given` and of the defaults, if they fit `patterns`.
    fn bind(
        &self,
        given: &BTreeMap<String, Structure>,
        patterns: &[(String, &StructuredValue)],
    ) -> Option<Vec<Tensor>> {
        let mut tensors = Vec::new();
        for (name, pattern) in patterns {
            let default =
                || Structure::of(self.defaults.get(name)?, &mut |_| Ok(Structure::None)).ok();
            given
                .get(name)
                .cloned()
                .or_else(default)
                .filter(|value| value.fits(pattern, &mut tensors))?;
        }
        let is_taken = |(name, value): (&String, &Structure)| {
            patterns.iter().any(|(own, _)| own == name)
                || self
                    .defaults
                    .get(name)
                    .is_some_and(|default| value.fits(default, &mut Vec::new()))
        };
        given.iter().all(is_taken).then_some(tensors)
    }

    fn run(&self, given: &BTreeMap<String, Structure>) -> Result<Structure> {
        for (name, callable) in &self.traces {
            if let Some(tensors) = self.bind(given, &self.patterns(name)?) {
                let mut results =
                    callable.as_ref().map_err(Clone::clone)?.call(tensors)?.into_iter();
                let outputs = self.objects.trace(name)?.outputs.clone().unwrap_or_default();
                return Structure::of(&outputs, &mut |info| {
                    let result = results
                        .next()
                        .ok_or_else(|| error!(Damaged, "{name:?} gives too few results"))?;
                    Ok(with_known_sizes(result, info).into())
                });
            }
        }
        let given: Vec<_> = given.iter().map(|(name, value)| format!("{name}={value}")).collect();
        Err(error!(
            InvalidArgument,
            "no trace fits ({}); there are{}",
            given.join(", "),
            self.to_string().lines().map(|line| format!("\n  {line}")).collect::<String>()
        ))
    }
}

/// A line for each trace, with the arguments that it takes.
impl fmt::Display for SavedFunction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (trace, _) in &self.traces {
            let describe = |(name, pattern): (String, &StructuredValue)| {
                let shown =
                    Structure::of(pattern, &mut |info| Ok(Structure::Text(info.to_string())));
                format!(
                    "{}={}",
                    name.escape_debug(),
                    shown.map_or("?".into(), |shown| shown.to_string())
                )
            };
            let arguments: Vec<_> =
                self.patterns(trace).unwrap_or_default().into_iter().map(describe).collect();
            writeln!(f, "{}({})", self.path.escape_debug(), arguments.join(", "))?;
        }
        Ok(())
    }
}

impl fmt::Debug for SavedFunction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("SavedFunction").field(&self.path).finish()
    }
}
