//! The steps of a model that are functions, and not layers of their own.

use std::sync::Arc;

use crate::engine::ops::require::require_shape;
use crate::neural::layers::{Layer, Mode};
use crate::{DType, Module, Result, Tensor};

#[derive(Module)]
pub(super) struct Map(#[module(skip)] pub(super) Arc<dyn Fn(Tensor) -> Tensor + Send + Sync>);

impl Layer for Map {
    fn forward(&self, x: Tensor, _: Mode) -> Tensor {
        self.0(x)
    }

    fn forward_masked(&self, x: Tensor, mask: Option<Tensor>, _: Mode) -> (Tensor, Option<Tensor>) {
        let Some(mask) = mask else { return (self.0(x), None) };
        let (rank, y) = (x.rank(), self.0(x));
        let mask = rank.and_then(|rank| remaining_mask(mask, rank, &y)).transpose();
        (y, mask.map(|mask| Tensor::or_failed(DType::Bool, mask)))
    }
}

/// `mask`, unless the function that made `y` from a tensor of `rank` has taken the steps away.
/// Ranks decide, since a trace may not know the sizes.
fn remaining_mask(mask: Tensor, rank: usize, y: &Tensor) -> Result<Option<Tensor>> {
    let masked_axes = mask.rank()?;
    if y.rank()? < rank.min(masked_axes + 1).max(masked_axes) {
        return Ok(None);
    }
    require_shape(mask, &y.dynamic_shape()[..masked_axes], "the mask of the result").map(Some)
}

#[derive(Module)]
pub(super) struct DropMask;

impl Layer for DropMask {
    fn forward(&self, x: Tensor, _: Mode) -> Tensor {
        x
    }

    fn forward_masked(&self, x: Tensor, _: Option<Tensor>, _: Mode) -> (Tensor, Option<Tensor>) {
        (x, None)
    }
}
