//! What `--checkpoint-dir` keeps.

use std::collections::BTreeMap;
use std::fs::{self, File, TryLockError};
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use tapeflow::{Checkpoint, CheckpointManager, Module, Variable};

use super::means::Means;
use super::objective::Mode;
use super::trainer::Trainer;
use crate::messages::note;

/// The longest time between checkpoints, where an epoch takes longer than this.
const INTERVAL: Duration = Duration::from_secs(300);
const KEPT: usize = 2;

/// How far a run has come.
#[derive(Clone, Copy, Default)]
pub(super) struct Progress {
    pub(super) steps: usize,
    /// The loss and the accuracy of the epoch that is under way.
    pub(super) means: Means,
}

/// The [`Progress`] and the run's settings, as a checkpoint stores them. The fields' names are the
/// checkpoint's keys.
#[derive(Module)]
struct Stored {
    steps: Variable,
    sums: Variable,
    settings: Variable,
}

pub(super) struct Checkpoints<'a> {
    folder: &'a Path,
    trainer: &'a Trainer<'a>,
    settings: Vec<String>,
    stored: Stored,
    last_saved: Instant,
    _claim: Option<File>,
}

impl<'a> Checkpoints<'a> {
    /// Tries the folder now, so that a bad path does not wait for the first epoch to end.
    pub(super) fn new(
        folder: &'a Path,
        trainer: &'a Trainer<'a>,
        settings: Vec<String>,
    ) -> Result<Self> {
        CheckpointManager::new(folder).check_save().context("--checkpoint-dir")?;
        let _claim = if trainer.objective.strategy.is_chief() { claim(folder)? } else { None };
        let stored = Stored {
            steps: Variable::new(0u64)?,
            sums: Variable::new(Means::default().sums())?,
            settings: Variable::new(&*settings.join("\n"))?,
        };
        Ok(Self { folder, trainer, settings, stored, last_saved: Instant::now(), _claim })
    }

    /// Restores the latest checkpoint, if there is one.
    pub(super) fn restore(&self) -> Result<Option<Progress>> {
        let progress = Checkpoint::new().track("progress", &self.stored);
        let restore = || {
            let latest = CheckpointManager::new(self.folder).restore_latest(&progress)?;
            latest.map(|prefix| self.restore_the_rest(&prefix)).transpose()
        };
        restore().with_context(|| format!("this run cannot go on from {:?}", self.folder))
    }

    fn restore_the_rest(&self, prefix: &Path) -> Result<Progress> {
        let theirs: String = self.stored.settings.value().scalar()?;
        if let Some((theirs, own)) =
            theirs.lines().zip(&self.settings).find(|(theirs, own)| theirs != own)
        {
            bail!(
                "that run had {theirs:?}, and this one has {own:?}; \
                 give it a --checkpoint-dir of its own"
            );
        }
        self.whole().restore(prefix)?;
        if theirs.lines().count() < self.settings.len() {
            self.go_on_from_first_release()?;
        }

        let sums: Vec<f64> = self.stored.sums.value().to_vec()?;
        let means = Means::from_sums(sums.try_into().map_err(|_| anyhow!("expected four sums"))?);
        Ok(Progress { steps: self.stored.steps.value().scalar::<u64>()?.try_into()?, means })
    }

    /// The first release's checkpoints do not say what was frozen, and it had no training mode.
    fn go_on_from_first_release(&self) -> Result<()> {
        let Trainer { weights, objective, .. } = self.trainer;
        if let Some(label) = weights.left_out.first_changed()? {
            bail!("that run trained {label:?}, which this one's --freeze leaves alone");
        }
        if weights.frozen_in_keras > 0 || objective.mode != Mode::Serving {
            note(
                "up to this checkpoint, layers frozen in Keras were trained and no training mode \
                 was used; a new --checkpoint-dir starts again from the model",
            );
        }
        Ok(self.stored.settings.assign(&*self.settings.join("\n"))?)
    }

    pub(super) fn is_due(&self) -> bool {
        self.last_saved.elapsed() >= INTERVAL
    }

    pub(super) fn save(&mut self, progress: Progress) -> Result<()> {
        self.stored.steps.assign(progress.steps as u64)?;
        self.stored.sums.assign(progress.means.sums())?;
        CheckpointManager::new(self.folder).max_to_keep(KEPT).save(&self.whole())?;
        self.last_saved = Instant::now();
        Ok(())
    }

    fn whole(&self) -> Checkpoint<'_> {
        let mut model = BTreeMap::from_iter(self.trainer.objective.model.named_variables());
        model.retain(|_, variable| variable.is_initialized());
        Checkpoint::new()
            .track("model", model)
            .track("optimizer", &self.trainer.optimizer)
            .track("progress", &self.stored)
    }
}

/// Locks `folder` for as long as the result lives, if the file system can. Two runs there would
/// prune each other's checkpoints, and one would go on from the other's.
fn claim(folder: &Path) -> Result<Option<File>> {
    let Ok(file) = fs::create_dir_all(folder).and_then(|()| File::open(folder)) else {
        return Ok(None);
    };
    match file.try_lock() {
        Err(TryLockError::WouldBlock) => {
            bail!("another run is using {folder:?}; give this one a --checkpoint-dir of its own")
        }
        locked => Ok(locked.ok().map(|()| file)),
    }
}
