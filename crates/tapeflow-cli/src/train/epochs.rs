//! The loop over epochs and batches.

use anyhow::{Result, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use tapeflow as tf;
use tapeflow::distribute::{Reduction, Strategy};

use super::checkpoints::{Checkpoints, Progress};
use super::dataset::{Batch, Dataset};
use super::interrupt::Interrupt;
use super::logs::Logs;
use super::means::Means;
use super::objective::Measures;
use super::trainer::Trainer;
use crate::output::print;

pub(super) struct Epochs<'a> {
    pub(super) trainer: &'a Trainer<'a>,
    pub(super) data: &'a Dataset,
    pub(super) validation: Option<&'a Dataset>,
    pub(super) count: usize,
    pub(super) seed: u64,
    pub(super) checkpoints: Option<Checkpoints<'a>>,
    pub(super) logs: Logs,
}

#[derive(PartialEq)]
pub(super) enum Ending {
    Finished,
    Interrupted,
}

type Step<'a> = &'a dyn Fn(Batch) -> tf::Result<Measures>;

impl Epochs<'_> {
    pub(super) fn run(mut self) -> Result<Ending> {
        let mut progress = self.resume()?;
        let (trainer, first) = (self.trainer, self.data.first()?);
        let traced = tf::function(|batch| trainer.step(batch));
        // A model whose ranks depend on its values cannot be traced.
        let step: Step = if traced.listing(first.clone()).is_ok() {
            self.logs.graph(&traced, first)?;
            &|batch| traced.call(batch)
        } else {
            &|batch| trainer.step(batch)
        };

        let (interrupt, start) = (Interrupt::listen()?, progress.steps / self.data.len());
        for epoch in start..self.count {
            let title = format!("epoch {}/{}", epoch + 1, self.count);
            if self.train(&title, step, &interrupt, &mut progress)? == Ending::Interrupted {
                return self.save(progress).map(|()| Ending::Interrupted);
            }
            let idle = trainer.idle();
            if epoch == start && !idle.is_empty() && self.strategy().is_chief() {
                eprintln!(
                    "note: the loss does not reach these variables, which are left alone: {idle:?}"
                );
            }
            let means = std::mem::take(&mut progress.means);
            self.save(progress)?;
            let held_out =
                self.validation.map(|data| trainer.objective.evaluate(data)).transpose()?;
            self.logs.epoch(epoch + 1, means, held_out, trainer)?;
            let held_out = held_out.map(|means| format!("; validation {means}"));
            if self.strategy().is_chief() {
                print(format_args!("{title}: {means}{}", held_out.unwrap_or_default()))?;
            }
        }
        Ok(Ending::Finished)
    }

    fn strategy(&self) -> Strategy {
        self.trainer.objective.strategy
    }

    fn resume(&self) -> Result<Progress> {
        let Some(progress) =
            self.checkpoints.as_ref().map(Checkpoints::restore).transpose()?.flatten()
        else {
            return Ok(Progress::default());
        };
        let (steps, all) = (progress.steps, self.count.saturating_mul(self.data.len()));
        ensure!(
            steps <= all,
            "the checkpoint is {steps} steps in, and --epochs {} has only {all}",
            self.count
        );
        if self.strategy().is_chief() {
            eprintln!("note: going on from the checkpoint after step {steps} of {all}");
        }
        Ok(progress)
    }

    /// Takes the steps that are left of an epoch.
    fn train(
        &mut self,
        title: &str,
        step: Step,
        interrupt: &Interrupt,
        progress: &mut Progress,
    ) -> Result<Ending> {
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
            let votes = strategy
                .all_reduce([interrupt.has_come(), is_due].map(i32::from), Reduction::Sum)
                .to_vec::<i32>()?;
            if votes[0] > 0 {
                return Ok(Ending::Interrupted);
            }
            if votes[1] > 0 {
                self.save(*progress)?;
            }
            // With a seed for each step, a run that resumes draws what an unbroken one would.
            let place = progress.steps * strategy.size() + strategy.rank();
            tf::random::set_seed(self.seed.rotate_left(32) ^ place as u64);
            let mut means = Means::default();
            means.add(batch, step)?;
            let loss = means.loss();
            ensure!(
                loss.is_finite(),
                "the loss is {loss} in {title}, so nothing is saved; check the data, or lower \
                 --learning-rate"
            );
            progress.steps += 1;
            progress.means.merge(means);
            self.logs.step(progress.steps, loss)?;
            bar.set_message(progress.means.to_string());
            bar.inc(1);
        }
        Ok(Ending::Finished)
    }

    fn save(&mut self, progress: Progress) -> Result<()> {
        self.checkpoints.iter_mut().try_for_each(|checkpoints| checkpoints.save(progress))
    }
}
