//! Trains a convolutional network to classify images.
//!
//! ```sh
//! cargo run --release --example train
//! cargo run --release --example train -- --data /usr/share/datasets/fashion-mnist --epochs 8
//! cargo run --release --example train --features gpu -- --device gpu
//! cargo build --release --example train --features mpi
//! mpirun -n 2 target/release/examples/train
//! ```

mod dataset;

use std::error::Error;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use tapeflow::data::Batches;
use tapeflow::layers::{Conv2D, Sequential};
use tapeflow::losses::{Scores, sparse_categorical_crossentropy};
use tapeflow::metrics::Accuracy;
use tapeflow::nn::{self, Padding};
use tapeflow::optimizers::{Adam, schedules::CosineDecay};
use tapeflow::train::{TensorBoard, Trainer};
use tapeflow::{self as tf, Device, Module};

use dataset::Dataset;

/// Trains a convolutional network to classify images.
#[derive(Parser)]
struct Options {
    /// A folder of MNIST-format IDX files, gzipped or not [default: built-in handwritten digits]
    #[arg(long, value_name = "DIR")]
    data: Option<PathBuf>,
    /// Passes over the training images [default: 30 for the built-in digits, else 8]
    #[arg(long, value_name = "N")]
    epochs: Option<usize>,
    /// The seed of the first weights and of the shuffling
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Where to train: cpu, gpu, or gpu:N
    #[arg(long, default_value_t)]
    device: Device,
    /// Run each step op by op, without tracing it
    #[arg(long)]
    eager: bool,
    /// Where to write the run for TensorBoard
    #[arg(long, value_name = "DIR")]
    logdir: Option<PathBuf>,
}

/// Trains a network, and returns its accuracy on the held-out images.
fn train(data: &Dataset, epochs: usize, options: &Options) -> tf::Result<f64> {
    let mut model = Sequential::builder([data.height, data.width, 1]);
    for filters in [32, 64] {
        let conv = |channels| Conv2D::builder(channels, filters, [3, 3]).padding(Padding::Same);
        let pool = |x| nn::max_pool2d(x, [2, 2], [2, 2], Padding::Same);
        model = model.with(|channels| conv(channels).build()).map(nn::relu).map(pool);
    }
    let model = model.flatten().dense(128).map(nn::relu).dense(data.classes).build()?;

    let batches = Batches::new(&data.train, 128)?.shuffle(options.seed);
    let decay = CosineDecay::new(2e-3, epochs.saturating_mul(batches.len()) as u64);
    let adam = Adam::new(&model.trainable_variables(), 0.0)?.schedule(decay);
    let loss = |labels, logits| sparse_categorical_crossentropy(labels, logits, Scores::Logits);
    let trainer = Trainer::new(&model, adam, loss).metric(Accuracy::new()).traced(!options.eager);

    let test = Batches::new(&data.test, 256)?;
    let logs = options.logdir.as_ref().map(|folder| TensorBoard::new(folder).histograms(true));
    trainer.fit(&batches).epochs(epochs).validation(&test).callbacks(logs).run()?;
    trainer.evaluate(&test)?.get("accuracy")
}

fn run(options: Options) -> Result<f64, Box<dyn Error>> {
    let (data, usual_epochs) = match &options.data {
        Some(folder) => (Dataset::read(folder)?, 8),
        None => (Dataset::digits()?, 30),
    };
    tf::random::set_seed(options.seed);
    let epochs = options.epochs.unwrap_or(usual_epochs);
    Ok(tf::device(options.device, || train(&data, epochs, &options))?)
}

fn main() -> ExitCode {
    let options = Options::parse();
    let outcome = tf::distribute::run(|strategy| {
        let accuracy = run(options)?;
        if strategy.is_chief() {
            println!("test accuracy {accuracy:.3}");
        }
        Ok(ExitCode::SUCCESS)
    });
    outcome.unwrap_or_else(|error: Box<dyn Error>| {
        eprintln!("error: {error}");
        ExitCode::FAILURE
    })
}

#[test]
fn the_network_learns_the_digits() -> Result<(), Box<dyn Error>> {
    assert!(run(Options::parse_from(["train"]))? >= 0.97);
    Ok(())
}

#[cfg(feature = "gpu")]
#[test]
#[ignore = "takes minutes on a software driver"]
fn the_network_learns_the_digits_on_a_gpu() -> Result<(), Box<dyn Error>> {
    let options = Options::parse_from(["train", "--device", "gpu"]);
    assert!(tf::config::with_strict_placement(|| run(options))? >= 0.97);
    Ok(())
}
