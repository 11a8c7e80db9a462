//! NumPy's archive of named arrays: a zip of `.npy` files.

use std::io::{Read, Seek, Write};

use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

use crate::error::ensure;
use crate::{Array, Error, Result, npy};

const EXTENSION: &str = ".npy";
/// The comment of a marked archive.
const MARK: &str = "an output of tapeflow";
/// The most that the compressed arrays of an archive may expand to.
const MAX_EXPANDED: u64 = 16 << 30;

/// Reads the wanted arrays of an archive, compressed or not, one at a time. Members that are not
/// arrays are passed over.
pub fn read(
    file: impl Read + Seek,
    is_wanted: impl Fn(&str) -> bool,
) -> Result<impl Iterator<Item = Result<(String, Array<'static>)>>> {
    let mut archive = ZipArchive::new(file)?;
    let (mut wanted, mut has_arrays, mut expanded) = (Vec::new(), false, 0u64);
    for index in 0..archive.len() {
        let member = archive.by_index_raw(index)?;
        let name = member.name()?.into_owned();
        let gain = member.size().saturating_sub(member.compressed_size());
        drop(member);
        let key = match name.strip_suffix(EXTENSION) {
            // The archiver of macOS adds a file of attributes there for each real one.
            _ if name.starts_with("__MACOSX/") => continue,
            Some(key) => key,
            None if starts_as_array(archive.by_index(index)?) => &name,
            None => continue,
        };
        has_arrays = true;
        if is_wanted(key) {
            wanted.push((index, key.to_owned()));
            expanded = expanded.saturating_add(gain);
        }
    }
    ensure!(has_arrays || archive.is_empty(), Damaged, "this zip archive holds no NumPy array");
    ensure!(expanded <= MAX_EXPANDED, TooLarge, "the archive expands by more than 16 GiB");
    Ok(wanted.into_iter().map(move |(index, key)| {
        let member = archive.by_index(index).map_err(|error| within(error.into(), &key))?;
        // One byte more reaches the end, where the checksum is verified.
        let limit = member.size().saturating_add(1);
        let array = npy::read(member.take(limit)).map_err(|error| within(error, &key))?;
        Ok((key, array))
    }))
}

fn starts_as_array(mut member: impl Read) -> bool {
    let mut start = [0; npy::MAGIC.len()];
    member.read_exact(&mut start).is_ok() && start == npy::MAGIC
}

/// Whether the archive was written with a mark.
pub fn is_marked(file: impl Read + Seek) -> Result<bool> {
    Ok(ZipArchive::new(file)?.comment() == MARK.as_bytes())
}

/// Writes an uncompressed archive.
pub fn write(file: impl Write + Seek, arrays: &[(&str, Array)], is_marked: bool) -> Result<()> {
    let mut archive = ZipWriter::new(file);
    archive.set_comment(if is_marked { MARK } else { "" })?;
    let options =
        SimpleFileOptions::default().compression_method(CompressionMethod::Stored).large_file(true);
    for (key, array) in arrays {
        archive.start_file(format!("{key}{EXTENSION}"), options)?;
        npy::write(&mut archive, array, false).map_err(|error| within(error, key))?;
    }
    Ok(archive.finish().map(drop)?)
}

fn within(error: Error, key: &str) -> Error {
    error.within(format_args!("the array {key:?}"))
}
