//! Strings as code points, and back.

use super::super::call::Call;
use super::entry::table;
use crate::engine::error::{ensure, error};
use crate::engine::ops::ragged::row_ranges;
use crate::engine::ops::strings::{Run, rewriting, shape_of_strings};
use crate::engine::tensor::Pool;
use crate::{DType, Result, Tensor, TensorSpec, cast, constant};

mod scripts;

table! {
    OPS;
    UnicodeDecode | UnicodeDecodeWithOffsets -> (row_splits, char_values, char_to_byte_starts): |c| {
        decoded(c)?
    };
    UnicodeEncode -> output: |c| encoded(c)?;
    UnicodeTranscode -> output: |c| {
        let (from, to) = (Encoding::of(c, "input_encoding")?, Encoding::of(c, "output_encoding")?);
        let errors = Errors::of(c)?;
        let transcode = move |string: &[u8], pool: &mut Pool| {
            from.decode(string, &mut |char, _| to.write(errors.handle(char)?, pool))?;
            pool.push(&[])
        };
        c.describe(rewriting(c.op, transcode))?.apply(c.input(0))
    };
    UnicodeScript -> output: |c| {
        let rule = |x: &[Tensor]| x[0].dtype().same_as(DType::I32).and(x[0].spec()).map(|own| vec![own.clone()]);
        let kernel = |x: &[Tensor]| Ok(vec![Tensor::from_vec(scripts::of(x[0].values()?)?, x[0].dims()?)?]);
        c.routine(rule, kernel)?.apply(c.input(0))
    };
}

#[derive(Clone, Copy)]
enum Encoding {
    Utf8,
    /// UTF-16 or UTF-32, by the bytes of a unit.
    Wide {
        width: usize,
        is_big_endian: bool,
    },
    /// Each byte up to this one is the code point of its number.
    Bytes(u8),
}

impl Encoding {
    fn of(c: &Call, attr: &str) -> Result<Self> {
        let name = c.attr::<String>(attr)?;
        let wide = |width, is_big_endian| Self::Wide { width, is_big_endian };
        Ok(match &*name.to_ascii_lowercase().replace(['-', '_'], "") {
            "utf8" => Self::Utf8,
            "utf16be" => wide(2, true),
            "utf16le" => wide(2, false),
            "utf32be" => wide(4, true),
            "utf32le" => wide(4, false),
            "latin1" | "iso88591" if attr == "input_encoding" => Self::Bytes(0xff),
            "ascii" | "usascii" if attr == "input_encoding" => Self::Bytes(0x7f),
            _ => return Err(c.refuse(attr, name)),
        })
    }

    /// Calls `visit` with each character, or `None` for bytes that are none, and where it starts.
    fn decode(
        self,
        string: &[u8],
        visit: &mut dyn FnMut(Option<char>, usize) -> Result<()>,
    ) -> Result<()> {
        let mut start = 0;
        let mut take = |char, len: usize| {
            start += len;
            visit(char, start - len)
        };
        match self {
            Self::Utf8 => string.utf8_chunks().try_for_each(|chunk| {
                chunk.valid().chars().try_for_each(|char| take(Some(char), char.len_utf8()))?;
                if chunk.invalid().is_empty() { Ok(()) } else { take(None, chunk.invalid().len()) }
            }),
            Self::Bytes(last) => {
                string.iter().try_for_each(|&byte| take((byte <= last).then_some(byte.into()), 1))
            }
            Self::Wide { width, is_big_endian } => {
                let units = string.chunks_exact(width).map(|unit| {
                    let shifted = |code: u32, &byte: &u8| code << 8 | u32::from(byte);
                    if is_big_endian {
                        unit.iter().fold(0, shifted)
                    } else {
                        unit.iter().rfold(0, shifted)
                    }
                });
                if width == 2 {
                    let mut chars =
                        char::decode_utf16(units.map(|unit| unit as u16)).map(Result::ok);
                    chars.try_for_each(|char| take(char, 2 * char.map_or(1, char::len_utf16)))?;
                } else {
                    units.map(char::from_u32).try_for_each(|char| take(char, 4))?;
                }
                if string.len().is_multiple_of(width) { Ok(()) } else { take(None, 0) }
            }
        }
    }

    fn write(self, char: Option<char>, pool: &mut Pool) -> Result<()> {
        let Some(char) = char else { return Ok(()) };
        let Self::Wide { width, is_big_endian } = self else {
            return pool.write(char.encode_utf8(&mut [0; 4]).as_bytes());
        };
        let mut write = |unit: u32| match is_big_endian {
            true => pool.write(&unit.to_be_bytes()[4 - width..]),
            false => pool.write(&unit.to_le_bytes()[..width]),
        };
        match width {
            2 => char.encode_utf16(&mut [0; 2]).iter().try_for_each(|&unit| write(unit.into())),
            _ => write(char.into()),
        }
    }
}

/// What becomes of bytes that are no character.
#[derive(Clone, Copy)]
struct Errors {
    is_strict: bool,
    /// `None` leaves them out.
    replacement: Option<char>,
    replaces_controls: bool,
}

impl Errors {
    fn of(c: &Call) -> Result<Self> {
        let (policy, code) = (
            c.attr_or::<String>("errors", "replace")?,
            c.attr_or::<i64>("replacement_char", 0xfffd)?,
        );
        let replacement = code.try_into().ok().and_then(char::from_u32);
        let replacement = replacement.ok_or_else(|| c.refuse("replacement_char", code))?;
        Ok(Self {
            is_strict: policy == "strict",
            replacement: (policy != "ignore").then_some(replacement),
            replaces_controls: c.flag("replace_control_characters")?,
        })
    }

    fn handle(self, char: Option<char>) -> Result<Option<char>> {
        match char {
            None if self.is_strict => Err(error!(Damaged, "the text is not valid in its encoding")),
            Some(char) if !(self.replaces_controls && char < ' ') => Ok(Some(char)),
            _ => Ok(self.replacement),
        }
    }
}

fn decoded(c: &Call) -> Result<Vec<Tensor>> {
    let (encoding, errors) = (Encoding::of(c, "input_encoding")?, Errors::of(c)?);
    let count = if c.op == "UnicodeDecode" { 2 } else { 3 };
    let rule = move |x: &[Tensor]| {
        let splits = [shape_of_strings(&x[0])?.len().map(|len| len + 1)].into_iter().collect();
        let [chars, starts] = [DType::I32, DType::I64].map(|dtype| TensorSpec::new(dtype, [-1]));
        Ok([TensorSpec::of(DType::I64, splits), chars, starts][..count].to_vec())
    };
    let kernel = move |x: &[Tensor]| {
        let (mut splits, mut chars, mut starts) = (vec![0], Vec::new(), Vec::new());
        Run::all_of(&x[0])?.for_each(&mut |string| {
            encoding.decode(string, &mut |char, start| {
                chars.extend(errors.handle(char)?.map(|char| char as i32));
                starts.resize(chars.len(), start);
                Ok(())
            })?;
            splits.push(chars.len());
            Ok(())
        })?;
        Ok([constant(splits), constant(chars), constant(starts)][..count].to_vec())
    };
    let mut parts = c.routine(rule, kernel)?.attr("Tsplits", DType::I64).apply_many(c.input(0))?;
    parts[0] = cast(&parts[0], c.attr_or("Tsplits", DType::I64)?);
    Ok(parts)
}

fn encoded(c: &Call) -> Result<Tensor> {
    let (encoding, errors) = (Encoding::of(c, "output_encoding")?, Errors::of(c)?);
    let rule = |x: &[Tensor]| {
        TensorSpec::new(DType::I32, [-1]).check_fit(x[0].spec()?, "the code points")?;
        let [splits] = x[1].shape()?.of_rank("a vector of row splits")?;
        ensure!(splits != Some(0), Shape, "there are no row splits");
        Ok(vec![TensorSpec::of(DType::String, [splits.map(|len| len - 1)].into_iter().collect())])
    };
    let kernel = move |x: &[Tensor]| {
        let (codes, mut pool) = (x[0].values::<u32>()?, Pool::default());
        for (row, range) in row_ranges(&x[1], codes.len())?.into_iter().enumerate() {
            for &code in &codes[range] {
                let char = errors.handle(char::from_u32(code));
                encoding.write(
                    char.map_err(|error| error.within(format_args!("row {row}")))?,
                    &mut pool,
                )?;
            }
            pool.push(&[])?;
        }
        Ok(vec![pool.into_vector()?])
    };
    Ok(c.routine(rule, kernel)?.apply(c.inputs::<2>()))
}
