//! The commands `train` and `evaluate`.

mod callbacks;
mod class_weights;
mod classes;
mod dataset;
mod destination;
mod fit;
mod interrupt;
mod keras_file;
mod learner;
mod loss;
mod method;
mod objective;
mod options;
mod saved_model;
mod supervision;
mod weights;

use anyhow::Result;
use clap::Args;
use serde_json::{Map, Value};

use crate::messages::print;
use crate::model::Loaded;
use crate::timeout::Timeout;
pub(crate) use interrupt::Interrupted;
pub(crate) use options::Train;
use supervision::Supervision;

impl Train {
    pub(crate) fn run(self, timeout: &Timeout) -> Result<()> {
        let others = self.logdir.iter().chain(&self.checkpoint_dir);
        self.destination.check_free(self.supervision.model.is_keras(), others)?;
        // A Keras file's layers draw their streams' seeds as they are built.
        tapeflow::random::set_seed(self.seed);
        let loaded = self.supervision.model.load()?;
        self.destination.check_save(self.supervision.signature.of(&loaded)?)?;
        match loaded {
            Loaded::Saved(model) => saved_model::train(&self, &model, timeout),
            Loaded::Keras(model) => keras_file::train(&self, *model, timeout),
        }
    }
}

/// Measures a model's loss and metrics on labelled examples, and prints one line of JSON
#[derive(Args)]
pub(crate) struct Evaluate {
    #[command(flatten)]
    supervision: Supervision,
}

impl Evaluate {
    pub(crate) fn run(self) -> Result<()> {
        let loaded = self.supervision.model.load()?;
        self.supervision.signature.of(&loaded)?;
        let measures = match loaded {
            Loaded::Saved(model) => saved_model::evaluate(&self.supervision, &model),
            Loaded::Keras(model) => keras_file::evaluate(&self.supervision, *model),
        }?;
        print(Value::from(
            measures.iter().map(|(name, value)| (name.into(), value.into())).collect::<Map<_, _>>(),
        ))
    }
}
