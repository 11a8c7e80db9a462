//! Each [`Task`], from the factorisations.

use num_complex::Complex;

use super::dense::Dense;
use super::scalar::{Scalar, largest, power_of_two_near};
use super::triangular::{self, Lu, Triangle};
use super::{householder, schur, spectra};
use crate::FlushDenormals;
use crate::factor::Task;

/// Why a task has no answer.
pub type Refusal = &'static str;

const SINGULAR: Refusal = "the matrix is singular";
const INDEFINITE: Refusal = "the matrix is not positive definite";
const DIVERGED: Refusal = "the iteration does not converge";

/// `f64` or `Complex<f64>`.
pub trait Field: Sized {
    /// Does `task` on the matrix `a`, which has `rows` rows, and on `b` if the task takes one.
    /// Neither `a` nor any of `outputs` is empty, and the outputs hold zeros.
    fn factor(
        task: Task,
        a: &[Self],
        rows: usize,
        b: &[Self],
        outputs: &mut [&mut [Self]],
    ) -> Result<(), Refusal>;
}

// These are not generic, so that the factorisations are compiled in this crate.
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
                // A matrix of tiny or huge elements has intermediate values among the denormals.
                let _exact = FlushDenormals::suspend();
                let [a, b] = [a, b].map(|x| Dense { values: x.to_vec(), rows, cols: x.len() / rows });
                factor(task, a, b, outputs)
            }
        }
    )*};
}

fields!(f64, Complex<f64>);

/// Writes `matrix` over the first rows of `out`.
fn store<T: Scalar>(matrix: &Dense<T>, out: &mut [T]) {
    out[..matrix.values.len()].copy_from_slice(&matrix.values);
}

fn require_pivots<T: Scalar>(triangle: &Dense<T>) -> Result<(), Refusal> {
    if triangle.diagonal().any(|pivot| pivot.is_zero()) { Err(SINGULAR) } else { Ok(()) }
}

/// Not inlined, so that no arithmetic moves out from under the guard of its caller.
#[inline(never)]
fn factor<T: Scalar>(
    task: Task,
    a: Dense<T>,
    mut b: Dense<T>,
    outputs: &mut [&mut [T]],
) -> Result<(), Refusal> {
    match task {
        Task::Cholesky => store(&triangular::cholesky(a).ok_or(INDEFINITE)?, outputs[0]),
        Task::Solve => {
            let lu = Lu::of(a);
            require_pivots(&lu.factors)?;
            store(&lu.solve(b), outputs[0]);
        }
        Task::SolveTriangular { is_lower } => {
            require_pivots(&a)?;
            triangular::solve(&a, if is_lower { Triangle::Lower } else { Triangle::Upper }, &mut b);
            store(&b, outputs[0]);
        }
        Task::LogDeterminant => {
            let (sign, log) = log_determinant(&Lu::of(a));
            (outputs[0][0], outputs[1][0]) = (sign, T::real(log));
        }
        Task::Determinant => outputs[0][0] = determinant(&Lu::of(a)),
        Task::Cofactors => store(&cofactors(a)?, outputs[0]),
        Task::Lu => {
            let (lu, rows) = (Lu::of(a), &mut *outputs[1]);
            require_pivots(&lu.factors)?;
            rows.iter_mut().enumerate().for_each(|(row, out)| *out = T::real(row as f64));
            lu.swaps.iter().for_each(|&(a, b)| rows.swap(a, b));
            store(&lu.factors, outputs[0]);
        }
        Task::GeneralEigen => {
            let a = Dense {
                values: bytemuck::cast_slice(&a.values).to_vec(),
                rows: a.rows,
                cols: a.cols,
            };
            let (values, vectors) = schur::eigen(a).ok_or(DIVERGED)?;
            outputs[0].copy_from_slice(bytemuck::cast_slice(&values));
            outputs[1].copy_from_slice(bytemuck::cast_slice(&vectors.values));
        }
        Task::Eigen => decompose(task, a.lower_triangle(), outputs)?,
        _ => decompose(task, a, outputs)?,
    }
    Ok(())
}

/// The tasks with orthonormal factors. Their methods square elements, so the matrix is scaled to a
/// size near 1, and the factor that is not orthonormal is scaled back.
fn decompose<T: Scalar>(task: Task, a: Dense<T>, outputs: &mut [&mut [T]]) -> Result<(), Refusal> {
    if !a.values.iter().all(|value| value.is_finite()) {
        outputs.iter_mut().for_each(|out| out.fill(T::real(f64::NAN)));
        return Ok(());
    }
    let size = power_of_two_near(largest(&a.values));
    let a = a.map(|value| value * size.recip());
    let values = match task {
        Task::Qr { is_full } => {
            let rank = a.rows.min(a.cols);
            let (l, reflections) = householder::triangularize(a.transposed());
            store(
                &reflections.undoing(if is_full { a.rows } else { rank }).transposed(),
                outputs[0],
            );
            store(&l.block(0..a.cols, 0..rank).transposed().map(|value| value * size), outputs[1]);
            return Ok(());
        }
        Task::Svd { is_full } => {
            let (values, [u, v]) = spectra::svd(a, is_full).ok_or(DIVERGED)?;
            store(&u, outputs[1]);
            store(&v, outputs[2]);
            values
        }
        Task::SingularValues => spectra::singular_values(a).ok_or(DIVERGED)?,
        _ => {
            let (values, vectors) = spectra::eigen(&a).ok_or(DIVERGED)?;
            store(&vectors, outputs[1]);
            values
        }
    };
    outputs[0].iter_mut().zip(values).for_each(|(out, value)| *out = T::real(value * size));
    Ok(())
}

/// The sign, and the logarithm of the absolute value.
fn log_determinant<T: Scalar>(lu: &Lu<T>) -> (T, f64) {
    let (mut sign, mut log) =
        (if lu.swaps.len().is_multiple_of(2) { T::ONE } else { -T::ONE }, 0.0);
    for pivot in lu.factors.diagonal() {
        if pivot.is_zero() {
            return (pivot, f64::NEG_INFINITY);
        }
        (sign, log) = (sign * (pivot / pivot.abs()), log + pivot.abs().ln());
    }
    (sign, log)
}

fn determinant<T: Scalar>(lu: &Lu<T>) -> T {
    let (sign, log) = log_determinant(lu);
    sign * log.exp()
}

fn cofactors<T: Scalar>(a: Dense<T>) -> Result<Dense<T>, Refusal> {
    let (side, lu) = (a.rows, Lu::of(a.clone()));
    let whole = determinant(&lu);
    if !whole.is_zero() {
        return Ok(lu.solve(Dense::identity(side, side)).transposed().map(|value| value * whole));
    }
    // The cofactors of a product are the product of the factors' cofactors.
    let [mut s, mut u, mut v] = [1, side, side].map(|rows| Dense::<T>::zeros(rows, side));
    decompose(Task::Svd { is_full: false }, a, &mut [&mut s.values, &mut u.values, &mut v.values])?;
    let phase = determinant(&Lu::of(u.clone())) * determinant(&Lu::of(v.clone())).conj();
    let mut scaled = v.transposed();
    for j in 0..side {
        let of_others = (0..side).filter(|&k| k != j).fold(phase, |product, k| product * s[0][k]);
        scaled[j].iter_mut().for_each(|value| *value *= of_others);
    }
    Ok(Dense::product(u.map(T::conj).whole(), &scaled))
}
