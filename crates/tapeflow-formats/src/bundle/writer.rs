//! Writing and removing a bundle.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fs;
use std::io::Write;
use std::path::Path;

use prost::Message;
use prost::encoding::encode_varint;

use super::{Header, Reader, Record, VERSION, index_path, lengths_crc, shard_path, table};
use crate::checksum::masked;
use crate::error::{at, ensure};
use crate::files::{self, Staged};
use crate::proto::{TensorShapeProto, VersionDef};
use crate::{Array, Elements, Result};

/// A tensor as a bundle stores it.
pub struct Stored<'a> {
    pub(super) dtype: i32,
    pub(super) dims: Vec<usize>,
    pub(super) bytes: Cow<'a, [u8]>,
    pub(super) checksum: u32,
}

impl Stored<'_> {
    /// The same, without a copy of the bytes.
    pub fn borrowed(&self) -> Stored<'_> {
        Stored { dims: self.dims.clone(), bytes: self.bytes[..].into(), ..*self }
    }
}

impl<'a> From<Array<'a>> for Stored<'a> {
    fn from(Array { dtype, dims, elements }: Array<'a>) -> Self {
        let (crc, bytes) = match elements {
            Elements::Numbers(bytes) => (crc32c::crc32c(&bytes), bytes),
            Elements::Strings(strings) => {
                let lengths: Vec<_> = strings.iter().map(|string| string.len() as u64).collect();
                let mut bytes = Vec::new();
                lengths.iter().for_each(|&len| encode_varint(len, &mut bytes));
                let (crc, start) = (lengths_crc(&lengths), bytes.len());
                bytes.extend(masked(crc).to_le_bytes());
                bytes.extend(strings.iter().flatten());
                (crc32c::crc32c_append(crc, &bytes[start..]), bytes.into())
            }
        };
        Self { dtype: dtype as i32, dims, bytes, checksum: masked(crc) }
    }
}

/// Writes a bundle of one shard. At every moment, `prefix` is the whole of the old bundle or the
/// whole of the new one.
pub fn write(prefix: &Path, tensors: &BTreeMap<&str, Stored>) -> Result<()> {
    at(prefix, || {
        let is_usable = |key: &&str| !key.is_empty() && !key.starts_with('\0');
        ensure!(tensors.keys().all(is_usable), Unsupported, "a key is empty or starts with a NUL");
        let data = Staged::new(&index_path(prefix), |out| {
            tensors.values().try_for_each(|tensor| Ok(out.write_all(&tensor.bytes)?))
        })?;
        let staged_index = |shards| {
            Staged::new(&index_path(prefix), |out| Ok(out.write_all(&index(tensors, shards))?))
        };
        let (last_index, old) = (staged_index(1)?, Reader::open(prefix).ok());
        // Two files cannot be replaced at once. But the count of shards is in their names, so under
        // another count the new data can stand beside the old while the index changes over.
        if old.as_ref().is_some_and(|old| old.shards() == 1) {
            let interim_index = staged_index(2)?;
            data.twin()?.publish(&shard_path(prefix, 0, 2))?;
            interim_index.publish(&index_path(prefix))?;
        }
        data.publish(&shard_path(prefix, 0, 1))?;
        last_index.publish(&index_path(prefix))?;
        match old {
            Some(_) => remove_shards(prefix, |path| path != shard_path(prefix, 0, 1)),
            None => Ok(()),
        }
    })
}

fn index(tensors: &BTreeMap<&str, Stored>, shards: u32) -> Vec<u8> {
    let version = Some(VersionDef { producer: VERSION, min_consumer: 0 });
    let header = Header { shards, is_big_endian: false, version };
    let (mut entries, mut offset) = (vec![(Vec::new(), header.encode_to_vec())], 0);
    for (key, &Stored { dtype, ref dims, ref bytes, checksum }) in tensors {
        let shape = Some(TensorShapeProto::new(dims.iter().copied().map(Some)));
        let size = bytes.len() as u64;
        let record = Record { dtype, shape, offset, size, checksum, ..Record::default() };
        entries.push((key.as_bytes().to_vec(), record.encode_to_vec()));
        offset += size;
    }
    table::encode(&entries)
}

/// Removes the bundle at `prefix`, if there is one.
pub fn remove(prefix: &Path) -> Result<()> {
    at(prefix, || {
        if index_path(prefix).exists() {
            fs::remove_file(index_path(prefix))?;
        }
        remove_shards(prefix, |_| true)
    })
}

fn remove_shards(prefix: &Path, is_stale: impl Fn(&Path) -> bool) -> Result<()> {
    for entry in fs::read_dir(files::folder_of(prefix))? {
        let name = entry?.file_name();
        let numbers = name.to_str().and_then(|name| {
            let (shard, shards) = name.rsplit_once(".data-")?.1.split_once("-of-")?;
            shard.parse().ok().zip(shards.parse().ok())
        });
        if let Some(path) = numbers.map(|(shard, shards)| shard_path(prefix, shard, shards))
            && path.file_name() == Some(&name)
            && is_stale(&path)
        {
            fs::remove_file(path)?;
        }
    }
    Ok(())
}
