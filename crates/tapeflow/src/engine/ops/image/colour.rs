//! Colours, whose channels are the last axis. Floats have levels from 0 to 1.

use crate::engine::error::ensure;
use crate::engine::op::compose;
use crate::engine::ops::cast::{cast_if_needed, widen};
use crate::engine::ops::require::require_shape;
use crate::engine::tensor::like;
use crate::math::*;
use crate::*;

/// The level of white in `dtype`.
fn white(dtype: DType) -> Result<f64> {
    match dtype {
        DType::U8 => Ok(u8::MAX.into()),
        DType::U16 => Ok(u16::MAX.into()),
        _ => dtype.require(DType::is_floating).map(|_| 1.0),
    }
}

/// `images` as `u8`, `u16` or floats, scaled so that white stays white. Levels past black or white
/// become those in an integer dtype.
#[track_caller]
pub fn convert_image_dtype(images: impl IntoTensor, dtype: DType) -> Tensor {
    compose("ConvertImageDtype", [images.into_tensor()], |[images]| {
        let (from, to) = (white(images.dtype())?, white(dtype)?);
        Ok(match (images.dtype(), dtype) {
            (own, _) if own == dtype => images,
            (DType::U8, DType::U16) => cast(images, dtype) * 256,
            (DType::U16, DType::U8) => cast(floordiv(images, 256), dtype),
            (_, DType::U8 | DType::U16) => {
                cast(clip_by_value(widen(images) * (to + 0.5), 0, to), dtype)
            }
            _ => cast_if_needed(cast(images, dtype.computed_as()) * from.recip(), dtype),
        })
    })
}

/// Applies `op` to `images` as floats, and gives the result in their own dtype.
#[track_caller]
pub(super) fn in_floats(
    name: &'static str,
    images: Tensor,
    op: impl FnOnce(Tensor) -> Result<Tensor>,
) -> Tensor {
    compose(name, [images], |[images]| {
        let dtype = images.dtype();
        let wide = if dtype == DType::F64 { dtype } else { DType::F32 };
        Ok(convert_image_dtype(op(convert_image_dtype(images, wide))?, dtype))
    })
}

fn channels(images: Tensor) -> Result<[Tensor; 3]> {
    let mut shape = images.dynamic_shape();
    ensure!(!shape.is_empty(), Shape, "a colour has 3 channels");
    let last = shape.len() - 1;
    shape[last] = 3.into();
    let images = require_shape(images, &shape, "the images")?;
    Ok([0, 1, 2].map(|channel| images.slice(s![..., channel])))
}

/// The hue, as a part of a turn from red, and the lowest and the highest level.
fn hue_and_levels(images: Tensor) -> Result<[Tensor; 3]> {
    let [red, green, blue] = channels(images)?;
    let high = maximum(maximum(&red, &green), &blue);
    let low = minimum(minimum(&red, &green), &blue);
    let of_others = select(equal(&green, &high), &blue - &red, &red - &green);
    let (is_red, range) = (equal(&red, &high), &high - &low);
    let offset = divide_no_nan(select(&is_red, &green - blue, of_others), range * 6);
    let thirds = select(is_red, 0, select(equal(green, &high), like(1, high.dtype()), 2));
    let hue = offset + thirds / 3;
    Ok([select(less(&hue, 0), &hue + 1, hue), low, high])
}

/// The colours of `hue` that have these lowest and highest levels.
fn coloured(hue: Tensor, low: Tensor, high: Tensor) -> Tensor {
    let sixths = hue * 6;
    let shares = [abs(&sixths - 3) - 1, 2 - abs(&sixths - 2), 2 - abs(sixths - 4)];
    stack(shares.map(|share| clip_by_value(share, 0, 1) * (&high - &low) + &low), -1)
}

fn saturation(low: Tensor, high: &Tensor) -> Tensor {
    select(greater(high, 0), divide_no_nan(high - low, high), 0)
}

/// The hue, the saturation and the value of each colour, each from 0 to 1.
#[track_caller]
pub fn rgb_to_hsv(images: impl IntoTensor) -> Tensor {
    in_floats("RGBToHSV", images.into_tensor(), |images| {
        let [hue, low, high] = hue_and_levels(images)?;
        Ok(stack([hue, saturation(low, &high), high], -1))
    })
}

/// The inverse of [`rgb_to_hsv`].
#[track_caller]
pub fn hsv_to_rgb(images: impl IntoTensor) -> Tensor {
    in_floats("HSVToRGB", images.into_tensor(), |images| {
        let [hue, saturation, value] = channels(images)?;
        Ok(coloured(hue, (1 - saturation) * &value, value))
    })
}

/// The luminance of each colour, as one channel.
#[track_caller]
pub fn rgb_to_grayscale(images: impl IntoTensor) -> Tensor {
    in_floats("RGBToGrayscale", images.into_tensor(), |images| {
        let [red, green, blue] = channels(images)?;
        Ok(expand_dims(red * 0.2989 + green * 0.5870 + blue * 0.1140, -1))
    })
}

/// Adds `delta` to each level, where white is 1.
#[track_caller]
pub fn adjust_brightness(images: impl IntoTensor, delta: impl IntoTensor) -> Tensor {
    in_floats("AdjustBrightness", images.into_tensor(), |x| Ok(amount(delta, &x) + x))
}

/// Multiplies by `factor` each level's distance from the mean of its channel in its image.
#[track_caller]
pub fn adjust_contrast(images: impl IntoTensor, factor: impl IntoTensor) -> Tensor {
    in_floats("AdjustContrast", images.into_tensor(), |x| {
        let mean = reduce_mean(&x, keep_dims([-3, -2]));
        Ok(amount(factor, &x) * (x - &mean) + mean)
    })
}

/// Turns each hue by `delta`, where 1 is a whole turn.
#[track_caller]
pub fn adjust_hue(images: impl IntoTensor, delta: impl IntoTensor) -> Tensor {
    in_floats("AdjustHue", images.into_tensor(), |x| {
        let [hue, low, high] = hue_and_levels(x)?;
        let hue = amount(delta, &hue) + hue;
        Ok(coloured(&hue - floor(&hue), low, high))
    })
}

/// Multiplies each saturation by `factor`, up to 1.
#[track_caller]
pub fn adjust_saturation(images: impl IntoTensor, factor: impl IntoTensor) -> Tensor {
    in_floats("AdjustSaturation", images.into_tensor(), |x| {
        let [hue, low, high] = hue_and_levels(x)?;
        let saturation = clip_by_value(amount(factor, &high) * saturation(low, &high), 0, 1);
        Ok(coloured(hue, (1 - saturation) * &high, high))
    })
}

/// `value` as a scalar of the dtype of `x`.
fn amount(value: impl IntoTensor, x: &Tensor) -> Tensor {
    reshape(cast(like(value, x.dtype()), x.dtype()), [])
}
