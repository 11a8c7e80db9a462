//! Examples, wherever their user keeps them.

pub(crate) mod array_file;
mod composite;
mod images;
pub(crate) mod input;
mod memory;
mod paths;
mod records;
pub(crate) mod source;
mod table;
mod table_layout;

use std::num::NonZeroU16;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Args;

use input::Input;
use source::{Examples, Request};

/// How files become inputs.
#[derive(Args)]
pub(crate) struct Reading {
    /// The height and width to give images, where the model leaves them open
    #[arg(long, value_name = "HxW", default_value = "256x256", value_parser = sides)]
    image_size: [usize; 2],
    /// The columns of a table that the model's only input takes [default: all but the labels]
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    columns: Option<Vec<String>>,
}

fn sides(text: &str) -> Result<[usize; 2]> {
    let (height, width) = text.split_once('x').unwrap_or((text, text));
    Ok([height.parse::<NonZeroU16>()?.get().into(), width.parse::<NonZeroU16>()?.get().into()])
}

/// How a path keeps its examples.
pub(crate) enum Kind {
    Arrays,
    Table,
    Images,
    Records(Vec<PathBuf>),
}

impl Kind {
    pub(crate) fn of(path: &Path) -> Result<Self> {
        let extension = path.extension().unwrap_or_default().to_ascii_lowercase();
        let shards = records::shards(path).with_context(|| format!("{path:?}"))?;
        Ok(match extension.to_str() {
            _ if !shards.is_empty() => Self::Records(shards),
            _ if path.is_dir() && !array_file::is_sharded(path) => Self::Images,
            Some("csv" | "tsv" | "txt") => Self::Table,
            _ if images::is_image(path) => Self::Images,
            _ => Self::Arrays,
        })
    }
}

/// The examples at `path` for a model that takes `inputs`, with the `columns` of these names apart.
/// The model may be `known` to have been trained on some columns of a table.
pub(crate) fn open(
    path: &Path,
    inputs: &[Input],
    columns: &[&str],
    known: Option<Vec<String>>,
    reading: &Reading,
) -> Result<Examples> {
    let (image_size, are_required) = (reading.image_size, reading.columns.is_some());
    let features = reading.columns.clone().or(known).unwrap_or_default();
    let request = Request { inputs, columns, image_size, features, are_required };
    ensure!(!inputs.is_empty(), "the model takes no inputs");
    let examples = match Kind::of(path)? {
        Kind::Arrays => memory::open(path, &request),
        Kind::Table => table::open(path, &request).with_context(|| format!("{path:?}")),
        Kind::Images => images::open(path, &request).with_context(|| format!("{path:?}")),
        Kind::Records(shards) => records::open(shards, &request),
    }?;
    ensure!(examples.source.len() > 0, "{path:?} holds no examples");
    Ok(examples)
}
