//! A folder of numbered checkpoints.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use tapeflow_formats::bundle;
use tapeflow_formats::files::Location;
use tapeflow_formats::state::State;

use super::{Checkpoint, List, SAVE_COUNTER, SAVING, write_entries};
use crate::Result;
use crate::distribute::{agree_on, chiefs_number, on_chief};
use crate::engine::error::{ensure, error};
use crate::files::{VALUE_SUFFIX, from_file};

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
    /// A manager of `folder`, which need not exist yet. By default it keeps every checkpoint.
    pub fn new(folder: impl Into<PathBuf>) -> Self {
        Self { folder: folder.into(), max_to_keep: usize::MAX }
    }

    /// Has each save remove the oldest checkpoints beyond this many. Only those that a manager has
    /// written count, and only they are removed.
    #[must_use]
    pub fn max_to_keep(self, max_to_keep: usize) -> Self {
        Self { max_to_keep, ..self }
    }

    /// Writes `checkpoint` under a number above all those in the folder, and gives its prefix.
    /// Managers of one folder take turns.
    pub fn save(&self, checkpoint: &Checkpoint) -> Result<PathBuf> {
        self.check_options()?;
        let (mut entries, mut number) = (checkpoint.entries(Some(0))?, 0);
        on_chief(SAVING, || {
            let _lock = State::lock(&self.folder).map_err(from_file)?;
            let list = self.list()?;
            number = self.next_number(&list)?;
            entries.insert(format!("{SAVE_COUNTER}{VALUE_SUFFIX}"), crate::constant(number));
            write_entries(&self.folder.join(name_of(number)), &entries)?;
            self.make_latest(&name_of(number), list)
        })?;
        let number = chiefs_number(SAVING, number)?;
        checkpoint.saves.set(number);
        Ok(self.folder.join(name_of(number)))
    }

    /// Fails if [`save`](Self::save) could not write to the folder, which is better known before
    /// training than after. It leaves nothing behind.
    pub fn check_save(&self) -> Result<()> {
        self.check_options()?;
        State::check_write(&self.folder).map_err(from_file)?;
        let number = self.next_number(&self.list()?)?;
        bundle::check_write(&self.folder.join(name_of(number))).map_err(from_file)
    }

    fn list(&self) -> Result<List> {
        List::read(Location::on_disk(&self.folder))
    }

    fn check_options(&self) -> Result<()> {
        ensure!(self.max_to_keep > 0, InvalidArgument, "a manager keeps at least one checkpoint");
        Ok(())
    }

    fn next_number(&self, list: &List) -> Result<i64> {
        let entries = self.folder.read_dir().into_iter().flatten().flatten();
        let present = entries
            .filter_map(|entry| number_of(entry.file_name().to_str()?.strip_suffix(".index")?));
        let listed = list.kept().iter().filter_map(|listed| number_of(last_name(listed)));
        let next = present.chain(listed).max().unwrap_or(0).checked_add(1);
        next.ok_or_else(|| error!(OutOfRange, "the numbers in {:?} are used up", self.folder))
    }

    /// Lists the checkpoint called `name`, and removes those that are then too many.
    fn make_latest(&self, name: &str, mut list: List) -> Result<()> {
        // Whatever the file lists, nothing outside the folder is removed.
        let is_own = |listed: &&String| {
            let name = last_name(listed);
            number_of(name).is_some()
                && list.resolve(listed).is_ok_and(|prefix| prefix.path() == self.folder.join(name))
        };
        let own: HashSet<_> = list.kept().iter().filter(is_own).cloned().collect();
        let dropped = list
            .add_managed(name, self.max_to_keep, |listed| listed == name || own.contains(listed));
        list.write()?;
        let remove = |old: &String| bundle::remove(&self.folder.join(last_name(old)));
        dropped.iter().try_for_each(remove).map_err(from_file)
    }

    /// The prefix of the latest checkpoint, if there is one.
    pub fn latest(&self) -> Result<Option<PathBuf>> {
        let latest = List::latest_in(&Location::on_disk(&self.folder))?;
        Ok(latest.map(|prefix| prefix.path().to_owned()))
    }

    /// The prefixes of the checkpoints that are kept, the oldest first.
    pub fn checkpoints(&self) -> Result<Vec<PathBuf>> {
        let list = self.list()?;
        list.kept().iter().map(|listed| Ok(list.resolve(listed)?.path().to_owned())).collect()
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
}

fn name_of(number: i64) -> String {
    format!("{NAME}{number}")
}

fn number_of(name: &str) -> Option<i64> {
    name.strip_prefix(NAME)?.parse().ok().filter(|&number| number >= 0)
}

fn last_name(listed: &str) -> &str {
    listed.rsplit(['/', '\\']).next().unwrap_or(listed)
}
