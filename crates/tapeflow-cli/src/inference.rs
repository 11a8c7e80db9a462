//! A model or a bare graph, with the inputs to run it on.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use clap::Args;
use tapeflow::io::NamedTensors;
use tapeflow::{Graph, Session, Tensor};

use crate::data::Kind;
use crate::data::array_file::ArrayFile;
use crate::data::input::Input;
use crate::inputs::{Inputs, InputsPath};
use crate::model::{Model, ModelPath, SignatureName};
use crate::spreadsheet::Legend;

/// How a model is given the rows of its inputs.
#[derive(Clone, Copy)]
pub(crate) enum Rows {
    AtOnce,
    /// In batches, if the rows are many and independent.
    InBatches,
}

/// A model with its inputs, as `run` and `bench` take them.
#[derive(Args)]
pub(crate) struct Inference {
    #[command(flatten)]
    model: ModelPath,
    #[command(flatten)]
    signature: SignatureName,
    #[command(flatten)]
    pub(crate) inputs: InputsPath,
    /// The tensors of a graph to compute
    #[arg(long, num_args = 1.., value_name = "TENSOR", conflicts_with = "signature")]
    fetch: Vec<String>,
    /// The values of a graph's variables [default: the checkpoint beside a .meta file]
    #[arg(long, value_name = "PREFIX", requires = "fetch")]
    checkpoint: Option<PathBuf>,
}

impl Inference {
    /// Loads the model and the inputs, and hands `body` the means to compute the outputs.
    pub(crate) fn with<R>(
        &self,
        rows: Rows,
        body: impl FnOnce(&dyn Fn() -> Result<NamedTensors>, &Legend) -> Result<R>,
    ) -> Result<R> {
        if self.model.is_graph() {
            return self.with_graph(&self.model.path, rows, body);
        }
        let loaded = self.model.load()?;
        ensure!(
            self.fetch.is_empty(),
            "--fetch is for a bare graph; a SavedModel takes --signature"
        );
        let model = self.signature.of(&loaded)?;
        let inputs = self.inputs.read(model)?;
        let mut legend = Legend::default();
        if let Inputs::Rows(source, _) = &inputs {
            legend.files = source.files()?;
        }
        if let Model::Keras(model) = model {
            legend.classes =
                model.outputs().map(|own| own.0.to_owned()).next().zip(model.class_names());
        }
        match rows {
            Rows::AtOnce => {
                inputs.at_once().and_then(|all| body(&|| Ok(model.call(&all)?), &legend))
            }
            Rows::InBatches => body(&|| inputs.outputs(model), &legend),
        }
    }

    fn with_graph<R>(
        &self,
        path: &Path,
        rows: Rows,
        body: impl FnOnce(&dyn Fn() -> Result<NamedTensors>, &Legend) -> Result<R>,
    ) -> Result<R> {
        let graph = Graph::import(path)?;
        ensure!(
            !self.fetch.is_empty(),
            "a bare graph needs --fetch; `tapeflow show` lists its outputs"
        );
        let fetches =
            self.fetch.iter().map(|name| graph.tensor(name)).collect::<Result<Vec<_>, _>>()?;
        let feeds = self.inputs.path.as_ref().map(|path| feeds(&graph, path, &self.fetch));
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
        body(&|| Ok(self.fetch.iter().zip(run()?).collect()), &Legend::default())
    }
}

/// The tensors that the arrays at `path` are named for, with those arrays. A lone placeholder may
/// have its array under any name.
fn feeds(graph: &Graph, path: &Path, fetches: &[String]) -> Result<Vec<(Tensor, Tensor)>> {
    ensure!(matches!(Kind::of(path)?, Kind::Arrays), "a bare graph takes only a file of arrays");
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
    file.inputs(&wanted, &[])?.into_iter().map(feed).collect()
}
