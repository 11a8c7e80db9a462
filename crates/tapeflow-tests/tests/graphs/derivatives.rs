//! Jacobians, forward mode, recomputation and overrides.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use tapeflow::op::{Backward, Gradients, Op, Several, Upstream};
use tapeflow::{Complex, ForwardAccumulator, TensorSpec, recompute_grad};

use crate::prelude::*;

/// What `f` gives eagerly, and traced for any size.
fn both_ways(f: impl Fn(Tensor) -> Result<Tensor> + Sync, x: Tensor) -> [Tensor; 2] {
    let any_size = [TensorSpec::new(x.dtype(), vec![-1; x.rank().unwrap()])];
    [f(x.clone()).unwrap(), tf::function(&f).input_signature(any_size).call(x).unwrap()]
}

#[track_caller]
fn assert_both(
    f: impl Fn(Tensor) -> Result<Tensor> + Sync,
    x: Tensor,
    expected: impl tf::IntoTensor + Copy,
) {
    both_ways(f, x).into_iter().for_each(|found| assert_is(found, expected));
}

#[test]
fn a_jacobian_has_the_targets_axes_before_the_sources() -> Result<()> {
    let jacobian = |x: Tensor| {
        let tape = GradientTape::new();
        tape.watch(&x);
        let [a, b] = [0, 1].map(|i| x.slice(s![i]));
        tape.jacobian(&tf::stack([&a * &b, a + &b, &b * &b], 0), &x)
    };
    assert_both(jacobian, c([1, 2]), [[2, 1], [1, 1], [0, 4]]);

    let (w, unused, tape) = (v([[1; 3]; 2]), v([1; 5]), GradientTape::persistent());
    let y = tf::matmul(c([[1; 2]; 4]), &w);
    let (of_w, none, zeros) =
        tape.jacobian(&y, (&w, tf::or_none(&unused), tf::or_zeros(&unused)))?;
    assert_eq!((of_w.dims()?, none.is_none()), (&[4, 3, 2, 3][..], true));
    assert_is(zeros, [[[0; 5]; 3]; 4]);
    assert_fails(tape.jacobian(&y, &unused), ErrorKind::Unconnected, "not read");
    assert_eq!(tape.jacobian(&y.slice(s![..0]), &w)?.dims()?, [0, 3, 2, 3]);
    Ok(())
}

#[test]
fn a_batch_jacobian_takes_the_rows_to_be_independent() {
    let of = |f: fn(&Tensor) -> Tensor| move |x: Tensor| watching(&x).batch_jacobian(&f(&x), &x);
    let x = c([[1, 2], [3, 4]]);
    assert_both(of(|x| x * x), x.clone(), [[[2, 0], [0, 4]], [[6, 0], [0, 8]]]);
    assert_both(of(|x| x * tf::reduce_sum(x, 0)), x.clone(), [[[8, 0], [0, 12]]; 2]);
    assert_fails(of(|x| tf::reduce_sum(x, 1))(x.clone()), ErrorKind::Shape, "[batch, ...]");
    assert_fails(of(|x| x.slice(s![..1]))(x), ErrorKind::Shape, "the same batch");
}

#[test]
fn hessians_and_their_products_agree_in_both_modes() {
    fn f(x: &Tensor) -> Tensor {
        tf::square(x.slice(s![0])) * x.slice(s![1]) + tf::pow(x.slice(s![1]), 3)
    }
    let (x, direction) = (c([1, 2]), c([1, 10]));
    assert_is(d(f, &x), [4, 13]);
    assert_both(|x| tf::hessian(|| Ok(f(&x)), &x), x.clone(), [[4, 2], [2, 12]]);
    assert_both(
        |x| tf::hessian(|| Ok(tf::reduce_sum(&x * 2, ..)), &x),
        x.clone(),
        [[0, 0], [0, 0]],
    );
    assert_both(|x| tf::hessian_vector_product(|| Ok(f(&x)), &x, &direction), x.clone(), [24, 122]);
    assert_both(|x| ForwardAccumulator::new(&x, &direction)?.jvp(d(f, &x)), x, [24, 122]);
}

#[test]
fn an_accumulator_gives_directional_derivatives() -> Result<()> {
    let (x, w) = (c([1, 2]), v(3));
    let forward = ForwardAccumulator::new((&x, &w), (c([1, 10]), c(100)))?;
    assert_is(forward.jvp(&x * &x)?, [2, 40]);
    assert_is(forward.jvp(tf::stop_gradient(&x) * &x)?, [1, 20]);
    let [of_product, of_primal] = forward.jvp([&x * &w, x.clone()])?;
    assert_is(of_product, [103, 230]);
    assert_is(of_primal, [1, 10]);

    assert_fails(forward.jvp(c(1)), ErrorKind::Unconnected, "primals");
    assert!(forward.jvp(tf::or_none(tf::floor(&x)))?.is_none());
    assert_is(forward.jvp(tf::or_zeros(c([5])))?, [0]);
    assert_fails(ForwardAccumulator::new([&x, &x], [&x, &x]), ErrorKind::InvalidArgument, "twice");
    assert_fails(ForwardAccumulator::new(&x, c([1, 2, 3])), ErrorKind::Shape, "f32[3]");

    let z = tf::constant(Complex::new(3f32, 4.0));
    assert_is(
        ForwardAccumulator::new(&z, tf::ones_like(&z))?.jvp(&z * &z)?,
        Complex::new(6.0, 8.0),
    );
    Ok(())
}

#[test]
fn the_tangent_of_a_flat_function_is_zero_as_its_gradient_is() -> Result<()> {
    let x = c([1.5, -2.0]);
    assert_is(d(|x| tf::sign(x), &x), [0, 0]);
    let forward = ForwardAccumulator::new(&x, c([1, 1]))?;
    assert_is(forward.jvp(tf::sign(&x))?, [0, 0]);
    assert_is(forward.jvp(tf::sign(&x) * 2 + 1)?, [0, 0]);
    assert_fails(forward.jvp(tf::sign(c(1))), ErrorKind::Unconnected, "primal");
    Ok(())
}

#[test]
fn a_tape_sees_how_a_tangent_is_computed_for_as_long_as_it_records() -> Result<()> {
    let (x, direction) = (c(2), c(5));
    let (early, forward) = (watching(&direction), ForwardAccumulator::new(&x, &direction)?);
    let square = &x * &x;
    assert_is(forward.jvp(&square)?, 20);

    let late = watching(&direction);
    let tangent = forward.jvp(square * &x)?;
    assert_is(early.gradient(&tangent, &direction)?, 12);
    assert_is(late.gradient(&tangent, &direction)?, 4);
    Ok(())
}

#[test]
fn an_accumulator_refuses_the_tangents_of_an_older_one() -> Result<()> {
    let x = c(2);
    let (older, newer) = (ForwardAccumulator::new(&x, c(1))?, ForwardAccumulator::new(&x, c(10))?);
    let cube = &x * &x * &x;
    let slope = older.jvp(&cube)?;

    assert_is(newer.jvp(&cube)?, 120);
    assert_fails(newer.jvp(slope + cube), ErrorKind::NoGradient, "in the other order");
    Ok(())
}

#[test]
fn accumulators_nest_with_each_other_with_tapes_and_with_calls() -> Result<()> {
    let (x, cube) = (c(2), tf::function(|x: Tensor| Ok(&x * &x * &x)));
    let (tape, outer, inner) =
        (watching(&x), ForwardAccumulator::new(&x, c(1))?, ForwardAccumulator::new(&x, c(1))?);
    let slope = inner.jvp(cube.call(x.clone())?)?;
    let curvature = outer.jvp(&slope)?;
    assert_is(tf::stack([&slope, &curvature, &tape.gradient(&curvature, &x)?], 0), [12, 12, 6]);
    Ok(())
}

#[test]
fn forward_mode_agrees_with_reverse_on_custom_and_recomputed_gradients() -> Result<()> {
    let x = c(2);
    let forward = ForwardAccumulator::new(&x, c(1))?;
    assert_is(
        forward.jvp(tf::custom_gradient(&x, |x| Ok((&x * &x, |dy: Tensor| Ok(dy * 7))))?)?,
        7,
    );
    assert_is(forward.jvp(recompute_grad(x.clone(), |x| Ok(&x * &x))?)?, 4);
    Ok(())
}

/// An identity that counts how often it runs.
#[derive(Debug)]
struct Counted(&'static AtomicUsize);

impl Op for Counted {
    fn name(&self) -> &'static str {
        "Counted"
    }

    fn infer(&self, inputs: &[Tensor]) -> Result<Several<TensorSpec>> {
        Ok(inputs[0].spec()?.clone().into())
    }

    fn run(&self, inputs: &mut [Tensor], _: &[TensorSpec]) -> Result<Several<Tensor>> {
        self.0.fetch_add(1, Relaxed);
        Ok(inputs[0].clone().into())
    }

    fn gradient(&self, _: &Backward, dy: Upstream) -> Result<Gradients> {
        Ok(dy.connected())
    }
}

#[test]
fn recomputation_runs_the_ops_again_for_the_same_gradients() {
    static RUNS: AtomicUsize = AtomicUsize::new(0);
    let w = v(2);
    assert_both(
        |x| {
            let tape = watching(&x);
            let y = recompute_grad(x.clone(), |x| Ok(tf::op::apply(Counted(&RUNS), &w * &x) * x))?;
            let (of_x, of_w) = tape.gradient(&y, (&x, &w))?;
            Ok(tf::stack([y, of_x, of_w], 0))
        },
        c(3),
        [18, 12, 9],
    );
    assert_eq!(RUNS.load(Relaxed), 2 * 2);
    let cube = |x: &Tensor| recompute_grad(x.clone(), |y| Ok(&y * &y * x)).unwrap();
    assert_both(|x| Ok(d(|x| d(cube, x), &x)), c(2), 12);
}

#[test]
fn recomputation_replays_the_same_random_numbers() {
    let difference = |x: Tensor| {
        let tape = watching(&x);
        let y = recompute_grad(x.clone(), |x| Ok(tf::nn::dropout(x, 0.5)))?;
        Ok(tape.gradient(&y, &x)? - y)
    };
    assert_both(difference, c([1; 32]), [0; 32]);
}

#[test]
fn recomputation_uses_the_values_first_read_and_repeats_no_assignment() {
    for is_in_a_branch in [false, true] {
        let (w, counter) = (v(2), v(0));
        let gradient = |x: Tensor| {
            let (tape, scale) = (watching(&x), |x: &Tensor| counter.assign_add(1).map(|()| &w * x));
            w.assign(2)?;
            let y = recompute_grad(x.clone(), |x| {
                if is_in_a_branch { tf::cond(true, || scale(&x), || Ok(c(0))) } else { scale(&x) }
            })?;
            w.assign(10)?;
            tape.gradient(y, &x)
        };
        assert_both(gradient, c(3), 2);
        assert_is(&counter, 2);
    }
}

#[test]
fn an_override_holds_for_the_ops_of_its_scope_alone() {
    let rounded = tf::function(|x: Tensor| Ok(tf::round(x)));
    let gradient = |x: Tensor| {
        let tape = watching(&x);
        let straight_through =
            |op: &Backward, dy: Upstream| Ok(Some(dy.first() * op.input(0)).into());
        let inside = tf::override_gradient("Round", straight_through, || rounded.call(x.clone()))?;
        tape.gradient(inside + rounded.call(x.clone())?, &x)
    };
    assert_both(gradient, c([2.5]), [2.5]);
    assert_fails(
        tf::override_gradient("Rund", |_, dy| Ok(dy.connected()), || rounded.call(c(1))),
        ErrorKind::NotFound,
        "Rund",
    );
}
