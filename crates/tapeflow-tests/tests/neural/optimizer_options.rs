//! What an optimizer does around its rule, where Keras has no answer to compare with.

use std::fmt;
use std::time::Duration;

use tapeflow_tests::scratch;
use tf::optimizers::schedules::WarmUp;
use tf::optimizers::*;
use tf::{Checkpoint, Complex, Module};

use crate::prelude::*;

/// A rule with the one slot `own`.
struct Formula<F>(F);

impl<F> fmt::Debug for Formula<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Formula")
    }
}

impl<F: Fn(Step, &mut Tensor) -> Result<Tensor> + Send + Sync + 'static> Rule for Formula<F> {
    fn slots(&self, _: &Variable) -> Vec<Slot> {
        vec![Slot::new("own")]
    }

    fn update(&self, step: Step, slots: &mut [Tensor]) -> Result<Tensor> {
        self.0(step, &mut slots[0])
    }
}

fn by_formula(
    w: &[Variable],
    formula: impl Fn(Step, &mut Tensor) -> Result<Tensor> + Send + Sync + 'static,
) -> Result<Descent> {
    Descent::with_rule(w, 1.0, Formula(formula))
}

fn every_kind(w: &[Variable], rate: f64) -> Result<[Descent; 14]> {
    macro_rules! all {
        ($($kind:ident)*) => { [$($kind::new(w, rate)?.into_dyn()),*] };
    }
    Ok(
        all!(Sgd Lion Adam AdamW Adamax Nadam Lamb ScheduleFreeAdamW RmsProp Adagrad Adadelta Ftrl Adafactor Muon),
    )
}

#[test]
fn every_kind_steps_every_dtype_alike() -> Result<()> {
    let (start, slope) = (c([[1, -2, 3], [0, 2, 1]]), c([[2, -1, 0], [1, 1, -3]]));
    let forms = |x: &Tensor| {
        [x.clone(), tf::cast(x, DType::F64), tf::cast(x, DType::BF16), tf::complex(x, x)]
    };
    let w = forms(&start).map(|x| Variable::new(x).unwrap());
    for optimizer in every_kind(&w, 0.125)? {
        w.iter().zip(forms(&start)).try_for_each(|(w, value)| w.assign(value))?;
        (0..3).try_for_each(|_| optimizer.apply(&forms(&slope)))?;
        let master = optimizer.slot(&w[2], "master").unwrap().value();
        for found in
            [tf::cast(&w[1], DType::F32), master, tf::math::real(&w[3]), tf::math::imag(&w[3])]
        {
            tf::debugging::assert_near(found, &w[0], 1e-4, &format!("{optimizer:?}"))?;
        }
        assert_ne!(w[0].value().to_vec::<f32>()?, start.to_vec::<f32>()?);
    }
    Ok(())
}

#[test]
fn zero_weights_zero_gradients_and_a_zero_rate_make_no_nan() -> Result<()> {
    let w = [v([[0, 0], [0, 0]]), v([0, 0]), v([[1, 2], [3, 4]])];
    for optimizer in every_kind(&w, 0.1)? {
        let optimizer = optimizer.schedule(WarmUp::new(1, 0.1)).clip_norm(1.0);
        let gradients = [c([[0, 0], [0, 0]]), c([0, 0]), c([[0, 0], [0, 1]])];
        (0..3).try_for_each(|_| optimizer.apply(&gradients))?;
        w.iter()
            .try_for_each(|w| tf::debugging::assert_all_finite(w, &format!("{optimizer:?}")))?;
    }
    Ok(())
}

#[test]
fn a_row_sparse_gradient_gives_the_step_of_the_dense_one() -> Result<()> {
    let [sparse, dense] = [(); 2].map(|()| [v([[1, 2], [3, 4], [5, 6]])]);
    let tape = GradientTape::new();
    let rows = tape.gradient(tf::square(tf::gather(&sparse[0], [2, 0, 2], 0)), &sparse)?;
    let options: [fn(Descent) -> Descent; 4] = [
        |own| own.clip_value(5.0),
        |own| own.clip_norm(5.0).loss_scale_factor(2.0),
        |own| own.gradient_accumulation_steps(2),
        |own| own.weight_decay(0.1),
    ];
    for option in options {
        for (of_rows, of_all) in every_kind(&sparse, 0.1)?.into_iter().zip(every_kind(&dense, 0.1)?)
        {
            let (of_rows, of_all) = (option(of_rows), option(of_all));
            for _ in 0..2 {
                of_rows.apply(&rows).and(of_all.apply(&[c([[2, 4], [0, 0], [20, 24]])]))?;
            }
            assert_eq!(sparse[0].value().to_vec::<f32>()?, dense[0].value().to_vec::<f32>()?);
        }
    }
    Ok(())
}

#[test]
fn a_group_has_its_own_rate_and_decay() -> Result<()> {
    let w = [v(8), v(8), v(8)];
    let sgd = Sgd::new(&w, 0.5)?.weight_decay(0.25).learning_rate_factor(&w[1], 0.5);
    sgd.weight_decay_for(&w[2..], 1.0).apply(&[c(2), c(2), c(2)])?;
    assert_is(tf::stack(&w, 0), [8 - 1 - 1, 7, 8 - 4 - 1]);

    let astray = Sgd::new(&w, 0.5)?.exclude_from_weight_decay(&v(1));
    assert_fails(astray.apply(&[c(2), c(2), c(2)]), ErrorKind::InvalidArgument, "group");
    Ok(())
}

#[test]
fn a_frozen_variable_is_left_alone_until_it_thaws() -> Result<()> {
    let w = [v([1]), v([1])];
    let sgd = Sgd::new(&w, 1.0)?.use_ema(true).ema_momentum(0.5).global_clip_norm(2.0);
    w[0].set_trainable(false);
    sgd.apply(&[c([100]), c([1])])?;
    assert_is(tf::concat(&w, 0), [1, 0]);
    w[0].set_trainable(true);
    sgd.apply(&[c([2]), c([0])]).and(sgd.finalize())?;
    assert_is(tf::concat(&w, 0), [0, 0]);
    w.set_trainable(false);
    assert_fails(sgd.apply(&[c([1]), c([1])]), ErrorKind::Unconnected, "not frozen");
    Ok(())
}

#[test]
fn averages_are_swapped_in_and_out_with_no_digit_lost() -> Result<()> {
    let half = |x| tf::cast(c([x]), DType::BF16);
    let w = [Variable::new(half(1000))?];
    let sgd = Sgd::new(&w, 1.0)?.use_ema(true).ema_momentum(0.5);
    sgd.swap_averages().and(sgd.finalize())?;
    assert_is(&w[0], [1000]);

    sgd.apply(&[half(1)]).and(sgd.apply(&[half(10)])).and(sgd.swap_averages())?;
    assert_is(&w[0], [992]);
    assert_is(sgd.slot(&w[0], "average").unwrap(), [989]);
    sgd.swap_averages()?;
    assert_is(sgd.slot(&w[0], "master").unwrap(), [989]);
    assert_is(sgd.slot(&w[0], "average").unwrap(), [994]);
    Ok(())
}

#[test]
fn a_sum_that_misses_an_update_counts_in_the_next() -> Result<()> {
    let w = [v([0]), v([0])];
    let sgd = Sgd::new(&w, 1.0)?.gradient_accumulation_steps(2);
    for second in [Some(c([4])), None, None, Some(c([2]))] {
        sgd.apply(&[Some(c([1])), second])?;
    }
    assert_is(tf::concat(&w, 0), [-2, -3]);
    assert_is(sgd.iterations(), 2);
    Ok(())
}

#[test]
fn a_loss_scale_saves_a_gradient_that_f16_rounds_to_zero() -> Result<()> {
    let w = [v([1])];
    let minimize = |sgd: Sgd| {
        let tape = GradientTape::new();
        let loss = tf::reduce_sum(tf::cast(&w[0], DType::F16) / 8192 / 8192, ..);
        sgd.minimize(tape, &loss).map(|()| w[0].value())
    };
    let sgd = || Sgd::new(&w, 8192.0 * 8192.0);
    assert_is(minimize(sgd()?)?, [1]);
    assert_is(minimize(sgd()?.dynamic_loss_scale())?, [0]);
    Ok(())
}

#[test]
fn a_nan_halves_the_scale_down_to_one_and_then_shows() -> Result<()> {
    let w = [v([1])];
    let sgd = Sgd::new(&w, 1.0)?.dynamic_loss_scale();
    (0..15).try_for_each(|_| sgd.apply(&[c([f64::NAN])]))?;
    assert_is(sgd.scale_loss(&c(1)), 1);
    assert_is(&w[0], [1]);
    sgd.apply(&[c([f64::NAN])])?;
    assert_is(tf::math::is_nan(&w[0]), [true]);
    Ok(())
}

#[test]
fn a_checkpoint_without_a_loss_scale_restores_the_first_scale() -> Result<()> {
    let (w, folder) = ([v([1])], scratch());
    let path = folder.path().join("plain");
    Checkpoint::of(&(&w, Adam::new(&w, 1.0)?)).write(&path)?;
    let adam = Adam::new(&w, 1.0)?.dynamic_loss_scale();
    adam.apply(&[c([f64::INFINITY])])?;
    assert_is(adam.scale_loss(&c(1)), 16384);
    Checkpoint::of((&w, &adam)).restore(&path)?;
    assert_is(adam.scale_loss(&c(1)), 32768);
    Ok(())
}

#[test]
fn a_step_that_fails_for_its_last_variable_or_times_out_changes_nothing() -> Result<()> {
    let w = [v([1, 2]), v([3, 4])];
    let picky = by_formula(&w, |step, own| {
        tf::debugging::assert_all_finite(&step.gradient, "the slope")?;
        *own += 1;
        Ok(step.weight - step.gradient)
    })?;
    assert!(
        picky.apply(&[c([1, 1]), c([1.0, f64::NAN])]).unwrap_err().to_string().contains("slope")
    );
    let late = tf::with_timeout(Duration::ZERO, || picky.apply(&[c([1, 1]), c([1, 1])]));
    assert_eq!(late.unwrap_err().kind(), ErrorKind::DeadlineExceeded);
    picky.apply(&[c([1, 1]), c([1, 1])])?;
    assert_is(tf::concat(&w, 0), [0, 1, 2, 3]);
    assert_is(picky.slot(&w[0], "own").unwrap(), [1, 1]);
    assert_is(picky.iterations(), 1);
    Ok(())
}

#[test]
fn a_rule_may_keep_the_old_weight_and_read_any_variable() -> Result<()> {
    let (w, factor) = ([v([1, 2])], v(2));
    let (read, itself) = (factor.clone(), w[0].clone());
    let optimizer = by_formula(&w, move |step, own| {
        let last = std::mem::replace(own, step.weight);
        Ok(&itself * &read + last + step.gradient)
    })?;
    let before = w[0].value();
    optimizer.apply(&[c([1, 1])]).and(factor.assign(10))?;
    tf::debugging::without_passes(|| optimizer.apply(&[c([0, 0])]))?;
    assert_is(&w[0], [31, 52]);
    assert_is(optimizer.slot(&w[0], "own").unwrap(), [3, 5]);
    assert_is(before, [1, 2]);
    Ok(())
}

#[test]
fn a_faulty_rule_or_constraint_is_named() -> Result<()> {
    let (w, other) = ([v([1, 2])], v(0));
    let step = |optimizer: Result<Descent>| optimizer?.apply(&[c([1, 1])]);
    let shrinking = by_formula(&w, |step, _| Ok(tf::reduce_sum(step.weight, ..)));
    assert_fails(step(shrinking), ErrorKind::Shape, "the rule");
    let widening = by_formula(&w, |step, own| {
        *own = tf::cast(&*own, DType::F64);
        Ok(step.weight)
    });
    assert_fails(step(widening), ErrorKind::DType, "own");
    let meddling = by_formula(&w, move |step, _| other.assign(1).map(|()| step.weight));
    assert_fails(step(meddling), ErrorKind::Unsupported, "cannot change a variable");
    let bound = [Variable::builder(c([1, 2])).constraint(|w| tf::reduce_sum(w, ..)).build()?];
    assert_fails(step(Sgd::new(&bound, 1.0).map(Sgd::into_dyn)), ErrorKind::Shape, "constrained");
    assert_is(&w[0], [1, 2]);
    Ok(())
}

#[test]
fn a_constraint_sees_a_weight_in_its_own_dtype() -> Result<()> {
    let (half, z) = (|x| tf::cast(c(x), DType::F16), Complex::new(3.0, 4.0));
    let mask = half([1, 0]);
    let w = [
        Variable::builder(half([4, 4])).constraint(move |w| w * &mask).build()?,
        Variable::builder(z).constraint(tf::sign).build()?,
    ];
    let sgd = Sgd::new(&w, 1.0)?;
    (0..2).try_for_each(|_| sgd.apply(&[half([1, 1]), tf::zeros_like(&w[1])]))?;
    assert_is(&w[0], [2, 0]);
    assert_is(&w[1], z / 5.0);
    Ok(())
}

#[test]
fn a_bad_option_fails_the_first_step_and_is_named() -> Result<()> {
    let w = [v([1])];
    let sgd = || Sgd::new(&w, 0.1).unwrap().into_dyn();
    for (optimizer, name) in [
        (sgd().gradient_accumulation_steps(0), "gradient_accumulation_steps"),
        (sgd().ema_momentum(1.5), "ema_momentum"),
        (sgd().ema_overwrite_frequency(0), "ema_overwrite_frequency"),
        (sgd().loss_scale_factor(0.0), "loss scale"),
        (sgd().dynamic_loss_scale_from(8.0, 0), "growth_steps"),
        (sgd().learning_rate_factor(&w, -1.0), "factor"),
        (sgd().weight_decay_for(&w, f64::NAN), "weight decay"),
        (Ftrl::new(&w, 0.1)?.learning_rate_power(0.5).into_dyn(), "learning_rate_power"),
        (Muon::new(&w, 0.1)?.rms_rate(Some(-1.0)).into_dyn(), "rms_rate"),
    ] {
        assert_fails(optimizer.apply(&[c([1])]), ErrorKind::InvalidArgument, name);
    }
    Ok(())
}

#[test]
fn minimize_refuses_a_variable_that_the_loss_does_not_reach_unless_it_is_frozen() -> Result<()> {
    let weights = [v(1), v(1)];
    let sgd = Sgd::new(&weights, 0.25)?;
    let step = || {
        let tape = GradientTape::new();
        sgd.minimize(tape, &tf::square(&weights[0]))
    };
    assert_fails(step(), ErrorKind::Unconnected, "freeze it");
    weights[1].set_trainable(false);
    step()?;
    assert_is(&weights[0], 0.5);
    Ok(())
}
