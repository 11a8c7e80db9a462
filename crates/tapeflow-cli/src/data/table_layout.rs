//! Where a CSV file's table is: its separator, its header and its first row.

use std::fs::File;
use std::io::{BufReader, Read};
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use csv::{ByteRecord, Position, Reader, ReaderBuilder, StringRecord};

use super::source::position;

/// How much of a file's start decides its layout.
const SAMPLE: (usize, u64) = (64, 1 << 22);

pub(super) struct Layout {
    pub(super) path: PathBuf,
    pub(super) separator: u8,
    /// Whether a space follows each separator.
    is_spaced: bool,
    /// The columns' names. A table that starts with numbers has none.
    pub(super) header: Option<Vec<String>>,
    pub(super) width: usize,
    /// How many rows that are not blank come before the examples.
    pub(super) skipped: usize,
}

pub(super) fn reader<R: Read>(file: R, separator: u8) -> Reader<R> {
    ReaderBuilder::new().delimiter(separator).has_headers(false).flexible(true).from_reader(file)
}

/// A lone empty cell is an example, since it must have been quoted to be read at all.
pub(super) fn is_blank(row: &ByteRecord) -> bool {
    row.iter().all(|cell| cell.trim_ascii().is_empty())
        && (row.len() > 1 || !row.as_slice().is_empty())
}

pub(super) fn start_of(row: &ByteRecord) -> u64 {
    row.position().map_or(0, Position::byte)
}

/// The line of the row that has this `start`, which may lie before the ends of earlier lines.
pub(super) fn line_at(path: &Path, start: u64) -> String {
    let bytes = File::open(path).into_iter().flat_map(|file| BufReader::new(file).bytes());
    let before = (0..)
        .zip(bytes.map_while(Result::ok))
        .take_while(|&(at, byte)| at < start || b"\r\n".contains(&byte));
    format!("line {}", before.filter(|&(_, byte)| byte == b'\n').count() + 1)
}

pub(super) fn as_text(path: &Path, row: ByteRecord) -> Result<StringRecord> {
    let start = start_of(&row);
    match StringRecord::from_byte_record(row) {
        Ok(row) if !row.as_slice().contains('\0') => Ok(row),
        _ => bail!("{} is not UTF-8; save the file as \"CSV UTF-8\"", line_at(path, start)),
    }
}

/// The width that most of `rows` have, and how many those are.
fn usual_width(rows: &[ByteRecord]) -> (usize, usize) {
    let count = |width| rows.iter().filter(|row| row.len() == width).count();
    let widths = rows.iter().map(|row| (row.len(), count(row.len())));
    widths.max_by_key(|&(width, count)| (count, width)).unwrap_or_default()
}

impl Layout {
    /// The header is the first row that has all the `expected` names, or else that is no title.
    pub(super) fn of(path: &Path, expected: &[&str]) -> Result<Self> {
        let mut samples = Vec::new();
        // Of those that part the rows equally well, the last is taken.
        for separator in *b"|\t;," {
            let rows = reader(File::open(path)?.take(SAMPLE.1), separator).into_byte_records();
            let rows = rows.filter(|row| !row.as_ref().is_ok_and(is_blank)).take(SAMPLE.0);
            samples.push((separator, rows.collect::<Result<Vec<_>, _>>()?));
        }
        let fitness = |(_, rows): &(u8, Vec<ByteRecord>)| match usual_width(rows) {
            (..2, _) => 0,
            (_, count) => count,
        };
        let (separator, rows) = samples.into_iter().max_by_key(fitness).unwrap_or_default();
        let (width, _) = usual_width(&rows);
        let has_spaces = |row: &ByteRecord| row.iter().skip(1).all(|cell| cell.starts_with(b" "));
        let is_spaced = width > 1 && rows.iter().filter(|row| row.len() == width).all(has_spaces);
        let cells =
            |row| Ok(as_text(path, row)?.iter().map(|cell| cell.trim().to_owned()).collect());
        let mut rows = rows.into_iter().map(cells).collect::<Result<Vec<Vec<_>>>>()?;
        let has_names = |row: &Vec<String>| {
            !expected.is_empty() && expected.iter().all(|name| position(row, name).is_some())
        };
        // A title has one cell, and a spreadsheet pads it with empty ones.
        let is_title = |row: &Vec<String>| {
            let filled = row.iter().filter(|cell| !cell.is_empty()).count();
            row.len() < width || width > 1 && filled < 2 && !row[0].is_empty()
        };
        let named = rows.iter().position(|row| has_names(row) && !is_title(row));
        let Some(first) = named.or(rows.iter().position(|row| !is_title(row))) else {
            bail!("it holds no table");
        };
        let row = rows.swap_remove(first);
        // pandas numbers the columns that have no names.
        let names = row.iter().skip_while(|cell| cell.is_empty());
        let is_numbered = row.len() > 2 && names.zip(0..).all(|(cell, at)| *cell == at.to_string());
        let is_header =
            named.is_some() || is_numbered || row.iter().any(|cell| cell.parse::<f64>().is_err());
        let (width, skipped) = (row.len(), first + usize::from(is_header));
        Ok(Self {
            path: path.to_owned(),
            separator,
            is_spaced,
            header: is_header.then_some(row),
            width,
            skipped,
        })
    }

    pub(super) fn unspaced<'a>(&self, cell: &'a str) -> &'a str {
        cell.strip_prefix(' ').filter(|_| self.is_spaced).unwrap_or(cell)
    }
}
