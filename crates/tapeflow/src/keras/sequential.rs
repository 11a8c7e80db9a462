//! A `Sequential` of tapeflow's layers, as a model of Keras.

use std::any::Any;

use serde_json::{Value, json};

use super::activations::function;
use super::compile::settings::object;
use super::config::options::name_of;
use super::config::version::Version;
use super::model::{Description, Model, Remnants};
use super::penalties::{constraint, regularizer};
use super::unit::dims;
use crate::engine::error::{bail, ensure, error};
use crate::engine::op::try_compose;
use crate::engine::variable::WeightFunction;
use crate::image::ResizeMethod;
use crate::layers::{
    self as own, DropMask, Map, MergeMode, OptionalWeight, RecurrentSettings, Sequential,
};
use crate::nn::{ConvOptions, Padding};
use crate::{DType, Module, Result, Tensor, TensorSpec, Variable, abs, cast, less_equal};
use crate::{bitcast, norm, random, reduce_all, reduce_max, reshape};

const ACTIVATIONS: &str = "linear relu relu6 leaky_relu elu selu gelu silu sigmoid tanh softmax \
                           log_softmax log_sigmoid softplus softsign exponential";

/// A class of Keras, and its options.
type Described = (String, Value);

impl Model {
    /// A copy of `model`, to be [saved](Self::save) for Keras. It is not compiled.
    ///
    /// Its layers must be built-in ones, and its functions the activations of [`nn`](crate::nn).
    /// Anything else is an error that names the layer.
    pub fn from_sequential(model: &Sequential) -> Result<Self> {
        try_compose("FromSequential", [], |[]| Self::of_sequential(model, "sequential"))
    }

    pub(super) fn of_sequential(model: &Sequential, name: &str) -> Result<Self> {
        let (document, version) = (serialized(sequential(model)?, name), Version::OF_OUR_LAYERS);
        let metadata = json!({"keras_version": version.to_string()});
        let description = Description {
            document,
            version,
            compiled: Value::Null,
            metadata,
            remnants: Remnants::default(),
        };
        let copy = Self::assembled(description, [])?;
        let (theirs, ours) = (weights(&copy), weights(model));
        ensure!(
            theirs.len() == ours.len(),
            Unsupported,
            "some layers share a weight, which Keras cannot save"
        );
        for (theirs, ours) in theirs.iter().zip(&ours) {
            theirs.assign(reshape(ours, dims(theirs)))?;
            if ours.is_frozen() || ours.is_in_frozen_module() {
                theirs.set_frozen(true);
            }
        }
        Ok(copy)
    }
}

fn weights(module: &(impl Module + ?Sized)) -> Vec<Variable> {
    module.variables().into_iter().filter(|variable| variable.dtype().is_floating()).collect()
}

fn serialized((class, mut options): Described, name: &str) -> Value {
    options["name"] = name.into();
    match &*class {
        "Sequential" => json!({"module": "keras", "class_name": class, "config": options}),
        _ => object("layers", &class, options),
    }
}

fn sequential(model: &Sequential) -> Result<Described> {
    let TensorSpec { dtype, shape } = model.input_spec();
    let input = json!({"batch_shape": shape.iter().collect::<Vec<_>>(), "dtype": name_of(*dtype)});
    let (mut layers, mut rank) =
        (vec![serialized(("InputLayer".into(), input), "input_layer")], shape.rank());
    let dtype = weights(model).first().map_or(DType::F32, Variable::dtype);
    let mut steps = model.steps.iter().peekable();
    while let Some(step) = steps.next() {
        let layer: &dyn Any = &*step.layer;
        let describe = || {
            let mut described = layer_options(layer, rank)?;
            if described.0 != "Sequential" {
                described.1["dtype"] =
                    name_of(weights(&*step.layer).first().map_or(dtype, Variable::dtype)).into();
                add_penalties(&mut described, &step.layer)?;
            }
            Ok(serialized(described, &step.name))
        };
        if layer.is::<DropMask>() {
            // Keras drops a mask by itself, before a layer that cannot take one.
            let kind = steps.peek().map_or("", |next| next.kind);
            let drops =
                ["Conv", "MaxPooling", "Flatten", "Reshape"].iter().any(|part| kind.contains(part));
            ensure!(drops, Unsupported, "Keras has no layer for {}", step.label.text());
            continue;
        }
        layers.push(describe().map_err(|error: crate::Error| error.within(step.label.text()))?);
        rank = step.output.rank();
    }
    Ok(("Sequential".into(), json!({"layers": layers})))
}

fn is_present(weight: &OptionalWeight) -> bool {
    weight.as_variable().is_some()
}

/// The description of a layer whose input has `rank` axes.
fn layer_options(layer: &dyn Any, rank: usize) -> Result<Described> {
    let axes = rank.saturating_sub(2);
    macro_rules! describe {
        ($($($type:ty)|+ => |$it:pat_param| $class:expr, $options:expr;)*) => {$($(
            if let Some($it) = layer.downcast_ref::<$type>() {
                return Ok(($class.to_string(), $options));
            }
        )+)*};
    }
    let over_axes = |class: &str| format!("{class}{axes}D");
    describe! {
        Sequential => |it| "Sequential", sequential(it)?.1;
        Map => |it| "Activation", json!({"activation": activation(&*it.0, rank)?});
        own::Dense => |it| "Dense", json!({"units": dims(it.kernel())[1], "use_bias": it.bias().is_some()});
        own::Embedding => |it| "Embedding", {
            let table = dims(it.embeddings());
            json!({"input_dim": table[0], "output_dim": table[1], "mask_zero": it.mask_zero})
        };
        own::Conv1D | own::Conv2D | own::Conv3D => |it| over_axes("Conv"), {
            let kernel = dims(it.kernel());
            let more = json!({"filters": kernel[axes + 1], "groups": it.channels / kernel[axes]});
            sliding(it.kernel(), it.bias(), it.options, more)?
        };
        own::Conv1DTranspose | own::Conv2DTranspose => |it| over_axes("Conv") + "Transpose", {
            sliding(it.kernel(), it.bias(), it.options, json!({"filters": dims(it.kernel())[axes]}))?
        };
        own::DepthwiseConv1D | own::DepthwiseConv2D => |it| over_axes("DepthwiseConv"), {
            sliding(it.kernel(), it.bias(), it.options, json!({"depth_multiplier": dims(it.kernel())[axes + 1]}))?
        };
        own::SeparableConv1D | own::SeparableConv2D => |it| over_axes("SeparableConv"), {
            let [multiplier, filters] = [it.depthwise_kernel(), it.pointwise_kernel()].map(|own| dims(own)[axes + 1]);
            sliding(it.depthwise_kernel(), it.bias(), it.options, json!({"depth_multiplier": multiplier, "filters": filters}))?
        };
        own::MaxPooling<1> | own::MaxPooling<2> | own::MaxPooling<3> => |it| over_axes("MaxPooling"), {
            json!({"pool_size": it.pool_size, "strides": it.strides, "padding": padding(it.padding)?})
        };
        own::AveragePooling<1> | own::AveragePooling<2> | own::AveragePooling<3> => |it| over_axes("AveragePooling"), {
            json!({"pool_size": it.pool_size, "strides": it.strides, "padding": padding(it.padding)?})
        };
        own::GlobalMaxPooling => |it| over_axes("GlobalMaxPooling"), json!({"keepdims": it.keepdims});
        own::GlobalAveragePooling => |it| over_axes("GlobalAveragePooling"), json!({"keepdims": it.keepdims});
        own::BatchNorm => |it| "BatchNormalization", {
            json!({"momentum": it.momentum, "epsilon": it.epsilon, "scale": is_present(&it.gamma), "center": is_present(&it.beta)})
        };
        own::LayerNorm => |it| "LayerNormalization", {
            json!({"epsilon": it.epsilon, "scale": is_present(&it.gamma), "center": is_present(&it.beta)})
        };
        own::GroupNorm => |it| "GroupNormalization", {
            json!({"groups": it.groups, "epsilon": it.epsilon, "scale": is_present(&it.gamma), "center": is_present(&it.beta)})
        };
        own::RmsNorm => |it| "RMSNormalization", json!({"epsilon": it.epsilon});
        own::Dropout => |it| "Dropout", json!({"rate": it.rate});
        own::SpatialDropout => |it| over_axes("SpatialDropout"), json!({"rate": it.dropout.rate});
        own::Masking => |it| "Masking", json!({"mask_value": it.mask_value});
        own::PReLU => |it| "PReLU", {
            let size = |axis: usize| dims(it.alpha()).iter().rev().nth(rank - 1 - axis);
            json!({"shared_axes": (1..rank).filter(|&axis| size(axis).is_none_or(|&own| own == 1)).collect::<Vec<_>>()})
        };
        own::ActivityRegularization => |it| "ActivityRegularization", penalty(&it.penalty)?["config"].clone();
        own::Flatten => |_| "Flatten", json!({});
        own::Reshape => |it| "Reshape", {
            json!({"target_shape": it.target.iter().map(|size| size.map_or(-1, |own| own as i64)).collect::<Vec<_>>()})
        };
        own::Permute => |it| "Permute", json!({"dims": it.axes});
        own::RepeatVector => |it| "RepeatVector", json!({"n": it.steps});
        own::ZeroPadding<1> => |it| "ZeroPadding1D", json!({"padding": it.padding[0]});
        own::ZeroPadding<2> | own::ZeroPadding<3> => |it| over_axes("ZeroPadding"), json!({"padding": it.padding});
        own::Cropping<1> => |it| "Cropping1D", json!({"cropping": it.cropping[0]});
        own::Cropping<2> | own::Cropping<3> => |it| over_axes("Cropping"), json!({"cropping": it.cropping});
        own::UpSampling<1> => |it| "UpSampling1D", json!({"size": it.size[0]});
        own::UpSampling<2> => |it| "UpSampling2D", json!({"size": it.size, "interpolation": interpolation(it.interpolation)});
        own::UpSampling<3> => |it| "UpSampling3D", json!({"size": it.size});
        own::SimpleRNN => |it| "SimpleRNN", recurrent(it.recurrent_kernel(), &it.bias, &it.settings, &[])?;
        own::LSTM => |it| "LSTM", recurrent(it.recurrent_kernel(), &it.bias, &it.settings, &["recurrent_activation"])?;
        own::GRU => |it| "GRU", recurrent(it.recurrent_kernel(), &it.bias, &it.settings, &["recurrent_activation", "reset_after"])?;
        own::Bidirectional<own::SimpleRNN> | own::Bidirectional<own::LSTM> | own::Bidirectional<own::GRU> => |it| "Bidirectional", {
            let merge = match it.merge_mode {
                MergeMode::Concat => "concat",
                MergeMode::Sum => "sum",
                MergeMode::Mul => "mul",
                MergeMode::Ave => "ave",
            };
            let (forward, backward) = (side(it.forward_layer(), rank, "forward")?, side(it.backward_layer(), rank, "backward")?);
            json!({"layer": forward, "backward_layer": backward, "merge_mode": merge})
        };
    }
    bail!(Unsupported, "Keras's Sequential has no such layer")
}

/// One of the two layers of a `Bidirectional`.
fn side(layer: &(impl Module + Any), rank: usize, name: &str) -> Result<Value> {
    let mut described = layer_options(layer, rank)?;
    described.1["go_backwards"] = (name == "backward").into();
    add_penalties(&mut described, layer).map(|()| serialized(described, name))
}

fn padding(padding: Padding) -> Result<&'static str> {
    match padding {
        Padding::Valid => Ok("valid"),
        Padding::Same => Ok("same"),
        Padding::Causal => Ok("causal"),
        Padding::Explicit(_) => {
            bail!(Unsupported, "Keras has no explicit padding; use `ZeroPadding`")
        }
    }
}

fn interpolation(method: ResizeMethod) -> String {
    format!("{method:?}").to_lowercase()
}

fn sliding<const N: usize>(
    kernel: &Variable,
    bias: Option<&Variable>,
    how: ConvOptions<N>,
    mut options: Value,
) -> Result<Value> {
    options["kernel_size"] = dims(kernel)[..N].into();
    (options["strides"], options["dilation_rate"]) = (how.strides.into(), how.dilations.into());
    (options["padding"], options["use_bias"]) =
        (padding(how.padding)?.into(), bias.is_some().into());
    Ok(options)
}

/// The options of a recurrent layer, with those of `more` that only some have.
fn recurrent(
    kernel: &Variable,
    bias: &OptionalWeight,
    settings: &RecurrentSettings,
    more: &[&str],
) -> Result<Value> {
    let mut options = json!({
        "units": dims(kernel)[0],
        "use_bias": is_present(bias),
        "activation": activation(&settings.activation, 2)?,
        "return_sequences": settings.return_sequences,
        "go_backwards": settings.go_backwards,
        "dropout": settings.dropout,
        "recurrent_dropout": settings.recurrent_dropout,
    });
    let all = json!({"recurrent_activation": activation(&settings.recurrent_activation, 2)?, "reset_after": settings.reset_after});
    more.iter().for_each(|&name| options[name] = all[name].clone());
    Ok(options)
}

/// The name of the activation that gives the bits of `given`, on values of every size in a tensor of
/// this `rank`. A closure cannot be looked into.
fn activation(
    given: &(dyn Fn(Tensor) -> Tensor + Send + Sync),
    rank: usize,
) -> Result<&'static str> {
    let dims = [vec![2; rank.clamp(1, 6) - 1], vec![64]].concat();
    let probes = [1e-3, 1.0, 1e1, 1e3, 1e30]
        .map(|scale| random::stateless_normal(&dims[..], [1, 2], 0, scale, DType::F32));
    let results = |own: &dyn Fn(Tensor) -> Tensor| {
        probes.each_ref().map(|x| bitcast(own(x.clone()), DType::U32).to_vec::<u32>().ok())
    };
    let expected = results(given);
    let is_it = |name: &&str| {
        function(name, Version::OF_OUR_LAYERS).is_some_and(|own| results(&own) == expected)
    };
    let name = ACTIVATIONS.split_whitespace().find(is_it);
    name.ok_or_else(|| error!(Unsupported, "the function is none of Keras's activations"))
}

/// Adds the options for the regularisers and the constraints of a layer's own weights.
fn add_penalties((_, options): &mut Described, layer: &dyn Module) -> Result<()> {
    for (name, variable) in layer.named_variables() {
        ensure!(!name.contains("lora"), Unsupported, "merge the layer's LoRA adapters first");
        let prefix = name.trim_end_matches("_kernel");
        if let Some(own) = variable.regularizer().filter(|_| !name.contains('/')) {
            options[format!("{prefix}_regularizer")] = penalty(own)?;
        }
        if let Some(own) = variable.constraint().filter(|_| !name.contains('/')) {
            options[format!("{prefix}_constraint")] = limit(own, dims(&variable))?;
        }
    }
    Ok(())
}

/// Whether two functions agree on small, middling and large weights of this shape.
fn agree(
    given: &WeightFunction,
    candidate: Option<super::penalties::OfWeight>,
    dims: &[usize],
) -> bool {
    let agree_at = |scale: f64| {
        let x = random::stateless_normal(dims, [1, 2], 0, scale, DType::F64);
        let (a, b) = (given.call(x.clone()), candidate.as_ref()?(x));
        reduce_all(less_equal(abs(&a - b), reduce_max(abs(a), ..) * 1e-5), ..).scalar::<bool>().ok()
    };
    [1e-3, 1.0, 1e3].into_iter().all(|scale| agree_at(scale) == Some(true))
}

/// A regulariser is a closure, so its factors are found from two of its values.
fn penalty(given: &WeightFunction) -> Result<Value> {
    let at = |weight: f64| {
        cast(given.call(crate::constant([weight])), DType::F64).scalar::<f64>().unwrap_or(f64::NAN)
    };
    let l2 = (at(2.0) - 2.0 * at(1.0)) / 2.0;
    let rounded = |factor: f64| if factor > 1e-12 * at(1.0) { factor } else { 0.0 };
    let found =
        object("regularizers", "L1L2", json!({"l1": rounded(at(1.0) - l2), "l2": rounded(l2)}));
    ensure!(
        agree(given, regularizer(&found)?, &[5, 7]),
        Unsupported,
        "a regulariser is not `l1_l2`"
    );
    Ok(found)
}

fn limit(given: &WeightFunction, dims: &[usize]) -> Result<Value> {
    let shrunk = given.call(random::stateless_normal(dims, [1, 2], 0, 1e6, DType::F64));
    let mut candidates = vec![object("constraints", "NonNeg", json!({}))];
    for axes in [vec![0], (0..dims.len().saturating_sub(1)).collect()] {
        let most = reduce_max(norm(&shrunk, axes.clone()), ..).scalar::<f64>()? as f32;
        candidates.push(object("constraints", "UnitNorm", json!({"axis": axes})));
        candidates.push(object("constraints", "MaxNorm", json!({"axis": axes, "max_value": most})));
    }
    let found =
        candidates.into_iter().find(|own| constraint(own).is_ok_and(|own| agree(given, own, dims)));
    found.ok_or_else(|| {
        error!(Unsupported, "a constraint is not `non_neg`, `unit_norm` or `max_norm`")
    })
}
