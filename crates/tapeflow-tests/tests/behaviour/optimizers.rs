//! The optimizers, against Keras's steps from `w = [1, -2]` with the gradient `2w`.

use tapeflow::Complex;
use tapeflow::optimizers::schedules::{
    CosineDecay, ExponentialDecay, PiecewiseConstantDecay, Schedule, WarmUp,
};
use tapeflow::optimizers::{Adagrad, Adam, AdamW, Optimizer, RmsProp, Sgd};

use crate::prelude::*;

#[track_caller]
fn assert_steps<O: Optimizer>(make: impl Fn(&[Variable]) -> Result<O>, expected: &[[f64; 2]]) {
    let w = [v([1, -2])];
    let optimizer = make(&w).unwrap();
    for weights in expected {
        optimizer.apply(&[&w[0] * 2]).unwrap();
        assert_is(&w[0], weights);
    }
    assert_is(optimizer.iterations(), expected.len());
}

#[test]
fn sgd_follows_keras() {
    assert_steps(
        |w| Sgd::new(w, 0.01),
        &[[0.98, -1.96], [0.96040004, -1.9208001], [0.94119203, -1.8823841]],
    );
    assert_steps(
        |w| Ok(Sgd::new(w, 0.1)?.momentum(0.9)),
        &[[0.8, -1.6], [0.46, -0.92], [0.062000006, -0.12400001]],
    );
    assert_steps(
        |w| Ok(Sgd::new(w, 0.1)?.momentum(0.9).nesterov(true)),
        &[[0.62, -1.24], [0.22240001, -0.44480002], [-0.108351946, 0.21670389]],
    );
}

#[test]
fn a_changed_learning_rate_enters_the_momentum() -> Result<()> {
    let w = [v([1, -2])];
    let sgd: Box<dyn Optimizer> = Box::new(Sgd::new(&w, 1.0)?.momentum(0.9));
    for (rate, expected) in
        [(0.1, [0.8, -1.6]), (0.05, [0.54, -1.08]), (0.025, [0.27900004, -0.5580001])]
    {
        sgd.set_learning_rate(rate)?;
        sgd.apply(&[&w[0] * 2])?;
        assert_is(&w[0], expected);
    }
    Ok(())
}

#[test]
fn adam_follows_keras() {
    assert_steps(
        |w| Adam::new(w, 0.001),
        &[[0.999, -1.999], [0.998, -1.998], [0.9970001, -1.9970001]],
    );
    assert_steps(
        |w| Adam::new(w, 0.1),
        &[[0.9000008, -1.9000008], [0.80041414, -1.8001684], [0.70158863, -1.7006257]],
    );
    assert_steps(
        |w| Ok(Adam::new(w, 0.1)?.epsilon(1.0)),
        &[[0.9940517, -1.9887713], [0.9858674, -1.973639], [0.97606343, -1.9557757]],
    );
    assert_steps(
        |w| Ok(Adam::new(w, 0.5)?.beta_2(0.5).amsgrad(true)),
        &[[0.5000002, -1.5000001], [0.048778534, -0.9840813], [-0.27065888, -0.51594675]],
    );
}

#[test]
fn adamw_follows_keras() {
    assert_steps(
        |w| AdamW::new(w, 0.001),
        &[[0.998996, -1.998992], [0.99799204, -1.997984], [0.9969881, -1.9969761]],
    );
    assert_steps(
        |w| Ok(AdamW::new(w, 0.1)?.weight_decay(0.1)),
        &[[0.8900008, -1.8800008], [0.7815738, -1.7614108], [0.67510355, -1.6443709]],
    );
}

#[test]
fn rmsprop_follows_keras() {
    assert_steps(
        |w| RmsProp::new(w, 0.001),
        &[[0.99683774, -1.9968377], [0.994547, -1.9945453], [0.99263066, -1.9926267]],
    );
    assert_steps(
        |w| Ok(RmsProp::new(w, 0.1)?.epsilon(1.0)),
        &[[0.83096915, -1.7519305], [0.7010431, -1.5689732], [0.5956311, -1.4191321]],
    );
    assert_steps(
        |w| Ok(RmsProp::new(w, 0.1)?.centered(true).momentum(0.9)),
        &[[0.66666675, -1.6666667], [0.16556776, -1.1350064], [-0.33806425, -0.4993828]],
    );
}

#[test]
fn adagrad_follows_keras() {
    assert_steps(
        |w| Adagrad::new(w, 0.001),
        &[[0.9990123, -1.999003], [0.9983099, -1.9982972], [0.99773544, -1.9977207]],
    );
    assert_steps(
        |w| Ok(Adagrad::new(w, 0.1)?.epsilon(1.0)),
        &[[0.9114385, -1.9032699], [0.84862876, -1.8355436], [0.79814637, -1.7808588]],
    );
    assert_steps(|w| Ok(Adagrad::new(w, 0.1)?.initial_accumulator_value(0.0)), &[[0.9, -1.9]]);
}

#[test]
fn gradients_are_clipped_first() -> Result<()> {
    assert_steps(|w| Ok(Sgd::new(w, 0.1)?.clip_norm(1.0)), &[[0.95527864, -1.9105573]]);
    assert_steps(|w| Ok(Sgd::new(w, 0.1)?.clip_norm(100.0)), &[[0.8, -1.6]]);
    assert_steps(|w| Ok(Sgd::new(w, 0.1)?.clip_value(1.0)), &[[0.9, -1.9]]);
    let w = [v(3), v(4)];
    Sgd::new(&w, 1.0)?.global_clip_norm(1.0).apply(&[c(3), c(4)])?;
    assert_is(tf::stack(&w, 0), [2.4, 3.2]);
    Ok(())
}

#[test]
fn a_variable_without_a_gradient_is_left_alone() -> Result<()> {
    let w = [v(1), v(1)];
    let sgd = Sgd::new(&w, 0.1)?;
    sgd.apply(&[Some(c(1)), None])?;
    assert_is(tf::stack(&w, 0), [0.9, 1.0]);
    assert_fails(sgd.apply(&[None, None]), ErrorKind::Unconnected, "no variable has a gradient");
    assert_fails(sgd.apply(&[c(1), c(1), c(1)]), ErrorKind::InvalidArgument, "3 gradients for 2");
    Ok(())
}

#[test]
fn a_failed_step_changes_nothing() -> Result<()> {
    let w = [v(1), Variable::builder(c([1])).name("second").validate_shape(false).build()?];
    let adam = Adam::new(&w, 0.1)?;
    assert_fails(adam.apply(&[c(1), c([1, 2])]), ErrorKind::Shape, "f32[2]");
    assert_fails(adam.apply(&[c(1), tf::constant([1.0])]), ErrorKind::DType, "second");
    assert_fails(adam.apply(&[c(1), tf::matmul(c(1), c(1))]), ErrorKind::Shape, "MatMul");
    w[1].assign([1, 2])?;
    assert_fails(adam.apply(&[c(1), c([1, 2])]), ErrorKind::Shape, "changed shape");
    assert_is(&w[0], 1);
    assert_is(adam.slot(&w[0], "m").unwrap(), 0);
    assert_is(adam.iterations(), 0);
    Ok(())
}

#[test]
fn bad_settings_are_errors() -> Result<()> {
    let w = [v(1)];
    assert_fails(Sgd::new(&[w[0].clone(), w[0].clone()], 0.1), ErrorKind::InvalidArgument, "twice");
    assert_fails(Sgd::new(&[Variable::new(1)?], 0.1), ErrorKind::DType, "i32");
    let sgd = Sgd::new(&w, 0.1)?;
    assert_fails(
        sgd.set_learning_rate(-1).and(sgd.apply(&[c(1)])),
        ErrorKind::InvalidArgument,
        "rate is -1",
    );
    assert_fails(Sgd::new(&w, f64::NAN), ErrorKind::InvalidArgument, "learning rate");
    assert_fails(
        Adam::new(&w, 0.1)?.beta_1(1.0).apply(&[c(1)]),
        ErrorKind::InvalidArgument,
        "beta_1",
    );
    assert_fails(
        Adam::new(&w, 0.1)?.clip_norm(0.0).apply(&[c(1)]),
        ErrorKind::InvalidArgument,
        "clipping",
    );
    Ok(())
}

fn rows_gradient(w: &Variable, rows: &[i32]) -> [Tensor; 1] {
    let tape = GradientTape::new();
    [tape.gradient(tf::gather(w, rows, 0), w).unwrap()]
}

#[test]
fn momentum_moves_rows_that_got_no_gradient() -> Result<()> {
    let w = [v([1, 1, 1])];
    let adam = Adam::new(&w, 0.1)?;
    adam.apply(&rows_gradient(&w[0], &[0]))?;
    assert_is(&w[0], [0.900001, 1.0, 1.0]);
    adam.apply(&rows_gradient(&w[0], &[2]))?;
    assert_is(&w[0], [0.8329961, 1.0, 0.9255873]);
    Ok(())
}

#[test]
fn duplicate_rows_are_summed_before_they_are_squared() {
    fn first_row<O: Optimizer>(make: fn(&[Variable]) -> Result<O>) -> Tensor {
        let w = [v([[1, 1]; 3])];
        make(&w).unwrap().apply(&rows_gradient(&w[0], &[0, 1, 0])).unwrap();
        assert_is(w[0].value().slice(s![2]), [1, 1]);
        w[0].value().slice(s![0, 1])
    }
    assert_is(first_row(|w| Adam::new(w, 0.1)), 0.9000008);
    assert_is(first_row(|w| RmsProp::new(w, 0.1)), 0.68377227);
    assert_is(first_row(|w| Adagrad::new(w, 0.1)), 0.90122706);
    assert_is(first_row(|w| Sgd::new(w, 0.1)), 0.8);
    assert_is(first_row(|w| Ok(Sgd::new(w, 1.0)?.global_clip_norm(1.0))), 1.0 - 2.0 / 10f64.sqrt());
}

#[test]
fn weights_of_every_float_dtype_train_together() -> Result<()> {
    let z = Variable::new(Complex::new(1.0, -2.0))?;
    let w = [Variable::new(tf::cast(1, DType::F16))?, v(1), z];
    let adam = Adam::new(&w, 0.25)?.epsilon(0.0);
    // The square of the first gradient is below the range of f16.
    adam.apply(&[tf::cast(1e-4, DType::F16), c(-3), w[2].value()])?;
    assert_is(&w[0], 0.75);
    assert_is(tf::round(&w[1] * 1000), 1250);
    assert_is(&w[2], Complex::new(0.75, -1.75));
    Ok(())
}

/// One of each kind, with the same learning rate.
fn every_kind(w: &[Variable], rate: f64) -> Result<[Box<dyn Optimizer>; 6]> {
    Ok([
        Box::new(Sgd::new(w, rate)?),
        Box::new(Sgd::new(w, rate)?.momentum(0.5).clip_norm(0.5)),
        Box::new(Adam::new(w, rate)?),
        Box::new(AdamW::new(w, rate)?.weight_decay(0.5)),
        Box::new(RmsProp::new(w, rate)?),
        Box::new(Adagrad::new(w, rate)?),
    ])
}

#[test]
fn small_steps_move_a_half_precision_variable_as_they_move_one_of_f32() -> Result<()> {
    for (dtype, rate) in [(DType::BF16, 1e-3), (DType::F16, 1e-4)] {
        let start = tf::cast([1.0, -3.0], dtype);
        let w = [v([1, -3]), Variable::new(&start)?];
        for (index, optimizer) in every_kind(&w, rate)?.iter().enumerate() {
            let step = |()| optimizer.apply(&[c([1, -1]), tf::cast([1, -1], dtype)]);
            let traced = tf::function(step);
            w[0].assign([1, -3]).and(w[1].assign(&start))?;
            (0..100).try_for_each(|_| step(()).and(traced.call(())))?;
            let values = |x: Tensor| tf::cast(x, DType::F32).to_vec::<f32>();
            let found = values(w[1].value())?;
            assert_eq!(found, values(tf::cast(&w[0], dtype))?, "{dtype} {index}");
            assert!(found[0] < 1.0);
        }
    }
    Ok(())
}

#[test]
fn a_half_precision_variable_goes_on_from_what_is_assigned_to_it() -> Result<()> {
    let half = |x: Tensor| tf::cast(x, DType::BF16);
    let w = [Variable::builder(half(c([1000]))).shape([-1]).build()?];
    let sgd = Sgd::new(&w, 1.0)?;
    // The weight cannot show this step, which must not outlast the assignment.
    sgd.apply(&[half(c([1]))])?;
    assert_is(&w[0], [1000]);
    w[0].assign([3]).and(sgd.apply(&[half(c([1]))]))?;
    assert_is(&w[0], [2]);
    w[0].assign([5, 6]).and(sgd.apply(&[half(c([1, 1]))]))?;
    assert_is(&w[0], [4, 5]);
    Ok(())
}

#[test]
fn the_learning_rate_cannot_be_set_under_a_schedule() -> Result<()> {
    let w = [v(1)];
    let sgd = Sgd::new(&w, 0.1)?.schedule(ExponentialDecay::new(0.25, 100, 0.5));
    assert_fails(sgd.set_learning_rate(0.5), ErrorKind::InvalidArgument, "schedule");
    sgd.apply(&[c(1)])?;
    assert_is(&w[0], 0.75);
    Ok(())
}

#[test]
fn a_senseless_schedule_fails_the_first_step_and_names_its_option() {
    #[track_caller]
    fn assert_refused(schedule: impl Schedule + Clone, cause: &str) {
        let w = [v(1)];
        let plain = Sgd::new(&w, 0.1).unwrap().schedule(schedule.clone());
        assert_fails(plain.apply(&[c(1)]), ErrorKind::InvalidArgument, cause);
        let warm = Sgd::new(&w, 0.1).unwrap().schedule(WarmUp::new(5, schedule));
        let traced = tf::function(|()| warm.apply(&[c(1)]));
        assert_fails(traced.call(()), ErrorKind::InvalidArgument, cause);
        assert_is(&w[0], 1);
    }
    assert_refused(ExponentialDecay::new(0.1, 0, 1.0), "decay_steps");
    assert_refused(ExponentialDecay::new(-0.1, 5, 0.5), "initial rate");
    for rate in [0.0, -0.5, f64::NAN, f64::INFINITY] {
        assert_refused(ExponentialDecay::new(0.1, 5, rate), "decay_rate");
    }
    assert_refused(CosineDecay::new(0.1, 0), "decay_steps");
    assert_refused(CosineDecay::new(0.1, 5).alpha(-0.1), "alpha");
    assert_refused(PiecewiseConstantDecay::new(0.1, [(1000, -1.0)]), "rate cannot be -1");
    assert_refused(PiecewiseConstantDecay::new(0.1, [(9, 0.2), (9, 0.3)]), "twice at step 9");
}

#[test]
fn options_at_the_edge_of_their_range_give_the_limit() -> Result<()> {
    let w = [v([1, 1])];
    let without_epsilon: [Box<dyn Optimizer>; 4] = [
        Box::new(Adam::new(&w, 0.25)?.epsilon(0.0)),
        Box::new(Adam::new(&w, 0.25)?.epsilon(0.0).beta_1(1.0 - 1e-9).beta_2(1.0 - 1e-9)),
        Box::new(RmsProp::new(&w, 0.25)?.epsilon(0.0).rho(0.0)),
        Box::new(Adagrad::new(&w, 0.25)?.epsilon(0.0).initial_accumulator_value(0.0)),
    ];
    for optimizer in without_epsilon {
        w[0].assign([1, 1]).and(optimizer.apply(&[c([0, 2])]))?;
        assert_is(tf::round(&w[0] * 1000), [1000, 750]);
    }
    assert_fails(Sgd::new(&w, f64::INFINITY), ErrorKind::InvalidArgument, "learning rate");
    let endless = Adagrad::new(&w, 0.1)?.initial_accumulator_value(f64::INFINITY);
    assert_fails(endless.apply(&[c([1, 1])]), ErrorKind::InvalidArgument, "accumulator");
    Ok(())
}

#[test]
fn gradients_whose_squares_overflow_are_clipped_to_their_norm() -> Result<()> {
    for (dtype, size) in [(DType::F32, 1e20), (DType::F64, 1e200)] {
        let w = [(); 2].map(|()| Variable::new(tf::zeros([], dtype)).unwrap());
        let gradients = [3.0, 4.0].map(|share| tf::cast(share * size, dtype));
        Sgd::new(&w, 1.0)?.global_clip_norm(1.0).apply(&gradients)?;
        assert_is(tf::stack(&w, 0), [-0.6, -0.8]);
        Sgd::new(&w, 1.0)?.clip_norm(1.0).apply(&gradients)?;
        assert_is(tf::stack(&w, 0), [-1.6, -1.8]);
    }
    Ok(())
}
