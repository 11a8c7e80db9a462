//! Fake quantisation: rounding floats to the levels that integers would have. The gradient passes
//! straight through the rounding.

use super::super::call::Call;
use super::entry::table;
use crate::engine::autodiff::pull_back_some;
use crate::engine::error::ensure;
use crate::engine::ops::elementwise::arithmetic::gap;
use crate::engine::ops::normalize::per_channel;
use crate::engine::ops::require::require;
use crate::engine::tensor::{like, resolve_axis};
use crate::math::divide_no_nan;
use crate::*;

table! {
    OPS;
    FakeQuantWithMinMaxArgs -> outputs: |c| faked(c, &with_range(c, c.input(0))?)?;
    FakeQuantWithMinMaxVars | FakeQuantWithMinMaxVarsPerChannel -> outputs: |c| faked(c, &c.inputs::<3>())?;
    FakeQuantWithMinMaxArgsGradient -> backprops: |c| {
        pull_back_some(&with_range(c, c.input(1))?, &[0], vec![Some(c.input(0))], |x| Ok(vec![faked(c, x)?]))?
    };
    FakeQuantWithMinMaxVarsGradient | FakeQuantWithMinMaxVarsPerChannelGradient ->
        (backprops_wrt_input, backprop_wrt_min, backprop_wrt_max): |c| {
        let [dy, inputs @ ..] = c.inputs::<4>();
        pull_back_some(&inputs, &[0, 1, 2], vec![Some(dy)], |x| Ok(vec![faked(c, x)?]))?
    };

    QuantizeAndDequantizeV2 | QuantizeAndDequantizeV3 -> output: |c| with_gradient_of(c.input(0), requantized(c)?);
    QuantizeAndDequantizeV4 -> output: |c| {
        with_gradient_of(select(is_in_range(c, c.inputs())?, c.input(0), 0), requantized(c)?)
    };
    QuantizeAndDequantizeV4Grad -> (input_backprop, input_min_backprop, input_max_backprop): |c| {
        let [dy, inputs @ ..] = c.inputs::<4>();
        [select(is_in_range(c, inputs)?, dy, 0), zeros_like(c.input(2)), zeros_like(c.input(3))]
    };
}

fn is_in_range(c: &Call, [x, low, high]: [Tensor; 3]) -> Result<Tensor> {
    Ok(logical_and(greater_equal(&x, along_axis(c, &low)?), less_equal(&x, along_axis(c, &high)?)))
}

/// `value`, which is constant, with the gradient of `model`.
fn with_gradient_of(model: Tensor, value: Tensor) -> Tensor {
    stop_gradient(value) + gap(&model, stop_gradient(&model))
}

fn with_range(c: &Call, x: Tensor) -> Result<[Tensor; 3]> {
    let (low, high) = (c.attr_or::<f64>("min", -6.0)?, c.attr_or::<f64>("max", 6.0)?);
    ensure!(low < high, InvalidArgument, "the range from {low} to {high} is empty");
    Ok([x, constant(low as f32), constant(high as f32)])
}

/// Takes values and the two ends of their range, which is nudged so that 0 is a level. What is
/// outside gives its gradient to the nearer end. A range from 0 to 0 has not been set yet.
fn faked(c: &Call, inputs: &[Tensor]) -> Result<Tensor> {
    let bits = c.attr_or::<i64>("num_bits", 8)?;
    ensure!((2..=16).contains(&bits), InvalidArgument, "there are 2 to 16 bits, not {bits}");
    let (first, last) = (i32::from(c.flag("narrow_range")?), (1 << bits) - 1);
    let [x, low, high] = [0, 1, 2].map(|index| stop_gradient(&inputs[index]));
    let (step, density) = ((&high - &low) / (last - first), (last - first) / (&high - &low));
    let zero = floor(clip_by_value(first - divide_no_nan(&low, &step), first, last) + 0.5);
    let (least, most) = ((first - &zero) * &step, (last - zero) * &step);
    let origin = floor(0.5 - &least * &density);
    let levels = floor((clip_by_value(&x, &least, &most) - &least) * density - origin + 0.5);

    let is_set = logical_or(not_equal(low, 0), not_equal(high, 0));
    let [is_below, is_above] =
        [less(&x, least), greater(&x, most)].map(|own| logical_and(own, &is_set));
    let model = select(is_below, &inputs[1], select(is_above, &inputs[2], &inputs[0]));
    Ok(with_gradient_of(model, select(is_set, levels * step, 0)))
}

/// An end of the range, which is a scalar, or has an element for each place along an axis.
fn along_axis(c: &Call, end: &Tensor) -> Result<Tensor> {
    match c.attr_or::<isize>("axis", -1isize)? {
        -1 => Ok(reshape(end, [])),
        axis => per_channel(end, &c.input(0), axis),
    }
}

/// The levels are symmetric around 0, and as fine as the range allows.
fn requantized(c: &Call) -> Result<Tensor> {
    let (x, is_v3) = (stop_gradient(c.input(0)), c.op.ends_with("V3"));
    let bits = if is_v3 { c.int(3)? as i64 } else { c.attr_or("num_bits", 8)? };
    ensure!((1..62).contains(&bits), InvalidArgument, "there cannot be {bits} bits");
    let (first, last): (i64, i64) = match c.attr_or("signed_input", true)? {
        true => (i64::from(c.flag("narrow_range")?) - (1 << (bits - 1)), (1 << (bits - 1)) - 1),
        false => (0, (1 << bits) - 1),
    };
    let is_given = c.attr_or("range_given", is_v3)?;
    let (low, high) = if is_given {
        let (low, high) = (along_axis(c, &c.input(1))?, along_axis(c, &c.input(2))?);
        (require(low.clone(), less_equal(low, &high), "the range is empty"), high)
    } else {
        let axis = Some(c.attr_or::<i64>("axis", -1)?).filter(|&axis| axis != -1);
        let axis = axis.map(|axis| resolve_axis(axis, x.rank()?)).transpose()?;
        let others: Vec<_> = (0..x.rank()?).filter(|&own| Some(own) != axis).collect();
        (reduce_min(&x, keep_dims(&others[..])), reduce_max(&x, keep_dims(&others[..])))
    };
    let [first, last] = [first, last].map(|level| like(level as f64, x.dtype()));
    let largest = crate::engine::ops::cast::largest_float(x.dtype());
    let [by_low, by_high] = [(&first, &low), (&last, &high)]
        .map(|(level, end)| select(greater(level * end, 0), level / end, largest));
    let low_binds = less(&by_low, &by_high);
    let (density, step) =
        (minimum(by_low, by_high), select(&low_binds, &low / &first, &high / &last));
    let (low, high) =
        (select(&low_binds, low, first * &step), select(low_binds, last * &step, high));
    let levels = if is_given { clip_by_value(x, low, high) } else { x } * density;
    let rounds_up = c.attr_or::<String>("round_mode", "HALF_TO_EVEN")? == "HALF_UP";
    Ok(if rounds_up { floor(levels + 0.5) } else { round(levels) } * step)
}
