//! Keras 2's lists of what each layer is called on, in Keras 3's form.

use std::collections::HashMap;

use serde_json::{Value, json};

use super::functions::operation;
use crate::keras::config::json::{class_of, items, unwrapped};
use crate::keras::config::topology::{legal, name_of_layer, tensor_json};
use crate::keras::layers::class_of_layer;

/// The `[layer, call, output]` that `value` is, if it is one.
fn history(value: &Value) -> Option<(&str, u64, &Value)> {
    match items(value) {
        [Value::String(name), call, output, ..] if output.is_i64() => {
            Some((name, call.as_u64()?, output))
        }
        _ => None,
    }
}

/// Calls `visit` on each history within `value`.
fn histories(value: &Value, visit: &mut dyn FnMut(&str, u64)) {
    history(value).into_iter().for_each(|(name, call, _)| visit(name, call));
    match unwrapped(value) {
        Value::Array(all) => all.iter().for_each(|own| histories(own, visit)),
        Value::Object(all) => all.values().for_each(|own| histories(own, visit)),
        _ => {}
    }
}

/// For each layer, the number of its first call. A model's own making may count as a call.
struct FirstCalls(HashMap<String, u64>);

pub(super) fn upgrade_connections(config: &mut Value) {
    let mut first = FirstCalls(HashMap::new());
    let nodes = items(&config["layers"]).iter().map(|layer| &layer["inbound_nodes"]);
    for value in nodes.chain([&config["output_layers"]]) {
        histories(value, &mut |name, call| {
            first.0.entry(name.to_owned()).and_modify(|own| *own = call.min(*own)).or_insert(call);
        });
    }
    let layers = items(&config["layers"]).iter();
    let functional = layers.filter(|layer| matches!(class_of(layer), "Functional" | "Model"));
    let functional: Vec<_> = functional.map(|layer| name_of_layer(layer).to_owned()).collect();
    for ends in ["input_layers", "output_layers"] {
        config[ends] = first.replaced(&config[ends], &|name, call, output| {
            json!([legal(name), call + u64::from(functional.iter().any(|own| own == name)), output])
        });
    }
    let layers = config["layers"].as_array_mut().into_iter().flatten();
    for layer in layers.filter(|layer| layer["config"].is_object()) {
        let nodes: Vec<_> =
            items(&layer["inbound_nodes"]).iter().map(|node| first.node(node)).collect();
        layer["name"] = legal(name_of_layer(layer)).into();
        let is_recurrent =
            class_of_layer(layer).is_some_and(|own| own.arguments.contains("initial_state"));
        match (class_of(layer), &nodes[..]) {
            ("TFOpLambda" | "SlicingOpLambda", [node]) => *layer = operation(layer, node),
            _ if is_recurrent => {
                layer["inbound_nodes"] = nodes.into_iter().map(with_state_apart).collect()
            }
            _ => layer["inbound_nodes"] = nodes.into(),
        }
    }
}

/// Keras 2 lists a recurrent layer's first state among its inputs.
fn with_state_apart(mut node: Value) -> Value {
    if let [sequences, state @ ..] = &items(&node["args"][0]).to_vec()[..] {
        (node["args"][0], node["kwargs"]["initial_state"]) = (sequences.clone(), state.into());
    }
    node
}

impl FirstCalls {
    /// `value`, with each history in it as `write` gives it.
    fn replaced(&self, value: &Value, write: &dyn Fn(&str, u64, &Value) -> Value) -> Value {
        match (history(value), unwrapped(value)) {
            (Some((name, call, output)), _) if self.0.contains_key(name) => {
                write(name, call.saturating_sub(self.0[name]), output)
            }
            (Some((name, call, output)), _) => write(name, call, output),
            (_, Value::Array(all)) if all.first().is_some_and(|own| own == "_CONSTANT_VALUE") => {
                value[2].clone()
            }
            (_, Value::Array(all)) => all.iter().map(|own| self.replaced(own, write)).collect(),
            (_, Value::Object(all)) if all.contains_key("start") => {
                json!({"class_name": "__slice__", "config": all})
            }
            (_, Value::Object(all)) => {
                all.iter().map(|(key, own)| (key.clone(), self.replaced(own, write))).collect()
            }
            _ => value.clone(),
        }
    }

    /// A node lists the tensors of its first argument, each with all the other arguments.
    fn node(&self, node: &Value) -> Value {
        let tensors = |value| {
            self.replaced(value, &|name, call, output| {
                tensor_json(json!([legal(name), call, output]))
            })
        };
        let mut entry = node;
        while let Some(inner) =
            items(entry).first().or(entry.as_object().and_then(|all| all.values().next()))
        {
            if inner.is_string() {
                break;
            }
            entry = inner;
        }
        let first = match items(node) {
            [only] => only,
            _ => node,
        };
        json!({"args": [tensors(first)], "kwargs": tensors(&entry[3]).as_object().cloned().unwrap_or_default()})
    }
}
