//! Building the layers that a description names.

use std::cell::RefCell;
use std::collections::HashMap;
use std::sync::Arc;

use serde_json::Value;
use tapeflow_formats::keras_archive::Members;

use super::builder::{Builder, Site, Workshop};
use super::call::{Call, Flow};
use super::config::topology::{Argument, is_model, is_operation, name_of_layer};
use super::config::version::Version;
use super::custom::LoadOptions;
use super::layers::class_of_layer;
use super::network::{Catalogue, Network};
use super::unit::Unit;
use crate::engine::autodiff::without_recording;
use crate::engine::error::error;
use crate::engine::graph::collecting_penalties;
use crate::engine::graph::trace::Trace;
use crate::{Result, Tensor, TensorSpec};

pub(super) struct Assembly<'a> {
    version: Version,
    members: &'a Members,
    custom: &'a LoadOptions,
    /// Layers that are built already, by their names and the number of models around them.
    given: HashMap<(usize, String), Arc<Unit>>,
    /// The layers that several models have, by the number that the file gives each.
    shared: RefCell<HashMap<u64, Arc<Unit>>>,
    /// Shapes are found by tracing, so nothing is computed, drawn or assigned.
    trace: Arc<Trace>,
}

impl<'a> Assembly<'a> {
    pub(super) fn new(version: Version, members: &'a Members, custom: &'a LoadOptions) -> Self {
        let (given, shared, trace) = Default::default();
        Self { version, members, custom, given, shared, trace }
    }

    pub(super) fn reusing(self, units: impl IntoIterator<Item = (usize, Arc<Unit>)>) -> Self {
        Self {
            given: units
                .into_iter()
                .map(|(depth, unit)| ((depth, unit.name.clone()), unit))
                .collect(),
            ..self
        }
    }

    /// Builds the outermost model. The weights of new layers have no values.
    pub(super) fn model(&self, model: &Value) -> Result<(Arc<Unit>, Arc<Network>)> {
        self.network(model, &Site::default(), &Call::on(Argument::List(Vec::new()), false))
    }

    fn network(
        &self,
        model: &Value,
        site: &Site,
        call: &Call,
    ) -> Result<(Arc<Unit>, Arc<Network>)> {
        let mut builder = Builder::new(self, (model, site, call), false, false)?;
        let network = Arc::new(Network::build(&mut builder, self)?);
        if let [output] = &network.outputs[..] {
            builder.unit.ending = network.ending(output);
        }
        let own = Arc::clone(&network);
        builder.unit.apply = Box::new(move |call| own.run(call.inputs(), call.is_training));
        Ok((Arc::new(builder.unit), network))
    }

    fn new_unit(&self, layer: &Value, site: &Site, call: &Call) -> Result<Arc<Unit>> {
        if let Some(make) = self.custom.maker_of(layer) {
            let mut builder = Builder::new(self, (layer, site, call), true, true)?;
            builder.unit.apply = make(&mut builder)?;
            return Ok(Arc::new(builder.unit));
        }
        if is_model(layer) {
            return Ok(self.network(layer, site, call)?.0);
        }
        let class = class_of_layer(layer).ok_or_else(|| error!(Unsupported, "it is no layer"))?;
        let has_policy = !is_operation(layer);
        let mut builder = Builder::new(self, (layer, site, call), has_policy, class.rounds_inputs)?;
        builder.unit.passes_masks = class.passes_masks;
        builder.unit.apply = (class.build)(&mut builder)?;
        Ok(Arc::new(builder.unit))
    }
}

impl Workshop for Assembly<'_> {
    fn build(&self, layer: &Value, site: &Site, call: &Call) -> Result<Arc<Unit>> {
        let depth = site.path.matches("layers/").count();
        let given = self.given.get(&(depth, name_of_layer(layer).to_owned())).cloned();
        let id = layer["shared_object_id"].as_u64();
        let known = given.or_else(|| self.shared.borrow().get(&id?).cloned());
        let unit = known.map_or_else(|| self.new_unit(layer, site, call), Ok)?;
        self.shared.borrow_mut().extend(id.map(|id| (id, Arc::clone(&unit))));
        Ok(unit)
    }

    fn trace(&self, body: &dyn Fn() -> Result<Call>) -> Result<Call> {
        without_recording(|| self.trace.enter(body))
    }

    fn infer(&self, unit: &Unit, call: &Call) -> Result<Vec<Flow>> {
        // The layer's penalties are symbolic too, and must reach no loss.
        let traced = || without_recording(|| self.trace.enter(|| unit.call(call)));
        let outputs = collecting_penalties(traced).0?;
        outputs.iter().try_for_each(|flow| flow.values.shape()?.check_limits())?;
        Ok(outputs)
    }

    fn asset(&self, path: &str) -> Option<&[u8]> {
        self.members.get(&format!("assets/{path}")).map(Vec::as_slice)
    }

    fn version(&self) -> Version {
        self.version
    }
}

impl Catalogue for Assembly<'_> {
    fn arguments_of(&self, layer: &Value) -> &'static str {
        class_of_layer(layer).map_or("inputs", |class| class.arguments)
    }

    fn symbol(&self, spec: TensorSpec) -> Tensor {
        self.trace.symbol(spec)
    }
}
