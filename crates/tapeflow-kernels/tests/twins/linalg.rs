//! The factorisations against their definitions, on the matrices that are known to be hard.

use num_complex::Complex;
use tapeflow_kernels::FlushDenormals;
use tapeflow_kernels::factor::Task;
use tapeflow_kernels::linalg::Field;

use crate::{Dice, use_three_threads};

type Z = Complex<f64>;

#[derive(Clone)]
struct Matrix {
    values: Vec<Z>,
    rows: usize,
    cols: usize,
}

impl Matrix {
    fn new<T: Into<Z>>(rows: usize, cols: usize, mut at: impl FnMut(usize, usize) -> T) -> Self {
        let values = (0..rows * cols).map(|index| at(index / cols, index % cols).into()).collect();
        Self { values, rows, cols }
    }

    fn at(&self, row: usize, col: usize) -> Z {
        self.values[row * self.cols + col]
    }

    fn adjoint(&self) -> Self {
        Self::new(self.cols, self.rows, |i, j| self.at(j, i).conj())
    }

    fn times(&self, other: &Self) -> Self {
        let sum = |i, j| (0..self.cols).map(|k| self.at(i, k) * other.at(k, j)).sum::<Z>();
        Self::new(self.rows, other.cols, sum)
    }

    /// The matrix with this row on its diagonal.
    fn on_diagonal(&self, rows: usize, cols: usize) -> Self {
        Self::new(rows, cols, |i, j| if i == j { self.values[i] } else { Z::ZERO })
    }

    fn size(&self) -> f64 {
        self.values.iter().map(|value| value.norm()).fold(0.0, f64::max)
    }

    /// Does `task`, in real numbers where they suffice. The outputs have these shapes.
    fn factor<const N: usize>(&self, task: Task, b: &[Z], shapes: [[usize; 2]; N]) -> [Self; N] {
        let _as_in_an_op = FlushDenormals::begin();
        let mut outputs = shapes.map(|[rows, cols]| Self::new(rows, cols, |_, _| 0.0));
        if self.values.iter().chain(b).all(|z| z.im == 0.0) {
            let real = |values: &[Z]| values.iter().map(|z| z.re).collect::<Vec<_>>();
            let mut reals = outputs.each_ref().map(|output| real(&output.values));
            let slices = &mut reals.each_mut().map(|values| &mut values[..]);
            f64::factor(task, &real(&self.values), self.rows, &real(b), slices).unwrap();
            for (output, reals) in outputs.iter_mut().zip(reals) {
                output.values = reals.into_iter().map(Z::from).collect();
            }
        } else {
            let slices = &mut outputs.each_mut().map(|output| &mut output.values[..]);
            Z::factor(task, &self.values, self.rows, b, slices).unwrap();
        }
        outputs
    }
}

/// Rounding may grow with the number of terms, and with their `size`.
#[track_caller]
fn assert_same(found: &Matrix, expected: &Matrix, size: f64, what: &str) {
    let tolerance = 16.0 * f64::EPSILON * (found.rows + found.cols) as f64 * size;
    for (found, expected) in found.values.iter().zip(&expected.values) {
        assert!((found - expected).norm() <= tolerance, "{what}: {found} for {expected}");
    }
}

#[track_caller]
fn assert_orthonormal(columns: &Matrix, what: &str) {
    let identity = Matrix::new(columns.cols, columns.cols, |i, j| f64::from(i == j));
    assert_same(&columns.adjoint().times(columns), &identity, 1.0, what);
}

/// An element, given its row, its column and a random number.
type Entry<'a> = &'a dyn Fn(f64, f64, f64) -> f64;

/// Calls `check` on each kind of matrix, real and complex, with its name.
fn for_matrices(shapes: &[[usize; 2]], mut check: impl FnMut(&Matrix, &str)) {
    use_three_threads();
    let mut dice = Dice(1);
    for &[rows, cols] in shapes {
        let last = (rows + cols) as f64;
        let kinds: [(&str, Entry); 12] = [
            ("random", &|_, _, noise| noise),
            ("zeros", &|_, _, _| 0.0),
            ("ones", &|_, _, _| 1.0),
            ("sparse", &|_, _, noise| (noise / 1.9).trunc()),
            ("of rank two", &|i, j, _| i - 2.0 * j),
            ("Hilbert's", &|i, j, _| 1.0 / (i + j + 1.0)),
            ("falling", &|i, j, noise| noise * 1e-40f64.powf((i + j) / last)),
            ("rising", &|i, j, noise| noise * 1e40f64.powf((i + j) / last)),
            ("down to underflow", &|i, j, noise| noise * 1e-300f64.powf(2.0 * i.min(j) / last)),
            ("nearly the identity", &|i, j, noise| f64::from(i == j) + noise * 1e-15),
            ("a shift", &|i, j, _| f64::from(i + 1.0 == j)),
            ("Wilkinson's", &|i, j, _| match (i - j).abs() {
                0.0 => (i - (last / 4.0).floor()).abs(),
                distance => f64::from(distance == 1.0),
            }),
        ];
        for (name, at) in kinds {
            let real =
                Matrix::new(rows, cols, |i, j| at(i as f64, j as f64, dice.fractions(1)[0].into()));
            let turned = Matrix::new(rows, cols, |i, j| real.at(i, j) * Z::cis((i * j + i) as f64));
            check(&real, &format!("{name}, {rows} by {cols}"));
            check(&turned, &format!("complex {name}, {rows} by {cols}"));
        }
    }
}

const SQUARES: [[usize; 2]; 6] = [[1, 1], [2, 2], [3, 3], [17, 17], [41, 41], [101, 101]];
const OBLONGS: [[usize; 2]; 5] = [[1, 5], [5, 1], [80, 35], [35, 80], [7, 4]];

#[test]
fn qr_rebuilds_the_matrix() {
    for_matrices(&[&SQUARES[..], &OBLONGS].concat(), |a, what| {
        for (is_full, inner) in [(false, a.rows.min(a.cols)), (true, a.rows)] {
            let [q, r] = a.factor(Task::Qr { is_full }, &[], [[a.rows, inner], [inner, a.cols]]);
            assert_orthonormal(&q, what);
            let upper = Matrix::new(inner, a.cols, |i, j| r.at(i, j) * f64::from(i <= j));
            assert!(upper.values == r.values, "{what}");
            assert_same(&q.times(&r), a, a.size(), what);
        }
    });
}

#[test]
fn singular_values_fall_and_rebuild_the_matrix() {
    for_matrices(&[&SQUARES[..], &OBLONGS].concat(), |a, what| {
        let rank = a.rows.min(a.cols);
        let [alone] = a.factor(Task::SingularValues, &[], [[1, rank]]);
        assert!(alone.values.iter().rev().map(|s| s.re).is_sorted(), "{what}");
        assert!(alone.values[rank - 1].re >= 0.0, "{what}");
        for (is_full, [m, n]) in [(false, [rank; 2]), (true, [a.rows, a.cols])] {
            let shapes = [[1, rank], [a.rows, m], [a.cols, n]];
            let [s, u, v] = a.factor(Task::Svd { is_full }, &[], shapes);
            assert!(s.values == alone.values, "{what}");
            assert_orthonormal(&u, what);
            assert_orthonormal(&v, what);
            assert_same(&u.times(&s.on_diagonal(m, n)).times(&v.adjoint()), a, s.size(), what);
        }
    });
}

#[test]
fn eigenvalues_rise_and_rebuild_the_matrix() {
    for_matrices(&SQUARES, |half, what| {
        let side = half.rows;
        let a = Matrix::new(side, side, |i, j| half.at(i, j) + half.at(j, i).conj());
        let lower =
            Matrix::new(side, side, |i, j| if j > i { f64::NAN.into() } else { a.at(i, j) });
        let [values, v] = lower.factor(Task::Eigen, &[], [[1, side], [side, side]]);
        assert!(values.values.iter().map(|value| value.re).is_sorted(), "{what}");
        assert_orthonormal(&v, what);
        let rebuilt = v.times(&values.on_diagonal(side, side)).times(&v.adjoint());
        assert_same(&rebuilt, &a, values.size(), what);
    });
}

#[test]
fn solutions_satisfy_their_systems() {
    let mut dice = Dice(2);
    for_matrices(&SQUARES, |root, what| {
        let (side, size) = (root.rows, root.size().max(1.0));
        let b = Matrix::new(side, 3, |_, _| f64::from(dice.fractions(1)[0]));
        // The noise makes every kind of matrix regular.
        let a =
            Matrix::new(side, side, |i, j| root.at(i, j) + size * f64::from(dice.fractions(1)[0]));
        let [x] = a.factor(Task::Solve, &b.values, [[side, 3]]);
        assert_same(&a.times(&x), &b, a.size() * x.size(), what);

        let definite = a.times(&a.adjoint());
        let with_nan = |a: &Matrix, is_lower: bool| {
            let is_read = |i, j| i == j || (i > j) == is_lower;
            Matrix::new(side, side, |i, j| if is_read(i, j) { a.at(i, j) } else { f64::NAN.into() })
        };
        let [l] = with_nan(&definite, true).factor(Task::Cholesky, &[], [[side, side]]);
        assert_same(&l.times(&l.adjoint()), &definite, definite.size(), what);
        for (is_lower, triangle) in [(false, l.adjoint()), (true, l)] {
            let task = Task::SolveTriangular { is_lower };
            let [x] = with_nan(&triangle, is_lower).factor(task, &b.values, [[side, 3]]);
            assert_same(&triangle.times(&x), &b, triangle.size() * x.size(), what);
        }
    });
}
