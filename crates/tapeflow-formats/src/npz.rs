//! NumPy's archive of named arrays: a zip of `.npy` files.

use std::io::{Read, Seek, Write};

use zip::result::ZipError;
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

use crate::error::{ensure, error};
use crate::{Array, Error, Result, npy};

const EXTENSION: &str = ".npy";
/// The most that the compressed arrays of an archive may expand to.
const MOST_EXPANDED: u64 = 16 << 30;

/// Reads the arrays of an archive, compressed or not, one at a time.
pub fn read(
    file: impl Read + Seek,
) -> Result<impl Iterator<Item = Result<(String, Array<'static>)>>> {
    let mut archive = ZipArchive::new(file).map_err(converted)?;
    let mut expanded = 0u64;
    for index in 0..archive.len() {
        let member = archive.by_index_raw(index).map_err(converted)?;
        expanded = expanded.saturating_add(member.size().saturating_sub(member.compressed_size()));
    }
    ensure!(expanded <= MOST_EXPANDED, TooLarge, "the archive expands by more than 16 GiB");
    Ok((0..archive.len()).map(move |index| {
        let member = archive.by_index(index).map_err(converted)?;
        let name = member.name().map_err(converted)?.into_owned();
        let key = name.strip_suffix(EXTENSION).unwrap_or(&name).to_owned();
        // One byte more reaches the end, where the checksum is verified.
        let limit = member.size().saturating_add(1);
        let array = npy::read(member.take(limit)).map_err(|error| within(error, &key))?;
        Ok((key, array))
    }))
}

/// Writes an uncompressed archive.
pub fn write(file: impl Write + Seek, arrays: &[(&str, Array)]) -> Result<()> {
    let mut archive = ZipWriter::new(file);
    let options =
        SimpleFileOptions::default().compression_method(CompressionMethod::Stored).large_file(true);
    for (key, array) in arrays {
        archive.start_file(format!("{key}{EXTENSION}"), options).map_err(converted)?;
        npy::write(&mut archive, array).map_err(|error| within(error, key))?;
    }
    archive.finish().map(drop).map_err(converted)
}

fn within(error: Error, key: &str) -> Error {
    error.within(format_args!("the array {key:?}"))
}

fn converted(error: ZipError) -> Error {
    match error {
        ZipError::Io(error) => error.into(),
        other => error!(Damaged, "{other}"),
    }
}
