//! Reducing a matrix to a triangle or to two diagonals by Householder's reflections.
//!
//! Vectors are rows here, since those are contiguous. A reflection is `g = 1 - τ vᴴ v`, where `v`
//! starts with 1, and it is applied from the right. The matrices must be finite, with their largest
//! element near 1.

use std::ops::Range;

use super::dense::Dense;
use super::scalar::{Scalar, add_scaled, dot, largest, power_of_two_near};
use crate::parallel::runs;

/// How many reflections are applied at once, as matrix products.
const PANEL: usize = 32;

/// A sequence of reflections. That of number `k` leaves the first `k + skipped` columns alone.
pub(super) struct Reflections<T> {
    /// A row for each `v`, with zeros in the columns that it leaves alone.
    vectors: Dense<T>,
    taus: Vec<T>,
    skipped: usize,
}

impl<T: Scalar> Reflections<T> {
    fn with_room(count: usize, len: usize, skipped: usize) -> Self {
        Self { vectors: Dense::zeros(count, len), taus: Vec::with_capacity(count), skipped }
    }

    /// The `τ` and the `v` of number `k`.
    fn get(&self, k: usize) -> (T, &[T]) {
        (self.taus[k], &self.vectors[k][k + self.skipped..])
    }

    /// Adds the reflection that turns `x` into one real number and then zeros. Gives that number.
    fn push(&mut self, x: &[T]) -> f64 {
        let k = self.taus.len();
        let v = &mut self.vectors[k][k + self.skipped..];
        // The squares of a small `x` would underflow.
        let unit = power_of_two_near(largest(x));
        v.iter_mut().zip(x).for_each(|(v, &x)| *v = x * unit.recip());
        let (head, tail) = (std::mem::replace(&mut v[0], T::ONE), &mut v[1..]);
        let squares = dot(tail, tail).re() + head.im() * head.im();
        if squares == 0.0 {
            self.taus.push(T::ZERO);
            return x[0].re();
        }
        // With this sign, `head - length` does not cancel.
        let length = (squares + head.re() * head.re()).sqrt();
        let length = if head.re() >= 0.0 { -length } else { length };
        let factor = T::ONE.over(head - T::real(length));
        tail.iter_mut().for_each(|v| *v *= factor);
        self.taus.push((T::real(length) - head.conj()) / length);
        length * unit
    }

    /// Multiplies `rows` of `x` by the product of the reflections `numbers`, or by its adjoint.
    fn apply(&self, numbers: Range<usize>, is_adjoint: bool, x: &mut Dense<T>, rows: Range<usize>) {
        let cols = numbers.start + self.skipped..x.cols;
        if rows.len() <= PANEL {
            for count in 0..numbers.len() {
                let k = if is_adjoint { numbers.end - 1 - count } else { numbers.start + count };
                let (tau, v) = self.get(k);
                let tau = if is_adjoint { tau.conj() } else { tau };
                rows.clone().for_each(|row| reflect(&mut x[row][k + self.skipped..], tau, v));
            }
            return;
        }
        // The product is `1 - vᴴ t v`, where `v` has a row for each reflection.
        let v = self.vectors.block(numbers.clone(), cols.clone());
        let columns = v.adjoint();
        let t = triangular_factor(Dense::product(v.whole(), &columns), &self.taus[numbers]);
        let along = Dense::product(x.view(rows.clone(), cols.clone()), &columns);
        let weights = Dense::product(along.whole(), &if is_adjoint { t.adjoint() } else { t });
        x.subtract_product([rows.start, cols.start], weights, &v);
    }

    /// The first `rows` rows of the unitary matrix that undoes all the reflections.
    pub(super) fn undoing(&self, rows: usize) -> Dense<T> {
        let (mut q, count) = (Dense::identity(rows, self.vectors.cols), self.taus.len());
        for first in (0..count).step_by(PANEL).rev() {
            self.apply(first..count.min(first + PANEL), true, &mut q, first + self.skipped..rows);
        }
        q
    }
}

fn reflect<T: Scalar>(x: &mut [T], tau: T, v: &[T]) {
    add_scaled(x, -tau * dot(x, v), v);
}

/// The upper triangular `t` that joins reflections, given the products `v vᴴ` of their vectors.
fn triangular_factor<T: Scalar>(products: Dense<T>, taus: &[T]) -> Dense<T> {
    let mut t = Dense::zeros(taus.len(), taus.len());
    for (j, &tau) in taus.iter().enumerate() {
        (0..j).for_each(|i| t[i][j] = -tau * dot(&t[i][i..j], &products[j][i..j]));
        t[j][j] = tau;
    }
    t
}

/// Factors `a` as `l q`, where `l` is lower triangular with a real diagonal, and `q` is
/// [`undoing`](Reflections::undoing).
pub(super) fn triangularize<T: Scalar>(mut a: Dense<T>) -> (Dense<T>, Reflections<T>) {
    let (rows, rank) = (a.rows, a.rows.min(a.cols));
    let mut reflections = Reflections::with_room(rank, a.cols, 0);
    for panel in runs(rank, PANEL) {
        for k in panel.clone() {
            a[k][k] = T::real(reflections.push(&a[k][k..]));
            reflections.apply(k..k + 1, false, &mut a, k + 1..panel.end);
        }
        reflections.apply(panel.clone(), false, &mut a, panel.end..rows);
    }
    (a.lower_triangle(), reflections)
}

/// A real matrix that is zero except on its diagonal and beside it.
pub(super) struct Band {
    pub(super) diagonal: Vec<f64>,
    /// Element `i` joins `i` and `i + 1` of the diagonal.
    pub(super) beside: Vec<f64>,
}

/// Factors the Hermitian matrix whose upper triangle `a` holds as `qᴴ t q`, where `t` is symmetric
/// and tridiagonal, and `q` is [`undoing`](Reflections::undoing).
///
/// A step changes the rest of the matrix by `-vᴴ w - wᴴ v`. Each row gets that change only when the
/// next step reads it, which halves the passes over memory.
pub(super) fn tridiagonalize<T: Scalar>(mut a: Dense<T>) -> (Band, Reflections<T>) {
    let side = a.rows;
    let mut reflections = Reflections::with_room(side - 1, side, 1);
    let mut band = Band { diagonal: Vec::new(), beside: Vec::new() };
    let [mut v, mut w, mut next_w] = [(); 3].map(|()| vec![T::ZERO; side]);
    for k in 0..side {
        let catch_up = |i: usize, row: &mut [T]| {
            add_scaled(&mut row[i..], -v[i].conj(), &w[i..]);
            add_scaled(&mut row[i..], -w[i].conj(), &v[i..]);
        };
        catch_up(k, &mut a[k]);
        band.diagonal.push(a[k][k].re());
        if k + 1 == side {
            break;
        }
        band.beside.push(reflections.push(&a[k][k + 1..]));
        let (tau, next_v) = (reflections.taus[k], &reflections.vectors[k]);
        next_w.fill(T::ZERO);
        for i in k + 1..side {
            let row = &mut a[i];
            catch_up(i, row);
            next_w[i] += next_v[i] * row[i].re() + dot(&next_v[i + 1..], &row[i + 1..]);
            add_scaled(&mut next_w[i + 1..], next_v[i], &row[i + 1..]);
        }
        next_w.iter_mut().for_each(|value| *value *= tau.conj());
        let along = tau * dot(&next_w, next_v);
        add_scaled(&mut next_w, along * -0.5, next_v);
        v.copy_from_slice(next_v);
        std::mem::swap(&mut w, &mut next_w);
    }
    (band, reflections)
}

/// Factors `a`, which has no more rows than columns, as `pᵀ b q`. There `b` is lower bidiagonal,
/// and `[p, q]` are each [`undoing`](Reflections::undoing).
///
/// A reflection from the left changes the rest of the matrix by `-uᵀ z`. As in [`tridiagonalize`],
/// each row gets that change in the next step.
pub(super) fn bidiagonalize<T: Scalar>(mut a: Dense<T>) -> (Band, [Reflections<T>; 2]) {
    /// Smaller elements of a column are dropped, since their products with a row could underflow.
    const NEGLIGIBLE: f64 = 1e-140;
    let (rows, cols) = (a.rows, a.cols);
    let mut left = Reflections::with_room(rows - 1, rows, 1);
    let mut right = Reflections::with_room(rows, cols, 0);
    let mut band = Band { diagonal: Vec::new(), beside: Vec::new() };
    let [mut u, mut column, mut z, mut sum] = [rows, rows, cols, cols].map(|n| vec![T::ZERO; n]);
    for k in 0..rows {
        add_scaled(&mut a[k][k..], -u[k], &z[k..]);
        band.diagonal.push(right.push(&a[k][k..]));
        if k + 1 == rows {
            break;
        }
        let (tau, v) = right.get(k);
        sum.fill(T::ZERO);
        for i in k + 1..rows {
            let row = &mut a[i][k..];
            add_scaled(row, -u[i], &z[k..]);
            reflect(row, tau, v);
            column[i] = if row[0].size() < NEGLIGIBLE { T::ZERO } else { row[0] };
            if i > k + 1 {
                add_scaled(&mut sum[k..], column[i].conj(), row);
            }
        }
        let length = left.push(&column[k + 1..]);
        band.beside.push(length);
        u.copy_from_slice(&left.vectors[k]);
        // This is `τ conj(u) a`, from a sum that was taken before `u` was known.
        z.fill(T::ZERO);
        if !left.taus[k].is_zero() {
            add_scaled(&mut z[k..], left.taus[k], &a[k + 1][k..]);
            add_scaled(&mut z[k..], T::real(-length.recip()), &sum[k..]);
        }
    }
    (band, [left, right])
}
