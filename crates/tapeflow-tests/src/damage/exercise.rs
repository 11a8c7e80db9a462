//! Doing with some files all that a user would.

use std::path::Path;
use std::sync::LazyLock;
use std::time::Duration;

use tapeflow::data::{RecordReader, parse_example};
use tapeflow::saved_model::{SavedModel, Signature};
use tapeflow::{Checkpoint, CheckpointReader, Graph, Module, Session, Shape, keras};

use super::Files;
use crate::prelude::*;
use crate::{fixture, scratch};

/// A damaged loop may never end.
const TIMEOUT: Duration = Duration::from_secs(2);

impl Files {
    /// Reads the files, and runs and differentiates the model if they are one. Gives how many
    /// things went well.
    pub fn exercise(&self) -> usize {
        let folder = scratch();
        let folder = folder.path();
        self.write(folder);
        let use_file = |&name: &&str| match name {
            "saved_model.pb" => model(folder),
            "graph.pb" | "graph.pbtxt" | "graph.meta" => graph(folder, name),
            "ckpt.index" => checkpoint(folder),
            "a.npy" | "a.npz" | "a.safetensors" => {
                Ok(tf::io::read(folder.join(name))?.names().len())
            }
            "a.tfrecord" => Ok(successes(
                RecordReader::open(folder.join(name))?.map(|record| parse_example(&record?)),
            )),
            "config.json" => keras_model(folder, folder),
            "a.keras" | "a.h5" => keras_model(&folder.join(name), folder),
            "sample" => parse(&folder.join(name)),
            _ => Ok(0),
        };
        tf::with_timeout(TIMEOUT, || self.0.keys().map(use_file).flat_map(printed).sum())
    }
}

/// No file may get its control characters onto a terminal.
fn printed<T>(result: Result<T>) -> Option<T> {
    let is_plain = |text: &str| text.chars().all(|c| c == '\n' || !c.is_control());
    result
        .inspect_err(|error| assert!(is_plain(&error.to_string()), "{:?}", error.to_string()))
        .ok()
}

fn successes<T>(results: impl Iterator<Item = Result<T>>) -> usize {
    results.filter_map(printed).count()
}

/// Gives a file's bytes to each op that parses any, as a request to a served model would.
fn parse(file: &Path) -> Result<usize> {
    static PARSERS: LazyLock<SavedModel> =
        LazyLock::new(|| SavedModel::load(fixture("parsers")).unwrap());
    let request = tf::expand_dims(tf::io::read_file(file)?, 0);
    let is_parser = |own: &&Signature| !["count", "forget", "shout"].contains(&own.name());
    let parsed = PARSERS.signatures().filter(is_parser).map(|own| own.call([("x", &request)]));
    // Transcoding takes any bytes, so its success shows nothing.
    Ok(successes(parsed).saturating_sub(1))
}

fn checkpoint(folder: &Path) -> Result<usize> {
    let reader = CheckpointReader::open(folder)?;
    let read = successes(reader.keys().map(|key| reader.info(key).and(reader.tensor(key))));
    printed(Checkpoint::new().track("w", v([0, 0])).restore_partial(folder));
    Ok(read)
}

/// An input of a dtype and a shape, with 2 for each size that is open.
fn input(dtype: DType, shape: Option<&Shape>) -> Tensor {
    let size = |size: Option<usize>| size.unwrap_or(2).min(256);
    let dims: Vec<_> = shape.map_or(vec![2], |shape| shape.iter().take(5).map(size).collect());
    let is_large = dims.iter().product::<usize>() > 1 << 16;
    let dims = if is_large { vec![1; dims.len()] } else { dims };
    if dtype == DType::String { tf::fill(&dims[..], "one") } else { tf::ones(&dims[..], dtype) }
}

fn model(folder: &Path) -> Result<usize> {
    let model = SavedModel::load(folder)?;
    successes(
        model.function_paths().iter().map(|path| model.function(path)?.call([c([[1, 2]]).into()])),
    );
    Ok(successes(model.signatures().map(|signature| call(&model, signature))))
}

/// Once compiled, and once op by op under a tape.
fn call(model: &SavedModel, signature: &Signature) -> Result<()> {
    let inputs = signature
        .inputs()
        .filter_map(|(name, info)| Some((name, input(info.dtype()?, info.shape()))));
    let inputs: tf::io::NamedTensors = inputs.collect();
    printed(signature.unsupported_ops());
    signature.call(&inputs)?;

    let differentiable = |(_, x): (_, &Tensor)| x.dtype().is_differentiable().then(|| x.clone());
    let sources: Vec<_> = inputs.iter().filter_map(differentiable).collect();
    let tape = watching(&sources);
    let outputs = signature.call(&inputs)?;
    let targets: Vec<_> = outputs.iter().filter_map(differentiable).collect();
    printed(tape.gradient(targets, tf::or_none((&sources, &model.trainable_variables()))));
    Ok(())
}

/// Runs a model of Keras, takes a step with it, and saves it in `folder`.
fn keras_model(path: &Path, folder: &Path) -> Result<usize> {
    let model = keras::Model::load(path)?;
    assert!(!model.summary().to_string().contains('\u{1b}'));
    let ones = |(name, spec): (&str, &tf::TensorSpec)| {
        (name.to_owned(), input(spec.dtype(), Some(spec.shape())))
    };
    let inputs: tf::io::NamedTensors = model.inputs().map(ones).collect();
    let outputs = model.predict(&inputs)?;
    let label =
        |(name, output): (&str, &Tensor)| (name.to_owned(), tf::ones([output.dim(0)], DType::F32));
    let labels: tf::io::NamedTensors = outputs.iter().map(label).collect();
    printed(
        model.trainer().and_then(|trainer| trainer.fit((&inputs, &labels)).verbose(false).run()),
    );
    model.save(folder.join("saved.keras")).map(|()| 1)
}

fn graph(folder: &Path, name: &str) -> Result<usize> {
    let graph = Graph::import(folder.join(name))?;
    let session = Session::new(&graph);
    printed(session.restore(folder));
    let placeholders = graph.imported_nodes().filter(|node| node.op == "Placeholder");
    let placeholders: Vec<_> =
        placeholders.filter_map(|node| printed(graph.tensor(node.name))).collect();
    let values: Vec<_> = placeholders.iter().map(|x| input(x.dtype(), x.shape().ok())).collect();
    let feeds: Vec<_> = placeholders.iter().zip(&values).collect();
    let outermost = graph.imported_nodes().filter(|node| !node.name.contains('/')).take(40);
    Ok(successes(outermost.map(|node| session.run(graph.tensor(node.name)?, &feeds))))
}
