//! The part of a training that is the same for every kind of model.

use anyhow::{Context, Result, bail};
use tapeflow::train::{
    Callback, EarlyStopping, History, LatestCheckpoint, OwnStep, ProgressBar, TensorBoard, Trainer,
};
use tapeflow::{CheckpointManager, ErrorKind, Traceable};

use super::callbacks::{EachStepFinite, Report, Resumption};
use super::classes::Coding;
use super::dataset::{Batch, Dataset};
use super::interrupt::{Cause, Interrupt, Interrupted, Work};
use super::options::Train;
use super::supervision::Labelled;
use crate::devices::on_host;
use crate::messages::note;
use crate::model::Model;
use crate::timeout::Timeout;

/// The examples to train on, and any to validate on.
pub(super) struct Datasets {
    pub(super) training: Dataset,
    pub(super) validation: Option<Dataset>,
}

impl Datasets {
    pub(super) fn new(
        train: &Train,
        data: Labelled,
        codings: &[Coding],
        model: Model,
    ) -> Result<Self> {
        let dataset = |data| Dataset::new(data, codings, train.supervision.batch_size.get());
        let columns = data.source.column_names();
        let (mut training, mut validation) = (dataset(data)?, None);
        if let Some(path) = &train.validation {
            validation = Some(dataset(train.supervision.read_at(path, model, columns)?)?);
        }
        if let Some(share) = train.validation_split {
            let [kept, held_out] = training.split(share, train.seed)?;
            (training, validation) = (kept, Some(held_out));
        }
        if let Some(weights) = &train.class_weights {
            training.weigh_classes(weights, codings).context("--class-weights")?;
        }
        let all = Self {
            training: training.shuffled((!train.no_shuffle).then_some(train.seed)),
            validation,
        };
        all.iter().try_for_each(Dataset::check_batches)?;
        Ok(all)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Dataset> {
        [&self.training].into_iter().chain(&self.validation)
    }
}

pub(super) struct Fitting<'a> {
    pub(super) train: &'a Train,
    pub(super) model: Model<'a>,
    pub(super) data: &'a Datasets,
    /// All that a run must keep the same to go on from a checkpoint. It is stored there, and
    /// compared line by line, so a new line goes last.
    pub(super) settings: &'a dyn Fn() -> Result<Vec<String>>,
    pub(super) timeout: &'a Timeout,
}

impl Fitting<'_> {
    /// Trains the model, with one more `callback` if there is one, and saves it.
    pub(super) fn run<'t, B: Traceable + From<Batch> + 't>(
        &self,
        trainer: &Trainer<'t, OwnStep<'t, B>>,
        callback: Option<impl Callback>,
    ) -> Result<()> {
        let Self { train, model, data: Datasets { training, validation }, timeout, .. } = *self;
        let mut report = Report::default();
        let mut fit =
            trainer.fit(training).epochs(train.epochs.get()).seed(train.seed).verbose(false);
        if let Some(validation) = validation {
            fit = fit.validation(validation);
        }
        if let Some(folder) = &train.checkpoint_dir {
            CheckpointManager::new(folder).check_save().context("--checkpoint-dir")?;
            fit = fit.callback(LatestCheckpoint::new(folder).settings(on_host(self.settings)?));
        }
        fit = fit.callbacks(callback);
        fit =
            fit.callback(Resumption { rate: train.learning_rate, steps_per_epoch: training.len() });
        if let Some(folder) = &train.logdir {
            std::fs::create_dir_all(folder).with_context(|| format!("--logdir {folder:?}"))?;
            fit = fit.callback(TensorBoard::new(folder).histograms(true));
        }
        let stopping = |patience: std::num::NonZeroUsize| {
            EarlyStopping::new(WATCHED).patience(patience.get()).restore_best_weights(true)
        };
        let fit = fit
            .callbacks(training.non_finite.as_ref().map(|_| EachStepFinite))
            .callback(ProgressBar::new())
            .callback(&mut report)
            .callbacks(train.early_stopping.map(stopping))
            .callback(Interrupt::listen()?);

        timeout.leave_time_to_save();
        match timeout.limit(|| fit.run()) {
            Ok(history) if self.has_ended(&history) => train.destination.save(model),
            Ok(_) => Err(self.interrupted(Cause::Signal)?.into()),
            Err(error) => match error.kind() {
                ErrorKind::DeadlineExceeded => Err(self.interrupted(Cause::Timeout)?.into()),
                ErrorKind::NotFinite => {
                    let usual = "lower --learning-rate, or scale the data";
                    let advice = training.non_finite.as_deref().unwrap_or(usual);
                    bail!("{error:#}, so nothing is saved; {advice}")
                }
                ErrorKind::Io if report.has_trained => {
                    let path = train.destination.save_aside(model, "interrupted");
                    let place = path.map(|path| format!("; the model so far is in {path:?}"));
                    bail!("{error:#}{}", place.unwrap_or_default())
                }
                _ => Err(error.into()),
            },
        }
    }

    /// Whether the run has taken all its epochs or stopped improving, and was not interrupted.
    fn has_ended(&self, history: &History) -> bool {
        let (done, epochs) = (history.epochs().len(), self.train.epochs.get());
        let Some(patience) = self.train.early_stopping else { return done == epochs };
        let losses = history.epochs().iter().map(|own| own.get(WATCHED).unwrap_or(f64::NAN));
        let best = (1..).zip(losses).min_by(|a, b| a.1.total_cmp(&b.1)).map_or(0, |own| own.0);
        let has_ended = done == epochs || done - best >= patience.get();
        if has_ended {
            note(format_args!(
                "the weights are those of epoch {best}, whose validation loss is the least"
            ));
        }
        has_ended
    }

    /// Saves the model, unless a checkpoint holds it.
    fn interrupted(&self, cause: Cause) -> Result<Interrupted> {
        let work = match &self.train.checkpoint_dir {
            Some(folder) => Work::Checkpoints(folder.clone()),
            None => Work::Model(self.train.destination.save_aside(self.model, "interrupted")?),
        };
        Ok(Interrupted { cause, work })
    }
}

/// What early stopping watches.
const WATCHED: &str = "val_loss";
