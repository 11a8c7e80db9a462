//! GIF. As in TensorFlow, the canvas has the size of the largest frame, starts black, and is never
//! cleared: each frame is drawn over the one before.

use gif::{ColorOutput, DecodeOptions, Decoder, MemoryLimit};

use super::parts::{Image, Request, Samples, checked_samples};
use crate::Result;
use crate::array::filled;
use crate::error::{ensure, error};

fn damaged(error: gif::DecodingError) -> crate::Error {
    error!(Damaged, "the GIF cannot be read: {error}")
}

fn open(file: &[u8], skips_pixels: bool) -> Result<Decoder<&[u8]>> {
    let mut options = DecodeOptions::new();
    options.set_color_output(ColorOutput::RGBA);
    options.skip_frame_decoding(skips_pixels);
    // The frames' sizes are checked here, before any is decoded.
    options.set_memory_limit(MemoryLimit::Unlimited);
    options.read_info(file).map_err(damaged)
}

pub(super) fn decode(file: &[u8], request: Request) -> Result<Image> {
    let channels = request.channels;
    ensure!(matches!(channels, 0 | 3), Unsupported, "a GIF has 3 channels, not {channels}");
    let (mut survey, [mut frames, mut height, mut width]) = (open(file, true)?, [0; 3]);
    while let Some(frame) = survey.next_frame_info().map_err(damaged)? {
        (height, width) = (height.max(frame.height.into()), width.max(frame.width.into()));
        frames = if request.has_all_frames { frames + 1 } else { 1 };
    }
    let dims = [frames, height, width, 3];
    let (mut samples, len) = (filled(0, checked_samples(dims)?)?, height * width * 3);

    let mut decoder = open(file, false)?;
    for start in (0..frames).map(|frame| frame * len) {
        let frame = decoder.read_next_frame().map_err(damaged)?;
        let frame = frame.ok_or_else(|| error!(Damaged, "the GIF lacks a frame"))?;
        if start > 0 {
            samples.copy_within(start - len..start, start);
        }
        let canvas = samples[start..][..len].chunks_mut(width * 3).skip(frame.top.into());
        for (canvas, row) in canvas.zip(frame.buffer.chunks(usize::from(frame.width).max(1) * 4)) {
            let canvas = canvas.as_chunks_mut().0.iter_mut().skip(frame.left.into());
            for (pixel, &[red, green, blue, alpha]) in canvas.zip(row.as_chunks().0) {
                if alpha > 0 {
                    *pixel = [red, green, blue];
                }
            }
        }
    }
    Ok(Image { dims, samples: Samples::Narrow(samples) })
}
