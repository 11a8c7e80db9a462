//! A model's own call, which unlike a signature can be told that it is training.

use std::sync::Arc;

use tapeflow_formats::proto::StructuredValue;

use crate::engine::error::error;
use crate::files::NamedTensors;
use crate::tensorflow::saved_model::objects::Objects;
use crate::tensorflow::saved_model::structure::{spec_names, tensors};
use crate::tensorflow::saved_model::{SavedFunction, Structure, keras};
use crate::{Result, Tensor, reduce_sum};

const TRAINING: &str = "training";

pub(super) struct ModelCall {
    function: SavedFunction,
    /// Whether the function gives a list of losses after its outputs.
    gives_losses: bool,
    takes_training: bool,
    regularizers: Vec<SavedFunction>,
}

/// The form of a call's first argument, and the input of a signature for each tensor in it.
pub(super) struct Argument {
    pattern: StructuredValue,
    inputs: Vec<String>,
}

/// How a call stands in for one output of a signature.
pub(super) struct Wiring {
    pub(super) argument: Argument,
    pub(super) output: usize,
}

impl ModelCall {
    /// The call of the model at `node`. It is `None` if there is none, or if it has nothing that a
    /// signature lacks.
    pub(super) fn of(objects: &Arc<Objects>, node: usize) -> Option<Self> {
        let method = |name| SavedFunction::of(objects, objects.child(node, name)?, name);
        let (function, gives_losses) = match method(keras::CALL_WITH_LOSSES) {
            Some(function) => (function, true),
            None => (method("__call__")?, false),
        };
        let regularizers = keras::regularizers(objects, node);
        let takes_training = function.is_traced_with(TRAINING);
        (takes_training || gives_losses || !regularizers.is_empty()).then_some(Self {
            function,
            gives_losses,
            takes_training,
            regularizers,
        })
    }

    /// The likely ways to make the argument of these `inputs`: by their names, or in their order.
    pub(super) fn arguments(&self, inputs: &[&str]) -> Vec<Argument> {
        // A signature's names have been made into identifiers.
        let plain = |name: &str| name.to_lowercase().replace(|c: char| !c.is_alphanumeric(), "");
        let input_of = |names: &[&str; 2]| {
            let exact = inputs.iter().find(|input| names.contains(input));
            let alike = || inputs.iter().find(|input| names.map(plain).contains(&plain(input)));
            exact.or_else(alike).copied()
        };
        let mut arguments: Vec<Argument> = Vec::new();
        for pattern in self.function.first_arguments() {
            let places = spec_names(pattern, "");
            let by_name: Option<Vec<_>> = places.iter().map(input_of).collect();
            let in_order = (places.len() == inputs.len()).then(|| inputs.to_vec());
            for order in by_name.into_iter().chain(in_order) {
                if arguments.iter().all(|other| other.inputs != order) {
                    let inputs = order.into_iter().map(str::to_owned).collect();
                    arguments.push(Argument { pattern: pattern.clone(), inputs });
                }
            }
        }
        arguments
    }

    /// The output that `wiring` names, and all the losses.
    #[track_caller]
    pub(super) fn run(
        &self,
        wiring: &Wiring,
        inputs: &NamedTensors,
        is_training: bool,
    ) -> Result<(Tensor, Vec<Tensor>)> {
        let (outputs, mut losses) = self.outputs(&wiring.argument, inputs, is_training)?;
        for regularizer in &self.regularizers {
            losses.extend(tensors(&regularizer.call([])?));
        }
        let output = outputs.into_iter().nth(wiring.output);
        Ok((
            output.ok_or_else(|| error!(Unsupported, "the model has fewer outputs in training"))?,
            losses.into_iter().map(|loss| reduce_sum(loss, ..)).collect(),
        ))
    }

    /// All the outputs, and the losses that depend on the inputs.
    #[track_caller]
    pub(super) fn outputs(
        &self,
        argument: &Argument,
        inputs: &NamedTensors,
        is_training: bool,
    ) -> Result<(Vec<Tensor>, Vec<Tensor>)> {
        let mut names = argument.inputs.iter();
        let mut next = |_: &_| Ok(inputs.get(names.next().map_or("", String::as_str))?.into());
        let argument = Structure::of(&argument.pattern, &mut next)?;
        let mode = self.takes_training.then_some((TRAINING, is_training.into()));
        Ok(match &self.function.call_with([argument], mode)? {
            Structure::List(both) if self.gives_losses && both.len() == 2 => {
                (tensors(&both[0]), tensors(&both[1]))
            }
            outputs => (tensors(outputs), Vec::new()),
        })
    }
}
