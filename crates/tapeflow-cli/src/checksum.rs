//! Telling some tensors from others.

use tapeflow::{self as tf, DType, Tensor};

/// `crc`, carried on over the bytes of `tensors`, of which it copies only a little at a time.
pub(crate) fn checksum(mut crc: u32, tensors: impl IntoIterator<Item = Tensor>) -> tf::Result<u32> {
    const RUN: usize = 1 << 20;
    for flat in tensors.into_iter().map(|tensor| tf::reshape(tensor, [-1])) {
        for start in (0..flat.dims()?[0]).step_by(RUN) {
            let run = flat.slice(tf::s![start..start + RUN]);
            let bytes = match run.dtype() {
                DType::String => run.to_vec::<Box<[u8]>>()?.join(&0),
                DType::Bool => tf::cast(run, DType::U8).to_vec()?,
                _ => tf::bitcast(run, DType::U8).to_vec()?,
            };
            crc = crc32c::crc32c_append(crc, &bytes);
        }
    }
    Ok(crc)
}
