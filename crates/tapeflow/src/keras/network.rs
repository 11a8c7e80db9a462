//! A `Sequential` or functional model: calls of layers, in order.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use serde_json::Value;

use super::builder::Builder;
use super::call::{Call, Flow, INPUTS};
use super::config::json::class_of;
use super::config::options::{Options, dtype_called};
use super::config::topology::{
    Argument, CallId, Node, Port, Topology, is_input, listed_layers, name_of_layer, stored_names,
};
use super::unit::Unit;
use crate::engine::error::{ensure, error};
use crate::engine::ops::cast::cast_if_needed;
use crate::engine::ops::require::require_shape;
use crate::saved_model::LastLayer;
use crate::{DType, Dim, Error, Result, Shape, Tensor, TensorSpec, expand_dims, squeeze};

/// The most calls of layers that one call of a model may make. Models within models multiply them.
const MAX_CALLS: usize = 1 << 16;

pub(super) struct Network {
    pub(super) inputs: Vec<(String, TensorSpec)>,
    pub(super) steps: Vec<Step>,
    pub(super) outputs: Vec<Output>,
}

/// An output of an earlier step. The inputs count as the first steps.
#[derive(Clone, Copy)]
pub(super) struct Source {
    pub(super) step: usize,
    output: usize,
}

pub(super) struct Step {
    pub(super) unit: Arc<Unit>,
    pub(super) arguments: BTreeMap<String, Argument<Source>>,
    /// Whether this call trains, if it says so itself.
    is_training: Option<bool>,
    pub(super) specs: Vec<TensorSpec>,
    /// The steps whose outputs nothing needs after this one.
    last_reads: Vec<usize>,
}

pub(super) struct Output {
    /// As `model.export` names it.
    pub(super) name: String,
    /// As `compile` does: its key, or its layer's name.
    pub(super) label: String,
    pub(super) spec: TensorSpec,
    pub(super) source: Source,
}

/// What a model needs of its workshop, besides what any layer does.
pub(super) trait Catalogue {
    /// The names of the arguments that `layer` takes, in order.
    fn arguments_of(&self, layer: &Value) -> &'static str;

    fn symbol(&self, spec: TensorSpec) -> Tensor;
}

/// The batch that an `InputLayer` describes.
pub(super) fn input_spec(layer: &Value) -> Result<TensorSpec> {
    let options = Options::of(layer);
    let shape: Shape = options.get::<Vec<Option<usize>>>("batch_shape")?.into_iter().collect();
    shape.check_limits()?;
    Ok(TensorSpec::new(dtype_called(&options.or("dtype", "float32".to_owned())?)?, shape))
}

impl Network {
    /// Builds the layers of the model that `builder` is for, and makes them its parts.
    pub(super) fn build(builder: &mut Builder, catalogue: &dyn Catalogue) -> Result<Self> {
        let topology = Topology::of(builder.layer)?;
        let listed: Vec<_> = listed_layers(builder.layer).collect();
        let paths = stored_names(listed.iter().copied()).into_iter();
        let paths: Vec<_> = paths.map(|name| format!("layers/{name}")).collect();
        let path_of: HashMap<_, _> =
            listed.iter().map(|&layer| std::ptr::from_ref(layer)).zip(&paths).collect();

        let mut network = Self { inputs: Vec::new(), steps: Vec::new(), outputs: Vec::new() };
        let (mut flows, mut places) = (Vec::new(), HashMap::new());
        let given = builder.call.inputs();
        for (index, &layer) in topology.inputs.iter().enumerate() {
            let (name, spec) = match (topology.layers[layer].0, given.first()) {
                (layer, _) if is_input(layer) => (name_of_layer(layer), input_spec(layer)?),
                (_, Some(flow)) => (INPUTS, flow.values.spec()?.clone()),
                (_, None) => return Err(error!(Unsupported, "the model was saved unbuilt")),
            };
            places.insert(CallId { layer, call: 0 }, index);
            flows.push(vec![Flow::from(catalogue.symbol(spec.clone()))]);
            network.inputs.push((name.to_owned(), spec));
        }

        let mut units = HashMap::<usize, Arc<Unit>>::new();
        for id in topology.calls()? {
            if places.contains_key(&id) {
                continue;
            }
            let layer = topology.layers[id.layer].0;
            let mut add = || {
                ensure!(!is_input(layer), Damaged, "it is not among the model's inputs");
                let source =
                    |port: &Port| Ok(Source { step: places[&port.of], output: port.output });
                let mut arguments =
                    bind(topology.node(id)?, catalogue.arguments_of(layer), source)?;
                let is_training = match arguments.remove("training") {
                    Some(Argument::Literal(flag)) => flag.as_bool(),
                    None => None,
                    Some(_) => return Err(error!(Unsupported, "`training` cannot be a tensor")),
                };
                let is_training = is_training.filter(|_| builder.version.heeds_recorded_mode());
                // Keras's shapes are those of training, which a random crop changes.
                let call = resolve(&arguments, &flows, true)?;
                let unit = match units.get(&id.layer) {
                    Some(unit) => Arc::clone(unit),
                    None => {
                        let path = path_of.get(&std::ptr::from_ref(layer));
                        let site = builder.inner_site(path.map_or("", |path| path));
                        builder.workshop.build(layer, &site, &call)?
                    }
                };
                builder.unit.calls = builder.unit.calls.saturating_add(unit.calls);
                ensure!(
                    builder.unit.calls <= MAX_CALLS,
                    TooLarge,
                    "a model makes at most 2¹⁶ calls"
                );
                let outputs = builder.workshop.infer(&unit, &call)?;
                let specs = outputs.iter().map(|flow| flow.values.spec().cloned());
                let specs = specs.collect::<Result<_>>()?;
                Ok((Step { unit, arguments, is_training, specs, last_reads: Vec::new() }, outputs))
            };
            let (step, outputs) = add().map_err(|error| error.within(label(layer)))?;
            units.insert(id.layer, Arc::clone(&step.unit));
            places.insert(id, flows.len());
            flows.push(outputs);
            network.steps.push(step);
        }

        for (index, (key, port)) in topology.outputs.iter().enumerate() {
            let source = Source { step: places[&port.of], output: port.output };
            network.outputs.push(Output {
                name: key.clone().unwrap_or(format!("output_{index}")),
                label: key
                    .as_deref()
                    .unwrap_or(name_of_layer(topology.layers[port.of.layer].0))
                    .into(),
                spec: source.of(&flows)?.values.spec()?.clone(),
                source,
            });
        }
        for (place, &(layer, _)) in topology.layers.iter().enumerate() {
            match (path_of.get(&std::ptr::from_ref(layer)), units.remove(&place)) {
                (Some(&path), Some(unit)) => builder.unit.parts.push((path.clone(), unit)),
                (Some(_), None) => {
                    ensure!(is_input(layer), Damaged, "no output needs {}", label(layer))
                }
                (None, _) => {}
            }
        }
        network.note_last_reads();
        Ok(network)
    }

    /// What makes `output`.
    pub(super) fn ending(&self, output: &Output) -> LastLayer {
        let step = output.source.step.checked_sub(self.inputs.len());
        step.map_or(LastLayer::Other, |step| self.steps[step].unit.ending)
    }

    fn note_last_reads(&mut self) {
        let mut is_needed = vec![false; self.inputs.len() + self.steps.len()];
        self.outputs.iter().for_each(|output| is_needed[output.source.step] = true);
        for step in self.steps.iter_mut().rev() {
            let read = step.arguments.values().flat_map(Argument::tensors).map(|own| own.step);
            step.last_reads =
                read.filter(|&read| !std::mem::replace(&mut is_needed[read], true)).collect();
        }
    }

    pub(super) fn run(&self, inputs: Vec<Flow>, is_training: bool) -> Result<Vec<Flow>> {
        let (count, given) = (self.inputs.len(), inputs.len());
        ensure!(count == given, InvalidArgument, "the model takes {count} inputs, not {given}");
        let mut flows = Vec::with_capacity(count + self.steps.len());
        for (flow, (name, spec)) in inputs.into_iter().zip(&self.inputs) {
            let values = fitted(flow.values, spec);
            let values =
                values.map_err(|error| error.within(format_args!("the input {name:?}")))?;
            flows.push(vec![Flow { values, ..flow }]);
        }
        for Step { unit, arguments, is_training: own, last_reads, .. } in &self.steps {
            let call = resolve(arguments, &flows, own.unwrap_or(is_training))?;
            last_reads.iter().for_each(|&step| flows[step].clear());
            let within = |error: Error| error.within(described(&unit.name, &unit.class));
            flows.push(unit.call(&call).map_err(within)?);
        }
        self.outputs.iter().map(|output| output.source.of(&flows)).collect()
    }
}

impl Output {
    pub(super) fn is_called(&self, name: &str) -> bool {
        self.name == name || self.label == name
    }
}

impl Source {
    fn of(self, flows: &[Vec<Flow>]) -> Result<Flow> {
        let flow = flows[self.step].get(self.output).cloned();
        flow.ok_or_else(|| error!(Damaged, "a layer has no output {}", self.output))
    }
}

/// The arguments of `node`, by the `names` that a layer has for them.
fn bind(
    node: &Node,
    names: &str,
    source: impl Fn(&Port) -> Result<Source>,
) -> Result<BTreeMap<String, Argument<Source>>> {
    let names: Vec<_> = names.split(' ').map(|name| name.trim_end_matches('?')).collect();
    let (given, most) = (node.positional.len(), names.len());
    ensure!(given <= most, Unsupported, "it is called with {given} arguments, and takes {most}");
    let named = node.named.iter().map(|(name, argument)| (name.as_str(), argument));
    let all = names.iter().copied().zip(&node.positional).chain(named);
    let own_name = |name| String::from(if name == names[0] { INPUTS } else { name });
    all.map(|(name, argument)| Ok((own_name(name), argument.map(&source)?))).collect()
}

fn resolve(
    arguments: &BTreeMap<String, Argument<Source>>,
    flows: &[Vec<Flow>],
    is_training: bool,
) -> Result<Call> {
    let value = |source: &Source| source.of(flows);
    let arguments = arguments.iter().map(|(name, own)| Ok((name.clone(), own.map(&value)?)));
    Ok(Call { arguments: arguments.collect::<Result<_>>()?, is_training, dtype: DType::F32 })
}

/// `x` as an input of `spec`. As in Keras, it may have or lack a last axis of 1, and its batch may
/// have any size.
fn fitted(x: Tensor, spec: &TensorSpec) -> Result<Tensor> {
    let (shape, rank) = (x.shape()?, spec.shape.rank());
    let ends_in_one = |shape: &Shape| shape.iter().last() == Some(Some(1));
    let x = match shape.rank() {
        own if own == rank + 1 && ends_in_one(shape) => squeeze(x, -1),
        own if own + 1 == rank && ends_in_one(&spec.shape) => expand_dims(x, -1),
        _ => x,
    };
    let any_batch = if rank > 0 { spec.shape.with_size(0, None) } else { spec.shape.clone() };
    let x = cast_if_needed(x, spec.dtype);
    TensorSpec::new(spec.dtype, any_batch.clone()).check_fit(x.spec()?, "it")?;
    let size = |(axis, size): (usize, Option<usize>)| size.map_or(x.dim(axis as isize), Dim::from);
    let sizes: Vec<_> = any_batch.iter().enumerate().map(size).collect();
    require_shape(x, &sizes, "the input")
}

fn described(name: &str, class: &str) -> String {
    format!("the layer {name:?} ({})", class.escape_debug())
}

pub(super) fn label(layer: &Value) -> String {
    described(name_of_layer(layer), class_of(layer))
}
