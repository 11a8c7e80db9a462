//! TensorFlow's checkpoint files, which it calls a tensor bundle.
//!
//! A bundle is a prefix `P`. `P.index` is a sorted table from keys to entries, and each entry says
//! where in the shards `P.data-00000-of-0000N` its bytes are, and what their checksum is.

mod pieces;
mod reader;
mod stored;
mod table;
mod writer;

use std::path::{Path, PathBuf};

pub use reader::{Entry, Reader};
pub use stored::Stored;
pub use writer::{Tensors, check_write, remove, write};
pub(crate) use writer::{write_data, write_index, write_over_links};

use crate::files::{Location, suffixed};
use crate::proto::{TensorShapeProto, VersionDef};

/// What the index holds under the empty key.
#[derive(Clone, PartialEq, prost::Message)]
struct Header {
    #[prost(uint32, tag = 1)]
    shards: u32,
    #[prost(bool, tag = 2)]
    is_big_endian: bool,
    #[prost(message, optional, tag = 3)]
    version: Option<VersionDef>,
}

/// What it holds under any other key. A tensor that is stored in pieces has `pieces` and no bytes.
#[derive(Clone, PartialEq, prost::Message)]
struct Record {
    #[prost(int32, tag = 1)]
    dtype: i32,
    #[prost(message, optional, tag = 2)]
    shape: Option<TensorShapeProto>,
    #[prost(uint32, tag = 3)]
    shard: u32,
    #[prost(uint64, tag = 4)]
    offset: u64,
    #[prost(uint64, tag = 5)]
    size: u64,
    #[prost(fixed32, tag = 6)]
    checksum: u32,
    #[prost(message, repeated, tag = 7)]
    pieces: Vec<pieces::Piece>,
}

/// The version of the format that is read and written.
const VERSION: i32 = 1;

/// The path of the index of the bundle at `prefix`.
fn index_path(prefix: &Path) -> PathBuf {
    suffixed(prefix, ".index")
}

/// The index of the bundle at `prefix`.
pub fn index_of(prefix: &Location) -> Location {
    prefix.with_path(index_path(prefix.path()))
}

/// The paths of the data and the index of a bundle of one shard.
pub(crate) fn paths(prefix: &Path) -> [PathBuf; 2] {
    [shard_path(prefix, 0, 1), index_path(prefix)]
}

fn shard_path(prefix: &Path, shard: u32, shards: u32) -> PathBuf {
    suffixed(prefix, &format!(".data-{shard:05}-of-{shards:05}"))
}

/// The CRC of strings' lengths. The lengths are stored as varints, but the CRC takes each in 4
/// bytes, or in 8 if it needs them.
fn lengths_crc(lengths: &[u64]) -> u32 {
    lengths.iter().fold(0, |crc, &len| {
        crc32c::crc32c_append(crc, &len.to_le_bytes()[..if len >> 32 == 0 { 4 } else { 8 }])
    })
}
