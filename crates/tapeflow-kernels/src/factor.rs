//! Factorisations of one matrix and what is solved by them, in double precision, through `faer`.

use faer::linalg::solvers::{DenseSolveCore, Solve};
use faer::traits::ComplexField;
use faer::{Mat, MatRef, Scale, Side};
use num_complex::{Complex, ComplexFloat};

use crate::FlushDenormals;

/// What to do with a matrix. All matrices are row-major.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Task {
    /// Gives the lower triangular `l` with `l lᴴ = a`, reading only the lower triangle.
    Cholesky,
    /// Takes `b` too, and gives the `x` with `a x = b`.
    Solve,
    /// The same, reading only one triangle of `a`.
    SolveTriangular {
        /// Which one.
        is_lower: bool,
    },
    /// Gives the sign of the determinant, and the logarithm of its absolute value.
    LogDeterminant,
    /// Gives the determinant.
    Determinant,
    /// Gives the derivative of the determinant in each element, also of a singular matrix.
    Cofactors,
    /// Gives the orthonormal `q` and the upper triangular `r`, whose diagonal is real.
    Qr {
        /// Whether `q` is square.
        is_full: bool,
    },
    /// Gives the singular values from the largest, `u` and `v`, with `a = u diag(s) vᴴ`.
    Svd {
        /// Whether `u` and `v` are square.
        is_full: bool,
    },
    /// Gives the singular values alone.
    SingularValues,
    /// Gives the eigenvalues from the smallest and the eigenvectors as columns, reading only the
    /// lower triangle of a Hermitian matrix.
    Eigen,
}

/// Why a task has no answer.
pub type Refusal = &'static str;

/// `f64` or `Complex<f64>`.
pub trait Field: Sized {
    /// Does `task` on a matrix with `rows` rows and `b`, if it takes one. Neither the matrix nor
    /// any of `outputs` is empty, and those hold zeros.
    fn factor(
        task: Task,
        a: &[Self],
        rows: usize,
        b: &[Self],
        outputs: &mut [&mut [Self]],
    ) -> Result<(), Refusal>;
}

// These are not generic, so that `faer` is compiled here and only twice.
macro_rules! fields {
    ($($type:ty),*) => {$(
        impl Field for $type {
            #[inline(never)]
            fn factor(
                task: Task,
                a: &[Self],
                rows: usize,
                b: &[Self],
                outputs: &mut [&mut [Self]],
            ) -> Result<(), Refusal> {
                // `faer` scales a complex number into the denormals to take its reciprocal.
                let _exact = FlushDenormals::suspend();
                factor(task, a, rows, b, outputs)
            }
        }
    )*};
}

fields!(f64, Complex<f64>);

/// Writes `matrix` over the first rows of `out`.
fn store<T: Copy>(matrix: MatRef<T>, out: &mut [T]) {
    for (row, out) in (0..matrix.nrows()).zip(out.chunks_mut(matrix.ncols())) {
        out.iter_mut().enumerate().for_each(|(col, value)| *value = matrix[(row, col)]);
    }
}

trait Scalar: ComplexField<Real = f64> + ComplexFloat<Real = f64> + From<f64> {
    fn real(value: f64) -> Self {
        value.into()
    }
}

impl Scalar for f64 {}
impl Scalar for Complex<f64> {}

const SINGULAR: Refusal = "the matrix is singular";
const DIVERGED: Refusal = "the iteration does not converge";

fn has_zero_pivot<T: Scalar>(triangle: MatRef<T>) -> bool {
    triangle.diagonal().column_vector().iter().any(T::is_zero)
}

#[inline(never)]
fn factor<T: Scalar>(
    task: Task,
    a: &[T],
    rows: usize,
    b: &[T],
    outputs: &mut [&mut [T]],
) -> Result<(), Refusal> {
    let [a, b] =
        [a, b].map(|values| MatRef::from_row_major_slice(values, rows, values.len() / rows));
    match task {
        Task::Cholesky => store(
            a.llt(Side::Lower).map_err(|_| "the matrix is not positive definite")?.L(),
            outputs[0],
        ),
        Task::Solve => {
            let lu = a.partial_piv_lu();
            if has_zero_pivot(lu.U()) {
                return Err(SINGULAR);
            }
            store(lu.solve(b).as_ref(), outputs[0]);
        }
        Task::SolveTriangular { .. } if has_zero_pivot(a) => return Err(SINGULAR),
        Task::SolveTriangular { is_lower } => {
            let mut x = b.to_owned();
            if is_lower {
                a.solve_lower_triangular_in_place(&mut x)
            } else {
                a.solve_upper_triangular_in_place(&mut x)
            }
            store(x.as_ref(), outputs[0]);
        }
        Task::LogDeterminant => {
            let (sign, log) = log_determinant(a);
            (outputs[0][0], outputs[1][0]) = (sign, T::real(log));
        }
        Task::Determinant => outputs[0][0] = determinant(a),
        Task::Cofactors => store(cofactors(a)?.as_ref(), outputs[0]),
        _ => decompose(task, a, outputs)?,
    }
    Ok(())
}

/// The tasks with orthonormal factors. The thresholds of `faer` take the matrix to be of a size
/// near 1, so it is scaled by a power of two, and the other factor scaled back.
fn decompose<T: Scalar>(task: Task, a: MatRef<T>, outputs: &mut [&mut [T]]) -> Result<(), Refusal> {
    let read = |i, j| if task == Task::Eigen && j > i { T::zero() } else { a[(i, j)] };
    let a = Mat::from_fn(a.nrows(), a.ncols(), read);
    if !a.is_all_finite() {
        outputs.iter_mut().for_each(|out| out.fill(T::real(f64::NAN)));
        return Ok(());
    }
    let size = libm::ldexp(1.0, libm::ilogb(a.norm_max()).clamp(-1000, 1000));
    let a = a * Scale(T::real(size.recip()));
    let mut store_all = |parts: &[MatRef<T>]| {
        parts.iter().zip(&mut *outputs).for_each(|(&part, out)| store(part, out));
    };
    match task {
        Task::Qr { is_full } => store_all(&qr(a, is_full).each_ref().map(Mat::as_ref)),
        Task::Svd { is_full } => {
            let svd = if is_full { a.svd() } else { a.thin_svd() }.map_err(|_| DIVERGED)?;
            store_all(&[svd.S().column_vector().as_mat(), svd.U(), svd.V()]);
        }
        Task::SingularValues => {
            let values = a.singular_values().map_err(|_| DIVERGED)?;
            outputs[0].iter_mut().zip(values).for_each(|(out, value)| *out = T::real(value));
        }
        _ => {
            let eigen = a.self_adjoint_eigen(Side::Lower).map_err(|_| DIVERGED)?;
            store_all(&[eigen.S().column_vector().as_mat(), eigen.U()]);
        }
    }
    let scaled = usize::from(matches!(task, Task::Qr { .. }));
    outputs[scaled].iter_mut().for_each(|value| *value *= T::real(size));
    Ok(())
}

fn qr<T: Scalar>(a: Mat<T>, is_full: bool) -> [Mat<T>; 2] {
    let (rank, blocked) = (a.nrows().min(a.ncols()), a.qr());
    // `faer` passes over a column that is nearly a sum of others, which would lose a small pivot.
    let [mut q, mut r] = match (has_zero_pivot(blocked.R()), is_full) {
        (true, _) => reflect_every_column(if is_full { a.nrows() } else { rank }, a),
        (false, true) => [blocked.compute_Q(), blocked.R().to_owned()],
        (false, false) => [blocked.compute_thin_Q(), blocked.thin_R().to_owned()],
    };
    for i in 0..rank {
        let pivot = r[(i, i)];
        if pivot.im() != 0.0 {
            let phase = pivot / T::real(pivot.abs().copysign(pivot.re()));
            (0..q.nrows()).for_each(|row| q[(row, i)] *= phase);
            (0..r.ncols()).for_each(|col| r[(i, col)] /= phase);
        }
    }
    [q, r]
}

/// Householder's QR, one column at a time, where `q` has `width` columns.
fn reflect_every_column<T: Scalar>(width: usize, mut r: Mat<T>) -> [Mat<T>; 2] {
    let (rows, rank) = (r.nrows(), r.nrows().min(r.ncols()));
    let reflect = |x: &mut Mat<T>, normal: &Mat<T>| {
        let mut lower = x.as_mut().subrows_mut(rows - normal.nrows(), normal.nrows());
        lower -= normal * (normal.adjoint() * &lower) * Scale(T::real(2.0));
    };
    let mut normals = Vec::new();
    for k in 0..rank {
        let mut normal = r.submatrix(k, k, rows - k, 1).to_owned();
        let (head, length) = (normal[(0, 0)], normal.norm_l2());
        if length > 0.0 {
            let phase = if head.is_zero() { T::one() } else { head / T::real(head.abs()) };
            normal[(0, 0)] += phase * T::real(length);
            normal = &normal * Scale(T::real(normal.norm_l2().recip()));
            reflect(&mut r, &normal);
            (k + 1..rows).for_each(|row| r[(row, k)] = T::zero());
            normals.push(normal);
        }
    }
    let mut q = Mat::identity(rows, width);
    normals.iter().rev().for_each(|normal| reflect(&mut q, normal));
    [q, r.subrows(0, rank).to_owned()]
}

/// The sign, and the logarithm of the absolute value.
fn log_determinant<T: Scalar>(a: MatRef<T>) -> (T, f64) {
    let lu = a.partial_piv_lu();
    let (mut order, mut sign, mut log) = (lu.P().arrays().0.to_vec(), T::one(), 0.0);
    for i in 0..order.len() {
        let pivot = lu.U()[(i, i)];
        if pivot.is_zero() {
            return (pivot, f64::NEG_INFINITY);
        }
        (sign, log) = (sign * pivot / T::real(pivot.abs()), log + pivot.abs().ln());
        while order[i] != i {
            let other = order[i];
            order.swap(i, other);
            sign = -sign;
        }
    }
    (sign, log)
}

fn determinant<T: Scalar>(a: MatRef<T>) -> T {
    let (sign, log) = log_determinant(a);
    sign * T::real(log.exp())
}

fn cofactors<T: Scalar>(a: MatRef<T>) -> Result<Mat<T>, Refusal> {
    let whole = determinant(a);
    if !whole.is_zero() {
        return Ok(a.partial_piv_lu().inverse().transpose() * Scale(whole));
    }
    // The cofactors of a product are the product of the factors' own.
    let (side, len) = (a.nrows(), a.nrows() * a.ncols());
    let [mut s, mut u, mut v] = [side, len, len].map(|len| vec![T::zero(); len]);
    decompose(Task::Svd { is_full: false }, a, &mut [&mut s, &mut u, &mut v])?;
    let [u, v] = [&u, &v].map(|values| MatRef::from_row_major_slice(values, side, side));
    let phase = determinant(u) * determinant(v).conj();
    let of_others = |j| (0..side).filter(|&k| k != j).fold(phase, |product, k| product * s[k]);
    let factors: Vec<_> = (0..side).map(of_others).collect();
    Ok(Mat::from_fn(side, side, |i, j| u[(i, j)].conj() * factors[j]) * v.transpose())
}
