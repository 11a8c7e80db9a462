//! Random changes of images, which draw from the thread's generator. Each image of a batch gets a
//! draw of its own.

use super::batched;
use crate::engine::op::compose;
use crate::engine::ops::create::iota;
use crate::engine::ops::require::require_at_least;
use crate::*;

/// Mirrors each image, or does not, with equal chances.
#[track_caller]
pub fn random_flip_left_right(images: impl IntoTensor) -> Tensor {
    flipped(images.into_tensor(), 2)
}

/// Turns each image upside down, or does not, with equal chances.
#[track_caller]
pub fn random_flip_up_down(images: impl IntoTensor) -> Tensor {
    flipped(images.into_tensor(), 1)
}

#[track_caller]
fn flipped(images: Tensor, axis: isize) -> Tensor {
    compose("RandomFlip", [images], |[images]| {
        batched(images, |images| {
            let draws = random::uniform(dims![images.dim(0), 1, 1, 1], 0, 1, DType::F32);
            Ok(select(less(draws, 0.5), reverse(&images, axis), &images))
        })
    })
}

/// A part of each image that has this height and width. Every place is equally likely.
///
/// ```
/// use tapeflow::{self as tf, image};
///
/// let photos = tf::zeros([8, 40, 40, 3], tf::DType::U8);
/// let varied = image::random_flip_left_right(image::random_crop(photos, [32, 32]));
/// assert_eq!(varied.dims()?, [8, 32, 32, 3]);
/// # Ok::<(), tf::Error>(())
/// ```
#[track_caller]
pub fn random_crop(images: impl IntoTensor, size: impl IntoDynamicShape) -> Tensor {
    let size = size.into();
    let along = |images: Tensor, axis: usize| {
        let (len, complaint) = (&size[axis - 1], "a crop is larger than the images");
        let room = images.dim(axis as isize) - len.clone();
        let images = require_at_least(images, &room, 0, ErrorKind::Shape, complaint)?;
        let starts = random::uniform(dims![images.dim(0), 1], 0, room.at_least(0) + 1, DType::I64);
        let each = GatherOptions::default().axis(axis as isize).batch_dims(1);
        Ok(gather_with(images, starts + iota(len), each))
    };
    compose("RandomCrop", [images.into_tensor()], |[images]| {
        batched(images, |images| along(along(super::resize::require_size(images, &size)?, 1)?, 2))
    })
}
