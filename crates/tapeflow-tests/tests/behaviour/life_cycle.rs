//! Starting, pausing, stopping and nesting tapes.

use crate::prelude::*;

#[test]
fn a_persistent_tape_answers_again_and_accumulates_nothing() -> Result<()> {
    let (x, tape) = (v(3), GradientTape::persistent());
    let y = &x * &x;
    let z = &y * &y;
    for (target, expected) in [(&z, 108), (&y, 6), (&z, 108)] {
        assert_is(tape.gradient(target, &x)?, expected);
    }
    Ok(())
}

#[test]
fn work_in_a_gap_is_constant() -> Result<()> {
    let (x, tape) = (v(3), GradientTape::new());
    let y = &x * &x;
    let (pause, second_pause) = (tape.stop_recording(), tape.stop_recording());
    drop(pause);
    let k = &y * &x;
    drop(second_pause);
    assert_is(tape.gradient(y * &x + k, &x)?, 27);
    Ok(())
}

#[test]
fn tapes_nest_to_any_depth() {
    fn nth(order: usize, f: fn(&Tensor) -> Tensor, x: &Tensor) -> Tensor {
        if order == 0 { f(x) } else { d(|x| nth(order - 1, f, x), x) }
    }
    let (fourth_power, two): (fn(&Tensor) -> Tensor, _) = (|x| x * x * x * x, c(2));
    for (order, expected) in (1..).zip([32, 48, 48, 24]) {
        assert_is(nth(order, fourth_power, &two), expected);
    }
    assert!(try_d(|x| nth(4, fourth_power, x), &two).is_none());
    assert_is(nth(3, |x| tf::tanh(x), &tf::constant(0.5)), -0.565_209_288_259_770_7);
    assert!(try_d(|x| d(|x| x * 3, x), &two).is_none());
    assert_is(nth(2, |x| tf::nn::relu(x), &two), 0);
}

#[test]
fn an_outer_tape_must_record_and_watch_to_see_a_backward_pass() -> Result<()> {
    let x = c(2);
    let (stopped, blind, inner) = (watching(&x), GradientTape::new(), watching(&x));
    let y = &x * &x * &x;
    stopped.stop();
    let slope = inner.gradient(&y, &x)?;
    assert_is(&slope, 12);
    assert_fails(stopped.gradient(&slope, &x), ErrorKind::Unconnected, "did not record");
    assert_fails(blind.gradient(&slope, &x), ErrorKind::Unconnected, "not watched");
    Ok(())
}

#[test]
fn nested_tapes_do_not_confuse_their_variables() {
    assert_is(d(|x| x * d(|y| x + y, &c(1)), &c(1)), 1);
    assert_is(d(|x| x * d(|y| x * y, &c(2)), &c(1)), 2);
}

#[test]
fn a_gradient_can_be_part_of_a_loss() -> Result<()> {
    let (w, tape) = (v([3, 4]), GradientTape::persistent());
    let penalty = tf::square(tf::norm(d(|x| &w * x, &c([1, 1])), ..) - 1);
    assert_is(&penalty, 16);
    assert_is(tape.gradient(&penalty, &w)?, [4.8, 6.4]);

    let w = v(1);
    let stepped = &w - 0.1 * tape.gradient(tf::pow(&w, 3), &w)?;
    assert_is(&stepped, 0.7);
    assert_is(tape.gradient(tf::square(stepped), &w)?, 0.560_000_06);
    Ok(())
}

#[test]
fn a_persistent_tape_records_its_own_backward_pass_until_stopped() -> Result<()> {
    let (x, tape) = (v(2), GradientTape::persistent());
    let y = &x * &x * &x;
    let slope = tape.gradient(&y, &x)?;
    tape.stop();
    assert_is(&slope, 12);
    assert_is(tape.gradient(&slope, &x)?, 12);
    assert!(tape.gradient(tape.gradient(&y, &x)?, tf::or_none(&x))?.is_none());
    Ok(())
}

#[test]
fn tapes_stop_in_any_order() -> Result<()> {
    let (x, p, q) = (v(3), GradientTape::new(), GradientTape::new());
    let y = &x * &x;
    p.stop();
    let z = y * &x;
    q.stop();
    assert!(p.gradient(&z, tf::or_none(&x))?.is_none());
    assert_is(q.gradient(&z, &x)?, 27);
    Ok(())
}

#[test]
fn a_failed_op_leaves_the_tape_usable() -> Result<()> {
    let (x, tape) = (v(3), GradientTape::persistent());
    let p = &x * &x;
    let failed = tf::matmul(&p, &p);
    assert_fails(tape.gradient(&failed, tf::or_none(&x)), ErrorKind::Shape, "MatMul");
    assert_fails(tape.gradient(&p, tf::or_zeros(&failed)), ErrorKind::Shape, "MatMul");
    assert_is(tape.gradient(&p * &x, &x)?, 27);
    tape.watch(&failed);
    assert_fails(tape.gradient(&p, &x), ErrorKind::Shape, "MatMul");
    Ok(())
}

#[test]
fn pausing_affects_one_tape() -> Result<()> {
    let (x, outer, inner) = (v(3), GradientTape::new(), GradientTape::new());
    let pause = inner.stop_recording();
    let k = &x * &x;
    drop(pause);
    let y = k * &x;
    assert_is(inner.gradient(&y, &x)?, 9);
    assert_is(outer.gradient(&y, &x)?, 27);
    Ok(())
}

#[test]
fn a_reset_forgets_ops_and_watches_and_goes_on_recording() -> Result<()> {
    let (x, k) = (v(3), c(2));
    let tape = watching(&k);
    let y = &x * &x;
    tape.reset();
    assert!(tape.watched_variables().is_empty());
    assert_some(
        <[_; 2]>::from(tape.gradient(y + &x * &k, tf::or_none((&x, &k)))?),
        [Some(2), None],
    );
    Ok(())
}

#[test]
fn stop_gradient_blocks_every_order() {
    use tf::stop_gradient;
    assert_is(d(|x| x * stop_gradient(x), &c(3)), 3);
    assert!(try_d(|x| stop_gradient(x), &c(3)).is_none());
    assert_is(d(|x| d(|x| x * x * stop_gradient(x), x), &c(3)), 6);
    assert_is(d(|x| x + stop_gradient(tf::round(x) - x), &c(2.4)), 1);
}

#[test]
fn an_op_that_owns_its_input_does_not_overwrite_what_a_tape_needs() -> Result<()> {
    let (x, tape) = (v([0.5; 1000]), GradientTape::new());
    let y = tf::sin(tf::exp(&x * 2) + 1) * 3;
    assert_is(
        tape.gradient(y, &x)? / 16,
        [6.0 * (1f32.exp() + 1.0).cos() * 1f32.exp() / 16.0; 1000],
    );
    assert_is(&x, [0.5; 1000]);
    Ok(())
}
