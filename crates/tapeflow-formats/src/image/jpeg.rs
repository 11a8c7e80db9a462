//! JPEG, through a port of the library that TensorFlow uses. Other decoders lack its fast cosine
//! transform, which is TensorFlow's default, and so differ from it by several levels.

use std::panic::{AssertUnwindSafe, catch_unwind};

use libjpeg_turbo_rs::{DctMethod, Decoder, Encoder, JpegError, PixelFormat};
use libjpeg_turbo_rs::{DecodeLimits, ScalingFactor, Subsampling};

use super::parts::{Image, JpegSettings, Request, Samples, checked_samples};
use crate::Result;
use crate::error::{ensure, error};

/// Each scan of a progressive file passes over the whole image, however few its bytes.
const MAX_SCANS: usize = 500;

fn damaged(error: JpegError) -> crate::Error {
    error!(Damaged, "the JPEG cannot be read: {error}")
}

fn open(file: &[u8]) -> Result<Decoder<'_>> {
    let limits = DecodeLimits { max_scans: MAX_SCANS, ..DecodeLimits::default() };
    Decoder::new_with_limits(file, limits).map_err(damaged)
}

fn dims_of(decoder: &Decoder) -> [usize; 3] {
    let header = decoder.header();
    [header.height.into(), header.width.into(), header.components.len()]
}

/// The height, the width and the channels that the header of a JPEG states.
pub fn dims(file: &[u8]) -> Result<[usize; 3]> {
    open(file).map(|decoder| dims_of(&decoder))
}

pub(super) fn decode(file: &[u8], request: Request) -> Result<Image> {
    let mut decoder = open(file)?;
    let [height, width, stored] = dims_of(&decoder);
    let (channels, format) = match (request.channels, stored) {
        (1, _) | (0, 1) => (1, PixelFormat::Grayscale),
        (0 | 3, _) => (3, PixelFormat::Rgb),
        (other, _) => return Err(error!(Unsupported, "a JPEG has 1 or 3 channels, not {other}")),
    };
    checked_samples([1, height, width, channels.max(stored)])?;
    decoder.set_output_format(format);
    decoder.set_scale(ScalingFactor::try_new(1, request.shrinking).map_err(damaged)?);
    decoder.set_dct_method(if request.is_accurate { DctMethod::IsLow } else { DctMethod::IsFast });
    decoder.set_fast_upsample(!request.smooths_colours);
    if let Some([top, left, rows, columns]) = request.window {
        let fits = |start: usize, len, size: usize| (1..=size.saturating_sub(start)).contains(&len);
        let is_inside =
            fits(top, rows, decoder.output_height()) && fits(left, columns, decoder.output_width());
        ensure!(is_inside, Damaged, "the window is empty, or not inside the JPEG");
        decoder.set_crop_region(left, top, columns, rows);
    }
    // The decoder has index checks that a damaged file can fail.
    let image = catch_unwind(AssertUnwindSafe(|| decoder.decode_image()))
        .map_err(|_| error!(Damaged, "the JPEG cannot be read: its parts do not fit together"))?
        .map_err(damaged)?;
    let dims = [1, image.height, image.width, channels];
    ensure!(image.data.len() == checked_samples(dims)?, Unsupported, "the JPEG is not of 8 bits");
    let Some([.., columns]) = request.window else {
        return Ok(Image { dims, samples: Samples::Narrow(image.data) });
    };
    // The decoder starts each row at the edge of a block.
    let spare = image.width.saturating_sub(columns);
    let rows = image.data.chunks(image.width * channels).flat_map(|row| &row[spare * channels..]);
    let dims = [1, image.height, image.width - spare, channels];
    Ok(Image { dims, samples: Samples::Narrow(rows.copied().collect()) })
}

/// The JPEG file of `samples`, whose `dims` are the height, the width and the channels.
pub fn encode(samples: &[u8], dims: [usize; 3], settings: JpegSettings) -> Result<Vec<u8>> {
    let [height, width, channels] = dims;
    checked_samples([1, height, width, channels])?;
    let format = match channels {
        1 => PixelFormat::Grayscale,
        3 => PixelFormat::Rgb,
        other => return Err(error!(Unsupported, "a JPEG has 1 or 3 channels, not {other}")),
    };
    let is_halved = settings.halves_colours && channels == 3;
    let (unit, across, down) = settings.density;
    Encoder::new(samples, width, height, format)
        .quality(settings.quality.max(1))
        .force_baseline(true)
        .subsampling(if is_halved { Subsampling::S420 } else { Subsampling::S444 })
        .progressive(settings.is_progressive)
        .optimize_huffman(settings.is_optimized)
        .density(unit, across, down)
        .encode()
        .map_err(|error| error!(Unsupported, "no JPEG holds the image: {error}"))
}
