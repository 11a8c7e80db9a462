//! Kernels that work on one row at a time, while it is in the L1 cache: softmax and normalisation.
//!
//! `len` is the length of a row, and must not be zero.

use crate::Real;
use crate::math::{Elementary, gap};
use crate::parallel::{Rows, for_rows};
use crate::simd::{fold_pairs, vectorized_for};

/// Calls `body(index, row)` for each of the `rows` rows of `out`.
#[inline(always)]
fn each_row<T: Real, R: Rows>(out: R, rows: usize, work: usize, body: impl Fn(usize, R) + Sync) {
    for_rows(out, rows, work, |range, mut rest| {
        vectorized_for::<T, _>(
            #[inline(always)]
            || {
                for index in range.clone() {
                    let row;
                    (row, rest) = rest.split(1, range.end - index);
                    body(index, row);
                }
            },
        );
    });
}

/// The sum of `term(a[i], b[i])`, with the total of a long row kept in `f64`.
#[inline(always)]
fn sum_of<T: Real>(a: &[T], b: &[T], term: impl Fn(T, T) -> T + Copy) -> T {
    const RUN: usize = 4096;
    let mut total = 0.0;
    for (a, b) in a.chunks(RUN).zip(b.chunks(RUN)) {
        total += fold_pairs(a, b, T::ZERO, term, T::plus).widened();
    }
    T::of(total)
}

#[inline(always)]
fn sum<T: Real>(values: &[T]) -> T {
    sum_of(values, values, |value, _| value)
}

/// Writes `exp(x - max(x))` to `out`, and returns the maximum and the sum of `out`.
#[inline(always)]
fn shifted_exp<T: Real>(x: &[T], out: &mut [T]) -> (T, T) {
    // A NaN is skipped here, and spoils the sum instead.
    let max = crate::simd::fold(x, T::LOWEST, |a, b| if b > a { b } else { a });
    for (out, &x) in out.iter_mut().zip(x) {
        *out = Elementary::exp(x - max);
    }
    if max == T::HIGHEST {
        out.iter_mut().zip(x).for_each(|(out, &x)| *out = Elementary::exp(gap(x, max)));
    }
    (max, sum(out))
}

#[inline(always)]
fn scale<T: Real>(values: &mut [T], factor: T) {
    for value in values {
        *value *= factor;
    }
}

/// `exp(x) / sum(exp(x))`.
pub fn softmax<T: Real>(x: &[T], len: usize, out: &mut [T]) {
    each_row::<T, _>(
        out,
        x.len() / len,
        6 * x.len(),
        #[inline(always)]
        |row, out: &mut [T]| {
            let (_, total) = shifted_exp(&x[row * len..][..len], out);
            scale(out, total.recip());
        },
    );
}

/// `x - log(sum(exp(x)))`.
pub fn log_softmax<T: Real>(x: &[T], len: usize, out: &mut [T]) {
    each_row::<T, _>(
        out,
        x.len() / len,
        6 * x.len(),
        #[inline(always)]
        |row, out: &mut [T]| {
            let x = &x[row * len..][..len];
            let (max, total) = shifted_exp(x, out);
            let log_total = total.ln();
            for (out, &x) in out.iter_mut().zip(x) {
                *out = gap(x, max) - log_total;
            }
        },
    );
}

/// Replaces `dy` with the gradient of the softmax whose result was `y`.
pub fn softmax_gradient<T: Real>(y: &[T], len: usize, dy: &mut [T]) {
    each_row::<T, _>(
        dy,
        y.len() / len,
        2 * y.len(),
        #[inline(always)]
        |row, dy: &mut [T]| {
            let y = &y[row * len..][..len];
            let expected = sum_of(dy, y, T::times);
            for (dy, &y) in dy.iter_mut().zip(y) {
                *dy = (*dy - expected) * y;
            }
        },
    );
}

/// Each row's `-log_softmax(logits)[label]`, and its slope `softmax(logits) - one_hot(label)`.
pub fn cross_entropy<T: Real>(logits: &[T], labels: &[usize], losses: &mut [T], slopes: &mut [T]) {
    let Some(len) = logits.len().checked_div(labels.len()) else { return };
    let out = (losses, slopes);
    each_row::<T, _>(
        out,
        labels.len(),
        6 * logits.len(),
        #[inline(always)]
        |row, (loss, slope)| {
            let (logits, label) = (&logits[row * len..][..len], labels[row]);
            let (max, total) = shifted_exp(logits, slope);
            loss[0] = total.ln() - gap(logits[label], max);
            scale(slope, total.recip());
            slope[label] -= T::ONE;
        },
    );
}

/// Shifts and scales each row to mean 0 and variance 1, and keeps its
/// `1 / sqrt(variance + epsilon)`.
pub fn standardize<T: Real>(x: &[T], len: usize, epsilon: T, out: &mut [T], scales: &mut [T]) {
    let count = T::of(len as f64);
    let out = (out, scales);
    each_row::<T, _>(
        out,
        x.len() / len,
        3 * x.len(),
        #[inline(always)]
        |row, (out, factor)| {
            let x = &x[row * len..][..len];
            let mean = sum(x) / count;
            for (out, &x) in out.iter_mut().zip(x) {
                *out = x - mean;
            }
            let variance = sum_of(out, out, T::times) / count + epsilon;
            // Below this, squares have underflowed, or the rounding of the mean shows.
            let least = (mean * T::of(1e-3)).powi(2) + T::min_positive_value() / T::epsilon();
            if least < variance && variance.is_finite() {
                factor[0] = variance.sqrt().recip();
                scale(out, factor[0]);
            } else {
                factor[0] = standardize_carefully(x, epsilon, out);
            }
        },
    );
}

/// [`standardize`] for one row of huge, tiny or nearly equal values. Gives its factor.
#[cold]
fn standardize_carefully<T: Real>(x: &[T], epsilon: T, out: &mut [T]) -> T {
    let (values, count) = (x.iter().map(|x| x.widened()), x.len() as f64);
    let [low, high] = [f64::min, f64::max].map(|best| values.clone().fold(f64::NAN, best));
    // Subtracting the point of the range that is nearest to 0 cannot overflow.
    let (origin, floor) = (low.max(high.min(0.0)), epsilon.widened().sqrt());
    let unit = (high - origin).max(origin - low).max(floor);
    let scaled = values.map(|value| (value - origin) / unit);
    let mean = scaled.clone().sum::<f64>() / count;
    let variance = scaled.clone().map(|value| (value - mean).powi(2)).sum::<f64>() / count;
    let deviation = (variance + (floor / unit).powi(2)).sqrt();
    out.iter_mut().zip(scaled).for_each(|(out, value)| *out = T::of((value - mean) / deviation));
    T::of((deviation * unit).recip())
}

/// Replaces `dy` with the gradient of the [`standardize`] whose results were `y` and `scales`.
pub fn standardize_gradient<T: Real>(y: &[T], scales: &[T], len: usize, dy: &mut [T]) {
    let count = T::of(len as f64);
    each_row::<T, _>(
        dy,
        scales.len(),
        3 * y.len(),
        #[inline(always)]
        |row, dy: &mut [T]| {
            let (y, factor) = (&y[row * len..][..len], scales[row]);
            let (mean, along_y) = (sum(dy) / count, sum_of(dy, y, T::times) / count);
            for (dy, &y) in dy.iter_mut().zip(y) {
                *dy = (*dy - mean - y * along_y) * factor;
            }
        },
    );
}
