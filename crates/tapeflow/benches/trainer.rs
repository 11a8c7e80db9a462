//! Times a step through `Trainer` beside the same step traced by hand, on the models of the
//! workloads `mlp` and `cnn`. They take turns, so that both meet the same noise.

use std::time::Instant;

use tapeflow::layers::{Conv2D, Layer, Mode, Sequential};
use tapeflow::losses::{Scores, sparse_categorical_crossentropy};
use tapeflow::metrics::Accuracy;
use tapeflow::nn::{self, Padding};
use tapeflow::optimizers::{Adam, Optimizer};
use tapeflow::train::Trainer;
use tapeflow::{self as tf, DType, GradientTape, Module, Result, Tensor};

const BATCH: usize = 128;
const ROUNDS: usize = 61;

fn mlp() -> Result<Sequential> {
    Sequential::builder([784]).dense(512).map(nn::relu).dense(512).map(nn::relu).dense(10).build()
}

fn cnn() -> Result<Sequential> {
    let mut model = Sequential::builder([28, 28, 1]);
    for filters in [32, 64] {
        let conv = |channels| Conv2D::builder(channels, filters, [3, 3]).padding(Padding::Same);
        model = model.with(|channels| conv(channels).build()).map(nn::relu).max_pooling([2, 2]);
    }
    model.flatten().dense(128).map(nn::relu).dense(10).build()
}

/// Prints the trainer's time over that of the step by hand, for fits of so many `steps`. That
/// includes all that a fit does at its start and at its end.
fn race(name: &str, model: &Sequential, example: &[usize], steps: usize) -> Result<()> {
    let x = tf::random::uniform(&[&[BATCH], example].concat()[..], -1, 1, DType::F32);
    let y = tf::random::uniform([BATCH], 0, 10, DType::I32);
    // With no learning, every round has the same numbers to compute with.
    let adam = Adam::new(&model.trainable_variables(), 0.0)?;

    let by_hand = tf::function(|(x, y): (Tensor, Tensor)| {
        let tape = GradientTape::new();
        let logits = model.forward(x, Mode::Training);
        let loss = tf::reduce_mean(nn::sparse_softmax_cross_entropy_with_logits(y, logits), ..);
        adam.minimize(tape, &loss).map(|()| loss)
    });
    let loss = |y, logits| sparse_categorical_crossentropy(y, logits, Scores::Logits);
    let plain = Trainer::new(model, &adam, loss);
    let with_accuracy = Trainer::new(model, &adam, loss).metric(Accuracy::new());

    let batches = |_| Ok((0..steps).map(|_| Ok((x.clone(), y.clone()))));
    let contestants: [&dyn Fn() -> Result<()>; 3] = [
        &|| batches(0)?.try_for_each(|batch| by_hand.call(batch?)?.scalar::<f32>().map(drop)),
        &|| plain.fit(batches).verbose(false).run().map(drop),
        &|| with_accuracy.fit(batches).verbose(false).run().map(drop),
    ];
    let mut rounds = Vec::new();
    for round in 0..=ROUNDS {
        let mut seconds = [0.0; 3];
        for turn in (round..round + 3).map(|turn| turn % 3) {
            let start = Instant::now();
            contestants[turn]()?;
            seconds[turn] = start.elapsed().as_secs_f64();
        }
        // The first round traces and compiles.
        rounds.extend((round > 0).then_some(seconds));
    }
    let median = |figure: &dyn Fn([f64; 3]) -> f64| {
        let mut figures: Vec<_> = rounds.iter().copied().map(figure).collect();
        figures.sort_by(f64::total_cmp);
        figures[ROUNDS / 2]
    };
    println!(
        "{name}: {:.3} ms by hand; the trainer takes {:.3} times that, and {:.3} with accuracy",
        median(&|seconds| seconds[0] * 1e3 / steps as f64),
        median(&|seconds| seconds[1] / seconds[0]),
        median(&|seconds| seconds[2] / seconds[0]),
    );
    Ok(())
}

fn main() -> Result<()> {
    race("mlp", &mlp()?, &[784], 50)?;
    race("cnn", &cnn()?, &[28, 28, 1], 10)
}
