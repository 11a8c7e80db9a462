//! The gradients of the factorisations. `g` before a name is the gradient of that.

use tapeflow_kernels::factor::Task;

use super::spectra::{eigen, svd};
use super::{Triangle, cofactors, cofactors_by_inverse, inv, solve, triangular_solve};
use crate::engine::autodiff::pull_back;
use crate::engine::error::ensure;
use crate::engine::op::{Backward, Gradients, Upstream};
use crate::engine::ops::cast::in_double_precision;
use crate::engine::ops::elementwise::conjugate;
use crate::engine::ops::require::require;
use crate::linalg::{adjoint, band_part, diag, diag_part, matmul, matrix_transpose};
use crate::math::{abs, conj, greater, imag, logical_not, real};
use crate::{DType, Dim, Result, Tensor, cast, complex, concat, expand_dims, minimum, split_sizes};

pub(super) fn of(task: Task, op: &Backward, dy: Upstream) -> Result<Gradients> {
    let (a, outputs) = (op.input(0), |index| op.output(index));
    let is_square =
        |a: &Tensor| a.dim(-2).known().is_some() && a.dim(-2).known() == a.dim(-1).known();
    let ga = match task {
        Task::Cholesky => cholesky(outputs(0), dy.first()),
        Task::Solve => return Ok(solved(solve(adjoint(a), dy.first()), outputs(0), |ga| ga)),
        Task::SolveTriangular { is_lower } => {
            let (other, kept) =
                if is_lower { (Triangle::Upper, [-1, 0]) } else { (Triangle::Lower, [0, -1]) };
            let gb = triangular_solve(adjoint(a), dy.first(), other);
            return Ok(solved(gb, outputs(0), |ga| band_part(ga, kept[0], kept[1])));
        }
        Task::LogDeterminant => {
            let [gsign, glog] = dy.all().try_into().expect("there are two outputs");
            let g = if a.dtype().is_complex() {
                complex(glog, imag(gsign * conj(outputs(0))))
            } else {
                glog
            };
            adjoint(inv(a)) * expand_dims(expand_dims(g, -1), -1)
        }
        Task::Determinant => conjugate(cofactors(a)) * expand_dims(expand_dims(dy.first(), -1), -1),
        Task::Cofactors => {
            return pull_back([a], dy.connected(), |a| Ok(vec![regular_cofactors(&a[0])]));
        }
        Task::SingularValues => {
            let [s, u, v] = super::svd(&a, false);
            svd(s, u, v, &[Some(dy.first()), None, None])
        }
        Task::Qr { is_full } => {
            let is_wide =
                a.dim(-2).known().zip(a.dim(-1).known()).is_some_and(|(rows, cols)| rows <= cols);
            ensure!(
                !is_full || is_wide,
                NoGradient,
                "the full factors of a tall matrix are not unique"
            );
            qr(a, [outputs(0), outputs(1)], dy.all().try_into().expect("there are two outputs"))
        }
        Task::Svd { is_full } => {
            let g = dy.connected();
            let has_vectors = g[1].is_some() || g[2].is_some();
            ensure!(
                !is_full || !has_vectors || is_square(&a),
                NoGradient,
                "the full factors of an oblong matrix are not unique"
            );
            let s = outputs(0);
            let [u, v] = [1, 2].map(|index| leading_columns(outputs(index), s.dim(-1)).0);
            svd(s, u, v, &g)
        }
        Task::GeneralEigen => general_eigen(
            [outputs(0), outputs(1)],
            dy.all().try_into().expect("there are two outputs"),
        ),
        Task::Lu => lu(outputs(0), outputs(1), dy.first())?,
        Task::Eigen => band_part(folded(eigen(outputs(0), outputs(1), &dy.connected())), -1, 0),
    };
    Ok(Some(ga).into())
}

/// It holds for what does not depend on the phases of the vectors, which are arbitrary.
fn general_eigen([values, vectors]: [Tensor; 2], [gvalues, gvectors]: [Tensor; 2]) -> Tensor {
    let (back, gaps) = (adjoint(&vectors), expand_dims(&values, -2) - expand_dims(&values, -1));
    let along = matmul(&back, gvectors);
    let of_lengths =
        matmul(&back, vectors) * expand_dims(cast(real(diag_part(&along)), values.dtype()), -2);
    let inner = diag(gvalues) + crate::math::divide_no_nan(along - of_lengths, conj(gaps));
    solve(&back, matmul(inner, &back))
}

fn lu(factors: Tensor, rows: Tensor, g: Tensor) -> Result<Tensor> {
    let below = |x: &Tensor| x - band_part(x, 0, -1);
    let l = crate::linalg::set_diag(below(&factors), crate::ones_like(diag_part(&factors)));
    let u = band_part(factors, 0, -1);
    let inner = below(&matmul(adjoint(&l), below(&g)))
        + band_part(matmul(band_part(g, 0, -1), adjoint(&u)), 0, -1);
    let left = triangular_solve(adjoint(l), inner, Triangle::Upper);
    let permuted = adjoint(triangular_solve(u, adjoint(left), Triangle::Upper));
    let places = crate::argsort(crate::stop_gradient(&rows), -1, crate::Direction::Ascending);
    Ok(crate::gather_with(
        permuted,
        places,
        crate::GatherOptions::default().batch_dims(rows.rank()? - 1),
    ))
}

fn solved(gb: Tensor, x: Tensor, keep: impl FnOnce(Tensor) -> Tensor) -> Gradients {
    [Some(keep(-matmul(&gb, adjoint(x)))), Some(gb)].into()
}

fn leading_columns(x: Tensor, count: Dim) -> (Tensor, Tensor) {
    let mut parts = split_sizes(&x, [count.clone(), x.dim(-1) - count], -1);
    (parts.remove(0), parts.remove(0))
}

/// `x + xᴴ` with the diagonal counted once, which is then its real part.
fn folded(x: Tensor) -> Tensor {
    let diagonal = cast(real(diag_part(&x)), x.dtype());
    adjoint(&x) + x - diag(diagonal)
}

fn cholesky(l: Tensor, gl: Tensor) -> Tensor {
    let middle = folded(band_part(matmul(adjoint(&l), gl), -1, 0)) / 2;
    let undo = |x| triangular_solve(adjoint(&l), x, Triangle::Upper);
    undo(adjoint(undo(middle)))
}

/// The columns of a wide matrix after its leading square only add to the gradient of `q`.
fn qr(a: Tensor, [q, r]: [Tensor; 2], [gq, gr]: [Tensor; 2]) -> Tensor {
    let rank = match a.dim(-2).known().zip(a.dim(-1).known()) {
        Some((rows, cols)) => Dim::from(rows.min(cols)),
        None => minimum(a.dim(-2).to_tensor(DType::I64), a.dim(-1).to_tensor(DType::I64)).into(),
    };
    let [(_, rest), (r, _), (gr, grest)] = [a, r, gr].map(|x| leading_columns(x, rank.clone()));
    let gq = gq + matmul(rest, adjoint(&grest));
    let middle = folded(band_part(matmul(gr, adjoint(&r)) - matmul(adjoint(&q), &gq), 0, -1));
    let square = adjoint(triangular_solve(r, adjoint(matmul(&q, middle) + gq), Triangle::Upper));
    concat([square, matmul(q, grest)], -1)
}

/// The cofactors, by a formula that can be differentiated. Its derivative loses digits with the
/// square of the condition number, so a matrix that would keep too few is refused.
fn regular_cofactors(a: &Tensor) -> Tensor {
    const MAX_CONDITION: f64 = 1e6;
    in_double_precision(a.clone(), |a| {
        // Unlike a product of norms, this does not change with the scale of a row or a column.
        let condition = abs(&a * matrix_transpose(inv(&a)));
        let is_regular = logical_not(greater(condition, MAX_CONDITION));
        let complaint = "the determinant of a nearly singular matrix has a first derivative only";
        // The check is attached to the matrix. The derivative does not read the cofactors, so a
        // check on those would never run.
        cofactors_by_inverse(&require(a, is_regular, complaint))
    })
}
