//! What the layer and the cache both do to tensors of shape `[batch, heads, steps, depth]`.

use crate::engine::error::ensure;
use crate::engine::ops::attention::Visibility;
use crate::engine::ops::require::require_shape;
use crate::{DType, Dim, Result, Tensor, dims, expand_dims, reshape};

/// Calls `attend` such that each of the `shared` heads of the keys and values serves a run of
/// neighbouring heads of the queries. The keys broadcast over that run, and are not copied.
pub(super) fn in_groups(
    [query, key, value]: [Tensor; 3],
    shared: usize,
    visible: Visibility,
    attend: impl FnOnce([Tensor; 3], Visibility) -> Result<Tensor>,
) -> Result<Tensor> {
    match query.shape()?.size(1) {
        Some(heads) if heads == shared => return attend([query, key, value], visible),
        Some(heads) => check_shared_heads(heads, shared)?,
        None => {}
    }
    let [batch, heads, steps, depth] = [0, 1, 2, 3].map(|axis| query.dim(axis));
    let query = reshape(query, dims![batch, shared, heads.clone().over(shared), steps, depth]);
    let flags = visible.flags.map(|flags| expand_dims(flags, 2));
    let inputs = [query, expand_dims(key, 2), expand_dims(value, 2)];
    let mixed = attend(inputs, Visibility { flags, ..visible })?;
    Ok(reshape(&mixed, dims![mixed.dim(0), heads, mixed.dim(3), mixed.dim(4)]))
}

pub(super) fn check_shared_heads(heads: usize, shared: usize) -> Result<()> {
    ensure!(
        heads.is_multiple_of(shared),
        Shape,
        "{heads} heads of queries cannot be shared out among {shared} heads of keys and values"
    );
    Ok(())
}

/// `mask`, if it has a flag for each of these steps.
pub(super) fn require_step_mask(mask: Tensor, batch: Dim, steps: Dim) -> Result<Tensor> {
    ensure!(mask.spec()?.dtype == DType::Bool, DType, "the mask must be bool");
    require_shape(mask, &[batch, steps], "the mask")
}
