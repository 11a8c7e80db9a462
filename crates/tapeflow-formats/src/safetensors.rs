//! Hugging Face's file of named arrays.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::io::{Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use serde_json::{Map, Value, json};

use crate::array::checked_len;
use crate::error::{at, ensure, error};
use crate::files::{Location, stays_inside};
use crate::{Array, DataType, Elements, Result};

/// Texts by their names.
pub type Metadata = BTreeMap<String, String>;

const TYPES: [(DataType, &str); 14] = [
    (DataType::Bool, "BOOL"),
    (DataType::I8, "I8"),
    (DataType::I16, "I16"),
    (DataType::I32, "I32"),
    (DataType::I64, "I64"),
    (DataType::U8, "U8"),
    (DataType::U16, "U16"),
    (DataType::U32, "U32"),
    (DataType::U64, "U64"),
    (DataType::F16, "F16"),
    (DataType::BF16, "BF16"),
    (DataType::F32, "F32"),
    (DataType::F64, "F64"),
    (DataType::Complex64, "C64"),
];

/// The key of the metadata in the header, which no array may have.
const METADATA: &str = "__metadata__";

/// The limit of the format's own reader.
const LONGEST_HEADER: u64 = 100_000_000;

/// What the header says of one array.
struct Entry {
    key: String,
    /// The name of a dtype that no tensor holds is an error only if the array is wanted.
    dtype: Result<DataType, String>,
    dims: Vec<usize>,
    /// Where its bytes start and end, counted from the end of the header.
    offsets: [u64; 2],
}

impl Entry {
    /// `None` if a field is missing or wrong, or if the shape does not fit the number of bytes.
    fn parse(key: &str, fields: &Value) -> Option<Self> {
        let numbers = |name: &str| -> Option<Vec<u64>> {
            fields[name].as_array()?.iter().map(Value::as_u64).collect()
        };
        let (name, key) = (fields["dtype"].as_str()?, key.to_owned());
        let offsets @ [start, end] = <[u64; 2]>::try_from(numbers("data_offsets")?).ok()?;
        let len = end.checked_sub(start)?;
        let Some(&(dtype, _)) = TYPES.iter().find(|(_, own)| *own == name) else {
            return Some(Self { key, dtype: Err(name.to_owned()), dims: Vec::new(), offsets });
        };
        let dims = numbers("shape")?.into_iter().map(|size| size.try_into().ok());
        let dims: Vec<usize> = dims.collect::<Option<_>>()?;
        let fits = checked_len(&dims, dtype.width()).ok()? as u64 == len;
        fits.then_some(Self { key, dtype: Ok(dtype), dims, offsets })
    }
}

fn read_bytes(file: &mut impl Read, len: u64) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    file.take(len).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 == len, Damaged, "the file is cut short, or is no safetensors");
    Ok(bytes)
}

/// The metadata, and the arrays in the order of their bytes.
fn read_header(file: &mut impl Read) -> Result<(Metadata, Vec<Entry>)> {
    let len = read_bytes(file, 8)?.iter().rev().fold(0, |len, &byte| len << 8 | u64::from(byte));
    ensure!(len <= LONGEST_HEADER, Damaged, "the header is past 100 MB, or this is no safetensors");
    let wrong = |error| error!(Damaged, "the header is wrong: {error}");
    let mut header: Map<String, Value> =
        serde_json::from_slice(&read_bytes(file, len)?).map_err(wrong)?;
    let metadata: Option<Metadata> =
        serde_json::from_value(header.remove(METADATA).unwrap_or_default()).map_err(wrong)?;
    let entry = |(key, fields): (&String, _)| {
        Entry::parse(key, fields).ok_or_else(|| {
            error!(Damaged, "the header is wrong about the dtype, shape or offsets of {key:?}")
        })
    };
    let mut entries = header.iter().map(entry).collect::<Result<Vec<_>>>()?;
    entries.sort_unstable_by_key(|entry| entry.offsets);
    // The format allows no gap and no overlap, so the arrays cannot be larger than the file.
    entries.iter().try_fold(0, |due, Entry { key, offsets: [start, end], .. }| {
        ensure!(*start == due, Damaged, "the header puts {key:?} at byte {start}, and not {due}");
        Ok(*end)
    })?;
    Ok((metadata.unwrap_or_default(), entries))
}

/// Reads only the metadata.
pub fn read_metadata(mut file: impl Read) -> Result<Metadata> {
    Ok(read_header(&mut file)?.0)
}

/// Reads the wanted arrays of a file, one at a time.
pub fn read(
    mut file: impl Read + Seek,
    is_wanted: impl Fn(&str) -> bool,
) -> Result<impl Iterator<Item = Result<(String, Array<'static>)>>> {
    let ((_, entries), data_start) = (read_header(&mut file)?, file.stream_position()?);
    let wanted = entries.into_iter().filter(move |entry| is_wanted(&entry.key));
    Ok(wanted.map(move |Entry { key, dtype, dims, offsets: [start, end] }| {
        let dtype = dtype.map_err(|name| {
            error!(Unsupported, "no tensor holds {}, as {key:?} does", name.escape_debug())
        })?;
        file.seek(SeekFrom::Start(data_start.saturating_add(start)))?;
        let elements = Elements::Numbers(read_bytes(&mut file, end - start)?.into());
        Ok((key, Array { dtype, dims, elements }))
    }))
}

/// Whether `path` is named as the index of a sharded model, such as `model.safetensors.index.json`.
pub fn is_index(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    name.contains(".safetensors.index.") && name.ends_with(".json")
}

/// The shards that an index lists, each with the names of its arrays.
pub fn read_index(file: &Location) -> Result<Vec<(Location, BTreeSet<String>)>> {
    let bytes = file.read()?;
    at(file.path(), || {
        let wrong = |error| error!(Damaged, "this is no index with a `weight_map`: {error}");
        let mut index: Map<String, Value> =
            serde_json::from_slice(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes))
                .map_err(wrong)?;
        let places: BTreeMap<String, PathBuf> =
            serde_json::from_value(index.remove("weight_map").unwrap_or_default())
                .map_err(wrong)?;
        let mut shards = BTreeMap::<_, BTreeSet<_>>::new();
        for (name, shard) in places {
            ensure!(stays_inside(&shard), Io, "the shard {shard:?} is outside its folder");
            shards.entry(file.folder().path().join(shard)).or_default().insert(name);
        }
        Ok(shards.into_iter().map(|(shard, names)| (file.with_path(shard), names)).collect())
    })
}

/// Writes a file.
pub fn write(mut file: impl Write, arrays: &[(&str, Array)], metadata: &Metadata) -> Result<()> {
    let mut parts = Vec::new();
    for (key, array) in arrays {
        ensure!(*key != METADATA, Unsupported, "safetensors reserves the name {METADATA:?}");
        let known = TYPES.iter().find(|(own, _)| *own == array.dtype);
        let (Some(&(_, dtype)), Elements::Numbers(bytes)) = (known, &array.elements) else {
            let name = DataType::name_of(array.dtype as i32);
            return Err(error!(Unsupported, "safetensors cannot hold {name}, as {key:?} is"));
        };
        parts.push((*key, array, dtype, bytes));
    }
    // With the widest elements first and a padded header, every array is aligned for a reader that
    // maps the file.
    parts.sort_unstable_by_key(|&(key, array, ..)| (Reverse(array.dtype.width()), key));
    let (mut header, mut start) = (Map::new(), 0);
    header.extend((!metadata.is_empty()).then(|| (METADATA.to_owned(), json!(metadata))));
    for &(key, array, dtype, bytes) in &parts {
        let end = start + bytes.len() as u64;
        let entry = json!({"dtype": dtype, "shape": array.dims, "data_offsets": [start, end]});
        header.insert(key.to_owned(), entry);
        start = end;
    }
    let mut header = Value::from(header).to_string().into_bytes();
    header.resize(header.len().next_multiple_of(8), b' ');
    let len = header.len() as u64;
    ensure!(len <= LONGEST_HEADER, Unsupported, "the header would be past 100 MB");
    file.write_all(&len.to_le_bytes())?;
    file.write_all(&header)?;
    parts.iter().try_for_each(|(.., bytes)| Ok(file.write_all(bytes)?))
}
