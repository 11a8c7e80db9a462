use std::path::Path;
use std::process::Command;

use tapeflow::data::Batches;
use tapeflow::distribute::Strategy;
use tapeflow::io::{self, NamedTensors};
use tapeflow::layers::{Dense, Embedding};
use tapeflow::optimizers::{Optimizer, Sgd};
use tapeflow::{Checkpoint, CheckpointManager, Module};
use tapeflow_tests::{listing, mpirun, scratch};

use crate::prelude::*;
use crate::{launch, succeeds};

const STEPS: usize = 50;

#[derive(Module)]
struct Model {
    table: Embedding,
    layers: [Dense; 2],
}

impl Model {
    fn with_optimizer(seed: usize) -> Result<(Self, Sgd)> {
        tf::random::set_seed(seed as u64);
        let model =
            Self { table: Embedding::new(30, 4)?, layers: [Dense::new(4, 8)?, Dense::new(8, 1)?] };
        let sgd = Sgd::new(&model.trainable_variables(), 0.05)?.momentum(0.5).global_clip_norm(1.0);
        Ok((model, sgd))
    }

    fn gradients(&self, (tokens, y): (Tensor, Tensor)) -> Result<Vec<Tensor>> {
        let tape = GradientTape::new();
        let guess = self.layers[1].call(tf::tanh(self.layers[0].call(self.table.call(tokens))));
        tape.gradient(tf::reduce_mean(tf::square(guess - y), ..), &self.trainable_variables())
    }
}

/// Batches of 7, which no count of ranks here divides, and last ones of a single row.
fn batches() -> Result<Vec<(Tensor, Tensor)>> {
    let tokens = tf::random::stateless_uniform([22], [1, 2], 0, 30, DType::I32);
    let y = tf::reshape(tf::sin(tf::cast(&tokens, DType::F32)), [-1, 1]);
    let batches = Batches::new((tokens, y), 7)?.shuffle(3);
    Ok((0..).flat_map(|epoch| batches.epoch(epoch)).take(STEPS).collect())
}

/// Goes on from the latest checkpoint. Rank 1 is killed in step `fatal`.
pub(crate) fn train(strategy: Strategy, folder: &Path, fatal: Option<usize>) -> Result<()> {
    let (model, sgd) = Model::with_optimizer(strategy.rank())?;
    let sgd = strategy.optimizer(&model, sgd)?;
    let checkpoint = Checkpoint::new().track("model", &model).track("optimizer", &sgd);
    let manager = CheckpointManager::new(folder.join("run")).max_to_keep(1);
    manager.restore_latest(&checkpoint)?;

    let step = |batch: (Tensor, Tensor)| {
        let (part, rows) = strategy.split(batch)?;
        sgd.apply_weighted(&model.gradients(part)?, rows)
    };
    let (traced, done) = (tf::function(step), sgd.iterations().value().scalar::<i64>()? as usize);
    for (number, batch) in (1..).zip(batches()?).skip(done) {
        if fatal == Some(number) && strategy.rank() == 1 {
            Command::new("sh").args(["-c", "kill -KILL $PPID"]).status().unwrap();
        }
        if number % 3 == 0 { step(batch) } else { traced.call(batch) }?;
        if number % 10 == 0 {
            manager.save(&checkpoint)?;
        }
    }
    io::write(folder.join(format!("{}.npz", strategy.rank())), &NamedTensors::of(&model)?)
}

fn flat(weights: &NamedTensors) -> Vec<f32> {
    weights.iter().flat_map(|(_, weight)| weight.to_vec::<f32>().unwrap()).collect()
}

/// Checks that the ranks have ended with one set of bits, near those of one process that knows
/// nothing of ranks, and gives them.
pub(crate) fn checked_weights(ranks: usize, folder: &Path) -> Result<Vec<u32>> {
    let (model, sgd) = Model::with_optimizer(0)?;
    let start = flat(&NamedTensors::of(&model)?);
    batches()?.into_iter().try_for_each(|batch| sgd.apply(&model.gradients(batch)?))?;
    let expected = flat(&NamedTensors::of(&model)?);
    let distance = |weights: &[f32]| {
        weights.iter().zip(&expected).map(|(a, b)| (a - b).abs()).max_by(f32::total_cmp).unwrap()
    };

    let of_rank = |rank| flat(&io::read(folder.join(format!("{rank}.npz"))).unwrap());
    let bits = |rank| of_rank(rank).into_iter().map(f32::to_bits).collect::<Vec<_>>();
    println!("{ranks} ranks are within {:e}", distance(&of_rank(0)));
    assert!(distance(&of_rank(0)) < 1e-5 && distance(&start) > 0.1);
    assert!((1..ranks).all(|rank| bits(rank) == bits(0)));
    Ok(bits(0))
}

#[test]
fn ranks_give_the_weights_of_one_process() -> Result<()> {
    for ranks in 1..=4 {
        let folder = scratch();
        succeeds(ranks, "train", folder.path());
        checked_weights(ranks, folder.path())?;
        assert_eq!(
            listing(folder.path().join("run")),
            ["checkpoint", "ckpt-5.data-00000-of-00001", "ckpt-5.index"]
        );
    }
    Ok(())
}

#[test]
fn a_killed_rank_ends_the_job_which_goes_on_with_any_number() -> Result<()> {
    let unbroken = scratch();
    succeeds(3, "train", unbroken.path());
    for ranks in [3, 2] {
        let folder = scratch();
        assert!(launch(mpirun(3), "train and die", folder.path()).is_err());
        assert_eq!(listing(&folder), ["run"]);
        assert_eq!(listing(folder.path().join("run"))[2], "ckpt-2.index");
        succeeds(ranks, "train", folder.path());
        let weights = checked_weights(ranks, folder.path())?;
        assert!(ranks != 3 || weights == checked_weights(3, unbroken.path())?);
    }
    Ok(())
}
