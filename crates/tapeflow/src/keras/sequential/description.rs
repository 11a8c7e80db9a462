//! The description that Keras would give of a `Sequential`'s layers.

use std::any::Any;

use serde_json::{Value, json};

use super::closures::{activation, limit, penalty};
use crate::engine::error::{bail, ensure};
use crate::image::ResizeMethod;
use crate::keras::compile::settings::object;
use crate::keras::config::options::name_of;
use crate::keras::unit::dims;
use crate::layers::{
    self as own, DropMask, Map, MergeMode, OptionalWeight, RecurrentSettings, Sequential,
};
use crate::nn::{ConvOptions, Padding};
use crate::{DType, Error, Module, Result, TensorSpec, Variable};

/// A class of Keras, and its options.
type Described = (String, Value);

pub(super) fn weights(module: &(impl Module + ?Sized)) -> Vec<Variable> {
    module.variables().into_iter().filter(|variable| variable.dtype().is_floating()).collect()
}

pub(super) fn serialized((class, mut options): Described, name: &str) -> Value {
    options["name"] = name.into();
    match &*class {
        "Sequential" => json!({"module": "keras", "class_name": class, "config": options}),
        _ => object("layers", &class, options),
    }
}

pub(super) fn sequential(model: &Sequential) -> Result<Described> {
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
        layers.push(describe().map_err(|error: Error| error.within(step.label.text()))?);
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
        own::Dense => |it| "Dense", {
            json!({"units": dims(it.kernel())[1], "use_bias": it.bias().is_some()})
        };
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
            let more = json!({"filters": dims(it.kernel())[axes]});
            sliding(it.kernel(), it.bias(), it.options, more)?
        };
        own::DepthwiseConv1D | own::DepthwiseConv2D => |it| over_axes("DepthwiseConv"), {
            let more = json!({"depth_multiplier": dims(it.kernel())[axes + 1]});
            sliding(it.kernel(), it.bias(), it.options, more)?
        };
        own::SeparableConv1D | own::SeparableConv2D => |it| over_axes("SeparableConv"), {
            let more = json!({
                "depth_multiplier": dims(it.depthwise_kernel())[axes + 1],
                "filters": dims(it.pointwise_kernel())[axes + 1],
            });
            sliding(it.depthwise_kernel(), it.bias(), it.options, more)?
        };

        own::MaxPooling<1> | own::MaxPooling<2> | own::MaxPooling<3> => |it| {
            over_axes("MaxPooling")
        }, pooling(&it.pool_size, &it.strides, it.padding)?;
        own::AveragePooling<1> | own::AveragePooling<2> | own::AveragePooling<3> => |it| {
            over_axes("AveragePooling")
        }, pooling(&it.pool_size, &it.strides, it.padding)?;
        own::GlobalMaxPooling => |it| over_axes("GlobalMaxPooling"), {
            json!({"keepdims": it.keepdims})
        };
        own::GlobalAveragePooling => |it| over_axes("GlobalAveragePooling"), {
            json!({"keepdims": it.keepdims})
        };

        own::BatchNorm => |it| "BatchNormalization", {
            affine(&it.gamma, &it.beta, json!({"momentum": it.momentum, "epsilon": it.epsilon}))
        };
        own::LayerNorm => |it| "LayerNormalization", {
            affine(&it.gamma, &it.beta, json!({"epsilon": it.epsilon}))
        };
        own::GroupNorm => |it| "GroupNormalization", {
            affine(&it.gamma, &it.beta, json!({"groups": it.groups, "epsilon": it.epsilon}))
        };
        own::RmsNorm => |it| "RMSNormalization", json!({"epsilon": it.epsilon});

        own::Dropout => |it| "Dropout", json!({"rate": it.rate});
        own::SpatialDropout => |it| over_axes("SpatialDropout"), json!({"rate": it.dropout.rate});
        own::Masking => |it| "Masking", json!({"mask_value": it.mask_value});
        own::PReLU => |it| "PReLU", {
            let size = |axis: usize| dims(it.alpha()).iter().rev().nth(rank - 1 - axis);
            let shared = (1..rank).filter(|&axis| size(axis).is_none_or(|&own| own == 1));
            json!({"shared_axes": Vec::from_iter(shared)})
        };
        own::ActivityRegularization => |it| "ActivityRegularization", {
            penalty(&it.penalty)?["config"].clone()
        };

        own::Flatten => |_| "Flatten", json!({});
        own::Reshape => |it| "Reshape", {
            let sizes = it.target.iter().map(|size| size.map_or(-1, |own| own as i64));
            json!({"target_shape": Vec::from_iter(sizes)})
        };
        own::Permute => |it| "Permute", json!({"dims": it.axes});
        own::RepeatVector => |it| "RepeatVector", json!({"n": it.steps});
        own::ZeroPadding<1> => |it| "ZeroPadding1D", json!({"padding": it.padding[0]});
        own::ZeroPadding<2> | own::ZeroPadding<3> => |it| over_axes("ZeroPadding"), {
            json!({"padding": it.padding})
        };
        own::Cropping<1> => |it| "Cropping1D", json!({"cropping": it.cropping[0]});
        own::Cropping<2> | own::Cropping<3> => |it| over_axes("Cropping"), {
            json!({"cropping": it.cropping})
        };
        own::UpSampling<1> => |it| "UpSampling1D", json!({"size": it.size[0]});
        own::UpSampling<2> => |it| "UpSampling2D", {
            json!({"size": it.size, "interpolation": interpolation(it.interpolation)})
        };
        own::UpSampling<3> => |it| "UpSampling3D", json!({"size": it.size});

        own::SimpleRNN => |it| "SimpleRNN", {
            recurrent(it.recurrent_kernel(), &it.bias, &it.settings, &[])?
        };
        own::LSTM => |it| "LSTM", {
            recurrent(it.recurrent_kernel(), &it.bias, &it.settings, &["recurrent_activation"])?
        };
        own::GRU => |it| "GRU", {
            let more = ["recurrent_activation", "reset_after"];
            recurrent(it.recurrent_kernel(), &it.bias, &it.settings, &more)?
        };
        own::Bidirectional<own::SimpleRNN>
        | own::Bidirectional<own::LSTM>
        | own::Bidirectional<own::GRU> => |it| "Bidirectional", json!({
            "layer": side(it.forward_layer(), rank, "forward")?,
            "backward_layer": side(it.backward_layer(), rank, "backward")?,
            "merge_mode": match it.merge_mode {
                MergeMode::Concat => "concat",
                MergeMode::Sum => "sum",
                MergeMode::Mul => "mul",
                MergeMode::Ave => "ave",
            },
        });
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

fn pooling(size: &[usize], strides: &[usize], how: Padding) -> Result<Value> {
    Ok(json!({"pool_size": size, "strides": strides, "padding": padding(how)?}))
}

fn affine(gamma: &OptionalWeight, beta: &OptionalWeight, mut options: Value) -> Value {
    (options["scale"], options["center"]) = (is_present(gamma).into(), is_present(beta).into());
    options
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
    let all = json!({
        "recurrent_activation": activation(&settings.recurrent_activation, 2)?,
        "reset_after": settings.reset_after,
    });
    more.iter().for_each(|&name| options[name] = all[name].clone());
    Ok(options)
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
