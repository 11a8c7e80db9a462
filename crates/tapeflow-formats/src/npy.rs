//! NumPy's file of one array.

use std::io::{Read, Write};

use npyz::{DType, Endianness, NpyHeader, Order, TypeChar};

use crate::array::{checked_len, filled, positions};
use crate::error::{ensure, error};
use crate::{Array, DataType, Elements, Result};

/// What every file starts with.
pub const MAGIC: &[u8] = b"\x93NUMPY";

/// The types that have a fixed size, each with its letter.
const NUMBERS: [(DataType, TypeChar); 14] = {
    use DataType::*;
    use TypeChar::{Complex, Float, Int, Uint};
    [
        (Bool, TypeChar::Bool),
        (I8, Int),
        (I16, Int),
        (I32, Int),
        (I64, Int),
        (U8, Uint),
        (U16, Uint),
        (U32, Uint),
        (U64, Uint),
        (F16, Float),
        (F32, Float),
        (F64, Float),
        (Complex64, Complex),
        (Complex128, Complex),
    ]
};

/// The format has no place for notes, and strict readers take only spaces after the header. So the
/// mark is this end of a header, followed by this many spaces at least, which no writer needs.
const MARK: (&str, usize) = (")}", 128);

/// The bytes before the header's text, and that text.
fn read_start(file: &mut impl Read) -> Result<[Vec<u8>; 2]> {
    let (mut start, mut len) = (vec![0; MAGIC.len() + 2], [0; 4]);
    file.read_exact(&mut start)?;
    ensure!(start.starts_with(MAGIC), Damaged, "this is no NumPy array");
    let len_width = if start[MAGIC.len()] == 1 { 2 } else { 4 };
    file.read_exact(&mut len[..len_width])?;
    start.extend(&len[..len_width]);
    let (len, mut text) = (u32::from_le_bytes(len), Vec::new());
    file.take(len.into()).read_to_end(&mut text)?;
    ensure!(text.len() == len as usize, Damaged, "the header is cut short");
    Ok([start, text])
}

fn read_header(file: &mut impl Read) -> Result<NpyHeader> {
    let [start, mut text] = read_start(file)?;
    // Python 2 wrote sizes as `3L`, and some texts as `u'<f4'`. Other writers end the line as
    // Windows does, or give the order of bytes as `=`, the reader's own.
    for place in 1..text.len() {
        match text[place - 1..=place] {
            [b'0'..=b'9', b'L'] | [_, b'\r'] => text[place] = b' ',
            [b'\'' | b'"', b'='] => text[place] = b'<',
            [b'u', b'\''] if place > 1 && b"{ ".contains(&text[place - 2]) => {
                text[place - 1] = b' '
            }
            _ => {}
        }
    }
    Ok(NpyHeader::from_reader(start.as_slice().chain(text.as_slice()))?)
}

/// Whether the file was written with a mark.
pub fn is_marked(mut file: impl Read) -> Result<bool> {
    let [_, text] = read_start(&mut file)?;
    let literal = text.trim_ascii_end();
    Ok(literal.ends_with(MARK.0.as_bytes()) && text.len() - literal.len() > MARK.1)
}

/// Reads an array of either order of axes and either order of bytes. Unicode becomes UTF-8.
pub fn read(mut file: impl Read) -> Result<Array<'static>> {
    let header = read_header(&mut file)?;
    let DType::Plain(stored) = header.dtype() else {
        return Err(error!(Unsupported, "an array of records is no tensor; save each field alone"));
    };
    let (letter, size) = (stored.type_char(), stored.size_field() as usize);
    // An element is some words, and the order of bytes is that within a word.
    let (dtype, width, word) = match letter {
        TypeChar::ByteStr => (DataType::String, size, 1),
        TypeChar::UnicodeStr => (DataType::String, size.saturating_mul(4), 4),
        _ => {
            let known = NUMBERS.iter().find(|(dtype, own)| *own == letter && dtype.width() == size);
            let unknown = || {
                error!(Unsupported, "no tensor holds NumPy's dtype {stored}; `astype` converts it")
            };
            (known.ok_or_else(unknown)?.0, size, size >> usize::from(letter == TypeChar::Complex))
        }
    };
    let dims: Vec<_> =
        header.shape().iter().map(|&size| size.try_into().unwrap_or(usize::MAX)).collect();
    let len = checked_len(&dims, width)?;
    ensure!(width > 0, Unsupported, "no tensor holds NumPy's dtype {stored}");

    // The vector grows as bytes arrive, so a header alone claims no memory.
    let mut bytes = Vec::new();
    file.take((len as u64).saturating_add(1)).read_to_end(&mut bytes)?;
    ensure!(bytes.len() >= len, Damaged, "the array is cut short");
    ensure!(bytes.len() == len, Damaged, "there are more bytes than shape {dims:?} holds");
    if stored.endianness() == Endianness::Big {
        bytes.chunks_mut(word).for_each(<[u8]>::reverse);
    }
    if header.order() == Order::Fortran {
        bytes = in_row_major_order(&bytes, &dims, width)?;
    }
    let elements = match letter {
        TypeChar::ByteStr => Elements::Strings(bytes.chunks(width).map(unpadded).collect()),
        TypeChar::UnicodeStr => {
            Elements::Strings(bytes.chunks(width).map(as_utf8).collect::<Result<_>>()?)
        }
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
