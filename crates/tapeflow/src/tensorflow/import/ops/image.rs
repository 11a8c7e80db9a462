//! Images: their geometry and their colours.

use super::super::call::Call;
use super::entry::table;
use crate::engine::autodiff::{pull_back_some, transposed};
use crate::engine::ops::image::resample::{Kernel, scaled};
use crate::engine::ops::image::resize::require_size;
use crate::engine::ops::image::sample::projected;
use crate::engine::ops::require::{require, require_shape};
use crate::image::*;
use crate::*;

table! {
    OPS;
    ScaleAndTranslate -> resized_images: |c| scaled_and_translated(c, c.input(0), &c.sizes(1)?)?;
    ScaleAndTranslateGrad -> output: |c| {
        let (dy, shape) = (c.input(0), c.input(1).dynamic_shape());
        transposed(shape, &dy, |x| scaled_and_translated(c, x.clone(), &[dy.dim(1), dy.dim(2)].into()))?
    };
    ResizeArea -> resized_images: |c| {
        let sampling = if c.flag("align_corners")? { Sampling::AlignCorners } else { Sampling::Legacy };
        let options = ResizeOptions::default().method(ResizeMethod::Area).sampling(sampling);
        cast(resize_with(c.input(0), c.sizes(1)?, options), DType::F32)
    };
    ImageProjectiveTransformV2 -> transformed_images: |c| transformed(c, constant(0f32))?;
    ImageProjectiveTransformV3 -> transformed_images: |c| transformed(c, c.input(3))?;

    CropAndResize -> crops: |c| crops(c, c.inputs(), c.sizes(3)?)?;
    CropAndResizeGradImage -> output: |c| {
        let [dy, boxes, sources] = c.inputs();
        let forward = |x: &Tensor| crops(c, [x.clone(), boxes, sources], [dy.dim(1), dy.dim(2)].into());
        cast(transposed(c.sizes(3)?, &dy, forward)?, c.attr("T")?)
    };
    CropAndResizeGradBoxes -> output: |c| {
        let [dy, inputs @ ..] = c.inputs::<4>();
        let size = [dy.dim(1), dy.dim(2)].into();
        let forward = |x: &[Tensor]| Ok(vec![crops(c, [0, 1, 2].map(|i| x[i].clone()), size)?]);
        pull_back_some(&inputs, &[1], vec![Some(dy)], forward)?
    };

    RGBToHSV -> output: |c| c.unary(rgb_to_hsv);
    // TensorFlow gives this op no gradient, and a file must mean here what it means there.
    HSVToRGB -> output: |c| stop_gradient(c.unary(hsv_to_rgb));
    AdjustHue -> output: |c| c.binary(adjust_hue);
    AdjustSaturation -> output: |c| c.binary(adjust_saturation);
    AdjustContrastv2 -> output: |c| c.binary(adjust_contrast);
}

/// Inputs 2 and 3 are the scale and the translation, down and across.
fn scaled_and_translated(c: &Call, images: Tensor, size: &DynamicShape) -> Result<Tensor> {
    let kernel = match &*c.attr_or::<String>("kernel_type", "lanczos3")?.to_lowercase() {
        "lanczos1" => Kernel::Lanczos(1),
        "lanczos3" => Kernel::Lanczos(3),
        "lanczos5" => Kernel::Lanczos(5),
        "gaussian" => Kernel::Gaussian,
        "box" => Kernel::Box,
        "triangle" => Kernel::Triangle,
        "keyscubic" => Kernel::KeysCubic,
        "mitchellcubic" => Kernel::MitchellCubic,
        other => return Err(c.refuse("kernel_type", other)),
    };
    let pair = |input| {
        require_shape(stop_gradient(c.input(input)), &[2.into()], "a scale or a translation")
    };
    let (scale, translation, antialias) = (pair(2)?, pair(3)?, c.attr_or("antialias", true)?);
    let scale = require(scale.clone(), greater(scale, 0), "a scale is not above 0");
    (0..2).try_fold(cast(require_size(images, size)?, DType::F32), |images, axis| {
        let both = [&scale, &translation].map(|own| own.slice(s![axis]));
        scaled(images, axis + 1, &size[axis], both, kernel, antialias)
    })
}

fn method(c: &Call, attr: &str) -> Result<ResizeMethod> {
    match &*c.attr_or::<String>(attr, "bilinear")?.to_lowercase() {
        "bilinear" => Ok(ResizeMethod::Bilinear),
        "nearest" => Ok(ResizeMethod::Nearest),
        other => Err(c.refuse(attr, other)),
    }
}

fn crops(c: &Call, [images, boxes, sources]: [Tensor; 3], size: DynamicShape) -> Result<Tensor> {
    let (method, outside) = (method(c, "method")?, c.attr_or::<f64>("extrapolation_value", 0.0)?);
    Ok(crop_and_resize(cast(images, DType::F32), boxes, sources, size, method, outside))
}

/// TensorFlow's gradient is the inverse transform of the incoming one. That is not the derivative,
/// but a file must mean here what it means there.
fn transformed(c: &Call, value: Tensor) -> Result<Tensor> {
    let (value, transforms) = (stop_gradient(value), stop_gradient(c.input(1)));
    let fill = match &*c.attr_or::<String>("fill_mode", "CONSTANT")? {
        "CONSTANT" => Fill::Constant(value.clone()),
        "REFLECT" => Fill::Reflect,
        "WRAP" => Fill::Wrap,
        "NEAREST" => Fill::Nearest,
        other => return Err(c.refuse("fill_mode", other)),
    };
    let (method, size) = (method(c, "interpolation")?, c.sizes(2)?);
    custom_gradient(c.input(0), |images: Tensor| {
        let original = [images.dim(1), images.dim(2)].into();
        let moved = projected(images, transforms.clone(), &size, method, &fill, value.clone())?;
        let back =
            move |dy| projected(dy, inverted(&transforms), &original, method, &fill, constant(0));
        Ok((moved, back))
    })
}

/// A transform is a matrix whose last element is 1, so its adjugate serves for its inverse.
fn inverted(transforms: &Tensor) -> Tensor {
    let matrices =
        reshape(pad_with(transforms, [[0, 0], [0, 1]], PadMode::constant(1)), [-1, 3, 3]);
    let row = |row: usize| matrices.slice(s![.., row % 3]);
    let adjugates =
        reshape(stack([1, 2, 3].map(|i| linalg::cross(row(i), row(i + 1))), 2), [-1, 9]);
    adjugates.slice(s![.., ..8]) / adjugates.slice(s![.., 8..])
}
