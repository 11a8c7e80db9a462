mod dataset;
mod loss;

use std::fmt;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum};
use glob::Pattern;
use indicatif::{ProgressBar, ProgressStyle};
use tapeflow::io::NamedTensors;
use tapeflow::optimizers::{Adagrad, Adam, AdamW, Optimizer, RmsProp, Sgd};
use tapeflow::saved_model::{SavedModel, Signature};
use tapeflow::{self as tf, DType, GradientTape, Module, Tensor, Variable};

use crate::model::{ModelPath, SignatureName, output_name};
use crate::output::{check_free, print};
use dataset::{Batch, Dataset};
use loss::Loss;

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
    /// The folder of the new SavedModel
    #[arg(long, value_name = "NEW")]
    output: PathBuf,
    /// Replace the SavedModel that is there
    #[arg(long)]
    force: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Method {
    Sgd,
    Adam,
    Adamw,
    Rmsprop,
    Adagrad,
}

impl Method {
    fn of(self, variables: &[Variable], rate: f64) -> tf::Result<Box<dyn Optimizer>> {
        Ok(match self {
            Self::Sgd => Box::new(Sgd::new(variables, rate)?),
            Self::Adam => Box::new(Adam::new(variables, rate)?),
            Self::Adamw => Box::new(AdamW::new(variables, rate)?),
            Self::Rmsprop => Box::new(RmsProp::new(variables, rate)?),
            Self::Adagrad => Box::new(Adagrad::new(variables, rate)?),
        })
    }
}

/// The loss of a batch, and for a classifier its accuracy.
type Measures = (Tensor, Option<Tensor>);

struct Objective<'a> {
    signature: &'a Signature,
    output: &'a str,
    loss: Loss,
}

impl Objective<'_> {
    fn measure(&self, (inputs, labels): Batch) -> tf::Result<Measures> {
        Ok(self.loss.measure(&labels, self.signature.call(inputs)?.get(self.output)?))
    }
}

impl Train {
    pub(crate) fn run(self) -> Result<()> {
        check_free(&self.output, self.force)?;
        let model = self.model.load()?;
        model.check_save(&self.output)?;
        let signature = self.signature.of(&model)?;
        let loss = Loss { kind: self.loss, from_logits: self.from_logits };
        let objective =
            Objective { signature, output: output_name(signature, self.of.as_deref())?, loss };
        let data =
            self.read(&self.data, &model, &objective, (!self.no_shuffle).then_some(self.seed))?;
        let validation = self
            .validation
            .as_ref()
            .map(|path| self.read(path, &model, &objective, None))
            .transpose()?;
        self.fit(&model, &objective, &data, validation.as_ref())?;

        let is_finite = |x: &Tensor| {
            !x.dtype().is_floating()
                || tf::reduce_all(tf::math::is_finite(x), ..).scalar().unwrap_or(false)
        };
        let broken =
            model.trainable_variables().into_iter().find(|variable| !is_finite(&variable.value()));
        ensure!(
            broken.is_none(),
            "a weight is no longer finite, so nothing is saved; lower --learning-rate"
        );
        Ok(model.save(&self.output)?)
    }

    /// Reads examples, and tries the model on the first, so that no mistake waits for its turn.
    fn read(
        &self,
        path: &std::path::Path,
        model: &SavedModel,
        objective: &Objective,
        seed: Option<u64>,
    ) -> Result<Dataset> {
        let data =
            Dataset::read(path, &self.labels, objective.signature, self.batch_size.get(), seed)?;
        let (inputs, _) = data.epoch(0).next().context("there are no examples")?;
        let checked = without_effects(model, || {
            objective
                .loss
                .check(&data.labels, objective.signature.call(inputs)?.get(objective.output)?)
        });
        checked.with_context(|| format!("with the examples in {path:?}")).map(|()| data)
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

    fn fit(
        &self,
        model: &SavedModel,
        objective: &Objective,
        data: &Dataset,
        validation: Option<&Dataset>,
    ) -> Result<()> {
        let named = self.chosen_variables(model)?;
        let variables: Vec<_> = named.iter().map(|(_, variable)| variable.clone()).collect();
        let optimizer = self.optimizer.of(&variables, self.learning_rate)?;
        let reached: Vec<_> = variables.iter().map(|_| AtomicBool::new(false)).collect();
        let step = |batch: Batch| {
            let tape = GradientTape::new().watch_accessed_variables(false);
            tape.watch(&variables);
            let measures = objective.measure(batch)?;
            let gradients = tape.gradient(&measures.0, tf::or_none(&variables))?;
            reached.iter().zip(&gradients).for_each(|(flag, gradient)| {
                _ = flag.fetch_or(gradient.is_some(), Ordering::Relaxed)
            });
            optimizer.apply(&gradients).map(|()| measures)
        };
        // A model whose ranks depend on its values cannot be traced.
        let traced = tf::function(step);
        let can_trace = data.epoch(0).next().is_some_and(|batch| traced.listing(batch).is_ok());

        tf::random::set_seed(self.seed);
        let style = ProgressStyle::with_template("{prefix} {wide_bar} {pos}/{len} {msg} ({eta})")?;
        for epoch in 0..self.epochs.get() {
            let (batches, title) =
                (data.epoch(epoch), format!("epoch {}/{}", epoch + 1, self.epochs));
            let bar = ProgressBar::new(batches.len() as u64)
                .with_style(style.clone())
                .with_prefix(title.clone());
            let mut means = Means::default();
            for batch in batches {
                means
                    .add(batch, |batch| if can_trace { traced.call(batch) } else { step(batch) })?;
                ensure!(
                    means.loss.is_finite(),
                    "the loss is {} in {title}, so nothing is saved; check the data, or lower \
                     --learning-rate",
                    means.loss
                );
                bar.set_message(means.to_string());
                bar.inc(1);
            }
            bar.finish_and_clear();
            let idle: Vec<_> = named
                .iter()
                .zip(&reached)
                .filter(|(_, flag)| !flag.load(Ordering::Relaxed))
                .map(|((key, _), _)| key)
                .collect();
            if epoch == 0 && !idle.is_empty() {
                eprintln!(
                    "note: the loss does not reach these variables, which are left alone: {idle:?}"
                );
            }
            let measure = |data: &Dataset| {
                let mut means = Means::default();
                data.epoch(0)
                    .try_for_each(|batch| means.add(batch, |batch| objective.measure(batch)))?;
                Ok(format!("; validation {means}"))
            };
            let held_out =
                validation.map(|data| without_effects(model, || measure(data))).transpose()?;
            print(format_args!("{title}: {means}{}", held_out.unwrap_or_default()))?;
        }
        Ok(())
    }
}

/// Runs `body`, and undoes what the model has done to its own variables.
fn without_effects<R>(model: &SavedModel, body: impl FnOnce() -> Result<R>) -> Result<R> {
    let mut variables = model.named_variables();
    variables.retain(|(_, variable)| variable.is_initialized());
    let before: NamedTensors = variables.iter().map(|(key, variable)| (key, variable)).collect();
    let result = body()?;
    variables.iter().try_for_each(|(key, variable)| variable.assign(&before[key]))?;
    Ok(result)
}

/// Sums over the examples so far.
#[derive(Default)]
struct Means {
    examples: f64,
    loss: f64,
    right: Option<f64>,
}

impl Means {
    fn add(
        &mut self,
        batch: Batch,
        measure: impl FnOnce(Batch) -> tf::Result<Measures>,
    ) -> Result<()> {
        let count = batch.1.dims()?[0] as f64;
        let total =
            |mean: Tensor| tf::cast(mean, DType::F64).scalar().map(|mean: f64| mean * count);
        let (loss, accuracy) = measure(batch)?;
        self.examples += count;
        self.loss += total(loss)?;
        self.right =
            accuracy.map(total).transpose()?.map(|right| right + self.right.unwrap_or(0.0));
        Ok(())
    }
}

impl fmt::Display for Means {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "loss {:.6}", self.loss / self.examples)?;
        self.right.map_or(Ok(()), |right| write!(f, ", accuracy {:.4}", right / self.examples))
    }
}
