//! Reading images at places that are computed: in boxes, or through a projective transform.

use super::batched;
use super::resample::counting;
use super::resize::{as_floats, require_size};
use crate::engine::error::ensure;
use crate::engine::op::compose;
use crate::engine::ops::cast::cast_if_needed;
use crate::engine::ops::create::iota;
use crate::engine::ops::require::{require, require_at_least, require_shape};
use crate::engine::tensor::like;
use crate::image::ResizeMethod;
use crate::math::*;
use crate::*;

/// A batch of images, as one list of pixels.
struct Pixels {
    list: Tensor,
    /// The height and the width.
    sides: [Dim; 2],
    /// For each result, the place in the list of its image's first pixel, as `[results, 1, 1]`.
    firsts: Tensor,
}

impl Pixels {
    /// Result `i` reads the image `sources[i]`.
    fn of(images: Tensor, sources: Tensor) -> Result<Self> {
        let sides = [images.dim(1), images.dim(2)];
        let area = sides[0].clone() * sides[1].clone();
        let images = require_at_least(images, &area, 1, ErrorKind::Shape, "the images are empty")?;
        let list = reshape(&images, [images.dim(0) * area.clone(), images.dim(3)]);
        let firsts = reshape(&sources, dims![sources.dim(0), 1, 1]) * area.to_tensor(DType::I64);
        Ok(Self { list, sides, firsts })
    }

    /// The largest coordinate down, and across.
    fn last(&self, axis: usize) -> Tensor {
        (self.sides[axis].clone() - 1).to_tensor(DType::F32)
    }

    /// Whether the coordinates `[y, x]` are in the image, with an axis for the channels.
    fn has(&self, place: [&Tensor; 2]) -> Tensor {
        let along = |axis: usize| {
            logical_and(greater_equal(place[axis], 0), less_equal(place[axis], self.last(axis)))
        };
        expand_dims(logical_and(along(0), along(1)), -1)
    }

    /// The pixels at whole coordinates, or the nearest ones that there are.
    fn at(&self, place: [&Tensor; 2]) -> Tensor {
        let [y, x] = [0, 1].map(|axis| {
            let last = (self.sides[axis].clone() - 1).to_tensor(DType::I64);
            clip_by_value(cast(place[axis], DType::I64), 0, last)
        });
        gather(&self.list, &self.firsts + y * self.sides[1].to_tensor(DType::I64) + x, 0)
    }
}

/// The nearest whole numbers. Halves go away from 0.
fn nearest(x: &Tensor) -> Tensor {
    let (size, below) = (abs(x), floor(abs(x)));
    sign(x) * select(less(size - &below, 0.5), &below, &below + 1)
}

fn is_bilinear(method: ResizeMethod) -> Result<bool> {
    let is_known = matches!(method, ResizeMethod::Bilinear | ResizeMethod::Nearest);
    ensure!(is_known, InvalidArgument, "the method is bilinear or nearest, not {method:?}");
    Ok(method == ResizeMethod::Bilinear)
}

/// Cuts boxes out of `images`, and resizes each to a height and a width, bilinearly or by the
/// nearest pixel.
///
/// A row of `boxes` is `[top, left, bottom, right]`, where 0 and 1 are the centres of the first and
/// the last pixel. Box `i` is in the image `box_indices[i]`. What lies outside an image is the scalar
/// `outside`. There are gradients for the images and, if bilinear, for the boxes.
#[track_caller]
pub fn crop_and_resize(
    images: impl IntoTensor,
    boxes: impl IntoTensor,
    box_indices: impl IntoTensor,
    size: impl IntoDynamicShape,
    method: ResizeMethod,
    outside: impl IntoTensor,
) -> Tensor {
    let (images, size) = (images.into_tensor(), size.into());
    let inputs = [images, like(boxes, DType::F32), box_indices.into_tensor()];
    compose("CropAndResize", inputs, |[images, boxes, sources]| {
        let images = as_floats(require_size(images, &size)?);
        sources.dtype().require(DType::is_integer)?;
        let sources = require_shape(cast(sources, DType::I64), &[boxes.dim(0)], "the box indices")?;
        let boxes = require_shape(cast(boxes, DType::F32), &dims![sources.dim(0), 4], "the boxes")?;
        let exists = logical_and(greater_equal(&sources, 0), less(&sources, images.dim(0)));
        let sources = require(sources, exists, "a box is in an image that there is not");
        let boxes = require(boxes.clone(), is_finite(boxes), "a box is not finite");
        let (dtype, pixels) = (images.dtype(), Pixels::of(images, sources)?);

        let along = |axis: usize| {
            let [start, end] = [axis, axis + 2].map(|edge| boxes.slice(s![.., edge, NewAxis]));
            let (last, count) = (pixels.last(axis), size[axis].to_tensor(DType::F32));
            let step = (&end - &start) * &last / maximum(&count - 1, 1);
            let first = select(greater(count, 1), &start, (&start + end) * 0.5) * last;
            expand_dims(first + counting(&size[axis]) * step, 2 - axis as isize)
        };
        let (y, x) = (along(0), along(1));
        let inside = if is_bilinear(method)? {
            let between = |along: &Tensor, at: &dyn Fn(&Tensor) -> Tensor| {
                let (before, after) = (at(&floor(along)), at(&ceil(along)));
                (after - &before) * expand_dims(cast(along - floor(along), dtype), -1) + before
            };
            between(&y, &|y| between(&x, &|x| pixels.at([y, x])))
        } else {
            pixels.at([&nearest(&y), &nearest(&x)])
        };
        Ok(select(pixels.has([&y, &x]), inside, like(outside, dtype)))
    })
}

/// What [`projective_transform`] reads outside an image.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub enum Fill {
    /// This scalar.
    Constant(Tensor),
    /// The image mirrored at its edges.
    Reflect,
    /// The image repeated.
    Wrap,
    /// The nearest pixel at the edge.
    Nearest,
}

impl Fill {
    /// Where in an axis of `len` pixels the coordinates `x` read.
    fn inside(&self, x: Tensor, len: Tensor) -> Tensor {
        let (last, is_before) = (&len - 1, less(&x, 0));
        let outside = match self {
            Self::Constant(_) => return x,
            Self::Nearest => x.clone(),
            Self::Reflect => {
                let period = &len * 2;
                let within = &x - sign(&x) * floor(abs(&x) / &period) * &period;
                let before = select(less(&within, -&len), &within + &period, -&within - 1);
                select(
                    &is_before,
                    before,
                    select(less(&within, len), &within, period - &within - 1),
                )
            }
            Self::Wrap => {
                let turns = floor(abs(&x) / maximum(&last, 1));
                select(&is_before, &x + (&turns + 1) * &len, &x - turns * len)
            }
        };
        clip_by_value(select(logical_or(is_before, greater(&x, &last)), outside, x), 0, last)
    }
}

/// Rotates, shears, zooms or shifts `images`, bilinearly or by the nearest pixel.
///
/// `transforms` has a row `[a, b, c, d, e, f, g, h]` for each image, or one for all. The new pixel
/// at `(x, y)` is read at `(a x + b y + c, d x + e y + f) / (g x + h y + 1)`.
///
/// ```
/// use tapeflow::image::{Fill, ResizeMethod::Bilinear, projective_transform};
///
/// let row = tapeflow::reshape([0.0f32, 2.0, 4.0], [1, 3, 1]);
/// let shift = [[1.0, 0.0, 0.5, 0.0, 1.0, 0.0, 0.0, 0.0]];
/// let moved = projective_transform(row, shift, Bilinear, Fill::Nearest);
/// assert_eq!(moved.to_vec::<f32>()?, [1.0, 3.0, 4.0]);
/// # Ok::<(), tapeflow::Error>(())
/// ```
#[track_caller]
pub fn projective_transform(
    images: impl IntoTensor,
    transforms: impl IntoTensor,
    method: ResizeMethod,
    fill: Fill,
) -> Tensor {
    let inputs = [images.into_tensor(), like(transforms, DType::F32)];
    compose("ProjectiveTransform", inputs, |[images, transforms]| {
        batched(images, |images| {
            let size = [images.dim(1), images.dim(2)].into();
            let value = if let Fill::Constant(value) = &fill { value.clone() } else { constant(0) };
            projected(images, transforms, &size, method, &fill, value)
        })
    })
}

/// As [`projective_transform`], to any `size`. `value` is for the pixels that have no place at all.
pub(crate) fn projected(
    images: Tensor,
    transforms: Tensor,
    size: &DynamicShape,
    method: ResizeMethod,
    fill: &Fill,
    value: Tensor,
) -> Result<Tensor> {
    let (dtype, count) = (images.dtype(), images.dim(0));
    let images = as_floats(require_size(images, size)?);
    transforms.shape()?.of_rank::<2>("transforms of [batch, 8]")?;
    let transforms =
        require_shape(transforms.clone(), &dims![transforms.dim(0), 8], "the transforms")?;
    let transforms = broadcast_to(cast(transforms, DType::F32), dims![&count, 8]);
    let value = cast(cast(reshape(value, []), dtype), images.dtype());
    let pixels = Pixels::of(images, iota(&count))?;

    let factor = |place: usize| transforms.slice(s![.., place, NewAxis, NewAxis]);
    let (down, across) = (expand_dims(counting(&size[0]), 1), counting(&size[1]));
    let linear = |first: usize| factor(first) * &across + factor(first + 1) * &down;
    let depth = linear(6) + 1;
    let has_place = not_equal(&depth, 0);
    let [y, x] = [(0, 3), (1, 0)].map(|(axis, first)| {
        let place = (linear(first) + factor(first + 2)) / select(&has_place, &depth, 1);
        fill.inside(place, pixels.sides[axis].to_tensor(DType::F32))
    });
    let at = |y: &Tensor, x: &Tensor| select(pixels.has([y, x]), pixels.at([y, x]), &value);
    let read = if is_bilinear(method)? {
        let between = |along: &Tensor, at: &dyn Fn(&Tensor) -> Tensor| {
            let (before, after) = (floor(along), floor(along) + 1);
            let share = |distance| expand_dims(cast(distance, value.dtype()), -1);
            share(&after - along) * at(&before) + share(along - &before) * at(&after)
        };
        between(&y, &|y| between(&x, &|x| at(y, x)))
    } else {
        at(&nearest(&y), &nearest(&x))
    };
    Ok(cast_if_needed(select(expand_dims(has_place, -1), read, &value), dtype))
}
