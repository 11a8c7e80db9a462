//! Targets, sources and output gradients.

use std::collections::BTreeMap;

use tapeflow::TensorSpec;
use tapeflow::op::{Backward, Gradients, Keep, Op, Several, Upstream};

use crate::prelude::*;

#[test]
fn zeros_for_an_unconnected_source_have_its_shape_and_dtype() -> Result<()> {
    let (x, unused) = (v(1), Variable::new([[1.0f64; 3]; 2])?);
    let tape = GradientTape::new();
    let zeros = tape.gradient(&x * 2, tf::or_zeros(&unused))?;
    assert_eq!((zeros.dims()?, zeros.to_vec::<f64>()?), (&[2, 3][..], vec![0.0; 6]));
    Ok(())
}

#[test]
fn no_gradient_is_not_a_zero_gradient() {
    let x = c([1.5, -2.5]);
    assert_is(d(|x| x * 0, &x), [0, 0]);
    assert_is(d(|x| tf::sign(x), &x), [0, 0]);
    let flat: [fn(&Tensor) -> Tensor; 4] =
        [|x| tf::floor(x), |x| tf::round(x), |x| tf::zeros_like(x), |x| tf::argmax(x, 0)];
    assert!(flat.iter().all(|f| try_d(f, &x).is_none()));
}

/// Doubles its input, with one of several faults.
#[derive(Debug, PartialEq)]
enum Faulty {
    ReadsWhatItDidNotKeep,
    GivesNoGradients,
    GivesAnotherShape,
}

impl Op for Faulty {
    fn name(&self) -> &'static str {
        "Faulty"
    }

    fn infer(&self, inputs: &[Tensor]) -> Result<Several<TensorSpec>> {
        Ok(inputs[0].spec()?.clone().into())
    }

    fn run(&self, inputs: &mut [Tensor], _: &[TensorSpec]) -> Result<Several<Tensor>> {
        Ok(if *self == Self::GivesAnotherShape {
            c([1, 2]).into()
        } else {
            (&inputs[0] * 2).into()
        })
    }

    fn keeps(&self, _: usize) -> Keep {
        Keep::NOTHING
    }

    fn gradient(&self, op: &Backward, dy: Upstream) -> Result<Gradients> {
        Ok(if *self == Self::GivesNoGradients {
            Gradients::default()
        } else {
            Some(dy.first() * op.input(0)).into()
        })
    }
}

#[test]
fn the_faults_of_a_users_op_are_errors() {
    let x = c(3);
    let tape = watching(&x);
    let gradient = |op| tape.gradient(tf::op::apply(op, x.clone()), &x);
    assert_fails(gradient(Faulty::ReadsWhatItDidNotKeep), ErrorKind::InvalidArgument, "`keeps`");
    assert_fails(
        gradient(Faulty::GivesNoGradients),
        ErrorKind::InvalidArgument,
        "0 gradients for 1",
    );
    assert_fails(gradient(Faulty::GivesAnotherShape), ErrorKind::Shape, "should be f32[]");
}

#[test]
fn an_op_without_a_rule_is_an_error_that_names_it() -> Result<()> {
    /// The distinct elements, whose number only the values tell.
    #[derive(Debug)]
    struct Unique;

    impl Op for Unique {
        fn name(&self) -> &'static str {
            "Unique"
        }

        fn infer(&self, _: &[Tensor]) -> Result<Several<TensorSpec>> {
            Ok(TensorSpec::new(DType::F32, [-1]).into())
        }

        fn run(&self, inputs: &mut [Tensor], _: &[TensorSpec]) -> Result<Several<Tensor>> {
            let mut values = inputs[0].to_vec::<f32>()?;
            values.dedup();
            Ok(c(values).into())
        }
    }

    let (x, other) = (c([1, 2, 2]), v(1));
    let tape = watching(&x);
    let (unique, line) = (tf::op::apply(Unique, x.clone()), line!());
    let y = unique * &other;
    assert_fails(tape.gradient(&y, tf::or_none(&x)), ErrorKind::NoGradient, "Unique");
    assert_fails(tape.gradient(&y, &x), ErrorKind::NoGradient, &format!("{}:{line}", file!()));
    assert_is(tape.gradient(&y, &other)?, 3);
    assert_is(d(|x| tf::nn::softmax(x, 0).slice(s![0]), &c([0, 0])), [0.25, -0.25]);
    Ok(())
}

#[test]
fn a_target_is_summed_with_its_output_gradient_as_weights() -> Result<()> {
    let x = c([1, 2, 3]);
    let tape = watching(&x);
    assert_is(tape.gradient(&x * &x, &x)?, [2, 4, 6]);
    assert_is(tape.gradient_with(&x * &x, c([1, 10, 100]), &x)?, [2, 40, 600]);
    Ok(())
}

#[test]
fn several_targets_are_summed_even_when_one_feeds_another() -> Result<()> {
    let (x, tape) = (v(3), GradientTape::persistent());
    let y = &x * &x;
    let z = &y * &y;
    assert_is(tape.gradient([&y, &z], &x)?, 114);
    assert_is(tape.gradient_with([&y, &z], [c(1), c(0.5)], &x)?, 60);
    assert_is(tape.gradient_with([&y, &z], [None, Some(c(0.5))], &x)?, 60);
    assert_is(tape.gradient_with([&y, &y], [c(1), c(10)], &x)?, 66);
    assert_is(tf::stack(<[_; 2]>::from(tape.gradient([&z, &y], (&x, &y))?), 0), [114, 19]);
    Ok(())
}

#[test]
fn output_gradients_are_checked_for_count_shape_and_dtype() {
    let x = c([1, 2, 3]);
    let (tape, y) = (watching(&x), || &x + 1);
    assert_fails(tape.gradient_with(y(), c(2), &x), ErrorKind::Shape, "f32[3]");
    assert_fails(tape.gradient_with(y(), c([1, 2]), &x), ErrorKind::Shape, "f32[2]");
    assert_fails(tape.gradient_with(y(), tf::constant([1.0; 3]), &x), ErrorKind::DType, "f64[3]");
    assert_fails(
        tape.gradient_with(y(), [&x, &x], &x),
        ErrorKind::InvalidArgument,
        "2 output gradients",
    );
}

#[test]
fn an_output_gradient_is_itself_differentiable() -> Result<()> {
    let (x, u) = (c(3), c(5));
    let (outer, inner) = (watching(&u), watching(&x));
    let g = inner.gradient_with(&x * &x, &u, &x)?;
    assert_is(&g, 30);
    assert_is(outer.gradient(&g, &u)?, 6);
    Ok(())
}

#[test]
fn broadcasting_is_undone_by_summing() -> Result<()> {
    let (p, q, scalar, empty) =
        (c([[1], [2]]), c([10, 20, 30]), c(2), tf::zeros([0, 3], DType::F32));
    let tape = watching([&p, &q, &scalar, &empty]);
    let [dp, dq] = tape.gradient(&p * &q, [&p, &q])?;
    assert_is(dp, [[60], [60]]);
    assert_is(dq, [3, 3, 3]);
    let [of_scalar, of_empty] = tape.gradient(&scalar * &empty, [&scalar, &empty])?;
    assert_is(of_scalar, 0);
    assert_eq!(of_empty.dims()?, [0, 3]);
    Ok(())
}

#[test]
fn unused_outputs_count_as_zeros() {
    assert_is(d(|x| &tf::split(x, 3, 0)[1] * 5, &c([1, 2, 3])), [0, 5, 0]);
}

#[test]
fn reuse_adds_up_without_walking_each_path() {
    assert_is(d(|x| x * x + x, &c(3)), 7);
    assert_is(d(|m| tf::matmul(m, m), &c([[1, 2], [3, 4]])), [[7, 11], [9, 13]]);
    assert_is(d(|x| (0..100).fold(x.clone(), |x, _| &x + &x), &tf::constant(1.0)), 2f64.powi(100));
}

#[test]
fn sources_nest_with_a_policy_for_each_part() -> Result<()> {
    let (a, b, unused) = (v(2), v(3), v(4));
    let tape = GradientTape::new();
    let sources = (
        BTreeMap::from([("a", &a)]),
        vec![[&b]],
        tf::or_none(&unused),
        tf::or_zeros([&unused, &a]),
    );
    let (map, list, none, zeros) = tape.gradient(&a * &b, sources)?;
    assert_is(tf::stack([&map["a"], &list[0][0], &zeros[0], &zeros[1]], 0), [3, 2, 0, 3]);
    assert!(none.is_none());
    Ok(())
}

#[test]
fn a_users_op_that_reads_a_watched_variable_is_an_error() {
    #[derive(Debug)]
    struct Scale(Variable);

    impl Op for Scale {
        fn name(&self) -> &'static str {
            "Scale"
        }

        fn infer(&self, inputs: &[Tensor]) -> Result<Several<TensorSpec>> {
            Ok(inputs[0].spec()?.clone().into())
        }

        fn run(&self, inputs: &mut [Tensor], _: &[TensorSpec]) -> Result<Several<Tensor>> {
            Ok((&inputs[0] * &self.0).into())
        }
    }

    assert_is(tf::op::apply(Scale(v(2)), c(3)), 6);
    let _tape = GradientTape::new();
    assert_fails(
        tf::op::apply(Scale(v(2)), c(3)).check(),
        ErrorKind::NoGradient,
        "not among its inputs",
    );
}
