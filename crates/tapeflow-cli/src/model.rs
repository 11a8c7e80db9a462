//! Opening a model, whichever kind a path names.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use tapeflow::io::NamedTensors;
use tapeflow::saved_model::{LoadOptions, SavedModel, Signature};
use tapeflow::{Graph, Module, Variable, keras};

use crate::data::input::Input;

const DEFAULT_SIGNATURE: &str = "serving_default";

#[derive(Args)]
pub(crate) struct ModelPath {
    /// A .keras or .h5 file, a SavedModel, or where that makes sense a GraphDef or .meta file
    #[arg(value_name = "MODEL")]
    pub(crate) path: PathBuf,
    /// The tags of the graph to load, where a SavedModel has several
    #[arg(long, value_delimiter = ',')]
    tags: Option<Vec<String>>,
    /// Weights for a Keras file's model, in place of its own
    #[arg(long, value_name = "W.weights.h5")]
    weights: Option<PathBuf>,
}

pub(crate) enum Loaded {
    Saved(Box<SavedModel>),
    Keras(Box<keras::Model>),
}

impl ModelPath {
    pub(crate) fn is_keras(&self) -> bool {
        keras::is_keras_file(&self.path)
    }

    /// Whether it is a file that holds only a graph.
    pub(crate) fn is_graph(&self) -> bool {
        self.path.is_file()
            && self.path.file_stem() != Some("saved_model".as_ref())
            && !self.is_keras()
    }

    pub(crate) fn load(&self) -> Result<Loaded> {
        if self.is_keras() {
            ensure!(self.tags.is_none(), "--tags is for a SavedModel");
            return Ok(Loaded::Keras(load_keras(&self.path, self.weights.as_deref())?.into()));
        }
        ensure!(self.weights.is_none(), "--weights is for a Keras file");
        if self.is_graph() {
            Graph::import(&self.path)?;
            bail!("{:?} is a bare graph, and this command needs a SavedModel", self.path);
        }
        let options = self.tags.iter().fold(LoadOptions::default(), LoadOptions::tags);
        Ok(Loaded::Saved(SavedModel::load_with(&self.path, options)?.into()))
    }
}

/// A Keras file's model, with other `weights` if there are any.
pub(crate) fn load_keras(path: &Path, weights: Option<&Path>) -> Result<keras::Model> {
    let model = keras::Model::load(path)?;
    weights.into_iter().try_for_each(|path| model.load_weights(path))?;
    Ok(model)
}

#[derive(Args)]
pub(crate) struct SignatureName {
    /// The signature of a SavedModel to call [default: serving_default, or the only one]
    #[arg(long, value_name = "NAME")]
    signature: Option<String>,
}

impl SignatureName {
    pub(crate) fn of<'a>(&self, loaded: &'a Loaded) -> Result<Model<'a>> {
        Ok(match loaded {
            Loaded::Keras(model) => {
                let name = self.name();
                ensure!(name == DEFAULT_SIGNATURE, "a Keras file has no signature {name:?}");
                Model::Keras(model)
            }
            Loaded::Saved(model) => Model::Saved(model, self.among(model)?),
        })
    }

    pub(crate) fn among<'a>(&self, model: &'a SavedModel) -> Result<&'a Signature> {
        Ok(match model.signatures().collect::<Vec<_>>()[..] {
            [only] if self.signature.is_none() => only,
            _ => model.signature(self.name())?,
        })
    }

    fn name(&self) -> &str {
        self.signature.as_deref().unwrap_or(DEFAULT_SIGNATURE)
    }
}

/// A model, with the one way to call it.
#[derive(Clone, Copy)]
pub(crate) enum Model<'a> {
    Saved(&'a SavedModel, &'a Signature),
    Keras(&'a keras::Model),
}

impl<'a> Model<'a> {
    pub(crate) fn inputs(self) -> Vec<Input> {
        match self {
            Self::Saved(_, signature) => signature
                .inputs()
                .map(|(name, own)| Input::new(name, own.dtype(), own.shape()))
                .collect(),
            Self::Keras(model) => model
                .inputs()
                .map(|(name, own)| Input::new(name, Some(own.dtype()), Some(own.shape())))
                .collect(),
        }
    }

    pub(crate) fn column_names(self) -> Option<Vec<String>> {
        if let Self::Keras(model) = self { model.column_names() } else { None }
    }

    /// Whether it casts whatever it is given, as Keras does. Keras leaves one of these functions in
    /// a SavedModel.
    pub(crate) fn is_from_keras(self) -> bool {
        let Self::Saved(model, _) = self else { return true };
        ["serve", "_default_save_signature"].iter().any(|name| model.function(name).is_ok())
    }

    pub(crate) fn call(self, inputs: &NamedTensors) -> tapeflow::Result<NamedTensors> {
        match self {
            Self::Saved(_, signature) => signature.call(inputs),
            Self::Keras(model) => model.predict(inputs),
        }
    }

    /// The variables that are trainable, or would be if their layers had not been frozen, by their
    /// keys.
    pub(crate) fn weights(self) -> Vec<(String, Variable)> {
        let (mut variables, frozen) = match self {
            Self::Saved(model, _) => (model.named_variables(), model.frozen_variables()),
            Self::Keras(model) => (model.named_variables(), model.frozen_variables()),
        };
        variables.retain(|(_, variable)| variable.trainable() || frozen.contains(variable));
        variables
    }

    /// The output that `name` gives, or without one the only output.
    pub(crate) fn output_name(self, name: Option<&str>) -> Result<&'a str> {
        let (what, names, name): (_, Vec<_>, _) = match self {
            Self::Saved(_, own) => ("signature", own.outputs().map(|own| own.0).collect(), name),
            Self::Keras(own) => {
                let name = name.map(|name| own.output_called(name).unwrap_or(name));
                ("model", own.outputs().map(|own| own.0).collect(), name)
            }
        };
        match (name, &names[..]) {
            (None, &[only]) => Ok(only),
            (None, _) => bail!("the {what} has the outputs {names:?}; choose one with --of"),
            (Some(name), _) => (names.iter().copied().find(|own| *own == name))
                .with_context(|| format!("the {what} has no output {name:?}; it has {names:?}")),
        }
    }
}
