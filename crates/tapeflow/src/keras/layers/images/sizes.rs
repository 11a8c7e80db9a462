//! Resizing and cropping.

use super::effect::{Span, on_batch};
use crate::engine::ops::cast::{cast_if_needed, widen};
use crate::engine::ops::pad::pad_by;
use crate::engine::tensor::like;
use crate::image::{ResizeMethod, ResizeOptions, resize_with};
use crate::keras::builder::{Builder, Class, giving};
use crate::keras::config::options::Options;
use crate::keras::layers::layout::Layout;
use crate::keras::layers::noise::in_training;
use crate::keras::unit::Apply;
use crate::{DType, Dim, Result, Tensor, math, minimum, reshape, select, slice};

pub(in super::super) const CLASSES: &[Class] = &[
    Class::new(
        "Resizing",
        "height width interpolation crop_to_aspect_ratio pad_to_aspect_ratio fill_mode=constant \
         fill_value antialias data_format",
        resizing,
    ),
    Class::new("CenterCrop RandomCrop", "height width seed data_format", cropping),
    Class::new("RandomHeight RandomWidth", "factor interpolation seed", stretching),
    // It changes only bounding boxes, which a model's tensors are not.
    Class::new("MaxNumBoundingBoxes", "max_number fill_value data_format", |_| {
        giving(|call| call.input())
    }),
];

pub(in super::super) fn resize_method(
    options: &Options,
    default: &'static str,
) -> Result<ResizeMethod> {
    use ResizeMethod::{
        Area, Bicubic, Bilinear, Gaussian, Lanczos3, Lanczos5, MitchellCubic, Nearest,
    };
    let mut methods = [
        ("bilinear", Bilinear),
        ("nearest", Nearest),
        ("bicubic", Bicubic),
        ("area", Area),
        ("lanczos3", Lanczos3),
        ("lanczos5", Lanczos5),
        ("gaussian", Gaussian),
        ("mitchellcubic", MitchellCubic),
    ];
    methods.sort_by_key(|(name, _)| *name != default);
    options.choice("interpolation", &methods)
}

fn lesser(a: Dim, b: Dim) -> Dim {
    a.clone() - (a - b).at_least(0)
}

/// For each axis, the size that would give `images` the proportions of `target`.
fn in_proportion(images: &Tensor, target: [usize; 2]) -> [Dim; 2] {
    [(images.dim(2) * target[0]).over(target[1]), (images.dim(1) * target[1]).over(target[0])]
}

fn window(images: &Tensor, [top, left]: [Dim; 2], [height, width]: [Dim; 2]) -> Tensor {
    slice(images, [0.into(), top, left, 0.into()], [images.dim(0), height, width, images.dim(3)])
}

fn centre(images: &Tensor, sizes: [Dim; 2]) -> Tensor {
    window(images, [0, 1].map(|axis| (images.dim(axis as isize + 1) - &sizes[axis]).over(2)), sizes)
}

/// The sizes of the largest part of `images` that has the proportions of `target`.
fn largest_part(images: &Tensor, target: [usize; 2]) -> [Dim; 2] {
    let [height, width] = in_proportion(images, target);
    [lesser(height, images.dim(1)).at_least(1), lesser(width, images.dim(2)).at_least(1)]
}

fn target(options: &Options) -> Result<[usize; 2]> {
    Ok([options.size("height")?, options.size("width")?])
}

fn resizing(builder: &mut Builder) -> Result<Apply> {
    let options = &builder.options;
    let (target, layout, fill) =
        (target(options)?, Layout::of(options)?, options.or("fill_value", 0.0)?);
    let how = ResizeOptions::default().method(resize_method(options, "bilinear")?);
    let how = how.antialias(options.flag("antialias")?);
    let (crops, pads) =
        (options.flag("crop_to_aspect_ratio")?, options.flag("pad_to_aspect_ratio")?);
    giving(move |call| {
        on_batch(widen(call.floats()?), layout, |mut x| {
            if crops {
                x = centre(&x, largest_part(&x, target));
            } else if pads {
                let sizes = in_proportion(&x, target);
                let margin = |axis: usize| {
                    (sizes[axis].clone() - x.dim(axis as isize + 1)).at_least(0).over(2)
                };
                let margins =
                    [0.into(), margin(0), margin(1), 0.into()].map(|own| [own.clone(), own]);
                x = pad_by(x.clone(), &margins, like(fill, x.dtype()))?;
            }
            Ok(resize_with(x, target, how))
        })
    })
}

/// Keras 2's random change of one side of a whole batch.
fn stretching(builder: &mut Builder) -> Result<Apply> {
    let factor = Span::of(&builder.options, "factor", Span::either_way)?;
    let how = ResizeOptions::default().method(resize_method(&builder.options, "bilinear")?);
    let (layout, axis) =
        (Layout::of(&builder.options)?, usize::from(builder.class == "RandomWidth"));
    in_training(builder, move |x, generator| {
        on_batch(widen(x), layout, |x| {
            let mut sizes = [x.dim(1), x.dim(2)];
            let factor =
                generator.uniform([0; 0], 0, 1, DType::F32) * factor.width() + (1.0 + factor.0);
            sizes[axis] =
                cast_if_needed(factor * sizes[axis].to_tensor(DType::F32), DType::I64).into();
            Ok(resize_with(x, sizes, how))
        })
    })
}

/// Images that are too small are cut to the crop's proportions, and enlarged.
fn cropping(builder: &mut Builder) -> Result<Apply> {
    let (target, layout) = (target(&builder.options)?, Layout::of(&builder.options)?);
    let generator = (builder.class == "RandomCrop").then(|| builder.generator()).transpose()?;
    let is_optional = generator.is_some() && !builder.version.always_crops();
    giving(move |call| {
        if is_optional && !call.is_training {
            return call.floats();
        }
        on_batch(widen(call.floats()?), layout, |x| {
            let spare = [0, 1].map(|axis| x.dim(axis as isize + 1) - target[axis]);
            let least = lesser(spare[0].clone(), spare[1].clone());
            let part = largest_part(&x, target);
            let sizes = [0, 1].map(|axis| match (least.known(), &generator) {
                // Outside training, a random crop takes as much of the image as it can.
                (_, Some(_)) if !call.is_training => part[axis].clone(),
                (Some(0..), _) => target[axis].into(),
                (Some(_), _) => part[axis].clone(),
                (None, _) => {
                    let fits = math::greater_equal(least.to_tensor(DType::I64), 0);
                    select(fits, target[axis] as i64, part[axis].to_tensor(DType::I64)).into()
                }
            });
            let crop = match generator.as_ref().filter(|_| call.is_training) {
                Some(generator) => {
                    let start = |axis: usize| {
                        let spare = (x.dim(axis as isize + 1) - &sizes[axis]).to_tensor(DType::F32);
                        let start = minimum(
                            generator.uniform([0; 0], 0, 1, DType::F32) * (&spare + 1),
                            spare,
                        );
                        cast_if_needed(start, DType::I64).into()
                    };
                    window(&x, [0, 1].map(start), sizes.clone())
                }
                None => centre(&x, sizes.clone()),
            };
            let has_size =
                sizes.iter().zip(target).all(|(size, own)| size.known() == Some(own as i64));
            Ok(match has_size {
                true => reshape(crop, [x.dim(0), target[0].into(), target[1].into(), x.dim(3)]),
                false => resize_with(crop, target, ResizeOptions::default()),
            })
        })
    })
}
