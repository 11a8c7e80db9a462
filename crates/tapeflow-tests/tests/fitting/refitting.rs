//! One fit after another, and changes between their epochs.

use tapeflow_tests::scratch;
use tf::losses::mean_squared_error;
use tf::optimizers::{Optimizer, Sgd};
use tf::train::*;
use tf::{Checkpoint, Error, Module, random};

use crate::prelude::*;
use crate::{EachEpoch, assert_close, column, line};

/// With a rate of a quarter, each step takes a slope half of the way to 8.
fn data() -> (Tensor, Tensor) {
    (column([1]), column([8]))
}

#[test]
fn a_fit_with_a_seed_leaves_the_threads_generator_alone() -> Result<()> {
    let model = line(0.0)?;
    let trainer = Trainer::new(&model, Sgd::new(&model.variables(), 0.25)?, mean_squared_error);
    let draw = || random::normal([], 0, 1, DType::F32);
    random::set_seed(1);
    let expected = draw();
    random::set_seed(1);
    trainer.fit(data()).seed(0).verbose(false).run()?;
    assert_is(draw(), expected);
    Ok(())
}

#[test]
fn a_layer_that_is_thawed_needs_an_optimizer() -> Result<()> {
    let model = tf::layers::Sequential::builder([1]).dense(1).dense(1).build()?;
    let first: &tf::layers::Dense = model.layer_at(0)?;
    first.set_trainable(false);
    let sgd = Sgd::new(&model.trainable_variables(), 0.01)?;
    let fit = |thaw: &dyn Fn()| {
        let trainer = Trainer::new(&model, &sgd, mean_squared_error);
        let thawing = EachEpoch(|_: &mut Run| {
            thaw();
            Ok(())
        });
        trainer.fit(data()).epochs(2).verbose(false).callback(thawing).run()
    };
    let complaint = r#""dense/kernel" has been thawed"#;
    assert_fails(fit(&|| first.set_trainable(true)), ErrorKind::InvalidArgument, complaint);
    assert_fails(fit(&|| ()), ErrorKind::InvalidArgument, complaint);
    Ok(())
}

#[test]
fn the_best_checkpoint_is_that_of_all_fits() -> Result<()> {
    let (folder, model) = (scratch(), line(0.0)?);
    let prefix = folder.path().join("best");
    let trainer = Trainer::new(&model, Sgd::new(&model.variables(), 0.25)?, mean_squared_error);
    let mut best = BestCheckpoint::new(&prefix, "val_loss");
    for rate in [0.25, 2.0] {
        trainer.optimizer().set_learning_rate(rate)?;
        trainer.fit(data()).validation(data()).verbose(false).callback(&mut best).run()?;
    }
    assert_close(model.kernel(), [[20]]);
    Checkpoint::new().track("model", &model).restore(prefix)?;
    assert_close(model.kernel(), [[4]]);
    Ok(())
}

#[test]
fn the_best_weights_come_back_though_another_callback_fails_at_the_end() -> Result<()> {
    struct Failing;
    impl Callback for Failing {
        fn on_epoch_end(&mut self, run: &mut Run) -> Result<()> {
            run.optimizer().set_learning_rate(2.0)
        }

        fn on_end(&mut self, _: &mut Run) -> Result<()> {
            Err(Error::new(ErrorKind::Io, "a full disk"))
        }
    }
    let model = line(0.0)?;
    let trainer = Trainer::new(&model, Sgd::new(&model.variables(), 0.25)?, mean_squared_error);
    let fit = trainer.fit(data()).validation(data()).epochs(2).verbose(false).callback(Failing);
    let fit = fit.callback(EarlyStopping::new("val_loss").restore_best_weights(true));
    assert_fails(fit.run(), ErrorKind::Io, "a full disk");
    assert_close(model.kernel(), [[4]]);
    Ok(())
}

#[test]
fn the_averages_are_judged_and_kept_while_the_weights_go_on() -> Result<()> {
    let model = line(0.0)?;
    let sgd = Sgd::new(&model.variables(), 0.25)?.use_ema(true).ema_momentum(0.5);
    let trainer = Trainer::new(&model, sgd, mean_squared_error);
    // The slopes are 4, 6 and 7, and their averages 4, 5 and 6.
    let history = (trainer.fit(data()).epochs(3).judge_averages(true).verbose(false))
        .validation((column([1]), column([5])))
        .callback(EarlyStopping::new("val_loss").restore_best_weights(true))
        .run()?;
    assert_eq!([history.get("loss")?, history.get("val_loss")?], [[64., 16., 4.], [1., 0., 1.]]);
    assert_close(model.kernel(), [[5]]);
    Ok(())
}
