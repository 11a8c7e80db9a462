//! Which layers a model has, and what each is called on. This is Keras 3's form.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};

use serde_json::{Value, json};

use super::json::{class_of, items, snake_case, unwrapped};
use super::options::shown;
use crate::Result;
use crate::engine::error::{ensure, error};

/// An argument of a call, whose tensors are `T`s.
#[derive(Clone)]
pub(crate) enum Argument<T> {
    Tensor(T),
    /// A list that has a tensor somewhere.
    List(Vec<Self>),
    Literal(Value),
}

impl<T> Argument<T> {
    pub(crate) fn map<U>(&self, change: &impl Fn(&T) -> Result<U>) -> Result<Argument<U>> {
        Ok(match self {
            Self::Tensor(tensor) => Argument::Tensor(change(tensor)?),
            Self::List(all) => {
                Argument::List(all.iter().map(|own| own.map(change)).collect::<Result<_>>()?)
            }
            Self::Literal(value) => Argument::Literal(value.clone()),
        })
    }

    pub(crate) fn tensors(&self) -> Vec<&T> {
        match self {
            Self::Tensor(tensor) => vec![tensor],
            Self::List(all) => all.iter().flat_map(Self::tensors).collect(),
            Self::Literal(_) => Vec::new(),
        }
    }
}

/// One call of one layer, by their places.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct CallId {
    pub(crate) layer: usize,
    pub(crate) call: usize,
}

/// One output of a call.
#[derive(Clone, Copy)]
pub(crate) struct Port {
    pub(crate) of: CallId,
    pub(crate) output: usize,
}

impl Port {
    fn first_of(layer: usize) -> Self {
        Self { of: CallId { layer, call: 0 }, output: 0 }
    }
}

/// The arguments of a call.
#[derive(Clone, Default)]
pub(crate) struct Node {
    pub(crate) positional: Vec<Argument<Port>>,
    pub(crate) named: BTreeMap<String, Argument<Port>>,
}

impl Node {
    pub(crate) fn ports(&self) -> impl DoubleEndedIterator<Item = Port> {
        self.positional.iter().chain(self.named.values()).flat_map(Argument::tensors).copied()
    }
}

pub(crate) struct Topology<'a> {
    /// The serialised layers and operations. An input has one call, without arguments.
    pub(crate) layers: Vec<(&'a Value, Vec<Node>)>,
    pub(crate) inputs: Vec<usize>,
    /// Each with its key, if the outputs are a dictionary.
    pub(crate) outputs: Vec<(Option<String>, Port)>,
}

pub(crate) fn is_model(object: &Value) -> bool {
    matches!(class_of(object), "Sequential" | "Functional") && object["config"]["layers"].is_array()
}

pub(crate) fn is_input(layer: &Value) -> bool {
    class_of(layer) == "InputLayer"
}

/// Whether this is a node of `keras.ops`. Some have the names of layers.
pub(crate) fn is_operation(layer: &Value) -> bool {
    layer["module"].as_str().is_some_and(|module| module.starts_with("keras.src.ops"))
}

pub(crate) fn name_of_layer(layer: &Value) -> &str {
    layer["config"]["name"].as_str().or(layer["name"].as_str()).unwrap_or_default()
}

/// A name as Keras 3 allows it.
pub(crate) fn legal(name: &str) -> String {
    name.replace('/', "_")
}

/// The layers that Keras lists for `model`, and whose weights it stores by their places.
pub(crate) fn listed_layers(model: &Value) -> impl Iterator<Item = &Value> {
    let is_sequential = class_of(model) == "Sequential";
    let layers = items(&model["config"]["layers"]).iter();
    layers.filter(move |layer| !(is_operation(layer) || is_sequential && is_input(layer)))
}

/// The names that Keras stores a list of layers under, in order: `dense`, `dense_1` and so on.
pub(crate) fn stored_names<'a>(layers: impl IntoIterator<Item = &'a Value>) -> Vec<String> {
    let mut counts = HashMap::new();
    let name = |layer| {
        let name = snake_case(class_of(layer));
        match *counts.entry(name.clone()).and_modify(|count| *count += 1).or_insert(0) {
            0 => name,
            count => format!("{name}_{count}"),
        }
    };
    layers.into_iter().map(name).collect()
}

/// Stands for the input of a `Sequential` that does not list one.
static IMPLIED_INPUT: Value = Value::Null;

impl<'a> Topology<'a> {
    pub(crate) fn of(model: &'a Value) -> Result<Self> {
        let layers = items(&model["config"]["layers"]);
        if class_of(model) == "Sequential" {
            return Ok(Self::chain(layers));
        }
        let mut places = HashMap::new();
        for (place, layer) in layers.iter().enumerate() {
            let name = name_of_layer(layer);
            let is_new = places.insert(name, place).is_none();
            ensure!(is_new, Damaged, "two layers are called {name:?}");
        }
        let reader = Reader { places };
        let nodes = |layer: &Value| match is_input(layer) {
            true => Ok(vec![Node::default()]),
            false => items(&layer["inbound_nodes"]).iter().map(|node| reader.node(node)).collect(),
        };
        let ends = |name| reader.ends(&model["config"][name], None, Vec::new());
        let (inputs, mut outputs) = (ends("input_layers")?, ends("output_layers")?);
        for (_, Port { of, .. }) in &mut outputs {
            // Here alone, the call that a functional model is made of counts too.
            let is_functional = class_of(&layers[of.layer]) == "Functional";
            of.call = of.call.saturating_sub(is_functional.into());
        }
        let inputs: Vec<_> = inputs.into_iter().map(|(_, port)| port.of.layer).collect();
        let are_inputs = inputs.iter().all(|&place| is_input(&layers[place]));
        ensure!(are_inputs && !outputs.is_empty(), Damaged, "the model lacks inputs or outputs");
        let layers = layers.iter().map(|layer| Ok((layer, nodes(layer)?)));
        Ok(Self { layers: layers.collect::<Result<_>>()?, inputs, outputs })
    }

    fn chain(layers: &'a [Value]) -> Self {
        let implied = (!layers.first().is_some_and(is_input)).then_some(&IMPLIED_INPUT);
        let called = |(place, layer): (usize, &'a Value)| {
            let input = place.checked_sub(1).map(|last| Argument::Tensor(Port::first_of(last)));
            (layer, vec![Node { positional: Vec::from_iter(input), ..Node::default() }])
        };
        let layers: Vec<_> = implied.into_iter().chain(layers).enumerate().map(called).collect();
        Self { inputs: vec![0], outputs: vec![(None, Port::first_of(layers.len() - 1))], layers }
    }

    pub(crate) fn node(&self, id: CallId) -> Result<&Node> {
        let (layer, nodes) = &self.layers[id.layer];
        let missing = || error!(Damaged, "{:?} has no call {}", name_of_layer(layer), id.call);
        nodes.get(id.call).ok_or_else(missing)
    }

    /// The calls that the outputs need, each after those that it reads. `visit` sees each on the
    /// way down from the outputs.
    fn schedule(&self, mut visit: impl FnMut(CallId)) -> Result<Vec<CallId>> {
        let mut pending: Vec<_> = self.outputs.iter().rev().map(|own| (own.1.of, false)).collect();
        let (mut is_done, mut order) = (HashMap::new(), Vec::new());
        while let Some((id, has_inputs)) = pending.pop() {
            match is_done.get(&id) {
                Some(true) => {}
                Some(false) => {
                    let name = name_of_layer(self.layers[id.layer].0);
                    ensure!(has_inputs, Damaged, "the layer {name:?} is its own input");
                    is_done.insert(id, true);
                    order.push(id);
                }
                None => {
                    visit(id);
                    is_done.insert(id, false);
                    pending.push((id, true));
                    pending.extend(self.node(id)?.ports().rev().map(|port| (port.of, false)));
                }
            }
        }
        Ok(order)
    }

    /// The `config` of the functional model that has just what the outputs need.
    pub(crate) fn to_config(&self, name: &str) -> Result<Value> {
        let (order, places) = self.keras_order()?;
        let calls_of = |layer| {
            let mut calls: Vec<_> = order.iter().filter(|id| id.layer == layer).collect();
            calls.sort_by_key(|id| id.call);
            calls
        };
        let history = |Port { of, output }: Port, skipped: usize| {
            let call = calls_of(of.layer).iter().take_while(|id| id.call < of.call).count();
            json!([name_of_layer(self.layers[of.layer].0), call + skipped, output])
        };
        let written = |argument: &Argument<Port>| argument_json(argument, &|port| history(port, 0));
        let layers = places.iter().map(|&place| {
            let (layer, nodes) = &self.layers[place];
            let nodes = calls_of(place).into_iter().filter(|_| !is_input(layer)).map(|id| {
                let Node { positional, named } = &nodes[id.call];
                let named = named.iter().map(|(name, own)| (name.clone(), written(own)));
                json!({
                    "args": positional.iter().map(written).collect::<Value>(),
                    "kwargs": named.collect::<serde_json::Map<_, _>>(),
                })
            });
            let mut layer = (*layer).clone();
            layer["name"] = name_of_layer(&layer).into();
            layer["inbound_nodes"] = nodes.collect();
            layer
        });
        let inputs = self.inputs.iter().filter(|place| places.contains(place));
        let inputs = inputs.map(|&place| history(Port::first_of(place), 0));
        let outputs = self.outputs.iter().map(|&(_, port)| {
            history(port, (class_of(self.layers[port.of.layer].0) == "Functional").into())
        });
        let lone_or_list =
            |all: Vec<Value>| if all.len() == 1 { all[0].clone() } else { all.into() };
        Ok(json!({
            "name": name,
            "layers": layers.collect::<Value>(),
            "input_layers": lone_or_list(inputs.collect()),
            "output_layers": lone_or_list(outputs.collect()),
        }))
    }

    /// The calls that are needed, and their layers as Keras lists them: the farthest from the
    /// outputs first. It stores weights by that order, and works it out anew when it loads.
    fn keras_order(&self) -> Result<(Vec<CallId>, Vec<usize>)> {
        let mut places = Vec::new();
        let order = self.schedule(|id| {
            places.extend(Some(id.layer).filter(|layer| !places.contains(layer)));
        })?;
        let depths = self.depths(&order)?;
        let mut of_layers = vec![0; self.layers.len()];
        depths.iter().for_each(|(id, depth)| of_layers[id.layer] = of_layers[id.layer].max(*depth));
        places.sort_by_key(|&place| Reverse(of_layers[place]));
        Ok((order, places))
    }

    /// The calls that the outputs need, in the order in which Keras makes them. It shows in the
    /// statistics of a layer that is called twice.
    pub(crate) fn calls(&self) -> Result<Vec<CallId>> {
        let mut depths = self.depths(&self.schedule(drop)?)?;
        depths.sort_by_key(|&(_, depth)| Reverse(depth));
        Ok(depths.into_iter().map(|(id, _)| id).collect())
    }

    /// How far each call in a `schedule` is from the outputs, in the order in which Keras meets
    /// them.
    fn depths(&self, schedule: &[CallId]) -> Result<Vec<(CallId, usize)>> {
        let (mut met, mut places) = (Vec::new(), HashMap::new());
        let mut deepen = |id: CallId, depth: usize| {
            let place = *places.entry(id).or_insert(met.len());
            met.resize(met.len().max(place + 1), (id, 0));
            met[place].1 = depth.max(met[place].1);
            met[place].1
        };
        let mut of_layers = vec![0; self.layers.len()];
        for &id in schedule.iter().rev() {
            of_layers[id.layer] = deepen(id, of_layers[id.layer]);
            self.node(id)?.ports().for_each(|port| _ = deepen(port.of, of_layers[id.layer] + 1));
        }
        Ok(met)
    }
}

/// The serialised tensor that has this `history`. Keras reads nothing else of it.
pub(crate) fn tensor_json(history: Value) -> Value {
    let config = json!({"shape": [], "dtype": "float32", "keras_history": history});
    json!({"class_name": "__keras_tensor__", "config": config})
}

fn argument_json(argument: &Argument<Port>, history: &impl Fn(Port) -> Value) -> Value {
    match argument {
        Argument::Tensor(port) => tensor_json(history(*port)),
        Argument::List(all) => all.iter().map(|own| argument_json(own, history)).collect(),
        Argument::Literal(value) => value.clone(),
    }
}

struct Reader<'a> {
    places: HashMap<&'a str, usize>,
}

impl Reader<'_> {
    fn port(&self, history: &Value) -> Result<Port> {
        let index = |value: &Value| usize::try_from(value.as_u64()?).ok();
        let port = || {
            let [name, call, output] = items(history) else { return None };
            let of = CallId { layer: *self.places.get(name.as_str()?)?, call: index(call)? };
            Some(Port { of, output: index(output)? })
        };
        port().ok_or_else(|| error!(Damaged, "{} is not the output of a layer", shown(history)))
    }

    fn node(&self, node: &Value) -> Result<Node> {
        let positional = items(&node["args"]).iter().map(|own| self.argument(own));
        let named = node["kwargs"].as_object().into_iter().flatten();
        let named = named.map(|(name, own)| Ok((name.clone(), self.argument(own)?)));
        Ok(Node {
            positional: positional.collect::<Result<_>>()?,
            named: named.collect::<Result<_>>()?,
        })
    }

    /// A dictionary of tensors becomes their list, in the order of the keys.
    fn argument(&self, value: &Value) -> Result<Argument<Port>> {
        let parts: Vec<_> = match unwrapped(value) {
            _ if class_of(value) == "__keras_tensor__" => {
                return self.port(&value["config"]["keras_history"]).map(Argument::Tensor);
            }
            Value::Array(items) => items.iter().collect(),
            Value::Object(entries) => entries.values().collect(),
            _ => Vec::new(),
        };
        let parts =
            parts.into_iter().map(|part| self.argument(part)).collect::<Result<Vec<_>>>()?;
        let is_literal = parts.iter().all(|part| matches!(part, Argument::Literal(_)));
        Ok(if is_literal { Argument::Literal(value.clone()) } else { Argument::List(parts) })
    }

    /// Adds the inputs or the outputs in `value` to `found`, each with its innermost key.
    fn ends(
        &self,
        value: &Value,
        key: Option<&String>,
        mut found: Vec<(Option<String>, Port)>,
    ) -> Result<Vec<(Option<String>, Port)>> {
        match unwrapped(value) {
            Value::Object(entries) => {
                entries.iter().try_fold(found, |found, (key, own)| self.ends(own, Some(key), found))
            }
            Value::Array(items) if !items.first().is_some_and(Value::is_string) => {
                items.iter().try_fold(found, |found, own| self.ends(own, None, found))
            }
            history => {
                found.push((key.cloned(), self.port(history)?));
                Ok(found)
            }
        }
    }
}
