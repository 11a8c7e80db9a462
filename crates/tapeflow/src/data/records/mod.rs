//! TFRecord files.

mod example;

use std::fmt;
use std::io::{self, Write};
use std::path::Path;

use tapeflow_formats::records;

pub(crate) use example::Elements;
pub use example::parse_example;

use crate::Result;
use crate::files::{NamedTensors, ToSource, from_file};
use example::serialize_example;

/// How a TFRecord file is compressed.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Compression {
    /// Not at all.
    #[default]
    None,
    /// As TensorFlow's `compression_type="GZIP"`.
    Gzip,
}

/// The records of a TFRecord file, read one at a time with their checksums verified. An error names
/// its record, counted from 1, and is the last item.
///
/// [`parse_example`] makes tensors of a record.
pub struct RecordReader(records::Reader);

impl RecordReader {
    /// Opens a file that is plain, or compressed with gzip or zlib, whatever its name.
    pub fn open(source: impl ToSource) -> Result<Self> {
        records::Reader::open(&source.to_source().0).map(Self).map_err(from_file)
    }
}

impl Iterator for RecordReader {
    type Item = Result<Vec<u8>>;

    fn next(&mut self) -> Option<Self::Item> {
        Some(self.0.next()?.map_err(from_file))
    }
}

/// Writes a TFRecord file, which appears only when [`finish`](Self::finish) is called. So a program
/// that stops early never leaves half a dataset that would pass for a whole one.
///
/// One that is dropped before that keeps its records in `PATH.unfinished`, and says so on stderr.
#[must_use = "the file appears only at `finish`"]
pub struct RecordWriter {
    /// `None` once it has ended.
    file: Option<records::Writer>,
    has_records: bool,
}

impl RecordWriter {
    /// Starts a file, whose folder is made if need be.
    pub fn create(path: impl AsRef<Path>, compression: Compression) -> Result<Self> {
        let file = records::Writer::create(path.as_ref(), compression == Compression::Gzip);
        Ok(Self { file: Some(file.map_err(from_file)?), has_records: false })
    }

    /// Appends a record of any bytes.
    pub fn write(&mut self, record: &[u8]) -> Result<()> {
        self.file.iter_mut().try_for_each(|file| file.write(record)).map_err(from_file)?;
        self.has_records = true;
        Ok(())
    }

    /// Appends a `tf.train.Example`. It holds each tensor flat: floats as `f32`, and integers and
    /// booleans as `i64`.
    pub fn write_example(&mut self, features: &NamedTensors) -> Result<()> {
        self.write(&serialize_example(features)?)
    }

    /// Puts the file in its place, over any that is there.
    pub fn finish(mut self) -> Result<()> {
        self.file.take().map_or(Ok(()), records::Writer::finish).map_err(from_file)
    }
}

impl Drop for RecordWriter {
    fn drop(&mut self) {
        let Some(file) = self.file.take().filter(|_| self.has_records) else { return };
        let fate = match file.set_aside() {
            Ok(path) => format!("its records are in {path:?}"),
            Err(error) => from_file(error).to_string(),
        };
        _ = writeln!(io::stderr(), "warning: a RecordWriter was dropped before `finish`; {fate}");
    }
}

impl fmt::Debug for RecordReader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RecordReader").finish_non_exhaustive()
    }
}

impl fmt::Debug for RecordWriter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RecordWriter").finish_non_exhaustive()
    }
}
