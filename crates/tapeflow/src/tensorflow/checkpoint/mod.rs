//! Checkpoints, in TensorFlow's own format.

mod list;
mod manager;
mod objects;
mod reader;
mod restore;
mod writer;

use std::cell::Cell;
use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};

use tapeflow_formats::files::{self, Location};
use tapeflow_formats::state::State;

pub use manager::CheckpointManager;
pub(crate) use objects::{
    OBJECT_GRAPH, ObjectGraph, Slots, graph_of_keys, paired, path_of, value_key,
};
pub use reader::CheckpointReader;
pub(crate) use writer::{stored, write_entries};

use crate::distribute::{chiefs_number, on_chief};
use crate::engine::error::{ensure, error};
use crate::engine::graph::trace::{is_tracing, isolated};
use crate::files::{RestoreReport, Source, ToSource, VALUE_SUFFIX, from_file};
use crate::{Module, Result, Tensor};
use list::List;

const SAVE_COUNTER: &str = "save_counter";
/// What the ranks say that they are doing, in the error if they disagree.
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
    ///
    /// The values are those of one moment, also while another thread trains. Writers of one prefix
    /// take turns.
    pub fn write(&self, prefix: impl AsRef<Path>) -> Result<()> {
        let entries = self.entries(None)?;
        on_chief(SAVING, || write_entries(prefix.as_ref(), &entries))
    }

    /// Writes `prefix-1`, the next time `prefix-2` and so on, and makes that the latest checkpoint
    /// of its folder. Gives the prefix with its number. Restoring restores the count too.
    ///
    /// A [`CheckpointManager`] of that folder never removes it.
    pub fn save(&self, prefix: impl AsRef<Path>) -> Result<PathBuf> {
        let number = chiefs_number(SAVING, self.saves.get().saturating_add(1))?;
        let prefix = files::suffixed(prefix.as_ref(), &format!("-{number}"));
        let name = prefix.file_name().and_then(|name| name.to_str());
        let name =
            name.ok_or_else(|| error!(InvalidArgument, "the name of {prefix:?} is not Unicode"))?;
        let (folder, entries) = (files::folder_of(&prefix), self.entries(Some(number))?);
        on_chief(SAVING, || {
            let _lock = State::lock(folder).map_err(from_file)?;
            let mut list = List::read(Location::on_disk(folder))?;
            write_entries(&prefix, &entries)?;
            list.add_unmanaged(name);
            list.write()
        })?;
        self.saves.set(number);
        Ok(prefix)
    }

    /// All that the file is to hold, with the count of saves if there is one.
    fn entries(&self, number: Option<i64>) -> Result<BTreeMap<String, Tensor>> {
        let graph = self.objects(number)?;
        ensure!(
            graph.variables().count() > usize::from(number.is_some()),
            InvalidArgument,
            "the checkpoint tracks no variable"
        );
        graph.entries()
    }

    /// Gives every tracked variable its value from the file, or else fails and changes none. The
    /// file may hold more.
    ///
    /// `source` is whatever [`CheckpointReader::open`] takes. A checkpoint of TensorFlow 1 has no
    /// objects, and there a variable is looked up by its path and then by its name.
    pub fn restore(&self, source: impl ToSource) -> Result<()> {
        self.read(source.to_source(), true).map(drop)
    }

    /// As [`restore`](Self::restore), leaving alone the variables that the file lacks. A value of
    /// the wrong shape or dtype is still an error.
    pub fn restore_partial(&self, source: impl ToSource) -> Result<RestoreReport> {
        self.read(source.to_source(), false)
    }

    fn read(&self, source: Source, is_strict: bool) -> Result<RestoreReport> {
        let (reader, graph) = (CheckpointReader::open(source)?, self.objects(None)?);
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

    fn as_slot_keeper(&self) -> Option<&dyn crate::neural::module::SlotKeeper> {
        self.checkpoint.root.as_slot_keeper()
    }
}

impl fmt::Debug for Checkpoint<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names: Vec<_> = self.tracked.iter().map(|(name, _)| name).collect();
        f.debug_struct("Checkpoint").field("tracked", &names).finish_non_exhaustive()
    }
}
