//! Random changes to where an image's pixels are.

use std::f64::consts::TAU;

use super::effect::{Effect, Span, any_sign, blurred, effect, extent, in_training, places};
use super::sizes::resize_method;
use crate::engine::tensor::like;
use crate::image::{Fill, ResizeMethod, projective_transform};
use crate::keras::builder::{Class, known_size};
use crate::keras::config::options::Options;
use crate::{
    DType, GatherOptions, Result, Tensor, cast, clip_by_value, concat, constant, cos, expand_dims,
    floor,
};
use crate::{
    gather_with, greater_equal, less, linalg, logical_and, math, minimum, ones_like, reshape,
};
use crate::{reverse, round, s, select, sin, stack, zeros_like};

pub(in super::super) const CLASSES: &[Class] = &[
    Class::new("RandomFlip", "mode seed data_format", |builder| in_training(builder, flip)),
    Class::new(
        "RandomRotation",
        "factor fill_mode fill_value interpolation seed data_format",
        |builder| in_training(builder, rotation),
    ),
    Class::new(
        "RandomTranslation",
        "height_factor width_factor fill_mode fill_value interpolation seed data_format",
        |builder| in_training(builder, translation),
    ),
    Class::new(
        "RandomZoom",
        "height_factor width_factor fill_mode fill_value interpolation seed data_format",
        |builder| in_training(builder, zoom),
    ),
    Class::new(
        "RandomShear",
        "x_factor y_factor fill_mode fill_value interpolation seed data_format",
        |builder| in_training(builder, shear),
    ),
    Class::new(
        "RandomPerspective",
        "factor scale interpolation fill_value seed data_format",
        |builder| in_training(builder, perspective),
    ),
    Class::new(
        "RandomElasticTransform",
        "factor scale interpolation fill_mode fill_value value_range seed data_format",
        |builder| in_training(builder, elastic),
    ),
];

/// How an image is read between and beyond its pixels.
#[derive(Clone)]
struct Sampler {
    method: ResizeMethod,
    fill: Fill,
}

impl Sampler {
    fn of(options: &Options) -> Result<Self> {
        let fills = [
            ("reflect", Fill::Reflect),
            ("wrap", Fill::Wrap),
            ("nearest", Fill::Nearest),
            ("constant", Fill::Constant(constant(options.or("fill_value", 0.0)? as f32))),
        ];
        Ok(Self {
            method: resize_method(options, "bilinear")?,
            fill: options.choice("fill_mode", &fills)?,
        })
    }

    /// `images`, read at `(a x + b y + c, d x + e y + f)` for each place `(x, y)`.
    fn affine(&self, images: &Tensor, [a, b, c, d, e, f]: [Tensor; 6]) -> Tensor {
        let zero = zeros_like(&a);
        let rows = reshape(concat([a, b, c, d, e, f, zero.clone(), zero], 1), [-1, 8]);
        projective_transform(images, cast(rows, DType::F32), self.method, self.fill.clone())
    }

    /// As [`affine`](Self::affine), with the middle of each image kept in place.
    fn about_centre(&self, images: &Tensor, [a, b, d, e]: [Tensor; 4]) -> Tensor {
        let [y, x] = [1, 2].map(|axis| (extent(images, axis) - 1) / 2);
        let (c, f) = (&x - &a * &x - &b * &y, &y - &d * &x - &e * &y);
        self.affine(images, [a, b, c, d, e, f])
    }

    /// `images` at whole rows `y` and columns `x`, which are floats of shape `[batch, h, w, 1]`.
    fn pixels(&self, images: &Tensor, y: Tensor, x: Tensor) -> Tensor {
        let within = |place: &Tensor, len: &Tensor| match self.fill {
            Fill::Wrap => math::floormod(place, len),
            Fill::Reflect => {
                let folded = math::floormod(place, len * 2);
                minimum(&folded, len * 2 - 1 - &folded)
            }
            _ => clip_by_value(place, 0, len - 1),
        };
        let (height, width) = (extent(images, 1), extent(images, 2));
        let cells = cast(within(&y, &height), DType::I64) * cast(&width, DType::I64)
            + cast(within(&x, &width), DType::I64);
        let flat = reshape(images, [images.dim(0), images.dim(1) * images.dim(2), images.dim(3)]);
        let found = gather_with(
            flat,
            cells.slice(s![..., 0]),
            GatherOptions::default().batch_dims(1).axis(1),
        );
        let Fill::Constant(value) = &self.fill else { return found };
        let is_inside =
            |place: &Tensor, len| logical_and(greater_equal(place, 0), less(place, len));
        select(
            logical_and(is_inside(&y, height), is_inside(&x, width)),
            found,
            cast(value, images.dtype()),
        )
    }

    /// As [`pixels`](Self::pixels), at any places.
    fn read(&self, images: &Tensor, y: Tensor, x: Tensor) -> Tensor {
        if self.method == ResizeMethod::Nearest {
            return self.pixels(images, round(y), round(x));
        }
        let (top, left) = (floor(&y), floor(&x));
        let between = |a: Tensor, b: Tensor, share: Tensor| (b - &a) * share + a;
        let row = |row: Tensor| {
            let [a, b] = [0, 1].map(|step| self.pixels(images, row.clone(), &left + step));
            between(a, b, &x - &left)
        };
        between(row(top.clone()), row(&top + 1), y - top)
    }
}

fn flip(options: &Options) -> Result<Effect> {
    let modes =
        [("horizontal_and_vertical", vec![1, 2]), ("horizontal", vec![2]), ("vertical", vec![1])];
    let axes = options.choice("mode", &modes)?;
    effect(move |x, generator| {
        let flipped =
            |x: Tensor, &axis: &i64| Span(0.5, 0.5).sometimes(reverse(&x, axis), x, generator);
        Ok(axes.iter().fold(x, flipped))
    })
}

pub(super) fn rotation(options: &Options) -> Result<Effect> {
    let (sampler, turns) = (Sampler::of(options)?, Span::of(options, "factor", Span::either_way)?);
    effect(move |x, generator| {
        let angle = turns.draw(&x, generator) * TAU;
        Ok(sampler.about_centre(&x, [cos(&angle), -sin(&angle), sin(&angle), cos(&angle)]))
    })
}

pub(super) fn translation(options: &Options) -> Result<Effect> {
    let [down, across] =
        ["height_factor", "width_factor"].map(|name| Span::of(options, name, Span::either_way));
    let (sampler, down, across) = (Sampler::of(options)?, down?, across?);
    effect(move |x, generator| {
        let (down, across) =
            (down.draw(&x, generator) * extent(&x, 1), across.draw(&x, generator) * extent(&x, 2));
        let (one, zero) = (ones_like(&down), zeros_like(&down));
        Ok(sampler.affine(&x, [one.clone(), zero.clone(), -across, zero, one, -down]))
    })
}

fn zoom(options: &Options) -> Result<Effect> {
    let [down, across] =
        ["height_factor", "width_factor"].map(|name| Span::of(options, name, Span::either_way));
    let across = Some(across?).filter(|_| !options.json("width_factor").is_null());
    let (sampler, down) = (Sampler::of(options)?, down?);
    effect(move |x, generator| {
        let down = down.draw(&x, generator) + 1;
        let across = across.map_or(down.clone(), |across| across.draw(&x, generator) + 1);
        Ok(sampler.about_centre(&x, [across, zeros_like(&down), zeros_like(&down), down]))
    })
}

pub(super) fn shear(options: &Options) -> Result<Effect> {
    let [across, down] = ["x_factor", "y_factor"].map(|name| Span::of(options, name, Span::up_to));
    let (sampler, across, down) = (Sampler::of(options)?, across?, down?);
    effect(move |x, generator| {
        let sign = any_sign(&x, generator);
        let [across, down] = [across, down].map(|span| span.draw(&x, generator) * &sign);
        let (one, zero) = (ones_like(&sign), zeros_like(&sign));
        Ok(sampler.affine(&x, [one.clone(), across, zero.clone(), down, one, zero]))
    })
}

/// Moves each corner by a share of its distance from the origin.
fn perspective(options: &Options) -> Result<Effect> {
    let (chance, reach) =
        (Span::of(options, "factor", Span::up_to)?, options.or("scale", 1.0)? / 2.0);
    let method = resize_method(options, "bilinear")?;
    let fill = Fill::Constant(constant(options.or("fill_value", 0.0)? as f32));
    effect(move |images, generator| {
        let corners = |axis, ends: [f64; 4]| {
            like(ends.to_vec(), DType::F64) * cast(extent(&images, axis) - 1, DType::F64)
        };
        let (x, y) = (corners(2, [0.0, 1.0, 0.0, 1.0]), corners(1, [0.0, 0.0, 1.0, 1.0]));
        let moved = |from: &Tensor| {
            (generator.uniform([images.dim(0), 4.into()], 0, 1, DType::F64) * (2.0 * reach)
                + (1.0 - reach))
                * from
        };
        let (u, v) = (moved(&x), moved(&y));
        // The projection that takes each moved corner `(u, v)` back to `(x, y)`.
        let (one, zero) = (ones_like(&u), zeros_like(&u));
        let of_x = [&u, &v, &one, &zero, &zero, &zero, &(-&x * &u), &(-&x * &v)].map(Tensor::clone);
        let of_y = [&zero, &zero, &zero, &u, &v, &one, &(-&y * &u), &(-&y * &v)].map(Tensor::clone);
        let system = concat([stack(of_x, -1), stack(of_y, -1)], 1);
        let targets = expand_dims(concat([&one * x, one * y], 1), -1);
        let rows = cast(linalg::solve(system, targets).slice(s![..., 0]), DType::F32);
        let changed = projective_transform(&images, rows, method, fill.clone());
        Ok(chance.sometimes(changed, images, generator))
    })
}

/// Moves each pixel by smoothed noise.
fn elastic(options: &Options) -> Result<Effect> {
    let [chance, scale] = ["factor", "scale"].map(|name| Span::of(options, name, Span::up_to));
    let (sampler, values, chance, scale) =
        (Sampler::of(options)?, Span::of_values(options)?, chance?, scale?);
    effect(move |x, generator| {
        let (height, width) = (known_size(&x, 1)?, known_size(&x, 2)?);
        let (short, long) = (height.min(width), height.max(width));
        let strength = generator.uniform([0; 0], 0, 1, x.dtype()) * scale.width() + scale.0;
        let deviation = &strength * (0.05 * short as f64) + 1e-6;
        let size = (6 * (0.05 * scale.1.min(1.0) * short as f64) as usize) | 1;
        let shifted = |axis| {
            let noise = generator.normal(
                [x.dim(0), height.into(), width.into(), 1.into()],
                0,
                1,
                x.dtype(),
            );
            let smooth =
                blurred(&(noise * &deviation), [size; 2], [deviation.clone(), deviation.clone()]);
            smooth * &strength * (0.1 * long as f64) + places(&x, axis)
        };
        let changed = sampler.read(&x, shifted(1), shifted(2));
        Ok(values.clip(chance.sometimes(changed, x, generator)))
    })
}
