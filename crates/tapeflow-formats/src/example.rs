//! Reading a `tf.train.Example` or a `SequenceExample` where it lies. A model parses every record
//! that it is sent, and wants only some features, so nothing here allocates.

use prost::encoding::{WireType, decode_key, decode_varint};

use crate::error::{ensure, error};
use crate::{DataType, Result};

/// One element of a feature.
#[derive(Clone, Copy)]
pub enum Element<'a> {
    /// Of a `bytes_list`.
    Bytes(&'a [u8]),
    /// Of a `float_list`.
    Float(f32),
    /// Of an `int64_list`.
    Integer(i64),
}

enum Field<'a> {
    Varint(u64),
    Fixed32([u8; 4]),
    Fixed64,
    Bytes(&'a [u8]),
}

/// Calls `visit` with the number and the contents of each field of a message.
#[inline]
fn fields<'a>(
    mut message: &'a [u8],
    mut visit: impl FnMut(u32, Field<'a>) -> Result<()>,
) -> Result<()> {
    let take = |bytes: &mut &'a [u8], len: u64| {
        let part = len.try_into().ok().and_then(|len| bytes.split_off(..len));
        part.ok_or_else(|| error!(Damaged, "a field is cut short"))
    };
    while !message.is_empty() {
        // Nearly every field has a small number and a few bytes.
        if let [key @ 8..0x80, len @ ..0x80, rest @ ..] = message
            && key & 7 == WireType::LengthDelimited as u8
            && let Some((bytes, later)) = rest.split_at_checked((*len).into())
        {
            message = later;
            visit((key >> 3).into(), Field::Bytes(bytes))?;
            continue;
        }
        let (number, form) = decode_key(&mut message)?;
        let field = match form {
            WireType::Varint => Field::Varint(decode_varint(&mut message)?),
            WireType::ThirtyTwoBit => Field::Fixed32(take(&mut message, 4)?.as_chunks().0[0]),
            WireType::SixtyFourBit => take(&mut message, 8).map(|_| Field::Fixed64)?,
            WireType::LengthDelimited => {
                let len = decode_varint(&mut message)?;
                Field::Bytes(take(&mut message, len)?)
            }
            WireType::StartGroup | WireType::EndGroup => return Err(misshapen()),
        };
        visit(number, field)?;
    }
    Ok(())
}

#[cold]
fn misshapen() -> crate::Error {
    error!(Damaged, "a field has the wrong form")
}

/// Calls `visit` with each part of `message` that is a field of this `number`.
#[inline]
fn parts<'a>(
    message: &'a [u8],
    number: u32,
    mut visit: impl FnMut(&'a [u8]) -> Result<()>,
) -> Result<()> {
    fields(message, |own, field| match field {
        _ if own != number => Ok(()),
        Field::Bytes(part) => visit(part),
        _ => Err(misshapen()),
    })
}

/// The two maps that a record may have.
#[derive(Clone, Copy)]
pub enum Map {
    /// An `Example`'s features, or a `SequenceExample`'s context. Read each with [`list`].
    Features = 1,
    /// A `SequenceExample`'s lists of features. Read each with [`steps`].
    Sequences = 2,
}

/// Calls `visit` with each name and value in a map of `record`. Of two with one name, the later
/// one counts.
pub fn entries<'a>(
    record: &'a [u8],
    map: Map,
    mut visit: impl FnMut(&'a [u8], &'a [u8]),
) -> Result<()> {
    let mut entry = |entry| {
        let mut both: [&[u8]; 2] = [&[], &[]];
        fields(entry, |number, field| {
            match (number, field) {
                (1 | 2, Field::Bytes(part)) => both[number as usize - 1] = part,
                (1 | 2, _) => return Err(misshapen()),
                _ => {}
            }
            Ok(())
        })?;
        visit(both[0], both[1]);
        Ok(())
    };
    parts(record, map as u32, |map| parts(map, 1, &mut entry))
        .map_err(|error| error!(Damaged, "the record is no Example: {error}"))
}

/// The feature of each step of a sequence.
pub fn steps(sequence: &[u8]) -> Result<Vec<&[u8]>> {
    let mut steps = Vec::new();
    parts(sequence, 1, |feature| {
        steps.push(feature);
        Ok(())
    })?;
    Ok(steps)
}

/// The list that a feature holds, unless it has none at all.
#[inline]
pub fn list(feature: &[u8]) -> Result<Option<List<'_>>> {
    let mut list = None;
    fields(feature, |number, field| {
        let dtype = match number {
            1 => DataType::String,
            2 => DataType::F32,
            3 => DataType::I64,
            _ => return Ok(()),
        };
        let Field::Bytes(bytes) = field else { return Err(misshapen()) };
        list = Some(List { dtype, bytes });
        Ok(())
    })?;
    Ok(list)
}

/// The elements of a feature, not yet read.
pub struct List<'a> {
    /// `String`, `F32` or `I64`.
    pub dtype: DataType,
    bytes: &'a [u8],
}

impl<'a> List<'a> {
    /// Calls `visit` with each element. Numbers may be packed or not.
    #[inline]
    pub fn for_each(&self, mut visit: impl FnMut(Element<'a>)) -> Result<()> {
        fields(self.bytes, |number, field| {
            match (self.dtype, field) {
                _ if number != 1 => {}
                (DataType::String, Field::Bytes(bytes)) => visit(Element::Bytes(bytes)),
                (DataType::F32, Field::Fixed32(bits)) => {
                    visit(Element::Float(f32::from_le_bytes(bits)))
                }
                (DataType::F32, Field::Bytes(packed)) => {
                    let (floats, rest) = packed.as_chunks();
                    ensure!(rest.is_empty(), Damaged, "a float is cut short");
                    floats.iter().for_each(|&bits| visit(Element::Float(f32::from_le_bytes(bits))));
                }
                (DataType::I64, Field::Varint(bits)) => visit(Element::Integer(bits as i64)),
                (DataType::I64, Field::Bytes(mut packed)) => {
                    while !packed.is_empty() {
                        visit(Element::Integer(decode_varint(&mut packed)? as i64));
                    }
                }
                _ => return Err(misshapen()),
            }
            Ok(())
        })
    }
}
