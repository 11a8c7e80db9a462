//! Base64, in the alphabet that is safe in a URL.

use base64::Engine;
use base64::alphabet::URL_SAFE;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};

use crate::engine::error::error;
use crate::engine::op::Routine;
use crate::engine::ops::strings::rewriting;
use crate::{IntoTensor, Tensor};

fn engine(pads: bool) -> GeneralPurpose {
    let config = GeneralPurposeConfig::new()
        .with_encode_padding(pads)
        .with_decode_padding_mode(DecodePaddingMode::Indifferent)
        .with_decode_allow_trailing_bits(true);
    GeneralPurpose::new(&URL_SAFE, config)
}

/// The bytes that each string spells in base64, with `-` and `_` as its last two digits. It may be
/// padded or not.
#[track_caller]
pub fn decode_base64(x: impl IntoTensor) -> Tensor {
    let engine = engine(false);
    let routine = rewriting("DecodeBase64", move |string, pool| match engine.decode(string) {
        Ok(bytes) => pool.push(&bytes),
        Err(error) => Err(error!(Damaged, "the string is not base64 with `-` and `_` ({error})")),
    });
    routine.apply(x.into_tensor())
}

pub(crate) fn encoding_base64(pads: bool) -> Routine {
    let engine = engine(pads);
    rewriting("EncodeBase64", move |string, pool| pool.push(engine.encode(string).as_bytes()))
        .attr("pad", pads)
}
