//! Work grows in proportion to the job. It is counted in ops and in the bytes that they ask for.

use tapeflow::{ForwardAccumulator, TensorArray};

use crate::prelude::*;

const WIDTH: usize = 64;

/// Checks that four times the `count` takes no more than five times the ops and the bytes.
#[track_caller]
fn assert_linear(what: &str, job: impl Fn(usize) -> Result<()>) -> Result<()> {
    let work = |count| {
        let (done, profile) = tf::profiler::profile(|| job(count));
        let add = |[calls, bytes]: [usize; 2], op: &tf::profiler::OpProfile| {
            [calls + op.calls, bytes + op.allocated_bytes]
        };
        done.map(|()| profile.ops().iter().fold([0, 0], add))
    };
    let (small, large) = (work(64)?, work(256)?);
    let is_linear = small.iter().zip(large).all(|(small, large)| large <= 5 * small);
    assert!(is_linear, "{what}: the ops and bytes grow from {small:?} to {large:?}");
    Ok(())
}

type Pick = fn(&Tensor, usize) -> Tensor;

/// Ways to take step `i` from a tensor of the shape `[2, steps, WIDTH]`.
const PICKS: [(&str, Pick); 6] = [
    ("an index", |x, i| x.slice(s![.., i])),
    ("a range", |x, i| tf::squeeze(x.slice(s![.., i..i + 1]), 1)),
    ("slice", |x, i| tf::reshape(tf::slice(x, [0, i, 0], [2, 1, WIDTH]), [2, WIDTH])),
    ("gather", |x, i| tf::gather(x, i, 1)),
    ("gather_nd", |x, i| tf::gather_nd(x, [[0, i], [1, i]])),
    ("rows", |x, i| tf::reshape(x, [-1, 2, WIDTH as i64]).slice(s![i])),
];

/// The gradient of half the squares of every step, which is `x`.
fn gradient_by_steps(x: &Tensor, pick: Pick) -> Tensor {
    let count = x.dims().unwrap()[1];
    d(|x| tf::add_n((0..count).map(|i| tf::nn::l2_loss(pick(x, i)))), x)
}

fn steps(count: usize) -> Tensor {
    tf::random::stateless_normal([2, count, WIDTH], [1, 2], 0, 1, DType::F32)
}

#[test]
fn taking_each_step_of_a_tensor_has_a_gradient_of_linear_cost() -> Result<()> {
    for (way, pick) in PICKS {
        let traced = tf::function(|x: Tensor| Ok(gradient_by_steps(&x, pick)));
        assert_is(gradient_by_steps(&steps(5), pick), steps(5));
        assert_is(traced.call(steps(5))?, steps(5));
        assert_linear(way, |count| gradient_by_steps(&steps(count), pick).check())?;
        assert_linear(way, |count| traced.call(steps(count)).map(drop))?;
    }
    Ok(())
}

#[test]
fn so_has_taking_each_step_of_one_view() -> Result<()> {
    let flat_and_back = |x: &Tensor| tf::reshape(tf::reshape(x, [-1]), x.dims().unwrap());
    for view in [flat_and_back, |x: &Tensor| tf::identity(x)] {
        let total = |x: &Tensor| {
            let (count, view) = (x.dims().unwrap()[1], view(x));
            tf::add_n((0..count).map(|i| tf::nn::l2_loss(view.slice(s![.., i]))))
        };
        assert_is(d(total, &steps(5)), steps(5));
        assert_linear("a view", |count| d(total, &steps(count)).check())?;
    }
    Ok(())
}

#[test]
fn so_has_taking_each_row_of_a_variable_in_any_precision() -> Result<()> {
    for dtype in [DType::F32, DType::BF16] {
        assert_linear("rows of a variable", |count| {
            let (w, tape) = (Variable::new(tf::ones([count, WIDTH], dtype))?, GradientTape::new());
            let rows = (0..count).map(|i| w.value().slice(s![i]) * i);
            assert_is(tape.gradient(tf::add_n(rows), &w)?.slice(s![7, 0]), 7);
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn so_has_a_traced_loop_that_takes_a_step_each_time() -> Result<()> {
    let total = |x: &Tensor| {
        let (start, count) = ((tf::constant(0), c(0)), x.dim(1).to_tensor(DType::I32));
        let step =
            |(i, sum): (Tensor, Tensor)| Ok((&i + 1, sum + tf::nn::l2_loss(tf::gather(x, i, 1))));
        tf::while_loop(start, |(i, _)| Ok(tf::less(i, &count)), step).unwrap().1
    };
    let gradient = tf::function(|x: Tensor| Ok(d(total, &x)));
    assert_is(gradient.call(steps(5))?, steps(5));
    assert_linear("a loop", |count| gradient.call(steps(count)).map(drop))
}

#[test]
fn so_has_a_step_that_is_taken_in_a_branch_of_a_loop_in_a_call() -> Result<()> {
    let total = tf::function(|x: Tensor| {
        let (start, count) = ((tf::constant(0), c(0)), x.dim(1).to_tensor(DType::I32));
        let step = |(i, sum): (Tensor, Tensor)| {
            let term = || Ok(tf::nn::l2_loss(tf::gather(&x, &i, 1)));
            Ok((&i + 1, sum + tf::cond(tf::greater_equal(&i, 0), term, || Ok(c(0)))?))
        };
        Ok(tf::while_loop(start, |(i, _)| Ok(tf::less(i, &count)), step)?.1)
    });
    let gradient = |count| d(|x| total.call(x).unwrap(), &steps(count));
    assert_is(gradient(5), steps(5));
    assert_linear("a branch", |count| gradient(count).check())
}

/// Writes `sin(x)` to every element but the first.
fn write_in_branch(i: &Tensor, rows: &TensorArray, x: &Tensor) -> Result<TensorArray> {
    let write = || Ok(rows.clone().write(i, tf::sin(x)));
    tf::cond(tf::greater(i, 0), write, || Ok(rows.clone()))
}

#[test]
fn a_tensor_array_that_a_branch_writes_has_linear_cost() -> Result<()> {
    let looped = |count: usize, start: TensorArray, x: &Tensor| {
        let step = |(i, rows): (Tensor, TensorArray)| Ok((&i + 1, write_in_branch(&i, &rows, x)?));
        let start = (tf::constant(0), start);
        tf::while_loop(start, |(i, _)| Ok(tf::less(i, count)), step).unwrap().1.stack()
    };
    let fixed = |count| TensorArray::new(DType::F32, count, [WIDTH]);
    type Fill<'a> = &'a (dyn Fn(usize, &Tensor) -> Tensor + Sync);
    let ways: [(&str, Fill); 3] = [
        ("a loop", &|count, x| looped(count, fixed(count), x)),
        ("growing", &|count, x| looped(count, TensorArray::growing(DType::F32, [WIDTH]), x)),
        ("unrolled", &|count, x| {
            let write = |rows, i| write_in_branch(&tf::constant(i), &rows, x).unwrap();
            (0..count).fold(fixed(count), write).stack()
        }),
    ];
    let x = tf::zeros([WIDTH], DType::F32);
    for (way, fill) in ways {
        assert_linear(way, |count| {
            tf::function(|x| Ok(fill(count, &x))).call(x.clone()).map(drop)
        })?;
        assert_linear(way, |count| {
            let gradient = |x: Tensor| Ok(d(|x| fill(count, x), &x));
            assert_is(tf::function(gradient).call(x.clone())?, tf::fill([WIDTH], count - 1));
            assert_is(gradient(x.clone())?, tf::fill([WIDTH], count - 1));
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn a_tangent_that_is_asked_for_at_each_step_has_linear_cost() -> Result<()> {
    assert_linear("the state", |count| {
        let (mut y, mut expected) = (tf::constant(0.5), (0.5f64, 1.0));
        let forward = ForwardAccumulator::new(&y, tf::constant(1.0))?;
        for _ in 0..count {
            (y, expected) = (tf::sin(&y), (expected.0.sin(), expected.1 * expected.0.cos()));
            assert_is(forward.jvp(&y)?, expected.1);
        }
        Ok(())
    })?;
    assert_linear("a function of the state", |count| {
        let (mut y, mut expected) = (tf::constant(0.5), (0.5f64, 1.0));
        let forward = ForwardAccumulator::new(&y, tf::constant(1.0))?;
        for _ in 0..count {
            (y, expected) = (tf::sin(&y), (expected.0.sin(), expected.1 * expected.0.cos()));
            assert_is(forward.jvp(tf::square(&y))?, 2.0 * expected.0 * expected.1);
        }
        Ok(())
    })
}

#[test]
fn einsum_avoids_a_huge_intermediate_whatever_the_order_of_its_operands() -> Result<()> {
    let (matrix, vector) = (|n| tf::ones([n, 2], DType::F32), |n| tf::ones([n], DType::F32));
    assert_linear("three", |n| {
        let y = tf::einsum("ik,jk,j->i", [matrix(n), matrix(n), vector(n)]);
        assert_is(y, vector(n) * 2 * n);
        Ok(())
    })?;
    assert_linear("four", |n| {
        let y = tf::einsum("i,j,ik,jk->", [vector(n), vector(n), matrix(n), matrix(n)]);
        assert_is(y, 2 * n * n);
        Ok(())
    })
}
