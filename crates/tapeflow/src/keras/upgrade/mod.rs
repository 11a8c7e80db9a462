//! The description of a model of Keras 2, or of any `.h5` file, as Keras 3 would have written it.

mod boundaries;
mod connections;
mod functions;

use serde_json::{Value, json};

use super::config::json::{class_of, is_keras, items};
use super::config::options::shown;
use super::config::topology::{is_input, is_operation, legal, name_of_layer};
use super::layers::module_of_operation;
use super::survey::{INNER_LAYERS, inner_layers};
pub(super) use boundaries::add_boundaries;
use connections::upgrade_connections;

/// Options that Keras 3 has dropped, with the classes that they meant nothing to. A value after
/// `=` is the only one that meant nothing.
const OBSOLETE: [(&str, &str); 7] = [
    ("", "batch_input_shape input_length implementation time_major=false input_dtype"),
    ("", "softmax_robust_masking=false query_shape key_shape value_shape fused"),
    ("Depthwise", "groups=1 kernel_initializer kernel_regularizer kernel_constraint"),
    ("Separable", "groups=1 kernel_initializer kernel_regularizer kernel_constraint"),
    ("Transpose", "groups=1"),
    ("SpatialDropout", "noise_shape"),
    ("", "batch_size rng_type"),
];

/// The classes that Keras 3 has dropped.
const DROPPED: &str =
    "ThresholdedReLU LocallyConnected1D LocallyConnected2D RandomHeight RandomWidth";

pub(super) fn upgraded(model: &Value, is_keras_2: bool) -> Value {
    let mut model = model.clone();
    upgrade(&mut model, is_keras_2);
    model
}

/// Whether Keras 3 computes with the upgraded `layer` what Keras 2 does.
pub(super) fn suits_keras_3(layer: &Value) -> bool {
    let has_old_sigmoid = ["activation", "recurrent_activation"]
        .iter()
        .any(|name| layer["config"][name] == "hard_sigmoid");
    !has_old_sigmoid
        && !DROPPED.split(' ').any(|class| class == class_of(layer))
        && inner_layers(layer).all(suits_keras_3)
}

fn upgrade(layer: &mut Value, is_keras_2: bool) {
    if let Some(layers) = layer["config"].as_array() {
        layer["config"] = json!({"name": "sequential", "layers": layers});
    }
    if !layer["config"].is_object() {
        return;
    }
    if class_of(layer) == "Model" {
        layer["class_name"] = "Functional".into();
    }
    if is_keras_2 && class_of(layer) == "Functional" {
        upgrade_connections(&mut layer["config"]);
    }
    if class_of(layer) == "Sequential" {
        add_input(&mut layer["config"]);
    }
    for name in INNER_LAYERS {
        match layer["config"].get_mut(name) {
            Some(Value::Array(all)) => all.iter_mut().for_each(|inner| upgrade(inner, is_keras_2)),
            Some(inner) => upgrade(inner, is_keras_2),
            None => {}
        }
    }
    // In an `.h5` file of Keras 3, only the lack of this option tells an operation from a layer.
    let is_bare = !is_keras_2 && layer["config"].get("trainable").is_none();
    if let Some(module) = module_of_operation(class_of(layer)).filter(|_| is_bare) {
        (layer["module"], layer["registered_name"]) = (module.into(), layer["class_name"].clone());
    }
    if !is_operation(layer) {
        upgrade_options(layer, is_keras_2);
    }
}

fn upgrade_options(layer: &mut Value, is_keras_2: bool) {
    let (class, is_input) = (class_of(layer).to_owned(), is_input(layer));
    let is_users = layer["class_name"] != *class
        || layer["registered_name"].as_str().is_some_and(|name| name.contains('>'));
    let module = match &*class {
        "Functional" => "keras.src.models.functional",
        "Sequential" => "keras",
        "LayerScale" | "StochasticDepth" => "keras.src.applications.convnext",
        "CustomScaleLayer" => "keras.src.applications.inception_resnet_v2",
        _ => "keras.layers",
    };
    if !is_users && layer["module"].as_str().is_none_or(is_keras) {
        layer["module"] = module.into();
        layer["registered_name"] = module.contains(".src.").then(|| class.clone()).into();
    }
    let Some(fields) = layer.as_object_mut().filter(|_| is_keras_2) else { return };
    // Keras 3 builds each layer anew, by calling it.
    fields.retain(|name, _| !matches!(&**name, "build_config" | "compile_config"));
    let Some(Value::Object(options)) = fields.get_mut("config") else { return };

    let mut rename =
        |old: &str, new: &str| options.remove(old).map(|own| options.insert(new.to_owned(), own));
    match &*class {
        "LeakyReLU" => rename("alpha", "negative_slope"),
        _ if is_input => rename("batch_input_shape", "batch_shape"),
        _ => None,
    };
    let obsolete = OBSOLETE.iter().filter(|(part, _)| class.contains(part));
    for word in obsolete.flat_map(|(_, words)| words.split(' ')) {
        let (name, only) =
            word.split_once('=').map_or((word, None), |(name, only)| (name, Some(only)));
        options.retain(|own, value| own != name || only.is_some_and(|only| shown(value) != only));
    }
    if class.starts_with("GRU") {
        options.entry("reset_after").or_insert(false.into());
    }
    for (name, value) in options {
        match (&**name, &*value) {
            ("name", Value::String(own)) => *value = legal(own).into(),
            ("axis", Value::Array(axes)) if class == "BatchNormalization" && axes.len() == 1 => {
                *value = axes[0].clone()
            }
            ("dtype", Value::Object(_)) => *value = value["config"]["name"].clone(),
            (_, Value::Object(_)) if name.ends_with("initializer") => {
                value
                    .get_mut("config")
                    .and_then(Value::as_object_mut)
                    .map(|own| own.remove("dtype"));
            }
            _ => {}
        }
    }
}

/// Old files give the shape of a `Sequential`'s input to its first layer.
fn add_input(config: &mut Value) {
    let first = &config["layers"][0];
    let shape = first["config"].get("batch_input_shape").or(config.get("build_input_shape"));
    let Some(shape) = shape.filter(|shape| !is_input(first) && !shape.is_null()) else { return };
    let name = format!("{}_input", name_of_layer(first));
    let dtype = first["config"]["dtype"].as_str().unwrap_or("float32");
    let options = json!({"name": name, "batch_shape": shape, "dtype": dtype});
    let input = json!({"class_name": "InputLayer", "config": options});
    config["layers"] = [&[input], items(&config["layers"])].concat().into();
}
