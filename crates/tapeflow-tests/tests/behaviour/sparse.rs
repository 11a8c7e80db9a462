//! Row-sparse gradients.

use crate::prelude::*;

fn gradient(f: impl Fn(&Tensor) -> Tensor) -> Tensor {
    d(f, &c([[1, 2], [3, 4], [5, 6]]))
}

fn is_sparse(x: &Tensor) -> bool {
    x.indexed_slices().unwrap().is_some()
}

#[test]
fn gathering_rows_gives_a_sparse_gradient_with_its_duplicates() -> Result<()> {
    let (table, tape) = (v([[1, 2], [3, 4], [5, 6]]), GradientTape::new());
    let gradient = tape.gradient(tf::gather(&table, [2, 0, 2], 0), &table)?;
    let slices = gradient.indexed_slices()?.unwrap();
    assert_is(slices.indices, [2, 0, 2]);
    assert_is(slices.values, [[1, 1]; 3]);
    assert_is(gradient, [[1, 1], [0, 0], [2, 2]]);
    for index in [3, -1] {
        assert_fails(tf::gather(&table, [index], 0).check(), ErrorKind::OutOfRange, "not in 0..3");
    }
    Ok(())
}

#[test]
fn a_sum_is_sparse_only_if_every_term_is() {
    let rows = |x: &Tensor, indices: &[i32]| tf::reduce_sum(tf::gather(x, indices, 0), ..);
    for (gradient, sparse, expected) in [
        (
            gradient(|x| rows(x, &[2, 0, 2]) + rows(x, &[0]) + rows(x, &[])),
            true,
            [[2, 2], [0, 0], [2, 2]],
        ),
        (
            gradient(|x| rows(x, &[2, 0, 2]) + tf::reduce_sum(x, ..)),
            false,
            [[2, 2], [1, 1], [3, 3]],
        ),
        (gradient(|x| rows(&(x * 2), &[2, 0, 2])), false, [[2, 2], [0, 0], [4, 4]]),
        (gradient(|x| tf::gather(x, [1, 1], 1)), false, [[0, 2]; 3]),
    ] {
        assert_eq!(is_sparse(&gradient), sparse);
        assert_is(gradient, expected);
    }
}

#[test]
fn adding_sparse_tensors_leaves_the_terms_as_they_were() {
    let one = gradient(|x| tf::gather(x, [1], 0));
    assert_is(&one, [[0, 0], [1, 1], [0, 0]]);
    assert_is(tf::add_n([tf::add_n([&one, &one]), one.clone()]), [[0, 0], [3, 3], [0, 0]]);
    assert_is(one.indexed_slices().unwrap().unwrap().indices, [1]);
}

#[test]
fn a_sparse_gradient_is_differentiable() {
    let slope = |x: &Tensor| d(|x| tf::pow(tf::gather(x, [2, 0, 2], 0), 3), x);
    assert_is(slope(&c([1, 2, 3])), [3, 0, 54]);
    assert_is(d(slope, &c([1, 2, 3])), [6, 0, 36]);
}

#[test]
fn reuse_does_not_multiply_the_rows() -> Result<()> {
    for (dtype, doublings) in [(DType::F64, 100), (DType::BF16, 30)] {
        let doubled =
            |x: &Tensor| tf::gather((0..doublings).fold(x.clone(), |h, _| &h + &h), [0], 0);
        let gradient = d(doubled, &tf::ones([3], dtype));
        assert!(gradient.indexed_slices()?.unwrap().indices.dims()?[0] <= 64);
        assert_is(gradient, [2f64.powi(doublings), 0.0, 0.0]);
    }
    Ok(())
}
