//! Reading a bundle.

use std::collections::BTreeMap;
use std::io::SeekFrom;
use std::path::Path;
use std::sync::{Mutex, PoisonError};

use prost::Message;

use super::{Header, Record, Stored, VERSION, index_of, lengths_crc, shard_path};
use super::{pieces, table};
use crate::array::{checked_len, filled};
use crate::checksum::{agrees, masked};
use crate::error::{at, ensure, error};
use crate::files::{Bounds, Location, Stream};
use crate::proto::{cut_strings, read_lengths, stored_dims};
use crate::{DataType, Result, files};

/// A bundle whose index has been read.
pub struct Reader {
    prefix: Location,
    shards: u32,
    records: BTreeMap<Vec<u8>, Record>,
    bounds: Option<Bounds>,
    /// The shard that was read last. Holding it keeps it whole if the bundle is replaced.
    open_shard: Mutex<Option<(u32, Box<dyn Stream>)>>,
}

/// One tensor of a bundle.
#[derive(Clone, Copy)]
pub struct Entry<'a> {
    reader: &'a Reader,
    key: &'a str,
    record: &'a Record,
}

impl Reader {
    /// Reads the index of the bundle at `prefix`.
    pub fn open(prefix: &Location) -> Result<Self> {
        Self::open_within(prefix, None)
    }

    /// As [`open`](Self::open), reading no file outside `bounds`.
    pub fn open_within(prefix: &Location, bounds: Option<Bounds>) -> Result<Self> {
        files::undisturbed(
            || index_of(prefix),
            |_| {
                let reader = Self::read_index(prefix, bounds.clone())?;
                // With its shard open, the bundle stays whole for this reader if it is replaced. A
                // missing shard is an error only once a tensor is read.
                _ = reader.seek(&Record::default(), |_| Ok(()));
                Ok(reader)
            },
        )
    }

    fn read_index(prefix: &Location, bounds: Option<Bounds>) -> Result<Self> {
        let index = index_of(prefix);
        if !index.exists() && prefix.is_file() {
            return Err(not_a_prefix(prefix)?.in_file(prefix.path()));
        }
        let file = admitted(&index, bounds.as_ref())?.read()?;
        at(index.path(), || {
            let mut entries = table::decode(&file)?.into_iter();
            let header = entries.next().filter(|(key, _)| key.is_empty());
            let (_, header) = header.ok_or_else(|| error!(Damaged, "the index has no header"))?;
            let Header { shards, is_big_endian, version } = Header::decode(&*header)?;
            ensure!(!is_big_endian, Unsupported, "a big-endian machine wrote this checkpoint");
            let needed = version.map_or(0, |version| version.min_consumer);
            ensure!(needed <= VERSION, Unsupported, "the checkpoint's format is version {needed}");
            let records = entries.map(|(key, value)| Ok((key, Record::decode(&*value)?)));
            let records = records.collect::<Result<_>>()?;
            Ok(Self {
                prefix: prefix.clone(),
                shards,
                records,
                bounds,
                open_shard: Mutex::default(),
            })
        })
    }

    /// The prefix that it was opened at.
    pub fn prefix(&self) -> &Path {
        self.prefix.path()
    }

    pub(super) fn shards(&self) -> u32 {
        self.shards
    }

    /// The tensors, in the order of their keys.
    pub fn entries(&self) -> impl Iterator<Item = Entry<'_>> {
        // The keys of pieces start with a zero.
        self.records.range(vec![1]..).filter_map(|(key, record)| {
            Some(Entry { reader: self, key: str::from_utf8(key).ok()?, record })
        })
    }

    /// The tensor under `key`.
    pub fn entry<'a>(&'a self, key: &'a str) -> Option<Entry<'a>> {
        self.records.get(key.as_bytes()).map(|record| Entry { reader: self, key, record })
    }

    /// Checks that the shard of `record` holds all its bytes, and calls `read` at the first.
    fn seek<T>(
        &self,
        record: &Record,
        read: impl FnOnce(&mut dyn Stream) -> Result<T>,
    ) -> Result<T> {
        let mut open = self.open_shard.lock().unwrap_or_else(PoisonError::into_inner);
        let path = self.prefix.with_path(shard_path(self.prefix(), record.shard, self.shards));
        let file = match &mut *open {
            Some((shard, file)) if *shard == record.shard => file,
            other => {
                let file = admitted(&path, self.bounds.as_ref())?.open()?;
                &mut other.insert((record.shard, file)).1
            }
        };
        at(path.path(), || {
            let is_whole =
                record.offset.saturating_add(record.size) <= file.seek(SeekFrom::End(0))?;
            ensure!(is_whole, Damaged, "the data is cut short");
            file.seek(SeekFrom::Start(record.offset))?;
            read(file)
        })
    }

    fn bytes(&self, record: &Record) -> Result<Vec<u8>> {
        self.seek(record, |file| {
            let mut bytes = filled(0, record.size.try_into().unwrap_or(usize::MAX))?;
            file.read_exact(&mut bytes)?;
            Ok(bytes)
        })
    }

    fn numbers(&self, record: &Record, out: &mut [u8]) -> Result<()> {
        self.seek(record, |file| {
            file.read_exact(out)?;
            verify(record, crc32c::crc32c(out))
        })
    }

    /// Strings are stored as their lengths, a checksum of those, and their bytes.
    fn strings(&self, record: &Record, count: usize) -> Result<Vec<Box<[u8]>>> {
        let bytes = self.bytes(record)?;
        let mut rest = &bytes[..];
        let lengths = read_lengths(&mut rest, count)?;
        verify(record, crc32c::crc32c_append(lengths_crc(&lengths), rest))?;
        cut_strings(rest.get(size_of::<u32>()..).unwrap_or_default(), &lengths)
    }
}

fn admitted(file: &Location, bounds: Option<&Bounds>) -> Result<Location> {
    bounds.map_or(Ok(file.clone()), |bounds| bounds.admit(file.path()))
}

fn verify(record: &Record, crc: u32) -> Result<()> {
    ensure!(agrees(record.checksum, masked(crc)), Damaged, "a checksum does not match");
    Ok(())
}

/// Whether the file at `path` ends as an index does.
pub(super) fn is_table_file(path: &Location) -> Result<bool> {
    let (mut file, mut end) = (path.open()?, [0; 8]);
    let has_end = file.seek(SeekFrom::End(-8)).and_then(|_| file.read_exact(&mut end)).is_ok();
    Ok(has_end && table::is_table(&end))
}

/// Why the file at `path` is no bundle's prefix.
fn not_a_prefix(path: &Location) -> Result<crate::Error> {
    Ok(match is_table_file(path)? {
        true => error!(
            Unsupported,
            "this checkpoint has the one-file format of before TensorFlow 0.12; restore it in \
             TensorFlow and save it again"
        ),
        false => error!(NotFound, "this is no checkpoint: there is no `.index` file beside it"),
    })
}

impl<'a> Entry<'a> {
    /// The key.
    pub fn key(self) -> &'a str {
        self.key
    }

    /// The number of its dtype, which need not be a [`DataType`].
    pub fn dtype_number(self) -> i32 {
        self.record.dtype
    }

    /// The dtype and the shape.
    pub fn spec(self) -> Result<(DataType, Vec<usize>)> {
        self.named(|| Ok((DataType::of_number(self.record.dtype)?, self.dims()?)))
    }

    /// The shape.
    pub fn dims(self) -> Result<Vec<usize>> {
        stored_dims(self.record.shape.as_ref())
    }

    /// Whether it is stored in slices.
    pub fn is_sliced(self) -> bool {
        !self.record.pieces.is_empty()
    }

    /// Fails unless the shards hold the bytes that the shape needs. Call it before allocating, so
    /// that a damaged shape claims no memory.
    pub fn check_size(self) -> Result<()> {
        let (dtype, dims) = self.spec()?;
        self.named(|| {
            checked_len(&dims, dtype.width())?;
            for (record, region) in self.parts(&dims)? {
                let count: usize = region.iter().map(ExactSizeIterator::len).product();
                let fits = match dtype {
                    DataType::String => record.size >= count as u64,
                    _ => record.size == (count * dtype.width()) as u64,
                };
                ensure!(fits, Damaged, "{} bytes do not make {count} elements", record.size);
                self.reader.seek(record, |_| Ok(()))?;
            }
            Ok(())
        })
    }

    /// Reads numbers into `out`, which has their size, after [`check_size`](Self::check_size).
    pub fn read_numbers(self, out: &mut [u8]) -> Result<()> {
        let (dtype, dims) = self.spec()?;
        self.named(|| {
            if self.record.pieces.is_empty() {
                return self.reader.numbers(self.record, out);
            }
            for (record, region) in self.parts(&dims)? {
                let mut piece = filled(0, record.size as usize)?;
                self.reader.numbers(record, &mut piece)?;
                pieces::place(&piece, &region, &dims, dtype.width(), out);
            }
            Ok(())
        })
    }

    /// Reads strings, after [`check_size`](Self::check_size).
    pub fn read_strings(self) -> Result<Vec<Box<[u8]>>> {
        self.named(|| {
            let dims = self.dims()?;
            let mut all = filled(Box::default(), dims.iter().product())?;
            for (record, region) in self.parts(&dims)? {
                let count = region.iter().map(ExactSizeIterator::len).product();
                pieces::place(&self.reader.strings(record, count)?, &region, &dims, 1, &mut all);
            }
            Ok(all)
        })
    }

    /// Reads an entry of any dtype as it is stored, to be written to another bundle.
    pub fn read_verbatim(self) -> Result<Stored<'static>> {
        self.named(|| {
            let Record { dtype, checksum, ref pieces, .. } = *self.record;
            ensure!(pieces.is_empty(), Unsupported, "a tensor of this dtype is stored in slices");
            let (dims, bytes) = (self.dims()?, self.reader.bytes(self.record)?);
            match DataType::of_number(dtype) {
                Ok(DataType::String) => {
                    _ = self.reader.strings(self.record, checked_len(&dims, 1)?)?
                }
                // The checksum of a variant covers more than its bytes.
                Err(_) if dtype == DataType::VARIANT => {}
                _ => verify(self.record, crc32c::crc32c(&bytes))?,
            }
            Ok(Stored { dtype, dims, bytes: bytes.into(), checksum })
        })
    }

    /// The records that hold the bytes, each with its box of the whole.
    fn parts(self, dims: &[usize]) -> Result<Vec<(&'a Record, pieces::Region)>> {
        if self.record.pieces.is_empty() {
            return Ok(vec![(self.record, dims.iter().map(|&size| 0..size).collect())]);
        }
        let part = |(piece, region): (&pieces::Piece, _)| {
            let record = self.reader.records.get(&piece.key(self.key.as_bytes()));
            Ok((record.ok_or_else(|| error!(Damaged, "a slice is missing"))?, region))
        };
        let regions = pieces::regions(&self.record.pieces, dims)?;
        self.record.pieces.iter().zip(regions).map(part).collect()
    }

    fn named<T>(self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        work().map_err(|error| error.within(format_args!("the tensor {:?}", self.key)))
    }
}
