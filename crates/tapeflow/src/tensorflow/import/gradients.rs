//! The gradients that a file stores in place of its ops' own.

use super::call::Interpreter;
use super::value::Value;
use crate::engine::autodiff::Reroute;
use crate::engine::error::{ensure, error};
use crate::engine::op::Upstream;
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
    /// The node names a custom gradient that the file does not store in a usable form.
    Lost(String),
}

impl Override {
    /// The names of the tensors beside the node that the gradient reads.
    pub(super) fn tensors(&self) -> impl Iterator<Item = &str> {
        let captures = if let Self::Custom(custom) = self { &custom.captures[..] } else { &[] };
        captures.iter().filter_map(|capture| {
            if let Capture::Tensor { name, .. } = capture { Some(&**name) } else { None }
        })
    }

    /// Gives `outputs` back, with this rule in place of the gradient from them to `inputs`. `read`
    /// holds the values of [`tensors`](Self::tensors).
    pub(super) fn apply(
        &self,
        interpreter: impl Interpreter + Send + Sync + 'static,
        inputs: &[Value],
        read: Vec<Value>,
        outputs: Vec<Value>,
    ) -> Result<Vec<Value>> {
        let count = inputs.len();
        let source = |input: &Value| match input {
            Value::Tensor(_) | Value::Variable(_) => input.tensor(),
            _ => crate::constant(false),
        };
        let sources: Vec<_> = inputs.iter().map(source).collect();
        let values = outputs.iter().map(Value::tensor).collect();
        let (kept, rule): (_, Box<crate::engine::autodiff::Rule>) = match self {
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
                    Ok(interpreter.call(&name, arguments)?.iter().map(flowing).collect())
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
                (kept, Box::new(move |kept, dy| custom.run(&interpreter, &bound, kept, dy, count)))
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
        interpreter: &dyn Interpreter,
        bound: &[Value],
        kept: Vec<Tensor>,
        dy: Upstream,
        inputs: usize,
    ) -> Result<Vec<Option<Tensor>>> {
        let mut kept = kept.into_iter().map(Value::from);
        let captures = bound.iter().filter_map(|value| {
            if let Value::Dead = value { kept.next() } else { Some(value.clone()) }
        });
        let gradients = interpreter.call(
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
