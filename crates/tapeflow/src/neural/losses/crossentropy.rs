//! The cross-entropies, plain, smoothed and focal.

use super::Masked;
use super::inputs::Domain::{self, Probabilities};
use super::inputs::{EPSILON, PREDICTED, Scores, compare, require_classes};
use crate::engine::device::on_host;
use crate::engine::error::ensure;
use crate::engine::op::try_compose;
use crate::engine::ops::cast::cast_if_needed;
use crate::engine::ops::require::require_broadcast;
use crate::math::*;
use crate::neural::labels::{class_numbers, classes_below, fitted, other_than, rows_of};
use crate::{DType, IntoTensor, Result, Tensor, clip_by_value, expand_dims, keep_dims, nn};
use crate::{one_hot, select};

/// The options of the cross-entropies. The default is the plain loss.
#[derive(Debug, Clone, Default)]
pub struct CrossentropyOptions {
    label_smoothing: f64,
    gamma: f64,
    alpha: Option<Tensor>,
    ignore_class: Option<i64>,
}

impl CrossentropyOptions {
    /// Spreads this share of each label evenly over all the classes.
    pub fn label_smoothing(self, label_smoothing: f64) -> Self {
        Self { label_smoothing, ..self }
    }

    /// Makes the loss focal: a term whose class has the probability `p` is scaled by `(1 - p)` to
    /// this power, so that easy examples count less.
    pub fn gamma(self, gamma: f64) -> Self {
        Self { gamma, ..self }
    }

    /// Weighs the classes, by one number or by one for each along the last axis. In a binary loss,
    /// a label of 1 weighs `alpha` and one of 0 weighs `1 - alpha`.
    pub fn alpha(self, alpha: impl IntoTensor) -> Self {
        Self { alpha: Some(alpha.into_tensor()), ..self }
    }

    /// Leaves out the places that have this label, which need not be a class. It is only for
    /// [`sparse_categorical_crossentropy_with`].
    pub fn ignore_class(self, class: i64) -> Self {
        Self { ignore_class: Some(class), ..self }
    }

    fn check(&self) -> Result<()> {
        let Self { label_smoothing, gamma, .. } = *self;
        ensure!(
            (0.0..=1.0).contains(&label_smoothing),
            InvalidArgument,
            "label_smoothing must be between 0 and 1, not {label_smoothing}"
        );
        ensure!(
            (0.0..f64::INFINITY).contains(&gamma),
            InvalidArgument,
            "gamma must be 0 or more, not {gamma}"
        );
        ensure!(
            self.ignore_class.is_none(),
            InvalidArgument,
            "`ignore_class` is only for `sparse_categorical_crossentropy_with`"
        );
        Ok(())
    }

    fn is_plain(&self) -> bool {
        self.label_smoothing == 0.0 && self.gamma == 0.0 && self.alpha.is_none()
    }

    /// The labels, moved towards the `even` share.
    fn smoothed(&self, labels: Tensor, even: impl FnOnce() -> Tensor) -> Tensor {
        let share = self.label_smoothing;
        if share == 0.0 { labels } else { labels * (1.0 - share) + even() * share }
    }

    /// The terms, scaled by a power of the probability that is `missed` in each.
    fn focused(&self, terms: Tensor, missed: impl FnOnce() -> Tensor) -> Tensor {
        // At 0, a power below 1 has an infinite slope.
        if self.gamma == 0.0 { terms } else { terms * pow(maximum(missed(), 1e-30), self.gamma) }
    }

    fn alpha_for(&self, scores: &Tensor) -> Result<Option<Tensor>> {
        let fit = |alpha| {
            require_broadcast(cast_if_needed(alpha, scores.dtype()), &[scores.dim(-1)], "alpha")
        };
        self.alpha.clone().map(fit).transpose()
    }

    fn binary(&self, labels: Tensor, y_pred: Tensor, scores: Scores) -> Result<Tensor> {
        self.check()?;
        let dtype = labels.dtype();
        let labels = self.smoothed(labels, || crate::cast(0.5, dtype));
        let mixed = |if_yes: Tensor, if_no: Tensor| &labels * if_yes + (1 - &labels) * if_no;
        let terms = match scores {
            Scores::Logits => nn::sigmoid_cross_entropy_with_logits(&labels, &y_pred),
            Scores::Probabilities => {
                let p = clipped(y_pred.clone());
                -mixed(log(&p), log1p(-p))
            }
        };
        let mut terms = self.focused(terms, || match scores {
            Scores::Logits => mixed(sigmoid(-&y_pred), sigmoid(&y_pred)),
            Scores::Probabilities => mixed(1 - &y_pred, y_pred.clone()),
        });
        if let Some(alpha) = self.alpha_for(&y_pred)? {
            let alpha = Probabilities.admit(alpha, dtype, "in a binary loss, the values of alpha");
            terms *= mixed(alpha.clone(), 1 - alpha);
        }
        Ok(reduce_mean(terms, -1))
    }

    fn categorical(&self, labels: Tensor, y_pred: Tensor, scores: Scores) -> Result<Tensor> {
        self.check()?;
        let labels = self.smoothed(labels, || 1 / y_pred.dim(-1).to_tensor(y_pred.dtype()));
        let logs = match scores {
            Scores::Logits => nn::log_softmax(&y_pred, -1),
            Scores::Probabilities => {
                log(clipped(divide_no_nan(&y_pred, reduce_sum(&y_pred, keep_dims(-1)))))
            }
        };
        let mut terms = self.focused(multiply_no_nan(&logs, labels), || -expm1(&logs));
        if let Some(alpha) = self.alpha_for(&y_pred)? {
            terms *= alpha;
        }
        Ok(-reduce_sum(terms, -1))
    }

    /// The losses, and where they count if a class is ignored.
    #[track_caller]
    fn sparse(
        mut self,
        [y_true, y_pred]: [Tensor; 2],
        scores: Scores,
    ) -> Result<(Tensor, Option<Tensor>)> {
        try_compose("sparse_categorical_crossentropy", [y_pred, y_true], |[y_pred, y_true]| {
            let dtype = y_pred.dtype().require(DType::is_floating)?;
            let mut y_pred = require_classes(y_pred)?;
            let mut labels = fitted(y_true, &rows_of(&y_pred)?, "the numbers of the classes")?;
            let mask = self.ignore_class.take().map(|class| other_than(class, &labels));
            if let Some(mask) = &mask {
                let numbers = class_numbers(labels)?;
                labels = classes_below(y_pred.dim(-1), on_host(|| select(mask, numbers, 0)))?;
                // Padding may hold a NaN, which a gradient of 0 would not stop.
                y_pred = select(expand_dims(mask, -1), y_pred, 0);
            }
            let y_pred = Domain::from(scores).admit(y_pred, dtype.computed_as(), PREDICTED);
            let losses = if self.is_plain() {
                plain_sparse(labels, y_pred, scores)?
            } else {
                let hot = one_hot(classes_below(y_pred.dim(-1), labels)?, y_pred.dim(-1));
                self.categorical(cast_if_needed(hot, y_pred.dtype()), y_pred, scores)?
            };
            let losses = mask.iter().fold(losses, |losses, mask| select(mask, losses, 0));
            Ok((cast_if_needed(losses, dtype), mask))
        })
    }
}

fn clipped(probabilities: Tensor) -> Tensor {
    clip_by_value(probabilities, EPSILON, 1.0 - EPSILON)
}

/// This is one fused op, which checks the range of the labels itself.
fn plain_sparse(labels: Tensor, y_pred: Tensor, scores: Scores) -> Result<Tensor> {
    let labels = if labels.dtype().is_integer() { labels } else { class_numbers(labels)? };
    let logits = match scores {
        Scores::Logits => y_pred,
        Scores::Probabilities => log(clipped(y_pred)),
    };
    Ok(nn::sparse_softmax_cross_entropy_with_logits(labels, logits))
}

/// The mean cross-entropy of each score against its own label, between 0 and 1.
#[track_caller]
pub fn binary_crossentropy(
    y_true: impl IntoTensor,
    y_pred: impl IntoTensor,
    scores: Scores,
) -> Tensor {
    binary_crossentropy_with(y_true, y_pred, scores, CrossentropyOptions::default())
}

/// As [`binary_crossentropy`], with options.
#[track_caller]
pub fn binary_crossentropy_with(
    y_true: impl IntoTensor,
    y_pred: impl IntoTensor,
    scores: Scores,
    options: CrossentropyOptions,
) -> Tensor {
    let formula = |y_true, y_pred| options.binary(y_true, y_pred, scores);
    compare("binary_crossentropy", (y_true, Probabilities), (y_pred, scores.into()), formula)
}

/// [`binary_crossentropy_with`] a [`gamma`](CrossentropyOptions::gamma) of 2, Keras's default.
#[track_caller]
pub fn binary_focal_crossentropy(
    y_true: impl IntoTensor,
    y_pred: impl IntoTensor,
    scores: Scores,
) -> Tensor {
    binary_crossentropy_with(y_true, y_pred, scores, CrossentropyOptions::default().gamma(2.0))
}

/// The cross-entropy of the scores of two or more classes against a distribution, which may be
/// one-hot.
#[track_caller]
pub fn categorical_crossentropy(
    y_true: impl IntoTensor,
    y_pred: impl IntoTensor,
    scores: Scores,
) -> Tensor {
    categorical_crossentropy_with(y_true, y_pred, scores, CrossentropyOptions::default())
}

/// As [`categorical_crossentropy`], with options.
#[track_caller]
pub fn categorical_crossentropy_with(
    y_true: impl IntoTensor,
    y_pred: impl IntoTensor,
    scores: Scores,
    options: CrossentropyOptions,
) -> Tensor {
    let formula = |y_true, y_pred| options.categorical(y_true, require_classes(y_pred)?, scores);
    compare("categorical_crossentropy", (y_true, Probabilities), (y_pred, scores.into()), formula)
}

/// [`categorical_crossentropy_with`] a [`gamma`](CrossentropyOptions::gamma) of 2 and an
/// [`alpha`](CrossentropyOptions::alpha) of 0.25, Keras's defaults.
#[track_caller]
pub fn categorical_focal_crossentropy(
    y_true: impl IntoTensor,
    y_pred: impl IntoTensor,
    scores: Scores,
) -> Tensor {
    let options = CrossentropyOptions::default().gamma(2.0).alpha(0.25);
    categorical_crossentropy_with(y_true, y_pred, scores, options)
}

/// As [`categorical_crossentropy`], where `y_true` holds the number of each class, in any real
/// dtype. It lacks the last axis, or that has size 1.
#[track_caller]
pub fn sparse_categorical_crossentropy(
    y_true: impl IntoTensor,
    y_pred: impl IntoTensor,
    scores: Scores,
) -> Tensor {
    let inputs = [y_true.into_tensor(), y_pred.into_tensor()];
    let dtype = inputs[1].dtype();
    let losses = CrossentropyOptions::default().sparse(inputs, scores);
    Tensor::or_failed(dtype, losses.map(|(losses, _)| losses))
}

/// As [`sparse_categorical_crossentropy`], with options. The result says which places count.
///
/// ```
/// use tapeflow::losses::{CrossentropyOptions, Scores, sparse_categorical_crossentropy_with};
///
/// let options = CrossentropyOptions::default().ignore_class(-100);
/// let (labels, logits) = ([1, -100], [[0.0, 0.0], [9.0, 1.0]]);
/// let each = sparse_categorical_crossentropy_with(labels, logits, Scores::Logits, options);
/// assert_eq!(each.mean().scalar::<f64>()?, 2f64.ln());
/// # Ok::<(), tapeflow::Error>(())
/// ```
#[track_caller]
pub fn sparse_categorical_crossentropy_with(
    y_true: impl IntoTensor,
    y_pred: impl IntoTensor,
    scores: Scores,
    options: CrossentropyOptions,
) -> Masked {
    let inputs = [y_true.into_tensor(), y_pred.into_tensor()];
    let dtype = inputs[1].dtype();
    match options.sparse(inputs, scores) {
        Ok((values, Some(mask))) => Masked { values, mask },
        Ok((values, None)) => values.into(),
        Err(error) => Tensor::failed(dtype, error).into(),
    }
}
