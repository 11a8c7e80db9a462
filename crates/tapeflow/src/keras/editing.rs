//! New models from the layers of one that was loaded.

use std::sync::Arc;

use serde_json::{Value, json};

use super::assembly::Assembly;
use super::config::json::class_of;
use super::config::topology::{
    Argument, CallId, Node, Port, Topology, is_operation, legal, name_of_layer,
};
use super::custom::LoadOptions;
use super::model::{CLASS_NAMES, Description, Model, Remnants};
use super::storage::by_path::OPTIMIZER;
use super::unit::{Unit, dims};
use crate::engine::error::{bail, ensure, error};
use crate::engine::op::try_compose;
use crate::initializers::Initializer;
use crate::layers::Sequential;
use crate::{Module, Result};

impl Model {
    /// The model up to the layer called `name`, which must be one of this model's own, and be
    /// called once. As in Keras, the two share their weights. The new one is not compiled.
    pub fn cut(&self, name: &str) -> Result<Self> {
        try_compose("Cut", [], |[]| {
            let mut topology = Topology::of(&self.description.document)?;
            let layer = topology.layers.iter().position(|(layer, _)| name_of_layer(layer) == name);
            let layer =
                layer.ok_or_else(|| error!(NotFound, "the model itself has no layer {name:?}"))?;
            let calls = topology.layers[layer].1.len();
            ensure!(calls == 1, InvalidArgument, "the layer {name:?} is called {calls} times");
            topology.outputs = vec![(None, Port { of: CallId { layer, call: 0 }, output: 0 })];
            self.connected(&topology, None)
        })
    }

    /// This model, which has one output, followed by a copy of `head`. The new model shares this
    /// one's weights, and is not compiled.
    pub fn with_head(&self, head: &Sequential) -> Result<Self> {
        try_compose("WithHead", [], |[]| {
            let mut topology = Topology::of(&self.description.document)?;
            let &[(_, features)] = &topology.outputs[..] else {
                bail!(InvalidArgument, "the model has several outputs; `cut` it first");
            };
            let is_free = |name: &String| {
                topology.layers.iter().all(|(layer, _)| name_of_layer(layer) != name)
            };
            let name = (1..)
                .map(|number| format!("head_{number}"))
                .find(is_free)
                .expect("names never end");
            let head = Self::of_sequential(head, &name)?;
            let node = Node { positional: vec![Argument::Tensor(features)], ..Node::default() };
            topology.outputs = vec![(
                None,
                Port { of: CallId { layer: topology.layers.len(), call: 0 }, output: 0 },
            )];
            topology.layers.push((&head.description.document, vec![node]));
            self.connected(&topology, Some(Arc::clone(&head.unit)))
        })
    }

    /// This model with a new last `Dense` layer or convolution, which scores `classes` classes and
    /// starts from random weights. Its other options stay, and so does what the model was compiled
    /// with. The two models share all other weights.
    pub fn with_classes(&self, classes: usize) -> Result<Self> {
        try_compose("WithClasses", [], |[]| {
            ensure!(self.outputs().len() == 1, InvalidArgument, "the model has several outputs");
            ensure!(classes > 0, InvalidArgument, "a model scores at least one class");
            let mut description = self.description.clone();
            let mut path = Vec::new();
            let (mut unit, mut kept) = (&self.unit, Vec::new());
            // The head is the last layer that has weights, within the last model that has some.
            while unit.policy.is_none() {
                let last = unit.parts.iter().rposition(|(_, part)| {
                    part.variables().iter().any(|own| own.dtype().is_floating())
                });
                let last =
                    last.ok_or_else(|| error!(InvalidArgument, "the model has no weights"))?;
                let others = unit.parts.iter().enumerate().filter(|own| {
                    own.0 != last && !matches!(&*own.1.1.class, "Activation" | "Softmax")
                });
                kept.extend(others.map(|(_, (_, part))| (path.len() + 1, Arc::clone(part))));
                unit = &unit.parts[last].1;
                path.push(unit.name.clone());
            }
            let option = match &*unit.class {
                "Dense" => "units",
                class
                    if class.contains("Conv")
                        && !class.contains("LSTM")
                        && !class.contains("Depthwise") =>
                {
                    "filters"
                }
                other => bail!(
                    Unsupported,
                    "the last layer with weights is a {other}, and not a Dense layer or a convolution"
                ),
            };
            let scores = self.network.outputs[0].spec.shape.iter().last().flatten();
            let head = Head { option, before: scores.unwrap_or(0), classes };
            head.resize(&mut description.document, &path)?;
            description.remnants.document.iter_mut().try_for_each(|own| head.resize(own, &path))?;
            head.recount(&mut description.compiled);
            description.remnants.tensors.retain(|path, _| !path.starts_with(OPTIMIZER));
            description.metadata.as_object_mut().map(|fields| fields.remove(CLASS_NAMES));

            let model = Self::assembled(description, kept)?;
            for variable in model.variables().into_iter().filter(|own| !own.is_initialized()) {
                let shape = dims(&variable);
                let start =
                    if shape.len() > 1 { Initializer::GlorotUniform } else { Initializer::Zeros };
                variable.assign(start.sample(shape, variable.dtype()))?;
            }
            let scored =
                model.network.outputs[0].spec.shape.iter().any(|size| size == Some(classes));
            ensure!(
                scored,
                Unsupported,
                "the layers after {:?} fix the number of classes",
                unit.name
            );
            Ok(model)
        })
    }

    /// The functional model that has this `topology`, of this model's layers and one more.
    fn connected(&self, topology: &Topology, more: Option<Arc<Unit>>) -> Result<Self> {
        let document = json!({
            "module": "keras.src.models.functional",
            "class_name": "Functional",
            "registered_name": "Functional",
            "config": topology.to_config(self.name())?,
        });
        let metadata = json!({"keras_version": self.description.metadata["keras_version"]});
        let (version, remnants) = (self.description.version, Remnants::default());
        let description =
            Description { document, version, compiled: Value::Null, metadata, remnants };
        let layers = self.unit.parts.iter().map(|(_, part)| Arc::clone(part)).chain(more);
        Self::assembled(description, layers.map(|layer| (1, layer)))
    }

    /// Builds a model, in which the `given` layers stand for those of their depths and names.
    pub(super) fn assembled(
        description: Description,
        given: impl IntoIterator<Item = (usize, Arc<Unit>)>,
    ) -> Result<Self> {
        let (members, custom) = (Default::default(), LoadOptions::default());
        let built = Assembly::new(description.version, &members, &custom)
            .reusing(given)
            .model(&description.document)?;
        Ok(Self::new(built, description))
    }
}

/// What becomes of a model's last layer with weights.
struct Head {
    /// The option that has its number of outputs.
    option: &'static str,
    before: usize,
    classes: usize,
}

impl Head {
    /// Changes the layer at the end of `path`, and makes it trainable.
    fn resize(&self, model: &mut Value, path: &[String]) -> Result<()> {
        let [name, rest @ ..] = path else {
            let options = &mut model["config"];
            (options[self.option], options["trainable"]) = (self.classes.into(), true.into());
            return self.adapt_activation(model);
        };
        let Some(Value::Array(layers)) = model.pointer_mut("/config/layers") else { return Ok(()) };
        let mut layers = layers.iter_mut().skip_while(|own| legal(name_of_layer(own)) != *name);
        layers.next().map_or(Ok(()), |own| self.resize(own, rest))?;
        let mut later: Vec<_> = layers.collect();
        // What Keras has noted of the shapes after the head no longer holds.
        for fields in later.iter_mut().filter_map(|own| own.as_object_mut()) {
            fields.remove("build_config");
        }
        later.pop().map_or(Ok(()), |last| self.adapt_activation(last))
    }

    /// One score is a sigmoid's. Several that were one are a softmax's, and others stay as they
    /// were.
    fn adapt_activation(&self, layer: &mut Value) -> Result<()> {
        if (self.before == 1) == (self.classes == 1) {
            return Ok(());
        }
        if matches!(class_of(layer), "Softmax" | "Sigmoid") {
            ensure!(
                !is_operation(layer),
                Unsupported,
                "the model's last operation fixes whether it has one score"
            );
            (layer["class_name"], layer["config"]["activation"]) =
                ("Activation".into(), "softmax".into());
            layer["config"].as_object_mut().map(|options| options.remove("axis"));
        }
        if let Some(own) = layer
            .pointer_mut("/config/activation")
            .filter(|own| **own == "sigmoid" || **own == "softmax")
        {
            *own = if self.classes == 1 { "sigmoid" } else { "softmax" }.into();
        }
        Ok(())
    }

    /// Changes the metrics that count the classes.
    fn recount(&self, compiled: &mut Value) {
        match compiled {
            Value::Object(fields)
                if fields.get("num_classes").is_some_and(|own| *own == self.before) =>
            {
                fields["num_classes"] = self.classes.into();
            }
            Value::Object(fields) => fields.values_mut().for_each(|own| self.recount(own)),
            Value::Array(all) => all.iter_mut().for_each(|own| self.recount(own)),
            _ => {}
        }
    }
}
