//! What one step computes, and from which data.

use tf::data::{Batches, Dataset};
use tf::layers::{Dense, Layer, Mode, add_loss};
use tf::losses::{Masked, mean_squared_error};
use tf::metrics::MeanAbsoluteError;
use tf::optimizers::Sgd;
use tf::train::{Losses, Trainer};
use tf::{Module, random};

use crate::prelude::*;
use crate::{assert_close, column, line};

fn sgd(model: &impl Module, rate: f64) -> Result<Sgd> {
    Sgd::new(&model.trainable_variables(), rate)
}

#[test]
fn measures_are_exact_over_uneven_batches() -> Result<()> {
    let (model, x) = (line(1.0)?, column([1, 2, 3, 4, 10]));
    let trainer = Trainer::new(&model, sgd(&model, 0.0)?, mean_squared_error);
    let trainer = trainer.metric(MeanAbsoluteError::new());
    let batches = Batches::new((&x, tf::zeros_like(&x)), 2)?;

    let history = trainer.fit(&batches).validation((&x, &x * 3)).verbose(false).run()?;
    for measures in [&trainer.evaluate(&batches)?, &history.epochs()[0]] {
        assert_close([measures.get("loss")?, measures.get("mean_absolute_error")?], [26, 4]);
    }
    assert_close(history.get("val_loss")?, [104]);
    assert_fails(history.get("val_los"), ErrorKind::NotFound, r#""val_loss""#);
    assert_is(trainer.predict(&batches)?, &x);
    assert_is(trainer.predict(&x)?, &x);
    Ok(())
}

#[test]
fn a_dataset_is_started_anew_for_each_epoch() -> Result<()> {
    let model = line(0.0)?;
    let trainer = Trainer::new(&model, sgd(&model, 0.0)?, mean_squared_error);
    let dataset = |epoch: usize| Ok((0..5).map(move |_| (c([1]), c([epoch as i32]))).batch(2));

    let history = trainer.fit(dataset).epochs(3).verbose(false).run()?;
    assert_close(history.get("loss")?, [0, 1, 4]);

    let empty = |_| Ok(Vec::<Result<(Tensor, Tensor)>>::new());
    assert_fails(trainer.fit(empty).run(), ErrorKind::InvalidArgument, "no batches in epoch 1");
    assert_fails(trainer.evaluate(empty), ErrorKind::InvalidArgument, "no batches");
    Ok(())
}

#[test]
fn plain_tensors_are_shuffled_for_training_alone() -> Result<()> {
    let (model, x) = (line(1.0)?, tf::reshape(tf::linspace(0f32, 1f32, 70), [-1, 1]));
    let weight_after = |seed| {
        model.kernel().assign([[1.0]])?;
        let trainer = Trainer::new(&model, sgd(&model, 0.5)?, mean_squared_error);
        trainer.fit((&x, tf::square(&x))).seed(seed).verbose(false).run()?;
        assert_is(trainer.predict(&x)?, model.call(&x));
        model.kernel().value().to_vec::<f32>()
    };
    assert_eq!(weight_after(1)?, weight_after(1)?);
    assert_ne!(weight_after(1)?, weight_after(2)?);
    Ok(())
}

#[test]
fn weights_scale_the_loss_and_only_the_weighted_metrics() -> Result<()> {
    let (model, x, y) = (line(1.0)?, column([1, 2, 4]), column([0, 1, 1]));
    let trainer = Trainer::new(&model, sgd(&model, 0.0)?, mean_squared_error)
        .metric(MeanAbsoluteError::new())
        .weighted_metric(MeanAbsoluteError::new())
        .class_weights([3.0, 0.5]);
    let data = (&x, &y, c([1, 0, 2]));

    let history = trainer.fit(&data).validation(&data).verbose(false).run()?;
    // The errors are 1, 1 and 3. Class weights count in training alone.
    let names = ["loss", "val_loss", "mean_absolute_error", "val_weighted_mean_absolute_error"];
    let found = names.map(|name| history.get(name).unwrap()[0]);
    assert_close(found, [(3.0 + 9.0) / 3.0, (1.0 + 18.0) / 3.0, 5.0 / 3.0, 7.0 / 3.0]);

    let trainer = trainer.class_weights([1.0; 3]);
    assert_fails(trainer.fit(&data).run(), ErrorKind::InvalidArgument, "3 weights for 2 classes");
    let mean = |y: Tensor, p: Tensor| tf::reduce_mean(p - y, ..);
    let trainer = Trainer::new(&model, sgd(&model, 0.0)?, mean);
    assert_fails(trainer.evaluate(&data), ErrorKind::Shape, "must not take their mean");
    Ok(())
}

#[test]
fn a_masked_loss_is_a_mean_over_what_counts() -> Result<()> {
    let model = line(1.0)?;
    let loss = |y: Tensor, p: Tensor| {
        let mask = tf::greater_equal(&y, 0);
        Masked { values: tf::select(&mask, tf::square(p - y), 0), mask }
    };
    let trainer = Trainer::new(&model, sgd(&model, 0.01)?, loss);
    let history = trainer.fit((column([1, 5, 3]), column([0, -1, 0]))).verbose(false).run()?;
    assert_close(history.get("loss")?, [5]);
    assert_is(model.kernel(), [[0.9]]);
    Ok(())
}

/// Gives the sum of its inputs and their difference, and is charged for its first weight.
#[derive(Module)]
struct Mixer(Dense, Dense);

impl Layer<(Tensor, Tensor), (Tensor, Tensor)> for Mixer {
    fn forward(&self, (a, b): (Tensor, Tensor), _: Mode) -> (Tensor, Tensor) {
        add_loss(tf::reduce_sum(self.0.kernel(), ..) * 100);
        (self.0.call(&a + &b), self.1.call(a - b))
    }
}

#[test]
fn several_outputs_have_their_own_losses_and_metrics() -> Result<()> {
    let model = Mixer(line(1.0)?, line(1.0)?);
    let loss = |y: (Tensor, Tensor), p: (Tensor, Tensor)| {
        let sum = Losses::default().term("sum", mean_squared_error(y.0, p.0), 1.0);
        sum.term("gap", mean_squared_error(y.1, p.1), 0.5)
    };
    let trainer = Trainer::new(&model, sgd(&model, 0.01)?, loss).metric_of(
        "gap",
        MeanAbsoluteError::new(),
        |y, p| (y.1.clone(), p.1.clone()),
    );
    let (x, y) = ((column([3]), column([1])), (column([0]), column([0])));

    let history = trainer.fit((&x, &y)).verbose(false).run()?;
    let expected =
        "loss 118.0000, sum_loss 16.0000, gap_loss 4.0000, gap_mean_absolute_error 2.0000";
    assert_eq!(history.epochs()[0].to_string(), expected);
    let (sum, gap) = trainer.predict(&x)?;
    assert_is(tf::concat([sum, gap], 1), [[4.0 * (1.0 - 1.32), 2.0 * (1.0 - 0.04)]]);
    Ok(())
}

#[test]
fn a_step_of_ones_own_may_have_two_optimizers_and_draw_its_own_data() -> Result<()> {
    let players = (v(0), v(0));
    let (first, second) = (sgd(&players.0, 0.25)?, sgd(&players.1, 0.5)?);
    let step = |(): (), step: &mut tf::train::Step| {
        let goal = c(8);
        let turns = [(&first, &players.0, goal), (&second, &players.1, players.0.value())];
        for (optimizer, own, goal) in turns {
            let tape = GradientTape::new();
            step.minimize(optimizer, tape, &tf::square(own - tf::stop_gradient(goal)))?;
        }
        step.record("noise", random::uniform([], 0, 1, DType::F32));
        Ok(())
    };
    let twice = |_| Ok([Ok(()), Ok(())]);
    let forgetful = Trainer::with_step(&players, &first, step);
    assert_fails(forgetful.fit(twice).run(), ErrorKind::InvalidArgument, "`also_optimizer`");

    let trainer = forgetful.also_optimizer(&second);
    let noise = trainer.fit(twice).epochs(1).verbose(false).run()?.get("noise")?;
    assert!((0.0..1.0).contains(&noise[0]));
    trainer.evaluate(twice)?;
    assert_is(tf::stack([&players.0, &players.1], 0), [6, 4]);
    Ok(())
}

#[test]
fn a_variable_that_would_not_be_trained_is_an_error() -> Result<()> {
    let (model, spare, data) = (Dense::new(1, 1)?, v(0), (column([1]), column([2])));
    let trainer = Trainer::new(&model, sgd(&(&model, &spare), 0.1)?, mean_squared_error);
    assert_fails(trainer.fit(&data).run(), ErrorKind::Unconnected, "freeze it");
    spare.set_trainable(false);
    trainer.fit(&data).verbose(false).run()?;

    model.kernel().set_trainable(false);
    let trainer = Trainer::new(&model, sgd(&model, 0.1)?, mean_squared_error);
    model.set_trainable(true);
    assert_fails(trainer.fit(&data).run(), ErrorKind::InvalidArgument, "has been thawed");
    Ok(())
}

#[test]
fn a_layer_that_is_frozen_between_two_fits_stays_as_it_is() -> Result<()> {
    let (model, data) = (Dense::new(1, 1)?, (column([1]), column([20])));
    let trainer = Trainer::new(&model, sgd(&model, 0.1)?, mean_squared_error);
    trainer.fit(&data).verbose(false).run()?;
    model.kernel().set_trainable(false);
    let [kernel, bias] = [model.kernel(), model.bias().unwrap()].map(Variable::value);

    trainer.fit(&data).verbose(false).run()?;
    assert_is(model.kernel(), kernel);
    assert_ne!(model.bias().unwrap().value().to_vec::<f32>()?, bias.to_vec::<f32>()?);
    Ok(())
}
