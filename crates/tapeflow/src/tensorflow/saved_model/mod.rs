//! SavedModels: load one, call it, fine-tune it and save it again, or export a model of your own.
//!
//! ```
//! use tapeflow::saved_model::{Exporter, SavedModel};
//! use tapeflow::{self as tf, DType, Module, TensorSpec, layers::Dense};
//!
//! # let folder = tempfile::tempdir().unwrap();
//! # let path = folder.path().join("model");
//! let dense = Dense::new(3, 2)?;
//! Exporter::new(&dense)
//!     .signature("serving_default", [("x", TensorSpec::new(DType::F32, [-1, 3]))], |inputs| {
//!         Ok([("y", tf::nn::relu(dense.call(&inputs["x"])))])
//!     })?
//!     .save(&path)?;
//!
//! let model = SavedModel::load(&path)?;
//! let outputs = model.signature("serving_default")?.call([("x", [[1.0, 2.0, 3.0]])])?;
//! assert_eq!(outputs["y"].dims()?, [1, 2]);
//! assert_eq!(model.trainable_variables().len(), 2);
//! # Ok::<(), tf::Error>(())
//! ```

mod composite;
mod contents;
mod exporter;
mod folder;
mod function;
mod graph_view;
mod keras;
mod object_view;
mod objects;
mod options;
mod predictor;
mod signature;
mod structure;
mod tree;

use std::collections::{BTreeMap, HashSet};
use std::fmt;
use std::path::{Path, PathBuf};

use tapeflow_formats::bundle::Stored;
use tapeflow_formats::proto::{self, Bytes, Message};

pub use crate::tensorflow::supported_ops;
pub use exporter::Exporter;
pub use function::SavedFunction;
pub use options::LoadOptions;
pub use predictor::{LastLayer, Prediction, Predictor};
pub use signature::Signature;
pub use structure::Structure;

use crate::engine::context::check_deadline;
use crate::engine::error::{error, some_of};
use crate::engine::graph::trace::isolated;
use crate::files::{ToSource, from_file};
use crate::tensorflow::Binding;
use crate::tensorflow::checkpoint::stored;
use crate::{CheckpointReader, Module, Result, Tensor, Variable};
use contents::Contents;
use folder::{Folder, IfTaken};
use tree::Tree;

/// A model that TensorFlow 1 or 2, Keras or an [`Exporter`] has saved.
///
/// It is a [`Module`], whose variables are named by their keys in its checkpoint. It opens even if
/// it holds ops that tapeflow lacks: only a call that needs them fails. Threads may share one.
pub struct SavedModel {
    folder: Folder,
    /// The bytes of `saved_model.pb`.
    definition: Bytes,
    tags: Vec<String>,
    contents: Contents,
    tree: Tree,
    /// The entries of the checkpoint that belong to no variable. They are saved as they were read.
    other_entries: BTreeMap<String, Stored<'static>>,
    /// The entries that are stored in slices, or of which variables hold only parts.
    sliced_entries: BTreeMap<String, Tensor>,
}

impl SavedModel {
    /// Loads the model whose folder, or whose `saved_model.pb`, is at a path, or whose files are a
    /// [folder](crate::io::Source::folder) in memory. It reads no file outside that folder.
    pub fn load(source: impl ToSource) -> Result<Self> {
        Self::load_with(source, LoadOptions::default())
    }

    /// As [`load`](Self::load), with options.
    pub fn load_with(source: impl ToSource, options: LoadOptions) -> Result<Self> {
        let (folder, definition, checkpoint) = Folder::open(&source.to_source().0)?;
        let in_model =
            |error: crate::Error| error.within(format_args!("{:?}", folder.definition_path()));
        let model = proto::SavedModel::decode(definition.clone())
            .map_err(|error| in_model(error!(Damaged, "{error}")))?;
        let meta = options.choose(model.meta_graphs).map_err(in_model)?;
        let tags = meta.info.as_ref().map(|info| info.tags.clone()).unwrap_or_default();
        let contents = isolated(|| match meta.object_graph {
            Some(_) => object_view::load(meta, &folder, checkpoint.as_ref(), &options),
            None => graph_view::load(meta, &folder, checkpoint.as_ref()),
        })?;
        // Loading puts off the error of a part until that part is used. A timeout must not wait.
        check_deadline()?;
        let mut model = Self {
            tree: Tree::of(&contents.variables),
            folder,
            definition,
            tags,
            contents,
            other_entries: BTreeMap::new(),
            sliced_entries: BTreeMap::new(),
        };
        checkpoint.iter().try_for_each(|checkpoint| model.keep_other_entries(checkpoint))?;
        Ok(model)
    }

    fn keep_other_entries(&mut self, checkpoint: &CheckpointReader) -> Result<()> {
        let bindings = &self.contents.bindings;
        let keys = |is_whole| {
            bindings
                .iter()
                .filter(|binding| binding.is_whole() == is_whole)
                .map(Binding::key)
                .collect()
        };
        let (whole, sliced): (HashSet<_>, HashSet<_>) = (keys(true), keys(false));
        for entry in checkpoint.0.entries().filter(|entry| !whole.contains(entry.key())) {
            let key = entry.key().to_owned();
            if entry.is_sliced() || sliced.contains(&*key) {
                self.sliced_entries.insert(key, checkpoint.tensor(entry.key())?);
            } else {
                self.other_entries.insert(key, entry.read_verbatim().map_err(from_file)?);
            }
        }
        Ok(())
    }

    /// The signature called `name`. Most models have one called `serving_default`.
    pub fn signature(&self, name: &str) -> Result<&Signature> {
        let signatures = &self.contents.signatures;
        signatures.get(name).ok_or_else(|| {
            error!(
                NotFound,
                "the model has no signature {name:?}; it has {}",
                some_of(signatures.keys().map(String::as_str))
            )
        })
    }

    /// All the signatures, in the order of their names.
    pub fn signatures(&self) -> impl Iterator<Item = &Signature> {
        self.contents.signatures.values()
    }

    /// The function at a path of Python attributes, such as `__call__` or `encoder/__call__`. Only
    /// a model of TensorFlow 2 has any.
    pub fn function(&self, path: &str) -> Result<SavedFunction> {
        let function =
            self.contents.objects.as_ref().and_then(|objects| SavedFunction::at(objects, path));
        function.ok_or_else(|| {
            error!(
                NotFound,
                "the model has no function {path:?}; it has {}",
                some_of(self.function_paths().iter().map(String::as_str))
            )
        })
    }

    /// The shortest path of each [`function`](Self::function).
    pub fn function_paths(&self) -> Vec<String> {
        self.contents.objects.as_ref().map(|objects| objects.function_paths()).unwrap_or_default()
    }

    /// The weights that are frozen, which at first are those of the layers that were frozen in
    /// Keras. They are not [trainable](Variable::trainable), so a tape follows them only if it is
    /// told to.
    ///
    /// [`set_trainable`](Module::set_trainable) freezes and thaws the weights. It does not change
    /// the model's graph, in which batch normalisation stays as it was saved.
    pub fn frozen_variables(&self) -> Vec<Variable> {
        self.contents.objects.as_deref().map(keras::frozen_variables).unwrap_or_default()
    }

    /// The tags of the graph that was loaded.
    pub fn tags(&self) -> &[String] {
        &self.tags
    }

    /// The paths of the files under `assets`. For a model in memory, they start with its name.
    pub fn assets(&self) -> Vec<PathBuf> {
        self.folder.assets()
    }

    /// Saves the model with its variables' present values. Its graph is written back byte for byte,
    /// so nothing of it is lost, and its assets are copied from where it was loaded.
    ///
    /// `path` must be new, an empty folder or a SavedModel, which may be this one. Whenever the
    /// program stops, it holds the whole old model or the whole new one. The folder stays where it
    /// is, with its other files. The values are those of one moment, also while another thread
    /// trains.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        self.write(path.as_ref(), IfTaken::Replace)
    }

    /// As [`save`](Self::save), but it fails and changes nothing if there is a model at `path`. Of
    /// several writers that race for one path, one succeeds.
    pub fn save_new(&self, path: impl AsRef<Path>) -> Result<()> {
        self.write(path.as_ref(), IfTaken::Fail)
    }

    fn write(&self, path: &Path, if_taken: IfTaken) -> Result<()> {
        let mut entries = self.sliced_entries.clone();
        Binding::gather(&self.contents.bindings, &mut entries)?;
        self.contents.tables.iter().try_for_each(|table| table.gather(&mut entries))?;
        let kept = self.other_entries.iter().map(|(key, entry)| (&**key, entry.borrowed()));
        let variables = kept.chain(stored(&entries)?).collect();
        folder::write(path, &self.definition, &variables, Some(&self.folder), if_taken)
    }

    /// Fails if [`save`](Self::save) would refuse `path`, miss an asset, or find no room or no
    /// permission there, which is better known before training than after. To find out, it writes
    /// as many bytes as the model has, and removes them.
    pub fn check_save(&self, path: impl AsRef<Path>) -> Result<()> {
        let size = |value: Tensor| Some(value.shape().ok()?.len()? * value.dtype().width());
        let values = self.contents.bindings.iter().map(|binding| binding.variable.current());
        let sizes =
            values.flatten().filter_map(size).chain(self.other_entries.values().map(Stored::size));
        self.folder
            .check_write(path.as_ref(), (self.definition.len() + sizes.sum::<usize>()) as u64)
    }
}

impl Module for SavedModel {
    fn children(&self, visit: &mut dyn FnMut(&str, &dyn Module)) {
        self.tree.children(visit);
    }

    fn named_variables(&self) -> Vec<(String, Variable)> {
        self.contents.variables.clone()
    }
}

impl fmt::Debug for SavedModel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SavedModel")
            .field("signatures", &self.contents.signatures.keys())
            .field("variables", &self.contents.variables.len())
            .finish_non_exhaustive()
    }
}
