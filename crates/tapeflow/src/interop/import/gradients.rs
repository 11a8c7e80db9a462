//! The gradients that a file stores in place of its ops' own.

use std::sync::Arc;

use tapeflow_formats::proto::{AttrKind, NodeDef};

use super::library::Library;
use super::value::Value;
use crate::autodiff::Reroute;
use crate::error::{ensure, error};
use crate::op::Upstream;
use crate::{Result, Tensor};

/// A function that takes the gradients of a node's outputs and then `captures`.
#[derive(Clone)]
pub(crate) struct CustomGradient {
    pub(crate) function: String,
    pub(crate) captures: Vec<Capture>,
    /// Which of the node's inputs it gives a gradient for.
    pub(crate) gives: Vec<bool>,
}

#[derive(Clone)]
pub(crate) enum Capture {
    /// A tensor of a function, by the names of both.
    Tensor {
        function: String,
        name: String,
    },
    Object(Value),
}

/// What replaces the gradient of a node.
pub(super) enum Override {
    Custom(CustomGradient),
    /// A function that takes the node's inputs and then the gradients of its outputs.
    Function(String),
    /// The gradient was replaced by one that cannot be had.
    Lost(String),
}

/// What replaces the gradient of `node`, which is in `function`, if anything does.
pub(super) fn of(node: &NodeDef, library: &Library, function: Option<&str>) -> Option<Override> {
    if let Some(gradient) = library.function_gradients.get(&node.op) {
        return Some(Override::Function(gradient.clone()));
    }
    let asked = |node: &NodeDef| match node.attr("_gradient_op_type") {
        Some(AttrKind::Text(name)) => Some(String::from_utf8_lossy(name).into_owned()),
        _ => None,
    };
    // A call names the gradient that TensorFlow derived from the function itself.
    let name =
        asked(node).filter(|name| !name.starts_with("PartitionedCall") && *name != node.op)?;
    // A copy of a function has the nodes of the original, under the same names.
    let is_here = |host: &str| {
        let has_twin = |host: &[NodeDef]| {
            host.iter().any(|twin| twin.name == node.name && asked(twin).as_ref() == Some(&name))
        };
        function == Some(host)
            || function.is_some()
                && library.definition(host).is_some_and(|host| has_twin(&host.nodes))
    };
    let is_at_hand = |capture: &Capture| match capture {
        Capture::Tensor { function, .. } => is_here(function),
        _ => true,
    };
    let stored = library.custom_gradients.get().and_then(|all| all.get(&name));
    Some(match stored.filter(|stored| stored.captures.iter().all(is_at_hand)) {
        Some(stored) => Override::Custom(stored.clone()),
        None => Override::Lost(name),
    })
}

impl Override {
    /// The names of the tensors beside the node that the gradient reads.
    pub(super) fn tensors(&self) -> impl Iterator<Item = &str> {
        let captures = if let Self::Custom(custom) = self { &custom.captures[..] } else { &[] };
        captures.iter().filter_map(|capture| {
            if let Capture::Tensor { name, .. } = capture { Some(&**name) } else { None }
        })
    }

    /// `outputs`, with their gradients sent to `inputs` by this. `read` holds the
    /// [`tensors`](Self::tensors).
    pub(super) fn apply(
        &self,
        library: &Arc<Library>,
        inputs: &[Value],
        read: Vec<Value>,
        outputs: Vec<Value>,
    ) -> Result<Vec<Value>> {
        let (library, count) = (library.clone(), inputs.len());
        let source = |input: &Value| match input {
            Value::Tensor(_) | Value::Variable(_) => input.tensor(),
            _ => crate::constant(false),
        };
        let sources: Vec<_> = inputs.iter().map(source).collect();
        let values = outputs.iter().map(Value::tensor).collect();
        let (kept, rule): (_, Box<crate::autodiff::Rule>) = match self {
            Self::Lost(name) => {
                let error = error!(
                    NoGradient,
                    "the custom gradient {name:?} is not stored in a form that can be used here"
                );
                (Vec::new(), Box::new(move |_, _| Err(error.clone())))
            }
            Self::Function(name) => {
                let name = name.clone();
                let rule = move |kept: Vec<Tensor>, dy: Upstream| {
                    let arguments = kept.into_iter().chain(dy.all()).map(Value::from).collect();
                    Ok(library.call(&name, arguments)?.iter().map(flowing).collect())
                };
                (sources.clone(), Box::new(rule))
            }
            Self::Custom(custom) => {
                let (mut read, mut kept) = (read.into_iter(), Vec::new());
                // A tensor's place is left dead, to be filled with what the tape has kept.
                let bound = |capture: &Capture| match if let Capture::Object(value) = capture {
                    Some(value.clone())
                } else {
                    read.next()
                } {
                    Some(Value::Tensor(tensor)) => {
                        kept.push(tensor);
                        Value::Dead
                    }
                    other => other.unwrap_or(Value::Dead),
                };
                let (bound, custom): (Vec<_>, _) =
                    (custom.captures.iter().map(bound).collect(), custom.clone());
                (kept, Box::new(move |kept, dy| custom.run(&library, &bound, kept, dy, count)))
            }
        };
        let outputs = Reroute::apply("CustomGradient", [values, sources, Vec::new(), kept], rule)?;
        Ok(outputs.into_iter().map(Value::from).collect())
    }
}

fn flowing(gradient: &Value) -> Option<Tensor> {
    Some(gradient.tensor()).filter(|gradient| gradient.dtype().is_differentiable())
}

impl CustomGradient {
    fn run(
        &self,
        library: &Arc<Library>,
        bound: &[Value],
        kept: Vec<Tensor>,
        dy: Upstream,
        inputs: usize,
    ) -> Result<Vec<Option<Tensor>>> {
        let mut kept = kept.into_iter().map(Value::from);
        let captures = bound.iter().filter_map(|value| {
            if let Value::Dead = value { kept.next() } else { Some(value.clone()) }
        });
        let gradients = library.call(
            &self.function,
            dy.all().into_iter().map(Value::from).chain(captures).collect(),
        )?;
        let is_plain = self.gives.len() == inputs
            && gradients.len() == self.gives.iter().filter(|&&gives| gives).count();
        ensure!(
            is_plain,
            Unsupported,
            "a stored gradient gives something other than dense tensors"
        );
        let mut gradients = gradients.iter();
        Ok(self
            .gives
            .iter()
            .map(|&gives| gives.then(|| gradients.next()).flatten().and_then(flowing))
            .collect())
    }
}
