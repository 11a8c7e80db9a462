//! BMP, uncompressed and of 8, 24 or 32 bits for each pixel, which is what TensorFlow reads.
//!
//! TensorFlow takes the numbers in a file of 8 bits for levels of grey, whatever its palette says.
//! That would be a wrong picture, so any other palette is refused.

use super::parts::{Image, Request, Samples, checked_samples};
use crate::Result;
use crate::error::{ensure, error};

pub(super) fn decode(file: &[u8], request: Request) -> Result<Image> {
    const MASKED: i32 = 3;
    let short = || error!(Damaged, "the BMP is cut short");
    let number = |at: usize| {
        let bytes = file.get(at..).and_then(<[u8]>::first_chunk).ok_or_else(short)?;
        Ok::<_, crate::Error>(i32::from_le_bytes(*bytes))
    };
    let (start, header_len, bits) = (number(10)? as u32, number(14)? as u32, number(28)? & 0xffff);
    let is_plain = match number(30)? {
        MASKED => [number(54)?, number(58)?, number(62)?] == [0xff_0000, 0xff00, 0xff],
        compression => compression == 0,
    };
    ensure!(
        header_len >= 40 && is_plain && matches!(bits, 8 | 24 | 32),
        Unsupported,
        "only an uncompressed BMP of 8, 24 or 32 bits can be read; convert this one to PNG"
    );
    let stored = bits as usize / 8;
    if stored == 1 {
        let palette = file.get((header_len as usize).saturating_add(14)..start as usize);
        let mut palette = palette.ok_or_else(short)?.as_chunks::<4>().0.iter().zip(0..=255);
        let is_grey = palette.all(|(colour, level)| colour[..3] == [level; 3]);
        ensure!(is_grey, Unsupported, "the BMP has a palette of colours; convert it to PNG");
    }
    let channels = if request.channels == 0 { stored } else { request.channels };
    ensure!(
        channels >= 3 || [channels, stored] == [1, 1],
        Unsupported,
        "a BMP of {bits} bits cannot be read as {channels} channels"
    );

    // A negative height means that the top row comes first.
    let (width, rows) = (usize::try_from(number(18)?).unwrap_or(0), number(22)?);
    let height = rows.unsigned_abs() as usize;
    let count = checked_samples([1, height, width, channels.max(stored)])?;
    let stride = (width * stored).next_multiple_of(4);
    let pixels = file.get(start as usize..).and_then(|rest| rest.get(..height * stride));
    let (pixels, mut samples) = (pixels.ok_or_else(short)?, Vec::with_capacity(count));
    for row in (0..height).map(|row| if rows < 0 { row } else { height - 1 - row }) {
        for pixel in pixels[row * stride..].chunks(stored).take(width) {
            let rgba = match *pixel {
                [blue, green, red, alpha] => [red, green, blue, alpha],
                [blue, green, red] => [red, green, blue, 255],
                _ => [pixel[0], pixel[0], pixel[0], 255],
            };
            samples.extend_from_slice(&rgba[..channels]);
        }
    }
    Ok(Image { dims: [1, height, width, channels], samples: Samples::Narrow(samples) })
}
