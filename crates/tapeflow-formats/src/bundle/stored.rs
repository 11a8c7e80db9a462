//! A tensor's bytes and checksum, ready to be written.

use std::borrow::Cow;

use prost::encoding::encode_varint;

use super::lengths_crc;
use crate::checksum::masked;
use crate::{Array, Elements};

/// A tensor as a bundle stores it.
pub struct Stored<'a> {
    pub(super) dtype: i32,
    pub(super) dims: Vec<usize>,
    pub(super) bytes: Cow<'a, [u8]>,
    pub(super) checksum: u32,
}

impl Stored<'_> {
    /// How many bytes it takes.
    pub fn size(&self) -> usize {
        self.bytes.len()
    }

    /// The same, without a copy of the bytes.
    pub fn borrowed(&self) -> Stored<'_> {
        Stored { dims: self.dims.clone(), bytes: self.bytes[..].into(), ..*self }
    }
}

impl<'a> From<Array<'a>> for Stored<'a> {
    fn from(Array { dtype, dims, elements }: Array<'a>) -> Self {
        let (crc, bytes) = match elements {
            Elements::Numbers(bytes) => (crc32c::crc32c(&bytes), bytes),
            Elements::Strings(strings) => {
                let lengths: Vec<_> = strings.iter().map(|string| string.len() as u64).collect();
                let mut bytes = Vec::new();
                lengths.iter().for_each(|&len| encode_varint(len, &mut bytes));
                let (crc, start) = (lengths_crc(&lengths), bytes.len());
                bytes.extend(masked(crc).to_le_bytes());
                bytes.extend(strings.iter().flatten());
                (crc32c::crc32c_append(crc, &bytes[start..]), bytes.into())
            }
        };
        Self { dtype: dtype as i32, dims, bytes, checksum: masked(crc) }
    }
}
