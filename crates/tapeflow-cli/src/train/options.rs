//! The options of `train`.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::Args;
use glob::Pattern;

use super::class_weights::ClassWeights;
use super::destination::Destination;
use super::supervision::Supervision;

/// Fine-tunes a Keras file or a SavedModel, and saves it for Keras or TensorFlow to load
///
/// A Keras file has its own loss, metrics and optimizer, which options replace.
#[derive(Args)]
pub(crate) struct Train {
    #[command(flatten)]
    pub(super) supervision: Supervision,
    /// Give a Keras file's model a new last layer, which scores this many classes
    #[arg(long, value_name = "N")]
    pub(super) classes: Option<NonZeroUsize>,
    /// How much each class counts: `balanced`, or weights such as `cat=1,dog=2.5`
    #[arg(long, value_name = "WEIGHTS")]
    pub(super) class_weights: Option<ClassWeights>,
    /// How much the loss of one output of a Keras file counts; may be repeated
    #[arg(long, value_name = "OUTPUT=W")]
    pub(super) loss_weight: Vec<String>,
    /// Train a SavedModel's signature as it serves, without the training mode, regularisers or
    /// constraints
    #[arg(long)]
    pub(super) inference_mode: bool,
    /// sgd, adam, adamw, rmsprop or adagrad, or for a Keras file any of Keras's, with Keras's
    /// defaults [default: the Keras file's, or else adam]
    #[arg(long, value_name = "NAME")]
    pub(super) optimizer: Option<String>,
    /// The size of a step [default: the checkpoint's or the Keras file's, or else Keras's default]
    #[arg(long, value_name = "R", value_parser = learning_rate, allow_negative_numbers = true)]
    pub(super) learning_rate: Option<f64>,
    #[arg(long, default_value = "1", value_name = "N")]
    pub(super) epochs: NonZeroUsize,
    /// Take the examples in the file's order
    #[arg(long)]
    pub(super) no_shuffle: bool,
    /// Decides the order of the examples, those held out, and the model's own random numbers
    #[arg(long, default_value_t = 0, value_name = "N")]
    pub(super) seed: u64,
    /// Leave alone the variables whose key or name matches, or whose layer does; may be repeated
    #[arg(long, value_name = "GLOB")]
    pub(super) freeze: Vec<Pattern>,
    /// Train those of a Keras file's frozen layers that match; may be repeated
    #[arg(long, value_name = "GLOB")]
    pub(super) unfreeze: Vec<Pattern>,
    /// Examples to measure the loss on after each epoch, kept as the data is
    #[arg(long, value_name = "V", group = "held_out")]
    pub(super) validation: Option<PathBuf>,
    /// Hold out this share of the data for that
    #[arg(long, value_name = "SHARE", value_parser = share, group = "held_out")]
    pub(super) validation_split: Option<f64>,
    /// Stop after this many epochs without a better validation loss, and keep the best weights
    #[arg(long, value_name = "PATIENCE", requires = "held_out")]
    pub(super) early_stopping: Option<NonZeroUsize>,
    /// Write the loss, the weights' histograms and the graph there, for TensorBoard
    #[arg(long, value_name = "DIR")]
    pub(super) logdir: Option<PathBuf>,
    /// Keep checkpoints there, and go on from the latest if there is one
    #[arg(long, value_name = "DIR")]
    pub(super) checkpoint_dir: Option<PathBuf>,
    #[command(flatten)]
    pub(super) destination: Destination,
}

fn learning_rate(text: &str) -> Result<f64> {
    let rate = text.parse()?;
    ensure!((0.0..=f32::MAX.into()).contains(&rate), "expected a finite number, and not below 0");
    Ok(rate)
}

fn share(text: &str) -> Result<f64> {
    let share = text.parse()?;
    ensure!(0.0 < share && share < 1.0, "expected a number between 0 and 1, such as 0.2");
    Ok(share)
}

impl Train {
    /// The settings that decide the batches.
    pub(super) fn batching(&self) -> [String; 2] {
        [
            format!("--batch-size {}", self.supervision.batch_size),
            format!("--seed {}{}", self.seed, if self.no_shuffle { " --no-shuffle" } else { "" }),
        ]
    }
}
