//! Training and evaluating a Keras file, as `fit` and `evaluate` would.

use anyhow::{Context, Result, bail, ensure};
use tapeflow::keras::{self, Compile};
use tapeflow::saved_model::LastLayer;
use tapeflow::train::{Measures, ProgressBar};
use tapeflow::{self as tf, Module};

use super::classes::{Coding, Form, Known, listed};
use super::dataset::Dataset;
use super::fit::{Datasets, Fitting};
use super::loss::{Kind, Loss};
use super::options::Train;
use super::supervision::{Labelled, Labels, Supervision};
use super::weights::{Snapshot, checksum_of, freeze_layers};
use crate::devices::on_host;
use crate::messages::note;
use crate::model::Model;
use crate::timeout::Timeout;

const UNSUPPORTED: &str =
    "--loss, --metrics or --optimizer can replace what the file was compiled with";

pub(super) fn evaluate(options: &Supervision, mut model: keras::Model) -> Result<Measures> {
    let was_compiled = !model.losses()?.is_empty();
    model.compile(&losses_and_metrics(options))?;
    let data = on_host(|| options.read(Model::Keras(&model)))?;
    let from_logits = choose_losses(&mut model, options, &data, false, false)?;
    if !was_compiled {
        add_accuracy(&mut model, options, from_logits)?;
    }
    let codings = codings(&model, &data, false)?;
    let data = on_host(|| Dataset::new(data, &codings, options.batch_size.get()))?;
    data.check_batches()?;
    check(&model, options, &data)?;
    Ok(model.evaluator().context(UNSUPPORTED)?.evaluate(&data)?)
}

pub(super) fn train(train: &Train, mut model: keras::Model, timeout: &Timeout) -> Result<()> {
    ensure!(!train.inference_mode, "--inference-mode is for a SavedModel");
    let (options, scores) = (&train.supervision, width(&model, 0));
    if let Some(classes) = train.classes {
        model = model.with_classes(classes.get()).context("--classes")?;
    }
    let frozen = freeze_layers(&model, &train.freeze, &train.unfreeze)?;
    let mut choices = train.optimizer.iter().fold(losses_and_metrics(options), Compile::optimizer);
    for pair in &train.loss_weight {
        let weight = pair.rsplit_once('=').and_then(|(name, own)| Some((name, own.parse().ok()?)));
        let (output, weight) =
            weight.with_context(|| format!("--loss-weight {pair:?} is not OUTPUT=W"))?;
        choices = choices.loss_weight(output, weight);
    }
    let was_compiled = !model.losses()?.is_empty();
    model.compile(&choices)?;
    let data = on_host(|| options.read(Model::Keras(&model)))?;
    // One score has another loss than several.
    let is_outdated = (scores == Some(1)) != (width(&model, 0) == Some(1));
    let from_logits =
        choose_losses(&mut model, options, &data, train.classes.is_some(), is_outdated)?;
    if is_outdated || !was_compiled {
        add_accuracy(&mut model, options, from_logits)?;
    }
    let codings = codings(&model, &data, true)?;
    if let Some((_, Coding { names: Some(names), .. })) =
        data.labels.iter().zip(&codings).find(|own| is_first(&model, own.0))
        && model.class_names().as_ref() != Some(names)
    {
        note(format_args!("the model's scores are for {}, in this order", listed(names)));
        model.set_class_names(names);
    }
    data.source.column_names().into_iter().for_each(|names| model.set_column_names(&names));
    // A run may go on from its checkpoint at another rate.
    let compiled = model.compile_config().unwrap_or_default();
    model.compile(
        &train.learning_rate.into_iter().fold(Compile::default(), Compile::learning_rate),
    )?;

    let whole = Model::Keras(&model);
    let data = on_host(|| Datasets::new(train, data, &codings, whole))?;
    let trainer = model.trainer().context(UNSUPPORTED)?;
    timeout.limit(|| {
        data.iter().try_for_each(|data| check(&model, options, data))?;
        // The validation is tried now, so that no mistake waits for an epoch.
        let Some(held_out) = &data.validation else { return Ok(()) };
        let (first, before) = (held_out.first()?, Snapshot::of(model.variables()));
        let tried = trainer.evaluate(|_| Ok([Ok(first.clone())]));
        tried.with_context(|| format!("with the examples in {:?}", held_out.path))?;
        anyhow::Ok(before.restore()?)
    })?;
    let settings = || {
        let compiled = crc32c::crc32c(compiled.as_bytes());
        let own = [
            format!("a loss, metrics and an optimizer of checksum {compiled:08x}"),
            frozen.clone(),
        ];
        Ok([[data.training.fingerprint()?, checksum_of(whole)?], train.batching(), own].concat())
    };
    Fitting { train, model: whole, data: &data, settings: &settings, timeout }
        .run(&trainer, None::<ProgressBar>)
}

/// The output and the name in `--loss`.
fn parts_of_loss(text: &str) -> (Option<&str>, &str) {
    text.rsplit_once('=').map_or((None, text), |(output, name)| (Some(output), name))
}

fn losses_and_metrics(options: &Supervision) -> Compile {
    let choices = options.loss.iter().fold(Compile::default(), |choices, text| {
        let (output, name) = parts_of_loss(text);
        let name = Kind::called(name).map_or(name.replace('-', "_"), |own| own.in_keras().into());
        match output {
            Some(output) => choices.loss_of(output, name),
            None => choices.loss(name),
        }
    });
    let choices = options.metrics.iter().cloned().fold(choices, Compile::metrics);
    if options.from_logits && !options.loss.is_empty() {
        choices.from_logits(true)
    } else {
        choices
    }
}

/// The size of the last axis of the output at `place`.
fn width(model: &keras::Model, place: usize) -> Option<usize> {
    model.outputs().nth(place)?.1.shape().iter().last()?
}

fn is_first(model: &keras::Model, labels: &Labels) -> bool {
    model.outputs().next().is_some_and(|own| own.0 == labels.output)
}

/// Gives a cross-entropy to each output that has classes for labels, and no loss that holds. The
/// result tells whether the outputs are logits.
fn choose_losses(
    model: &mut keras::Model,
    options: &Supervision,
    data: &Labelled,
    are_classes: bool,
    is_outdated: bool,
) -> Result<bool> {
    let is_outdated = is_outdated && options.loss.is_empty();
    let (mut choices, mut from_logits) = (Compile::default(), options.from_logits.then_some(true));
    for Labels { output, column, .. } in &data.labels {
        if model.losses()?.iter().any(|own| own.0 == output) && !is_outdated {
            continue;
        }
        ensure!(
            are_classes || column.names.is_some(),
            "the file has no loss for {output:?}; give one with --loss"
        );
        let (before, first) = (Snapshot::of(model.variables()), data.fixed_batch.unwrap_or(32));
        let inputs =
            on_host(|| data.source.inputs(&Vec::from_iter(0..first.min(data.source.len()))))?;
        let scores = model.predict(&inputs)?.remove(output)?;
        before.restore()?;
        let kind = match (scores.dims()?, column.values.dims()?) {
            ([_] | [.., 1], _) => Kind::BinaryCrossEntropy,
            ([_, own @ ..], [_, given @ ..]) if own == given => Kind::CrossEntropy,
            _ => Kind::SparseCrossEntropy,
        };
        let are_logits = match model.last_layer(output) {
            LastLayer::Linear => true,
            LastLayer::Other => {
                on_host(|| kind.is_improbable(&tf::cast(scores, tf::DType::F32))).scalar()?
            }
            _ => false,
        };
        ensure!(
            *from_logits.get_or_insert(are_logits) == are_logits || options.from_logits,
            "some outputs are logits and some are not; compile the model in Keras"
        );
        let are_logits = from_logits == Some(true);
        note(format_args!(
            "the loss is {}{}",
            kind.in_keras(),
            if are_logits { ", from logits" } else { "" }
        ));
        choices = choices.loss_of(output, kind.in_keras());
    }
    model.compile(&from_logits.into_iter().fold(choices, Compile::from_logits))?;
    Ok(from_logits == Some(true))
}

/// Has a classifier measure its accuracy, unless the options name metrics.
fn add_accuracy(model: &mut keras::Model, options: &Supervision, from_logits: bool) -> Result<()> {
    let (None, [(_, loss)]) = (&options.metrics, &model.losses()?[..]) else { return Ok(()) };
    // Keras's accuracy would hold a lone logit against a half.
    let has_accuracy =
        loss.ends_with("crossentropy") && !(from_logits && loss.starts_with("binary"));
    let name = if loss.starts_with("binary") { "binary_accuracy" } else { "accuracy" };
    Ok(model.compile(&Compile::default().metrics(has_accuracy.then_some(name)))?)
}

fn codings(model: &keras::Model, data: &Labelled, may_change: bool) -> Result<Vec<Coding>> {
    let losses = model.losses()?;
    if let Some((output, _)) =
        losses.iter().find(|own| data.labels.iter().all(|labels| labels.output != own.0))
    {
        bail!("the output {output:?} has a loss, and no labels; add --labels {output}=KEY");
    }
    let coding = |labels: &Labels| {
        let loss = losses.iter().find(|own| own.0 == labels.output).map_or("", |own| &own.1);
        let shape = model.outputs().find(|own| own.0 == labels.output).map(|own| own.1.shape());
        let known =
            Known { names: model.class_names().filter(|_| is_first(model, labels)), may_change };
        on_host(|| Coding::new(data, labels, Form::of(loss), shape, known))
    };
    data.labels.iter().map(coding).collect()
}

/// Fails if the inputs hold NaN, or if a loss of the options does not suit its output and labels.
fn check(model: &keras::Model, options: &Supervision, data: &Dataset) -> Result<()> {
    data.nan()?.map_or(Ok(()), |nan| bail!(nan))?;
    for (output, name) in options.loss.iter().map(|text| parts_of_loss(text)) {
        let Some(kind) = Kind::called(name) else { continue };
        let before = Snapshot::of(model.variables());
        let outputs = model.predict(&data.first()?.inputs)?;
        before.restore()?;
        let is_meant = |own: &str| {
            output.map_or(options.loss.len() == 1, |name| model.output_called(name) == Some(own))
        };
        for (name, scores) in outputs.iter().filter(|own| is_meant(own.0)) {
            let loss =
                Loss::new(kind, options.from_logits && kind != Kind::Mse, model.last_layer(name))?;
            let checked = on_host(|| loss.check(&data.labels(name)?, scores));
            checked.with_context(|| format!("with the examples in {:?}", data.path))?;
        }
    }
    Ok(())
}
