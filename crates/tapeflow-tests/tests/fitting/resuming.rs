//! Fits that are broken off, and go on from their checkpoints.

use std::panic::catch_unwind;
use std::path::Path;
use std::time::Duration;

use tapeflow_tests::{handover, scratch};
use tf::data::Dataset;
use tf::layers::{Dense, Dropout, Layer, Mode};
use tf::losses::mean_squared_error;
use tf::metrics::MeanAbsoluteError;
use tf::optimizers::{Adam, Optimizer, Sgd};
use tf::train::*;
use tf::{Error, Module, random};

use crate::prelude::*;
use crate::{EachEpoch, EachStep, assert_close, column, line};

/// Draws from a generator of its own, and from the thread's.
#[derive(Module)]
struct Noisy(Dense, tf::layers::BatchNorm, Dropout, Dense);

impl Layer for Noisy {
    fn forward(&self, x: Tensor, mode: Mode) -> Tensor {
        let hidden = self.1.call(self.0.call(tf::nn::dropout(x, 0.1)), mode == Mode::Training);
        self.3.call(self.2.forward(tf::tanh(hidden), mode))
    }
}

const EPOCHS: usize = 12;
const BATCHES: usize = 3;

/// Runs one program, whose first weights depend on `seed`. Gives its history and last weights.
fn program(folder: &Path, seed: u64, extra: impl Callback) -> Result<(History, Vec<Vec<u8>>)> {
    random::set_seed(seed);
    let norm = tf::layers::BatchNorm::new(4)?;
    let model = Noisy(Dense::new(2, 4)?, norm, Dropout::new(0.2)?, Dense::new(4, 1)?);
    let adam = Adam::new(&model.trainable_variables(), 0.3)?;
    let trainer = Trainer::new(&model, adam, mean_squared_error).metric(MeanAbsoluteError::new());
    let example = |_| {
        let x = random::normal([2], 0, 1, DType::F32);
        (x.clone(), tf::reduce_sum(x, tf::keep_dims(0)))
    };
    let data = |epoch| Ok((0..11).map(example).shuffle(5, epoch as u64).batch(4));

    let history = (trainer.fit(data).epochs(EPOCHS).validation(data).verbose(false))
        .callback(LatestCheckpoint::new(folder.join("run")).interval(Duration::from_secs(3600)))
        .callback(TensorBoard::new(folder.join("logs")))
        .callback(ReduceLrOnPlateau::new("val_loss").patience(1).factor(0.5))
        .callback(EarlyStopping::new("val_loss").patience(4).restore_best_weights(true))
        .callback(extra)
        .run()?;
    let bits = |weight: &Variable| tf::bitcast(weight, DType::U8).to_vec();
    Ok((history, model.variables().iter().map(bits).collect::<Result<_>>()?))
}

fn at_step(step: usize, act: fn(&mut Run) -> Result<()>) -> impl Callback {
    EachStep(move |run: &mut Run| if run.steps_done() == step { act(run) } else { Ok(()) })
}

fn stop(run: &mut Run) -> Result<()> {
    run.stop();
    Ok(())
}

fn fail(_: &mut Run) -> Result<()> {
    Err(Error::new(ErrorKind::Device, "a failure"))
}

fn crash(_: &mut Run) -> Result<()> {
    panic!("a crash")
}

fn nothing() -> impl Callback {
    at_step(0, crash)
}

/// The tests under `handover` have TensorBoard read the logs.
#[test]
fn a_fit_that_is_stopped_or_crashes_ends_with_the_bits_of_an_unbroken_one() -> Result<()> {
    let ((folder, _guard), whole) = (handover("resumed"), scratch());
    let expected = program(whole.path(), 0, nothing())?;
    let rates = expected.0.get("learning_rate")?;
    assert!(rates.len() >= 5 && rates[rates.len() - 1] < rates[0], "{rates:?}");

    program(&folder, 0, at_step(2, stop))?;
    assert!(catch_unwind(|| program(&folder, 1, at_step(2 * BATCHES + 2, crash)).is_ok()).is_err());
    assert!(catch_unwind(|| program(&folder, 2, EachEpoch(crash)).is_ok()).is_err());
    assert!(program(&folder, 3, at_step(3 * BATCHES + 1, fail)).is_err());
    assert!(program(&folder, 3, EachEpoch(fail)).is_err());
    // Those two failures have lost nothing, so no earlier step is taken again.
    assert!(program(&folder, 3, at_step(4 * BATCHES, crash)).is_ok_and(|found| found == expected));
    // A run that has ended takes no more steps, even one that has stopped early.
    assert_eq!(program(&folder, 5, EachStep(crash))?, expected);
    let losses = tf::constant(expected.0.get("loss")?);
    tf::io::write(folder.join("history.npz"), &[("loss", losses)].into())
}

/// A weight that counts the steps, each of which takes as many turns of a loop as its batch says.
fn counting(
    folder: &Path,
    lines: &[&str],
    epochs: usize,
    batches: &[Result<Tensor>],
) -> (Result<History>, f32) {
    let weight = v(0);
    let sgd = Sgd::new(&weight.variables(), 1.0).unwrap();
    let trainer = Trainer::with_step(&weight, &sgd, |turns: Tensor, step| {
        let tape = GradientTape::new();
        step.minimize(&sgd, tape, &-weight.value())?;
        let left = tf::while_loop(turns, |left| Ok(tf::not_equal(left, 0)), |left| Ok(left - 1))?;
        step.record("loss", left);
        Ok(())
    });
    let fit = trainer.fit(|_| Ok(batches.iter().cloned())).epochs(epochs).verbose(false);
    let fit = fit.callback(LatestCheckpoint::new(folder).settings(lines.iter().copied()));
    (fit.run(), weight.value().scalar().unwrap())
}

#[test]
fn a_timeout_or_a_bad_batch_loses_no_step_and_repeats_none() {
    let (folder, good) = (scratch(), || Ok(c(1)));
    let unread = Err(Error::new(ErrorKind::Damaged, "a bad record"));
    let (outcome, steps) = counting(folder.path(), &[], 1, &[good(), unread]);
    assert_fails(outcome, ErrorKind::Damaged, "a bad record");
    assert_eq!(steps, 1.0);

    let endless = || counting(folder.path(), &[], 1, &[Ok(c(0.5)), Ok(c(0.5))]);
    let (outcome, steps) = tf::with_timeout(Duration::from_millis(300), endless);
    assert_fails(outcome, ErrorKind::DeadlineExceeded, "timeout");
    assert_eq!(steps, 1.0);

    assert_eq!(counting(folder.path(), &[], 2, &[good(), good(), good()]).1, 6.0);
}

#[test]
fn a_checkpoint_of_another_run_is_refused() {
    let (folder, kind) = (scratch(), ErrorKind::InvalidArgument);
    let fit = |lines: &[&str], epochs| counting(folder.path(), lines, epochs, &[Ok(c(0))]).0;
    fit(&["width 3"], 2).unwrap();
    assert_fails(fit(&["width 4"], 3), kind, r#"had "width 3", and this one has "width 4""#);
    assert_fails(fit(&[], 3), kind, r#"had "width 3", and this one has """#);
    assert_fails(fit(&["width 3"], 1), kind, "has reached epoch 2, and the fit has only 1");
    assert_eq!(fit(&["width 3", "a new line"], 3).unwrap().epochs().len(), 3);
}

#[test]
fn a_callback_gets_no_other_ones_record() -> Result<()> {
    let folder = scratch();
    let fit = |epochs, callbacks: Vec<Box<dyn Callback>>| {
        let model = line(0.0)?;
        let sgd = Sgd::new(&model.trainable_variables(), 0.125)?;
        let trainer = Trainer::new(&model, sgd, mean_squared_error);
        let fit = trainer.fit((column([1]), column([4]))).epochs(epochs).verbose(false);
        fit.callback(LatestCheckpoint::new(folder.path())).callbacks(callbacks).run()
    };
    let plateau = || Box::new(ReduceLrOnPlateau::new("loss").patience(1));
    // Its record is -16, which no falling loss could beat.
    fit(2, vec![Box::new(EarlyStopping::new(Monitor::max("loss")).patience(9)), plateau()])?;
    let history = fit(5, vec![plateau(), Box::new(EarlyStopping::new("loss"))])?;
    assert_eq!(history.get("learning_rate")?, [0.125; 5]);
    Ok(())
}

#[test]
fn a_weight_of_the_loss_is_saved_with_the_model() -> Result<()> {
    let folder = scratch();
    let offset_after = |epochs| {
        let (model, offset) = (line(0.0)?, Variable::new(0f32)?);
        model.set_trainable(false);
        let sgd = Sgd::new(&offset.variables(), 0.25)?;
        let trainer = Trainer::new(&model, sgd, |y, p| mean_squared_error(y, p + &offset));
        let fit = trainer.fit((column([1]), column([8]))).epochs(epochs).verbose(false);
        fit.callback(LatestCheckpoint::new(folder.path())).run().map(|_| offset.value())
    };
    assert_close(offset_after(1)?, 4);
    assert_close(offset_after(2)?, 6);
    Ok(())
}

#[test]
fn a_timeout_does_not_break_a_callback_off() -> Result<()> {
    let (folder, model) = (scratch(), line(0.0)?);
    let sgd = Sgd::new(&model.trainable_variables(), 0.25)?;
    let trainer = Trainer::new(&model, &sgd, mean_squared_error);
    let data = || (column([1]), column([8]));
    let timeout = Duration::from_secs(2);
    let late = |_: &mut Run| {
        std::thread::sleep(timeout);
        trainer.predict(data()).map(|y| assert_close(y, [[4]]))
    };
    let fit = trainer.fit(data()).epochs(2).verbose(false).callback(EachEpoch(late));
    let fit = fit.callback(LatestCheckpoint::new(folder.path()));
    assert_fails(tf::with_timeout(timeout, || fit.run()), ErrorKind::DeadlineExceeded, "timeout");

    let rest = trainer.fit(data()).epochs(2).verbose(false);
    rest.callback(LatestCheckpoint::new(folder.path())).run()?;
    assert_close(sgd.iterations(), 2);
    Ok(())
}
