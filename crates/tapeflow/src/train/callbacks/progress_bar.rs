//! Showing how far a fit has come.

use std::io::Write;
use std::time::{Duration, Instant};

use indicatif::ProgressStyle;

use crate::Result;
use crate::distribute::Strategy;
use crate::train::callback::Callback;
use crate::train::run::Run;

/// The time between two updates of the measures. Some metrics take long to work out.
const REFRESH: Duration = Duration::from_millis(100);

/// Shows the epoch that is under way on stderr, if that is a terminal. A
/// [verbose](crate::train::Fit::verbose) fit has one already.
#[derive(Debug, Default)]
pub struct ProgressBar {
    bar: Option<indicatif::ProgressBar>,
    refreshed: Option<Instant>,
    writes_lines: bool,
}

impl ProgressBar {
    /// A bar that leaves nothing behind.
    pub fn new() -> Self {
        Self::default()
    }

    /// Leaves a line with each epoch's measures, in a file too.
    pub(in crate::train) fn with_lines(self) -> Self {
        Self { writes_lines: true, ..self }
    }

    fn clear(&mut self) -> Option<Duration> {
        self.bar.take().inspect(|bar| bar.finish_and_clear()).map(|bar| bar.elapsed())
    }
}

/// A closed terminal or a full disk is no reason to lose the training.
pub(super) fn say(line: std::fmt::Arguments) {
    let _ = std::io::stderr().write_all(format!("{line}\n").as_bytes());
}

impl Callback for ProgressBar {
    fn on_start(&mut self, run: &mut Run) -> Result<()> {
        if self.writes_lines && run.saved_settings().is_some() && Strategy::current().is_chief() {
            let (steps, epoch, epochs) = (run.steps_done(), run.epochs_done(), run.epochs());
            say(format_args!(
                "going on from a checkpoint after step {steps} ({epoch}/{epochs} epochs)"
            ));
        }
        Ok(())
    }

    fn on_epoch_start(&mut self, run: &mut Run) -> Result<()> {
        let (bar, template) = match run.batches {
            Some(len) => (
                indicatif::ProgressBar::new(len as u64),
                "{prefix} {bar:20} {pos}/{len} ({eta}) {wide_msg}",
            ),
            None => (indicatif::ProgressBar::no_length(), "{prefix} step {pos} {wide_msg}"),
        };
        self.bar = Strategy::current().is_chief().then(|| {
            bar.with_style(ProgressStyle::with_template(template).expect("the template is sound"))
                .with_prefix(format!("epoch {}/{}", run.epochs_done() + 1, run.epochs()))
                .with_position(run.progress.batch as u64)
        });
        Ok(())
    }

    fn on_step_end(&mut self, run: &mut Run) -> Result<()> {
        if let Some(bar) = self.bar.as_ref().filter(|bar| !bar.is_hidden())
            && self.refreshed.is_none_or(|then| then.elapsed() >= REFRESH)
        {
            self.refreshed = Some(Instant::now());
            bar.set_position(run.progress.batch as u64);
            bar.set_message(run.measures().to_string());
        }
        Ok(())
    }

    fn on_epoch_end(&mut self, run: &mut Run) -> Result<()> {
        if let Some(time) = self.clear().filter(|_| self.writes_lines) {
            let (epoch, epochs) = (run.epochs_done(), run.epochs());
            say(format_args!("epoch {epoch}/{epochs} ({time:.1?}): {}", run.measures()));
        }
        Ok(())
    }

    fn on_end(&mut self, _: &mut Run) -> Result<()> {
        self.clear();
        Ok(())
    }
}
