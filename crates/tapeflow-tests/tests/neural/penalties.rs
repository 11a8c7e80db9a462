//! What a model adds to its loss, wherever it does so.

use tf::layers::{add_loss, with_penalties};
use tf::losses::Masked;
use tf::regularizers::l2;

use crate::prelude::*;

fn doubled(x: Tensor) -> Result<Tensor> {
    add_loss(tf::square(&x));
    Ok(x * 2)
}

/// Checks that `call` doubles 3, with a penalty of 9 whose slope is 6.
fn check(call: impl Fn(Tensor) -> Result<Tensor> + Sync) -> Result<()> {
    let measure = |x: Tensor| {
        let tape = watching(&x);
        let (y, penalties) = with_penalties(&(), || call(x.clone()));
        let total = tf::add_n(penalties);
        Ok(tf::stack([y?, tape.gradient(&total, &x)?, total], 0))
    };
    assert_is(call(c(3))?, 6);
    for found in [measure(c(3))?, measure(c(3))?, tf::function(measure).call(c(3))?] {
        assert_is(found, [6, 6, 9]);
    }
    Ok(())
}

#[test]
fn a_penalty_gets_out_of_a_traced_function_at_every_call() -> Result<()> {
    let inner = tf::function(doubled);
    check(|x| inner.call(x))?;
    let outer = tf::function(|x: Tensor| inner.call(x));
    check(|x| outer.call(x))?;
    assert_is(tf::add_n(with_penalties(&(), || outer.call(c(5))).1), 25);
    assert_eq!((inner.trace_count(), outer.trace_count()), (1, 1));
    Ok(())
}

#[test]
fn a_penalty_gets_out_of_a_recomputation() -> Result<()> {
    check(|x| tf::recompute_grad(x, doubled))
}

#[test]
fn a_penalty_in_a_traced_branch_fails_the_loss_and_nothing_else() -> Result<()> {
    let branching =
        tf::function(|x: Tensor| tf::cond(tf::greater(&x, 0), || doubled(x.clone()), || Ok(-&x)));
    let (y, penalties) = with_penalties(&(), || branching.call(c(3)));
    assert_is(y?, 6);
    assert_fails(tf::add_n(penalties).check(), ErrorKind::Unsupported, "a branch or a loop");
    Ok(())
}

#[test]
fn each_variable_that_is_passed_has_its_own_regulariser() -> Result<()> {
    let penalty = tf::function(|w: Variable| Ok(tf::add_n(with_penalties(&w, || ()).1)));
    for factor in [1.0, 5.0] {
        let weight = Variable::builder(c(2)).regularizer(l2(factor)).build()?;
        assert_is(penalty.call(weight)?, 4.0 * factor);
    }
    Ok(())
}

#[test]
fn a_masked_loss_does_not_count() {
    assert_is(Masked { values: c([1, 100]), mask: tf::constant([true, false]) }.mean(), 1);
}
