//! Triangular systems, and the LU and Cholesky factorisations that lead to them.
//!
//! Each halves its matrix until it is small, so that most of the work is in a few large products.

use std::ops::Range;

use super::dense::Dense;
use super::scalar::{Scalar, add_scaled};

/// Up to this many rows or columns, a product would not repay its copies.
const SMALL: usize = 16;

fn halves(range: Range<usize>) -> [Range<usize>; 2] {
    let middle = range.start + (range.len() / 2).next_multiple_of(SMALL / 2);
    [range.start..middle, middle..range.end]
}

/// The part of a matrix that [`solve`] reads.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Triangle {
    Lower,
    /// With ones taken for the diagonal.
    UnitLower,
    Upper,
}

/// Replaces `b` with the `x` for which `a x = b`.
pub(super) fn solve<T: Scalar>(a: &Dense<T>, triangle: Triangle, b: &mut Dense<T>) {
    substitute(a, triangle, 0..a.rows, b);
}

fn substitute<T: Scalar>(a: &Dense<T>, triangle: Triangle, rows: Range<usize>, x: &mut Dense<T>) {
    let is_upper = triangle == Triangle::Upper;
    if rows.len() > SMALL {
        let [top, bottom] = halves(rows);
        let [first, second] = if is_upper { [bottom, top] } else { [top, bottom] };
        substitute(a, triangle, first.clone(), x);
        let solved = x.block(first.clone(), 0..x.cols);
        x.subtract_product([second.start, 0], a.block(second.clone(), first), &solved);
        return substitute(a, triangle, second, x);
    }
    for count in 0..rows.len() {
        let i = if is_upper { rows.end - 1 - count } else { rows.start + count };
        for j in if is_upper { i + 1..rows.end } else { rows.start..i } {
            let [own, solved] = x.pair(i, j);
            add_scaled(own, -a[i][j], solved);
        }
        if triangle != Triangle::UnitLower {
            let pivot = a[i][i];
            x[i].iter_mut().for_each(|value| *value = value.over(pivot));
        }
    }
}

/// The factorisation `p a = l u` by Gaussian elimination with partial pivoting.
pub(super) struct Lu<T> {
    /// `u`, and below its diagonal `l`, whose own diagonal is ones.
    pub(super) factors: Dense<T>,
    /// The pairs of rows that `p` swaps, in order.
    pub(super) swaps: Vec<(usize, usize)>,
}

impl<T: Scalar> Lu<T> {
    pub(super) fn of(a: Dense<T>) -> Self {
        let mut lu = Self { factors: a, swaps: Vec::new() };
        lu.eliminate(0..lu.factors.cols);
        lu
    }

    pub(super) fn solve(&self, mut b: Dense<T>) -> Dense<T> {
        self.swaps.iter().for_each(|&swap| swap_rows(&mut b, swap));
        solve(&self.factors, Triangle::UnitLower, &mut b);
        solve(&self.factors, Triangle::Upper, &mut b);
        b
    }

    /// Factors these columns. The columns after them only have their rows swapped.
    fn eliminate(&mut self, cols: Range<usize>) {
        let side = self.factors.rows;
        if cols.len() > SMALL {
            let [left, right] = halves(cols);
            self.eliminate(left.clone());
            let a = &mut self.factors;
            let mut upper = a.block(left.clone(), right.clone());
            solve(&a.block(left.clone(), left.clone()), Triangle::UnitLower, &mut upper);
            a.set_block([left.start, right.start], &upper);
            a.subtract_product([right.start; 2], a.block(right.start..side, left), &upper);
            return self.eliminate(right);
        }
        let a = &mut self.factors;
        for k in cols.clone() {
            let larger = |best: (usize, f64), i: usize| match a[i][k].l1_norm() {
                size if size > best.1 || size.is_nan() => (i, size),
                _ => best,
            };
            let (best, _) = (k..side).fold((k, 0.0), larger);
            if best != k {
                swap_rows(a, (k, best));
                self.swaps.push((k, best));
            }
            for i in k + 1..side {
                let [row, pivots] = a.pair(i, k);
                // Under a pivot of zero there are only zeros, and nothing to eliminate.
                let factor = if pivots[k].is_zero() { T::ZERO } else { row[k].over(pivots[k]) };
                row[k] = factor;
                let rest = row[k + 1..cols.end].iter_mut().zip(&pivots[k + 1..]);
                rest.for_each(|(value, &above)| *value -= factor * above);
            }
        }
    }
}

fn swap_rows<T: Scalar>(a: &mut Dense<T>, (i, j): (usize, usize)) {
    let [first, second] = a.pair(i, j);
    first.swap_with_slice(second);
}

/// The lower triangular `l` with `l lᴴ = a`, unless `a` is not positive definite. The upper
/// triangle of `a` has no effect.
pub(super) fn cholesky<T: Scalar>(mut a: Dense<T>) -> Option<Dense<T>> {
    // The work is done on `lᴴ`, whose rows are long.
    a.mirror();
    factor_definite(0..a.rows, &mut a)?;
    a.mirror();
    Some(a.lower_triangle())
}

/// Turns these rows of the upper triangle into those of `lᴴ`.
fn factor_definite<T: Scalar>(rows: Range<usize>, a: &mut Dense<T>) -> Option<()> {
    /// The rows of one product. Each starts at its own diagonal, and so skips the lower triangle.
    const BAND: usize = 128;
    if rows.len() > SMALL {
        let [top, bottom] = halves(rows);
        factor_definite(top.clone(), a)?;
        for first in bottom.clone().step_by(BAND) {
            let left = a.block(top.clone(), first..bottom.end.min(first + BAND)).adjoint();
            a.subtract_product([first; 2], left, &a.block(top.clone(), first..a.cols));
        }
        return factor_definite(bottom, a);
    }
    for i in rows.clone() {
        for j in rows.start..i {
            let [row, done] = a.pair(i, j);
            add_scaled(&mut row[i..], -done[i].conj(), &done[i..]);
        }
        let pivot = Some(a[i][i].re()).filter(|square| *square > 0.0 && square.is_finite())?.sqrt();
        a[i][i] = T::real(pivot);
        a[i][i + 1..].iter_mut().for_each(|value| *value = *value / pivot);
    }
    Some(())
}
