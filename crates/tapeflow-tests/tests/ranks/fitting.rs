//! A `Trainer` among ranks, against the same program in one process.

use std::path::Path;

use tapeflow::data::{Batches, Dataset};
use tapeflow::distribute::Strategy;
use tapeflow::io::{self, NamedTensors};
use tapeflow::layers::Sequential;
use tapeflow::losses::Masked;
use tapeflow::metrics::MeanAbsoluteError;
use tapeflow::optimizers::Adam;
use tapeflow::train::{Callback, EarlyStopping, LatestCheckpoint, Run, Sharded, Trainer};
use tapeflow::{Module, random};
use tapeflow_tests::{mpirun, scratch};

use crate::prelude::*;
use crate::{launch, succeeds};

/// Has the last rank alone ask for the end, after this many steps.
struct StopAfter(usize);

impl Callback for StopAfter {
    fn on_step_end(&mut self, run: &mut Run) -> Result<()> {
        let strategy = Strategy::current();
        if run.steps_done() == self.0 && strategy.rank() + 1 == strategy.size() {
            run.stop();
        }
        Ok(())
    }
}

/// Negative labels do not count, so the ranks have unequal shares of the loss.
fn loss(y: Tensor, p: Tensor) -> Masked {
    let mask = tf::greater_equal(&y, 0);
    Masked { values: tf::select(&mask, tf::square(p - y), 0), mask }
}

/// Batches of 7, which no count of ranks here divides, and last ones of a single row.
pub(crate) fn fit(strategy: Strategy, folder: &Path, how: &str) -> Result<()> {
    random::set_seed(strategy.rank() as u64);
    let model = Sequential::builder([3]).dense(5).map(tf::tanh).dense(2).build()?;
    let adam = Adam::new(&model.trainable_variables(), 0.02)?.global_clip_norm(1.0);
    let trainer = Trainer::new(&model, adam, loss).metric(MeanAbsoluteError::new());
    let x = random::stateless_normal([22, 3], [1, 2], 0, 1, DType::F32);
    let y = tf::sin(x.slice(s![.., ..2]) + 0.5);
    let batches = Batches::new((&x, &y), 7)?.shuffle(3);

    // Rank `r` of `n` reads the rows `r`, `r + n` and so on, so together they take 6 at a step.
    let rows = |row: usize| (x.slice(s![row]), y.slice(s![row]));
    let own = |_| Ok((0..22).map(rows).shard(strategy).batch(6 / strategy.size()));
    let fit = match how {
        "fit sharded" => trainer.fit(Sharded(own)),
        "fit unlike" => trainer.fit(own),
        _ => trainer.fit(&batches),
    };
    let history = (fit.epochs(5).validation(&batches).verbose(false))
        .callback(LatestCheckpoint::new(folder.join("run")))
        .callback(EarlyStopping::new("val_loss").patience(9).restore_best_weights(true))
        .callbacks((how == "fit a part").then_some(StopAfter(6)))
        .run()?;

    if strategy.is_chief() {
        let mut results = vec![("predicted".to_owned(), trainer.predict(&x)?)];
        for (name, _) in history.epochs()[0].iter() {
            results.push((name.to_owned(), tf::constant(history.get(name)?)));
        }
        io::write(folder.join("results.npz"), &results.into_iter().collect())?;
    }
    Ok(())
}

fn results(runs: &[(usize, &str)]) -> Result<NamedTensors> {
    let folder = scratch();
    for &(ranks, how) in runs {
        match ranks {
            1 => fit(Strategy::current(), folder.path(), how)?,
            _ => succeeds(ranks, how, folder.path()),
        }
    }
    io::read(folder.path().join("results.npz"))
}

fn assert_alike(found: &NamedTensors, expected: &NamedTensors, tolerance: f64) -> Result<()> {
    assert_eq!(expected.iter().count(), 5);
    expected.iter().try_for_each(|(name, expected)| {
        assert_eq!(found[name].dims()?, expected.dims()?, "{name}");
        tf::debugging::assert_near(&found[name], expected, tolerance, name)
    })
}

#[test]
fn ranks_fit_as_one_process_does_and_go_on_to_the_same_bits() -> Result<()> {
    let (alone, whole) = (results(&[(1, "fit")])?, results(&[(3, "fit")])?);
    assert_alike(&whole, &alone, 1e-5)?;
    assert_alike(&results(&[(3, "fit a part"), (3, "fit")])?, &whole, 0.0)?;
    assert_alike(&results(&[(2, "fit a part"), (1, "fit")])?, &alone, 1e-5)
}

#[test]
fn ranks_that_read_their_own_batches_must_say_so() -> Result<()> {
    assert_alike(&results(&[(3, "fit sharded")])?, &results(&[(1, "fit sharded")])?, 1e-5)?;
    let message = launch(mpirun(2), "fit unlike", scratch().path()).unwrap_err();
    assert!(message.contains("data that is `Sharded`"), "{message}");
    Ok(())
}
