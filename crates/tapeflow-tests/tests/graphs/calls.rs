//! A traced function under tapes and accumulators, and the gradients of traced loops.

use tapeflow::profiler::profile;
use tapeflow::{ForwardAccumulator, TensorSpec};

use crate::prelude::*;

#[test]
fn a_call_under_a_tape_is_compiled_forward_and_backward() -> Result<()> {
    let f = tf::function(|x: Tensor| Ok((0..10).fold(x, |x, _| x * 0.5 + 1)));
    let x = c([2, 2, 2]);
    let (slope, seen) = profile(|| d(|x| f.call(x).unwrap(), &x));
    assert_is(slope, [1.0 / 1024.0; 3]);
    let chains: usize = seen.ops().iter().filter(|op| op.name == "Chain").map(|op| op.calls).sum();
    assert!(chains == 2 && seen.ops().iter().all(|op| op.name != "Mul"), "{seen}");
    Ok(())
}

#[test]
fn one_result_of_a_call_has_a_gradient_for_another_that_it_was_computed_from() -> Result<()> {
    let w = v(3);
    let f = tf::function(|x: Tensor| {
        let hidden = x * &w;
        Ok((hidden.clone(), tf::square(hidden)))
    });
    let tape = GradientTape::new();
    let (hidden, y) = f.call(c(2))?;
    let (of_hidden, of_w) = tape.gradient(y + &hidden, (&hidden, &w))?;
    assert_is(of_hidden, 13);
    assert_is(of_w, 26);
    Ok(())
}

#[test]
fn a_call_connects_only_what_its_ops_do() -> Result<()> {
    let (used, stopped) = (v(3), v(5));
    let f = tf::function(|x: Tensor| Ok((&x * &used, x * tf::stop_gradient(&stopped))));
    let tape = GradientTape::persistent();
    let (first, second) = f.call(c(2))?;
    assert_some(tape.gradient(&first, tf::or_none([&used, &stopped]))?, [Some(2), None]);
    assert_some(tape.gradient(&second, tf::or_none([&used, &stopped]))?, [None, None]);
    // So a custom gradient does not take the second for a captured source.
    let y = tf::custom_gradient(c(2), |x| Ok((f.call(x)?.1, |dy: Tensor| Ok(dy))))?;
    assert_is(y, 10);
    Ok(())
}

#[test]
fn a_call_has_no_rule_run_for_a_value_that_depends_on_no_source() -> Result<()> {
    // The order has no gradient, and the second derivative must not ask for one.
    let f = tf::function(|(order, x): (Tensor, Tensor)| {
        tf::scan(|order, _: Tensor| Ok(order + 1), c([0]), order)
            .map(|orders| tf::math::polygamma(orders, x))
    });
    let second = |f: &dyn Fn(&Tensor) -> Tensor| d(|x| d(f, x), &c(1));
    assert_is(second(&|x| f.call((c(0), x)).unwrap()), tf::math::polygamma(c(3), c(1)));
    Ok(())
}

#[test]
fn an_accumulator_differentiates_a_gradient_that_went_through_a_branch_and_a_loop() -> Result<()> {
    let fourth = |x: Tensor| {
        let square = tf::cond(tf::greater(&x, 0), || Ok(&x * &x), || Ok(x.clone()))?;
        Ok(tf::scan(|y, _: Tensor| Ok(y * &square), c([0, 0]), c(1))?.slice(s![1]))
    };
    let call = tf::function(fourth);
    let curvature = |f: &dyn Fn(Tensor) -> Result<Tensor>, x: Tensor| {
        ForwardAccumulator::new(&x, c(1))?.jvp(d(|x| f(x.clone()).unwrap(), &x))
    };
    assert_is(curvature(&|x| call.call(x), c(2))?, 48);
    assert_is(tf::function(|x| curvature(&fourth, x)).call(c(2))?, 48);
    let symbolic =
        |x: Tensor| ForwardAccumulator::new(&x, c(1))?.jvp(tf::gradients(fourth(x.clone())?, &x)?);
    assert_is(tf::function(symbolic).call(c(2))?, 48);
    Ok(())
}

#[test]
fn an_inner_loop_may_run_another_number_of_times_in_each_iteration() -> Result<()> {
    // The sum over `n` of `x` to the power `n`.
    let series = |x: &Tensor, powers: &Tensor| {
        let power = |n: Tensor| {
            let step = |(i, y): (Tensor, Tensor)| Ok((i + 1, y * x));
            Ok(tf::while_loop(
                (tf::constant(0), tf::ones_like(x)),
                |(i, _)| Ok(tf::less(i, &n)),
                step,
            )?
            .1)
        };
        tf::reduce_sum(tf::map_fn(power, powers.clone()).unwrap(), 0)
    };
    let f =
        tf::function(|(x, powers): (Tensor, Tensor)| Ok(d(|x| d(|x| series(x, &powers), x), &x)));
    let f = f.input_signature([DType::F32, DType::I32].map(|dtype| TensorSpec::new(dtype, [-1])));
    assert_is(f.call((c([2, 1]), tf::constant([3, 0, 4, 1])))?, [12 + 48, 6 + 12]);
    Ok(())
}

/// `state` after `count` times `step`.
fn repeated<const N: usize>(
    count: i32,
    state: [Tensor; N],
    step: impl Fn([Tensor; N]) -> [Tensor; N],
) -> [Tensor; N] {
    let body = |(done, state): (Tensor, _)| Ok((done + 1, step(state)));
    tf::while_loop((tf::constant(0), state), |(done, _)| Ok(tf::less(done, count)), body).unwrap().1
}

#[test]
fn an_infinite_slope_towards_a_last_state_that_is_not_used_makes_no_nan() -> Result<()> {
    // Only the first root reaches `sum` in time. The third is that of 0.
    let sum = |x: &Tensor| {
        let step = |[sum, waiting, root, left]: [Tensor; 4]| {
            [sum + waiting, root, tf::sqrt(&left * x / 2), left - 1]
        };
        repeated(3, [c(0), c(0), c(0), x.clone()], step)[0].clone()
    };
    let slope = tf::function(|x: Tensor| Ok(d(sum, &x)));
    // The sum is `x / sqrt(2)`.
    assert_is(slope.call(c(2))?, 0.5f32.sqrt());
    assert_is(d(|x| tf::function(|x| Ok(sum(&x))).call(x).unwrap(), &c(2)), 0.5f32.sqrt());
    assert_is(tf::function(|x: Tensor| Ok(d(|x| d(sum, x), &x))).call(c(2))?, 0);
    Ok(())
}

#[test]
fn an_infinite_slope_from_a_first_state_that_is_constant_makes_no_nan() -> Result<()> {
    let slope = tf::function(|x: Tensor| {
        let forward = ForwardAccumulator::new(&x, c(1))?;
        forward.jvp(&repeated(2, [c(0)], |[y]| [tf::sqrt(y) + &x])[0])
    });
    assert_is(slope.call(c(4))?, 1.25);
    Ok(())
}

#[test]
fn a_weights_gradient_is_one_product_after_a_loop() -> Result<()> {
    let draw = |shape, seed| tf::random::stateless_normal(shape, [seed, 0], 0, 0.1, DType::F64);
    let (w, start) = (draw([100, 100], 1), draw([30, 100], 2));
    let slope = |w: Tensor| {
        let layer = |h, w: &Tensor| tf::tanh(tf::matmul(h, w));
        Ok(d(|w| repeated(5, [start.clone()], |[h]| [layer(layer(h, w), w)])[0].clone(), &w))
    };
    let (found, seen) = profile(|| tf::function(slope).call(&w));
    let products =
        seen.ops().iter().filter(|op| op.name.starts_with("MatMul") || op.name == "AddProduct");
    assert!(products.map(|op| op.calls).sum::<usize>() < 30, "{seen}");
    tf::debugging::assert_near(found?, slope(w)?, 1e-12, "the gradient")
}

#[test]
fn a_lookup_in_a_loop_keeps_its_gradient_row_sparse() -> Result<()> {
    let table = Variable::new(tf::ones([100, 2], DType::F32))?;
    let f = tf::function(|ids: Tensor| {
        let add = |sum: Tensor, id: Tensor| {
            tf::cond(
                tf::greater(&id, 0),
                || Ok(&sum + tf::gather(&table, &id, 0)),
                || Ok(sum.clone()),
            )
        };
        tf::scan(add, ids, c([0, 0]))
    });
    let tape = GradientTape::new();
    let gradient = tape.gradient(f.call(tf::constant([7, 0, 3]))?, &table)?;
    assert_eq!(gradient.indexed_slices()?.expect("it is row-sparse").indices.dims()?, [2]);
    assert_is(tf::gather(gradient, [0, 3, 7], 0), [[0, 0], [1, 1], [3, 3]]);
    Ok(())
}

#[test]
fn a_long_loop_adds_up_a_half_precision_gradient_in_full_precision() -> Result<()> {
    let one = tf::cast(c([1]), DType::BF16);
    let total = |w: &Tensor| {
        tf::scan(
            |_, x: Tensor| Ok(x * w),
            tf::tile(tf::expand_dims(&one, 0), [1024, 1]),
            one.clone(),
        )
    };
    assert_is(tf::function(|w: Tensor| Ok(d(|w| total(w).unwrap(), &w))).call(&one)?, [1024]);
    Ok(())
}

#[test]
fn a_tiny_loop_gives_what_the_ordinary_program_does() -> Result<()> {
    let w = tf::random::stateless_normal([4, 4], [1, 2], 0, 0.5, DType::F64);
    let step = |[a, b, i]: [Tensor; 3], row: Tensor| {
        let mixed = tf::matmul(tf::concat([a.slice(s![.., 2..]), b.slice(s![.., ..;2])], 1), &w);
        let centred = &mixed - tf::reduce_mean(&mixed, tf::keep_dims(1)) + tf::reduce_max(&row, ..);
        let scale = tf::cast(&i, DType::F64) * tf::reverse(row, 0) / 10;
        Ok([tf::select(tf::less(&centred, 0), tf::tanh(centred), b * scale), a, i + 1])
    };
    let f = tf::function(|x: Tensor| {
        let (tape, start) =
            (watching((&x, &w)), [x.slice(s![..2]), x.slice(s![2..4]), tf::constant(0)]);
        let [a, b, _] = tf::scan(step, x.clone(), start)?;
        Ok((tape.gradient(&a * b, [&x, &w])?, a))
    });
    let x = tf::random::stateless_normal([9, 4], [3, 4], 0, 1, DType::F64);
    let (found, expected) = (f.call(&x)?, tf::run_functions_eagerly(|| f.call(&x))?);
    let pairs = found.0.into_iter().zip(expected.0).chain([(found.1, expected.1)]);
    pairs.into_iter().try_for_each(|(a, b)| tf::debugging::assert_near(a, b, 1e-12, "the loop"))
}
