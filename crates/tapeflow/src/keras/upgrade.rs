//! The description of a model of Keras 2, or of any `.h5` file, as Keras 3 would have written it.

use std::collections::HashMap;

use serde_json::{Map, Value, json};

use super::config::json::{class_of, is_keras, items, unwrapped};
use super::config::options::shown;
use super::config::topology::{
    is_input, is_operation, listed_layers, name_of_layer, stored_names, tensor_json,
};
use super::layers::{class_of_layer, module_of_operation, operation_called};
use super::survey::{INNER_LAYERS, inner_layers};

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

/// TensorFlow's functions, by the last part of their names, with the operation that each is and its
/// arguments. An argument after `:` becomes the operation's option or argument of that name.
const FUNCTIONS: &str = "
    add=Add,x:x1,y:x2 subtract=Subtract,x:x1,y:x2 multiply=Multiply,x:x1,y:x2
    truediv=TrueDivide,x:x1,y:x2 divide=Divide,x:x1,y:x2 pow=Power,x:x1,y:x2
    maximum=Maximum,x:x1,y:x2 minimum=Minimum,x:x1,y:x2 matmul=Matmul,a:x1,b:x2
    equal=Equal,x:x1,y:x2 eq=Equal,self:x1,other:x2 not_equal=NotEqual,x:x1,y:x2
    ne=NotEqual,self:x1,other:x2 less=Less,x:x1,y:x2 greater=Greater,x:x1,y:x2
    less_equal=LessEqual,x:x1,y:x2 greater_equal=GreaterEqual,x:x1,y:x2
    logical_and=LogicalAnd,x:x1,y:x2 logical_or=LogicalOr,x:x1,y:x2 logical_not=LogicalNot,x
    where=Where,condition,x:x1,y:x2 bias_add=Add,value:x1,bias:x2 negative=Negative,x abs=Absolute,x
    square=Square,x sqrt=Sqrt,x rsqrt=Rsqrt,x exp=Exp,x log=Log,x sin=Sin,x cos=Cos,x tanh=Tanh,x
    sigmoid=Sigmoid,x relu=Relu,features:x relu6=Relu6,features:x silu=Silu,features:x
    softmax=Softmax,logits:x,axis cast=Cast,x,dtype concat=Concatenate,values:xs,axis
    stack=Stack,values:x,axis expand_dims=ExpandDims,input:x,axis squeeze=Squeeze,input:x,axis
    reshape=Reshape,tensor:x,shape:newshape transpose=Transpose,a:x,perm:axes
    split=Split,value:x,num_or_size_splits:indices_or_sections,axis
    clip_by_value=Clip,t:x,clip_value_min:x_min,clip_value_max:x_max
    reduce_sum=Sum,input_tensor:x,axis,keepdims reduce_mean=Mean,input_tensor:x,axis,keepdims
    reduce_max=Max,input_tensor:x,axis,keepdims reduce_min=Min,input_tensor:x,axis,keepdims
    l2_normalize=Normalize,x,axis stop_gradient=StopGradient,input:variable
    getitem=GetItem,tensor:x,slice_spec:key";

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

/// A name as Keras 3 allows it.
pub(super) fn legal(name: &str) -> String {
    name.replace('/', "_")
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

fn upgrade_connections(config: &mut Value) {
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

/// Gives each `Discretization` in `model` the boundaries that it has adapted to. Keras 2 stores only
/// a summary of the values, which `stored` finds by its path.
pub(super) fn add_boundaries(
    model: &mut Value,
    folder: &str,
    stored: &dyn Fn(&str) -> Option<Vec<f32>>,
) {
    let mut names = stored_names(listed_layers(model)).into_iter();
    let is_chain = class_of(model) == "Sequential";
    let layers =
        model.pointer_mut("/config/layers").and_then(Value::as_array_mut).into_iter().flatten();
    for layer in layers.filter(|layer| !(is_operation(layer) || is_chain && is_input(layer))) {
        let folder = format!("{folder}layers/{}/", names.next().unwrap_or_default());
        add_boundaries(layer, &folder, stored);
        let bins =
            layer["config"]["num_bins"].as_u64().filter(|_| class_of(layer) == "Discretization");
        if let Some((bins, summary)) = bins.zip(stored(&format!("{folder}vars/0"))) {
            let options = &mut layer["config"];
            (options["bin_boundaries"], options["num_bins"]) =
                (quantiles(&summary, bins).into(), Value::Null);
        }
    }
}

/// The boundaries of equally full `bins`. A `summary` is some values in order, and then their weights.
fn quantiles(summary: &[f32], bins: u64) -> Vec<f32> {
    let (values, weights) = summary.split_at(summary.len() / 2);
    if (values.len() as u64) < bins {
        return values[..values.len().saturating_sub(1)].to_vec();
    }
    let totals = weights.iter().scan(0.0, |total, weight| {
        *total += weight;
        Some(*total)
    });
    let totals: Vec<f32> = totals.take(values.len()).collect();
    let shares: Vec<_> =
        totals.iter().map(|total| f64::from(total / totals[totals.len() - 1])).collect();
    let at = |share: f64| match shares.partition_point(|&own| own <= share) {
        0 => values[0],
        next if next == values.len() => values[next - 1],
        next => {
            let along = (share - shares[next - 1]) / (shares[next] - shares[next - 1]);
            (f64::from(values[next - 1]) + along * f64::from(values[next] - values[next - 1]))
                as f32
        }
    };
    (1..bins).map(|bin| at(bin as f64 / bins as f64)).collect()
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

/// The node of `keras.ops` for a function of TensorFlow. What has no counterpart keeps its name, for
/// the survey to refuse.
fn operation(layer: &Value, node: &Value) -> Value {
    let function = layer["config"]["function"].as_str().unwrap_or_default();
    let short = function.rsplit('.').next().unwrap_or_default();
    let row =
        FUNCTIONS.split_whitespace().find_map(|row| row.strip_prefix(short)?.strip_prefix('='));
    let mut words = row.unwrap_or(function).split(',');
    let class = words.next().unwrap_or_default();
    let renames: Vec<_> = words.map(|word| word.split_once(':').unwrap_or((word, word))).collect();
    let arguments = operation_called(class).map_or("", |own| own.arguments);

    let mut options = Map::from_iter([("name".to_owned(), layer["name"].clone())]);
    let mut named = Map::new();
    let given =
        node["kwargs"].as_object().into_iter().flatten().map(|(name, value)| (&**name, value));
    // Each of TensorFlow's flags is off by default, and so means nothing then.
    let is_telling =
        |(name, value): &(&str, &Value)| *name != "name" && !value.is_null() && **value != false;
    for (old, value) in given.filter(is_telling) {
        let name = renames.iter().find(|own| own.0 == old).map_or(old, |own| own.1);
        let is_argument = arguments.split(' ').any(|own| own == name);
        if is_argument { &mut named } else { &mut options }.insert(name.to_owned(), value.clone());
    }
    match class {
        "Softmax" => _ = options.entry("axis").or_insert((-1).into()),
        "Stack" | "Split" => _ = options.entry("axis").or_insert(0.into()),
        _ => {}
    }
    // TensorFlow takes the parts' sizes, and Keras the places between them.
    if let Some(Value::Array(sizes)) = options.get_mut("indices_or_sections") {
        let ends = sizes.iter().scan(0i64, |end, size| {
            *end = end.saturating_add(size.as_i64().filter(|&size| size >= 0)?);
            Some(Value::from(*end))
        });
        let mut ends: Vec<_> = ends.collect();
        ends.resize(sizes.len().saturating_sub(1), Value::Null);
        *sizes = ends;
    }
    let later = arguments.split(' ').skip(1).map_while(|name| named.remove(name));
    let args: Vec<_> = [node["args"][0].clone()].into_iter().chain(later).collect();
    json!({
        "module": module_of_operation(class).unwrap_or("keras.src.ops".to_owned()),
        "class_name": class,
        "registered_name": class,
        "name": layer["name"],
        "config": options,
        "inbound_nodes": [{"args": args, "kwargs": named}],
    })
}
