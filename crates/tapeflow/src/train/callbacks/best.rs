//! Keeping the weights of the best epoch in a file.

use std::path::PathBuf;

use super::latest::with_weights;
use super::monitor::{Monitor, Watch};
use crate::distribute::on_chief;
use crate::files::from_file;
use crate::train::callback::Callback;
use crate::train::run::Run;
use crate::{Checkpoint, Result, Variable};

/// Writes the model whenever a measure is the best so far. To read it back:
/// `Checkpoint::new().track("model", &model).restore(prefix)`.
///
/// One that is lent to several fits keeps the best of them all.
#[derive(Debug)]
pub struct BestCheckpoint {
    prefix: PathBuf,
    watch: Watch,
}

impl BestCheckpoint {
    /// Watches the measure that `monitor` names, and writes the checkpoint called `prefix`.
    pub fn new(prefix: impl Into<PathBuf>, monitor: impl Into<Monitor>) -> Self {
        Self { prefix: prefix.into(), watch: Watch::new(monitor.into()) }
    }
}

impl Callback for BestCheckpoint {
    fn state(&mut self, run: &Run) -> Result<Vec<(String, Variable)>> {
        let check = || tapeflow_formats::bundle::check_write(&self.prefix).map_err(from_file);
        on_chief("the check of a checkpoint's place", check)?;
        Ok(vec![self.watch.start("best", run)?])
    }

    fn on_epoch_end(&mut self, run: &mut Run) -> Result<()> {
        let before = self.watch.record()?;
        if self.watch.judge(run, 0.0)?.wait > 0 {
            return Ok(());
        }
        let written = run
            .check_weights()
            .and_then(|()| with_weights(Checkpoint::new(), run).write(&self.prefix));
        // An epoch that is not in the file is not the one to beat.
        written.or_else(|error| self.watch.keep(before).and(Err(error)))
    }
}
