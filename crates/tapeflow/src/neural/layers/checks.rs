//! What layers require of their settings and their inputs.

use crate::engine::error::ensure;
use crate::engine::op::try_compose;
use crate::engine::ops::require::require_shape;
use crate::{DType, Result, Tensor, TensorSpec, ensure_shape, expand_dims};

/// Fails unless each of the named sizes of `layer` is above 0.
#[track_caller]
pub(super) fn check_sizes<'a>(
    layer: &'static str,
    sizes: impl IntoIterator<Item = (&'a str, usize)>,
) -> Result<()> {
    try_compose(layer, [], |[]| {
        sizes.into_iter().try_for_each(|(name, size)| {
            ensure!(size > 0, InvalidArgument, "`{name}` must be above 0");
            Ok(())
        })
    })
}

/// `x`, if its last axis has the size that the layer was made for. Without this check, an op would
/// broadcast a size of 1, and a convolution would treat a multiple as groups.
pub(super) fn require_features(x: Tensor, features: usize, what: &str) -> Result<Tensor> {
    let (shape, rank) = (x.shape()?, x.rank()?);
    ensure!(rank > 0, Shape, "{what} cannot be a scalar");
    let expected = TensorSpec::of(x.dtype(), shape.with_size(rank - 1, Some(features)));
    expected.check_fit(x.spec()?, what)?;
    Ok(if expected.shape == *shape { x } else { ensure_shape(x, expected.shape) })
}

/// Fails unless `x` has `count` axes between those of the batch and of the channels.
pub(super) fn check_spatial_axes(x: &Tensor, count: usize) -> Result<()> {
    let fits = x.rank()? == count + 2;
    ensure!(fits, Shape, "expected shape [batch, {}channels]", "size, ".repeat(count));
    Ok(())
}

/// The axes of `x` between those of the batch and of the channels. There must be one at least.
pub(super) fn spatial_axes(x: &Tensor) -> Result<Vec<usize>> {
    ensure!(x.rank()? > 2, Shape, "expected shape [batch, size, ..., channels]");
    Ok((1..x.rank()? - 1).collect())
}

/// `mask` with an axis for the features, if it has a flag for each step of `x`.
pub(super) fn mask_over(mask: Tensor, x: &Tensor) -> Result<Tensor> {
    ensure!(mask.spec()?.dtype == DType::Bool, DType, "the mask must be bool");
    let steps = &x.dynamic_shape()[..x.rank()?.saturating_sub(1)];
    Ok(expand_dims(require_shape(mask, steps, "the mask")?, -1))
}

/// Fails unless the named sizes of `layer` can be cut into `groups`.
#[track_caller]
pub(super) fn check_groups<const N: usize>(
    layer: &'static str,
    sizes: [(&str, usize); N],
    groups: usize,
) -> Result<()> {
    check_sizes(layer, sizes.into_iter().chain([("groups", groups)]))?;
    try_compose(layer, [], |[]| {
        sizes.into_iter().try_for_each(|(name, size)| {
            let divides = size.is_multiple_of(groups);
            ensure!(divides, InvalidArgument, "{size} {name} do not make {groups} equal groups");
            Ok(())
        })
    })
}
