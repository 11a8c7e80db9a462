//! The checkpoints that a folder lists in its file `checkpoint`.

use std::path::{Path, PathBuf};
use std::time::SystemTime;

use tapeflow_formats::bundle::index_path;
use tapeflow_formats::files;
use tapeflow_formats::state::State;

use crate::Result;
use crate::error::{ensure, from_file};

/// As in TensorFlow, a checkpoint is a manager's if it is listed with a time. Those come first.
pub(super) struct List<'a> {
    folder: &'a Path,
    state: State,
}

impl<'a> List<'a> {
    pub(super) fn read(folder: &'a Path) -> Result<Self> {
        Ok(Self { folder, state: State::read(folder).map_err(from_file)?.unwrap_or_default() })
    }

    pub(super) fn write(&self) -> Result<()> {
        self.state.write(self.folder).map_err(from_file)
    }

    /// The latest checkpoint, as it is listed.
    pub(super) fn latest(&self) -> Option<&str> {
        Some(&*self.state.latest).filter(|latest| !latest.is_empty())
    }

    /// The checkpoints as they are listed, the oldest first.
    pub(super) fn kept(&self) -> &[String] {
        &self.state.kept
    }

    /// Makes `name` the latest, which no manager is to remove.
    pub(super) fn add_unmanaged(&mut self, name: &str) {
        let State { latest, kept, timestamps, .. } = &mut self.state;
        let managed = kept.drain(..).zip(timestamps.drain(..));
        (*kept, *timestamps) = managed.filter(|(old, _)| old != name).unzip();
        kept.push(name.to_owned());
        name.clone_into(latest);
    }

    /// Makes `name` the latest of a manager. Of those that `is_own` accepts, it strikes out and
    /// gives the oldest beyond `most`.
    pub(super) fn add_managed(
        &mut self,
        name: &str,
        most: usize,
        is_own: impl Fn(&str) -> bool,
    ) -> Vec<String> {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64();
        self.add_unmanaged(name);
        let State { kept, timestamps, last_preserved, .. } = &mut self.state;
        timestamps.push(now);
        last_preserved.get_or_insert(now - 1.0);

        let mut dropped: Vec<_> = kept.iter().filter(|old| is_own(old)).cloned().collect();
        dropped.truncate(dropped.len().saturating_sub(most));
        let all = kept.drain(..).zip(timestamps.drain(..));
        (*kept, *timestamps) = all.filter(|(old, _)| !dropped.contains(old)).unzip();
        dropped
    }

    /// The prefix of a listed checkpoint.
    ///
    /// Older files list absolute paths, which a folder that has been moved or copied has left
    /// behind. So the longest end of such a path that the folder holds comes first.
    pub(super) fn resolve(&self, listed: &str) -> Result<PathBuf> {
        let (as_listed, separators) = (self.folder.join(listed), ['/', '\\']);
        if !listed.starts_with(separators) && !listed.contains(':') {
            return Ok(as_listed);
        }
        let names: Vec<_> = listed.split(separators).filter(|name| !name.is_empty()).collect();
        let ends = (0..names.len()).map(|start| &names[start..]).filter(|end| !end.contains(&".."));
        let mut ends = ends.map(|end| self.folder.join(end.iter().collect::<PathBuf>()));
        let Some(here) = ends.find(|prefix| index_path(prefix).is_file()) else {
            return Ok(as_listed);
        };
        // An index has the checksum of every tensor.
        let index = |prefix| files::read(&index_path(prefix)).ok();
        ensure!(
            index(&as_listed).is_none_or(|listed| Some(listed) == index(&here)),
            InvalidArgument,
            "{:?} lists the checkpoint {as_listed:?}, but holds another of that name, {here:?}; \
             name the one to use",
            self.folder
        );
        Ok(here)
    }
}
