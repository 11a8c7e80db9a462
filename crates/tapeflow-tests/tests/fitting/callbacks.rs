//! The built-in callbacks, on measures that follow a script.

use tapeflow_tests::scratch;
use tf::losses::mean_squared_error;
use tf::optimizers::Sgd;
use tf::train::*;
use tf::{Checkpoint, Module};

use crate::prelude::*;
use crate::{EachEpoch, EachStep, assert_close, column, line};

/// A fit whose one weight counts its epochs, and whose measure `name` follows `script`. Gives the
/// history and the weight.
fn scripted(name: &str, script: &[f64], callback: impl Callback) -> Result<(History, Variable)> {
    let weight = v(0);
    let sgd = Sgd::new(&weight.variables(), 1.0)?;
    let trainer = Trainer::with_step(&weight, &sgd, |_: Tensor, step| {
        let tape = GradientTape::new();
        step.minimize(&sgd, tape, &-weight.value())
    });
    let follow = |run: &mut Run| {
        run.record(name, script[run.epochs_done() - 1]);
        Ok(())
    };
    let fit = trainer.fit(c([0])).epochs(script.len()).verbose(false);
    Ok((fit.callback(EachEpoch(follow)).callback(callback).run()?, weight.clone()))
}

#[test]
fn early_stopping_waits_and_then_restores_the_best_weights() -> Result<()> {
    let script = [5.0, 4.0, 4.5, 3.0, 2.95, 3.0, 1.0];
    let outcome = |name, stopping: EarlyStopping| {
        let (history, weight) = scripted(name, &script, stopping)?;
        Result::Ok((history.epochs().len(), weight.value().scalar::<f32>()?))
    };
    let patient =
        |monitor: Monitor| EarlyStopping::new(monitor).patience(2).restore_best_weights(true);
    assert_eq!(outcome("loss", EarlyStopping::new("loss"))?, (3, 3.0));
    assert_eq!(outcome("loss", EarlyStopping::new("loss").start_from_epoch(2))?, (6, 6.0));
    assert_eq!(outcome("loss", patient("loss".into()))?, (7, 7.0));
    assert_eq!(outcome("loss", patient("loss".into()).min_delta(0.1))?, (6, 4.0));
    assert_eq!(outcome("accuracy", patient("accuracy".into()))?, (3, 1.0));
    assert_eq!(outcome("gain", patient(Monitor::max("gain")))?, (3, 1.0));

    let refused = |name: &str, kind, part| {
        assert_fails(outcome("loss", EarlyStopping::new(name)), kind, part);
    };
    refused("gain", ErrorKind::InvalidArgument, "`Monitor::max`");
    refused("val_loss", ErrorKind::InvalidArgument, "no validation data");
    refused("accuracy", ErrorKind::NotFound, r#"the measures are "loss""#);
    Ok(())
}

#[test]
fn a_plateau_lowers_the_rate_down_to_its_least() -> Result<()> {
    let plateau = ReduceLrOnPlateau::new("loss").factor(0.5).patience(2).cooldown(2).min_lr(0.2);
    let (history, _) = scripted("loss", &[1.0; 13], plateau)?;
    let rates = [1.0, 1.0, 1.0, 0.5, 0.5, 0.5, 0.25, 0.25, 0.25, 0.2, 0.2, 0.2, 0.2];
    assert_close(history.get("learning_rate")?, rates);
    Ok(())
}

#[test]
fn the_best_checkpoint_holds_the_best_epoch() -> Result<()> {
    let folder = scratch();
    let prefix = folder.path().join("best");
    let (_, weight) = scripted("loss", &[3.0, 1.0, 2.0], BestCheckpoint::new(&prefix, "loss"))?;
    Checkpoint::new().track("model", &weight).restore(&prefix)?;
    assert_is(&weight, 2);

    let blocked = BestCheckpoint::new(folder.path().join("best.index/best"), "loss");
    assert!(scripted("loss", &[], blocked).is_err());
    Ok(())
}

#[test]
fn a_loss_that_is_not_finite_ends_the_fit_with_the_best_weights() -> Result<()> {
    let model = line(0.0)?;
    let trainer = Trainer::new(&model, Sgd::new(&model.variables(), 0.25)?, mean_squared_error);
    let data = |epoch| Ok([Ok((column([1]), column([if epoch < 2 { 4.0 } else { f32::NAN }])))]);
    let stopping = EarlyStopping::new("loss").patience(9).restore_best_weights(true);
    let outcome = trainer.fit(data).epochs(5).verbose(false).callback(stopping).run();
    assert_fails(outcome, ErrorKind::NotFinite, "the loss is NaN in step 3 (epoch 3/5)");
    assert_is(model.kernel(), [[3]]);
    Ok(())
}

#[test]
fn a_callback_sees_each_step_and_can_stop_within_an_epoch() -> Result<()> {
    let (model, x, mut seen) = (line(1.0)?, column([1, 2, 3]), Vec::new());
    let trainer = Trainer::new(&model, Sgd::new(&model.variables(), 0.0)?, mean_squared_error);
    let watch = |run: &mut Run| {
        seen.push([run.step_measures().get("loss")?, run.measures().get("loss")?]);
        if run.steps_done() == 5 {
            run.stop();
        }
        Ok(())
    };
    let batches = tf::data::Batches::new((&x, tf::zeros_like(&x)), 1)?;
    let history = trainer.fit(batches).epochs(9).verbose(false).callback(EachStep(watch)).run()?;
    assert_eq!(history.epochs().len(), 1);
    assert_eq!(seen, [[1.0, 1.0], [4.0, 2.5], [9.0, 14.0 / 3.0], [1.0, 1.0], [4.0, 2.5]]);
    Ok(())
}
