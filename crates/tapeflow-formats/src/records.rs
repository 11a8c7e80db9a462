//! TFRecord files.
//!
//! A record is its length in 8 bytes, a checksum of those, its bytes, and a checksum of those. A
//! compressed file is all of that in one stream.

use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, IntoInnerError, Read, Write};
use std::path::{Path, PathBuf};

use flate2::bufread::{MultiGzDecoder, ZlibDecoder};
use flate2::write::GzEncoder;

use crate::Result;
use crate::checksum::{agrees, masked};
use crate::error::{at, ensure};
use crate::files::{self, Location, Staged};

/// The limit on a record, since no protobuf message is longer.
const LONGEST: u64 = 1 << 31;

fn checksum(bytes: &[u8]) -> u32 {
    masked(crc32c::crc32c(bytes))
}

/// Writes one record.
pub(crate) fn frame(record: &[u8], out: &mut dyn Write) -> Result<()> {
    let len = record.len() as u64;
    ensure!(len <= LONGEST, TooLarge, "a record is past 2 GiB");
    for part in [&len.to_le_bytes(), record] {
        out.write_all(part)?;
        out.write_all(&checksum(part).to_le_bytes())?;
    }
    Ok(())
}

/// The records of a file, which end with the first error.
pub struct Reader {
    path: PathBuf,
    stream: Option<Box<dyn BufRead + Send>>,
    count: u64,
}

impl Reader {
    /// Opens a file that is plain, or in either of TensorFlow's compressions.
    pub fn open(location: &Location) -> Result<Self> {
        let (path, mut file) = (location.path(), BufReader::new(location.open()?));
        let start = at(path, || Ok(file.fill_buf()?))?;
        // A length can look like the mark of a compression, but then its checksum follows.
        let is_plain = start
            .split_first_chunk::<8>()
            .is_some_and(|(len, rest)| rest.starts_with(&checksum(len).to_le_bytes()));
        let stream: Box<dyn BufRead + Send> = match start {
            [0x1f, 0x8b, ..] if !is_plain => Box::new(BufReader::new(MultiGzDecoder::new(file))),
            &[method, flags, ..] if !is_plain && is_zlib(method, flags) => {
                Box::new(BufReader::new(ZlibStreams(ZlibDecoder::new(Box::new(file)))))
            }
            _ => Box::new(file),
        };
        Ok(Self { path: path.to_owned(), stream: Some(stream), count: 0 })
    }
}

/// Whether these start a zlib stream: deflate, in a window of any size, with their own check.
fn is_zlib(method: u8, flags: u8) -> bool {
    method & 0x8f == 8 && u16::from_be_bytes([method, flags]).is_multiple_of(31)
}

/// One zlib stream after another, as in files that have been joined with `cat`.
struct ZlibStreams(ZlibDecoder<Box<dyn BufRead + Send>>);

impl Read for ZlibStreams {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        loop {
            let len = self.0.read(out)?;
            if len > 0 || out.is_empty() || self.0.get_mut().fill_buf()?.is_empty() {
                return Ok(len);
            }
            let rest = self.0.reset(Box::new(io::empty()));
            self.0.reset(rest);
        }
    }
}

fn read_record(stream: &mut dyn BufRead) -> Result<Option<Vec<u8>>> {
    if stream.fill_buf()?.is_empty() {
        return Ok(None);
    }
    let mut len = [0; 8];
    stream.read_exact(&mut len)?;
    ensure!(
        is_followed_by_checksum(&len, stream)?,
        Damaged,
        "a length is damaged, or this is no TFRecord file"
    );
    let len = u64::from_le_bytes(len);
    ensure!(len <= LONGEST, TooLarge, "a record is past 2 GiB");
    // The vector grows as bytes arrive, so a length alone claims no memory.
    let mut record = Vec::new();
    stream.take(len).read_to_end(&mut record)?;
    ensure!(is_followed_by_checksum(&record, stream)?, Damaged, "a checksum does not match");
    Ok(Some(record))
}

fn is_followed_by_checksum(bytes: &[u8], stream: &mut dyn BufRead) -> Result<bool> {
    let mut stored = [0; 4];
    stream.read_exact(&mut stored)?;
    Ok(agrees(u32::from_le_bytes(stored), checksum(bytes)))
}

impl Iterator for Reader {
    type Item = Result<Vec<u8>>;

    fn next(&mut self) -> Option<Self::Item> {
        let record = read_record(self.stream.as_mut()?).transpose();
        self.count += 1;
        if !matches!(record, Some(Ok(_))) {
            self.stream = None;
        }
        Some(record?.map_err(|error| {
            error.within(format_args!("record {} of {:?}", self.count, self.path))
        }))
    }
}

/// A file of records, which gets its name when it is whole.
pub struct Writer {
    path: PathBuf,
    staged: Staged,
    sink: Sink,
    /// Whether a write has failed, and may have left part of a record.
    is_torn: bool,
}

enum Sink {
    Plain(BufWriter<File>),
    Gzip(Box<GzEncoder<File>>),
}

impl Writer {
    /// Starts the file that is to be at `path`.
    pub fn create(path: &Path, is_gzipped: bool) -> Result<Self> {
        let (staged, file) = at(path, || Staged::empty(&files::destination(path)?))?;
        let sink = match is_gzipped {
            true => Sink::Gzip(Box::new(GzEncoder::new(file, flate2::Compression::default()))),
            false => Sink::Plain(BufWriter::new(file)),
        };
        Ok(Self { path: path.to_owned(), staged, sink, is_torn: false })
    }

    /// Appends a record.
    pub fn write(&mut self, record: &[u8]) -> Result<()> {
        let out: &mut dyn Write = match &mut self.sink {
            Sink::Plain(out) => out,
            Sink::Gzip(out) => out,
        };
        at(&self.path, || frame(record, out)).inspect_err(|_| self.is_torn = true)
    }

    /// Gives the file its name, in place of any that had it.
    pub fn finish(self) -> Result<()> {
        self.end(Staged::publish)
    }

    /// Keeps the records so far beside the file's path, and says where.
    pub fn set_aside(self) -> Result<PathBuf> {
        self.end(|staged| staged.set_aside(".unfinished"))
    }

    fn end<T>(self, keep: impl FnOnce(Staged) -> Result<T>) -> Result<T> {
        at(&self.path, || {
            ensure!(!self.is_torn, Io, "the file is not kept, since a record could not be written");
            let file = match self.sink {
                Sink::Plain(out) => out.into_inner().map_err(IntoInnerError::into_error)?,
                Sink::Gzip(out) => out.finish()?,
            };
            files::sync(&file)?;
            keep(self.staged)
        })
    }
}

/// The bytes that a stream of gzip, or else of zlib, holds. It has the limit of a record.
pub fn inflated(stream: &[u8], is_gzip: bool) -> Result<Vec<u8>> {
    let reader = || -> Box<dyn Read> {
        match is_gzip {
            true => Box::new(flate2::bufread::MultiGzDecoder::new(stream)),
            false => Box::new(flate2::bufread::ZlibDecoder::new(stream)),
        }
    };
    // A stream does not declare its length, so that is counted before any memory is claimed.
    let len = std::io::copy(&mut reader().take(1 << 31), &mut std::io::sink())?;
    ensure!(len < 1 << 31, TooLarge, "a compressed string holds 2 GiB or more");
    let mut bytes = crate::array::filled(0, len as usize)?;
    Ok(reader().read_exact(&mut bytes).map(|()| bytes)?)
}
