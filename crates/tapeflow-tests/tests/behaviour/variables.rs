//! Making, reading and updating variables.

use tapeflow::{NewAxis, Shape};

use crate::prelude::*;

#[test]
fn a_variable_takes_its_defaults_from_its_value() -> Result<()> {
    let (plain, named) = (Variable::new(1f32)?, Variable::builder([1, 2]).name("w").build()?);
    assert_eq!((plain.name(), plain.trainable(), plain.dtype()), ("Variable:0", true, DType::F32));
    assert_eq!(
        (named.name(), named.dtype(), named.shape()),
        ("w:0", DType::I32, Some(&Shape::from([2])))
    );
    assert_ne!(named, Variable::builder([1, 2]).name("w").build()?);
    assert_eq!(Variable::builder(2).dtype(DType::F64).build()?.value().scalar::<f64>()?, 2.0);
    assert_fails(Variable::builder(c(1)).dtype(DType::F64).build(), ErrorKind::DType, "f32[]");
    assert_fails(Variable::builder(1.5).dtype(DType::I32).build(), ErrorKind::DType, "i32");
    Ok(())
}

#[test]
fn reads_and_copies_are_snapshots() -> Result<()> {
    let updates: [fn(&Variable) -> Result<()>; 3] =
        [|w| w.assign_add([1; 100]), |w| w.assign_slice(s![0], 9), |w| w.scatter_add([1], [9])];
    for update in updates {
        let start = c([1; 100]);
        let w = Variable::new(&start)?;
        let (read, half, copy) = (w.value(), w.value().slice(s![..50]), Variable::new(&w)?);
        update(&w)?;
        assert_is(tf::concat([start, read, half, copy.value()], 0), [1; 350]);
        assert!(tf::reduce_sum(&w, ..).scalar::<f32>()? > 100.0);
    }
    Ok(())
}

#[test]
fn the_backward_pass_uses_the_values_that_were_read() -> Result<()> {
    let (w, tape) = (v(3), GradientTape::persistent());
    let p = &w * &w;
    w.assign(5)?;
    let y = &p + &w * &w;
    w.assign(10)?;
    assert_is(tape.gradient(&p, &w)?, 6);
    assert_is(&y, 34);
    assert_is(tape.gradient(&y, &w)?, 16);
    Ok(())
}

#[test]
fn no_gradient_flows_through_an_assignment_or_a_first_value() -> Result<()> {
    let (x, w, k) = (c(2), v(1), v(1));
    let tape = watching(&x);
    let gradients = |y, w: &Variable| tape.gradient(y, tf::or_none((&x, w))).map(<[_; 2]>::from);
    w.assign_add(&x)?;
    assert_some(gradients(&w * &w, &w)?, [None, Some(6)]);
    let n = Variable::new(&x * 2)?;
    assert_some(gradients(&n * &n, &n)?, [None, Some(8)]);
    assert_some(gradients(k.add_and_fetch(&x * 2)? * 3, &k)?, [None, Some(3)]);
    Ok(())
}

#[test]
fn an_atomic_add_returns_a_snapshot() -> Result<()> {
    let w = v(0);
    let first = w.add_and_fetch(1)?;
    w.assign_add(1)?;
    assert_is(tf::stack([first, w.value()], 0), [1, 2]);
    Ok(())
}

#[test]
fn assignments_never_broadcast_or_cast() -> Result<()> {
    let w = v([1, 2]);
    for bad in
        [c([1, 2, 3]), c(1), c([1]), c([[1, 1]]), tf::constant([1.0, 2.0]), tf::constant([1, 2])]
    {
        let kind = if bad.dtype() == DType::F32 { ErrorKind::Shape } else { ErrorKind::DType };
        for result in [w.assign(&bad), w.assign_add(&bad), w.assign_sub(&bad)] {
            assert_fails(result, kind, "should be f32[2]");
        }
    }
    assert_is(&w, [1, 2]);
    w.assign_add([10, 10])?;
    assert_is(&w, [11, 12]);
    w.assign_sub([1, 2])?;
    assert_is(&w, [10, 10]);
    w.assign_add(&w)?;
    assert_is(&w, [20, 20]);
    Ok(())
}

#[test]
fn every_kind_of_slice_can_be_assigned() -> Result<()> {
    let after = |update: fn(&Variable) -> Result<()>| {
        let w = v([1, 2, 3, 4]);
        update(&w).map(|()| w)
    };
    assert_is(after(|w| w.assign_slice(s![1..3], [8, 9]))?, [1, 8, 9, 4]);
    assert_is(after(|w| w.assign_slice(s![..;-2], [8, 9]))?, [1, 9, 3, 8]);
    assert_is(after(|w| w.assign_slice(s![1..3], 7))?, [1, 7, 7, 4]);
    assert_is(after(|w| w.assign_slice(s![2..99], [8, 9]))?, [1, 2, 8, 9]);
    assert_is(after(|w| w.assign_slice(s![1..], w.value().slice(s![..-1])))?, [1, 1, 2, 3]);
    assert_is(after(|w| w.assign_slice(s![NewAxis, ..., -1], [0]))?, [1, 2, 3, 0]);
    let m = v([[1, 2], [3, 4]]);
    m.assign_slice(s![.., 1], [8, 9])?;
    assert_is(&m, [[1, 8], [3, 9]]);

    let w = v([1, 2, 3, 4]);
    assert_fails(w.assign_slice(s![4], 1), ErrorKind::OutOfRange, "index 4");
    assert_fails(w.assign_slice(s![1..3], [7, 8, 9]), ErrorKind::Shape, "[3]");
    assert_fails(w.assign_slice(s![0], tf::constant(1.0)), ErrorKind::DType, "f64");
    assert_is(&w, [1, 2, 3, 4]);
    Ok(())
}

#[test]
fn scatters_apply_their_updates_in_order() -> Result<()> {
    type Scatter = fn(&Variable, [i32; 3], [i32; 3]) -> Result<()>;
    for (scatter, expected) in [
        (Variable::scatter_add as Scatter, [41, 2, 23]),
        (Variable::scatter_sub, [-39, 2, -17]),
        (Variable::scatter_update, [30, 2, 20]),
        (Variable::scatter_mul, [300, 2, 60]),
        (Variable::scatter_min, [1, 2, 3]),
        (Variable::scatter_max, [30, 2, 20]),
    ] {
        let w = v([1, 2, 3]);
        scatter(&w, [0, 2, 0], [10, 20, 30])?;
        assert_is(&w, expected);
    }
    let w = v([1, 2, 3]);
    w.scatter_add([0, 1], 5)?;
    assert_is(&w, [6, 7, 3]);
    Ok(())
}

#[test]
fn a_failed_scatter_changes_nothing() {
    let w = v([1, 2, 3]);
    assert_fails(w.scatter_add([0, 3], [10, 20]), ErrorKind::OutOfRange, "index 3");
    assert_fails(w.scatter_add([0, -1], [10, 20]), ErrorKind::OutOfRange, "index -1");
    assert_fails(w.scatter_add([0, 1], [10]), ErrorKind::Shape, "f32[2]");
    assert_fails(w.scatter_add([0], tf::constant([1.0])), ErrorKind::DType, "f64");
    assert_is(&w, [1, 2, 3]);
}

#[test]
fn a_declared_shape_may_leave_sizes_open() -> Result<()> {
    let w = Variable::builder(c([[1, 2]])).shape([-1, 2]).build()?;
    w.assign([[1, 2], [3, 4]])?;
    assert_fails(w.assign([[1, 2, 3]]), ErrorKind::Shape, "f32[?, 2]");
    assert_fails(w.assign_add([[1, 1]]), ErrorKind::Shape, "f32[2, 2]");
    w.assign_add([[1, 1], [1, 1]])?;
    let tape = GradientTape::persistent();
    assert_is(tape.gradient(&w * &w, &w)?, [[4, 6], [8, 10]]);
    assert_is(tape.gradient(c(1), tf::or_zeros(&w))?, [[0, 0], [0, 0]]);
    assert_fails(Variable::builder(c([1, 2])).shape([-1, 2]).build(), ErrorKind::Shape, "f32[2]");
    Ok(())
}

#[test]
fn without_shape_validation_a_variable_takes_any_shape() -> Result<()> {
    let w = Variable::builder(c([1])).validate_shape(false).build()?;
    let tape = GradientTape::new();
    let before = tf::reduce_sum(&w, ..);
    w.assign([[1, 2, 3]])?;
    assert_is(&w, [[1, 2, 3]]);
    assert_eq!(w.shape(), None);
    // Reads of two shapes have no one gradient.
    assert_fails(tape.gradient(before + &w, &w), ErrorKind::Shape, "differ");
    Ok(())
}

#[test]
fn an_uninitialized_variable_must_be_assigned_first() -> Result<()> {
    let w = Variable::uninitialized(DType::F32, [2]).name("late").build()?;
    assert!(!w.is_initialized());
    assert_fails((&w * 2).check(), ErrorKind::Uninitialized, "late");
    assert_fails(w.assign_add([1, 1]), ErrorKind::Uninitialized, "late");
    assert_eq!(w.to_string(), r#"Variable "late:0" f32[2], uninitialized"#);
    w.assign([1, 2])?;
    assert!(w.is_initialized());
    assert_eq!(w.to_string(), r#"Variable "late:0" f32[2] = [1. 2.]"#);
    Ok(())
}
