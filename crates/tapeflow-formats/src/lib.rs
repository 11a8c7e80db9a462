//! The file formats of tapeflow: bytes to plain structs, and back.
//!
//! This crate is an implementation detail of `tapeflow` and makes no promise of stability. It knows
//! nothing of tensors. Whatever a file says is checked before it is trusted.

#![forbid(unsafe_code)]

pub mod bundle;
pub mod chrome;
pub mod events;
pub mod example;
pub mod files;
#[cfg(feature = "hdf5")]
pub mod hdf5;
pub mod image;
pub mod keras_archive;
pub mod keras_metadata;
pub mod model;
pub mod npy;
pub mod npz;
pub mod proto;
pub mod records;
pub mod safetensors;
pub mod state;
pub mod wav;

mod array;
mod checksum;
mod error;

pub use array::{Array, DataType, Elements};
pub use error::{Error, ErrorKind, Result};

#[cfg(target_endian = "big")]
compile_error!("tapeflow reads and writes its files on little-endian processors only");
