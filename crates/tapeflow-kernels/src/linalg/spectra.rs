//! Eigenvalues and singular values, by the implicit QR iteration on a matrix of two diagonals.
//!
//! The matrices must be finite, with their largest element near 1. `None` means that the iteration
//! did not converge.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};

use super::dense::Dense;
use super::householder::{Band, bidiagonalize, tridiagonalize};
use super::rotations::{Rotated, Rotation};
use super::scalar::{Scalar, largest};

/// The eigenvalues, from the smallest, of the Hermitian matrix whose lower triangle `a` holds, and
/// its eigenvectors as columns.
pub(super) fn eigen<T: Scalar>(a: &Dense<T>) -> Option<(Vec<f64>, Dense<T>)> {
    let (mut band, reflections) = tridiagonalize(a.adjoint());
    let mut q = reflections.undoing(a.rows);
    let mut rotated = Rotated::new(cast_slice(&q.values), q.rows);
    diagonalize(&mut band, &mut |band, block| symmetric_sweep(band, block, &mut rotated))?;
    let order = ascending(&band.diagonal);
    rotated.store(&order, cast_slice_mut(&mut q.values));
    Some((order.iter().map(|&i| band.diagonal[i]).collect(), q.adjoint()))
}

/// The singular values of `a`, from the largest.
pub(super) fn singular_values<T: Scalar>(a: Dense<T>) -> Option<Vec<f64>> {
    let (band, _) = bidiagonalize(if a.rows < a.cols { a } else { a.transposed() });
    let (values, order) = diagonalize_bidiagonal(band, &mut Default::default())?;
    Some(order.iter().map(|&i| values[i].abs()).collect())
}

/// The singular values `s` from the largest, and `[u, v]` with `a = u diag(s) vᴴ`.
pub(super) fn svd<T: Scalar>(a: Dense<T>, is_full: bool) -> Option<(Vec<f64>, [Dense<T>; 2])> {
    let (is_wide, rank, most) = (a.rows < a.cols, a.rows.min(a.cols), a.rows.max(a.cols));
    let (band, [short, long]) = bidiagonalize(if is_wide { a } else { a.transposed() });
    let mut sides = [long.undoing(if is_full { most } else { rank }), short.undoing(rank)];
    let mut rotated = sides
        .each_ref()
        .map(|side| Rotated::new(cast_slice(&side.values[..rank * side.cols]), rank));
    let (values, order) = diagonalize_bidiagonal(band, &mut rotated)?;
    for (rotated, side) in rotated.into_iter().zip(&mut sides) {
        rotated.store(&order, cast_slice_mut(&mut side.values[..rank * side.cols]));
    }
    let [long, mut short] = sides;
    for (row, _) in order.iter().enumerate().filter(|&(_, &i)| values[i] < 0.0) {
        short[row].iter_mut().for_each(|value| *value = -*value);
    }
    let [u, v] = if is_wide { [short, long] } else { [long, short] };
    Some((order.iter().map(|&i| values[i].abs()).collect(), [u.transposed(), v.adjoint()]))
}

/// Gives the singular values with signs, and their order from the largest size.
fn diagonalize_bidiagonal(
    mut band: Band,
    sides: &mut [Rotated; 2],
) -> Option<(Vec<f64>, Vec<usize>)> {
    diagonalize(&mut band, &mut |band, block| bidiagonal_sweep(band, block, sides))?;
    let keys: Vec<f64> = band.diagonal.iter().map(|value| -value.abs()).collect();
    Some((band.diagonal, ascending(&keys)))
}

/// The indices that put `values` in order.
fn ascending(values: &[f64]) -> Vec<usize> {
    let mut order: Vec<usize> = (0..values.len()).collect();
    order.sort_by(|&i, &j| values[i].total_cmp(&values[j]));
    order
}

/// Calls `sweep` on the last block of `band` that is joined throughout, until there is none.
fn diagonalize(band: &mut Band, sweep: &mut dyn FnMut(&mut Band, Range<usize>)) -> Option<()> {
    /// Two sweeps for each value are usual.
    const MAX_SWEEPS_PER_VALUE: usize = 100;
    let mut end = band.diagonal.len();
    for _ in 0..MAX_SWEEPS_PER_VALUE * end {
        let Band { diagonal, beside } = band;
        let mut splits_before = |i: usize| {
            let neighbours = diagonal[i - 1].abs() + diagonal[i].abs();
            if beside[i - 1].abs() <= f64::EPSILON * (neighbours + f64::EPSILON) {
                beside[i - 1] = 0.0;
            }
            beside[i - 1] == 0.0
        };
        while end > 1 && splits_before(end - 1) {
            end -= 1;
        }
        if end == 1 {
            return Some(());
        }
        let start = (1..end - 1).rev().find(|&i| splits_before(i)).unwrap_or(0);
        sweep(band, start..end);
    }
    None
}

/// Wilkinson's shift: the eigenvalue of `[[a, b], [b, c]]` that is nearer to `c`. `b` is not zero.
fn shift(a: f64, b: f64, c: f64) -> f64 {
    let half_gap = (a - c) / 2.0;
    c - b * (b / (half_gap + half_gap.hypot(b).copysign(half_gap)))
}

/// One step of the iteration on a symmetric tridiagonal `block`. The first rotation leaves an
/// element outside the band, the *bulge*, which the others chase off the end.
fn symmetric_sweep(band: &mut Band, block: Range<usize>, vectors: &mut Rotated) {
    let (d, e) = (&mut band.diagonal[block.clone()], &mut band.beside[block.start..block.end - 1]);
    let last = e.len();
    let (mut kept, mut bulge) = (d[0] - shift(d[last - 1], e[last - 1], d[last]), e[0]);
    for i in 0..last {
        let (rotation, length) = Rotation::zeroing(kept, bulge);
        if i > 0 {
            e[i - 1] = length;
        }
        // Moving one amount between the two keeps their sum, and so the trace, from drifting.
        let Rotation { cos, sin } = rotation;
        let mixed = sin * (d[i + 1] - d[i]) + 2.0 * cos * e[i];
        (d[i], d[i + 1]) = (d[i] + sin * mixed, d[i + 1] - sin * mixed);
        e[i] = cos * mixed - e[i];
        if i + 1 < last {
            (kept, bulge, e[i + 1]) = (e[i], sin * e[i + 1], cos * e[i + 1]);
        }
        vectors.rotate(block.start + i, rotation);
    }
}

/// Golub and Kahan's step on an upper bidiagonal `block`, which is that of [`symmetric_sweep`] on
/// `bᵀ b`. It rotates the columns and the rows in turn.
fn bidiagonal_sweep(band: &mut Band, block: Range<usize>, [left, right]: &mut [Rotated; 2]) {
    let (d, e) = (&mut band.diagonal[block.clone()], &mut band.beside[block.start..block.end - 1]);
    let last = e.len();
    let mut record = |i: usize, of_rows, of_columns| {
        left.rotate(block.start + i, of_rows);
        right.rotate(block.start + i, of_columns);
    };
    let negligible = f64::EPSILON * largest(d).max(largest(e));
    if d.iter().any(|value| value.abs() <= negligible) {
        // A shift cannot pass a zero on the diagonal. Demmel and Kahan's step has none, and splits
        // such a zero off.
        let [mut of_rows, mut of_columns] = [Rotation::NONE; 2];
        for i in 0..last {
            let length;
            (of_columns, length) = Rotation::zeroing(d[i] * of_columns.cos, e[i]);
            if i > 0 {
                e[i - 1] = of_rows.sin * length;
            }
            (of_rows, d[i]) = Rotation::zeroing(of_rows.cos * length, d[i + 1] * of_columns.sin);
            record(i, of_rows, of_columns);
        }
        (e[last - 1], d[last]) = of_rows.of(0.0, d[last] * of_columns.cos);
        return;
    }
    let above = if last > 1 { e[last - 2] } else { 0.0 };
    let (a, b, c) = (d[last - 1], e[last - 1], d[last]);
    let shift = shift(a * a + above * above, a * b, c * c + b * b);
    let (mut kept, mut bulge) = (d[0] * d[0] - shift, d[0] * e[0]);
    for i in 0..last {
        let (of_columns, length) = Rotation::zeroing(kept, bulge);
        if i > 0 {
            e[i - 1] = length;
        }
        (kept, e[i]) = of_columns.of(d[i], e[i]);
        (bulge, d[i + 1]) = of_columns.of(0.0, d[i + 1]);
        let of_rows;
        (of_rows, d[i]) = Rotation::zeroing(kept, bulge);
        (e[i], d[i + 1]) = of_rows.of(e[i], d[i + 1]);
        if i + 1 < last {
            kept = e[i];
            (bulge, e[i + 1]) = of_rows.of(0.0, e[i + 1]);
        }
        record(i, of_rows, of_columns);
    }
}
