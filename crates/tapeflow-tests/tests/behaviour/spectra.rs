//! Gradients of decompositions at repeated values are right, or refused.

use tf::debugging::check_gradients;
use tf::linalg::{adjoint, diag, eigh, eigvalsh, svd, svdvals};
use tf::{ForwardAccumulator, constant, matmul};

use crate::prelude::*;

fn gradient(f: impl Fn(&Tensor) -> Tensor, a: &Tensor) -> Result<Tensor> {
    let tape = GradientTape::new();
    tape.watch(a);
    tape.gradient(f(a), a)
}

#[track_caller]
fn assert_refused(gradient: Result<Tensor>) {
    assert_fails(gradient, ErrorKind::InvalidArgument, "not unique");
}

fn polar_factor(a: &Tensor) -> Tensor {
    let [_, u, v] = svd(a, false);
    matmul(u, adjoint(v))
}

/// A symmetric matrix with these eigenvalues, and no axis for an eigenvector.
fn with_eigenvalues(values: [f64; 3]) -> Tensor {
    let [q, _] =
        tf::linalg::qr(tf::random::stateless_normal([3, 3], [1, 2], 0, 1, DType::F64), true);
    matmul(matmul(&q, diag(values)), adjoint(&q))
}

#[test]
fn the_polar_factor_is_refused_at_equal_singular_values_and_right_beside_them() -> Result<()> {
    let corner = |a: &Tensor| polar_factor(a).slice(s![0, 1]);
    assert_refused(gradient(corner, &tf::eye(2, DType::F64)));
    assert_refused(gradient(corner, &tf::eye(2, DType::F32)));
    assert_is(gradient(corner, &diag([0.999f32, 1.001]))?, [[0.0, 0.5], [-0.5, 0.0]]);
    let tall = constant([[2.0, 0.0], [0.0, 2.01], [0.0, 0.0]]);
    for a in [with_eigenvalues([2.0, 2.01, 5.0]), adjoint(&tall), tall] {
        check_gradients(|a| Ok(polar_factor(&a[0])), &[a], 1)?;
    }
    Ok(())
}

#[test]
fn repeated_values_are_refused_though_they_come_from_another_call() {
    let root = |a: &Tensor| {
        let [_, v] = eigh(a);
        matmul(&v * tf::sqrt(eigvalsh(a)), adjoint(&v)).slice(s![1, 0])
    };
    let rebuilt = |a: &Tensor| {
        let [_, u, v] = svd(a, false);
        matmul(u * svdvals(a), adjoint(v)).slice(s![1, 0])
    };
    assert_refused(gradient(root, &diag([2.0, 2.0, 5.0])));
    assert_refused(gradient(rebuilt, &diag([2.0, 2.0, 5.0])));
}

#[test]
fn small_values_that_only_rounding_keeps_apart_are_refused() -> Result<()> {
    let projector = |a: &Tensor| {
        let v = eigh(a)[1].slice(s![.., ..2]);
        matmul(&v, adjoint(&v)).slice(s![1, 0])
    };
    for values in [[0.0, 0.0, 1.0], [1.0, 1.0, 100.0]] {
        assert_refused(gradient(projector, &tf::cast(with_eigenvalues(values), DType::F32)));
    }
    // These are small, but apart. The first vector turns by an element over the gap.
    let slope = gradient(|a| eigh(a)[1].slice(s![1, 0]), &diag([1e-8f32, 2e-8, 1.0]))?;
    assert_is(tf::abs(slope.slice(s![1, 0])) * 1e-8, 1);
    Ok(())
}

#[test]
fn a_target_that_reads_only_the_values_has_its_gradient_where_they_repeat() -> Result<()> {
    let a = with_eigenvalues([2.0, 2.0, 5.0]);
    assert_is(gradient(|a| tf::square(svdvals(a)), &a)?, &a * 2);
    let squares = |a: &[Tensor]| Ok(tf::reduce_sum(tf::square(&eigh(&a[0])[0]), ..));
    check_gradients(squares, &[a], 1)
}

#[test]
fn the_vector_of_a_single_value_has_its_gradient_though_others_repeat() -> Result<()> {
    let projector = |vector: Tensor| matmul(&vector, adjoint(&vector));
    for values in [[2.0, 2.0, 5.0], [0.0, 0.0, 5.0]] {
        let a = [with_eigenvalues(values)];
        check_gradients(|a| Ok(projector(eigh(&a[0])[1].slice(s![.., 2..]))), &a, 1)?;
        let best_of_rank_one = |a: &[Tensor]| {
            let [s, u, v] = svd(&a[0], false);
            Ok(s.slice(s![0]) * matmul(u.slice(s![.., ..1]), adjoint(v.slice(s![.., ..1]))))
        };
        check_gradients(best_of_rank_one, &a, 1)?;
    }
    Ok(())
}

#[test]
fn a_function_of_a_matrix_is_refused_at_repeated_values() -> Result<()> {
    let root = |a: &Tensor| {
        let [values, v] = eigh(a);
        matmul(&v * tf::sqrt(values), adjoint(&v)).slice(s![1, 0])
    };
    let rebuilt = |a: &Tensor| {
        let [s, u, v] = svd(a, false);
        matmul(u * s, adjoint(v)).slice(s![1, 0])
    };
    for a in [with_eigenvalues([2.0, 2.0, 5.0]), diag([2.0f32, 2.0, 5.0]) + c([[0, 0, 0]])] {
        assert_refused(gradient(root, &a));
        assert_refused(gradient(rebuilt, &a));
        assert_refused(tf::function(|a: Tensor| gradient(root, &a)).call(a.clone()));
        assert_refused(ForwardAccumulator::new(&a, tf::ones_like(&a))?.jvp(root(&a)));
    }
    check_gradients(|a| Ok(root(&a[0]) + rebuilt(&a[0])), &[with_eigenvalues([2.0, 2.01, 5.0])], 2)
}

#[test]
fn one_vector_of_a_repeated_or_zero_value_is_refused() {
    let repeated = with_eigenvalues([2.0, 2.0, 5.0]);
    assert_refused(gradient(|a| eigh(a)[1].slice(s![0, 0]), &repeated));
    assert_refused(gradient(|a| svd(a, false)[1].slice(s![0, 2]), &repeated));
    let of_rank_one = constant([[1.0, 2.0], [2.0, 4.0], [3.0, 6.0]]);
    assert_refused(gradient(|a| svd(a, false)[1].slice(s![0, 1]), &of_rank_one));
}
