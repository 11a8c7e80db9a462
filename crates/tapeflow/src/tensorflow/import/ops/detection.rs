//! Each form of non-maximum suppression.

use tapeflow_kernels::suppression::{Criteria, intersection_over_union, select};

use super::super::call::Call;
use super::entry::table;
use crate::engine::error::ensure;
use crate::engine::ops::dims::checked_size;
use crate::engine::ops::image::suppression::{criteria, suppressed};
use crate::{DType, Result, Tensor, TensorSpec, cast, constant, stop_gradient};

table! {
    OPS;
    NonMaxSuppression | NonMaxSuppressionV2 | NonMaxSuppressionV3 -> selected_indices: |c| {
        kept(c)?.remove(0)
    };
    NonMaxSuppressionV4 -> (selected_indices, valid_outputs): |c| {
        kept(c).map(|kept| [kept[0].clone(), kept[2].clone()])?
    };
    NonMaxSuppressionV5 -> (selected_indices, selected_scores, valid_outputs): |c| {
        let mut kept = kept(c)?;
        kept[1] = cast(&kept[1], c.input(1).dtype());
        kept
    };
    NonMaxSuppressionWithOverlaps -> selected_indices: |c| {
        let rule = |_: &[Tensor]| Ok(vec![TensorSpec::new(DType::I32, [-1])]);
        c.routine(rule, by_overlaps)?.apply(c.inputs::<5>().map(stop_gradient))
    };
    CombinedNonMaxSuppression -> (nmsed_boxes, nmsed_scores, nmsed_classes, valid_detections): |c| {
        let combined = Combined { pads_per_class: c.flag("pad_per_class")?, clips: c.attr_or("clip_boxes", true)? };
        let routine = c.routine(move |x| combined.specs(x), move |x| combined.detect(x))?;
        routine.apply_many(c.inputs::<6>())?
    };
}

/// Each version of the op has one more input than the one before.
fn kept(c: &Call) -> Result<Vec<Tensor>> {
    let defaults = [c.attr_or::<f64>("iou_threshold", 0.5)? as f32, f32::NEG_INFINITY, 0.0];
    let input = |index: usize| match index.checked_sub(3).filter(|_| index >= c.input_count()) {
        Some(setting) => constant(defaults[setting]),
        None => c.input(index),
    };
    suppressed(std::array::from_fn(input), c.flag("pad_to_max_output_size")?)
}

fn by_overlaps(x: &[Tensor]) -> Result<Vec<Tensor>> {
    let (overlaps, scores) = (x[0].as_slice::<f32>()?, x[1].as_slice::<f32>()?);
    let len = scores.len();
    ensure!(x[0].dims()? == [len, len], Shape, "there is not an overlap for each two scores");
    let criteria = Criteria { overlap: x[3].scalar()?, ..criteria(&x[2], &constant(0f32), &x[4])? };
    let kept = select(scores.iter().copied(), |a, b| overlaps[a * len + b], criteria);
    Ok(vec![constant(kept.iter().map(|&(place, _)| place as i32).collect::<Vec<_>>())])
}

/// Suppression for each class of each image. It takes boxes, scores, the most to keep of a class
/// and in all, and the two thresholds.
#[derive(Clone, Copy)]
struct Combined {
    pads_per_class: bool,
    clips: bool,
}

impl Combined {
    fn specs(self, x: &[Tensor]) -> Result<Vec<TensorSpec>> {
        let [batch, count, classes] = x[1].shape()?.of_rank("scores of [batch, boxes, classes]")?;
        let spec =
            |dtype, sizes: &[Option<usize>]| TensorSpec::of(dtype, sizes.iter().copied().collect());
        spec(DType::F32, &[batch, count, None, Some(4)]).check_fit(x[0].spec()?, "the boxes")?;
        let size = |x: &Tensor| {
            x.known_integers()?.and_then(|own| own.first().copied()).map(checked_size).transpose()
        };
        let (of_class, mut total) = (size(&x[2])?, size(&x[3])?);
        if self.pads_per_class {
            total = total
                .zip(of_class.zip(classes))
                .map(|(total, (own, classes))| total.min(own.saturating_mul(classes)));
        }
        let scores = spec(DType::F32, &[batch, total]);
        Ok(vec![
            spec(DType::F32, &[batch, total, Some(4)]),
            scores.clone(),
            scores,
            spec(DType::I32, &[batch]),
        ])
    }

    fn detect(self, x: &[Tensor]) -> Result<Vec<Tensor>> {
        let (specs, criteria) = (self.specs(x)?, criteria(&x[2], &x[4], &x[5])?);
        let (count, classes, kinds) = (x[1].dims()?[1], x[1].dims()?[2], x[0].dims()?[2]);
        ensure!(
            kinds == 1 || kinds == classes,
            Shape,
            "there is one box for each class, or for all"
        );
        let (boxes, scores) = (x[0].values::<[f32; 4]>()?, x[1].as_slice::<f32>()?);
        let mut outputs = specs.iter().map(Tensor::zeroed).collect::<Result<Vec<_>>>()?;
        let &[batch, total] = specs[1].shape.dims()? else { unreachable!("it was made a matrix") };
        for image in 0..batch {
            let corners =
                |place: usize, class: usize| boxes[(image * count + place) * kinds + class % kinds];
            let mut found = Vec::new();
            for class in (0..classes).take_while(|_| count > 0) {
                let own = (0..count).map(|place| scores[(image * count + place) * classes + class]);
                let overlap = |a, b| intersection_over_union(corners(a, class), corners(b, class));
                let kept = select(own, overlap, criteria).into_iter();
                found.extend(kept.map(|(place, score)| (corners(place, class), score, class)));
            }
            found.sort_by(|a, b| b.1.total_cmp(&a.1));
            found.truncate(total);
            outputs[3].values_mut()?[image] = found.len() as i32;
            for (place, (corners, score, class)) in (image * total..).zip(found) {
                let clipped = corners.map(|own| if self.clips { own.clamp(0.0, 1.0) } else { own });
                outputs[0].values_mut()?[place] = clipped;
                outputs[1].values_mut()?[place] = score;
                outputs[2].values_mut()?[place] = class as f32;
            }
        }
        Ok(outputs)
    }
}
