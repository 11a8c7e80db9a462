//! Opening a model, whichever kind a path names.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use tapeflow::io::NamedTensors;
use tapeflow::saved_model::{LoadOptions, SavedModel, Signature};
use tapeflow::{Graph, Module, Session, Tensor, Variable};

use crate::arrays::{self, ArrayFile, Input};

const DEFAULT_SIGNATURE: &str = "serving_default";

#[derive(Args)]
pub(crate) struct ModelPath {
    /// A SavedModel's folder or its saved_model.pb, or where that makes sense a GraphDef or .meta
    /// file
    #[arg(value_name = "MODEL")]
    pub(crate) path: PathBuf,
    /// The tags of the graph to load, where a SavedModel has several
    #[arg(long, value_delimiter = ',')]
    tags: Option<Vec<String>>,
}

impl ModelPath {
    /// Whether it is a file that holds only a graph.
    pub(crate) fn is_graph(&self) -> bool {
        self.path.is_file() && self.path.file_stem() != Some("saved_model".as_ref())
    }

    pub(crate) fn load(&self) -> Result<SavedModel> {
        if self.is_graph() {
            Graph::import(&self.path)?;
            bail!("{:?} is a bare graph, and this command needs a SavedModel", self.path);
        }
        let options = LoadOptions::default();
        Ok(SavedModel::load_with(&self.path, self.tags.iter().fold(options, LoadOptions::tags))?)
    }
}

#[derive(Args)]
pub(crate) struct SignatureName {
    /// The signature to call [default: serving_default, or the only one]
    #[arg(long, value_name = "NAME")]
    signature: Option<String>,
}

impl SignatureName {
    pub(crate) fn of<'a>(&self, model: &'a SavedModel) -> Result<&'a Signature> {
        Ok(match (&self.signature, &model.signatures().collect::<Vec<_>>()[..]) {
            (None, &[only]) => only,
            (name, _) => model.signature(name.as_deref().unwrap_or(DEFAULT_SIGNATURE))?,
        })
    }
}

/// The variables that are trainable, or would be if their layers had not been frozen, by their keys.
pub(crate) fn weights(model: &SavedModel) -> Vec<(String, Variable)> {
    let (mut variables, frozen) = (model.named_variables(), model.frozen_variables());
    variables.retain(|(_, variable)| variable.trainable() || frozen.contains(variable));
    variables
}

/// The output that `name` gives, or without one the only output.
pub(crate) fn output_name<'a>(signature: &'a Signature, name: Option<&str>) -> Result<&'a str> {
    let names: Vec<_> = signature.outputs().map(|(name, _)| name).collect();
    match (name, &names[..]) {
        (None, &[only]) => Ok(only),
        (None, _) => bail!("the signature has the outputs {names:?}; choose one with --of"),
        (Some(name), _) => names
            .iter()
            .copied()
            .find(|own| *own == name)
            .with_context(|| format!("the signature has no output {name:?}; it has {names:?}")),
    }
}

/// How a model is given the rows of its inputs.
#[derive(Clone, Copy)]
pub(crate) enum Rows {
    AtOnce,
    /// In batches, if the rows are many and independent.
    InBatches,
}

/// A model with its inputs, as `run` and `bench` take them.
#[derive(Args)]
pub(crate) struct Evaluation {
    #[command(flatten)]
    model: ModelPath,
    #[command(flatten)]
    signature: SignatureName,
    /// An npz of the inputs by their names, or an npy if there is one input
    #[arg(long, value_name = "IN.npz")]
    pub(crate) inputs: Option<PathBuf>,
    /// The tensors of a graph to compute
    #[arg(long, num_args = 1.., value_name = "TENSOR", conflicts_with = "signature")]
    fetch: Vec<String>,
    /// The values of a graph's variables [default: the checkpoint beside a .meta file]
    #[arg(long, value_name = "PREFIX", requires = "fetch")]
    checkpoint: Option<PathBuf>,
}

impl Evaluation {
    /// Loads the model and the inputs, and hands `body` the means to compute the outputs.
    pub(crate) fn with<R>(
        &self,
        rows: Rows,
        body: impl FnOnce(&dyn Fn() -> Result<NamedTensors>) -> Result<R>,
    ) -> Result<R> {
        if self.model.is_graph() {
            return self.with_graph(&self.model.path, rows, body);
        }
        let model = self.model.load()?;
        ensure!(
            self.fetch.is_empty(),
            "--fetch is for a bare graph; a SavedModel takes --signature"
        );
        let signature = self.signature.of(&model)?;
        let inputs = arrays::read_inputs(self.inputs.as_deref(), &model, signature)?;
        body(&|| match rows {
            Rows::AtOnce => Ok(signature.call(&inputs)?),
            Rows::InBatches => Ok(signature.call_in_batches(&inputs)?),
        })
    }

    fn with_graph<R>(
        &self,
        path: &Path,
        rows: Rows,
        body: impl FnOnce(&dyn Fn() -> Result<NamedTensors>) -> Result<R>,
    ) -> Result<R> {
        let graph = Graph::import(path)?;
        ensure!(
            !self.fetch.is_empty(),
            "a bare graph needs --fetch; `tapeflow show` lists its outputs"
        );
        let fetches =
            self.fetch.iter().map(|name| graph.tensor(name)).collect::<Result<Vec<_>, _>>()?;
        let feeds = self.inputs.as_ref().map(|path| feeds(&graph, path, &self.fetch));
        let feeds = feeds.transpose()?.unwrap_or_default();
        let feeds: Vec<_> = feeds.iter().map(|(tensor, value)| (tensor, value)).collect();
        let session = Session::new(&graph);
        let has_own = path.extension() == Some("meta".as_ref()) && !graph.variables().is_empty();
        if let Some(checkpoint) = self.checkpoint.as_deref().or(has_own.then_some(path)) {
            session.restore(checkpoint)?;
        }
        let run = || match rows {
            Rows::AtOnce => session.run(&fetches, &feeds),
            Rows::InBatches => session.run_in_batches(&fetches, &feeds),
        };
        body(&|| Ok(self.fetch.iter().zip(run()?).collect()))
    }
}

/// The tensors that the arrays at `path` are named for, with those arrays. A lone placeholder may
/// have its array under any name.
fn feeds(graph: &Graph, path: &Path, fetches: &[String]) -> Result<Vec<(Tensor, Tensor)>> {
    let file = ArrayFile::open(path)?;
    let placeholders: Vec<_> = graph
        .imported_nodes()
        .filter(|node| node.op == "Placeholder")
        .map(|node| node.name)
        .collect();
    // Labels are often named as the output is, and must not be taken for its value.
    let is_fetched = |name: &str| {
        let name = name.trim_end_matches(":0");
        fetches.iter().any(|fetch| fetch.trim_end_matches(":0") == name)
            && !placeholders.contains(&name)
    };
    let mut names: Vec<_> = file.names.iter().map(String::as_str).collect();
    let unknown =
        |name| format!("the graph has no tensor {name:?}; its placeholders are {placeholders:?}");
    // A name with a colon is meant for a tensor, so an unknown one is a mistake and not a spare
    // array.
    if let Some(name) = names.iter().find(|name| name.contains(':') && graph.tensor(name).is_err())
    {
        bail!(unknown(*name));
    }
    names.retain(|name| graph.tensor(name).is_ok() && !is_fetched(name));
    if names.is_empty() && !file.names.is_empty() && !placeholders.is_empty() {
        ensure!(placeholders.len() == 1, unknown(&file.names[0]));
        names = placeholders;
    }
    let input = |name| {
        let tensor = graph.tensor(name)?;
        Ok(Input::new(name, Some(tensor.dtype()), tensor.shape().ok()))
    };
    let wanted = names.into_iter().map(input).collect::<Result<Vec<_>>>()?;
    let feed = |(name, array): (String, Tensor)| {
        let tensor = graph.tensor(&name)?;
        if let Ok(expected) = tensor.spec() {
            ensure!(
                expected.is_compatible_with(array.spec()?),
                "the input {name:?} should be {expected}, but is {}",
                array.spec()?
            );
        }
        Ok((tensor, array))
    };
    file.inputs(&wanted, None)?.into_iter().map(feed).collect()
}
