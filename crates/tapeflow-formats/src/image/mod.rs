//! JPEG, PNG, GIF and BMP, decoded to the pixels that TensorFlow gives. The codecs need the feature
//! `images`.

#[cfg(feature = "images")]
mod bmp;
#[cfg(feature = "images")]
mod gif;
#[cfg(feature = "images")]
mod jpeg;
mod parts;
#[cfg(feature = "images")]
mod png;

pub use parts::{Format, Image, JpegSettings, Request, Samples};

use crate::Result;

/// The pixels of a file of any of the formats.
#[cfg(feature = "images")]
pub fn decode(file: &[u8], request: Request) -> Result<Image> {
    match Format::of(file)? {
        Format::Jpeg => jpeg::decode(file, request),
        Format::Png => png::decode(file, request),
        Format::Gif => gif::decode(file, request),
        Format::Bmp => bmp::decode(file, request),
    }
}

#[cfg(not(feature = "images"))]
pub use missing::*;
#[cfg(feature = "images")]
pub use {
    jpeg::{dims as jpeg_dims, encode as encode_jpeg},
    png::encode as encode_png,
};

#[cfg(not(feature = "images"))]
#[expect(missing_docs, reason = "each only says that the feature is off")]
mod missing {
    use super::{Image, JpegSettings, Request, Result};
    use crate::error::feature_is_off;

    pub fn decode(_: &[u8], _: Request) -> Result<Image> {
        Err(feature_is_off("images"))
    }

    pub fn jpeg_dims(_: &[u8]) -> Result<[usize; 3]> {
        Err(feature_is_off("images"))
    }

    pub fn encode_jpeg(_: &[u8], _: [usize; 3], _: JpegSettings) -> Result<Vec<u8>> {
        Err(feature_is_off("images"))
    }

    pub fn encode_png(_: &Image) -> Result<Vec<u8>> {
        Err(feature_is_off("images"))
    }
}
