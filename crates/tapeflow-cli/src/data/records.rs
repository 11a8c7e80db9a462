//! Files of TFRecords, of which only the places of the records are kept in memory.

use std::fs::File;
use std::io::{BufWriter, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, bail, ensure};
use tapeflow::data::{RecordReader, parse_example};
use tapeflow::io::NamedTensors;
use tapeflow::{self as tf, DType, Tensor};

use super::images::Decoder;
use super::input::{Input, converted};
use super::source::{Column, Examples, Names, Request, Source};

/// The bytes of a file before each record, and after it.
const FRAME: [usize; 2] = [12, 4];

/// The files of records that `path` is, holds, or matches as a pattern. They are known by their
/// names.
pub(super) fn shards(path: &Path) -> Result<Vec<PathBuf>> {
    let is_named = |path: &Path| {
        let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
        // After the word may come a shard's number or `.gz`, but not another format's extension.
        let rest =
            [".tfrecord", ".tfrec", ".record"].iter().find_map(|word| name.rsplit_once(word));
        let is_bare = |rest: &str| {
            matches!(rest.rsplit_once('.'), None | Some((_, "gz" | "gzip" | "zz" | "zlib")))
        };
        !name.starts_with('.') && rest.is_some_and(|(_, rest)| is_bare(rest))
    };
    let mut shards: Vec<_> = match path.to_str() {
        _ if path.is_dir() => {
            let paths = path.read_dir()?.flatten().map(|entry| entry.path());
            paths.filter(|path| is_named(path) && path.is_file()).collect()
        }
        Some(pattern) if pattern.contains('*') && !path.exists() => {
            glob::glob(pattern)?.collect::<Result<_, _>>()?
        }
        _ => Vec::from_iter(is_named(path).then(|| path.to_owned())),
    };
    shards.sort();
    Ok(shards)
}

struct Shard {
    path: PathBuf,
    /// Where the records of a compressed file start in the copy.
    copy: Option<u64>,
    first_row: usize,
    /// Where each record's frame starts, and then where the last one ends.
    starts: Vec<u64>,
}

struct Records {
    shards: Vec<Shard>,
    /// A temporary file for records that are compressed, and so could be read only in order.
    copy: Mutex<Option<File>>,
    feeds: Vec<Feed>,
    checksum: u32,
}

/// An input, and the feature that makes it. Without one, it takes the records themselves.
struct Feed {
    input: Input,
    feature: Option<String>,
    image_size: [usize; 2],
}

/// A feature of all records so far.
#[derive(Default)]
struct Gathered {
    numbers: Vec<f64>,
    names: Names,
    /// The dtype and the length that it has in the first.
    form: Option<(DType, usize)>,
}

impl Gathered {
    fn push(&mut self, feature: &Tensor) -> Result<()> {
        let own = (feature.dtype(), feature.dims()?[0]);
        let (dtype, len) = *self.form.get_or_insert(own);
        ensure!(
            own == (dtype, len),
            "it has {} of {}, and the first record {len} of {dtype}",
            own.1,
            own.0
        );
        match dtype {
            DType::String => {
                feature.to_vec::<String>()?.iter().for_each(|own| self.names.push(own))
            }
            _ => self.numbers.extend(tf::cast(feature, DType::F64).to_vec::<f64>()?),
        }
        Ok(())
    }

    fn into_column(self, rows: usize) -> Column {
        let (dtype, len) = self.form.unwrap_or((DType::F64, 1));
        let column = match dtype {
            DType::String => self.names.sorted(),
            _ => Column { values: tf::constant(self.numbers), names: None },
        };
        Column {
            values: tf::reshape(column.values, &[rows, len][..1 + usize::from(len != 1)]),
            ..column
        }
    }
}

fn feature<'a>(features: &'a NamedTensors, name: &str) -> Result<&'a Tensor> {
    let missing =
        || format!("it has no feature {name:?}, but {:?}", Vec::from_iter(features.names()));
    features.get(name).ok().with_context(missing)
}

pub(super) fn open(paths: Vec<PathBuf>, request: &Request) -> Result<Examples> {
    let mut records =
        Records { shards: Vec::new(), copy: None.into(), feeds: Vec::new(), checksum: 0 };
    let mut gathered: Vec<_> = request.columns.iter().map(|_| Gathered::default()).collect();
    for path in paths {
        let mut starts = vec![0];
        for record in RecordReader::open(&path)? {
            let record = record.with_context(|| format!("{path:?}"))?;
            let mut take = || {
                if records.feeds.is_empty() {
                    let feed = |input| Feed::choose(input, &record, request);
                    records.feeds = request.inputs.iter().map(feed).collect::<Result<_>>()?;
                }
                let features =
                    (!gathered.is_empty()).then(|| parse_example(&record)).transpose()?;
                for ((column, name), features) in
                    gathered.iter_mut().zip(request.columns).zip(features.iter().cycle())
                {
                    column.push(feature(features, name)?).with_context(|| format!("{name:?}"))?;
                }
                anyhow::Ok(())
            };
            take().with_context(|| format!("record {} of {path:?}", starts.len()))?;
            records.checksum = crc32c::crc32c_append(records.checksum, &record);
            starts.push(starts[starts.len() - 1] + (FRAME[0] + record.len() + FRAME[1]) as u64);
        }
        let is_plain = starts.last() == Some(&path.metadata()?.len());
        let copy = (!is_plain).then(|| records.add_copy(&path)).transpose();
        let copy =
            copy.with_context(|| format!("{path:?} cannot be unpacked to a temporary file"))?;
        records.shards.push(Shard { path, copy, first_row: records.len(), starts });
    }
    let columns = gathered.into_iter().map(|own| own.into_column(records.len())).collect();
    Ok(Examples { source: Arc::new(records), columns })
}

impl Feed {
    /// An input has the feature of its name. The only input has the only feature that suits it.
    fn choose(input: &Input, record: &[u8], request: &Request) -> Result<Self> {
        let of = |name: Option<&str>| Self {
            input: input.clone(),
            feature: name.map(str::to_owned),
            image_size: request.image_size,
        };
        let is_alone = request.inputs.len() == 1;
        let may_parse = is_alone && input.is_text();
        // Signatures that parse `tf.Example`s call their input so.
        if may_parse && ["example", "serialized"].iter().any(|word| input.name.contains(word)) {
            return Ok(of(None));
        }
        let features = parse_example(record)?;
        if !is_alone || features.get(&input.name).is_ok() {
            return Ok(of(Some(&input.name)));
        }
        let others: Vec<_> =
            features.names().filter(|name| !request.columns.contains(name)).collect();
        let suits = |name: &&str| of(Some(name)).example(record, &features).is_ok();
        Ok(match (&others.iter().copied().filter(suits).collect::<Vec<_>>()[..], &others[..]) {
            ([only], _) | (_, [only]) => of(Some(only)),
            _ if may_parse => of(None),
            _ => bail!("the model takes {:?}, but is given {others:?}", input.name),
        })
    }

    fn example(&self, record: &[u8], features: &NamedTensors) -> Result<Tensor> {
        let Some(name) = &self.feature else {
            return Ok(tf::reshape(vec![Box::<[u8]>::from(record)], self.input.row_of(1)?));
        };
        let values = feature(features, name)?;
        let (is_text, len) = (values.dtype() == DType::String, values.dims()?[0]);
        if is_text && len == 1 && !self.input.is_text() {
            let decoder = Decoder::of(&self.input, self.image_size)?;
            return decoder.decode(tf::squeeze(values, 0)).with_context(|| format!("{name:?}"));
        }
        ensure!(
            is_text == self.input.is_text(),
            "{name:?} holds {}, which the model does not take",
            values.dtype()
        );
        converted(tf::reshape(values, self.input.row_of(len)?), &self.input)
    }
}

impl Records {
    /// Adds the records of a file to the copy, and gives where they start there.
    fn add_copy(&mut self, path: &Path) -> Result<u64> {
        let copy = self.copy.get_mut().expect("nothing has read it yet");
        let file = match copy {
            Some(file) => file,
            None => copy.insert(tempfile::tempfile()?),
        };
        let (start, mut out) = (file.stream_position()?, BufWriter::new(file));
        for record in RecordReader::open(path)? {
            out.write_all(&[&[0; FRAME[0]][..], &record?, &[0; FRAME[1]]].concat())?;
        }
        Ok(out.flush().map(|()| start)?)
    }

    /// The shard of a row, and the row's number there.
    fn find(&self, row: usize) -> (&Shard, usize) {
        let shard = &self.shards[self.shards.partition_point(|own| own.first_row <= row) - 1];
        (shard, row - shard.first_row)
    }

    fn record(&self, row: usize) -> Result<Vec<u8>> {
        let (Shard { path, copy, starts, .. }, at) = self.find(row);
        let mut record = vec![0; (starts[at + 1] - starts[at]) as usize - FRAME[0] - FRAME[1]];
        let mut read = |file: &mut File| {
            file.seek(SeekFrom::Start(copy.unwrap_or(0) + starts[at] + FRAME[0] as u64))?;
            file.read_exact(&mut record)
        };
        match copy.and_then(|_| self.copy.lock().ok()).as_deref_mut() {
            Some(Some(file)) => read(file)?,
            _ => read(&mut File::open(path)?)?,
        }
        Ok(record)
    }
}

impl Source for Records {
    fn len(&self) -> usize {
        self.shards.last().map_or(0, |last| last.first_row + last.starts.len() - 1)
    }

    fn inputs(&self, rows: &[usize]) -> Result<NamedTensors> {
        let mut examples = vec![Vec::<Tensor>::new(); self.feeds.len()];
        let is_parsed = self.feeds.iter().any(|feed| feed.feature.is_some());
        for &row in rows {
            let mut add = || {
                let record = self.record(row)?;
                let features = if is_parsed { parse_example(&record)? } else { Default::default() };
                for (feed, examples) in self.feeds.iter().zip(&mut examples) {
                    let example = feed.example(&record, &features)?;
                    let (own, first) =
                        (example.shape()?, examples.first().unwrap_or(&example).shape()?);
                    ensure!(
                        own == first,
                        "{:?} has shape {own}, and {first} elsewhere",
                        feed.input.name
                    );
                    examples.push(example);
                }
                Ok(())
            };
            add().with_context(|| self.place(row))?;
        }
        let inputs = self.feeds.iter().map(|feed| &feed.input).zip(examples);
        inputs.map(|(input, own)| Ok((&input.name, input.fitted(tf::stack(own, 0))?))).collect()
    }

    fn place(&self, row: usize) -> String {
        let (shard, at) = self.find(row);
        format!("record {} of {:?}", at + 1, shard.path)
    }

    fn checksum(&self) -> Result<u32> {
        Ok(self.checksum)
    }
}
