//! The command `train`.

mod checkpoints;
mod dataset;
mod epochs;
mod interrupt;
mod logs;
mod loss;
mod means;
mod objective;
mod trainer;

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum};
use glob::Pattern;
use tapeflow::distribute::Strategy;
use tapeflow::saved_model::SavedModel;
use tapeflow::{Module, Variable};

use crate::devices::on_host;
use crate::model::{ModelPath, SignatureName, output_name};
use crate::output::check_free;
use checkpoints::{Checkpoints, checksum};
use dataset::Dataset;
use epochs::{Ending, Epochs};
pub(crate) use interrupt::Interrupted;
use logs::Logs;
use loss::Loss;
use objective::Objective;
use trainer::{Method, Trainer};

/// Fine-tunes a SavedModel, and saves it for TensorFlow to load
#[derive(Args)]
pub(crate) struct Train {
    #[command(flatten)]
    model: ModelPath,
    #[command(flatten)]
    signature: SignatureName,
    /// The labels and the signature's inputs, with one row for each example
    #[arg(long, value_name = "D.npz")]
    data: PathBuf,
    /// The name of the labels among those arrays
    #[arg(long, value_name = "KEY")]
    labels: String,
    /// The output that the labels are for [default: the only one]
    #[arg(long, value_name = "OUTPUT")]
    of: Option<String>,
    #[arg(long)]
    loss: loss::Kind,
    /// Take that output for logits, and not probabilities
    #[arg(long)]
    from_logits: bool,
    /// With Keras's defaults
    #[arg(long, default_value = "adam")]
    optimizer: Method,
    #[arg(long, default_value_t = 1e-3, value_name = "R")]
    learning_rate: f64,
    /// The examples of one step, which the ranks of an MPI job share
    #[arg(long, default_value = "32", value_name = "N")]
    batch_size: NonZeroUsize,
    #[arg(long, default_value = "1", value_name = "N")]
    epochs: NonZeroUsize,
    /// Take the examples in the file's order
    #[arg(long)]
    no_shuffle: bool,
    /// Decides the order of the examples, and the model's own random numbers
    #[arg(long, default_value_t = 0, value_name = "N")]
    seed: u64,
    /// Leave alone the variables whose key or name matches; may be repeated
    #[arg(long, value_name = "GLOB")]
    freeze: Vec<Pattern>,
    /// Examples to measure the loss on after each epoch, named as in the data
    #[arg(long, value_name = "V.npz")]
    validation: Option<PathBuf>,
    /// Write the loss, the weights' histograms and the graph there, for TensorBoard
    #[arg(long, value_name = "DIR")]
    logdir: Option<PathBuf>,
    /// Keep checkpoints there, and go on from the latest if there is one
    #[arg(long, value_name = "DIR")]
    checkpoint_dir: Option<PathBuf>,
    /// The folder of the new SavedModel
    #[arg(long, value_name = "NEW")]
    output: PathBuf,
    /// Replace the SavedModel that is there
    #[arg(long)]
    force: bool,
}

impl Train {
    pub(crate) fn run(self) -> Result<()> {
        check_free(&self.output, self.force)?;
        self.check_apart()?;
        let model = self.model.load()?;
        model.check_save(&self.output)?;
        let signature = self.signature.of(&model)?;
        let objective = Objective {
            strategy: Strategy::current(),
            model: &model,
            signature,
            output: output_name(signature, self.of.as_deref())?,
            loss: Loss { kind: self.loss, from_logits: self.from_logits },
        };
        let data = self.read(&self.data, &objective, (!self.no_shuffle).then_some(self.seed))?;
        let validation =
            self.validation.as_ref().map(|path| self.read(path, &objective, None)).transpose()?;

        let trainer = Trainer::new(
            &objective,
            self.chosen_variables(&model)?,
            self.optimizer,
            self.learning_rate,
        )?;
        let checkpoints = self.checkpoint_dir.as_ref().map(|folder| {
            Checkpoints::new(folder, &trainer, on_host(|| self.settings(&objective, &data))?)
        });
        let epochs = Epochs {
            trainer: &trainer,
            data: &data,
            validation: validation.as_ref(),
            count: self.epochs.get(),
            seed: self.seed,
            checkpoints: checkpoints.transpose()?,
            logs: Logs::new(self.logdir.clone()),
        };
        let ending = epochs.run()?;
        trainer.check_finite()?;
        match (ending, &self.checkpoint_dir) {
            (Ending::Finished, _) => Ok(model.save(&self.output)?),
            (Ending::Interrupted, Some(folder)) => {
                Err(Interrupted::Resumable(folder.clone()).into())
            }
            (Ending::Interrupted, None) => {
                let path = interrupt::free_path_beside(&self.output)?;
                model.save(&path)?;
                Err(Interrupted::Saved(path).into())
            }
        }
    }

    /// What the run writes on its way would make a new `--output` a folder that may not be
    /// replaced.
    fn check_apart(&self) -> Result<()> {
        let output = std::path::absolute(&self.output)?;
        for folder in self.logdir.iter().chain(&self.checkpoint_dir) {
            let is_inside = std::path::absolute(folder)?.starts_with(&output);
            ensure!(!is_inside, "{folder:?} lies in --output, which is for the model alone");
        }
        Ok(())
    }

    /// Reads examples, and tries the model on the first, so that no mistake waits for its turn.
    fn read(&self, path: &Path, objective: &Objective, seed: Option<u64>) -> Result<Dataset> {
        let data =
            Dataset::read(path, &self.labels, objective.signature, self.batch_size.get(), seed)?;
        objective.check(&data).with_context(|| format!("with the examples in {path:?}"))?;
        Ok(data)
    }

    /// All that a run must keep the same to go on from a checkpoint. It is stored there.
    fn settings(&self, objective: &Objective, data: &Dataset) -> Result<Vec<String>> {
        fn name(choice: impl ValueEnum) -> String {
            choice.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
        }
        let mut weights = objective.model.trainable_variables();
        weights.retain(Variable::is_initialized);
        Ok(vec![
            data.fingerprint()?,
            format!(
                "a model with weights of checksum {:08x}",
                checksum(weights.iter().map(Variable::value))?
            ),
            format!("--signature {:?} --of {:?}", objective.signature.name(), objective.output),
            format!("--batch-size {}", self.batch_size),
            format!("--seed {}{}", self.seed, if self.no_shuffle { " --no-shuffle" } else { "" }),
            format!("--optimizer {}", name(self.optimizer)),
            format!(
                "--loss {}{}",
                name(self.loss),
                if self.from_logits { " --from-logits" } else { "" }
            ),
        ])
    }

    /// The trainable variables that are not frozen, with their keys.
    fn chosen_variables(&self, model: &SavedModel) -> Result<Vec<(String, Variable)>> {
        let matches = |pattern: &Pattern, (key, variable): &(String, Variable)| {
            [key, variable.name(), variable.name().trim_end_matches(":0")]
                .iter()
                .any(|text| pattern.matches(text))
        };
        let mut variables = model.named_variables();
        for pattern in &self.freeze {
            ensure!(
                variables.iter().any(|variable| matches(pattern, variable)),
                "--freeze {:?} matches no variable; `tapeflow show` lists them",
                pattern.as_str()
            );
        }
        variables.retain(|named @ (_, variable)| {
            variable.trainable()
                && variable.dtype().is_differentiable()
                && !self.freeze.iter().any(|pattern| matches(pattern, named))
        });
        ensure!(!variables.is_empty(), "no variable is left to train");
        Ok(variables)
    }
}
