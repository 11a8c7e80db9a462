//! A file, taken apart.

use std::collections::BTreeMap;
use std::io::Read;

use serde_json::Value;
use tapeflow_formats::files::Location;
use tapeflow_formats::hdf5::{self, Text, Tree};
use tapeflow_formats::keras_archive::{self, CONFIG, METADATA, Members, WEIGHTS};

use crate::engine::error::{bail, ensure, error};
use crate::engine::ops::cast::convert;
use crate::files::{ToSource, from_file};
use crate::keras::config::json::parse;
use crate::keras::config::version::Version;
use crate::tensorflow::{from_array, to_array};
use crate::{DType, Result, Tensor, Variable};

/// Whether `source` is one of Keras's files, or an unzipped one, as far as its name or its start
/// shows.
pub fn is_keras_file(source: impl ToSource) -> bool {
    let location = source.to_source().0;
    let extension = location.path().extension().unwrap_or_default().to_ascii_lowercase();
    match location.is_dir() {
        true => [CONFIG, WEIGHTS].iter().all(|name| location.join(name).is_file()),
        false => {
            matches!(extension.to_str(), Some("keras" | "h5" | "hdf5"))
                || start_of(&location).is_ok_and(|start| start == hdf5::MAGIC)
        }
    }
}

fn start_of(file: &Location) -> Result<Vec<u8>> {
    let (mut start, len) = (Vec::new(), hdf5::MAGIC.len() as u64);
    let read = file.open().and_then(|file| Ok(file.take(len).read_to_end(&mut start)?));
    read.map(|_| start).map_err(from_file)
}

/// An HDF5 file's arrays and its attributes, by their paths.
#[derive(Default)]
pub(crate) struct Arrays {
    pub(crate) tensors: BTreeMap<String, Tensor>,
    pub(crate) attributes: BTreeMap<String, BTreeMap<String, Text>>,
}

impl Arrays {
    fn read(bytes: Vec<u8>) -> Result<Self> {
        let Tree { arrays, attributes } = hdf5::read(bytes).map_err(from_file)?;
        let tensors = arrays.into_iter().map(|(path, array)| Ok((path, from_array(array)?)));
        Ok(Self { tensors: tensors.collect::<Result<_>>()?, attributes })
    }

    /// Half precision is written in full, and Keras rounds it back as it loads.
    pub(crate) fn write(self) -> Result<Vec<u8>> {
        let wide = self.tensors.values().map(|x| convert(&x.host_copy()?, x.dtype().computed_as()));
        let wide = wide.collect::<Result<Vec<_>>>()?;
        let arrays =
            self.tensors.keys().zip(&wide).map(|(path, x)| Ok((path.clone(), to_array(x)?)));
        let tree = Tree { arrays: arrays.collect::<Result<_>>()?, attributes: self.attributes };
        hdf5::write(&tree).map_err(from_file)
    }

    pub(crate) fn text(&self, group: &str, name: &str) -> Option<&[String]> {
        Some(self.attributes.get(group)?.get(name)?.strings())
    }

    pub(crate) fn set(&mut self, group: &str, name: &str, text: Text) {
        self.attributes.entry(group.to_owned()).or_default().insert(name.to_owned(), text);
    }

    fn json(&self, name: &str) -> Result<Value> {
        let text = self.text("", name).and_then(<[_]>::first);
        text.map_or(Ok(Value::Null), |text| parse(text.as_bytes(), name))
    }
}

pub(crate) struct Contents {
    /// The serialised model, which a file of weights lacks.
    pub(crate) document: Value,
    /// What `compile` was given, if it was called.
    pub(crate) compiled: Value,
    pub(crate) metadata: Value,
    pub(crate) arrays: Arrays,
    /// The other files of an archive.
    pub(crate) members: Members,
    pub(crate) is_archive: bool,
}

impl Contents {
    pub(crate) fn read(location: &Location) -> Result<Self> {
        if location.is_dir() {
            ensure!(location.join(CONFIG).is_file(), NotFound, "the folder has no {CONFIG}");
            return Self::of_members(keras_archive::read_folder(location).map_err(from_file)?);
        }
        match &start_of(location)?[..] {
            hdf5::MAGIC => Self::of_hdf5(Arrays::read(location.read().map_err(from_file)?.into())?),
            [b'P', b'K', ..] => {
                Self::of_members(location.open().and_then(keras_archive::unzip).map_err(from_file)?)
            }
            _ => bail!(Damaged, "the file is neither a zip archive nor HDF5, as Keras's are"),
        }
    }

    fn of_members(mut members: Members) -> Result<Self> {
        let is_sharded = members.contains_key("model.weights.json");
        ensure!(!is_sharded, Unsupported, "the weights are in shards; save without max_shard_size");
        let mut take = |name| {
            members.remove(name).ok_or_else(|| error!(Damaged, "the model lacks its {name}"))
        };
        let (mut document, metadata) =
            (parse(&take(CONFIG)?, CONFIG)?, parse(&take(METADATA)?, METADATA)?);
        let compiled = document.as_object_mut().and_then(|fields| fields.remove("compile_config"));
        let arrays = Arrays::read(take(WEIGHTS)?)?;
        Ok(Self {
            document,
            compiled: compiled.unwrap_or_default(),
            metadata,
            arrays,
            members,
            is_archive: true,
        })
    }

    fn of_hdf5(arrays: Arrays) -> Result<Self> {
        let version = arrays.text("", "keras_version").and_then(<[_]>::first);
        let mut metadata = arrays.json(OUR_METADATA)?;
        if !metadata.is_object() {
            metadata = serde_json::json!({});
        }
        metadata["keras_version"] = version.cloned().into();
        let (document, compiled) = (arrays.json("model_config")?, arrays.json("training_config")?);
        Ok(Self {
            document,
            compiled,
            metadata,
            arrays,
            members: Members::new(),
            is_archive: false,
        })
    }

    pub(crate) fn version(&self) -> Result<Version> {
        let text = self.metadata["keras_version"].as_str();
        Version::parse(text.ok_or_else(|| error!(Damaged, "the file names no version of Keras"))?)
    }
}

/// The attribute of an `.h5` file that stands for an archive's metadata.
pub(crate) const OUR_METADATA: &str = "tapeflow_metadata";

/// `value`, as `variable` holds it.
pub(crate) fn fitted(
    variable: &Variable,
    value: &Tensor,
    path: &str,
) -> Result<(Variable, Tensor)> {
    let is_number = value.dtype() != DType::String;
    let value = if is_number { convert(value, variable.dtype())? } else { value.clone() };
    let what = format!("{path:?}, for the weight");
    variable.check_fit(value.spec()?, &what).map(|()| (variable.clone(), value))
}
