//! The formats of named tensors.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{BufRead, BufReader};
use std::path::Path;

use tapeflow_formats::files::{self, Location, Stream};
use tapeflow_formats::{Array, npy, npz, safetensors};

use crate::engine::error::{ensure, error};
use crate::files::{NamedTensors, ToSource, from_file};
use crate::tensorflow::checkpoint::{OBJECT_GRAPH, graph_of_keys, write_entries};
use crate::tensorflow::recognize::{extension, is_one_array, refuse_keras, safetensors_in};
use crate::tensorflow::{from_array, to_array};
use crate::{CheckpointReader, Result};

/// Texts that safetensors keeps beside its tensors, by their names.
pub type Metadata = BTreeMap<String, String>;

/// The entry of the metadata that marks a file of safetensors as an output.
const MARK: (&str, &str) = ("tapeflow", "output");

/// A way to store named tensors.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Format {
    /// One NumPy array, which is named as its file is. It is read in any order of axes and of
    /// bytes. NumPy has no bfloat16, so that is written as the float32 of the same value.
    Npy,
    /// An archive of those, which is read compressed or not.
    Npz,
    /// Hugging Face's format, which has no strings and no `Complex128`. A model in several shards is
    /// read by its index, such as `model.safetensors.index.json`, or by its folder.
    Safetensors,
    /// TensorFlow's format, by its keys. The graph of objects is not read, and is written anew from
    /// the keys, so a shared variable keeps only its first path.
    Checkpoint,
}

impl Format {
    /// The format that the extension of `source` names, or that of a folder of safetensors. A
    /// checkpoint's prefix may have any other extension.
    pub fn of(source: impl ToSource) -> Self {
        let path = source.to_source().0;
        match &*extension(path.path()) {
            "npy" => Self::Npy,
            "npz" => Self::Npz,
            "safetensors" => Self::Safetensors,
            _ if safetensors::is_index(path.path()) || safetensors_in(&path).is_some() => {
                Self::Safetensors
            }
            _ => Self::Checkpoint,
        }
    }

    /// Reads all the tensors of a file.
    pub fn read(self, source: impl ToSource) -> Result<NamedTensors> {
        self.read_some(source, |_| true)
    }

    /// Reads the tensors of a file whose names are wanted. The others may have any dtype.
    pub fn read_some(
        self,
        source: impl ToSource,
        is_wanted: impl Fn(&str) -> bool,
    ) -> Result<NamedTensors> {
        let source = source.to_source();
        let path = &source.0;
        match self {
            Self::Npy | Self::Npz => {
                let (file, is_one) = open_numpy(path, self)?;
                if !is_one {
                    return collected(path, npz::read(file, is_wanted));
                }
                let name =
                    path.path().file_stem().unwrap_or_default().to_string_lossy().into_owned();
                let array = is_wanted(&name).then(|| npy::read(file).map(|array| (name, array)));
                collected(path, Ok(array))
            }
            Self::Safetensors => read_shards(&shards(source.0)?, is_wanted),
            Self::Checkpoint => {
                let reader = CheckpointReader::open(source)?;
                reader
                    .keys()
                    .filter(|key| *key != OBJECT_GRAPH && is_wanted(key))
                    .map(|key| Ok((key, reader.tensor(key)?)))
                    .collect()
            }
        }
    }

    /// Reads only the metadata of a file, which is empty unless it is safetensors.
    pub fn read_metadata(self, source: impl ToSource) -> Result<Metadata> {
        let mut all = Metadata::new();
        if self == Self::Safetensors {
            for (shard, _) in &shards(source.to_source().0)? {
                all.extend(safetensors::read_metadata(open(shard)?).map_err(in_file(shard))?);
            }
        }
        all.retain(|name, text| (&**name, &**text) != MARK);
        Ok(all)
    }

    /// Whether [`write_output`](Self::write_output) wrote the file at `path`.
    pub fn is_output(self, path: impl AsRef<Path>) -> bool {
        let Ok((file, is_one)) = open_numpy(&Location::on_disk(path.as_ref()), self) else {
            return false;
        };
        let has_mark = |found: Metadata| found.get(MARK.0).is_some_and(|text| text == MARK.1);
        let is_marked = match self {
            Self::Npy | Self::Npz if is_one => npy::is_marked(file),
            Self::Npy | Self::Npz => npz::is_marked(file),
            Self::Safetensors => safetensors::read_metadata(file).map(has_mark),
            Self::Checkpoint => return false,
        };
        is_marked.unwrap_or(false)
    }

    /// Writes a file, in place of any that is there, whose permissions it keeps. It goes through a
    /// link. If it fails, nothing has changed.
    pub fn write(self, path: impl AsRef<Path>, tensors: &NamedTensors) -> Result<()> {
        self.write_with_metadata(path, tensors, &Metadata::new())
    }

    /// As [`write`](Self::write). Only safetensors has a place for `metadata`, and the other formats
    /// refuse any.
    pub fn write_with_metadata(
        self,
        path: impl AsRef<Path>,
        tensors: &NamedTensors,
        metadata: &Metadata,
    ) -> Result<()> {
        let has_place = metadata.is_empty() || self == Self::Safetensors;
        ensure!(has_place, Unsupported, "only safetensors has a place for metadata");
        self.write_file(path.as_ref(), tensors, metadata, false)
    }

    /// As [`write`](Self::write), with a mark that other readers pass over. By that mark a later run
    /// can tell a result, which it may replace, from data or weights. A checkpoint takes none.
    pub fn write_output(self, path: impl AsRef<Path>, tensors: &NamedTensors) -> Result<()> {
        ensure!(
            self != Self::Checkpoint,
            Unsupported,
            "a checkpoint cannot be marked as an output"
        );
        self.write_file(path.as_ref(), tensors, &[(MARK.0.into(), MARK.1.into())].into(), true)
    }

    fn write_file(
        self,
        path: &Path,
        tensors: &NamedTensors,
        metadata: &Metadata,
        is_marked: bool,
    ) -> Result<()> {
        let arrays = || {
            tensors
                .iter()
                .map(|(name, tensor)| Ok((name, to_array(tensor)?)))
                .collect::<Result<Vec<_>>>()
        };
        let written = match self {
            Self::Npy => {
                let arrays = arrays()?;
                ensure!(
                    arrays.len() == 1,
                    InvalidArgument,
                    "an npy file holds one array, not {}",
                    arrays.len()
                );
                files::write(path, |out| npy::write(out, &arrays[0].1, is_marked))
            }
            Self::Npz => {
                let arrays = arrays()?;
                files::write(path, |out| npz::write(out, &arrays, is_marked))
            }
            Self::Safetensors => {
                ensure!(
                    !safetensors::is_index(path),
                    Unsupported,
                    "{path:?} names an index of shards; name one .safetensors file"
                );
                let arrays = arrays()?;
                files::write(path, |out| safetensors::write(out, &arrays, metadata))
            }
            Self::Checkpoint => {
                refuse_keras(path)?;
                let mut entries: BTreeMap<_, _> =
                    graph_of_keys(tensors.names()).transpose()?.into_iter().collect();
                entries.extend(tensors.clone());
                return write_entries(path, &entries);
            }
        };
        written.map_err(from_file)
    }
}

type File = BufReader<Box<dyn Stream>>;

fn open(path: &Location) -> Result<File> {
    path.open().map(BufReader::new).map_err(from_file)
}

/// Also says whether the file is one array.
fn open_numpy(path: &Location, named: Format) -> Result<(File, bool)> {
    let mut file = open(path)?;
    let start = file.fill_buf().map_err(|error| in_file(path)(error.into()))?;
    let is_one = is_one_array(start, named == Format::Npy);
    Ok((file, is_one))
}

fn in_file(file: &Location) -> impl Fn(tapeflow_formats::Error) -> crate::Error {
    move |error| from_file(error.in_file(file.path()))
}

type Found<T> = tapeflow_formats::Result<T>;

fn collected(
    path: &Location,
    arrays: Found<impl IntoIterator<Item = Found<(String, Array<'static>)>>>,
) -> Result<NamedTensors> {
    let tensor = |array: Found<(String, Array)>| {
        array.map_err(in_file(path)).and_then(|(name, array)| Ok((name, from_array(array)?)))
    };
    arrays.map_err(in_file(path))?.into_iter().map(tensor).collect()
}

/// Files of safetensors, each with the names that an index says it holds.
type Shards = Vec<(Location, BTreeSet<String>)>;

fn shards(path: Location) -> Result<Shards> {
    let file = safetensors_in(&path).unwrap_or(path);
    match safetensors::is_index(file.path()) {
        true => safetensors::read_index(&file).map_err(from_file),
        false => Ok(vec![(file, BTreeSet::new())]),
    }
}

fn read_shards(shards: &Shards, is_wanted: impl Fn(&str) -> bool) -> Result<NamedTensors> {
    let all_listed: BTreeSet<_> =
        shards.iter().flat_map(|(_, names)| names).map(String::as_str).collect();
    let mut tensors = NamedTensors::default();
    for (shard, listed) in shards {
        let is_from_here =
            |name: &str| is_wanted(name) && (listed.contains(name) || !all_listed.contains(name));
        let own = collected(shard, safetensors::read(open(shard)?, is_from_here))?;
        if let Some(name) = listed.iter().find(|name| is_wanted(name) && own.get(name).is_err()) {
            return Err(error!(Damaged, "the index lists {name:?} in {shard:?}, which lacks it"));
        }
        own.into_iter().for_each(|(name, tensor)| tensors.insert(name, tensor));
    }
    Ok(tensors)
}
