//! Training and evaluating a SavedModel, whose loss and optimizer the options give.

use std::collections::BTreeMap;

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::ValueEnum;
use tapeflow::optimizers::Sgd;
use tapeflow::saved_model::{Predictor, SavedModel, Signature};
use tapeflow::train::{Callback, Measures, Run, Step, Trainer};
use tapeflow::{Error, ErrorKind, Module, Variable};

use super::classes::{Coding, Form, Known};
use super::dataset::Dataset;
use super::fit::{Datasets, Fitting};
use super::learner::Learner;
use super::loss::{self, Loss};
use super::method::Method;
use super::objective::{Objective, Regime};
use super::options::Train;
use super::supervision::{Labelled, Supervision};
use super::weights::{Snapshot, Weights, checksum_of};
use crate::devices::on_host;
use crate::messages::note;
use crate::model::Model;
use crate::timeout::Timeout;

/// How many lines of settings the first release saved.
const FIRST_SETTINGS: usize = 7;

fn name(choice: &impl ValueEnum) -> String {
    choice.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
}

fn choice<T: ValueEnum>(option: &str, text: &str) -> Result<T> {
    let names = || T::value_variants().iter().map(name).collect::<Vec<_>>().join(", ");
    T::from_str(text, false)
        .map_err(|_| anyhow!("{option} cannot be {text:?} for a SavedModel, only {}", names()))
}

/// The examples that the options name, with their loss and the way to give it their labels.
fn read(
    options: &Supervision,
    model: &SavedModel,
    signature: &Signature,
) -> Result<(Labelled, loss::Kind, Coding)> {
    let [loss] = &options.loss[..] else {
        bail!("a SavedModel needs one --loss, since it holds none")
    };
    ensure!(options.metrics.is_none(), "--metrics is for a Keras file");
    let kind: loss::Kind = choice("--loss", loss)?;
    let data = on_host(|| options.read(Model::Saved(model, signature)))?;
    let [labels] = &data.labels[..] else {
        bail!("a SavedModel is trained on one output, not several")
    };
    let shape =
        signature.outputs().find(|own| own.0 == labels.output).and_then(|own| own.1.shape());
    // Numbers are given to the loss as they are, so that the wrong loss is refused.
    let shape = shape.filter(|_| labels.column.names.is_some());
    let coding = Coding::new(&data, labels, Form::of(kind.in_keras()), shape, Known::default())?;
    Ok((data, kind, coding))
}

fn objective<'a>(
    options: &Supervision,
    (model, signature): (&'a SavedModel, &'a Signature),
    (kind, inference_mode): (loss::Kind, bool),
    data: &Dataset,
) -> Result<Objective<'a>> {
    let first = data.first()?;
    let output = Model::Saved(model, signature).output_name(first.labels.names().next())?;
    let mut predictor = Predictor::new(signature, output, &first.inputs)?;
    let has_training_mode = !inference_mode
        && predictor.use_training_mode(model).context(
            "the model's training mode cannot be run (--inference-mode trains without it)",
        )?;
    let loss = Loss::new(kind, options.from_logits, predictor.last_layer())?;
    let regime = if has_training_mode { Regime::Training } else { Regime::Serving };
    Ok(Objective { model, signature, output, predictor, regime, loss })
}

pub(super) fn evaluate(options: &Supervision, model: &SavedModel) -> Result<Measures> {
    let signature = options.signature.among(model)?;
    let (data, kind, coding) = read(options, model, signature)?;
    let data = on_host(|| Dataset::new(data, &[coding], options.batch_size.get()))?;
    data.check_batches()?;
    // The training mode adds only the regularisers here, so one that cannot be run is done without.
    let with =
        |inference_mode| objective(options, (model, signature), (kind, inference_mode), &data);
    let objective = with(false).or_else(|_| with(true))?;
    objective.check(&data)?;
    let idle = Sgd::new(&[Variable::builder(0f32).build()?], 0.0)?;
    let step = |batch, step: &mut Step| objective.record(batch, step).map(drop);
    let is_traceable = objective.is_traceable(data.first()?);
    Ok(Trainer::with_step(model, idle, step).traced(is_traceable).evaluate(&data)?)
}

pub(super) fn train(train: &Train, model: &SavedModel, timeout: &Timeout) -> Result<()> {
    let of_keras = [
        ("--classes", train.classes.is_some()),
        ("--loss-weight", !train.loss_weight.is_empty()),
        ("--unfreeze", !train.unfreeze.is_empty()),
    ];
    if let Some((option, _)) = of_keras.into_iter().find(|own| own.1) {
        bail!("{option} is for a Keras file, which describes its layers");
    }
    let (options, signature) = (&train.supervision, train.supervision.signature.among(model)?);
    let method: Method = choice("--optimizer", train.optimizer.as_deref().unwrap_or("adam"))?;
    let (data, kind, coding) = read(options, model, signature)?;
    let whole = Model::Saved(model, signature);
    let data = on_host(|| Datasets::new(train, data, &[coding], whole))?;

    let weights = Weights::choose(model, &train.freeze)?;
    let objective = timeout.limit(|| {
        let mut objective =
            objective(options, (model, signature), (kind, train.inference_mode), &data.training)?;
        // The model is tried now, so that no mistake waits for its turn.
        data.iter().try_for_each(|data| objective.check(data))?;
        objective.check_constraints(&weights)?;
        objective.spare_frozen_statistics(&weights, &data.training).map(|()| objective)
    })?;
    let learner = Learner::new(objective, weights, method, train.learning_rate)?;

    let mut variables = BTreeMap::from_iter(model.named_variables());
    variables.retain(|_, variable| variable.is_initialized());
    let step = |batch, step: &mut Step| learner.step(batch, step);
    let trainer = Trainer::with_step(&variables, &learner.optimizer, step)
        .traced(learner.is_traceable(data.training.first()?));
    let settings = || {
        let ([batch_size, seed], objective) = (train.batching(), &learner.objective);
        Ok(vec![
            data.training.fingerprint()?,
            checksum_of(whole)?,
            format!("--signature {:?} --of {:?}", signature.name(), objective.output),
            batch_size,
            seed,
            format!("--optimizer {}", name(&method)),
            format!(
                "--loss {}{}",
                name(&kind),
                if options.from_logits { " --from-logits" } else { "" }
            ),
            learner.weights.fingerprint(),
            match objective.regime {
                Regime::Training => "the training mode",
                Regime::FrozenStatistics => "--freeze of batch statistics",
                Regime::Serving => "--inference-mode",
            }
            .into(),
        ])
    };
    let overseer = Overseer {
        learner: &learner,
        inference_mode: train.inference_mode,
        before_validation: None,
        has_news: None,
    };
    Fitting { train, model: whole, data: &data, settings: &settings, timeout }
        .run(&trainer, Some(overseer))
}

/// Says what a user who knows the model from Keras may not expect.
fn describe(Learner { objective, weights, .. }: &Learner, inference_mode: bool) {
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
        Regime::Serving if !inference_mode => note(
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

/// What only a SavedModel's fit needs.
struct Overseer<'a> {
    learner: &'a Learner<'a>,
    inference_mode: bool,
    /// It undoes what a signature does to its own variables in validation.
    before_validation: Option<Snapshot>,
    /// Whether the idle variables are still to be named. It is `None` until a step shows them.
    has_news: Option<bool>,
}

impl Callback for Overseer<'_> {
    fn on_start(&mut self, run: &mut Run) -> tapeflow::Result<()> {
        describe(self.learner, self.inference_mode);
        // The first release's checkpoints do not say what was frozen, and it had no training mode.
        if run.saved_settings().is_none_or(|saved| saved.len() > FIRST_SETTINGS) {
            return Ok(());
        }
        let Learner { weights, objective, .. } = self.learner;
        if let Some(label) = weights.left_out.first_changed()? {
            let message = format!(
                "the checkpoint's run trained {label:?}, which this one's --freeze leaves alone"
            );
            return Err(Error::new(ErrorKind::InvalidArgument, message));
        }
        if weights.frozen_in_keras > 0 || objective.regime != Regime::Serving {
            note(
                "up to this checkpoint, layers frozen in Keras were trained and no training mode \
                 was used; a new --checkpoint-dir starts again from the model",
            );
        }
        Ok(())
    }

    fn on_step_end(&mut self, _: &mut Run) -> tapeflow::Result<()> {
        self.has_news.get_or_insert(true);
        Ok(())
    }

    fn on_validation_start(&mut self, run: &mut Run) -> tapeflow::Result<()> {
        self.before_validation = Some(Snapshot::of(run.model().variables()));
        Ok(())
    }

    fn on_validation_end(&mut self, _: &mut Run) -> tapeflow::Result<()> {
        self.before_validation.take().map_or(Ok(()), |before| before.restore())
    }

    fn on_epoch_end(&mut self, _: &mut Run) -> tapeflow::Result<()> {
        let idle = self.learner.idle();
        if self.has_news.as_mut().is_some_and(std::mem::take) && !idle.is_empty() {
            note(format_args!(
                "the loss does not reach these variables, which are left alone: {idle:?}"
            ));
        }
        Ok(())
    }
}
