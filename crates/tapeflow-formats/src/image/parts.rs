//! What the codecs take and give.

use crate::Result;
use crate::error::{ensure, error};

/// The most samples that one file may decode to. TensorFlow has this limit for a JPEG.
pub(super) const MAX_SAMPLES: usize = 1 << 29;

/// What an image file is, by its first bytes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[expect(missing_docs, reason = "the names say it all")]
pub enum Format {
    Jpeg,
    Png,
    Gif,
    Bmp,
}

impl Format {
    /// The format of `file`.
    pub fn of(file: &[u8]) -> Result<Self> {
        match file {
            [0xff, 0xd8, 0xff, ..] => Ok(Self::Jpeg),
            [0x89, b'P', b'N', b'G', ..] => Ok(Self::Png),
            [b'G', b'I', b'F', b'8', ..] => Ok(Self::Gif),
            [b'B', b'M', ..] => Ok(Self::Bmp),
            [] => Err(error!(Damaged, "the image is empty")),
            _ if file.get(8..12) == Some(b"WEBP") => {
                Err(error!(Unsupported, "the image is a WebP; convert it to JPEG or PNG"))
            }
            _ => Err(error!(Damaged, "the bytes are no JPEG, PNG, GIF or BMP image")),
        }
    }
}

/// What is wanted of a file.
#[derive(Debug, Clone, Copy)]
pub struct Request {
    /// From 1 to 4, or 0 for as many as the file has.
    pub channels: usize,
    /// Whether a PNG is to give 16 bits for each sample.
    pub is_deep: bool,
    /// Whether a GIF is to give all its frames, and not only the first.
    pub has_all_frames: bool,
    /// A JPEG is made this many times smaller: 1, 2, 4 or 8.
    pub shrinking: u32,
    /// Whether a JPEG's cosine transform is the accurate one. TensorFlow's default is the fast one.
    pub is_accurate: bool,
    /// Whether a JPEG's colours are interpolated, and not repeated.
    pub smooths_colours: bool,
    /// The top, the left, the height and the width of the only part of a JPEG that is wanted.
    pub window: Option<[usize; 4]>,
}

impl Default for Request {
    fn default() -> Self {
        Self {
            channels: 0,
            is_deep: false,
            has_all_frames: false,
            shrinking: 1,
            is_accurate: false,
            smooths_colours: true,
            window: None,
        }
    }
}

/// Decoded pixels.
pub struct Image {
    /// The frames, the height, the width and the channels.
    pub dims: [usize; 4],
    /// In row-major order.
    pub samples: Samples,
}

/// The samples of an [`Image`].
pub enum Samples {
    /// Of 8 bits.
    Narrow(Vec<u8>),
    /// Of 16 bits.
    Deep(Vec<u16>),
}

/// How to write a JPEG.
#[derive(Debug, Clone, Copy)]
pub struct JpegSettings {
    /// From 0 to 100.
    pub quality: u8,
    /// Whether coarse scans come before fine ones.
    pub is_progressive: bool,
    /// Whether the Huffman codes are fitted to the image.
    pub is_optimized: bool,
    /// Whether the colours have half the resolution.
    pub halves_colours: bool,
    /// The unit (1 for inches, 2 for centimetres), and the pixels in one, across and down.
    pub density: (u8, u16, u16),
}

/// The product of `dims`, unless it is 0 or past the limit.
#[cfg_attr(not(feature = "images"), expect(dead_code))]
pub(super) fn checked_samples(dims: [usize; 4]) -> Result<usize> {
    let [frames, height, width, channels] = dims;
    ensure!(!dims.contains(&0), Damaged, "the image has no pixels");
    let count = dims.iter().try_fold(1usize, |count, &size| count.checked_mul(size));
    count.filter(|&count| count <= MAX_SAMPLES).ok_or_else(|| {
        let frames = if frames > 1 { format!("{frames} frames of ") } else { String::new() };
        error!(TooLarge, "an image of {frames}{height} × {width} × {channels} is past 2²⁹ samples")
    })
}
