//! Which tensors and variables a tape follows.

use crate::prelude::*;

#[test]
fn a_constant_has_a_gradient_only_once_it_is_watched() -> Result<()> {
    let (x, tape) = (c(3), GradientTape::persistent());
    assert_fails(tape.gradient(&x * &x, &x), ErrorKind::Unconnected, "not watched");
    assert!(tape.gradient(&x * &x, tf::or_none(&x))?.is_none());
    tape.watch(&x);
    assert_is(tape.gradient(&x * &x, &x)?, 6);
    Ok(())
}

#[test]
fn reading_watches_only_a_trainable_variable() -> Result<()> {
    let (a, frozen) = (v(3), Variable::builder(2f32).trainable(false).build()?);
    let (tape, both) = (GradientTape::persistent(), [&a, &frozen]);
    assert_some(tape.gradient(&a * &a * &frozen, tf::or_none(both))?, [Some(12), None]);
    tape.watch(&frozen);
    assert_some(tape.gradient(&a * &a * &frozen, tf::or_none(both))?, [Some(12), Some(9)]);
    Ok(())
}

#[test]
fn without_automatic_watching_only_explicit_watches_count() -> Result<()> {
    let (p, q) = (v(2), v(3));
    let tape = GradientTape::persistent().watch_accessed_variables(false);
    tape.watch(&p);
    let y = &p * &q;
    assert_some(tape.gradient(&y, tf::or_none([&p, &q]))?, [Some(3), None]);
    assert_fails(tape.gradient(&y, &q), ErrorKind::Unconnected, "not watched");
    assert_eq!(tape.watched_variables(), [p]);
    Ok(())
}

#[test]
fn watched_variables_come_in_order_of_creation() -> Result<()> {
    let [a, b, third, copied, bumped, _unused] = [1, 2, 3, 4, 5, 6].map(v);
    let tape = GradientTape::persistent();
    assert_is(tape.gradient(&third * &a * &b * &third, &a)?, 18);
    assert_eq!(tape.watched_variables(), [a.clone(), b.clone(), third.clone()]);
    bumped.assign_add(1)?;
    copied.value().scalar::<f32>()?;
    assert_eq!(tape.watched_variables(), [a, b, third, copied, bumped]);
    Ok(())
}

#[test]
fn integers_carry_no_gradient() -> Result<()> {
    let x = tf::constant(3);
    let tape = watching(&x);
    for y in [&x * &x, tf::cast(&x, DType::F32) * 2] {
        assert_fails(tape.gradient(&y, &x), ErrorKind::Unconnected, "integers");
        assert!(tape.gradient(&y, tf::or_none(&x))?.is_none());
    }
    assert_is(d(|x| tf::cast(tf::cast(x, DType::I32), DType::F32) * x, &c(2.5)), 2);
    Ok(())
}

#[test]
fn a_gradient_has_the_dtype_of_its_source() -> Result<()> {
    assert_eq!(d(|x| tf::square(tf::cast(x, DType::F64)), &c(3)).scalar::<f32>()?, 6.0);
    Ok(())
}

#[test]
fn watching_does_not_reach_back() -> Result<()> {
    let (x, tape) = (c(3), GradientTape::persistent());
    let y = &x * &x;
    tape.watch(&x);
    assert_is(tape.gradient(&y * &x, &x)?, 9);
    assert_fails(tape.gradient(&y, &x), ErrorKind::Unconnected, "not on the path");
    Ok(())
}

#[test]
fn a_target_is_its_own_source_even_unseen() -> Result<()> {
    let (x, w) = (c([1, 2]), v([1, 2]));
    assert_is(GradientTape::new().gradient(&x, &x)?, [1, 1]);
    assert_is(GradientTape::new().gradient(&w, &w)?, [1, 1]);
    assert_is(watching(&x).gradient(&x, &x)?, [1, 1]);
    assert_is(watching(&w).gradient(&w, &w)?, [1, 1]);
    Ok(())
}

#[test]
fn an_intermediate_can_be_a_source() -> Result<()> {
    for watch in [false, true] {
        let (x, tape) = (v(3), GradientTape::new());
        let y = &x * &x;
        if watch {
            tape.watch(&y);
        }
        assert_is(tf::stack(<[_; 2]>::from(tape.gradient(&y * &y, (&y, &x))?), 0), [18, 108]);
    }
    Ok(())
}

#[test]
fn repeats_count_each_time_and_lists_may_be_empty() -> Result<()> {
    let (x, tape) = (v(3), GradientTape::persistent());
    let (y, nothing) = (&x * &x, Vec::<Tensor>::new());
    assert_is(tf::stack(tape.gradient(&y, [&x, &x])?, 0), [6, 6]);
    assert_is(tape.gradient([&y, &y], &x)?, 12);
    assert!(tape.gradient(&y, &nothing)?.is_empty());
    assert!(tape.gradient(&nothing, tf::or_none(&x))?.is_none());
    Ok(())
}

#[test]
fn tensors_are_told_apart_by_identity() -> Result<()> {
    let (x, k) = (c(3), c(3));
    let tape = watching(&x);
    let i = tf::identity(&x);
    assert_some(tape.gradient(&x * &i * &k, tf::or_none([&x, &i, &k]))?, [Some(18), Some(9), None]);
    Ok(())
}

#[test]
fn work_outside_the_tape_or_on_the_host_is_constant() -> Result<()> {
    let x = v(3);
    let before = &x + 1;
    let tape = GradientTape::persistent();
    let y = &before * &before;
    assert!(matches!(tape.gradient(&y, tf::or_none((&x, &before)))?, (None, None)));
    assert_fails(tape.gradient(&y, &x), ErrorKind::Unconnected, "not read");
    assert_fails(
        tape.gradient(c((&x * &x).scalar::<f32>()?), &x),
        ErrorKind::Unconnected,
        "host number",
    );
    Ok(())
}
