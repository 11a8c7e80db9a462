//! The command `show`.

use std::collections::{BTreeSet, HashSet};
use std::path::Path;

use anyhow::Result;
use clap::Args;
use serde_json::{Value, json};
use tapeflow::io::{self, Format, TensorInfo};
use tapeflow::saved_model::SavedModel;
use tapeflow::{CheckpointReader, Graph, Module, Variable, keras};

use crate::messages::print;
use crate::model::{Loaded, ModelPath};

/// Prints a Keras file's summary, or lists what a SavedModel, a graph or a checkpoint holds
#[derive(Args)]
pub(crate) struct Show {
    #[command(flatten)]
    model: ModelPath,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

impl Show {
    pub(crate) fn run(self) -> Result<()> {
        let path = &self.model.path;
        let extension = path.extension().unwrap_or_default().to_string_lossy();
        let is_model = |folder: &Path| {
            ["pb", "pbtxt", "cpb"]
                .iter()
                .any(|form| folder.join("saved_model").with_extension(form).is_file())
        };
        let is_checkpoint = extension == "index"
            || extension.starts_with("data-")
            || path.ends_with("checkpoint")
            || extension == "ckpt";
        let description = match Format::of(path) {
            _ if is_model(path)
                || self.model.is_keras()
                || path.is_file() && !self.model.is_graph() =>
            {
                match self.model.load()? {
                    Loaded::Saved(model) => of_model(&model)?,
                    Loaded::Keras(model) if self.json => of_keras(&model),
                    Loaded::Keras(model) => {
                        let mut rest = of_keras(&model);
                        (rest["kind"], rest["variables"]) = (Value::Null, Value::Null);
                        return print(format_args!(
                            "{}\n{}",
                            model.summary(),
                            as_text(&rest).join("\n")
                        ));
                    }
                }
            }
            Format::Checkpoint if self.model.is_graph() && !is_checkpoint => {
                of_graph(&Graph::import(path)?)?
            }
            Format::Checkpoint => of_checkpoint(&CheckpointReader::open(path)?)?,
            _ => {
                let arrays = io::read(path)?;
                let arrays =
                    arrays.iter().map(|(name, array)| Ok(tensor(name, &array.spec()?.into())));
                json!({ "kind": "arrays", "variables": arrays.collect::<Result<Value>>()? })
            }
        };
        if self.json {
            print(format_args!("{description:#}"))
        } else {
            print(as_text(&description).join("\n"))
        }
    }
}

/// An unknown size or rank is null.
fn tensor(name: &str, info: &TensorInfo) -> Value {
    let shape: Option<Vec<_>> = info.shape().map(|shape| shape.iter().collect());
    json!({ "name": name, "dtype": info.dtype_name(), "shape": shape })
}

fn variable(key: &str, variable: &Variable) -> Value {
    let mut described = tensor(key, &variable.into());
    described["variable_name"] = variable.name().trim_end_matches(":0").into();
    described["trainable"] = variable.trainable().into();
    described
}

fn of_model(model: &SavedModel) -> Result<Value> {
    let (mut signatures, mut unsupported) = (serde_json::Map::new(), BTreeSet::new());
    for signature in model.signatures() {
        let ops = signature.unsupported_ops();
        unsupported.extend(ops.iter().flatten().copied());
        let described = json!({
            "inputs": signature.inputs().map(|(name, info)| tensor(name, info)).collect::<Value>(),
            "outputs":
                signature.outputs().map(|(name, info)| tensor(name, info)).collect::<Value>(),
            "unsupported_ops": ops.clone().unwrap_or_default(),
            "error": ops.err().map(|error| format!("{error:#}")),
        });
        signatures.insert(signature.name().to_owned(), described);
    }
    let assets = model.assets();
    let assets = assets.iter().filter_map(|path| Some(path.file_name()?.to_string_lossy()));
    Ok(json!({
        "kind": "SavedModel",
        "tags": model.tags(),
        "signatures": signatures,
        "functions": model.function_paths(),
        "variables":
            model.named_variables().iter().map(|(key, own)| variable(key, own)).collect::<Value>(),
        "assets": assets.collect::<Value>(),
        "unsupported_ops": unsupported,
    }))
}

fn of_keras(model: &keras::Model) -> Value {
    json!({
        "kind": "Keras model",
        "name": model.name(),
        "inputs": model.inputs().map(|(name, own)| tensor(name, &own.into())).collect::<Value>(),
        "outputs": model.outputs().map(|(name, own)| tensor(name, &own.into())).collect::<Value>(),
        "layers": model.layers().map(|(name, _)| name).collect::<Value>(),
        "variables":
            model.named_variables().iter().map(|(key, own)| variable(key, own)).collect::<Value>(),
        "classes": model.class_names(),
    })
}

fn of_checkpoint(reader: &CheckpointReader) -> Result<Value> {
    let variables = reader.keys().map(|key| Ok(tensor(key, &reader.info(key)?)));
    Ok(json!({ "kind": "checkpoint", "variables": variables.collect::<Result<Value>>()? }))
}

/// The outputs of a graph are taken to be the nodes that nothing uses.
fn of_graph(graph: &Graph) -> Result<Value> {
    let inputs = graph.imported_nodes().flat_map(|node| node.inputs);
    let used: HashSet<_> =
        inputs.filter_map(|input| input.trim_start_matches('^').split(':').next()).collect();
    let described = |node: tapeflow::ImportedNode| {
        let name = format!("{}:0", node.name);
        Ok(match graph.tensor(&name)?.spec() {
            Ok(spec) => tensor(&name, &spec.into()),
            Err(_) => json!({ "name": name, "dtype": null, "shape": null }),
        })
    };
    let placeholders = graph.imported_nodes().filter(|node| node.op.starts_with("Placeholder"));
    let ends = graph
        .imported_nodes()
        .filter(|node| !used.contains(node.name) && !["Const", "NoOp"].contains(&node.op));
    let by_name = |own: &Variable| variable(own.name().trim_end_matches(":0"), own);
    let unsupported = graph.imported_nodes().filter(|node| !node.is_supported);
    Ok(json!({
        "kind": "graph",
        "nodes": graph.imported_nodes().count(),
        "inputs": placeholders.map(described).collect::<Result<Value>>()?,
        "outputs": ends.map(described).collect::<Result<Value>>()?,
        "variables": graph.variables().iter().map(by_name).collect::<Value>(),
        "unsupported_ops": unsupported.map(|node| node.op).collect::<BTreeSet<_>>(),
    }))
}

/// A file's own text, with whatever could move a terminal's cursor escaped.
fn text(value: &Value) -> String {
    value.as_str().map_or_else(|| "?".into(), |text| text.escape_debug().to_string())
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// The lines for a description, or for one of its signatures.
fn as_text(description: &Value) -> Vec<String> {
    let mut lines = Vec::from_iter(description["kind"].as_str().map(str::to_owned));
    let indented = |lines: Vec<String>| lines.into_iter().map(|line| format!("  {line}"));
    for (name, signature) in description["signatures"].as_object().into_iter().flatten() {
        lines.push(format!("signature {}", name.escape_debug()));
        lines.extend(indented(as_text(signature)));
    }
    for section in ["inputs", "outputs", "variables"]
        .into_iter()
        .filter(|section| !list(&description[section]).is_empty())
    {
        lines.push(section.to_owned());
        lines.extend(indented(table(list(&description[section]))));
    }
    for section in ["classes", "tags", "functions", "assets", "unsupported_ops"] {
        let names: Vec<_> = list(&description[section]).iter().map(text).collect();
        lines.extend(
            (!names.is_empty())
                .then(|| format!("{}: {}", section.replace('_', " "), names.join(", "))),
        );
    }
    lines.extend(description["error"].as_str().map(|error| format!("cannot be called: {error}")));
    lines
}

fn table(tensors: &[Value]) -> Vec<String> {
    let row = |tensor: &Value| {
        let sizes: Vec<_> = list(&tensor["shape"])
            .iter()
            .map(|size| size.as_u64().map_or("?".into(), |size| size.to_string()))
            .collect();
        let shape = if tensor["shape"].is_null() {
            "any shape".into()
        } else {
            format!("[{}]", sizes.join(", "))
        };
        let other_name = Some(&tensor["variable_name"])
            .filter(|name| name.is_string() && **name != tensor["name"]);
        let remark = if tensor["trainable"] == false { "not trainable" } else { "" };
        [
            text(&tensor["name"]),
            text(&tensor["dtype"]),
            shape,
            other_name.map(text).unwrap_or_default(),
            remark.into(),
        ]
    };
    let rows: Vec<_> = tensors.iter().map(row).collect();
    let widths: [usize; 5] = std::array::from_fn(|column| {
        rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0).min(80)
    });
    let line = |row: &[String; 5]| {
        let cells = row.iter().zip(widths).filter(|(_, width)| *width > 0);
        cells
            .map(|(cell, width)| format!("{cell:width$}  "))
            .collect::<String>()
            .trim_end()
            .to_owned()
    };
    rows.iter().map(line).collect()
}
