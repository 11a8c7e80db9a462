//! The steps of a model that are functions, and not layers of their own.

use std::sync::Arc;

use crate::engine::error::ensure;
use crate::engine::ops::require::require_shape;
use crate::neural::layers::{Layer, Mode};
use crate::{Module, Result, Shape, Tensor};

#[derive(Module)]
pub(crate) struct Map(#[module(skip)] pub(crate) Arc<dyn Fn(Tensor) -> Tensor + Send + Sync>);

impl Layer for Map {
    fn forward(&self, x: Tensor, _: Mode) -> Tensor {
        self.0(x)
    }

    fn forward_masked(&self, x: Tensor, mask: Option<Tensor>, _: Mode) -> (Tensor, Option<Tensor>) {
        let Some(mask) = mask else { return (self.0(x), None) };
        let (shape, y) = (x.shape().cloned(), self.0(x));
        match shape.and_then(|shape| remaining_mask(mask, &shape, &y)) {
            Ok(mask) => (y, Some(mask)),
            Err(error) => (Tensor::failed(y.dtype(), error), None),
        }
    }
}

/// `mask`, if the function that made `y` from a tensor of `shape` has kept the steps. Ranks decide,
/// since a trace may not know the sizes.
fn remaining_mask(mask: Tensor, shape: &Shape, y: &Tensor) -> Result<Tensor> {
    let masked_axes = mask.rank()?;
    let has_features = shape.iter().skip(masked_axes).any(|size| size != Some(1));
    ensure!(
        y.rank()? >= masked_axes + usize::from(has_features),
        Unsupported,
        "the function is given a mask, and may have counted the padding; use `drop_mask` before \
         it, or a layer that takes masks, such as `global_average_pooling`"
    );
    require_shape(mask, &y.dynamic_shape()[..masked_axes], "the mask of the result")
}

#[derive(Module)]
pub(crate) struct DropMask;

impl Layer for DropMask {
    fn forward(&self, x: Tensor, _: Mode) -> Tensor {
        x
    }

    fn forward_masked(&self, x: Tensor, _: Option<Tensor>, _: Mode) -> (Tensor, Option<Tensor>) {
        (x, None)
    }
}
