//! The eigenvalues and eigenvectors of any complex matrix, from its Schur form `a = q t qᴴ`.

use num_complex::Complex;

use super::dense::Dense;
use super::scalar::{largest, power_of_two_near};

type Number = Complex<f64>;

/// The values from the smallest in magnitude, and the vectors as columns of length 1, unless the
/// iteration does not converge.
pub(super) fn eigen(a: Dense<Number>) -> Option<(Vec<Number>, Dense<Number>)> {
    a.values.iter().all(|value| value.is_finite()).then_some(())?;
    let (side, size) = (a.rows, power_of_two_near(largest(&a.values)));
    let mut form = Schur { t: a.map(|value| value / size), q: Dense::identity(side, side) };
    form.triangularize()?;
    let mut order: Vec<_> = (0..side).collect();
    order.sort_by(|&i, &j| form.t[i][i].norm().total_cmp(&form.t[j][j].norm()));
    let mut vectors = Dense::zeros(side, side);
    for (column, &own) in order.iter().enumerate() {
        form.vector(own)
            .into_iter()
            .enumerate()
            .for_each(|(row, value)| vectors[row][column] = value);
    }
    Some((order.iter().map(|&own| form.t[own][own] * size).collect(), vectors))
}

struct Schur {
    t: Dense<Number>,
    q: Dense<Number>,
}

impl Schur {
    /// Applies, to rows and columns `row` and the next, the rotation that takes `[a, b]` to
    /// `[_, 0]`.
    fn rotate(&mut self, row: usize, a: Number, b: Number) {
        let len = a.norm().hypot(b.norm());
        if b == Number::ZERO {
            return;
        }
        let (c, s) = (a / len, b / len);
        let [upper, lower] = self.t.pair(row, row + 1);
        for (x, y) in upper.iter_mut().zip(lower) {
            (*x, *y) = (c.conj() * *x + s.conj() * *y, c * *y - s * *x);
        }
        let side = self.t.rows;
        for own in self.t.values.chunks_mut(side).chain(self.q.values.chunks_mut(side)) {
            let (x, y) = (own[row], own[row + 1]);
            (own[row], own[row + 1]) = (x * c + y * s, y * c.conj() - x * s.conj());
        }
    }

    /// Makes the element at `row` and `column` 0, with the one above it.
    fn eliminate(&mut self, row: usize, column: usize) {
        self.rotate(row - 1, self.t[row - 1][column], self.t[row][column]);
        self.t[row][column] = Number::ZERO;
    }

    /// Reduces `t` to Hessenberg form, and then runs the implicit QR iteration with one shift.
    fn triangularize(&mut self) -> Option<()> {
        const MAX_SWEEPS: usize = 100;
        let side = self.t.rows;
        for column in 0..side {
            (column + 2..side).rev().for_each(|row| self.eliminate(row, column));
        }
        for last in (1..side).rev() {
            for sweep in 1.. {
                let t = &self.t;
                let is_tied = |&row: &usize| {
                    let scale = t[row - 1][row - 1].norm() + t[row][row].norm();
                    t[row][row - 1].norm() > f64::EPSILON * scale.max(f64::EPSILON)
                };
                let Some(first) = (1..=last).rev().take_while(is_tied).last().map(|row| row - 1)
                else {
                    break;
                };
                (sweep <= MAX_SWEEPS).then_some(())?;
                let (a, b) = (t[first][first] - self.shift(last, sweep), t[first + 1][first]);
                if first > 0 {
                    self.t[first][first - 1] = Number::ZERO;
                }
                self.rotate(first, a, b);
                (first + 2..=last).for_each(|row| self.eliminate(row, row - 2));
            }
            self.t[last][last - 1] = Number::ZERO;
        }
        Some(())
    }

    /// The eigenvalue of the block of two that ends at `last` which is nearer to its corner. Now
    /// and then another number is taken, which breaks a cycle.
    fn shift(&self, last: usize, sweep: usize) -> Number {
        let (corner, below) = (self.t[last][last], self.t[last][last - 1]);
        if sweep.is_multiple_of(10) {
            return corner + Number::new(0.75, 0.5) * below.norm();
        }
        let half = (self.t[last - 1][last - 1] - corner) / 2.0;
        let root = (half * half + self.t[last - 1][last] * below).sqrt();
        corner + if (half + root).norm() < (half - root).norm() { half + root } else { half - root }
    }

    /// The eigenvector for the element `own` of the diagonal.
    fn vector(&self, own: usize) -> Vec<Number> {
        let mut x = vec![Number::ONE; own + 1];
        let product =
            |row: &[Number], x: &[Number]| row.iter().zip(x).map(|(a, b)| a * b).sum::<Number>();
        for row in (0..own).rev() {
            // Where a value is repeated, a small gap stands in for none.
            let gap = self.t[own][own] - self.t[row][row];
            let gap = if gap.norm() < f64::EPSILON { f64::EPSILON.into() } else { gap };
            x[row] = product(&self.t[row][row + 1..], &x[row + 1..]) / gap;
            let size = x[row].norm().max(1.0);
            x[row..].iter_mut().for_each(|value| *value /= size);
        }
        let vector: Vec<_> =
            self.q.values.chunks(self.q.cols).map(|row| product(row, &x)).collect();
        let len = vector.iter().map(Number::norm_sqr).sum::<f64>().sqrt();
        vector.into_iter().map(|value| value / len).collect()
    }
}
