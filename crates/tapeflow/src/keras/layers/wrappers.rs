//! Layers that hold other layers.

use serde_json::Value;

use super::normalization::unit_length;
use crate::engine::error::{ensure, error};
use crate::keras::builder::{Builder, Class, giving, known_size};
use crate::keras::call::{Call, Flow};
use crate::keras::config::json::items;
use crate::keras::config::topology::{Argument, stored_names};
use crate::keras::unit::{Apply, apply_to};
use crate::{
    Dim, Error, Result, Tensor, concat, equal, linalg, matmul, reduce_all, reduce_sum, reshape,
    stop_gradient,
};
use crate::{reverse, s, select, stack};

pub(super) const CLASSES: &[Class] = &[
    Class::new("Bidirectional", "layer backward_layer merge_mode", bidirectional)
        .arguments("sequences initial_state mask training"),
    Class::new("TimeDistributed", "layer", time_distributed),
    Class::new("SpectralNormalization", "layer power_iterations", spectral),
    Class::new("Pipeline", "layers", pipeline).taking_inputs_as_they_are(),
];

/// The most steps that are taken one by one.
const MAX_STEPS: usize = 4096;

fn bidirectional(builder: &mut Builder) -> Result<Apply> {
    let forward = &builder.layer["config"]["layer"];
    ensure!(forward["config"].is_object(), Damaged, "it has no layer");
    let returns_all = forward["config"]["return_sequences"] == true;
    let mut backward = builder.options.json("backward_layer").clone();
    if !backward["config"].is_object() {
        backward = forward.clone();
        backward["config"]["go_backwards"] = (forward["config"]["go_backwards"] != true).into();
    }
    let mut part = |path: &str, mut layer: Value, side| {
        layer["config"]["name"] = path.into();
        layer["config"]["zero_output_for_mask"] = returns_all.into();
        layer.as_object_mut().map(|fields| fields.remove("shared_object_id"));
        builder.part(path, &layer, &half_of(&builder.call, side))
    };
    let parts = [part("forward_layer", forward.clone(), 0)?, part("backward_layer", backward, 1)?];
    type Merge = fn(Tensor, Tensor) -> Tensor;
    let merges: [(_, Merge); 4] = [
        ("concat", |a, b| concat([a, b], -1)),
        ("sum", |a, b| a + b),
        ("mul", |a, b| a * b),
        ("ave", |a, b| (a + b) / 2),
    ];
    let is_merged = builder.options.0.get("merge_mode") != Some(&Value::Null);
    let merge = is_merged.then(|| builder.options.choice("merge_mode", &merges)).transpose()?;
    let passes_mask = returns_all && builder.version.keeps_masks_of_sequences();
    Ok(Box::new(move |call| {
        let (ahead, back) = (parts[0].call(&half_of(call, 0))?, parts[1].call(&half_of(call, 1))?);
        let (Some((first, ahead)), Some((last, back))) = (ahead.split_first(), back.split_first())
        else {
            return Err(error!(InvalidArgument, "its layer has no output"));
        };
        let (first, last) = (first.values.clone(), last.values.clone());
        let last = if returns_all { reverse(last, 1) } else { last };
        let outputs =
            merge.map_or(vec![first.clone(), last.clone()], |merge| vec![merge(first, last)]);
        let mask = call.mask().filter(|_| passes_mask);
        let outputs = outputs.into_iter().map(|values| Flow::masked(values, mask.clone()));
        Ok(outputs.chain(ahead.iter().chain(back).cloned()).collect())
    }))
}

/// `call`, with the first or the second half of its initial state.
fn half_of(call: &Call, side: usize) -> Call {
    let state = call.flows("initial_state");
    let half = state.iter().skip(side * state.len() / 2).take(state.len() / 2);
    let (half, mut call) =
        (half.map(|&flow| Argument::Tensor(flow.clone())).collect(), call.clone());
    call.arguments.insert("initial_state".to_owned(), Argument::List(half));
    call
}

fn time_distributed(builder: &mut Builder) -> Result<Apply> {
    let as_one_batch = |x: &Tensor| {
        ensure!(x.rank()? >= 2, Shape, "the input has no steps");
        Ok(reshape(x, [&[x.dim(0) * x.dim(1)], &x.dynamic_shape()[2..]].concat()))
    };
    // A mask that has just the steps says nothing about what is within one.
    let inner_mask =
        |call: &Call| call.mask().filter(|mask| mask.rank().is_ok_and(|rank| rank > 2));
    let together = move |call: &Call| {
        let mask = inner_mask(call).map(|mask| as_one_batch(&mask)).transpose()?;
        Ok::<_, Error>(Flow::masked(as_one_batch(&call.input()?)?, mask))
    };
    let first = builder.workshop.trace(&|| Ok(builder.call.inner(together(&builder.call)?)))?;
    let layer = builder.part("layer", &builder.layer["config"]["layer"], &first)?;

    // Keras 3 calls the layer on each step, which shows only in batch statistics and in penalties
    // on the outputs.
    let inside = layer.walk();
    let sees_batches =
        inside.iter().any(|(_, own)| own.class == "BatchNormalization" || own.activity.is_some());
    let steps = known_size(&builder.call.input()?, 1).ok();
    let steps = steps.filter(|_| sees_batches && !builder.version.is_keras_2());
    ensure!(steps.unwrap_or(1) <= MAX_STEPS, TooLarge, "at most {MAX_STEPS} steps are taken apart");
    builder.unit.calls = builder.unit.calls.saturating_mul(steps.unwrap_or(1));
    let passes_mask = builder.version.keeps_masks_of_sequences();
    giving(move |call| {
        let (x, mask) = (call.input()?, call.mask().filter(|_| passes_mask));
        if let Some(steps) = steps {
            let step = |at| {
                let mask = inner_mask(call).map(|mask| mask.slice(s![.., at]));
                Ok(apply_to(&layer, call, Flow::masked(x.slice(s![.., at]), mask))?.values)
            };
            return Ok(Flow::masked(
                stack((0..steps).map(step).collect::<Result<Vec<_>>>()?, 1),
                mask,
            ));
        }
        let all = apply_to(&layer, call, together(call)?)?.values;
        ensure!(all.rank()? > 0, Shape, "its layer gives a scalar");
        let lead: &[Dim] = &[x.dim(0), x.dim(1)];
        Ok(Flow::masked(reshape(&all, [lead, &all.dynamic_shape()[1..]].concat()), mask))
    })
}

/// In training, divides the layer's kernel by its largest singular value, as far as a power
/// iteration has found that.
fn spectral(builder: &mut Builder) -> Result<Apply> {
    let layer = builder.part("layer", &builder.layer["config"]["layer"], &builder.call.clone())?;
    let kernel = layer.weights.first().ok_or_else(|| error!(Damaged, "its layer has no kernel"))?;
    let kernel = kernel.variable.clone();
    let outputs = kernel.shape().and_then(|shape| shape.iter().last()?).unwrap_or(1);
    // A file has the kernel here too.
    builder.store("kernel", kernel.clone());
    let vector = builder.statistic("vector_u", &[1, outputs], builder.dtype)?;
    let rounds: usize = builder.options.or("power_iterations", 1)?;
    ensure!((1..=MAX_STEPS).contains(&rounds), Unsupported, "it cannot take {rounds} iterations");
    giving(move |call| {
        if call.is_training {
            let weights = stop_gradient(&kernel);
            let (matrix, unit) =
                (reshape(&weights, [-1, outputs as i64]), |x| unit_length(x, .., 1e-7));
            let (mut left, mut right) = (vector.value(), vector.value());
            for _ in 0..rounds {
                left = matmul(unit(matmul(&right, linalg::matrix_transpose(&matrix))), &matrix);
                right = unit(left.clone());
            }
            let is_blank = reduce_all(equal(&weights, 0), ..);
            kernel.assign(select(&is_blank, &weights, &weights / reduce_sum(left * &right, ..)))?;
            vector.assign(select(is_blank, &vector, right))?;
        }
        Ok(Flow::from(apply_to(&layer, call, call.input()?)?.values))
    })
}

fn pipeline(builder: &mut Builder) -> Result<Apply> {
    let layers = items(&builder.layer["config"]["layers"]);
    let (mut call, mut parts) = (builder.call.clone(), Vec::new());
    for (layer, name) in layers.iter().zip(stored_names(layers)) {
        let part = builder.part(&format!("layers/{name}"), layer, &call)?;
        let outputs = builder.workshop.infer(&part, &call)?.into_iter().map(Argument::Tensor);
        call = Call::on(Argument::List(outputs.collect()), call.is_training);
        parts.push(part);
    }
    giving(move |call| {
        let first = Flow::masked(call.input()?, call.mask());
        parts.iter().try_fold(first, |flow, part| apply_to(part, call, flow))
    })
}
