//! Which of the library's losses the flags ask for, and whether it suits the model and the labels.

use anyhow::{Result, bail, ensure};
use clap::ValueEnum;
use tapeflow::losses::{self, Scores};
use tapeflow::metrics::{Accuracy, Metric};
use tapeflow::saved_model::{LastLayer, Prediction};
use tapeflow::{self as tf, DType, Tensor, s};

use crate::data::input::place_of_false;
use crate::devices::on_host;

/// The loss of a batch, and for a classifier its accuracy.
pub(super) type Measures = (Tensor, Option<Tensor>);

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

impl Kind {
    /// The kind that has this name, here or in Keras.
    pub(super) fn called(name: &str) -> Option<Self> {
        let in_keras = Self::value_variants().iter().find(|own| own.in_keras() == name);
        Self::from_str(name, false).ok().or(in_keras.copied())
    }

    pub(super) fn in_keras(self) -> &'static str {
        match self {
            Self::Mse => "mean_squared_error",
            Self::SparseCrossEntropy => "sparse_categorical_crossentropy",
            Self::CrossEntropy => "categorical_crossentropy",
            Self::BinaryCrossEntropy => "binary_crossentropy",
        }
    }

    fn is_categorical(self) -> bool {
        matches!(self, Self::SparseCrossEntropy | Self::CrossEntropy)
    }

    /// Whether any of `output` cannot be the probabilities that this loss takes.
    pub(super) fn is_improbable(self, output: &Tensor) -> Tensor {
        let is_outside = tf::reduce_any(is_out_of_range(output), ..);
        if !self.is_categorical() {
            return is_outside;
        }
        // Half precision leaves a sum this far from 1.
        let is_off = tf::greater(tf::abs(tf::reduce_sum(output, -1) - 1), 0.02);
        tf::logical_or(is_outside, tf::reduce_any(is_off, ..))
    }
}

#[derive(Clone, Copy)]
pub(super) struct Loss {
    kind: Kind,
    from_logits: bool,
    last_layer: LastLayer,
}

const NOT_PROBABILITIES: &str =
    "the model's outputs are not probabilities; if they are logits, add --from-logits";

impl Loss {
    pub(super) fn new(kind: Kind, from_logits: bool, last_layer: LastLayer) -> Result<Self> {
        ensure!(!from_logits || kind != Kind::Mse, "--from-logits is for the cross-entropies");
        Ok(Self { kind, from_logits, last_layer })
    }

    /// Fails unless this loss suits `labels`, and the `output` for the first of them.
    pub(super) fn check(self, labels: &Tensor, output: &Tensor) -> Result<()> {
        let dtype = output.dtype();
        ensure!(dtype.is_floating(), "the output holds {dtype}, which has no gradient");
        ensure!(
            output.rank()? > 0,
            "the output is a scalar, and not a prediction for each example"
        );
        let (labels, output) = (tf::cast(labels, DType::F64), tf::cast(output, DType::F64));
        self.check_classes(output.dims()?)?;
        self.check_labels(&labels, output.dims()?)?;
        // A NaN in the output is left to the check of the loss, whose error names the cause.
        if any(tf::math::is_nan(&output))? {
            return Ok(());
        }
        self.check_scores(&output)
    }

    fn check_classes(self, dims: &[usize]) -> Result<()> {
        let has_one_score = matches!(dims, [_] | [.., 1]);
        ensure!(
            !(has_one_score && self.kind != Kind::Mse && self.last_layer == LastLayer::Softmax),
            "the output is a softmax of one class, which has nothing to choose between"
        );
        ensure!(
            !(has_one_score && self.kind.is_categorical()),
            "the output has one score for each example; use binary-cross-entropy"
        );
        Ok(())
    }

    fn check_labels(self, labels: &Tensor, dims: &[usize]) -> Result<()> {
        let found = &labels.dims()?[1..];
        let fits = |expected: &[usize]| {
            found == expected
                || found == [expected, &[1]].concat()
                || [found, &[1]].concat() == expected
        };
        let (scores, classes) = (&dims[1..], dims[dims.len() - 1]);
        let numbers = &scores[..scores.len().saturating_sub(1)];
        let (expected, hint) = match self.kind {
            Kind::SparseCrossEntropy if fits(scores) => {
                (numbers, "; one-hot labels take cross-entropy")
            }
            Kind::SparseCrossEntropy => (numbers, ""),
            _ if fits(numbers) => (scores, "; the numbers of classes take sparse-cross-entropy"),
            _ => (scores, ""),
        };
        ensure!(
            fits(expected),
            "each label should have shape {expected:?}, for an output of shape {dims:?}, but has \
             {found:?}{hint}"
        );
        let (is_valid, valid) = match self.kind {
            Kind::Mse => return Ok(()),
            Kind::SparseCrossEntropy => {
                let nearest = tf::clip_by_value(tf::round(labels), 0, classes.saturating_sub(1));
                (tf::equal(nearest, labels), format!("a whole number in 0..{classes}"))
            }
            _ => (tf::logical_not(is_out_of_range(labels)), "between 0 and 1".to_owned()),
        };
        match place_of_false(&is_valid)? {
            Some(place) => bail!("a label is not {valid}{place}"),
            None => Ok(()),
        }
    }

    /// Fails if probabilities are given as logits, or logits as probabilities.
    fn check_scores(self, output: &Tensor) -> Result<()> {
        let are_probabilities = match self.last_layer {
            _ if self.kind == Kind::Mse => return Ok(()),
            LastLayer::Softmax | LastLayer::Sigmoid => true,
            LastLayer::Linear => false,
            // Logits may well lie between 0 and 1, but hardly add up to 1 as well.
            _ if self.from_logits && !self.kind.is_categorical() => false,
            _ => !any(self.kind.is_improbable(output))?,
        };
        ensure!(are_probabilities || self.from_logits, NOT_PROBABILITIES);
        ensure!(
            !(are_probabilities && self.from_logits),
            "the model's outputs are probabilities, as of a softmax or a sigmoid, and not logits; \
             leave out --from-logits"
        );
        Ok(())
    }

    /// Where the graph does not say that the outputs are probabilities, each batch is checked.
    fn check_batch(self, output: &Tensor) -> tf::Result<()> {
        let is_activated = matches!(self.last_layer, LastLayer::Softmax | LastLayer::Sigmoid);
        if self.kind == Kind::Mse || self.from_logits || is_activated {
            return Ok(());
        }
        tf::debugging::assert(tf::logical_not(self.kind.is_improbable(output)), NOT_PROBABILITIES)
    }

    fn accuracy(self) -> Option<Accuracy> {
        match self.kind {
            Kind::Mse => None,
            Kind::SparseCrossEntropy | Kind::CrossEntropy => Some(Accuracy::new()),
            Kind::BinaryCrossEntropy => {
                Some(Accuracy::new().threshold(if self.from_logits { 0.0 } else { 0.5 }))
            }
        }
    }

    /// The loss with the model's own penalties, and for a classifier the share that it gets right.
    pub(super) fn measure(
        self,
        labels: &Tensor,
        weights: Option<&Tensor>,
        prediction: Prediction,
    ) -> tf::Result<Measures> {
        let dtype = if prediction.output.dtype() == DType::F64 { DType::F64 } else { DType::F32 };
        let output = tf::cast(&prediction.output, dtype);
        self.check_batch(&output)?;
        let scores = if self.from_logits { Scores::Logits } else { Scores::Probabilities };
        let numbers = || on_host(|| tf::cast(labels, dtype));
        // `check` lets rounding take a label further out of range than the library's losses do.
        let shares = || on_host(|| tf::clip_by_value(numbers(), 0, 1));
        let each = match self.kind {
            Kind::Mse => losses::mean_squared_error(numbers(), &output),
            Kind::SparseCrossEntropy => prediction.sparse_categorical_crossentropy(labels, scores),
            Kind::CrossEntropy => prediction.categorical_crossentropy(shares(), scores),
            Kind::BinaryCrossEntropy => prediction.binary_crossentropy(shares(), scores),
        };
        let each = weights.into_iter().fold(each, |each, weights| {
            let missing = weights.rank().unwrap_or(0)..each.rank().unwrap_or(0);
            let spare = each.rank().unwrap_or(0)..weights.rank().unwrap_or(0);
            let weights =
                missing.fold(tf::cast(weights, each.dtype()), |own, _| tf::expand_dims(own, -1));
            each * spare.fold(weights, |own, _| tf::squeeze(own, -1))
        });
        let sums = self.accuracy().map(|accuracy| accuracy.sums(labels.clone(), output, None));
        let penalties = prediction.penalties.into_iter().map(|penalty| tf::cast(penalty, dtype));
        Ok((
            penalties.fold(tf::reduce_mean(each, ..), tf::add),
            sums.map(|sums| sums.slice(s![0]) / sums.slice(s![1])),
        ))
    }
}

fn is_out_of_range(x: &Tensor) -> Tensor {
    tf::logical_or(tf::less(x, -1e-3), tf::greater(x, 1.0 + 1e-3))
}

fn any(condition: Tensor) -> Result<bool> {
    Ok(tf::reduce_any(condition, ..).scalar()?)
}
