//! Products, diagonals, factorisations and Fourier transforms.

use super::super::call::Call;
use super::entry::table;
use crate::engine::error::ensure;
use crate::engine::ops::elementwise::conjugate;
use crate::engine::ops::factor::{eig, lu};
use crate::linalg::*;
use crate::math::divide_no_nan;
use crate::signal::*;
use crate::*;

table! {
    OPS;
    MatMul -> product: |c| {
        let (a, b) = (c.input(0), c.input(1));
        ensure!(
            a.rank()? == 2 && b.rank()? == 2,
            Shape,
            "expected two matrices, found {} and {}",
            a.spec()?,
            b.spec()?
        );
        let options = MatMulOptions::default().transpose_a(c.flag("transpose_a")?);
        matmul_with(a, b, options.transpose_b(c.flag("transpose_b")?))
    };
    BatchMatMul | BatchMatMulV2 | BatchMatMulV3 -> output: |c| batched_product(c)?;
    Einsum -> output: |c| einsum(&c.attr::<String>("equation")?, c.inputs_from(0));
    Cross -> product: |c| c.input(0).shape()?.merge(c.input(1).shape()?).map(|_| c.binary(cross))?;

    MatrixBandPart -> band: |c| band_part(c.input(0), c.input(1), c.input(2));
    MatrixDiag -> output: |c| c.unary(diag);
    MatrixDiagPart -> diagonal: |c| c.unary(diag_part);
    MatrixSetDiag -> output: |c| c.binary(set_diag);
    MatrixDiagV2 | MatrixDiagV3 -> output: |c| {
        let mut options = diagonals(c, 1, Some(4))?;
        options.sides =
            [c.size(2)?, c.size(3)?].map(|side| (side.known() != Some(-1)).then_some(side));
        diag_with(c.input(0), options)
    };
    MatrixDiagPartV2 | MatrixDiagPartV3 -> diagonal: |c| {
        diag_part_with(c.input(0), diagonals(c, 1, Some(2))?)
    };
    MatrixSetDiagV2 | MatrixSetDiagV3 -> output: |c| {
        set_diag_with(c.input(0), c.input(1), diagonals(c, 2, None)?)
    };
    Diag -> output: |c| {
        let shape = c.input(0).dynamic_shape();
        reshape(diag(reshape(c.input(0), [-1])), &[&shape[..], &shape].concat()[..])
    };
    DiagPart -> diagonal: |c| {
        let shape = c.input(0).dynamic_shape();
        let half = &shape[..shape.len() / 2];
        let side: Dim = crate::engine::ops::dims::product(half);
        reshape(diag_part(reshape(c.input(0), [side.clone(), side])), half)
    };

    Cholesky -> output: |c| c.unary(cholesky);
    MatrixInverse -> output: |c| inv(matrix(c)?);
    MatrixSolve -> output: |c| solve(matrix(c)?, c.input(1));
    MatrixTriangularSolve -> output: |c| {
        let is_lower = c.attr_or::<bool>("lower", true)? != c.flag("adjoint")?;
        triangular_solve(
            matrix(c)?,
            c.input(1),
            if is_lower { Triangle::Lower } else { Triangle::Upper },
        )
    };
    MatrixDeterminant -> output: |c| c.unary(det);
    LogMatrixDeterminant -> (sign, log_abs_determinant): |c| of_own_dtype(c, slogdet(c.input(0)));
    Qr -> (q, r): |c| qr(c.input(0), c.flag("full_matrices")?);
    Svd -> (s, u, v): |c| match c.attr_or("compute_uv", true)? {
        true => with_vectors(c, true, svd(c.input(0), c.flag("full_matrices")?)),
        false => with_vectors(c, false, [c.unary(svdvals), c.input(0), c.input(0)]),
    };
    SelfAdjointEigV2 -> (e, v): |c| {
        with_vectors(c, c.attr_or("compute_v", true)?, eigh(c.input(0)))
    };
    Eig -> (e, v): |c| {
        let [values, vectors] = eig(cast(c.input(0), c.attr("Tout")?));
        let none = zeros([0], values.dtype());
        [values, if c.attr_or("compute_v", true)? { vectors } else { none }]
    };
    Lu -> (lu, p): |c| {
        let [factors, rows] = lu(c.input(0));
        [factors, cast(stop_gradient(rows), c.attr_or("output_idx_type", DType::I32)?)]
    };
    MatrixSolveLs -> output: |c| least_squares(c)?;

    FFT -> output: |c| c.unary(fft);
    FFT2D -> output: |c| c.unary(fft2d);
    FFT3D -> output: |c| c.unary(fft3d);
    IFFT -> output: |c| c.unary(ifft);
    IFFT2D -> output: |c| c.unary(ifft2d);
    IFFT3D -> output: |c| c.unary(ifft3d);
    RFFT -> output: |c| rfft(c.input(0), c.sizes(1)?);
    RFFT2D -> output: |c| rfft2d(c.input(0), c.sizes(1)?);
    RFFT3D -> output: |c| rfft3d(c.input(0), c.sizes(1)?);
    IRFFT -> output: |c| irfft(c.input(0), c.sizes(1)?);
    IRFFT2D -> output: |c| irfft2d(c.input(0), c.sizes(1)?);
    IRFFT3D -> output: |c| irfft3d(c.input(0), c.sizes(1)?);
}

fn batched_product(c: &Call) -> Result<Tensor> {
    let (flip_a, flip_b, dtype) =
        (c.flag("adj_x")?, c.flag("adj_y")?, c.optional::<DType>("Tout")?);
    let operand = |index, is_adjoint| {
        let x = dtype.map_or(c.input(index), |dtype| cast(c.input(index), dtype));
        if is_adjoint { conjugate(x) } else { x }
    };
    Ok(matmul_with(
        operand(0, flip_a),
        operand(1, flip_b),
        MatMulOptions::default().transpose_a(flip_a).transpose_b(flip_b),
    ))
}

/// The fast way solves the regularised normal equations. The other has no regulariser, and gives the
/// least solution whatever the matrix's rank.
fn least_squares(c: &Call) -> Result<Tensor> {
    let [a, b, penalty] = c.inputs();
    let (dtype, rows, columns) = (a.dtype(), a.dim(-2), a.dim(-1));
    if !c.attr_or("fast", true)? {
        let [s, u, v] = svd(a, false);
        let epsilon = if s.dtype() == DType::F64 { f64::EPSILON } else { f32::EPSILON.into() };
        let least = reduce_max(&s, keep_dims(-1)) * s.dim(-1).to_tensor(s.dtype()) * epsilon;
        let inverse = divide_no_nan(1, select(greater(&s, least), &s, 0));
        return Ok(matmul(v, expand_dims(cast(inverse, dtype), -1) * matmul(adjoint(u), b)));
    }
    let solved = |gram: Tensor, b| {
        let ridge = diag(fill([gram.dim(-1)], cast(stop_gradient(&penalty), dtype)));
        cholesky_solve(cholesky(gram + ridge), b)
    };
    let tall = || Ok(solved(matmul(adjoint(&a), &a), matmul(adjoint(&a), &b)));
    let wide = || Ok(matmul(adjoint(&a), solved(matmul(&a, adjoint(&a)), b.clone())));
    match rows.known().zip(columns.known()) {
        Some((rows, columns)) => {
            if rows >= columns {
                tall()
            } else {
                wide()
            }
        }
        None => cond(greater_equal(rows, columns), tall, wide),
    }
}

/// The diagonals that input `k` names, with the padding that another may hold.
fn diagonals(c: &Call, k: usize, padding: Option<usize>) -> Result<DiagOptions> {
    let mut options = match c.ints(k)?[..] {
        [only] => DiagOptions::default().k(only..=only),
        [low, high] => DiagOptions::default().k(low..=high),
        ref other => return Err(c.refuse("k", other)),
    };
    let default = if c.node.op.ends_with("V2") { "LEFT_LEFT" } else { "RIGHT_LEFT" };
    options.pads_start = match &*c.attr_or::<String>("align", default)? {
        "LEFT_LEFT" => [false, false],
        "LEFT_RIGHT" => [false, true],
        "RIGHT_LEFT" => [true, false],
        "RIGHT_RIGHT" => [true, true],
        other => return Err(c.refuse("align", other)),
    };
    options.padding = padding.map(|index| stop_gradient(c.input(index)));
    Ok(options)
}

/// The first input, or its adjoint if an attribute says so.
fn matrix(c: &Call) -> Result<Tensor> {
    Ok(if c.flag("adjoint")? { adjoint(c.input(0)) } else { c.input(0) })
}

/// TensorFlow gives even real results in the matrix's dtype.
fn of_own_dtype<const N: usize>(c: &Call, results: [Tensor; N]) -> [Tensor; N] {
    results.map(|result| cast(result, c.input(0).dtype()))
}

fn with_vectors<const N: usize>(
    c: &Call,
    has_vectors: bool,
    mut results: [Tensor; N],
) -> [Tensor; N] {
    if !has_vectors {
        results[1..].fill(zeros([0], c.input(0).dtype()));
    }
    of_own_dtype(c, results)
}
