//! Layers of a program's own, for classes that Keras does not have.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use serde_json::Value;

use super::builder::Builder;
use super::call::Flow;
use super::config::json::class_of;
use super::config::options::Options;
use super::config::topology::is_operation;
use super::unit::Apply;
use crate::layers::{Layer, Mode};
use crate::{Module, Result, Tensor, TensorSpec, Variable};

type Maker = dyn Fn(&mut Builder) -> Result<Apply> + Send + Sync;

/// The choices of [`Model::load_with`](super::Model::load_with).
#[derive(Clone, Default)]
pub struct LoadOptions(BTreeMap<String, Arc<Maker>>);

impl LoadOptions {
    /// Has `make` give the layers of a Python `class`, from their options and their input. For a
    /// `Lambda`, `class` may be the name of the one layer.
    ///
    /// The file then fills the layer's variables. Those that are its fields are the Python layer's
    /// own weights, in order, and a field that is a layer is the attribute of that name.
    pub fn layer<L: Layer + Send + Sync + 'static>(
        mut self,
        class: &str,
        make: impl Fn(&Options, &TensorSpec) -> Result<L> + Send + Sync + 'static,
    ) -> Self {
        let maker = move |builder: &mut Builder| {
            let layer = make(&builder.options, builder.call.input()?.spec()?)?;
            adopt(builder, &layer)?;
            let apply: Apply = Box::new(move |call| {
                let mode = mode(call.is_training);
                let (values, mask) = layer.forward_masked(call.input()?, call.mask(), mode);
                Ok(vec![Flow::masked(values, mask)])
            });
            Ok(apply)
        };
        self.0.insert(class.to_owned(), Arc::new(maker));
        self
    }

    /// As [`layer`](Self::layer), for one that is called on a list, or gives one. It gets no masks.
    pub fn layer_of_lists<L: Layer<Vec<Tensor>, Vec<Tensor>> + Send + Sync + 'static>(
        mut self,
        class: &str,
        make: impl Fn(&Options, &[TensorSpec]) -> Result<L> + Send + Sync + 'static,
    ) -> Self {
        let maker = move |builder: &mut Builder| {
            let specs = builder.call.inputs().into_iter().map(|flow| flow.values.spec().cloned());
            let layer = make(&builder.options, &specs.collect::<Result<Vec<_>>>()?)?;
            adopt(builder, &layer)?;
            let apply: Apply = Box::new(move |call| {
                let inputs = call.inputs().into_iter().map(|flow| flow.values).collect();
                let outputs = layer.forward(inputs, mode(call.is_training));
                Ok(outputs.into_iter().map(Flow::from).collect())
            });
            Ok(apply)
        };
        self.0.insert(class.to_owned(), Arc::new(maker));
        self
    }

    pub(super) fn maker_of(&self, layer: &Value) -> Option<&Maker> {
        let own = layer["config"]["name"].as_str().filter(|_| class_of(layer) == "Lambda");
        let names = own.into_iter().chain(layer["registered_name"].as_str());
        let maker = names.chain([class_of(layer)]).find_map(|name| self.0.get(name));
        maker.filter(|_| !is_operation(layer)).map(|maker| &**maker)
    }
}

pub(super) fn mode(is_training: bool) -> Mode {
    if is_training { Mode::Training } else { Mode::Inference }
}

/// Makes the variables of `module` those of the layer that is being built.
fn adopt(builder: &mut Builder, module: &dyn Module) -> Result<()> {
    let (mut own, mut outcome) = (Vec::<(String, Variable)>::new(), Ok(()));
    module.children(&mut |name, child| match child.as_variable() {
        Some(variable) => own.push((name.to_owned(), variable.clone())),
        None if child.variables().is_empty() => {}
        None => {
            let adopted = builder.holder((name, name), |inner| adopt(inner, child));
            outcome = outcome.clone().and(adopted);
        }
    });
    // Keras stores the trainable ones first, and not the state of a random stream.
    own.sort_by_key(|(_, variable)| !variable.trainable());
    for (name, variable) in own {
        match variable.dtype().is_differentiable() {
            true => builder.store(&name, variable),
            false => builder.keep(&name, None, variable),
        };
    }
    outcome
}

impl fmt::Debug for LoadOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LoadOptions").field("layers", &self.0.keys()).finish()
    }
}
