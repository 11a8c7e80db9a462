//! Activations as layers, and other layers that keep the shape.

use super::layout::spread_over;
use crate::engine::error::ensure;
use crate::engine::ops::cast::{cast_if_needed, largest_float};
use crate::keras::builder::{Builder, Class, giving};
use crate::keras::call::{Flow, INPUTS};
use crate::keras::unit::Apply;
use crate::layers::ActivityRegularization;
use crate::{
    DType, Result, Tensor, clip_by_value, exp, expand_dims, greater, keep_dims, math, maximum,
};
use crate::{nn, not_equal, reduce_any, reduce_logsumexp, regularizers, reshape, select, sqrt};

pub(super) const CLASSES: &[Class] = &[
    Class::new("Activation", "activation", |builder| {
        let activation = builder.activation("activation")?;
        giving(move |call| Ok(activation.apply(call.floats()?)))
    })
    .passing_masks(),
    Class::new("ReLU", "max_value negative_slope threshold", relu).passing_masks(),
    Class::new("LeakyReLU", "negative_slope", |builder| {
        let slope = builder.options.or("negative_slope", 0.3)?;
        giving(move |call| Ok(nn::leaky_relu(call.floats()?, slope)))
    })
    .passing_masks(),
    Class::new("ELU", "alpha", |builder| {
        let alpha = builder.options.or("alpha", 1.0)?;
        giving(move |call| Ok(elu(call.floats()?, alpha)))
    })
    .passing_masks(),
    Class::new("ThresholdedReLU", "theta", |builder| {
        let theta = builder.options.or("theta", 1.0)?;
        giving(move |call| call.floats().map(|x| select(greater(&x, theta), x, 0)))
    })
    .passing_masks(),
    Class::new("PReLU", "shared_axes alpha_*", prelu).passing_masks(),
    Class::new("Softmax", "axis robust_masking=false", softmax)
        .arguments("inputs mask")
        .passing_masks(),
    Class::new("Identity", "", identity).passing_masks().taking_inputs_as_they_are(),
    Class::new("ActivityRegularization", "l1 l2", |builder| {
        let penalty =
            regularizers::l1_l2(builder.options.or("l1", 0.0)?, builder.options.or("l2", 0.0)?);
        builder.unit.activity = Some(ActivityRegularization::new(penalty));
        identity(builder)
    })
    .passing_masks(),
    Class::new("Masking", "mask_value", masking),
    Class::new("Rescaling", "scale offset", |builder| {
        let [scale, offset] = ["scale", "offset"].map(|name| constant_of(builder, name));
        let (scale, offset) = (scale?, offset?);
        giving(move |call| Ok(call.floats()? * &scale + &offset))
    })
    .passing_masks(),
    Class::new("Normalization", "axis mean variance invert", normalization).passing_masks(),
    Class::new("LayerScale", "init_values projection_dim", |builder| {
        let gamma = builder.weight("gamma", &[builder.options.size("projection_dim")?])?;
        giving(move |call| Ok(call.floats()? * &gamma))
    }),
];

fn identity(_: &mut Builder) -> Result<Apply> {
    Ok(Box::new(|call| Ok(call.flows(INPUTS).into_iter().cloned().collect())))
}

fn constant_of(builder: &Builder, name: &str) -> Result<Tensor> {
    builder.options.get(name).map(|value| cast_if_needed(value, builder.dtype))
}

pub(super) fn elu(x: Tensor, alpha: f64) -> Tensor {
    if alpha == 1.0 { nn::elu(x) } else { select(greater(&x, 0), &x, nn::elu(&x) * alpha) }
}

fn relu(builder: &mut Builder) -> Result<Apply> {
    let options = &builder.options;
    let (slope, threshold) = (options.or("negative_slope", 0.0)?, options.or("threshold", 0.0)?);
    let most = options.get::<Option<f64>>("max_value")?;
    giving(move |call| {
        let x = call.floats()?;
        let above = match (threshold, most) {
            (0.0, None) if slope != 0.0 => return Ok(nn::leaky_relu(x, slope)),
            (0.0, None) => nn::relu(&x),
            (0.0, Some(6.0)) => nn::relu6(&x),
            _ => {
                let above = select(greater(&x, threshold), &x, 0);
                most.into_iter().fold(above, |above, most| clip_by_value(above, 0, most))
            }
        };
        Ok(if slope == 0.0 { above } else { above - nn::relu(threshold - x) * slope })
    })
}

fn prelu(builder: &mut Builder) -> Result<Apply> {
    let shared: Vec<i64> = builder.options.or("shared_axes", Vec::new())?;
    let size = |axis| if shared.contains(&axis) { Ok(1) } else { builder.size(axis) };
    let dims = (1..builder.shape()?.rank() as i64).map(size).collect::<Result<Vec<_>>>()?;
    let alpha = builder.weight("alpha", &dims)?;
    giving(move |call| call.floats().map(|x| nn::relu(&x) - nn::relu(-x) * &alpha))
}

/// `scores`, so low where `mask` is false that a softmax gives nothing there.
pub(super) fn hidden(scores: Tensor, mask: Option<&Tensor>) -> Tensor {
    let low = (-largest_float(scores.dtype()) / 2.0).max(-1e9);
    mask.into_iter().fold(scores, |scores, mask| select(mask, scores, low))
}

fn softmax(builder: &mut Builder) -> Result<Apply> {
    let (axes, rank) = (builder.axes("axis", -1)?, builder.shape()?.rank());
    let zeroes_masked = !builder.version.is_keras_2();
    giving(move |call| {
        let mask = call.mask();
        let x = hidden(call.floats()?, mask.as_ref());
        let values = match axes[..] {
            [axis] => nn::softmax(&x, axis as isize),
            _ => exp(&x - reduce_logsumexp(&x, keep_dims(axes.clone()))),
        };
        Ok(match mask.filter(|_| zeroes_masked) {
            Some(mask) => select(mask, values, 0).into(),
            None => Flow { values, mask: None, logits: (axes[..] == [rank - 1]).then_some(x) },
        })
    })
}

fn masking(builder: &mut Builder) -> Result<Apply> {
    let padding = builder.options.or("mask_value", 0.0)?;
    giving(move |call| {
        let x = call.floats()?;
        let mask = reduce_any(not_equal(&x, padding), -1);
        Ok(Flow::masked(select(expand_dims(&mask, -1), x, 0), Some(mask)))
    })
}

fn normalization(builder: &mut Builder) -> Result<Apply> {
    let (rank, dtype) = (builder.shape()?.rank(), builder.dtype);
    let is_whole = builder.options.json("axis").is_null();
    let mut axes = if is_whole { Vec::new() } else { builder.axes("axis", -1)? };
    axes.sort_unstable();
    let sizes = axes.iter().map(|&axis| builder.size(axis as i64)).collect::<Result<Vec<_>>>()?;
    let moments: Box<dyn Fn() -> [Tensor; 2] + Send + Sync> =
        if builder.options.json("mean").is_null() {
            let moments = [
                builder.statistic("mean", &sizes, dtype)?,
                builder.statistic("variance", &sizes, dtype)?,
            ];
            builder.statistic("count", &[], DType::I64)?;
            Box::new(move || moments.each_ref().map(|own| own.value()))
        } else {
            let moments = [constant_of(builder, "mean")?, constant_of(builder, "variance")?];
            Box::new(move || moments.clone())
        };
    let inverts = builder.options.flag("invert")?;
    giving(move |call| {
        // Given moments may have fewer axes than are kept, or be those of all axes already.
        let spread = |x: Tensor| {
            let dims = x.dims()?.to_vec();
            ensure!(
                dims.len() <= axes.len() || dims.iter().product::<usize>() == 1,
                Shape,
                "the mean has more axes than `axis`"
            );
            let kept = &axes[axes.len().saturating_sub(dims.len())..];
            Ok(reshape(x, spread_over(kept, &dims, rank)))
        };
        let [mean, variance] = moments().map(spread);
        let (x, deviation) = (call.floats()?, maximum(sqrt(variance?), 1e-7));
        Ok(if inverts { x * deviation + mean? } else { math::divide(x - mean?, deviation) })
    })
}
