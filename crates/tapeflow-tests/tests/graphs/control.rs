//! Branches and loops, each tried eagerly and traced.

use tapeflow::{TensorArray, TensorSpec, debugging::check_gradients};

use crate::prelude::*;

type Unary = fn(Tensor) -> Result<Tensor>;

/// Checks the value and the first two derivatives of `f` at `x`: eagerly, under tapes around a
/// call, and with the tapes traced too, for any size.
#[track_caller]
fn assert_derivatives(
    f: impl Fn(Tensor) -> Result<Tensor> + Sync,
    x: Tensor,
    expected: [Tensor; 3],
) {
    let all = |f: &dyn Fn(Tensor) -> Result<Tensor>, x: Tensor| {
        let tape = watching(&x);
        let y = f(x.clone())?;
        let slope = tape.gradient(&y, tf::or_zeros(&x))?;
        Ok([y, slope.clone(), tape.gradient(slope, tf::or_zeros(&x))?])
    };
    let any_size = [TensorSpec::new(x.dtype(), vec![-1; x.rank().unwrap()])];
    let (call, whole) = (tf::function(&f), tf::function(|x| all(&f, x)).input_signature(any_size));
    for found in [all(&f, x.clone()), all(&|x| call.call(x), x.clone()), whole.call(x.clone())] {
        found
            .unwrap()
            .iter()
            .zip(&expected)
            .for_each(|(found, expected)| assert_is(found, expected));
    }
    assert_is(call.call(x).unwrap(), &expected[0]);
}

fn power(x: &Tensor, n: &Tensor) -> Result<Tensor> {
    let start = (tf::constant(0), tf::ones_like(x));
    Ok(tf::while_loop(start, |(i, _)| Ok(tf::less(i, n)), |(i, y)| Ok((i + 1, y * x)))?.1)
}

#[test]
fn only_the_branch_that_runs_is_differentiated() {
    let f: Unary = |x| tf::cond(tf::greater(&x, 0), || Ok(tf::sqrt(&x)), || Ok(-3 * &x));
    assert_derivatives(f, c(4), [2.0, 0.25, -1.0 / 32.0].map(c));
    assert_derivatives(f, c(-1), [3, -3, 0].map(c));
}

#[test]
fn a_switch_takes_its_last_branch_for_any_other_index() {
    let f: Unary = |x| {
        tf::switch_case(tf::cast(&x, DType::I32), &[&|| Ok(&x + 5), &|| Ok(&x * &x), &|| Ok(-&x)])
    };
    for (x, expected) in [(0, [5, 1, 0]), (1, [1, 2, 2]), (7, [-7, -1, 0]), (-1, [1, -1, 0])] {
        assert_derivatives(f, c(x), expected.map(c));
    }
}

#[test]
fn a_loop_runs_as_often_as_its_argument_says_with_one_trace() -> Result<()> {
    assert_derivatives(|x| power(&x, &tf::constant(3)), c(2), [8, 12, 12].map(c));
    let f = tf::function(|(x, n): (Tensor, Tensor)| power(&x, &n));
    let raise = |x: &Tensor, n: i32| f.call((x.clone(), tf::constant(n))).unwrap();
    assert_is(d(|x| raise(x, 0), &c(2)), 0);
    assert_is(d(|x| d(|x| d(|x| d(|x| raise(x, 5), x), x), x), &c(2)), 240);
    assert_eq!(f.trace_count(), 1);
    assert!(try_d(|x| power(x, &tf::constant(0)).unwrap(), &c(2)).is_none());
    Ok(())
}

#[test]
fn loops_and_branches_nest() {
    // Twice: cube if positive, and else square.
    let f: Unary = |x| {
        let step = |(i, y): (Tensor, Tensor)| {
            Ok((
                i + 1,
                tf::cond(tf::greater(&y, 0), || power(&y, &tf::constant(3)), || Ok(&y * &y))?,
            ))
        };
        Ok(tf::while_loop((tf::constant(0), x), |(i, _)| Ok(tf::less(i, 2)), step)?.1)
    };
    assert_derivatives(f, c(-2), [64, -192, 480].map(c));
}

#[test]
fn a_loops_state_may_change_size() {
    let f: Unary = |x| {
        tf::while_loop(x, |y| Ok(tf::less(tf::size(y), 4)), |y| Ok(tf::concat([&y, &(&y * &y)], 0)))
    };
    assert_derivatives(f, c([2]), [c([2, 4, 4, 16]), c([41]), c([52])]);
}

#[test]
fn a_loops_gradient_uses_each_value_that_it_read_and_drew() -> Result<()> {
    let w = v(2);
    let body = |(i, y): (Tensor, Tensor)| {
        let y = tf::nn::dropout(y * &w, 0.25);
        w.assign_add(1).map(|()| (i + 1, y))
    };
    let f = tf::function(|x: Tensor| {
        let tape = watching(&x);
        let (_, y) =
            tf::while_loop((tf::constant(0), x.clone()), |(i, _)| Ok(tf::less(i, 2)), body)?;
        Ok((tape.gradient(&y, (&x, &w))?, y))
    });
    let ((of_x, of_w), y) = f.call(c([1; 64]))?;
    assert_is(&w, 4);
    assert_is(of_x, &y);
    assert_is(of_w / tf::reduce_sum(y, ..), 1.0 / 2.0 + 1.0 / 3.0);
    Ok(())
}

#[test]
fn only_the_effects_of_the_branch_that_runs_happen() -> Result<()> {
    let w = v(0);
    let f = tf::function(|up: Tensor| tf::cond(up, || w.assign_add(10), || w.assign_sub(1)));
    [true, false, true].into_iter().try_for_each(|up| f.call(tf::constant(up)))?;
    assert_is(&w, 19);
    Ok(())
}

#[test]
fn scan_and_map_stack_their_results() {
    let products: Unary = |x| tf::scan(|product, x| Ok(product * x), x, c(1));
    assert_derivatives(products, c([2, 3, 4]), [c([2, 6, 24]), c([16, 10, 6]), c([8, 7, 5])]);
    assert_derivatives(products, c([0; 0]), [c([0; 0]), c([0; 0]), c([0; 0])]);
    let scaled: Unary = |x| {
        Ok(tf::map_fn(
            |(row, k): (Tensor, Tensor)| Ok((row * &k, k)),
            (x.clone(), x.slice(s![.., 0])),
        )?
        .0)
    };
    assert_derivatives(
        scaled,
        c([[1, 2], [3, 4]]),
        [c([[1, 2], [9, 12]]), c([[4, 1], [10, 3]]), c([[3, 1], [3, 1]])],
    );
}

#[test]
fn a_tensor_array_carries_gradients_whether_or_not_it_grows() {
    // Each element is the product of the two before.
    for grows in [false, true] {
        let f = |x: Tensor| {
            let empty = if grows {
                TensorArray::growing(DType::F32, [])
            } else {
                TensorArray::new(DType::F32, 5, [])
            };
            let step = |(i, list): (Tensor, TensorArray)| {
                let next = list.read(&i - 1) * list.read(&i - 2);
                Ok((&i + 1, list.write(i, next)))
            };
            let start = (tf::constant(2), empty.write(1, &x).write(0, &x));
            Ok(tf::while_loop(start, |(i, _)| Ok(tf::less(i, 5)), step)?.1.stack())
        };
        assert_derivatives(f, c(2), [c([2, 2, 4, 8, 32]), c(98), c(174)]);
    }
}

#[test]
fn a_tensor_array_checks_its_indices_and_elements() {
    let list =
        TensorArray::growing(DType::I32, [2]).write(0, [1, 2]).write(1, [3, 4]).write(2, [5, 6]);
    assert_is(list.size(), 3);
    assert_is(list.read([2, 0]), [[5, 6], [1, 2]]);
    assert_fails(list.read(3).check(), ErrorKind::OutOfRange, "[3]");
    assert_fails(list.clone().write(0, 7).stack().check(), ErrorKind::Shape, "rank");
    assert_fails(list.write(-1, [7, 7]).stack().check(), ErrorKind::OutOfRange, "-1");
    assert_fails(
        TensorArray::from_rows([1]).write(1, 7).read(0).check(),
        ErrorKind::OutOfRange,
        "0..1",
    );
}

#[test]
fn a_recurrent_network_matches_finite_differences_to_second_order() -> Result<()> {
    let rnn = tf::function(|(xs, w): (Tensor, Tensor)| {
        tf::scan(|h, x| Ok(tf::tanh(tf::matmul(h, &w) + x)), xs, tf::zeros([1, 2], DType::F64))
    });
    let draw = |shape| tf::random::stateless_normal(shape, [1, 1], 0, 1, DType::F64);
    check_gradients(|x| rnn.call((x[0].clone(), x[1].clone())), &[draw([5, 2]), draw([2, 2])], 2)
}

#[test]
fn mismatches_are_errors() {
    let cases: [(Unary, ErrorKind, &str); 4] = [
        (
            |x| tf::cond([true], || Ok(x.clone()), || Ok(-&x)),
            ErrorKind::Shape,
            "the condition should be bool[]",
        ),
        (
            |x| tf::while_loop(x, |_| Ok(tf::constant(true)), |x| Ok(tf::cast(x, DType::I32))),
            ErrorKind::DType,
            "f32[2] and i32[2]",
        ),
        (
            |x| tf::map_fn(|(a, _): (Tensor, Tensor)| Ok(a), (x, c([1]))),
            ErrorKind::Shape,
            "differ in rows",
        ),
        (|x| tf::switch_case(tf::size(x), &[]), ErrorKind::InvalidArgument, "no branches"),
    ];
    for (f, kind, part) in cases {
        assert_fails(f(c([1, 2])), kind, part);
        assert_fails(tf::function(f).call(c([1, 2])), kind, part);
    }
    let uneven = tf::function(|x: Tensor| tf::cond(true, || Ok(x.clone()), || Ok(c(1))));
    assert_fails(uneven.call(c([1])), ErrorKind::Shape, "the branches differ in rank");
    let zipped = tf::function(|rows: (Tensor, Tensor)| tf::map_fn(|(a, b)| Ok(a + b), rows));
    let zipped = zipped.input_signature([(); 2].map(|()| TensorSpec::new(DType::F32, [-1])));
    assert_fails(zipped.call((c([1]), c([1, 2]))), ErrorKind::OutOfRange, "MapFn");
}

#[test]
fn symbolic_gradients_inside_a_branch_follow_paths_outside_it() -> Result<()> {
    let f = tf::function(|x: Tensor| {
        let square = &x * &x;
        tf::cond(true, || tf::gradients(&square * &x, &x), || Ok(c(0)))
    });
    assert_is(f.call(c(2))?, 12);
    Ok(())
}

#[test]
fn a_tape_from_outside_a_traced_branch_is_refused_inside_it() {
    type Use = fn(&GradientTape<tf::Persistent>, &Tensor) -> Result<Tensor>;
    let uses: [Use; 4] = [
        |tape, x| tape.gradient(x * x, tf::or_zeros(x)),
        |tape, x| tape.jacobian(&(x * x), tf::or_zeros(x)),
        |tape, x| Ok((tape.stop_recording(), x * x).1),
        |tape, x| Ok(x * 2).inspect(|doubled| tape.watch(doubled)),
    ];
    for inside in uses {
        let f = tf::function(|x: Tensor| {
            let tape = watching(&x);
            tape.gradient(tf::cond(true, || inside(&tape, &x), || Ok(c(0)))?, &x)
        });
        assert_fails(f.call(c(2)), ErrorKind::InvalidArgument, "start a tape there");
    }
}

#[test]
fn the_effects_of_a_custom_gradient_in_a_branch_keep_their_order() -> Result<()> {
    let count = v(0);
    let f = tf::function(|x: Tensor| {
        let (tape, own) = (watching(&x), count.clone());
        let counted = || {
            tf::custom_gradient(&x, |x| Ok((x, move |dy: Tensor| own.assign_add(1).map(|()| dy))))
        };
        let (y, before) = (tf::cond(true, counted, || Ok(c(0)))?, count.value());
        tape.gradient(y, &x).map(|_| tf::stack([before, count.value()], 0))
    });
    assert_is(f.call(c(1))?, [0, 1]);
    Ok(())
}

#[test]
fn mapping_over_no_rows_keeps_their_shape() {
    let none = tf::zeros([0, 3], DType::F32);
    assert_derivatives(
        |x| tf::map_fn(|row: Tensor| Ok(&row * &row), x),
        none.clone(),
        [(); 3].map(|()| none.clone()),
    );
}

#[test]
fn every_clone_of_an_array_keeps_its_elements_and_their_gradients() -> Result<()> {
    let x = c([1, 2, 3, 4, 5, 6]);
    let tape = watching(&x);
    for empty in [TensorArray::new(DType::F32, 8, [6]), TensorArray::growing(DType::F32, [6])] {
        let mut versions = vec![empty];
        for i in 0..40 {
            versions.push(versions[i].clone().write(i % 8, &x * (i + 1)));
        }
        assert!(versions[40].clone().write(0, [1.0, 2.0]).stack().check().is_err());
        for count in (0..40).map(|k| k * 7 % 40 + 1) {
            // The last eight writes are the ones that stand.
            let factor: usize = (1..=count).rev().take(8).sum();
            let rows = versions[count].clone().stack();
            assert_is(tf::reduce_sum(&rows, 0), &x * factor);
            assert_is(tape.gradient(rows, &x)?, [factor; 6]);
        }
    }
    Ok(())
}
