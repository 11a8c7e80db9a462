//! The loop over epochs and batches.

use anyhow::{Context, Result, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use tapeflow::distribute::{Reduction, Strategy};
use tapeflow::optimizers::Optimizer;
use tapeflow::{self as tf, ErrorKind};

use super::checkpoints::{Checkpoints, Progress};
use super::dataset::{Batch, Dataset};
use super::interrupt::{Cause, Interrupt};
use super::logs::Logs;
use super::means::Means;
use super::objective::Measure;
use super::trainer::Trainer;
use crate::messages::{note, print};
use crate::timeout::Timeout;

pub(super) struct Epochs<'a> {
    pub(super) trainer: &'a Trainer<'a>,
    pub(super) data: &'a Dataset,
    /// A message that says where the data holds NaN or an infinity, if it does.
    pub(super) non_finite_data: Option<String>,
    pub(super) validation: Option<&'a Dataset>,
    pub(super) count: usize,
    pub(super) seed: u64,
    pub(super) timeout: &'a Timeout,
    pub(super) checkpoints: Option<Checkpoints<'a>>,
    pub(super) logs: Logs,
}

/// How a run has ended, in the cases where its weights are worth saving.
pub(super) enum Ending {
    Finished,
    Interrupted(Cause),
    CheckpointFailed(anyhow::Error),
}

impl Epochs<'_> {
    /// Restores the latest checkpoint, if there is one. A `rate` replaces the one that it holds.
    pub(super) fn resume(&self, rate: Option<f64>) -> Result<Progress> {
        let Some(progress) =
            self.checkpoints.as_ref().map(Checkpoints::restore).transpose()?.flatten()
        else {
            return Ok(Progress::default());
        };
        rate.map(|rate| self.trainer.optimizer.set_learning_rate(rate)).transpose()?;
        let (steps, all) = (progress.steps, self.count.saturating_mul(self.data.len()));
        ensure!(
            steps <= all,
            "the checkpoint is {steps} steps in, and --epochs {} has only {all}",
            self.count
        );
        note(format_args!("going on from the checkpoint after step {steps} of {all}"));
        Ok(progress)
    }

    pub(super) fn run(mut self, mut progress: Progress) -> Result<Ending> {
        let (trainer, first) = (self.trainer, self.data.first()?);
        let traced_step = tf::function(|batch| trainer.step(batch));
        let traced_measure = tf::function(|batch| trainer.objective.measure(batch));
        // A model whose ranks depend on its values cannot be traced.
        let [step, measure]: [Measure; 2] = if traced_step.listing(first.clone()).is_ok() {
            self.logs.graph(&traced_step, first);
            [&|batch| traced_step.call(batch), &|batch| traced_measure.call(batch)]
        } else {
            [&|batch| trainer.step(batch), &|batch| trainer.objective.measure(batch)]
        };

        self.timeout.leave_time_to_save();
        let (interrupt, start) = (Interrupt::listen()?, progress.steps / self.data.len());
        for epoch in start..self.count {
            let title = format!("epoch {}/{}", epoch + 1, self.count);
            let ending = self.train(&title, step, &interrupt, &mut progress)?;
            // The sums belong to the epoch that is under way.
            let means = progress.means;
            if progress.steps.is_multiple_of(self.data.len()) {
                progress.means = Means::default();
            }
            if let Some(ending) = self.save(progress)?.or(ending) {
                return Ok(ending);
            }
            let idle = trainer.idle();
            if epoch == start && !idle.is_empty() {
                note(format_args!(
                    "the loss does not reach these variables, which are left alone: {idle:?}"
                ));
            }
            let evaluate = |data| trainer.objective.evaluate(data, measure);
            let Some(held_out) = self.in_time(|| self.validation.map(evaluate).transpose())? else {
                return Ok(Ending::Interrupted(Cause::Timeout));
            };
            self.logs.epoch(epoch + 1, means, held_out, trainer);
            let held_out = held_out.map(|means| format!("; validation {means}"));
            if self.strategy().is_chief() {
                // A closed terminal or a full disk is no reason to lose the training.
                let _ = print(format_args!("{title}: {means}{}", held_out.unwrap_or_default()));
            }
        }
        Ok(Ending::Finished)
    }

    fn strategy(&self) -> Strategy {
        self.trainer.objective.strategy
    }

    /// The likely cause of a number that is not finite.
    fn advice(&self) -> &str {
        self.non_finite_data.as_deref().unwrap_or("lower --learning-rate, or scale the data")
    }

    /// What `body` gives, unless the timeout breaks it off. One of several ranks cannot leave the
    /// others waiting, so there it runs to its end.
    fn in_time<R>(&self, body: impl FnOnce() -> Result<R>) -> Result<Option<R>> {
        let is_late = |error: &tf::Error| error.kind() == ErrorKind::DeadlineExceeded;
        match if self.strategy().size() == 1 { self.timeout.limit(body) } else { body() } {
            Err(error) if error.downcast_ref().is_some_and(is_late) => Ok(None),
            done => done.map(Some),
        }
    }

    /// Takes the steps that are left of an epoch, unless the run ends before that.
    fn train(
        &mut self,
        title: &str,
        step: Measure,
        interrupt: &Interrupt,
        progress: &mut Progress,
    ) -> Result<Option<Ending>> {
        let (epoch, done) = (progress.steps / self.data.len(), progress.steps % self.data.len());
        let strategy = self.strategy();
        let bar = if strategy.is_chief() {
            ProgressBar::new(self.data.len() as u64)
        } else {
            ProgressBar::hidden()
        };
        let bar = bar
            .with_style(ProgressStyle::with_template(
                "{prefix} {wide_bar} {pos}/{len} {msg} ({eta})",
            )?)
            .with_prefix(title.to_owned())
            .with_position(done as u64);
        for batch in self.data.epoch(epoch).skip(done) {
            // A signal and a clock are each rank's own, but all must act at the same step.
            let is_due = self.checkpoints.as_ref().is_some_and(Checkpoints::is_due);
            let votes = [interrupt.has_come(), self.timeout.has_passed(), is_due].map(i32::from);
            let votes: Vec<i32> = strategy.all_reduce(votes, Reduction::Sum).to_vec()?;
            let ending = match votes.iter().map(|&votes| votes > 0).collect::<Vec<_>>()[..] {
                [true, _, _] => Some(Ending::Interrupted(Cause::Signal)),
                [_, true, _] => Some(Ending::Interrupted(Cause::Timeout)),
                [_, _, true] => self.save(*progress)?,
                _ => None,
            };
            if ending.is_some() {
                return Ok(ending);
            }
            let Some(means) = self.step(step, batch, progress)? else {
                return Ok(Some(Ending::Interrupted(Cause::Timeout)));
            };
            let loss = means.loss();
            let place = || format!("in step {} ({title})", progress.steps);
            ensure!(
                loss.is_finite(),
                "the loss is {loss} {}, so nothing is saved; {}",
                place(),
                self.advice()
            );
            // A model that replaces NaN in its output may still get it in a gradient.
            if self.non_finite_data.is_some() {
                self.trainer.weights.check_finite(self.advice()).with_context(place)?;
            }
            progress.means.merge(means);
            self.logs.step(progress.steps, loss);
            bar.set_message(progress.means.to_string());
            bar.inc(1);
        }
        Ok(None)
    }

    /// Takes a step and counts it. One that the timeout breaks off is either whole or undone.
    fn step(&self, step: Measure, batch: Batch, progress: &mut Progress) -> Result<Option<Means>> {
        let (strategy, weights) = (self.strategy(), &self.trainer.weights);
        // With a seed for each step, a run that resumes draws what an unbroken one would.
        let place = progress.steps * strategy.size() + strategy.rank();
        tf::random::set_seed(self.seed.rotate_left(32) ^ place as u64);
        let (before, mut means) =
            (self.timeout.is_set().then(|| weights.state()), Means::default());
        let updates = self.trainer.updates()?;
        self.trainer.prepare(progress.steps, updates)?;
        let done = self.in_time(|| means.add(batch, step))?;
        // The optimizer's update is one op, and the last effect of a step.
        if done.is_some() || self.trainer.updates()? > updates {
            self.trainer.constrain()?;
            progress.steps += 1;
        } else if let Some(before) = before {
            before.restore()?;
        }
        Ok(done.map(|()| means))
    }

    /// Checks the weights and writes a checkpoint. If that cannot be written, the run ends.
    fn save(&mut self, progress: Progress) -> Result<Option<Ending>> {
        self.trainer.weights.check_finite(self.advice())?;
        let saved = self.checkpoints.as_mut().map(|checkpoints| checkpoints.save(progress));
        Ok(saved.and_then(Result::err).map(Ending::CheckpointFailed))
    }
}
