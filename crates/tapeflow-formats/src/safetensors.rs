//! Hugging Face's file of named arrays.

use std::io::{Read, Write};

use safetensors::tensor::{Metadata, TensorView};
use safetensors::{Dtype, SafeTensorError};

use crate::error::{ensure, error};
use crate::{Array, DataType, Elements, Error, Result};

const TYPES: [(DataType, Dtype); 14] = [
    (DataType::Bool, Dtype::BOOL),
    (DataType::I8, Dtype::I8),
    (DataType::I16, Dtype::I16),
    (DataType::I32, Dtype::I32),
    (DataType::I64, Dtype::I64),
    (DataType::U8, Dtype::U8),
    (DataType::U16, Dtype::U16),
    (DataType::U32, Dtype::U32),
    (DataType::U64, Dtype::U64),
    (DataType::F16, Dtype::F16),
    (DataType::BF16, Dtype::BF16),
    (DataType::F32, Dtype::F32),
    (DataType::F64, Dtype::F64),
    (DataType::Complex64, Dtype::C64),
];

/// The key under which the format keeps notes, and which no array may have.
const NOTES: &str = "__metadata__";

/// The limit of the format's own reader.
const LONGEST_HEADER: u64 = 100_000_000;

/// Reads the arrays of a file, one at a time.
pub fn read(mut file: impl Read) -> Result<impl Iterator<Item = Result<(String, Array<'static>)>>> {
    let mut next = move |len: u64| {
        let mut bytes = Vec::new();
        file.by_ref().take(len).read_to_end(&mut bytes)?;
        ensure!(bytes.len() as u64 == len, Damaged, "the file is cut short, or is no safetensors");
        Ok(bytes)
    };
    let header_len = next(8)?.iter().rev().fold(0, |len, &byte| len << 8 | u64::from(byte));
    ensure!(
        header_len <= LONGEST_HEADER,
        Damaged,
        "the header is past 100 MB, or this is no safetensors"
    );
    // The crate checks that the arrays follow one another, and have the sizes of their shapes.
    let header: Metadata = serde_json::from_slice(&next(header_len)?)
        .map_err(|error| error!(Damaged, "the header is wrong: {error}"))?;
    Ok(header.offset_keys().into_iter().filter_map(move |key| {
        let info = header.info(&key)?;
        let Some(&(dtype, _)) = TYPES.iter().find(|(_, own)| *own == info.dtype) else {
            return Some(Err(error!(
                Unsupported,
                "no tensor holds {}, as {key:?} does", info.dtype
            )));
        };
        let (start, end) = info.data_offsets;
        Some(next((end - start) as u64).map(|bytes| {
            let (dims, elements) = (info.shape.clone(), Elements::Numbers(bytes.into()));
            (key, Array { dtype, dims, elements })
        }))
    }))
}

/// Writes a file.
pub fn write(mut file: impl Write, arrays: &[(&str, Array)]) -> Result<()> {
    let mut views = Vec::new();
    for (key, array) in arrays {
        ensure!(*key != NOTES, Unsupported, "safetensors reserves the name {NOTES:?}");
        let known = TYPES.iter().find(|(own, _)| *own == array.dtype);
        let (Some(&(_, dtype)), Elements::Numbers(bytes)) = (known, &array.elements) else {
            let name = DataType::name_of(array.dtype as i32);
            return Err(error!(Unsupported, "safetensors cannot hold {name}, as {key:?} is"));
        };
        views.push((key, TensorView::new(dtype, array.dims.clone(), bytes).map_err(converted)?));
    }
    Ok(file.write_all(&safetensors::serialize(views, None).map_err(converted)?)?)
}

fn converted(error: SafeTensorError) -> Error {
    error!(Unsupported, "{error}")
}
