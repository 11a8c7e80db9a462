//! The sorted table in a bundle's index, which has LevelDB's layout.
//!
//! Blocks of entries come first, then a block that says where they are, and last a footer that says
//! where that is. Each block is followed by its kind of compression and a checksum.

use std::borrow::Cow;

use prost::encoding::{decode_varint, encode_varint};

use crate::Result;
use crate::checksum::{agrees, masked};
use crate::error::{ensure, error};

const MAGIC: [u8; 8] = 0xdb47_7524_8b80_fb57_u64.to_le_bytes();
const FOOTER_BYTES: usize = 48;
const RAW: u8 = 0;
const SNAPPY: u8 = 1;
/// Blocks are kept small, since TensorFlow searches a whole one for each key that it reads.
const BLOCK_BYTES: usize = 1 << 16;
/// The most that a table may grow to, as its blocks and its keys are expanded.
const MAX_BYTES: usize = 1 << 29;

pub(super) type Entries = Vec<(Vec<u8>, Vec<u8>)>;

/// Whether `file` ends as a table does.
pub(super) fn is_table(file: &[u8]) -> bool {
    file.ends_with(&MAGIC)
}

/// All the keys and values of a table.
pub(super) fn decode(file: &[u8]) -> Result<Entries> {
    let footer = file.last_chunk::<FOOTER_BYTES>().filter(|_| is_table(file));
    let mut footer =
        &footer.ok_or_else(|| error!(Damaged, "the index is cut short, or is none"))?[..];
    let mut decoder = Decoder { file, room: MAX_BYTES };
    let _unused_block = [number(&mut footer)?, number(&mut footer)?];
    let mut entries = Entries::new();
    for (_, place) in decoder.block(footer)? {
        entries.extend(decoder.block(&place)?);
    }
    Ok(entries)
}

struct Decoder<'a> {
    file: &'a [u8],
    room: usize,
}

impl<'a> Decoder<'a> {
    fn spend(&mut self, bytes: usize) -> Result<()> {
        let room = self.room.checked_sub(bytes);
        self.room = room.ok_or_else(|| error!(TooLarge, "the index expands past 512 MiB"))?;
        Ok(())
    }

    /// The contents of the block whose offset and size are at the start of `place`.
    fn contents(&mut self, mut place: &[u8]) -> Result<Cow<'a, [u8]>> {
        let (offset, size) = (number(&mut place)?, number(&mut place)?);
        let mut rest = self.file.get(offset..).unwrap_or_default();
        let (stored, trailer) = (take(&mut rest, size)?, take(&mut rest, 5)?);
        let [found, due] =
            [trailer.as_rchunks().1[0], checksum(stored, trailer[0])].map(u32::from_le_bytes);
        ensure!(agrees(found, due), Damaged, "a checksum does not match");
        let broken = |error| error!(Damaged, "a block does not decompress: {error}");
        match trailer[0] {
            RAW => self.spend(size).map(|()| stored.into()),
            SNAPPY => {
                self.spend(snap::raw::decompress_len(stored).map_err(broken)?)?;
                Ok(snap::raw::Decoder::new().decompress_vec(stored).map_err(broken)?.into())
            }
            other => Err(error!(Unsupported, "unsupported compression number {other}")),
        }
    }

    fn block(&mut self, place: &[u8]) -> Result<Entries> {
        let contents = self.contents(place)?;
        // The offsets at the end only speed up a search.
        let body = contents.split_last_chunk().and_then(|(rest, &count)| {
            rest.get(
                ..rest.len().checked_sub((u32::from_le_bytes(count) as usize).checked_mul(4)?)?,
            )
        });
        let mut rest = body.ok_or_else(|| error!(Damaged, "a block is cut short"))?;
        let (mut entries, mut key) = (Entries::new(), Vec::new());
        while !rest.is_empty() {
            let (shared, own, value) = (number(&mut rest)?, number(&mut rest)?, number(&mut rest)?);
            ensure!(shared <= key.len(), Damaged, "a key shares more than the last one has");
            self.spend(shared + size_of::<[Vec<u8>; 2]>())?;
            key.truncate(shared);
            key.extend(take(&mut rest, own)?);
            entries.push((key.clone(), take(&mut rest, value)?.to_vec()));
        }
        Ok(entries)
    }
}

fn number(bytes: &mut &[u8]) -> Result<usize> {
    Ok(decode_varint(bytes)?.try_into().unwrap_or(usize::MAX))
}

fn take<'a>(bytes: &mut &'a [u8], len: usize) -> Result<&'a [u8]> {
    bytes.split_off(..len).ok_or_else(|| error!(Damaged, "a block is cut short"))
}

fn checksum(stored: &[u8], compression: u8) -> [u8; 4] {
    masked(crc32c::crc32c_append(crc32c::crc32c(stored), &[compression])).to_le_bytes()
}

/// The table of `entries`, which are in the order of their keys.
pub(super) fn encode(mut entries: &[(Vec<u8>, Vec<u8>)]) -> Vec<u8> {
    let (mut file, mut places) = (Vec::new(), Entries::new());
    while !entries.is_empty() {
        let mut size = 0;
        let has_room = |(key, value): &&(Vec<u8>, Vec<u8>)| {
            size += key.len() + value.len();
            size <= BLOCK_BYTES
        };
        let (block, rest) = entries.split_at(entries.iter().take_while(has_room).count().max(1));
        places.push((block[block.len() - 1].0.clone(), append_block(&mut file, block)));
        entries = rest;
    }
    let mut footer = [append_block(&mut file, &[]), append_block(&mut file, &places)].concat();
    footer.resize(FOOTER_BYTES - MAGIC.len(), 0);
    [&file[..], &footer, &MAGIC].concat()
}

/// Appends a block in which no key shares a prefix, and gives its place.
fn append_block(file: &mut Vec<u8>, entries: &[(Vec<u8>, Vec<u8>)]) -> Vec<u8> {
    let (start, mut offsets) = (file.len(), Vec::new());
    for (key, value) in entries {
        offsets.push((file.len() - start) as u32);
        [0, key.len(), value.len()].iter().for_each(|&len| encode_varint(len as u64, file));
        file.extend(key.iter().chain(value));
    }
    offsets.resize(offsets.len().max(1), 0);
    file.extend(offsets.iter().chain(&[offsets.len() as u32]).flat_map(|word| word.to_le_bytes()));

    let mut place = Vec::new();
    [start, file.len() - start].iter().for_each(|&number| encode_varint(number as u64, &mut place));
    let checksum = checksum(&file[start..], RAW);
    file.extend([RAW].iter().chain(&checksum));
    place
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_compressed_block_with_shared_prefixes_is_read() {
        let block = [b"\0\x03\x01abc1", &b"\x02\x01\x01d2"[..], &[0; 4], &[1, 0, 0, 0]].concat();
        let mut file = snap::raw::Encoder::new().compress_vec(&block).unwrap();
        let place = vec![0, file.len() as u8];
        file.extend([&[SNAPPY][..], &checksum(&file, SNAPPY)].concat());
        let mut footer = [vec![0, 0], append_block(&mut file, &[(b"b".into(), place)])].concat();
        footer.resize(FOOTER_BYTES - MAGIC.len(), 0);
        let entries = decode(&[&file[..], &footer, &MAGIC].concat()).unwrap();
        assert_eq!(entries, [(b"abc".into(), b"1".into()), (b"abd".into(), b"2".into())]);
    }

    #[test]
    fn a_table_of_many_blocks_reads_back() {
        let entry = |n: u32| (n.to_be_bytes().to_vec(), vec![n as u8; n as usize % 700]);
        let entries: Entries = (0..1000).map(entry).collect();
        let file = encode(&entries);
        assert!(file.len() > 3 * BLOCK_BYTES);
        assert_eq!(decode(&file).unwrap(), entries);
    }
}
