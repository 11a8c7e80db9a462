//! One output of a signature, as a loss needs it.

mod constraints;
mod logits;
mod model_call;
mod numbering;
mod prediction;

use std::fmt;

use tapeflow_formats::keras_metadata::Constraint;

pub use logits::LastLayer;
pub use prediction::Prediction;

use super::{SavedModel, Signature, keras};
use crate::engine::context::check_deadline;
use crate::engine::graph::{Body, Node, Parameter};
use crate::engine::op::Purity;
use crate::files::{NamedTensors, from_file};
use crate::{DType, Result, Tensor, TensorSpec, Variable};
use constraints::constrained;
use model_call::{ModelCall, Wiring};

/// Computes one output of a signature for training, with what the signature leaves out: the logits
/// behind a softmax or a sigmoid, and the training mode, regularisers and constraints that Keras 2
/// saves.
///
/// ```no_run
/// # use tapeflow::{self as tf, saved_model::{Predictor, SavedModel}};
/// let (model, batch) = (SavedModel::load("keras_2_model")?, tf::io::read("batch.npz")?);
/// let mut predictor = Predictor::new(model.signature("serving_default")?, "dense", &batch)?;
/// predictor.use_training_mode(&model)?;
/// let with_dropout = predictor.predict(&batch, true)?;
/// # Ok::<(), tf::Error>(())
/// ```
pub struct Predictor<'a> {
    signature: &'a Signature,
    output: String,
    /// The inputs of a batch, for which the model is traced to see what it computes.
    example: Vec<(String, TensorSpec)>,
    last_layer: LastLayer,
    has_effects: bool,
    may_expect_nan: bool,
    computes_in_f16: bool,
    model_call: Option<(ModelCall, Wiring)>,
    constraints: Vec<(Variable, Constraint)>,
    has_masks: Option<bool>,
}

impl<'a> Predictor<'a> {
    /// For the `output` of `signature`, on batches like `example`.
    pub fn new(signature: &'a Signature, output: &str, example: &NamedTensors) -> Result<Self> {
        let spec = |(name, input): (&str, &Tensor)| Ok((name.to_owned(), input.spec()?.clone()));
        let mut predictor = Self {
            signature,
            output: output.to_owned(),
            example: example.iter().map(spec).collect::<Result<_>>()?,
            last_layer: LastLayer::Other,
            has_effects: false,
            may_expect_nan: true,
            computes_in_f16: false,
            model_call: None,
            constraints: Vec::new(),
            has_masks: None,
        };
        // A model whose ranks depend on its values cannot be traced, and so shows nothing.
        if let Ok(body) = predictor.trace(|inputs| Ok(vec![predictor.served(inputs)?])) {
            predictor.last_layer = LastLayer::of(&body.nodes, &body.results[0]);
            predictor.has_effects = body.any_node(&has_effect);
            predictor.may_expect_nan = body.any_node(&tests_for_nan);
            predictor.computes_in_f16 = body.any_node(&gives_f16);
        }
        check_deadline().map(|()| predictor)
    }

    /// Looks in `model` for a call that has a training mode or regularisers, and that in inference
    /// computes exactly what the signature does. Says whether there is one, which is then used.
    /// It also finds the constraints for [`constrain`](Self::constrain).
    ///
    /// It fails if that mode cannot be run, as when it needs an op that tapeflow lacks.
    pub fn use_training_mode(&mut self, model: &SavedModel) -> Result<bool> {
        let Some(objects) = &model.contents.objects else { return Ok(false) };
        self.constraints.clear();
        for layer in model.folder.keras_layers().map_err(from_file)? {
            let on_weight = |(word, constraint): (String, _)| {
                Some((keras::weight(objects, layer.node, &word)?, constraint))
            };
            self.constraints.extend(layer.constraints.into_iter().filter_map(on_weight));
            *self.has_masks.get_or_insert(false) |= layer.makes_mask;
        }
        let nodes = keras::outer_nodes(objects);
        for call in nodes.into_iter().filter_map(|node| ModelCall::of(objects, node)) {
            let Some(wiring) = self.wiring(&call) else { continue };
            self.trace(|inputs| Ok(call.run(&wiring, inputs, true)?.1))?;
            self.model_call = Some((call, wiring));
            break;
        }
        check_deadline().map(|()| self.model_call.is_some())
    }

    /// Applies their constraints to the `trained` variables, as Keras does after each step. A
    /// constraint that is Python code is an error, and then nothing is changed.
    pub fn constrain(&self, trained: &[Variable]) -> Result<()> {
        let due = self.constraints.iter().filter(|(weight, _)| trained.contains(weight));
        let values = due.map(|(weight, rule)| Ok((weight, constrained(weight, rule)?)));
        let values: Vec<_> = values.collect::<Result<_>>()?;
        values.into_iter().try_for_each(|(weight, value)| weight.assign(value))
    }

    /// Whether a layer masks padding. Keras leaves such steps out of the loss too, but the graph
    /// does not give the mask. It is `None` if the file does not describe its layers, and then
    /// their constraints are not known either.
    pub fn has_masks(&self) -> Option<bool> {
        self.has_masks
    }

    /// What makes the output.
    pub fn last_layer(&self) -> LastLayer {
        self.last_layer
    }

    /// Whether the signature itself draws random numbers or changes variables, as one that was
    /// saved with dropout or batch statistics does.
    pub fn has_effects(&self) -> bool {
        self.has_effects
    }

    /// Whether the model may take NaN for a missing value. It does not if it never tests for one.
    pub fn may_expect_nan(&self) -> bool {
        self.may_expect_nan
    }

    /// Whether any op gives `f16`, in which small gradients are lost unless the loss is scaled.
    pub fn computes_in_f16(&self) -> bool {
        self.computes_in_f16
    }

    /// Runs the model, in its training mode if it `is_training` and one is in use.
    #[track_caller]
    pub fn predict(&self, inputs: &NamedTensors, is_training: bool) -> Result<Prediction> {
        let (output, penalties) = match &self.model_call {
            Some((call, wiring)) => call.run(wiring, inputs, is_training)?,
            None => (self.served(inputs)?, Vec::new()),
        };
        let last_layer = self.last_layer;
        Ok(Prediction { logits: last_layer.logits(&output)?, output, penalties, last_layer })
    }

    #[track_caller]
    fn served(&self, inputs: &NamedTensors) -> Result<Tensor> {
        self.signature.call(inputs)?.remove(&self.output)
    }

    /// How `call` must be given the inputs, and which of its outputs is then the signature's. Names
    /// only suggest that, since a signature may be any function, so the graphs are compared.
    fn wiring(&self, call: &ModelCall) -> Option<Wiring> {
        let names: Vec<_> = self.signature.inputs().map(|(name, _)| name).collect();
        call.arguments(&names).into_iter().find_map(|argument| {
            let both = |inputs: &NamedTensors| {
                let (outputs, _) = call.outputs(&argument, inputs, false)?;
                Ok([vec![self.served(inputs)?], outputs].concat())
            };
            let numbers = numbering::of_results(&self.trace(both).ok()?);
            let output = numbers[1..].iter().position(|number| *number == numbers[0])?;
            Some(Wiring { argument, output })
        })
    }

    fn trace(&self, function: impl FnOnce(&NamedTensors) -> Result<Vec<Tensor>>) -> Result<Body> {
        let parameters = self.example.iter().map(|(_, spec)| Parameter::Tensor(spec.clone()));
        let names = self.example.iter().map(|(name, _)| name);
        Ok(Body::trace(parameters, |inputs| Ok((function(&names.zip(inputs).collect())?, ())))?.0)
    }
}

fn has_effect(node: &Node) -> bool {
    node.op.purity() == Purity::Changes && node.op.name() != "Assert"
}

fn gives_f16(node: &Node) -> bool {
    node.outputs.iter().any(|output| output.dtype() == DType::F16)
}

fn tests_for_nan(node: &Node) -> bool {
    match (node.op.name(), &node.inputs[..]) {
        ("IsNan" | "IsFinite", _) => true,
        ("Equal" | "NotEqual", [a, b]) => a.id() == b.id(),
        _ => false,
    }
}

impl fmt::Debug for Predictor<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Predictor")
            .field("signature", &self.signature.name())
            .field("output", &self.output)
            .finish_non_exhaustive()
    }
}
