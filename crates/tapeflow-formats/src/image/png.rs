//! PNG. Channels are added and dropped as libpng does that for TensorFlow.

use std::io::Cursor;

use png::{BitDepth, ColorType, Decoder, Encoder, Info, Limits, Transformations};

use super::parts::{Image, MAX_SAMPLES, Request, Samples, checked_samples};
use crate::Result;
use crate::array::filled;
use crate::error::error;

fn damaged(error: png::DecodingError) -> crate::Error {
    error!(Damaged, "the PNG cannot be read: {error}")
}

pub(super) fn decode(file: &[u8], request: Request) -> Result<Image> {
    let mut decoder = Decoder::new_with_limits(Cursor::new(file), Limits { bytes: MAX_SAMPLES });
    decoder.set_transformations(Transformations::EXPAND);
    decoder.set_ignore_text_chunk(true);
    decoder.set_ignore_iccp_chunk(true);
    let header = decoder.read_header_info().map_err(damaged)?;
    let [height, width] = [header.height, header.width].map(|size| size as usize);
    checked_samples([1, height, width, request.channels.max(header.color_type.samples())])?;

    let mut reader = decoder.read_info().map_err(damaged)?;
    let (colours, depth) = reader.output_color_type();
    let (stored, is_deep) = (colours.samples(), depth == BitDepth::Sixteen);
    let channels = match (request.channels, reader.info().color_type) {
        (0, ColorType::Indexed) => stored,
        (0, own) => own.samples(),
        (wanted, _) => wanted,
    };
    let count = checked_samples([1, height, width, stored.max(channels)])?;
    let mut bytes = filled(0, (height * width * stored) << usize::from(is_deep))?;
    reader.next_frame(&mut bytes).map_err(damaged)?;

    let dims = [1, height, width, channels];
    if stored == channels && !is_deep && !request.is_deep {
        return Ok(Image { dims, samples: Samples::Narrow(bytes) });
    }
    let (grey, opaque) = (Grey::of(reader.info(), is_deep), if is_deep { u16::MAX } else { 255 });
    let sample = |place: usize| match is_deep {
        true => u16::from_be_bytes([bytes[2 * place], bytes[2 * place + 1]]),
        false => bytes[place].into(),
    };
    let mut samples = Vec::with_capacity(count);
    for first in (0..height * width).map(|pixel| pixel * stored) {
        let rgb = [0, 1, 2].map(|channel| sample(first + if stored < 3 { 0 } else { channel }));
        if channels < 3 {
            samples.push(grey.level(rgb))
        } else {
            samples.extend(rgb)
        }
        if channels % 2 == 0 {
            samples.push(if stored % 2 == 0 { sample(first + stored - 1) } else { opaque });
        }
    }
    let samples = match (is_deep, request.is_deep) {
        (true, true) => Samples::Deep(samples),
        (false, true) => Samples::Deep(samples.into_iter().map(|level| level * 257).collect()),
        (true, false) => Samples::Narrow(samples.iter().map(|level| (level >> 8) as u8).collect()),
        (false, false) => Samples::Narrow(samples.iter().map(|&level| level as u8).collect()),
    };
    Ok(Image { dims, samples })
}

/// Turns a colour to grey. Where the file states a gamma, that is done in linear light.
struct Grey {
    /// Each level in linear light, and the way back.
    tables: Option<[Vec<u16>; 2]>,
    is_deep: bool,
}

impl Grey {
    fn of(info: &Info, is_deep: bool) -> Self {
        const SRGB: f64 = 0.45455;
        let stated = info.gama_chunk.map(|gamma| f64::from(gamma.into_scaled()) / 1e5);
        let gamma = info.srgb.map(|_| SRGB).or(stated);
        let most = if is_deep { u16::MAX } else { 255 };
        let table = |power: f64| {
            let top = f64::from(most);
            (0..=most)
                .map(|level| (top * (f64::from(level) / top).powf(power)).round() as u16)
                .collect()
        };
        let gamma = gamma.filter(|gamma| *gamma > 0.0 && (gamma - 1.0).abs() > 0.05);
        Self { tables: gamma.map(|gamma| [table(gamma.recip()), table(gamma)]), is_deep }
    }

    fn level(&self, rgb: [u16; 3]) -> u16 {
        /// 0.299, 0.587 and 0.114, in 15 bits.
        const WEIGHTS: [u32; 3] = [9797, 19234, 3737];
        let mixed = |rgb: [u16; 3], rounds: bool| {
            let sum: u32 =
                rgb.iter().zip(WEIGHTS).map(|(&own, weight)| u32::from(own) * weight).sum();
            ((sum + (u32::from(rounds) << 14)) >> 15) as u16
        };
        match &self.tables {
            _ if rgb == [rgb[0]; 3] => rgb[0],
            Some([linear, back]) => {
                back[usize::from(mixed(rgb.map(|level| linear[usize::from(level)]), true))]
            }
            None => mixed(rgb, self.is_deep),
        }
    }
}

/// The PNG file of an image of one frame.
pub fn encode(image: &Image) -> Result<Vec<u8>> {
    use ColorType::{Grayscale, GrayscaleAlpha, Rgb, Rgba};
    let [_, height, width, channels] = image.dims;
    checked_samples(image.dims)?;
    let colours = [Grayscale, GrayscaleAlpha, Rgb, Rgba].get(channels - 1).copied();
    let (depth, bytes) = match &image.samples {
        Samples::Narrow(samples) => (BitDepth::Eight, samples),
        Samples::Deep(samples) => {
            (BitDepth::Sixteen, &samples.iter().flat_map(|level| level.to_be_bytes()).collect())
        }
    };
    let mut file = Vec::new();
    let mut encoder = Encoder::new(&mut file, width as u32, height as u32);
    encoder.set_color(colours.ok_or_else(|| error!(Unsupported, "a PNG has 1 to 4 channels"))?);
    encoder.set_depth(depth);
    let written = encoder.write_header().and_then(|mut writer| {
        writer.write_image_data(bytes)?;
        writer.finish()
    });
    written.map(|()| file).map_err(|error| error!(Unsupported, "no PNG holds the image: {error}"))
}
