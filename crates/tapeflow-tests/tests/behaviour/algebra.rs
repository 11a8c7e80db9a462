//! Factorisations and transforms, held to their definitions for every dtype and many shapes.

use tf::linalg::*;
use tf::{Complex, matmul};

use crate::prelude::*;

const DTYPES: [DType; 4] = [DType::F32, DType::F64, DType::Complex64, DType::Complex128];
/// The largest are past the sizes at which blocked algorithms begin.
const SHAPES: [[usize; 2]; 8] = [[1, 1], [4, 4], [5, 3], [3, 5], [0, 3], [0, 0], [70, 70], [90, 9]];

/// Calls `check` on a batch of two random matrices of each dtype and shape.
fn for_matrices(only_squares: bool, check: impl Fn(&Tensor) -> Result<()>) -> Result<()> {
    let shapes = SHAPES.into_iter().filter(|[rows, cols]| !only_squares || rows == cols);
    shapes.flat_map(|shape| DTYPES.map(|dtype| (shape, dtype))).try_for_each(|([m, n], dtype)| {
        let part = |seed| tf::random::stateless_normal([2, m, n], [seed, m], 0, 0.6, DType::F64);
        check(&tf::cast(tf::complex(part(1), part(2)), dtype))
    })
}

#[track_caller]
fn assert_near(found: Tensor, expected: &Tensor) -> Result<()> {
    let is_single = matches!(found.dtype(), DType::F32 | DType::Complex64);
    let (tolerance, what) = (if is_single { 1e-3 } else { 1e-10 }, format!("{}", found.spec()?));
    let error = tf::abs(found - expected) / (tf::abs(expected) + 1);
    tf::debugging::assert_near(error, 0, tolerance, &what)
}

#[track_caller]
fn assert_orthonormal(columns: &Tensor) -> Result<()> {
    assert_near(matmul(adjoint(columns), columns), &tf::eye(columns.dims()?[2], columns.dtype()))
}

/// The first columns of `vectors`, each times one of `values`.
fn scaled(vectors: &Tensor, values: &Tensor) -> Tensor {
    let first = tf::slice(vectors, [0, 0, 0], [(-1).into(), (-1).into(), values.dim(1)]);
    first * tf::cast(tf::expand_dims(values, 1), vectors.dtype())
}

#[test]
fn an_inverse_undoes_its_matrix() -> Result<()> {
    for_matrices(true, |a| assert_near(matmul(a, inv(a)), &tf::eye(a.dims()?[1], a.dtype())))?;
    assert_is(inv([[Complex::new(0.9, 0.9)]]), [[Complex::new(5.0 / 9.0, -5.0 / 9.0)]]);
    Ok(())
}

#[test]
fn cholesky_factors_a_definite_matrix_and_gives_its_determinant() -> Result<()> {
    for_matrices(true, |root| {
        let a = matmul(root, adjoint(root)) + tf::eye(root.dims()?[1], root.dtype());
        let (factor, [_, log]) = (cholesky(&a), slogdet(&a));
        assert_near(matmul(band_part(&factor, -1, 0), adjoint(&factor)), &a)?;
        assert_near(matmul(&a, cholesky_solve(factor, root)), root)?;
        assert_near(logdet(&a), &log)
    })
}

#[test]
fn qr_gives_an_orthonormal_and_a_triangular_factor() -> Result<()> {
    for_matrices(false, |a| {
        [false, true].map(|is_full| qr(a, is_full)).iter().try_for_each(|[q, r]| {
            assert_orthonormal(q).and(assert_near(matmul(q, band_part(r, 0, -1)), a))
        })
    })
}

#[test]
fn singular_vectors_are_orthonormal_and_rebuild_the_matrix() -> Result<()> {
    for_matrices(false, |a| {
        [false, true].map(|is_full| svd(a, is_full)).iter().try_for_each(|[s, u, v]| {
            assert_near(tf::sort(tf::abs(s), -1, tf::Direction::Descending), s)?;
            assert_orthonormal(u).and(assert_orthonormal(v))?;
            assert_near(matmul(scaled(u, s), adjoint(scaled(v, &tf::ones_like(s)))), a)
        })
    })
}

#[test]
fn eigenvectors_are_only_scaled_by_their_matrix() -> Result<()> {
    for_matrices(true, |half| {
        let a = half + adjoint(half);
        let [values, vectors] = eigh(&a);
        assert_orthonormal(&vectors)?;
        assert_near(matmul(a, &vectors), &scaled(&vectors, &values))
    })
}

#[test]
fn a_matrix_with_no_answer_is_an_error() {
    assert_fails(inv(c([[1, 2], [2, 4]])).check(), ErrorKind::InvalidArgument, "singular");
    assert_fails(cholesky(c([[1, 2], [2, 1]])).check(), ErrorKind::InvalidArgument, "definite");
    assert_fails(det(c([[1, 2]])).check(), ErrorKind::Shape, "not square");
    assert_is(det(c([[[1, 2], [2, 4]], [[0, 2], [3, 0]]])), [0, -6]);
}

#[test]
fn a_fourier_transform_is_the_product_with_the_roots_of_unity() -> Result<()> {
    for len in [1, 2, 13, 16, 90] {
        let x = tf::random::stateless_normal([3, len], [len, 0], 0, 1, DType::F64);
        let steps = tf::cast(tf::range(0, len, 1), DType::Complex128);
        let turn = Complex::new(0.0, -std::f64::consts::TAU / f64::from(len));
        let whole = tf::cast(&x, DType::Complex128);
        let expected = matmul(&whole, tf::exp(tf::expand_dims(&steps, 1) * &steps * turn));
        assert_near(tf::signal::fft(&whole), &expected)?;
        assert_near(tf::signal::ifft(&expected), &whole)?;
        let half = expected.slice(s![.., ..len / 2 + 1]);
        assert_near(tf::signal::rfft(&x, [len]), &half)?;
        assert_near(tf::signal::irfft(half, [len]), &x)?;
    }
    Ok(())
}

#[test]
fn decompositions_do_not_depend_on_the_scale() -> Result<()> {
    let half = tf::random::stateless_normal([1, 130, 130], [1, 2], 0, 1, DType::F64);
    let a = adjoint(&half) + half;
    for scale in [1e-200, 1e-14, 1e10, 1e160] {
        let ([values, vectors], [s, u, v]) = (eigh(&a * scale), svd(&a * scale, false));
        assert_near(matmul(&a, &vectors), &scaled(&vectors, &(values / scale)))?;
        assert_near(svdvals(&a * scale) / scale, &(&s / scale))?;
        assert_near(matmul(scaled(&u, &(s / scale)), adjoint(v)), &a)?;
    }
    Ok(())
}

#[test]
fn qr_keeps_the_small_pivot_of_a_nearly_dependent_column() -> Result<()> {
    let a =
        tf::pad([[[1.0, 1.0, 0.0], [0.0, 1e-13, 2.0], [0.0, 0.0, 3.0]]], [[0, 0], [0, 99], [0, 0]]);
    for a in [a.clone(), tf::cast(a, DType::Complex128) * Complex::new(0.6, 0.8)] {
        for [q, r] in [false, true].map(|is_full| qr(&a, is_full)) {
            assert_near(tf::abs(diag_part(&r)) / [1.0, 1e-13, 3.0], &tf::constant(1.0))?;
            assert_orthonormal(&q).and(assert_near(matmul(q, r), &a))?;
        }
    }
    assert_is(&qr([[f64::NAN, 2.0], [4.0, 5.0]], false)[0], [[f64::NAN; 2]; 2]);
    Ok(())
}

#[test]
fn the_gradient_of_a_singular_matrixs_determinant_is_its_cofactors() {
    assert_is(d(|a| det(a), &c([[1, 2], [2, 4]])), [[4, -2], [-2, 1]]);
    let (i, one) = (Complex::new(0.0, 1.0), Complex::new(1.0, 0.0));
    let slope = d(|a| det(a), &tf::constant([[one, i], [i * 2.0, one * -2.0]]));
    assert_is(slope, [[one * -2.0, i * 2.0], [i, one]]);
}

#[test]
fn the_second_derivative_of_a_determinant_is_right_or_refused() {
    let second = |a: &Tensor| {
        let tape = watching(a);
        tape.gradient(d(|a| det(a), a).slice(s![0, 0]), a)
    };
    let singular = tf::constant([[0.1, 0.2, 0.3], [0.4, 0.5, 0.6], [0.7, 0.8, 0.9]]);
    for a in [tf::cast(&singular, DType::F32), singular.clone()] {
        assert_fails(second(&a), ErrorKind::InvalidArgument, "singular");
    }
    let near = tf::cast(singular + tf::linalg::diag([1e-5, 0.0, 0.0]), DType::F32);
    assert_is(second(&near).unwrap(), [[0.0, 0.0, 0.0], [0.0, 0.9, -0.8], [0.0, -0.6, 0.5]]);
    assert_is(second(&c([[1e-9, 0.0], [0.0, 1.0]])).unwrap(), [[0, 0], [0, 1]]);
}

#[test]
fn a_matrix_near_the_ends_of_the_range_keeps_its_digits() -> Result<()> {
    let root = tf::random::stateless_normal([20, 20], [3, 4], 0, 1, DType::F64);
    let identity = tf::eye(20, DType::F64);
    let a = matmul(&root, matrix_transpose(&root)) + &identity;
    let factor = cholesky(&a * 1e-302) * 1e151;
    assert_near(matmul(&factor, matrix_transpose(&factor)), &a)?;
    assert_near(matmul(inv(&a * 1e302) * 1e302, &a), &identity)
}

#[test]
fn the_inverse_of_a_complex_infinity_is_zero() -> Result<()> {
    let infinity = tf::constant([[Complex::new(f64::INFINITY, 0.0)]]);
    assert_eq!(inv(infinity).scalar::<Complex<f64>>()?, Complex::new(0.0, 0.0));
    Ok(())
}
