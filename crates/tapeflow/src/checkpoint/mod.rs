//! Checkpoints, in TensorFlow's own format.

mod manager;
mod objects;
mod reader;
mod restore;

use std::cell::Cell;
use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};

use tapeflow_formats::bundle::{self, Stored};
use tapeflow_formats::files;
use tapeflow_formats::state::State;

pub use manager::CheckpointManager;
pub(crate) use objects::{
    OBJECT_GRAPH, ObjectGraph, Slots, VALUE_SUFFIX, graph_of_keys, paired, path_of, value_key,
};
pub use reader::CheckpointReader;
pub use restore::RestoreReport;
pub(crate) use restore::{Assignments, by_name};

use crate::distribute::{chiefs_number, on_chief};
use crate::error::{ensure, error, from_file};
use crate::graph::trace::{is_tracing, isolated};
use crate::interop::to_array;
use crate::{Module, Result, Tensor};

const SAVE_COUNTER: &str = "save_counter";
pub(crate) const SAVING: &str = "the saving of a checkpoint";

/// Saves and restores the variables of some modules, as TensorFlow's `tf.train.Checkpoint` does.
///
/// A variable's key is its shortest path of field names. Restoring follows the same fields through
/// the file's graph of objects, so a shared variable is found by any path. An optimizer's slots are
/// kept under the variables that they belong to, which must be tracked too.
///
/// ```
/// use tapeflow::optimizers::Adam;
/// use tapeflow::{Checkpoint, Module, layers::Dense};
///
/// # let folder = tempfile::tempdir().unwrap();
/// # let prefix = folder.path().join("ckpt");
/// let model = Dense::new(3, 2)?;
/// let adam = Adam::new(&model.trainable_variables(), 0.01)?;
/// let checkpoint = Checkpoint::new().track("model", &model).track("optimizer", &adam);
///
/// checkpoint.write(&prefix)?;
/// model.kernel().assign(model.kernel() * 0)?;
/// checkpoint.restore(&prefix)?;
/// assert_ne!(model.kernel().value().to_vec::<f32>()?, [0.0; 6]);
/// # Ok::<(), tapeflow::Error>(())
/// ```
#[derive(Default)]
pub struct Checkpoint<'a> {
    root: Option<Box<dyn Module + 'a>>,
    tracked: Vec<(String, Box<dyn Module + 'a>)>,
    saves: Cell<i64>,
}

impl<'a> Checkpoint<'a> {
    /// A checkpoint of nothing yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// A checkpoint whose root is `module`, so that keys start with its fields. Keras's
    /// `save_weights` and the variables of a SavedModel are laid out so.
    pub fn of(module: impl Module + 'a) -> Self {
        Self { root: Some(Box::new(module)), ..Self::default() }
    }

    /// Adds `module`, which is usually a reference, under `name`.
    #[must_use]
    pub fn track(mut self, name: impl Into<String>, module: impl Module + 'a) -> Self {
        self.tracked.push((name.into(), Box::new(module)));
        self.tracked.sort_by(|a, b| a.0.cmp(&b.0));
        self
    }

    /// Writes `prefix.index` and `prefix.data-00000-of-00001`, and makes their folder if need be.
    /// Whenever the program stops, `prefix` is the whole old checkpoint or the whole new one.
    pub fn write(&self, prefix: impl AsRef<Path>) -> Result<()> {
        self.write_counted(prefix.as_ref(), None)
    }

    /// Writes `prefix-1`, the next time `prefix-2` and so on, and makes that the latest checkpoint
    /// of its folder. Gives the prefix with its number. Restoring restores the count too.
    pub fn save(&self, prefix: impl AsRef<Path>) -> Result<PathBuf> {
        let number = chiefs_number(SAVING, self.saves.get().saturating_add(1))?;
        let prefix = files::suffixed(prefix.as_ref(), &format!("-{number}"));
        let name = prefix.file_name().and_then(|name| name.to_str());
        let name =
            name.ok_or_else(|| error!(InvalidArgument, "the name of {prefix:?} is not Unicode"))?;
        self.write_counted(&prefix, Some(number))?;
        let state =
            State { latest: name.to_owned(), kept: vec![name.to_owned()], ..State::default() };
        on_chief(SAVING, || state.write(files::folder_of(&prefix)).map_err(from_file))?;
        Ok(prefix)
    }

    fn write_counted(&self, prefix: &Path, number: Option<i64>) -> Result<()> {
        let graph = self.objects(number)?;
        ensure!(
            graph.variables().next().is_some(),
            InvalidArgument,
            "the checkpoint tracks no variable"
        );
        let entries = graph.entries()?;
        on_chief(SAVING, || write_entries(prefix, &entries, &BTreeMap::new()))?;
        self.saves.set(number.unwrap_or(self.saves.get()));
        Ok(())
    }

    /// Gives every tracked variable its value from the file, or else fails and changes none. The
    /// file may hold more.
    ///
    /// `path` is whatever [`CheckpointReader::open`] takes. A checkpoint of TensorFlow 1 has no
    /// objects, and there a variable is looked up by its path and then by its name.
    pub fn restore(&self, path: impl AsRef<Path>) -> Result<()> {
        self.read(path.as_ref(), true).map(drop)
    }

    /// As [`restore`](Self::restore), leaving alone the variables that the file lacks. A value of
    /// the wrong shape or dtype is still an error.
    pub fn restore_partial(&self, path: impl AsRef<Path>) -> Result<RestoreReport> {
        self.read(path.as_ref(), false)
    }

    fn read(&self, path: &Path, is_strict: bool) -> Result<RestoreReport> {
        let (reader, graph) = (CheckpointReader::open(path)?, self.objects(None)?);
        let counter = format!("{SAVE_COUNTER}{VALUE_SUFFIX}");
        let saves =
            reader.contains(&counter).then(|| reader.tensor(&counter)?.scalar()).transpose()?;
        let mut report = restore::from_checkpoint(&graph, &reader, is_strict)?;
        report.unused.retain(|key| *key != counter);
        self.saves.set(saves.unwrap_or(self.saves.get()));
        Ok(report)
    }

    fn objects(&self, number: Option<i64>) -> Result<ObjectGraph> {
        ensure!(
            !is_tracing(),
            InvalidArgument,
            "a checkpoint cannot be used inside a trace or `Graph::build`"
        );
        let counter = number
            .map(|number| isolated(|| crate::Variable::builder(number).name(SAVE_COUNTER).build()))
            .transpose()?;
        ObjectGraph::of(&Root { checkpoint: self, counter }, Slots::UnderTheirVariables)
    }
}

struct Root<'a> {
    checkpoint: &'a Checkpoint<'a>,
    counter: Option<crate::Variable>,
}

impl Module for Root<'_> {
    fn children(&self, visit: &mut dyn FnMut(&str, &dyn Module)) {
        self.checkpoint.root.children(visit);
        self.checkpoint.tracked.iter().for_each(|(name, module)| visit(name, module));
        self.counter.iter().for_each(|counter| visit(SAVE_COUNTER, counter));
    }

    fn as_variable(&self) -> Option<&crate::Variable> {
        self.checkpoint.root.as_variable()
    }

    fn as_optimizer(&self) -> Option<&crate::optimizers::State> {
        self.checkpoint.root.as_optimizer()
    }
}

impl fmt::Debug for Checkpoint<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names: Vec<_> = self.tracked.iter().map(|(name, _)| name).collect();
        f.debug_struct("Checkpoint").field("tracked", &names).finish_non_exhaustive()
    }
}

/// Writes `tensors`, and the entries that were kept from another checkpoint.
pub(crate) fn write_entries(
    prefix: &Path,
    tensors: &BTreeMap<String, Tensor>,
    kept: &BTreeMap<String, Stored>,
) -> Result<()> {
    let is_folder =
        prefix.file_name().is_none() || prefix.to_string_lossy().ends_with(std::path::is_separator);
    ensure!(
        !is_folder,
        InvalidArgument,
        "{prefix:?} is a folder; add a name for the checkpoint's files"
    );
    let mut entries: BTreeMap<_, _> =
        kept.iter().map(|(key, stored)| (&**key, stored.borrowed())).collect();
    for (key, tensor) in tensors {
        entries.insert(key, to_array(tensor)?.into());
    }
    bundle::write(prefix, &entries).map_err(from_file)
}
