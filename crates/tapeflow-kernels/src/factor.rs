//! Factorisations of one matrix and what is solved by them, in double precision, through `faer`.

use faer::linalg::solvers::Solve;
use faer::traits::ComplexField;
use faer::{MatRef, Side};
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

#[inline(never)]
fn factor<T>(
    task: Task,
    values: &[T],
    rows: usize,
    b: &[T],
    outputs: &mut [&mut [T]],
) -> Result<(), Refusal>
where
    T: ComplexField + ComplexFloat<Real = f64> + From<f64>,
{
    const SINGULAR: Refusal = "the matrix is singular";
    const DIVERGED: Refusal = "the iteration does not converge";
    let [a, b] =
        [values, b].map(|values| MatRef::from_row_major_slice(values, rows, values.len() / rows));
    let is_singular = |triangle: MatRef<T>| (0..rows).any(|i| triangle[(i, i)].is_zero());
    let is_read = |place: usize| task != Task::Eigen || place % rows <= place / rows;
    let is_iterative = matches!(task, Task::Svd { .. } | Task::Eigen);
    if is_iterative
        && values.iter().enumerate().any(|(place, value)| is_read(place) && !value.is_finite())
    {
        outputs.iter_mut().for_each(|out| out.fill(f64::NAN.into()));
        return Ok(());
    }
    match task {
        Task::Cholesky => store(
            a.llt(Side::Lower).map_err(|_| "the matrix is not positive definite")?.L(),
            outputs[0],
        ),
        Task::Solve => {
            let lu = a.partial_piv_lu();
            if is_singular(lu.U()) {
                return Err(SINGULAR);
            }
            store(lu.solve(b).as_ref(), outputs[0]);
        }
        Task::SolveTriangular { .. } if is_singular(a) => return Err(SINGULAR),
        Task::SolveTriangular { is_lower } => {
            let mut x = b.to_owned();
            if is_lower {
                a.solve_lower_triangular_in_place(&mut x)
            } else {
                a.solve_upper_triangular_in_place(&mut x)
            }
            store(x.as_ref(), outputs[0]);
        }
        Task::LogDeterminant => (outputs[0][0], outputs[1][0]) = log_determinant(a),
        Task::Qr { is_full } => {
            let qr = a.qr();
            let (mut q, mut r) = if is_full {
                (qr.compute_Q(), qr.R().to_owned())
            } else {
                (qr.compute_thin_Q(), qr.thin_R().to_owned())
            };
            for i in 0..rows.min(a.ncols()) {
                let pivot = r[(i, i)];
                if pivot.im() != 0.0 {
                    let phase = pivot / <T as From<f64>>::from(pivot.abs().copysign(pivot.re()));
                    (0..q.nrows()).for_each(|row| q[(row, i)] = q[(row, i)] * phase);
                    (0..r.ncols()).for_each(|col| r[(i, col)] = r[(i, col)] / phase);
                }
            }
            store(q.as_ref(), outputs[0]);
            store(r.as_ref(), outputs[1]);
        }
        Task::Svd { is_full } => {
            let svd = if is_full { a.svd() } else { a.thin_svd() }.map_err(|_| DIVERGED)?;
            [svd.S().column_vector().as_mat(), svd.U(), svd.V()]
                .into_iter()
                .zip(outputs)
                .for_each(|(part, out)| store(part, out));
        }
        Task::Eigen => {
            let eigen = a.self_adjoint_eigen(Side::Lower).map_err(|_| DIVERGED)?;
            store(eigen.S().column_vector().as_mat(), outputs[0]);
            store(eigen.U(), outputs[1]);
        }
    }
    Ok(())
}

fn log_determinant<T: ComplexField + ComplexFloat<Real = f64> + From<f64>>(a: MatRef<T>) -> (T, T) {
    let lu = a.partial_piv_lu();
    let (mut order, mut sign, mut log) = (lu.P().arrays().0.to_vec(), T::one(), 0.0);
    for i in 0..order.len() {
        let pivot = lu.U()[(i, i)];
        if pivot.is_zero() {
            return (pivot, f64::NEG_INFINITY.into());
        }
        (sign, log) = (sign * pivot / <T as From<f64>>::from(pivot.abs()), log + pivot.abs().ln());
        while order[i] != i {
            let other = order[i];
            order.swap(i, other);
            sign = -sign;
        }
    }
    (sign, log.into())
}
