//! Factorisations, and what is solved by them. They are computed in double precision, for each
//! matrix of a batch, and need the feature `linalg`.

mod gradients;
#[cfg(feature = "linalg")]
mod kernel;
mod spectra;

use tapeflow_kernels::factor::Task;

use super::cast::{compose_in_full_precision, widen};
use super::matrices::sides;
use crate::engine::error::ensure;
use crate::engine::graph::Raw;
use crate::engine::op::{
    Backward, Batch, Gradients, Op, Primitive, Several, Upstream, apply_built_in,
    apply_built_in_many,
};
use crate::engine::tensor::{alike, sizes_agree};
use crate::*;

/// Which triangle of a matrix is read.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default)]
pub enum Triangle {
    /// That on and below the diagonal.
    #[default]
    Lower,
    /// That on and above it.
    Upper,
}

/// The lower triangular `l` with `l lᴴ = a`, where `a` is Hermitian and positive definite. Only its
/// lower triangle is read, and its gradient is Hermitian.
#[track_caller]
pub fn cholesky(a: impl IntoTensor) -> Tensor {
    let [result] = factor(Task::Cholesky, a.into_tensor());
    result
}

/// The `x` with `a x = b`. A singular `a` is an error. Batches broadcast.
///
/// ```
/// let x = tapeflow::linalg::solve([[0.0, 2.0], [4.0, 0.0]], [[6.0], [8.0]]);
/// assert_eq!(x.to_vec::<f64>()?, [2.0, 3.0]);
/// # Ok::<(), tapeflow::Error>(())
/// ```
#[track_caller]
pub fn solve(a: impl IntoTensor, b: impl IntoTensor) -> Tensor {
    solve_by(Task::Solve, alike(a, b))
}

/// As [`solve`], with `a` taken for zeros outside one triangle.
#[track_caller]
pub fn triangular_solve(a: impl IntoTensor, b: impl IntoTensor, triangle: Triangle) -> Tensor {
    solve_by(Task::SolveTriangular { is_lower: triangle == Triangle::Lower }, alike(a, b))
}

/// As [`solve`], given the [`cholesky`] factor of `a`.
#[track_caller]
pub fn cholesky_solve(factor: impl IntoTensor, b: impl IntoTensor) -> Tensor {
    compose_in_full_precision("CholeskySolve", alike(factor, b), |[factor, b]| {
        Ok(triangular_solve(
            linalg::adjoint(&factor),
            triangular_solve(factor, b, Triangle::Lower),
            Triangle::Upper,
        ))
    })
}

#[track_caller]
fn solve_by(task: Task, operands: [Tensor; 2]) -> Tensor {
    compose_in_full_precision(Factor(task).name(), operands, |[a, b]| {
        let own = [sides(&a)?, sides(&b)?];
        let [of_a, of_b] = [&a, &b].map(|x| {
            zeros(
                x.dynamic_shape().split_last_chunk::<2>().map_or(&[][..], |(batch, _)| batch),
                DType::Bool,
            )
        });
        let both = logical_or(of_a, of_b);
        let batch = both.check().map(|()| both.dynamic_shape())?;
        if !batch.is_empty() && a.shape()?.iter().rev().skip(2).all(|size| size == Some(1)) {
            // One matrix meets the columns of the whole batch, and is factored once.
            let [rows, cols] = own[1].clone();
            let columns = super::matmul::rows_of(linalg::matrix_transpose(b));
            let operands = [reshape(a, &own[0][..]), linalg::matrix_transpose(columns)];
            let columns = linalg::matrix_transpose(apply_built_in(Factor(task), operands));
            let shape = [&batch[..], &[cols, rows]].concat();
            return Ok(linalg::matrix_transpose(reshape(columns, &shape[..])));
        }
        let whole = |x, sides: &[Dim]| broadcast_to(x, &[&batch, sides].concat()[..]);
        Ok(apply_built_in(Factor(task), [whole(a, &own[0]), whole(b, &own[1])]))
    })
}

/// The inverse. A singular matrix is an error.
#[track_caller]
pub fn inv(a: impl IntoTensor) -> Tensor {
    compose_in_full_precision("MatrixInverse", [a.into_tensor()], |[a]| {
        Ok(solve(&a, linalg::diag(ones([sides(&a)?[0].clone()], a.dtype()))))
    })
}

/// The sign of the determinant, and the logarithm of its absolute value, which is real.
#[track_caller]
pub fn slogdet(a: impl IntoTensor) -> [Tensor; 2] {
    factor(Task::LogDeterminant, a.into_tensor())
}

/// The determinant. At a matrix that is singular, or nearly so, it has a first derivative only.
#[track_caller]
pub fn det(a: impl IntoTensor) -> Tensor {
    let [result] = factor(Task::Determinant, a.into_tensor());
    result
}

fn cofactors(a: Tensor) -> Tensor {
    apply_built_in(Factor(Task::Cofactors), a)
}

/// The [`cofactors`] of a matrix that is not singular.
fn cofactors_by_inverse(a: &Tensor) -> Tensor {
    linalg::matrix_transpose(inv(a)) * expand_dims(expand_dims(det(a), -1), -1)
}

/// The logarithm of the determinant of a Hermitian, positive definite matrix.
#[track_caller]
pub fn logdet(a: impl IntoTensor) -> Tensor {
    compose_in_full_precision("LogDet", [a.into_tensor()], |[a]| {
        Ok(reduce_sum(log(math::real(linalg::diag_part(cholesky(a)))), -1) * 2)
    })
}

/// The orthonormal `q` and the upper triangular `r` with `q r = a`. With `full_matrices`, `q` is
/// square, and a tall `a` then has no gradient.
#[track_caller]
pub fn qr(a: impl IntoTensor, full_matrices: bool) -> [Tensor; 2] {
    factor(Task::Qr { is_full: full_matrices }, a.into_tensor())
}

/// The singular values `s` from the largest, `u` and `v`, with `u diag(s) vᴴ = a`. With
/// `full_matrices`, `u` and `v` are square, and unless `a` is too they have no gradient.
///
/// The vectors of a repeated value are not unique, and nor are those of a zero. A gradient through
/// them is an error. The values, and the other vectors, still have theirs.
#[track_caller]
pub fn svd(a: impl IntoTensor, full_matrices: bool) -> [Tensor; 3] {
    factor(Task::Svd { is_full: full_matrices }, a.into_tensor())
}

/// The singular values of [`svd`], which take less time alone.
#[track_caller]
pub fn svdvals(a: impl IntoTensor) -> Tensor {
    let [result] = factor(Task::SingularValues, a.into_tensor());
    result
}

/// The eigenvalues of a Hermitian matrix from the smallest, which are real, and its eigenvectors as
/// columns. Only its lower triangle is read, and has a gradient. Repeated values are as in [`svd`].
#[track_caller]
pub fn eigh(a: impl IntoTensor) -> [Tensor; 2] {
    factor(Task::Eigen, a.into_tensor())
}

/// The eigenvalues of [`eigh`].
#[track_caller]
pub fn eigvalsh(a: impl IntoTensor) -> Tensor {
    let [values, _] = eigh(a);
    values
}

/// The eigenvalues of a complex matrix, from the smallest in magnitude, and its eigenvectors as
/// columns of length 1.
#[track_caller]
pub(crate) fn eig(a: Tensor) -> [Tensor; 2] {
    factor(Task::GeneralEigen, a)
}

/// One matrix that holds `u`, and below its diagonal `l`, whose own diagonal is ones. Also gives, as
/// floats, which row of `a` each row of `l u` is.
#[track_caller]
pub(crate) fn lu(a: Tensor) -> [Tensor; 2] {
    factor(Task::Lu, a)
}

/// Half precision is widened first, so that the gradient rule reads factors that were not rounded.
#[track_caller]
fn factor<const N: usize>(task: Task, a: Tensor) -> [Tensor; N] {
    let dtype = a.dtype();
    let parts = apply_built_in_many(Factor(task), widen(a));
    let parts = parts.map(|parts| std::array::from_fn(|index| parts[index].clone()));
    let parts = Tensor::all_or_failed([dtype; N], parts);
    if dtype.is_half() { parts.map(|part| cast(part, dtype)) } else { parts }
}

/// Takes a batch of matrices. A task that solves also takes right-hand sides, with the same batch
/// shape.
#[derive(Debug, PartialEq, Eq, Hash)]
struct Factor(Task);

impl Op for Factor {
    fn name(&self) -> &'static str {
        match self.0 {
            Task::Cholesky => "Cholesky",
            Task::Solve => "MatrixSolve",
            Task::SolveTriangular { .. } => "MatrixTriangularSolve",
            Task::LogDeterminant => "LogMatrixDeterminant",
            Task::Determinant => "MatrixDeterminant",
            Task::Cofactors => "Cofactors",
            Task::Qr { .. } => "Qr",
            Task::Svd { .. } | Task::SingularValues => "Svd",
            Task::Eigen => "SelfAdjointEigV2",
            Task::GeneralEigen => "Eig",
            Task::Lu => "Lu",
        }
    }

    fn infer(&self, inputs: &[Tensor]) -> Result<Several<TensorSpec>> {
        let (a, dtype) = (inputs[0].shape()?, inputs[0].dtype().require(DType::is_differentiable)?);
        ensure!(a.rank() >= 2, Shape, "a matrix has at least two axes");
        let (rows, cols) = (a.size(a.rank() - 2), a.size(a.rank() - 1));
        let may_be_oblong =
            matches!(self.0, Task::Qr { .. } | Task::Svd { .. } | Task::SingularValues);
        ensure!(may_be_oblong || sizes_agree(rows, cols), Shape, "the matrix is not square");
        let spec = |dtype, own: &[Option<usize>]| {
            TensorSpec::of(dtype, a.iter().take(a.rank() - 2).chain(own.iter().copied()).collect())
        };
        let least = rows.zip(cols).map(|(rows, cols)| rows.min(cols));
        let inner = |is_full: bool, size| if is_full { size } else { least };
        Ok(match self.0 {
            Task::Cholesky | Task::Cofactors => spec(dtype, &[rows, cols]).into(),
            Task::Determinant => spec(dtype, &[]).into(),
            Task::SingularValues => spec(dtype.real(), &[least]).into(),
            Task::Solve | Task::SolveTriangular { .. } => {
                spec(dtype, &[rows, None]).check_fit(inputs[1].spec()?, "the right-hand side")?;
                inputs[1].spec()?.clone().into()
            }
            Task::LogDeterminant => [spec(dtype, &[]), spec(dtype.real(), &[])].into(),
            Task::Qr { is_full } => [
                spec(dtype, &[rows, inner(is_full, rows)]),
                spec(dtype, &[inner(is_full, rows), cols]),
            ]
            .into(),
            Task::Svd { is_full } => [
                spec(dtype.real(), &[least]),
                spec(dtype, &[rows, inner(is_full, rows)]),
                spec(dtype, &[cols, inner(is_full, cols)]),
            ]
            .into(),
            Task::Lu => [spec(dtype, &[rows, cols]), spec(dtype.real(), &[rows])].into(),
            Task::GeneralEigen => {
                [spec(dtype.require(DType::is_complex)?, &[rows]), spec(dtype, &[rows, cols])]
                    .into()
            }
            Task::Eigen => [spec(dtype.real(), &[rows]), spec(dtype, &[rows, cols])].into(),
        })
    }

    #[cfg(feature = "linalg")]
    fn run(&self, inputs: &mut [Tensor], specs: &[TensorSpec]) -> Result<Several<Tensor>> {
        kernel::run(self.0, inputs, specs)
    }

    #[cfg(not(feature = "linalg"))]
    fn run(&self, _: &mut [Tensor], _: &[TensorSpec]) -> Result<Several<Tensor>> {
        Err(crate::engine::error::feature_is_off("linalg"))
    }

    fn gradient(&self, op: &Backward, dy: Upstream) -> Result<Gradients> {
        gradients::of(self.0, op, dy)
    }
}

impl Primitive for Factor {
    fn batch(&self, op: &Batch) -> Result<Several<Tensor>> {
        let [a, b] = op.inputs else { return op.leading(1) };
        if a.is_batched {
            return op.leading(2);
        }
        // This factors the shared matrix only once, where it can.
        Ok(solve_by(self.0, [a.tensor.clone(), b.tensor.clone()]).into())
    }

    fn export(&self, inputs: &[Tensor], outputs: &[TensorSpec]) -> Result<Several<Tensor>> {
        match self.0 {
            Task::Cofactors => return Ok(cofactors_by_inverse(&inputs[0]).into()),
            Task::SingularValues => return Ok(svd(&inputs[0], false)[0].clone().into()),
            _ => {}
        }
        let (dtype, raw) = (inputs[0].dtype(), Raw::of(self.name(), inputs.to_vec()));
        let raw = match self.0 {
            Task::SolveTriangular { is_lower } => raw.attr("lower", is_lower),
            Task::Qr { is_full } | Task::Svd { is_full } => raw.attr("full_matrices", is_full),
            Task::GeneralEigen => raw.attr("Tout", dtype),
            _ => raw,
        };
        // TensorFlow gives real results in the matrix's own dtype.
        let mut specs: Vec<_> =
            outputs.iter().map(|spec| TensorSpec::of(dtype, spec.shape.clone())).collect();
        if self.0 == Task::Lu {
            specs[1].dtype = DType::I32;
        }
        Ok(raw
            .gives(&specs)?
            .into_iter()
            .zip(outputs)
            .map(|(part, spec)| cast(part, spec.dtype))
            .collect())
    }
}
