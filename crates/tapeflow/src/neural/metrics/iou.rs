//! The intersection over the union, for segmentation.

use super::Metric;
use super::classes::{Choice, numbers_below};
use super::counts::Counts;
use super::weights::{ratio, sums};
use crate::engine::error::ensure;
use crate::engine::ops::require::require;
use crate::neural::labels::are_below;
use crate::{Tensor, concat, equal, select};

/// The mean over classes of the intersection over the union, named `mean_io_u` as in Keras. A class
/// that is neither true nor predicted anywhere is left out.
///
/// It takes the labels and predictions that [`Accuracy`](super::Accuracy) does: floats are scores,
/// and integers are the numbers of classes.
#[derive(Debug, Clone)]
pub struct MeanIoU {
    classes: usize,
    targets: Option<Vec<usize>>,
    choice: Choice,
}

impl MeanIoU {
    /// For this many classes. One score for each place chooses between two.
    pub fn new(num_classes: usize) -> Self {
        Self { classes: num_classes, targets: None, choice: Choice::default() }
    }

    /// Takes the mean of only these classes. The name is then `io_u`.
    pub fn target_class_ids(self, classes: impl IntoIterator<Item = usize>) -> Self {
        Self { targets: Some(classes.into_iter().collect()), ..self }
    }

    /// Takes each score by itself: it predicts class 1 if it is above `threshold`, and otherwise 0.
    pub fn threshold(self, threshold: f64) -> Self {
        Self { choice: Choice { threshold: Some(threshold), ..self.choice }, ..self }
    }

    /// Leaves out the places that have this label.
    pub fn ignore_class(self, class: i64) -> Self {
        Self { choice: Choice { ignored: Some(class), ..self.choice }, ..self }
    }
}

impl Metric for MeanIoU {
    fn name(&self) -> &str {
        if self.targets.is_some() { "io_u" } else { "mean_io_u" }
    }

    fn sums(&self, y_true: Tensor, y_pred: Tensor, weights: Option<Tensor>) -> Tensor {
        sums("MeanIoU", (y_true, y_pred, weights), |y_true, y_pred, weights| {
            let count = self.classes;
            ensure!(count > 1, InvalidArgument, "there must be two classes or more, not {count}");
            ensure!(
                self.targets.iter().all(|ids| !ids.is_empty() && ids.iter().all(|&id| id < count)),
                InvalidArgument,
                "`target_class_ids` must be some of 0..{count}"
            );
            let ([actual, predicted], weights) = self.choice.classes(y_true, y_pred, weights)?;
            let actual = numbers_below(count.into(), actual, &weights)?;
            let predicted = weights.hide(predicted)?;
            let is_class = are_below(count.into(), &predicted);
            let predicted =
                require(predicted, is_class, "a prediction is not one of `num_classes`");
            let both = select(equal(&predicted, &actual), &actual, -1);
            let count = |bins| weights.histogram(bins, count);
            Ok(concat([count(predicted)?, count(actual)?, count(both)?], 0))
        })
    }

    fn result(&self, sums: &[f64]) -> f64 {
        let is_target = |id: &usize| self.targets.as_ref().is_none_or(|ids| ids.contains(id));
        let scores: Vec<_> = (Counts::of_each(sums).iter().enumerate())
            .filter(|(id, class)| is_target(id) && class.union() > 0.0)
            .map(|(_, class)| class.both / class.union())
            .collect();
        ratio(scores.iter().sum(), scores.len() as f64)
    }
}
