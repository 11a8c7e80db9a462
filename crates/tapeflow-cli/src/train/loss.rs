//! The losses, with Keras's formulas, each as a mean over the batch.

use anyhow::{Result, bail, ensure};
use clap::ValueEnum;
use tapeflow::{self as tf, DType, Tensor, nn};

use crate::devices::on_host;

/// What a probability of 0 counts as.
const EPSILON: f64 = 1e-7;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(super) enum Kind {
    /// The mean squared error
    Mse,
    /// For labels that are the numbers of classes
    SparseCrossEntropy,
    /// For labels that are one-hot, or probabilities
    CrossEntropy,
    /// For a label of 0 or 1 for each output
    BinaryCrossEntropy,
}

#[derive(Clone, Copy)]
pub(super) struct Loss {
    pub(super) kind: Kind,
    pub(super) from_logits: bool,
}

fn all(condition: Tensor) -> Result<bool> {
    Ok(tf::reduce_all(condition, ..).scalar()?)
}

fn is_probability(x: &Tensor) -> Result<bool> {
    all(tf::logical_and(tf::greater_equal(x, -1e-3), tf::less_equal(x, 1.0 + 1e-3)))
}

impl Loss {
    /// Fails unless this loss suits `labels`, and `predictions`, which are for the first of them.
    pub(super) fn check(self, labels: &Tensor, predictions: &Tensor) -> Result<()> {
        ensure!(
            predictions.dtype().is_floating(),
            "the output holds {}, which has no gradient",
            predictions.dtype()
        );
        ensure!(
            predictions.rank()? > 0,
            "the output is a scalar, and not a prediction for each example"
        );
        let (dims, found) = (predictions.dims()?, &labels.dims()?[1..]);
        let expected = &dims
            [1..dims.len() - usize::from(self.kind == Kind::SparseCrossEntropy && dims.len() > 1)];
        let fits = found == expected
            || found == [expected, &[1]].concat()
            || [found, &[1]].concat() == expected;
        ensure!(
            fits,
            "each label should have shape {expected:?}, for an output of shape {dims:?}, but has \
             {found:?}"
        );

        let (labels, predictions) =
            (tf::cast(labels, DType::F64), tf::cast(predictions, DType::F64));
        ensure!(all(tf::math::is_finite(&labels))?, "a label is not finite");
        match self.kind {
            Kind::Mse => return Ok(()),
            Kind::SparseCrossEntropy => {
                let classes = dims[dims.len() - 1];
                ensure!(
                    dims.len() > 1 && classes > 1,
                    "the output has one score for each example; use binary-cross-entropy"
                );
                let nearest = tf::clip_by_value(tf::round(&labels), 0, classes - 1);
                ensure!(
                    all(tf::equal(nearest, labels))?,
                    "a label is not a whole number in 0..{classes}"
                );
            }
            _ => ensure!(is_probability(&labels)?, "a label is not between 0 and 1"),
        }
        ensure!(all(tf::math::is_finite(&predictions))?, "the model's output is not finite");
        if !self.from_logits && !is_probability(&predictions)? {
            bail!(
                "the model's outputs are not probabilities; if they are logits, add --from-logits"
            );
        }
        Ok(())
    }

    /// The loss, and for a classifier the share that it gets right.
    pub(super) fn measure(self, labels: &Tensor, predictions: &Tensor) -> (Tensor, Option<Tensor>) {
        let dtype = if predictions.dtype() == DType::F64 { DType::F64 } else { DType::F32 };
        let x = tf::cast(predictions, dtype);
        let labels_as = |dtype| on_host(|| tf::cast(labels, dtype));
        let like_x = || tf::reshape(labels_as(dtype), x.dynamic_shape());
        // Clipping a small probability would stop the very gradient that corrects it. Keras avoids
        // that by using the logits behind a softmax, which this equals.
        let log = |p: Tensor| tf::log(tf::select(tf::greater(&p, 0), p, EPSILON));
        let (losses, is_right) = match self.kind {
            Kind::Mse => (tf::square(&x - like_x()), None),
            Kind::SparseCrossEntropy => {
                let guesses = tf::argmax(&x, -1);
                let classes = tf::reshape(labels_as(DType::I64), guesses.dynamic_shape());
                let logits = if self.from_logits { x } else { log(x) };
                (
                    nn::sparse_softmax_cross_entropy_with_logits(&classes, logits),
                    Some(tf::equal(guesses, classes)),
                )
            }
            Kind::CrossEntropy => {
                let (y, total) = (like_x(), tf::reduce_sum(&x, tf::keep_dims(-1)));
                let logs = if self.from_logits { nn::log_softmax(&x, -1) } else { log(&x / total) };
                (
                    -tf::reduce_sum(logs * &y, -1),
                    Some(tf::equal(tf::argmax(x, -1), tf::argmax(y, -1))),
                )
            }
            Kind::BinaryCrossEntropy => {
                let y = like_x();
                let losses = match self.from_logits {
                    true => nn::sigmoid_cross_entropy_with_logits(&y, &x),
                    false => -(&y * log(x.clone()) + (1 - &y) * log(1 - &x)),
                };
                let is_yes = tf::greater(x, if self.from_logits { 0.0 } else { 0.5 });
                (losses, Some(tf::equal(is_yes, tf::greater(y, 0.5))))
            }
        };
        (
            tf::reduce_mean(losses, ..),
            is_right.map(|is_right| tf::reduce_mean(tf::cast(is_right, dtype), ..)),
        )
    }
}
