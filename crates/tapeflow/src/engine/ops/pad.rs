//! Adding cells around a tensor.

use super::dims::checked_size;
use super::require::require_at_least;
use super::slice::{box_at, replaced};
use crate::engine::error::ensure;
use crate::engine::op::compose;
use crate::engine::tensor::adapt;
use crate::{
    Dim, DynamicShape, ErrorKind, IntoTensor, Result, SliceItem, Tensor, concat, fill, reshape,
    zeros,
};

/// What [`pad_with`] puts in the new cells.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub enum PadMode {
    /// This scalar. [`PadMode::constant`] makes one from a literal.
    #[non_exhaustive]
    Constant {
        /// The scalar.
        value: Tensor,
        /// Whether it takes the padded tensor's dtype.
        is_literal: bool,
    },
    /// The mirror image without the edge: `[1, 2, 3]` becomes `[3, 2, 1, 2, 3]`.
    Reflect,
    /// The mirror image with the edge: `[1, 2, 3]` becomes `[2, 1, 1, 2, 3]`.
    Symmetric,
}

impl PadMode {
    /// Pads with the scalar `value`.
    #[track_caller]
    pub fn constant<V: IntoTensor>(value: V) -> Self {
        Self::Constant { value: value.into_tensor(), is_literal: V::IS_LITERAL }
    }
}

/// Adds zeros around `x`. `paddings` holds, for each axis, how many go before and after.
#[track_caller]
pub fn pad(x: impl IntoTensor, paddings: impl AsRef<[[usize; 2]]>) -> Tensor {
    let x = x.into_tensor();
    let zero = zeros([], x.dtype());
    pad_with(x, paddings, PadMode::constant(zero))
}

/// As [`pad`], with a choice of what goes in the new cells.
#[track_caller]
pub fn pad_with(x: impl IntoTensor, paddings: impl AsRef<[[usize; 2]]>, mode: PadMode) -> Tensor {
    let paddings = paddings.as_ref();
    compose("Pad", [x.into_tensor()], |[x]| {
        let (rank, count) = (x.rank()?, paddings.len());
        ensure!(rank == count, Shape, "there are {count} pairs of paddings for {rank} axes");
        let sizes = x.dynamic_shape();
        let padded = sizes
            .iter()
            .zip(paddings)
            .map(|(size, &[before, after])| size.clone() + before + after);
        let padded: DynamicShape = padded.collect();
        match mode {
            PadMode::Constant { value, is_literal } => {
                let value = if is_literal { adapt(value, x.dtype()) } else { value };
                Ok(fill(padded, value)
                    .with_slice(paddings.iter().map(inside).collect::<Vec<_>>(), x))
            }
            // The reshape catches a mirror that runs off an axis whose size was unknown here.
            PadMode::Reflect => Ok(reshape(mirror(x, paddings, 1)?, padded)),
            PadMode::Symmetric => Ok(reshape(mirror(x, paddings, 0)?, padded)),
        }
    })
}

fn signed(count: usize) -> i64 {
    count.try_into().unwrap_or(i64::MAX)
}

/// The cells of an axis that are not padding.
fn inside(&[before, after]: &[usize; 2]) -> SliceItem {
    if after == 0 { (before..).into() } else { (signed(before)..-signed(after)).into() }
}

/// Pads each axis with its mirror image, which leaves out `edge` cells.
fn mirror(mut x: Tensor, paddings: &[[usize; 2]], edge: i64) -> Result<Tensor> {
    for (axis, &[before, after]) in paddings.iter().enumerate().filter(|(_, pair)| **pair != [0, 0])
    {
        let (before, after) = (signed(before), signed(after));
        if let Some(size) = x.shape()?.size(axis) {
            let most = signed(size) - edge;
            ensure!(
                before.max(after) <= most,
                Shape,
                "axis {axis} has only {most} cells to mirror"
            );
        }
        let part = |item: SliceItem| x.slice(item.on_axis(axis));
        let head = part((edge..before.saturating_add(edge)).into());
        let tail = part(SliceItem::stepped(-1 - edge..(-1 - edge).saturating_sub(after), -1));
        x = concat([crate::reverse(head, axis), x, tail], axis as isize);
    }
    Ok(x)
}

/// As [`pad_with`] with a constant `value`, where the paddings may be computed at run time.
pub(crate) fn pad_by(x: Tensor, paddings: &[[Dim; 2]], value: Tensor) -> Result<Tensor> {
    let known = |pair: &[Dim; 2]| pair[0].known().zip(pair[1].known());
    if let Some(pairs) = paddings.iter().map(known).collect::<Option<Vec<_>>>() {
        let sizes = |(before, after)| Ok([checked_size(before)?, checked_size(after)?]);
        let paddings = pairs.into_iter().map(sizes).collect::<Result<Vec<_>>>()?;
        return Ok(pad_with(x, paddings, PadMode::constant(value)));
    }
    let (rank, count, sizes) = (x.rank()?, paddings.len(), x.dynamic_shape());
    ensure!(rank == count, Shape, "there are {count} pairs of paddings for {rank} axes");
    let value = paddings.as_flattened().iter().try_fold(value, |value, count| {
        require_at_least(value, count, 0, ErrorKind::Shape, "a padding cannot be negative")
    })?;
    let padded = sizes
        .iter()
        .zip(paddings)
        .map(|(size, [before, after])| size.clone() + before.clone() + after.clone());
    let begin: Vec<_> = paddings.iter().map(|[before, _]| before.clone()).collect();
    let (slicing, bounds) = box_at(&begin, &sizes)?;
    Ok(replaced(fill(padded.collect::<DynamicShape>(), value), x, slicing, bounds))
}
