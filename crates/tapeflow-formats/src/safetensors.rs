//! Hugging Face's file of named arrays.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{Read, Seek, SeekFrom, Write};
use std::path::{Component, Path, PathBuf};

use safetensors::tensor::{Metadata as Header, TensorView};
use safetensors::{Dtype, SafeTensorError};
use serde_json::{Map, Value, json};

use crate::error::{at, ensure, error};
use crate::{Array, DataType, Elements, Error, Result, files};

/// Texts by their names.
pub type Metadata = BTreeMap<String, String>;

const TYPES: [(DataType, Dtype); 14] = [
    (DataType::Bool, Dtype::BOOL),
    (DataType::I8, Dtype::I8),
    (DataType::I16, Dtype::I16),
    (DataType::I32, Dtype::I32),
    (DataType::I64, Dtype::I64),
    (DataType::U8, Dtype::U8),
    (DataType::U16, Dtype::U16),
    (DataType::U32, Dtype::U32),
    (DataType::U64, Dtype::U64),
    (DataType::F16, Dtype::F16),
    (DataType::BF16, Dtype::BF16),
    (DataType::F32, Dtype::F32),
    (DataType::F64, Dtype::F64),
    (DataType::Complex64, Dtype::C64),
];

/// The key under which the format keeps notes, and which no array may have.
const NOTES: &str = "__metadata__";

/// The limit of the format's own reader.
const LONGEST_HEADER: u64 = 100_000_000;

fn read_bytes(file: &mut impl Read, len: u64) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    file.take(len).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 == len, Damaged, "the file is cut short, or is no safetensors");
    Ok(bytes)
}

/// Also gives the dtype of each array that no tensor holds. The header has those as plain bytes,
/// so that even a dtype that is new to the format is an error only if its array is wanted.
fn read_header(file: &mut impl Read) -> Result<(Header, BTreeMap<String, String>)> {
    let len = read_bytes(file, 8)?.iter().rev().fold(0, |len, &byte| len << 8 | u64::from(byte));
    ensure!(len <= LONGEST_HEADER, Damaged, "the header is past 100 MB, or this is no safetensors");
    let wrong = |error| error!(Damaged, "the header is wrong: {error}");
    let mut entries: Map<String, Value> =
        serde_json::from_slice(&read_bytes(file, len)?).map_err(wrong)?;
    let mut unsupported = BTreeMap::new();
    for (key, entry) in &mut entries {
        let offset = |end: usize| entry["data_offsets"][end].as_u64();
        if let (Some(dtype), Some(start), Some(end)) =
            (entry["dtype"].as_str(), offset(0), offset(1))
            && !TYPES.iter().any(|(_, own)| own.to_string() == dtype)
        {
            unsupported.insert(key.clone(), dtype.to_owned());
            let shape = [end.saturating_sub(start)];
            *entry = json!({"dtype": "U8", "shape": shape, "data_offsets": [start, end]});
        }
    }
    // The crate checks that the arrays follow one another, and have the sizes of their shapes.
    Ok((serde_json::from_value(entries.into()).map_err(wrong)?, unsupported))
}

/// Reads only the metadata.
pub fn read_metadata(mut file: impl Read) -> Result<Metadata> {
    Ok(read_header(&mut file)?.0.metadata().clone().into_iter().flatten().collect())
}

/// Reads the wanted arrays of a file, one at a time.
pub fn read(
    mut file: impl Read + Seek,
    is_wanted: impl Fn(&str) -> bool,
) -> Result<impl Iterator<Item = Result<(String, Array<'static>)>>> {
    let ((header, unsupported), data_start) = (read_header(&mut file)?, file.stream_position()?);
    let keys = header.offset_keys().into_iter().filter(move |key| is_wanted(key));
    Ok(keys.map(move |key| {
        let info = header.info(&key).expect("the key is the header's own");
        if let Some(dtype) = unsupported.get(&key) {
            return Err(error!(
                Unsupported,
                "no tensor holds {}, as {key:?} does",
                dtype.escape_debug()
            ));
        }
        let known = TYPES.iter().find(|(_, own)| *own == info.dtype);
        let unknown = || error!(Damaged, "the header is wrong about the dtype of {key:?}");
        let (dtype, (start, end)) = (known.ok_or_else(unknown)?.0, info.data_offsets);
        file.seek(SeekFrom::Start(data_start.saturating_add(start as u64)))?;
        let elements = Elements::Numbers(read_bytes(&mut file, (end - start) as u64)?.into());
        Ok((key, Array { dtype, dims: info.shape.clone(), elements }))
    }))
}

/// Whether `path` is named as the index of a sharded model, such as `model.safetensors.index.json`.
pub fn is_index(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    name.contains(".safetensors.index.") && name.ends_with(".json")
}

/// The shards that the index at `path` lists, each with the names of its arrays.
pub fn read_index(path: &Path) -> Result<BTreeMap<PathBuf, BTreeSet<String>>> {
    let bytes = files::read(path)?;
    at(path, || {
        let wrong = |error| error!(Damaged, "this is no index with a `weight_map`: {error}");
        let mut index: Map<String, Value> =
            serde_json::from_slice(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes))
                .map_err(wrong)?;
        let places: BTreeMap<String, PathBuf> =
            serde_json::from_value(index.remove("weight_map").unwrap_or_default())
                .map_err(wrong)?;
        let mut shards = BTreeMap::<_, BTreeSet<_>>::new();
        for (name, shard) in places {
            let is_inside = |part| matches!(part, Component::Normal(_) | Component::CurDir);
            ensure!(
                shard.components().all(is_inside),
                Io,
                "the shard {shard:?} is outside its folder"
            );
            shards.entry(files::folder_of(path).join(shard)).or_default().insert(name);
        }
        Ok(shards)
    })
}

/// Writes a file.
pub fn write(mut file: impl Write, arrays: &[(&str, Array)], metadata: &Metadata) -> Result<()> {
    let mut views = Vec::new();
    for (key, array) in arrays {
        ensure!(*key != NOTES, Unsupported, "safetensors reserves the name {NOTES:?}");
        let known = TYPES.iter().find(|(own, _)| *own == array.dtype);
        let (Some(&(_, dtype)), Elements::Numbers(bytes)) = (known, &array.elements) else {
            let name = DataType::name_of(array.dtype as i32);
            return Err(error!(Unsupported, "safetensors cannot hold {name}, as {key:?} is"));
        };
        views.push((key, TensorView::new(dtype, array.dims.clone(), bytes).map_err(converted)?));
    }
    let notes = (!metadata.is_empty()).then(|| metadata.clone().into_iter().collect());
    Ok(file.write_all(&safetensors::serialize(views, notes).map_err(converted)?)?)
}

fn converted(error: SafeTensorError) -> Error {
    error!(Unsupported, "{error}")
}
