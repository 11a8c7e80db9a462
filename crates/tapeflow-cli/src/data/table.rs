//! A CSV file, of which only the places of the rows are kept in memory.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result, bail, ensure};
use csv::{ByteRecord, StringRecord};
use tapeflow::io::NamedTensors;
use tapeflow::{self as tf, DType, Tensor};

use super::input::{Input, converted};
use super::source::{Column, Examples, Names, Request, Source, position};
use super::table_layout::{Layout, as_text, is_blank, line_at, reader, start_of};
use crate::messages::note;

struct Table {
    file: Mutex<File>,
    layout: Layout,
    /// Where each row starts, and then where the last one ends.
    starts: Vec<u64>,
    feeds: Vec<Feed>,
    checksum: u32,
}

/// An input, and the columns that make it.
struct Feed {
    input: Input,
    columns: Vec<usize>,
    row: Vec<usize>,
}

pub(super) fn open(path: &Path, request: &Request) -> Result<Examples> {
    let names: Vec<_> = request.inputs.iter().map(|input| &*input.name).collect();
    let layout =
        Layout::of(path, if request.columns.is_empty() { &names } else { request.columns })?;
    let apart =
        request.columns.iter().map(|name| layout.column(name)).collect::<Result<Vec<_>>>()?;
    let feeds = feeds(&layout, request, &apart)?;

    let mut rows = reader(File::open(path)?, layout.separator);
    let mut gathered: Vec<_> = apart.iter().map(|_| Cells::Numbers(Vec::new())).collect();
    let (mut starts, mut checksum) = (Vec::new(), 0);
    for row in examples(&mut rows, &layout) {
        let row = row?;
        starts.push(start_of(row.as_byte_record()));
        checksum =
            row.iter().fold(checksum, |crc, cell| crc32c::crc32c_append(crc, cell.as_bytes()));
        let line = || line_at(path, start_of(row.as_byte_record()));
        feeds.iter().try_for_each(|feed| feed.check(&row, &layout)).with_context(line)?;
        for (cells, &column) in gathered.iter_mut().zip(&apart) {
            let cell = row[column].trim();
            ensure!(!cell.is_empty(), "{}: {} is empty", line(), layout.title(column));
            cells.push(cell);
        }
    }
    starts.push(rows.position().byte());
    let column = |(cells, &column)| match cells {
        Cells::Numbers(numbers) => Ok(Column { values: tf::constant(numbers), names: None }),
        Cells::Text => {
            let (mut rows, mut names) =
                (reader(File::open(path)?, layout.separator), Names::default());
            examples(&mut rows, &layout).try_for_each(|row| {
                row.map(|row: StringRecord| names.push(str::trim(&row[column])))
            })?;
            Ok(names.sorted())
        }
    };
    let columns = gathered.into_iter().zip(&apart).map(column).collect::<Result<_>>()?;
    let file = Mutex::new(rows.into_inner());
    Ok(Examples { source: Arc::new(Table { file, layout, starts, feeds, checksum }), columns })
}

/// The rows that hold examples.
fn examples<'a>(
    rows: &'a mut csv::Reader<File>,
    layout: &'a Layout,
) -> impl Iterator<Item = Result<StringRecord>> {
    let filled = rows.byte_records().filter(|row| !row.as_ref().is_ok_and(is_blank));
    filled.skip(layout.skipped).map(|row| {
        let (row, width) = (as_text(&layout.path, row?)?, layout.width);
        let (line, len) = (|| line_at(&layout.path, start_of(row.as_byte_record())), row.len());
        let has_spare = row.iter().skip(width).any(|cell| !cell.trim().is_empty());
        ensure!(
            len >= width && !has_spare,
            "{} has {len} cells, and the table {width} columns",
            line()
        );
        Ok(row)
    })
}

/// A column of labels or weights, as far as it has been read.
enum Cells {
    Numbers(Vec<f64>),
    Text,
}

impl Cells {
    fn push(&mut self, cell: &str) {
        match (&mut *self, number(cell)) {
            (Self::Numbers(numbers), Some(number)) => numbers.push(number),
            _ => *self = Self::Text,
        }
    }
}

fn number(cell: &str) -> Option<f64> {
    let truth = || ["false", "true"].iter().position(|word| word.eq_ignore_ascii_case(cell));
    cell.parse().ok().or_else(|| truth().map(|truth| truth as f64))
}

/// It is exact beyond the 53 bits of a float.
fn integer(cell: &str) -> Option<i64> {
    let whole = || number(cell).filter(|own| own.fract() == 0.0 && own.abs() < 2f64.powi(53));
    cell.parse().ok().or_else(|| whole().map(|own| own as i64))
}

impl Layout {
    fn column(&self, name: &str) -> Result<usize> {
        let Some(header) = &self.header else {
            bail!("it has no header, and so no column {name:?}")
        };
        let count = header.iter().filter(|own| *own == name).count();
        ensure!(count < 2, "it has {count} columns called {name:?}");
        position(header, name).with_context(|| {
            format!("it has no column {name:?}; it has {}", self.titles(0..self.width))
        })
    }

    fn title(&self, column: usize) -> String {
        let named = self.header.as_ref().map(|header| format!("{:?}", header[column]));
        named.unwrap_or(format!("column {}", column + 1))
    }

    fn titles(&self, columns: impl IntoIterator<Item = usize>) -> String {
        const MOST: usize = 20;
        let mut titles: Vec<_> =
            columns.into_iter().take(MOST + 1).map(|at| self.title(at)).collect();
        titles.iter_mut().skip(MOST).for_each(|title| *title = "...".to_owned());
        titles.join(", ")
    }
}

/// Each input has the column of its name. The only one may have all that are not `apart`, in order.
fn feeds(layout: &Layout, request: &Request, apart: &[usize]) -> Result<Vec<Feed>> {
    let Request { inputs, features, are_required, .. } = request;
    // pandas writes its index as a column without a name, and a last separator makes one too.
    let is_nameless = |&at: &usize| {
        layout
            .header
            .as_ref()
            .is_some_and(|names| names[at].is_empty() || names[at] == "Unnamed: 0")
    };
    let others: Vec<_> =
        (0..layout.width).filter(|at| !apart.contains(at) && !is_nameless(at)).collect();
    let feed = |input: &Input| {
        let has_features = *are_required || features.iter().any(|name| layout.column(name).is_ok());
        let columns = match layout.column(&input.name) {
            _ if has_features && inputs.len() == 1 => {
                let columns = features.iter().map(|name| layout.column(name));
                columns
                    .collect::<Result<_>>()
                    .context("the model's columns are not all there (--columns names others)")?
            }
            Ok(own) if inputs.len() > 1 || input.row_of(1).is_ok() => vec![own],
            Err(error) if inputs.len() > 1 => return Err(error),
            _ => {
                if input.is_text() && layout.width == 1 && layout.header.is_some() {
                    note(format_args!(
                        "{} is taken for a header, and not an example",
                        layout.title(0)
                    ));
                }
                others.clone()
            }
        };
        ensure!(!columns.is_empty(), "it has no column for the input {:?}", input.name);
        let given = || {
            format!(
                "with the columns {} (--columns chooses some)",
                layout.titles(columns.iter().copied())
            )
        };
        Ok(Feed {
            row: input.row_of(columns.len()).with_context(given)?,
            input: input.clone(),
            columns,
        })
    };
    let feeds = inputs.iter().map(feed).collect::<Result<Vec<_>>>()?;
    let is_spare = |at: &usize| feeds.iter().all(|feed| !feed.columns.contains(at));
    let spare: Vec<_> = others.iter().copied().filter(is_spare).collect();
    if !spare.is_empty() {
        note(format_args!("these columns are not used: {}", layout.titles(spare)));
    }
    Ok(feeds)
}

impl Feed {
    fn is_whole(&self) -> bool {
        self.input.dtype.is_some_and(|dtype| dtype.is_integer() || dtype == DType::Bool)
    }

    fn check(&self, row: &StringRecord, layout: &Layout) -> Result<()> {
        for &column in self.columns.iter().filter(|_| !self.input.is_text()) {
            let (cell, title) = (row[column].trim(), || layout.title(column));
            ensure!(!cell.is_empty(), "{} is empty", title());
            let hint =
                if cell.contains(',') { "; write it with a point, and no commas" } else { "" };
            ensure!(number(cell).is_some(), "{} is {cell:?}, and not a number{hint}", title());
            let fits = !self.is_whole() || integer(cell).is_some();
            ensure!(fits, "{} is {cell}, and not a whole number", title());
        }
        Ok(())
    }

    fn batch(&self, rows: &[StringRecord], layout: &Layout) -> Result<Tensor> {
        let cells = rows.iter().flat_map(|row| self.columns.iter().map(|&column| &row[column]));
        let flat = match self.input.is_text() {
            true => Some(tf::constant(cells.map(|cell| layout.unspaced(cell)).collect::<Vec<_>>())),
            false if self.is_whole() => {
                cells.map(|cell| integer(cell.trim())).collect::<Option<Vec<_>>>().map(tf::constant)
            }
            false => {
                cells.map(|cell| number(cell.trim())).collect::<Option<Vec<_>>>().map(tf::constant)
            }
        };
        let shape = [&[rows.len()], &self.row[..]].concat();
        converted(tf::reshape(flat.context(CHANGED)?, shape), &self.input)
    }
}

const CHANGED: &str = "the file has changed since it was opened";

impl Table {
    fn read(&self, Range { start, end }: Range<u64>, bytes: &mut Vec<u8>) -> Result<()> {
        let mut file = self.file.lock().unwrap_or_else(PoisonError::into_inner);
        file.seek(SeekFrom::Start(start))?;
        let len = bytes.len();
        bytes.resize(len + (end - start) as usize, 0);
        file.read_exact(&mut bytes[len..]).context(CHANGED)
    }

    fn batch(&self, rows: &[usize]) -> Result<NamedTensors> {
        let mut bytes = Vec::new();
        for &row in rows {
            self.read(self.starts[row]..self.starts[row + 1], &mut bytes)?;
            bytes.push(b'\n');
        }
        let found = reader(&bytes[..], self.layout.separator).into_byte_records();
        let found = found.collect::<Result<Vec<ByteRecord>, _>>()?.into_iter();
        let found = found
            .filter(|row| !is_blank(row))
            .map(|row| as_text(&self.layout.path, row))
            .collect::<Result<Vec<_>>>()?;
        ensure!(
            found.len() == rows.len() && found.iter().all(|row| row.len() >= self.layout.width),
            CHANGED
        );
        self.feeds
            .iter()
            .map(|feed| Ok((&feed.input.name, feed.batch(&found, &self.layout)?)))
            .collect()
    }
}

impl Source for Table {
    fn len(&self) -> usize {
        self.starts.len() - 1
    }

    fn inputs(&self, rows: &[usize]) -> Result<NamedTensors> {
        self.batch(rows).map_err(|error| {
            // A value that does not fit its dtype is found again in its row alone.
            let alone = rows.iter().find_map(|&row| Some((row, self.batch(&[row]).err()?)));
            let error = alone.map_or(error, |(row, error)| error.context(self.place(row)));
            error.context(format!("{:?}", self.layout.path))
        })
    }

    fn place(&self, row: usize) -> String {
        line_at(&self.layout.path, self.starts[row])
    }

    fn column_names(&self) -> Option<Vec<String>> {
        let ([feed], Some(header)) = (&self.feeds[..], &self.layout.header) else { return None };
        Some(feed.columns.iter().map(|&column| header[column].clone()).collect())
    }

    fn checksum(&self) -> Result<u32> {
        Ok(self.checksum)
    }
}
