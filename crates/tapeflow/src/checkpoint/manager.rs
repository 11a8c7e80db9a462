//! A folder of numbered checkpoints.

use std::path::{Path, PathBuf};
use std::time::SystemTime;

use tapeflow_formats::bundle::{self, index_path};
use tapeflow_formats::state::State;

use super::{Checkpoint, SAVING};
use crate::Result;
use crate::distribute::{agree_on, chiefs_number, on_chief};
use crate::error::{ensure, error, from_file};

/// Keeps the latest few checkpoints of a run in a folder, as `ckpt-1`, `ckpt-2` and so on.
///
/// All that it knows is in the folder, in TensorFlow's file `checkpoint`. So a new manager goes on
/// where an old one stopped, and the folder can be moved.
///
/// ```
/// use tapeflow::{Checkpoint, CheckpointManager, Variable};
///
/// # let folder = tempfile::tempdir().unwrap();
/// let step = Variable::new(0i64)?;
/// let checkpoint = Checkpoint::new().track("step", &step);
/// let manager = CheckpointManager::new(folder.path()).max_to_keep(2);
///
/// manager.restore_latest(&checkpoint)?;
/// while step.value().scalar::<i64>()? < 3 {
///     step.assign_add(1)?;
///     manager.save(&checkpoint)?;
/// }
/// assert_eq!(manager.checkpoints()?, ["ckpt-2", "ckpt-3"].map(|name| folder.path().join(name)));
/// # Ok::<(), tapeflow::Error>(())
/// ```
#[derive(Debug, Clone)]
pub struct CheckpointManager {
    folder: PathBuf,
    max_to_keep: usize,
}

const NAME: &str = "ckpt-";

impl CheckpointManager {
    /// A manager of `folder`, which need not exist yet. At first it keeps every checkpoint.
    pub fn new(folder: impl Into<PathBuf>) -> Self {
        Self { folder: folder.into(), max_to_keep: usize::MAX }
    }

    /// Has each save remove the oldest checkpoints beyond this many.
    #[must_use]
    pub fn max_to_keep(self, max_to_keep: usize) -> Self {
        Self { max_to_keep, ..self }
    }

    /// Writes `checkpoint` under a number above all those in the folder, and gives its prefix.
    pub fn save(&self, checkpoint: &Checkpoint) -> Result<PathBuf> {
        ensure!(self.max_to_keep > 0, InvalidArgument, "a manager keeps at least one checkpoint");
        let (state, number) =
            (self.state()?, chiefs_number(SAVING, self.highest_number().saturating_add(1))?);
        let name = format!("{NAME}{number}");
        checkpoint.write_counted(&self.folder.join(&name), Some(number))?;
        on_chief(SAVING, || self.make_latest(&name, state))?;
        Ok(self.folder.join(name))
    }

    /// Lists the checkpoint called `name`, and removes those that are then too many.
    fn make_latest(&self, name: &str, mut state: State) -> Result<()> {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64();
        state.timestamps.resize(state.kept.len(), now);
        let mut kept: Vec<_> =
            state.kept.into_iter().zip(state.timestamps).filter(|(old, _)| *old != name).collect();
        kept.push((name.to_owned(), now));
        let dropped: Vec<_> = kept.drain(..kept.len().saturating_sub(self.max_to_keep)).collect();
        let (kept, timestamps) = kept.into_iter().unzip();
        let last_preserved = state.last_preserved.or(Some(now - 1.0));
        State { latest: name.to_owned(), kept, timestamps, last_preserved }
            .write(&self.folder)
            .map_err(from_file)?;

        // Whatever the file lists, nothing outside the folder is removed.
        for old in dropped.iter().map(|(old, _)| self.resolve(old)) {
            if old.parent() == Some(&self.folder) && old != self.folder.join(name) {
                bundle::remove(&old).map_err(from_file)?;
            }
        }
        Ok(())
    }

    /// The prefix of the latest checkpoint, if there is one.
    pub fn latest(&self) -> Result<Option<PathBuf>> {
        let latest = self.state()?.latest;
        let prefix = self.resolve(&latest);
        if !latest.is_empty() && !index_path(&prefix).is_file() {
            return Err(error!(
                NotFound,
                "the latest checkpoint of {:?}, {latest:?}, is missing", self.folder
            ));
        }
        Ok((!latest.is_empty()).then_some(prefix))
    }

    /// The prefixes of the checkpoints that are kept, the oldest first.
    pub fn checkpoints(&self) -> Result<Vec<PathBuf>> {
        Ok(self.state()?.kept.iter().map(|listed| self.resolve(listed)).collect())
    }

    /// Restores the latest checkpoint if there is one, and gives its prefix.
    pub fn restore_latest(&self, checkpoint: &Checkpoint) -> Result<Option<PathBuf>> {
        let latest = self.latest()?;
        agree_on(|| {
            let name = latest
                .as_deref()
                .and_then(Path::file_name)
                .map_or("none".into(), |name| format!("{name:?}"));
            format!("{name} as the latest checkpoint (in a folder that all ranks must share)")
        })?;
        latest.map(|prefix| checkpoint.restore(&prefix).map(|()| prefix)).transpose()
    }

    fn state(&self) -> Result<State> {
        Ok(State::read(&self.folder).map_err(from_file)?.unwrap_or_default())
    }

    /// Older files list absolute paths, which a folder that has been moved or copied has left
    /// behind.
    fn resolve(&self, listed: &str) -> PathBuf {
        let here = self.folder.join(listed.rsplit(['/', '\\']).next().unwrap_or(listed));
        if index_path(&here).is_file() { here } else { self.folder.join(Path::new(listed)) }
    }

    fn highest_number(&self) -> i64 {
        let number = |name: &str| name.strip_prefix(NAME)?.strip_suffix(".index")?.parse().ok();
        let entries = self.folder.read_dir().into_iter().flatten().flatten();
        entries.filter_map(|entry| number(entry.file_name().to_str()?)).max().unwrap_or(0)
    }
}
