//! Mapping a function over rows. The table of primitives checks each op's rule.

use std::cell::Cell;

use tapeflow::profiler::{Profile, profile};
use tapeflow::{TensorSpec, map_fn, vectorized_map};

use crate::prelude::*;

/// 1, 2, 3 and so on.
fn counting(count: usize) -> Tensor {
    tf::cast(tf::range(0, count, 1) + 1, DType::F32)
}

fn calls(profile: &Profile, op: &str) -> usize {
    profile.ops().iter().filter(|own| own.name == op).map(|own| own.calls).sum()
}

#[test]
fn an_op_runs_once_for_all_rows_eagerly_and_traced() -> Result<()> {
    type Map = fn(&dyn Fn(Tensor) -> Result<Tensor>, Tensor) -> Result<Tensor>;
    let (x, w) = (tf::ones([500, 1, 3], DType::F32), tf::ones([3, 2], DType::F32));
    let layer = |row: Tensor| Ok(tf::matmul(row, &w));
    // `map_fn` first tries the function on four rows, and then checks its trace on those.
    let maps: [(Map, usize); 2] = [(|f, x| vectorized_map(f, x), 1), (|f, x| map_fn(f, x), 9)];
    for (map, eager_calls) in maps {
        let (y, eager) = profile(|| map(&layer, x.clone()));
        assert_is(y?, tf::fill([500, 1, 2], 3));
        assert_eq!(calls(&eager, "MatMul"), eager_calls);

        let (y, traced) = profile(|| tf::function(|x| map(&layer, x)).call(&x));
        assert_is(y?, tf::fill([500, 1, 2], 3));
        assert_eq!(calls(&traced, "MatMul"), 1);
    }
    Ok(())
}

#[test]
fn maps_nest() -> Result<()> {
    let (a, b) = (counting(3), counting(4) * 10);
    let table = vectorized_map(|a: Tensor| vectorized_map(|b: Tensor| Ok(&a - b), b.clone()), a)?;
    assert_is(table, [[-9, -19, -29, -39], [-8, -18, -28, -38], [-7, -17, -27, -37]]);
    Ok(())
}

#[test]
fn rows_that_take_different_paths_take_turns_and_the_profile_says_so() -> Result<()> {
    let root = |x: Tensor| tf::cond(tf::greater(&x, 0), || Ok(tf::sqrt(&x)), || Ok(-&x));
    let x = c([4.0, -1.0, 0.25]);
    let tape = watching(&x);
    let (y, seen) = profile(|| vectorized_map(root, x.clone()));
    assert_is(y.as_ref().unwrap(), [2.0, 1.0, 0.5]);
    // The root of -1 is never taken, so no NaN reaches the gradient.
    assert_is(tape.gradient(y?, &x)?, [0.25, -1.0, 1.0]);
    assert!(seen.unbatched().any(|reason| reason.contains("different paths")), "{seen}");

    let halvings = |x: Tensor| {
        let step = |(x, count): (Tensor, Tensor)| Ok((x / 2, count + 1));
        Ok(tf::while_loop((x, c(0)), |(x, _)| Ok(tf::greater(x, 1)), step)?.1)
    };
    assert_is(vectorized_map(halvings, c([1, 8, 3]))?, [0, 3, 2]);
    Ok(())
}

#[test]
fn a_loop_that_all_rows_run_alike_is_batched() -> Result<()> {
    let powers = |x: Tensor| tf::scan(|product, _: Tensor| Ok(product * &x), c([0; 3]), c(1));
    let (y, seen) = profile(|| vectorized_map(powers, c([2, 3])));
    assert_is(y?, [[2, 4, 8], [3, 9, 27]]);
    assert_eq!((calls(&seen, "While"), seen.unbatched().count()), (1, 0));
    Ok(())
}

#[test]
fn values_whose_shapes_differ_between_rows_are_computed_row_by_row() -> Result<()> {
    let positive_mean =
        |row: Tensor| Ok(tf::reduce_mean(tf::boolean_mask(&row, tf::greater(&row, 0), 0), ..));
    assert_is(vectorized_map(positive_mean, c([[1, -5, 3], [-1, 7, -1]]))?, [2, 7]);
    let ragged = |row: Tensor| Ok(tf::boolean_mask(&row, tf::greater(&row, 0), 0));
    assert_fails(vectorized_map(ragged, c([[1, 3], [-1, 7]])), ErrorKind::Shape, "differ");
    Ok(())
}

#[test]
fn each_row_draws_its_own_numbers_and_its_gradient_uses_them() -> Result<()> {
    let x = tf::ones([200, 50], DType::F32);
    let tape = watching(&x);
    let y = vectorized_map(|row: Tensor| Ok(tf::nn::dropout(row, 0.5)), x.clone())?;
    assert_is(tape.gradient(&y, &x)?, &y);
    // With one draw for all rows, each column would have a mean of 0 or 2.
    tf::debugging::assert_near(tf::reduce_mean(y, 0), 1, 0.4, "the columns' means")
}

#[test]
fn rows_change_a_variable_in_order() -> Result<()> {
    let w = v(0);
    let step = |x: Tensor| {
        w.assign(&w * 2)?;
        w.assign_add(x).map(|()| w.value())
    };
    let (y, seen) = profile(|| vectorized_map(step, counting(3)));
    assert_is(y?, [1, 4, 11]);
    assert!(seen.unbatched().any(|reason| reason.contains("effects")), "{seen}");
    Ok(())
}

#[test]
fn a_custom_gradient_is_applied_to_each_row() -> Result<()> {
    let (x, w) = (c([[3.0, 4.0], [0.3, 0.4]]), c([1, 1]));
    let clipped = |row: Tensor| {
        let own =
            tf::custom_gradient(&w, |w| Ok((w, |dy: Tensor| Ok(tf::clip_by_norm(dy, 1, ..)))))?;
        Ok(own * row)
    };
    let tape = watching(&w);
    // The rule is not linear, so clipping the sum would give another result.
    assert_is(tape.gradient(vectorized_map(clipped, x)?, &w)?, [0.9, 1.2]);
    Ok(())
}

#[test]
fn an_eager_map_calls_a_function_that_reads_values_or_keeps_state_on_every_row() -> Result<()> {
    let reads = |x: Tensor| Ok(if x.scalar::<f32>().unwrap() > 10.0 { -x } else { x });
    assert_is(tf::reduce_sum(map_fn(reads, counting(20))?, ..), 55 - 155);

    // The first row gives 0 for any count.
    let (count, x) = (Cell::new(0), counting(20) - 1);
    let counts = |x: Tensor| Ok(x * count.replace(count.get() + 1));
    assert_is(map_fn(counts, x.clone())?, tf::square(&x));

    // No trace of these two could succeed, and none must use up a count.
    let owns = |x: Tensor| Ok(x + &Variable::new(count.replace(count.get() + 1) as f32)?);
    assert_is(map_fn(owns, x.clone())?, &x * 2 + 20);
    let measures = |x: Tensor| {
        let chosen = tf::boolean_mask(counting(30), tf::less_equal(counting(30), x), 0);
        Ok(c(chosen.dims().unwrap()[0] as f64))
    };
    assert_is(map_fn(measures, x.clone())?, &x);

    let w = c(2);
    let tape = watching(&w);
    assert_is(map_fn(|row: Tensor| tape.gradient(row * &w, &w), x.clone())?, x);
    Ok(())
}

#[test]
fn many_wide_rows_go_in_chunks_with_the_same_values_and_gradients() -> Result<()> {
    // Each row makes 4 MB on the way, so 11 rows go in three chunks of which one is short.
    let wide = |x: Tensor| Ok(tf::reduce_mean(tf::square(tf::fill([1 << 20], x)), ..));
    let both = |x: Tensor| {
        let tape = watching(&x);
        let y = vectorized_map(wide, x.clone())?;
        Ok([tape.gradient(&y, &x)?, y])
    };
    let any_count = tf::function(both).input_signature([TensorSpec::new(DType::F32, [-1])]);
    for [slope, y] in [both(counting(11))?, any_count.call(counting(11))?] {
        assert_is(y, tf::square(counting(11)));
        assert_is(slope, counting(11) * 2);
    }
    assert_eq!(any_count.call(counting(0))?[1].dims()?, [0]);
    Ok(())
}

#[test]
fn a_custom_gradient_is_applied_to_no_row_that_fills_up_a_chunk() -> Result<()> {
    let wide = |x: Tensor| {
        let own = tf::custom_gradient(x, |x| Ok((x, |dy: Tensor| Ok(dy + 1))))?;
        Ok(tf::reduce_mean(tf::fill([1 << 20], own), ..))
    };
    let slope = |x: Tensor| Ok(d(|x| vectorized_map(wide, x.clone()).unwrap(), &x));
    let any_count = tf::function(slope).input_signature([TensorSpec::new(DType::F32, [-1])]);
    assert_is(slope(counting(11))?, [2; 11]);
    assert_is(any_count.call(counting(11))?, [2; 11]);
    Ok(())
}

#[test]
fn a_tall_jacobian_has_the_dtype_and_the_range_of_its_source() -> Result<()> {
    let x = c([1e-5]);
    let tape = watching(&x);
    let y = tf::cast(tf::tile(&x * 1e5, [3]), DType::F16);
    let jacobian = tape.jacobian(&y, &x)?;
    assert_eq!(jacobian.to_vec::<f32>()?, [1e5; 3]);
    Ok(())
}

#[test]
fn a_jacobian_takes_one_pass_whichever_side_is_longer() -> Result<()> {
    let (p, t) = (c([2, 0]), counting(300) / 300);
    let tape = watching((&p, &t));
    let y = p.slice(s![0]) * tf::exp(p.slice(s![1]) * &t);
    let total = tf::stack([tf::reduce_sum(&y, ..), tf::reduce_sum(&t * &t, ..)], 0);
    tape.stop();

    let (tall, seen) = profile(|| tape.jacobian(&y, &p));
    assert_is(tall?, tf::stack([tf::ones_like(&t), &t * 2], 1));
    assert!(seen.ops().iter().map(|op| op.allocated_bytes).sum::<usize>() < 300 * 300, "{seen}");
    let (wide, seen) = profile(|| tape.jacobian(&total, &t));
    assert_is(wide?, tf::stack([tf::zeros_like(&t), &t * 2], 0));
    assert!(seen.ops().iter().map(|op| op.allocated_bytes).sum::<usize>() < 300 * 300, "{seen}");
    Ok(())
}

#[test]
fn the_gradients_of_a_batchs_losses_take_no_memory_for_each_pair_of_examples() -> Result<()> {
    let x = tf::random::stateless_normal([400, 3], [1, 2], 0, 1, DType::F32);
    let (w, tape) = (Variable::new(tf::ones([3, 2], DType::F32))?, GradientTape::new());
    let y = tf::matmul(&x, &w);
    let (found, seen) = profile(|| tape.jacobian(&tf::reduce_sum(tf::square(&y), 1), &w));
    assert_is(found?, tf::expand_dims(x, 2) * tf::expand_dims(y * 2, 1));
    assert!(seen.ops().iter().map(|op| op.allocated_bytes).sum::<usize>() < 400 * 400, "{seen}");
    Ok(())
}

#[test]
fn a_jacobian_goes_backwards_through_a_rule_that_is_not_linear_or_reads_values() -> Result<()> {
    let x = c([2]);
    let tape = watching(&x);
    let capped = |dy: Tensor| Ok(c([dy.scalar::<f32>().unwrap().min(5.0)]));
    let y = tf::custom_gradient(&x, |x| Ok((x, capped)))? * counting(9);
    assert_is(tape.jacobian(&y, &x)?, tf::expand_dims(tf::minimum(counting(9), 5), 1));
    Ok(())
}
