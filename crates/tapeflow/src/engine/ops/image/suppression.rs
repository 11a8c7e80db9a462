//! Non-maximum suppression.

use tapeflow_kernels::suppression::{Criteria, intersection_over_union, select};

use crate::engine::error::ensure;
use crate::engine::op::{Routine, try_compose};
use crate::engine::ops::dims::checked_size;
use crate::engine::tensor::like;
use crate::{DType, Dim, IntoTensor, Result, Tensor, TensorSpec, cast, constant, stop_gradient};

/// The `i32` indices of at most `count` boxes, from the best score. A box is left out if its
/// intersection over union with a better one that was kept is above `iou_threshold`, or unless its
/// score is above `score_threshold`.
///
/// A row of `boxes` is two opposite corners, `[y1, x1, y2, x2]`.
///
/// ```
/// let boxes = [[0.0, 0.0, 1.0, 1.0], [0.0, 0.1, 1.0, 1.1], [0.0, 5.0, 1.0, 6.0]];
/// let kept = tapeflow::image::non_max_suppression(boxes, [0.8, 0.9, 0.3], 10, 0.5, 0.0);
/// assert_eq!(kept.to_vec::<i32>()?, [1, 2]);
/// # Ok::<(), tapeflow::Error>(())
/// ```
#[track_caller]
pub fn non_max_suppression(
    boxes: impl IntoTensor,
    scores: impl IntoTensor,
    count: impl Into<Dim>,
    iou_threshold: impl IntoTensor,
    score_threshold: impl IntoTensor,
) -> Tensor {
    let count = crate::minimum(count.into(), i64::from(i32::MAX));
    let [iou, least] = [like(iou_threshold, DType::F32), like(score_threshold, DType::F32)];
    let inputs = [boxes.into_tensor(), scores.into_tensor(), count, iou, least, constant(0f32)];
    let kept = try_compose("NonMaxSuppression", inputs, |inputs| {
        suppressed(inputs.map(stop_gradient), false)
    });
    Tensor::or_failed(DType::I32, kept.map(|mut kept| kept.remove(0)))
}

/// Takes boxes, scores, a count, the two thresholds and a softness. Gives the indices and the final
/// scores of the boxes that are kept, which are filled up to the count if it `pads`, and their
/// number.
pub(crate) fn suppressed(inputs: [Tensor; 6], pads: bool) -> Result<Vec<Tensor>> {
    let rule = move |x: &[Tensor]| {
        let [count] = x[1].shape()?.of_rank("a vector of scores")?;
        let boxes = TensorSpec::of(DType::F32, [count, Some(4)].into_iter().collect());
        boxes.check_fit(x[0].spec()?, "the boxes")?;
        let len = x[2].known_integers()?.filter(|_| pads).and_then(|own| own.first().copied());
        let vector = |dtype| TensorSpec::new(dtype, [len.unwrap_or(-1)]);
        Ok(vec![vector(DType::I32), vector(DType::F32), TensorSpec::new(DType::I32, [])])
    };
    let kernel = move |x: &[Tensor]| {
        let criteria = Criteria { softness: x[5].scalar()?, ..criteria(&x[2], &x[3], &x[4])? };
        ensure!(criteria.softness >= 0.0, InvalidArgument, "the sigma of soft NMS is negative");
        let boxes = x[0].values::<[f32; 4]>()?;
        let overlap = |a: usize, b: usize| intersection_over_union(boxes[a], boxes[b]);
        let kept = select(x[1].values()?.iter().copied(), overlap, criteria);
        let len = if pads { criteria.count } else { kept.len() };
        let [indices, scores] = [DType::I32, DType::F32].map(|own| TensorSpec::new(own, [len]));
        let (mut indices, mut scores) = (Tensor::zeroed(&indices)?, Tensor::zeroed(&scores)?);
        let slots = indices.values_mut::<i32>()?.iter_mut().zip(scores.values_mut::<f32>()?);
        slots.zip(&kept).for_each(|((index, score), own)| (*index, *score) = (own.0 as i32, own.1));
        Ok(vec![indices, scores, constant(kept.len() as i32)])
    };
    let dtypes = [DType::F32, DType::F32, DType::I32, DType::F32, DType::F32, DType::F32];
    let inputs = inputs.into_iter().zip(dtypes).map(|(x, dtype)| cast(x, dtype));
    Routine::new("NonMaxSuppressionV5", rule, kernel)
        .attr("pad_to_max_output_size", pads)
        .apply_many(inputs.collect::<Vec<_>>())
}

/// Those of hard suppression, from an `i32` and two `f32`.
pub(crate) fn criteria(count: &Tensor, overlap: &Tensor, score: &Tensor) -> Result<Criteria> {
    let (count, overlap) = (checked_size(count.scalar::<i32>()?.into())?, overlap.scalar()?);
    ensure!((0.0..=1.0).contains(&overlap), InvalidArgument, "an overlap is from 0 to 1");
    Ok(Criteria { count, overlap, score: score.scalar()?, softness: 0.0 })
}
