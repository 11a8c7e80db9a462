//! Writing and removing a bundle.

use std::collections::BTreeMap;
use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use prost::Message;

use super::reader::is_table_file;
use super::{Header, Reader, Record, Stored, VERSION, index_path, paths, shard_path, table};
use crate::Result;
use crate::error::{at, ensure};
use crate::files::{self, Location, Lock, Staged};
use crate::proto::{TensorShapeProto, VersionDef};

/// The contents of a bundle, by their keys.
pub type Tensors<'a> = BTreeMap<&'a str, Stored<'a>>;

/// The count of shards of a bundle while it replaces another. No other writer uses this count.
const INTERIM_SHARDS: u32 = 99_999;

/// Writes a bundle of one shard. At every moment, `prefix` is the whole of the old bundle or the
/// whole of the new one. Where one of its files is a link, the write goes through it.
pub fn write(prefix: &Path, tensors: &Tensors) -> Result<()> {
    at(prefix, || {
        let [data, index] = paths(prefix);
        replace(prefix, [files::destination(&data)?, files::destination(&index)?], tensors)
    })
}

/// As [`write`](fn@write), in place of any links.
pub(crate) fn write_over_links(prefix: &Path, tensors: &Tensors) -> Result<()> {
    replace(prefix, paths(prefix), tensors)
}

/// Fails unless a bundle could be written at `prefix`. It leaves nothing behind.
pub fn check_write(prefix: &Path) -> Result<()> {
    at(prefix, || check_replaceable(prefix))?;
    paths(prefix).iter().try_for_each(|path| files::check_write(path, 1))
}

/// Refuses to replace a `.index` file that is no bundle's. Other programs use that extension too,
/// and the caller has named only the prefix.
fn check_replaceable(prefix: &Path) -> Result<()> {
    let [data, index] = paths(prefix);
    let is_foreign = index.metadata().is_ok_and(|index| index.len() > 0)
        && !data.exists()
        && !is_table_file(&Location::on_disk(&index))?;
    ensure!(!is_foreign, Io, "{index:?} exists, and is no checkpoint's index");
    Ok(())
}

fn replace(prefix: &Path, [data, index]: [PathBuf; 2], tensors: &Tensors) -> Result<()> {
    check_replaceable(prefix)?;
    let staged_index = |shards| Staged::new(&index, |out| write_index(tensors, shards, out));
    let (last_index, data) =
        (staged_index(1)?, Staged::new(&data, |out| write_data(tensors, out))?);

    let _lock = Lock::on(&index)?;
    let old_shards = shards_at(prefix);
    // Two files cannot be replaced at once. But the count of shards is in their names, so under
    // another count the new data can stand beside the old while the index changes over.
    if old_shards == Some(1) {
        let interim_index = staged_index(INTERIM_SHARDS)?;
        data.copy(&shard_path(prefix, 0, INTERIM_SHARDS))?.publish()?;
        interim_index.publish()?;
    }
    data.publish()?;
    last_index.publish()?;
    remove_shards(prefix, old_shards.filter(|&shards| shards != 1))
}

fn shards_at(prefix: &Path) -> Option<u32> {
    Reader::open(&Location::on_disk(prefix)).ok().map(|old| old.shards())
}

pub(crate) fn write_data(tensors: &Tensors, out: &mut dyn Write) -> Result<()> {
    tensors.values().try_for_each(|tensor| Ok(out.write_all(&tensor.bytes)?))
}

/// Writes an index that finds every tensor in the first of `shards`.
pub(crate) fn write_index(tensors: &Tensors, shards: u32, out: &mut dyn Write) -> Result<()> {
    let is_usable = |key: &&str| !key.is_empty() && !key.starts_with('\0');
    ensure!(tensors.keys().all(is_usable), Unsupported, "a key is empty or starts with a NUL");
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
    Ok(out.write_all(&table::encode(&entries))?)
}

/// Removes the bundle at `prefix`, if there is one: its index, and the shards that this names.
pub fn remove(prefix: &Path) -> Result<()> {
    at(prefix, || {
        let Some(shards) = shards_at(prefix) else { return Ok(()) };
        files::remove(&index_path(prefix))?;
        remove_shards(prefix, Some(shards))
    })
}

/// Removes the shards of a bundle that had this many, and any interim one.
fn remove_shards(prefix: &Path, shards: Option<u32>) -> Result<()> {
    files::remove(&shard_path(prefix, 0, INTERIM_SHARDS))?;
    let Some(shards) = shards.filter(|&shards| shards != INTERIM_SHARDS) else { return Ok(()) };
    // A damaged index may claim billions of shards, so the folder says which to look at.
    for entry in fs::read_dir(files::folder_of(prefix))? {
        let name = entry?.file_name();
        let number = name
            .to_str()
            .and_then(|name| name.rsplit_once(".data-")?.1.split_once("-of-")?.0.parse().ok());
        if let Some(number) = number.filter(|&number| number < shards)
            && let path = shard_path(prefix, number, shards)
            && path.file_name() == Some(&name)
        {
            files::remove(&path)?;
        }
    }
    Ok(())
}
