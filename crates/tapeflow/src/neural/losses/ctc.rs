//! Connectionist temporal classification: the loss of a sequence whose alignment is not known.
//!
//! The *states* of a sequence are its labels with a blank before, between and after them. At each
//! step an alignment stays in its state, moves to the next, or skips a blank between two labels
//! that differ. The forward algorithm adds up the probabilities of all alignments, as logarithms.

use crate::engine::error::ensure;
use crate::engine::op::compose;
use crate::engine::ops::cast::{cast_if_needed, widen};
use crate::engine::ops::create::iota;
use crate::engine::ops::require::{require, require_shape};
use crate::math::*;
use crate::neural::labels::{are_below, class_numbers, fitted, other_than};
use crate::{DType, Dim, GatherOptions, IntoTensor, PadMode, Result, Tensor, cast, concat, nn, s};
use crate::{expand_dims, fill, gather_with, pad_with, reshape, scan, select, stack, transpose};

/// The logarithm of a probability of 0.
const NEVER: f64 = f64::NEG_INFINITY;

/// The options of [`ctc_with`].
#[derive(Debug, Clone, Default)]
pub struct CtcOptions {
    label_lengths: Option<Tensor>,
    logit_lengths: Option<Tensor>,
    blank: usize,
}

impl CtcOptions {
    /// How many labels each example has. The rest of its row may then hold any whole numbers. By
    /// default the rows are padded with the blank.
    pub fn label_lengths(self, lengths: impl IntoTensor) -> Self {
        Self { label_lengths: Some(lengths.into_tensor()), ..self }
    }

    /// How many steps of logits each example has. By default it has them all.
    pub fn logit_lengths(self, lengths: impl IntoTensor) -> Self {
        Self { logit_lengths: Some(lengths.into_tensor()), ..self }
    }

    /// The class that stands for no label, which is 0 by default.
    pub fn blank(self, blank: usize) -> Self {
        Self { blank, ..self }
    }
}

/// The CTC loss of each example: the negative logarithm of the probability that its steps spell its
/// labels, once repeats are merged and blanks dropped.
///
/// `y_pred` holds logits, `[batch, steps, classes]`. Class 0 is the blank, which also pads the rows
/// of `y_true`, `[batch, labels]`. An example with too few steps to spell its labels is an error.
#[track_caller]
pub fn ctc(y_true: impl IntoTensor, y_pred: impl IntoTensor) -> Tensor {
    ctc_with(y_true, y_pred, CtcOptions::default())
}

/// As [`ctc`], with options.
#[track_caller]
pub fn ctc_with(y_true: impl IntoTensor, y_pred: impl IntoTensor, options: CtcOptions) -> Tensor {
    compose("ctc", [y_pred.into_tensor(), y_true.into_tensor()], |[logits, labels]| {
        let dtype = logits.dtype().require(DType::is_floating)?;
        logits.shape()?.of_rank::<3>("logits of [batch, steps, classes]")?;
        labels.shape()?.of_rank::<2>("labels of [batch, labels]")?;
        let (batch, most_labels, most_steps) = (logits.dim(0), labels.dim(1), logits.dim(1));
        let labels = require_shape(labels, &[batch.clone(), most_labels.clone()], "the labels")?;
        let blank = i64::try_from(options.blank).unwrap_or(i64::MAX);

        let counted = || reduce_sum(cast(other_than(blank, &labels), DType::I64), 1);
        let counts = lengths(options.label_lengths.unwrap_or_else(counted), &batch, &most_labels)?;
        let all_steps = || fill([batch.clone()], most_steps.clone());
        let steps = lengths(options.logit_lengths.unwrap_or_else(all_steps), &batch, &most_steps)?;

        let labels = real_labels(class_numbers(labels)?, &counts, blank, logits.dim(2));
        let labels = require(
            labels.clone(),
            less_equal(&counts + repeats(&labels, blank), &steps),
            "an example has too few steps to spell its labels: each takes one, and a repeated one \
             takes a blank too",
        );
        // Padding may hold a NaN, which a gradient of 0 would not stop.
        let logits = select(expand_dims(before(&steps, &most_steps), -1), widen(logits), 0);
        let reached = forward(states(labels, blank), nn::log_softmax(logits, -1), steps)?;

        // An alignment ends on the last label, or on the blank after it.
        let past_end = places(&reached.dim(1)) - expand_dims(counts * 2, -1);
        let is_end = logical_or(equal(&past_end, 0), equal(past_end, -1));
        Ok(cast_if_needed(-reduce_logsumexp(select(is_end, reached, NEVER), 1), dtype))
    })
}

fn places(len: &Dim) -> Tensor {
    cast_if_needed(iota(len), DType::I64)
}

/// For each of `lengths`, which of `len` places come before it.
fn before(lengths: &Tensor, len: &Dim) -> Tensor {
    less(places(len), expand_dims(lengths, -1))
}

/// One length for each example, as `i64`, if none is above `most`.
fn lengths(given: Tensor, batch: &Dim, most: &Dim) -> Result<Tensor> {
    ensure!(given.dtype().is_integer(), DType, "lengths must be integers, not {}", given.dtype());
    let given = fitted(given, std::slice::from_ref(batch), "the lengths")?;
    let given = cast_if_needed(given, DType::I64);
    let fits = are_below(most.clone() + 1, &given);
    Ok(require(given, fits, "a length is negative, or longer than its row"))
}

/// The labels, which are the blank past each row's count, and other classes before it.
fn real_labels(labels: Tensor, counts: &Tensor, blank: i64, classes: Dim) -> Tensor {
    let is_real = before(counts, &labels.dim(1));
    let labels = select(&is_real, labels, blank);
    let is_class = are_below(classes.clone(), &labels);
    let is_valid = logical_and(is_class, equal(not_equal(&labels, blank), is_real));
    require(
        require(labels, greater(classes, blank), "the blank is not the number of a class"),
        is_valid,
        "a label is the blank, which only pads the end of a row, or is not the number of a class",
    )
}

/// Each row moved `by` places to the right, with `value` coming in.
fn shifted(rows: &Tensor, by: usize, value: impl IntoTensor) -> Tensor {
    pad_with(rows, [[0, 0], [by, 0]], PadMode::constant(value)).slice(s![.., ..-(by as isize)])
}

/// How many labels of each row are the same as the one before.
fn repeats(labels: &Tensor, blank: i64) -> Tensor {
    let is_repeat = logical_and(equal(labels, shifted(labels, 1, blank)), not_equal(labels, blank));
    reduce_sum(cast(is_repeat, DType::I64), 1)
}

/// The class of each state.
fn states(labels: Tensor, blank: i64) -> Tensor {
    let shape = [labels.dim(0), labels.dim(1) * 2];
    let pairs = stack([fill(labels.dynamic_shape(), blank), labels], -1);
    pad_with(reshape(pairs, shape), [[0, 0], [0, 1]], PadMode::constant(blank))
}

/// The logarithm of the probability of being in each state after each example's `steps`.
fn forward(states: Tensor, log_probabilities: Tensor, steps: Tensor) -> Result<Tensor> {
    let of_each_example = |axis| GatherOptions::default().axis(axis).batch_dims(1);
    let emissions = gather_with(log_probabilities, &states, of_each_example(2));
    // Two states back from a blank is a blank, so this holds only for labels.
    let may_skip = not_equal(&states, shifted(&states, 2, -1));
    let step = |reached: Tensor, emission: Tensor| {
        let skipping = select(&may_skip, shifted(&reached, 2, NEVER), NEVER);
        let ways = stack([shifted(&reached, 1, NEVER), skipping, reached], 0);
        Ok(reduce_logsumexp(ways, 0) + emission)
    };
    let nowhere = cast(fill(states.dynamic_shape(), NEVER), emissions.dtype());
    let start = select(equal(places(&states.dim(1)), 0), 0, nowhere);
    let later = scan(step, transpose(emissions, [1, 0, 2]), start.clone())?;
    let all = transpose(concat([expand_dims(start, 0), later], 0), [1, 0, 2]);
    Ok(gather_with(all, steps, of_each_example(1)))
}
