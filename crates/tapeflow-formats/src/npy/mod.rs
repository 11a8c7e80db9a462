//! NumPy's file of one array.

mod header;

use std::io::{Read, Write};

use crate::array::{checked_len, filled, positions};
use crate::error::{ensure, error};
use crate::{Array, DataType, Elements, Result};
use header::Header;

/// What every file starts with.
pub const MAGIC: &[u8] = b"\x93NUMPY";

/// The types that have a fixed size, each with its letter.
const NUMBERS: [(DataType, char); 14] = {
    use DataType::*;
    [
        (Bool, 'b'),
        (I8, 'i'),
        (I16, 'i'),
        (I32, 'i'),
        (I64, 'i'),
        (U8, 'u'),
        (U16, 'u'),
        (U32, 'u'),
        (U64, 'u'),
        (F16, 'f'),
        (F32, 'f'),
        (F64, 'f'),
        (Complex64, 'c'),
        (Complex128, 'c'),
    ]
};

/// How the header of a marked file ends: with this text, and then this many spaces at least. The
/// format has no place for notes, and strict readers take only spaces after the header. No other
/// writer needs so many.
const MARK: (&str, usize) = (")}", 128);

/// Reads up to the first element, and gives the header's text.
fn read_header(file: &mut impl Read) -> Result<Vec<u8>> {
    let (mut start, mut len) = ([0; MAGIC.len() + 2], [0; 4]);
    file.read_exact(&mut start)?;
    ensure!(start.starts_with(MAGIC), Damaged, "this is no NumPy array");
    let [.., major, minor] = start;
    ensure!(matches!((major, minor), (1..=3, 0)), Damaged, "npy has no version {major}.{minor}");
    file.read_exact(&mut len[..if major == 1 { 2 } else { 4 }])?;
    let (len, mut text) = (u32::from_le_bytes(len), Vec::new());
    file.take(len.into()).read_to_end(&mut text)?;
    ensure!(text.len() == len as usize, Damaged, "the header is cut short");
    Ok(text)
}

/// The parts of a dtype such as `<f4`: the order of bytes, a letter and a size.
fn split_dtype(text: &str) -> Result<(char, char, usize)> {
    let mut rest = text.chars();
    let (order, letter) = (rest.next(), rest.next());
    match (order, letter, rest.as_str().parse()) {
        // Objects, dates and durations.
        (_, Some('O' | 'M' | 'm'), _) => Err(unsupported(text)),
        // `=` is the order of the reader's own machine, and `|` says that the order does not matter.
        (Some(order @ ('<' | '>' | '=')), Some(letter), Ok(size)) => Ok((order, letter, size)),
        (Some('|'), Some(letter), Ok(size))
            if "SaV".contains(letter) || size == 1 && letter != 'U' =>
        {
            Ok(('|', letter, size))
        }
        _ => Err(error!(Damaged, "{text:?} is not a dtype of NumPy")),
    }
}

fn unsupported(dtype: &str) -> crate::Error {
    error!(Unsupported, "no tensor holds NumPy's dtype {dtype}; `astype` converts it")
}

/// Whether the file was written with a mark.
pub fn is_marked(mut file: impl Read) -> Result<bool> {
    let text = read_header(&mut file)?;
    let literal = text.trim_ascii_end();
    Ok(literal.ends_with(MARK.0.as_bytes()) && text.len() - literal.len() > MARK.1)
}

/// Reads an array of either order of axes and either order of bytes. Unicode becomes UTF-8.
pub fn read(mut file: impl Read) -> Result<Array<'static>> {
    let Header { descr, is_fortran_order, dims } = Header::parse(&read_header(&mut file)?)?;
    let (order, letter, size) = split_dtype(&descr)?;
    // An element is some words, and the order of bytes is that within a word.
    let (dtype, width, word) = match letter {
        'S' | 'a' => (DataType::String, size, 1),
        'U' => (DataType::String, size.saturating_mul(4), 4),
        _ => {
            let known = NUMBERS.iter().find(|(dtype, own)| *own == letter && dtype.width() == size);
            (known.ok_or_else(|| unsupported(&descr))?.0, size, size >> usize::from(letter == 'c'))
        }
    };
    let len = checked_len(&dims, width)?;
    ensure!(width > 0, Unsupported, "no tensor holds NumPy's dtype {descr}");

    // The vector grows as bytes arrive, so a header alone claims no memory.
    let mut bytes = Vec::new();
    file.take((len as u64).saturating_add(1)).read_to_end(&mut bytes)?;
    ensure!(bytes.len() >= len, Damaged, "the array is cut short");
    ensure!(bytes.len() == len, Damaged, "there are more bytes than shape {dims:?} holds");
    if order == '>' {
        bytes.chunks_mut(word).for_each(<[u8]>::reverse);
    }
    if is_fortran_order {
        bytes = in_row_major_order(&bytes, &dims, width)?;
    }
    let elements = match letter {
        'S' | 'a' => Elements::Strings(bytes.chunks(width).map(unpadded).collect()),
        'U' => Elements::Strings(bytes.chunks(width).map(as_utf8).collect::<Result<_>>()?),
        _ => Elements::Numbers(bytes.into()),
    };
    Ok(Array { dtype, dims, elements })
}

fn in_row_major_order(bytes: &[u8], dims: &[usize], width: usize) -> Result<Vec<u8>> {
    let strides: Vec<usize> =
        (0..dims.len()).map(|axis| dims[..axis].iter().product::<usize>() * width).collect();
    let mut ordered = filled(0, bytes.len())?;
    for (element, position) in ordered.chunks_mut(width).zip(positions(dims, &strides)) {
        element.copy_from_slice(&bytes[position..][..width]);
    }
    Ok(ordered)
}

fn unpadded(bytes: &[u8]) -> Box<[u8]> {
    bytes[..bytes.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1)].into()
}

fn as_utf8(bytes: &[u8]) -> Result<Box<[u8]>> {
    let points = bytes.as_chunks().0.iter().map(|&point| char::from_u32(u32::from_le_bytes(point)));
    let text: Option<String> = points.collect();
    Ok(unpadded(text.ok_or_else(|| error!(Damaged, "a string is not Unicode"))?.as_bytes()))
}

/// Writes an array. NumPy has no bfloat16, so that becomes the float32 of the same value.
pub fn write(mut file: impl Write, array: &Array, is_marked: bool) -> Result<()> {
    let (descriptor, bytes) = match &array.elements {
        Elements::Strings(strings) => {
            let is_kept = strings.iter().all(|string| string.last() != Some(&0));
            ensure!(is_kept, Unsupported, "NumPy cannot hold a string that ends in a zero byte");
            let width = strings.iter().map(|string| string.len()).max().unwrap_or(0).max(1);
            let mut bytes = filled(0, checked_len(&array.dims, width)?)?;
            for (cell, string) in bytes.chunks_mut(width).zip(strings) {
                cell[..string.len()].copy_from_slice(string);
            }
            (format!("|S{width}"), bytes.into())
        }
        Elements::Numbers(bytes) => match NUMBERS.iter().find(|(dtype, _)| *dtype == array.dtype) {
            Some((dtype, letter)) => (format!("<{letter}{}", dtype.width()), bytes[..].into()),
            None => {
                ("<f4".into(), bytes.chunks(2).flat_map(|top| [0, 0, top[0], top[1]]).collect())
            }
        },
    };
    let bytes: std::borrow::Cow<[u8]> = bytes;
    let shape: String = array.dims.iter().map(|size| format!("{size}, ")).collect();
    let header = format!("{{'descr': '{descriptor}', 'fortran_order': False, 'shape': ({shape})}}");
    // With the ten bytes before it and a newline, the header fills blocks of 64 bytes.
    let len = (header.len() + 11).next_multiple_of(64) - 10 + if is_marked { MARK.1 } else { 0 };
    file.write_all(&[MAGIC, &[1, 0]].concat())?;
    file.write_all(&(len as u16).to_le_bytes())?;
    writeln!(file, "{header:0$}", len - 1)?;
    Ok(file.write_all(&bytes)?)
}
