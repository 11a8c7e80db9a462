//! A model that was built from Keras's description of it.

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::sync::{Arc, Mutex};

use serde_json::Value;
use tapeflow_formats::keras_archive::Members;

use super::call::Flow;
use super::compile::progress::Progress;
use super::config::options::Options;
use super::config::version::Version;
use super::network::Network;
use super::summary::Summary;
use super::unit::Unit;
use crate::engine::error::{ensure, error};
use crate::engine::op::try_compose;
use crate::io::NamedTensors;
use crate::layers::{Layer, Mode};
use crate::optimizers::Descent;
use crate::saved_model::{Exporter, LastLayer};
use crate::{Function, Module, Result, Tensor, TensorSpec, Variable, function};

/// A model of Keras, with what it was compiled with and its optimizer's state.
///
/// It is a [`Module`], whose parts have the names of its layers. With one input and one output it
/// is a [`Layer`], and otherwise a layer on [`NamedTensors`].
pub struct Model {
    pub(super) unit: Arc<Unit>,
    pub(super) network: Arc<Network>,
    pub(super) description: Description,
    pub(super) training: Mutex<Training>,
    predict: Function<'static, Vec<Tensor>, Vec<Tensor>>,
}

/// What a file says about a model, besides its weights.
#[derive(Clone)]
pub(super) struct Description {
    /// The serialised model, in Keras 3's form.
    pub(super) document: Value,
    pub(super) version: Version,
    /// The arguments of `compile`, or null.
    pub(super) compiled: Value,
    pub(super) metadata: Value,
    /// What a model that has been given other layers no longer has.
    pub(super) remnants: Remnants,
}

/// What is kept of a file only to be written again.
#[derive(Clone, Default)]
pub(super) struct Remnants {
    /// The serialised model of a file that has an older form.
    pub(super) document: Option<Value>,
    pub(super) is_from_h5: bool,
    /// How the file spells the weights' paths, which its release of Keras will look for.
    pub(super) spellings: HashMap<String, String>,
    pub(super) members: Members,
    pub(super) tensors: BTreeMap<String, Tensor>,
}

#[derive(Default)]
pub(super) enum Training {
    #[default]
    NotStarted,
    /// The state of the file's optimizer, which has not been made yet.
    Stored(Progress),
    Live(Arc<Descent>),
}

impl Model {
    pub(super) fn new(
        (unit, network): (Arc<Unit>, Arc<Network>),
        description: Description,
    ) -> Self {
        let own = Arc::clone(&network);
        let predict = function(move |inputs: Vec<Tensor>| {
            let outputs = own.run(inputs.into_iter().map(Flow::from).collect(), false)?;
            Ok(outputs.into_iter().map(|flow| flow.values).collect())
        });
        let predict = predict.noted_as("a Keras model", "Pad its inputs to a few shapes");
        Self { unit, network, description, training: Mutex::default(), predict }
    }

    /// Its name.
    pub fn name(&self) -> &str {
        &self.unit.name
    }

    /// Its inputs, named as `model.export` names them.
    pub fn inputs(&self) -> impl ExactSizeIterator<Item = (&str, &TensorSpec)> {
        self.network.inputs.iter().map(|(name, spec)| (&**name, spec))
    }

    /// Its outputs, named as `model.export` names them: by their keys, or as `output_0` and so on.
    pub fn outputs(&self) -> impl ExactSizeIterator<Item = (&str, &TensorSpec)> {
        self.network.outputs.iter().map(|output| (&*output.name, &output.spec))
    }

    /// The name among the [`outputs`](Self::outputs) of one that is called `name` there, or whose
    /// layer is.
    pub fn output_called(&self, name: &str) -> Option<&str> {
        self.network.outputs.iter().find(|own| own.is_called(name)).map(|own| &*own.name)
    }

    /// What makes the output called `name`, which tells logits from probabilities.
    pub fn last_layer(&self, name: &str) -> LastLayer {
        let output = self.network.outputs.iter().find(|own| own.is_called(name));
        output.map_or(LastLayer::Other, |own| self.network.ending(own))
    }

    /// The layer called `name`, here or in a model within this one. It is a module, to be frozen or
    /// to have its weights read.
    pub fn layer(&self, name: &str) -> Result<&(dyn Module + Sync)> {
        let found = self.layers().find(|own| own.0 == name).map(|own| own.1);
        found.ok_or_else(|| error!(NotFound, "no layer is called {name:?}"))
    }

    /// Every layer, with those of the models within this one, each after the model that holds it.
    pub fn layers(&self) -> impl Iterator<Item = (&str, &(dyn Module + Sync))> {
        let all = self.unit.walk().into_iter().skip(1).filter(|(_, own)| !own.is_holder);
        all.map(|(_, own)| (&*own.name, own as _))
    }

    /// Whether a recurrent layer keeps its state from one batch to the next. All batches must then
    /// have the size that the inputs state.
    pub fn is_stateful(&self) -> bool {
        let mut weights = self.unit.walk().into_iter().flat_map(|(_, own)| &own.weights);
        weights.any(|own| own.name == "state_0")
    }

    /// The weights of the layers that are frozen.
    pub fn frozen_variables(&self) -> Vec<Variable> {
        self.variables()
            .into_iter()
            .filter(|own| own.is_frozen() && own.dtype().is_floating())
            .collect()
    }

    /// A table of the layers, as Keras's `summary` gives it.
    pub fn summary(&self) -> Summary {
        Summary::of(&self.unit, &self.network, &self.description.document)
    }

    /// The outputs for one batch, in inference. It is traced and compiled for each shape.
    pub fn predict(&self, inputs: &NamedTensors) -> Result<NamedTensors> {
        try_compose("Model", [], |[]| {
            let outputs = self.predict.call(ordered_inputs(&self.network, inputs)?)?;
            Ok(self.outputs().map(|(name, _)| name).zip(outputs).collect())
        })
    }

    /// Writes a SavedModel, whose signature `serving_default` is the model in inference.
    pub fn export(&self, path: impl AsRef<std::path::Path>) -> Result<()> {
        let inputs = self.inputs().map(|(name, spec)| (name, spec.clone()));
        let serve = |inputs: &NamedTensors| self.run(inputs, Mode::Inference);
        Exporter::new(self).signature("serving_default", inputs, serve)?.save(path)
    }

    /// The names of the classes that the first output scores, if the file has them.
    pub fn class_names(&self) -> Option<Vec<String>> {
        Options::from(&self.description.metadata).get(CLASS_NAMES).ok()
    }

    /// Has the file keep these [`class_names`](Self::class_names). Keras ignores them.
    pub fn set_class_names(&mut self, names: &[String]) {
        self.description.metadata[CLASS_NAMES] = names.into();
    }

    /// The names of the columns of a table that the only input takes, if the file has them.
    pub fn column_names(&self) -> Option<Vec<String>> {
        Options::from(&self.description.metadata).get(COLUMN_NAMES).ok()
    }

    /// Has the file keep these [`column_names`](Self::column_names). Keras ignores them.
    pub fn set_column_names(&mut self, names: &[String]) {
        self.description.metadata[COLUMN_NAMES] = names.into();
    }

    fn run(&self, inputs: &NamedTensors, mode: Mode) -> Result<NamedTensors> {
        let inputs = ordered_inputs(&self.network, inputs)?.into_iter().map(Flow::from);
        let outputs = self.network.run(inputs.collect(), mode == Mode::Training)?;
        Ok(self.outputs().zip(outputs).map(|((name, _), flow)| (name, flow.values)).collect())
    }
}

pub(super) const CLASS_NAMES: &str = "class_names";
const COLUMN_NAMES: &str = "column_names";

/// `inputs` in the model's order. The only input may have any name.
pub(super) fn ordered_inputs(network: &Network, inputs: &NamedTensors) -> Result<Vec<Tensor>> {
    let (wanted, given): (Vec<_>, Vec<_>) =
        (network.inputs.iter().map(|own| &*own.0).collect(), inputs.names().collect());
    if let ([_], [only]) = (&wanted[..], &given[..]) {
        return Ok(vec![inputs[*only].clone()]);
    }
    let fits = wanted.len() == given.len() && wanted.iter().all(|name| given.contains(name));
    ensure!(fits, InvalidArgument, "the model takes {wanted:?}, but is given {given:?}");
    Ok(wanted.into_iter().map(|name| inputs[name].clone()).collect())
}

impl Layer for Model {
    fn forward(&self, x: Tensor, mode: Mode) -> Tensor {
        Layer::<Tensor, Tensor>::forward_masked(self, x, None, mode).0
    }

    fn forward_masked(
        &self,
        x: Tensor,
        mask: Option<Tensor>,
        mode: Mode,
    ) -> (Tensor, Option<Tensor>) {
        let outputs = try_compose("Model", [x], |[x]| {
            let count = self.network.outputs.len();
            ensure!(
                count == 1,
                InvalidArgument,
                "the model has {count} outputs; call it on `NamedTensors`"
            );
            self.network.run(vec![Flow::masked(x, mask)], mode == Mode::Training)
        });
        match outputs.map(|mut outputs| outputs.remove(0)) {
            Ok(Flow { values, mask, .. }) => (values, mask),
            Err(error) => (Tensor::failed(self.network.outputs[0].spec.dtype, error), None),
        }
    }
}

impl Layer<NamedTensors, NamedTensors> for Model {
    fn forward(&self, inputs: NamedTensors, mode: Mode) -> NamedTensors {
        try_compose("Model", [], |[]| self.run(&inputs, mode)).unwrap_or_else(|error| {
            self.outputs()
                .map(|(name, spec)| (name, Tensor::failed(spec.dtype, error.clone())))
                .collect()
        })
    }
}

impl Module for Model {
    fn children(&self, visit: &mut dyn FnMut(&str, &dyn Module)) {
        self.unit.children(visit);
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Model").field("name", &self.name()).finish_non_exhaustive()
    }
}
