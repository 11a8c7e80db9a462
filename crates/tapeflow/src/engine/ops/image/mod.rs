//! Ops on images, whose axes are a batch, the height, the width and the channels.

pub(crate) mod augment;
pub(crate) mod colour;
pub(crate) mod resample;
pub(crate) mod resize;
pub(crate) mod sample;
pub(crate) mod suppression;

use crate::{Result, Tensor, expand_dims, squeeze};

/// Applies `op`, which takes a batch, to a batch or to one image.
fn batched(images: Tensor, op: impl FnOnce(Tensor) -> Result<Tensor>) -> Result<Tensor> {
    if images.rank()? == 3 {
        return op(expand_dims(images, 0)).map(|batch| squeeze(batch, 0));
    }
    images.shape()?.of_rank::<4>(super::window::IMAGES)?;
    op(images)
}
