//! Moving blocks of an image into its batch or its channels, and back.

use super::dims::product;
use super::pad::pad_by;
use super::require::require_at_least;
use super::window::IMAGES;
use crate::engine::error::ensure;
use crate::engine::op::compose;
use crate::{
    Dim, DynamicShape, ErrorKind, IntoTensor, Result, Tensor, reshape, slice, transpose, zeros,
};

/// Reshapes `x` to `parts`, and then merges each of the `groups` of those axes into one axis.
fn regroup(x: Tensor, parts: &[Dim], groups: &[Vec<usize>]) -> Tensor {
    let size = |group: &Vec<usize>| product(group.iter().map(|&part| &parts[part]));
    reshape(
        transpose(reshape(x, parts), groups.concat()),
        groups.iter().map(size).collect::<DynamicShape>(),
    )
}

/// How many times `block` goes into `size`, which it must divide.
fn blocks_in(size: &Dim, block: usize) -> Result<Dim> {
    ensure!(block > 0, InvalidArgument, "a block cannot be empty");
    if let Some(size) = size.known() {
        ensure!(
            (size as usize).is_multiple_of(block),
            Shape,
            "size {size} is not a multiple of {block}"
        );
    }
    Ok(size.clone().over(block))
}

/// Makes one pixel of each square of `block` by `block` pixels of `images`, whose shape is
/// `[batch, height, width, channels]`. The new pixel has the channels of the square's pixels, in
/// order.
#[track_caller]
pub fn space_to_depth(images: impl IntoTensor, block: usize) -> Tensor {
    compose("SpaceToDepth", [images.into_tensor()], |[images]| {
        images.shape()?.of_rank::<4>(IMAGES)?;
        let shape = images.dynamic_shape();
        let (down, across) = (blocks_in(&shape[1], block)?, blocks_in(&shape[2], block)?);
        let parts = [shape[0].clone(), down, block.into(), across, block.into(), shape[3].clone()];
        Ok(regroup(images, &parts, &[vec![0], vec![1], vec![3], vec![2, 4, 5]]))
    })
}

/// The reverse of [`space_to_depth`].
#[track_caller]
pub fn depth_to_space(images: impl IntoTensor, block: usize) -> Tensor {
    compose("DepthToSpace", [images.into_tensor()], |[images]| {
        images.shape()?.of_rank::<4>(IMAGES)?;
        let shape = images.dynamic_shape();
        let channels = blocks_in(&shape[3], block.saturating_mul(block))?;
        let parts = [&shape[..3], &[block.into(), block.into(), channels]].concat();
        Ok(regroup(images, &parts, &[vec![0], vec![1, 3], vec![2, 4], vec![5]]))
    })
}

/// Pads the axes after the first with zeros, divides them into blocks of `block_shape`, and moves
/// the position within a block into the batch axis. The batches of the positions come one after
/// another.
#[track_caller]
pub fn space_to_batch(
    x: impl IntoTensor,
    block_shape: &[usize],
    paddings: &[[impl Into<Dim> + Clone; 2]],
) -> Tensor {
    compose("SpaceToBatch", [x.into_tensor()], |[x]| {
        let (paddings, zero) = (for_every_axis(&x, block_shape, paddings)?, zeros([], x.dtype()));
        let x = pad_by(x, &paddings, zero)?;
        let (count, shape) = (block_shape.len(), x.check().map(|()| x.dynamic_shape())?);
        let mut parts = vec![shape[0].clone()];
        for (size, &block) in shape[1..].iter().zip(block_shape) {
            parts.extend([blocks_in(size, block)?, block.into()]);
        }
        parts.extend_from_slice(&shape[count + 1..]);
        let batch = (1..=count).map(|axis| 2 * axis).chain([0]).collect();
        let others = (0..count).map(|axis| 2 * axis + 1).chain(2 * count + 1..parts.len());
        let groups: Vec<_> = [batch].into_iter().chain(others.map(|part| vec![part])).collect();
        Ok(regroup(x, &parts, &groups))
    })
}

/// The reverse of [`space_to_batch`], with `crops` cut off the result.
#[track_caller]
pub fn batch_to_space(
    x: impl IntoTensor,
    block_shape: &[usize],
    crops: &[[impl Into<Dim> + Clone; 2]],
) -> Tensor {
    compose("BatchToSpace", [x.into_tensor()], |[x]| {
        let (crops, count) = (for_every_axis(&x, block_shape, crops)?, block_shape.len());
        let mut shape = x.dynamic_shape();
        shape[0] = block_shape
            .iter()
            .try_fold(shape[0].clone(), |size, &block| blocks_in(&size, block))?;
        let parts: Vec<_> =
            block_shape.iter().map(|&block| block.into()).chain(shape.iter().cloned()).collect();
        let group = |axis: usize| {
            [count + axis]
                .into_iter()
                .chain((1..=count).contains(&axis).then(|| axis - 1))
                .collect()
        };
        let whole = regroup(x, &parts, &(0..shape.len()).map(group).collect::<Vec<_>>());
        let kept = |(size, [before, after]): (&Dim, &[Dim; 2])| {
            size.clone() - before.clone() - after.clone()
        };
        whole.check()?;
        let sizes: DynamicShape = whole.dynamic_shape().iter().zip(&crops).map(kept).collect();
        let whole = sizes[1..=count].iter().try_fold(whole, |whole, size| {
            require_at_least(
                whole,
                size,
                0,
                ErrorKind::Shape,
                "the crops are larger than the result",
            )
        })?;
        Ok(slice(
            whole,
            crops.iter().map(|[before, _]| before.clone()).collect::<DynamicShape>(),
            sizes,
        ))
    })
}

/// The `margins` of the axes that have blocks, with none for the other axes of `x`.
fn for_every_axis(
    x: &Tensor,
    block_shape: &[usize],
    margins: &[[impl Into<Dim> + Clone; 2]],
) -> Result<Vec<[Dim; 2]>> {
    let (count, rank) = (block_shape.len(), x.rank()?);
    ensure!(
        margins.len() == count && count < rank,
        Shape,
        "blocks of {count} axes need as many margins, and a batch axis before them"
    );
    let margin = |axis: usize| axis.checked_sub(1).and_then(|axis| margins.get(axis));
    Ok((0..rank)
        .map(|axis| margin(axis).map_or([0.into(), 0.into()], |pair| pair.clone().map(Into::into)))
        .collect())
}
