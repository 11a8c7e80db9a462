//! The command `train`.

mod callbacks;
mod composite;
mod dataset;
mod destination;
mod interrupt;
mod learner;
mod loss;
mod method;
mod objective;
mod weights;

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use clap::{Args, ValueEnum};
use glob::Pattern;
use tapeflow::saved_model::{Predictor, SavedModel, Signature};
use tapeflow::train::{LatestCheckpoint, ProgressBar, Step, TensorBoard, Trainer};
use tapeflow::{CheckpointManager, ErrorKind, Module};

use crate::devices::on_host;
use crate::messages::note;
use crate::model::{ModelPath, SignatureName, output_name};
use crate::timeout::Timeout;
use callbacks::{EachStepFinite, PureValidation, Report, Resumption};
use dataset::{Dataset, checksum};
use destination::Destination;
pub(crate) use interrupt::Interrupted;
use interrupt::{Cause, Interrupt, Work};
use learner::Learner;
use loss::Loss;
use method::Method;
use objective::{Objective, Regime};
use weights::Weights;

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
    /// Train the signature as it serves, without the training mode, regularisers or constraints
    #[arg(long)]
    inference_mode: bool,
    /// With Keras's defaults
    #[arg(long, default_value = "adam")]
    optimizer: Method,
    /// The size of a step [default: the checkpoint's, or else 0.01 for sgd and 0.001 for the others]
    #[arg(long, value_name = "R", value_parser = learning_rate, allow_negative_numbers = true)]
    learning_rate: Option<f64>,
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
    #[command(flatten)]
    destination: Destination,
}

fn learning_rate(text: &str) -> Result<f64> {
    let rate = text.parse()?;
    ensure!((0.0..=f32::MAX.into()).contains(&rate), "expected a finite number, and not below 0");
    Ok(rate)
}

impl Train {
    pub(crate) fn run(self, timeout: &Timeout) -> Result<()> {
        self.destination.check_free(self.logdir.iter().chain(&self.checkpoint_dir))?;
        let model = self.model.load()?;
        self.destination.check_save(&model)?;
        let signature = self.signature.of(&model)?;
        let read =
            |path, seed| Dataset::read(path, &self.labels, signature, self.batch_size.get(), seed);
        let data = read(&self.data, (!self.no_shuffle).then_some(self.seed))?;
        let validation = self.validation.as_ref().map(|path| read(path, None)).transpose()?;

        let weights = Weights::choose(&model, &self.freeze)?;
        let objective = timeout.limit(|| {
            let mut objective = self.objective(&model, signature, &data)?;
            // The model is tried now, so that no mistake waits for its turn.
            [&data].into_iter().chain(&validation).try_for_each(|data| objective.check(data))?;
            objective.check_constraints(&weights)?;
            objective.spare_frozen_statistics(&weights, &data).map(|()| objective)
        })?;

        let learner = Learner::new(objective, weights, self.optimizer, self.learning_rate)?;
        self.fit(&learner, &data, validation.as_ref(), timeout)?;
        self.destination.save(&model)
    }

    fn fit(
        &self,
        learner: &Learner,
        data: &Dataset,
        validation: Option<&Dataset>,
        timeout: &Timeout,
    ) -> Result<()> {
        let model = learner.objective.model;
        let mut variables = BTreeMap::from_iter(model.named_variables());
        variables.retain(|_, variable| variable.is_initialized());
        let step = |batch, step: &mut Step| learner.step(batch, step);
        let trainer = Trainer::with_step(&variables, &learner.optimizer, step)
            .traced(learner.is_traceable(data.first()?));

        let (non_finite_data, mut report) = (data.non_finite()?, Report::new(learner));
        let mut fit = trainer.fit(data).epochs(self.epochs.get()).seed(self.seed).verbose(false);
        if let Some(validation) = validation {
            fit = fit.validation(validation).callback(PureValidation::default());
        }
        if let Some(folder) = &self.checkpoint_dir {
            CheckpointManager::new(folder).check_save().context("--checkpoint-dir")?;
            let lines = on_host(|| self.settings(learner, data))?;
            let (rate, steps_per_epoch, settings) = (self.learning_rate, data.len(), lines.len());
            fit = fit.callback(LatestCheckpoint::new(folder).settings(lines));
            fit = fit.callback(Resumption { learner, rate, steps_per_epoch, settings });
        }
        if let Some(folder) = &self.logdir {
            std::fs::create_dir_all(folder).with_context(|| format!("--logdir {folder:?}"))?;
            fit = fit.callback(TensorBoard::new(folder).histograms(true));
        }
        let fit = fit
            .callbacks(non_finite_data.as_ref().map(|_| EachStepFinite))
            .callback(ProgressBar::new())
            .callback(&mut report)
            .callback(Interrupt::listen()?);

        self.describe(learner);
        timeout.leave_time_to_save();
        match timeout.limit(|| fit.run()) {
            Ok(history) if history.epochs().len() == self.epochs.get() => Ok(()),
            Ok(_) => Err(self.interrupted(model, Cause::Signal)?.into()),
            Err(error) => match error.kind() {
                ErrorKind::DeadlineExceeded => Err(self.interrupted(model, Cause::Timeout)?.into()),
                ErrorKind::NotFinite => {
                    let usual = "lower --learning-rate, or scale the data";
                    let advice = non_finite_data.as_deref().unwrap_or(usual);
                    bail!("{error:#}, so nothing is saved; {advice}")
                }
                ErrorKind::Io if report.has_trained => {
                    let path = self.destination.save_aside(model, "interrupted");
                    let place = path.map(|path| format!("; the model so far is in {path:?}"));
                    bail!("{error:#}{}", place.unwrap_or_default())
                }
                _ => Err(error.into()),
            },
        }
    }

    /// Saves the model, unless a checkpoint holds it.
    fn interrupted(&self, model: &SavedModel, cause: Cause) -> Result<Interrupted> {
        let work = match &self.checkpoint_dir {
            Some(folder) => Work::Checkpoints(folder.clone()),
            None => Work::Model(self.destination.save_aside(model, "interrupted")?),
        };
        Ok(Interrupted { cause, work })
    }

    fn objective<'a>(
        &self,
        model: &'a SavedModel,
        signature: &'a Signature,
        data: &Dataset,
    ) -> Result<Objective<'a>> {
        let output = output_name(signature, self.of.as_deref())?;
        let mut predictor = Predictor::new(signature, output, &data.first()?.1)?;
        let has_training_mode = !self.inference_mode
            && predictor.use_training_mode(model).context(
                "the model's training mode cannot be run (--inference-mode trains without it)",
            )?;
        let loss = Loss::new(self.loss, self.from_logits, predictor.last_layer())?;
        let regime = if has_training_mode { Regime::Training } else { Regime::Serving };
        Ok(Objective { model, signature, output, predictor, regime, loss })
    }

    /// Says what a user who knows the model from Keras may not expect.
    fn describe(&self, Learner { objective, weights, .. }: &Learner) {
        if weights.frozen_in_keras > 0 {
            let count = weights.frozen_in_keras;
            note(format_args!("the layers frozen in Keras are left alone (variables: {count})"));
        }
        let has = |function| objective.model.function(function).is_ok();
        // Only a model of Keras 3 that `tf.saved_model.save` wrote has `_default_save_signature`
        // but no `__call__`.
        if has("_default_save_signature") && !has("__call__") {
            note(
                "the file does not say which layers were frozen in Keras, as one from \
                 `model.export` does, so only --freeze leaves any alone",
            );
        }
        if objective.may_count_padding() {
            note("the file does not give its mask to the loss, which counts padded steps too");
        }
        match objective.regime {
            Regime::FrozenStatistics => note(
                "--freeze names batch statistics, so the whole model runs as in inference, without \
                 dropout; to keep that, freeze those layers in Keras",
            ),
            Regime::Serving if objective.predictor.has_effects() => note(
                "the file holds no training mode apart from this signature, which itself draws \
                 random numbers or changes variables, and does so in validation too",
            ),
            Regime::Serving if !self.inference_mode => note(
                "the file holds no training mode for this signature, so it is trained as in \
                 inference: with fixed batch statistics, and without dropout, regularisers, Keras 3's \
                 constraints or a mask on the loss",
            ),
            Regime::Training if objective.predictor.has_masks().is_none() => note(
                "the file does not describe its layers, so their constraints and a mask on the \
                 loss, if they had any, are not applied",
            ),
            Regime::Serving | Regime::Training => {}
        }
    }

    /// All that a run must keep the same to go on from a checkpoint. It is stored there, and
    /// compared line by line, so a new line goes last.
    fn settings(&self, learner: &Learner, data: &Dataset) -> Result<Vec<String>> {
        fn name(choice: impl ValueEnum) -> String {
            choice.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
        }
        let objective = &learner.objective;
        let mut weights = crate::model::weights(objective.model);
        weights.retain(|(_, weight)| weight.is_initialized());
        Ok(vec![
            data.fingerprint()?,
            format!(
                "a model with weights of checksum {:08x}",
                checksum(weights.iter().map(|(_, weight)| weight.value()))?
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
            learner.weights.fingerprint(),
            match objective.regime {
                Regime::Training => "the training mode",
                Regime::FrozenStatistics => "--freeze of batch statistics",
                Regime::Serving => "--inference-mode",
            }
            .into(),
        ])
    }
}
