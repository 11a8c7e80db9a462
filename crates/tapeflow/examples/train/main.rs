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
use indicatif::{ProgressBar, ProgressStyle};
use tapeflow::data::Batches;
use tapeflow::distribute::Strategy;
use tapeflow::layers::{Conv2D, Dense};
use tapeflow::nn::{self, Padding};
use tapeflow::optimizers::{Adam, Optimizer};
use tapeflow::summary::Writer;
use tapeflow::{self as tf, DType, Device, GradientTape, Module, Tensor};

use dataset::{Dataset, Examples};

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

#[derive(Module)]
struct Net {
    convolutions: [Conv2D; 2],
    hidden: Dense,
    out: Dense,
}

impl Net {
    fn new(data: &Dataset) -> tf::Result<Self> {
        let convolution =
            |from, to| Conv2D::builder(from, to, [3, 3]).padding(Padding::Same).build();
        Ok(Self {
            convolutions: [convolution(1, 32)?, convolution(32, 64)?],
            hidden: Dense::new(data.height.div_ceil(4) * data.width.div_ceil(4) * 64, 128)?,
            out: Dense::new(128, data.classes)?,
        })
    }

    fn logits(&self, mut x: Tensor) -> Tensor {
        for convolution in &self.convolutions {
            x = nn::max_pool2d(nn::relu(convolution.call(x)), [2, 2], [2, 2], Padding::Same);
        }
        let features = tf::reshape(&x, [x.dim(0), (-1).into()]);
        self.out.call(nn::relu(self.hidden.call(features)))
    }
}

fn train(
    net: &Net,
    data: &Dataset,
    epochs: usize,
    options: &Options,
) -> Result<(), Box<dyn Error>> {
    let variables = net.trainable_variables();
    let strategy = Strategy::current();
    let adam = strategy.optimizer(net, Adam::new(&variables, 1e-3)?)?;
    let batches = Batches::new(&data.train, 128)?.shuffle(options.seed);

    let step = tf::function(|batch: Examples| {
        let ((images, labels), rows) = strategy.split(batch)?;
        let tape = GradientTape::new();
        let losses = nn::sparse_softmax_cross_entropy_with_logits(labels, net.logits(images));
        let loss = tf::reduce_mean(losses, ..);
        adam.apply_weighted(&tape.gradient(&loss, &variables)?, &rows)?;
        strategy.weighted_mean(loss, rows)
    });

    let log = options.logdir.as_ref().map(Writer::new).transpose()?;
    if let Some(log) = &log
        && let Some(batch) = batches.epoch(0).next()
    {
        log.image("examples", batch.0.slice(tf::s![..3]), 0)?;
        log.function_graph(&step, batch)?;
    }

    let steps = epochs.saturating_mul(batches.len()) as u64;
    let progress =
        if strategy.is_chief() { ProgressBar::new(steps) } else { ProgressBar::hidden() };
    let progress = progress
        .with_style(ProgressStyle::with_template("{bar:40} {percent:>3}%  {eta} left  {msg}")?);
    for epoch in 0..epochs {
        adam.set_learning_rate(2e-3 * (1.0 - epoch as f64 / epochs as f64))?;
        for batch in batches.epoch(epoch) {
            let loss = step.call(batch)?;
            progress.set_message(format!("epoch {}  loss {:.3}", epoch + 1, loss.scalar::<f32>()?));
            progress.inc(1);
            log.iter().try_for_each(|log| log.scalar("train/loss", &loss, adam.iterations()))?;
        }
        if let Some(log) = &log {
            log.scalar("test/accuracy", accuracy(net, &data.test)?, adam.iterations())?;
            log.histogram("weights/out", net.out.kernel(), adam.iterations())?;
        }
    }
    progress.finish();
    Ok(())
}

fn accuracy(net: &Net, examples: &Examples) -> tf::Result<f64> {
    let mut right = 0.0;
    for (images, labels) in Batches::new(examples, 256)?.epoch(0) {
        let hits = tf::equal(tf::argmax(net.logits(images), -1), labels);
        right += f64::from(tf::reduce_sum(tf::cast(hits, DType::I32), ..).scalar::<i32>()?);
    }
    Ok(right / examples.1.dims()?[0] as f64)
}

/// Trains a network, and returns its accuracy on the held-out images.
fn run(options: Options) -> Result<f64, Box<dyn Error>> {
    let (data, usual_epochs) = match &options.data {
        Some(folder) => (Dataset::read(folder)?, 8),
        None => (Dataset::digits()?, 30),
    };
    tf::random::set_seed(options.seed);
    let learn = || {
        let net = Net::new(&data)?;
        let train = || train(&net, &data, options.epochs.unwrap_or(usual_epochs), &options);
        if options.eager {
            tf::run_functions_eagerly(train)?
        } else {
            train()?
        }
        Ok(accuracy(&net, &data.test)?)
    };
    tf::device(options.device, || Ok(learn()))?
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
