//! WAV files. Reading one needs the feature `audio`.

use crate::Result;
use crate::error::error;

/// Sound, as samples from -1 to 1.
pub struct Sound {
    /// Those of the channels for one moment lie side by side.
    pub samples: Vec<f32>,
    /// At least 1.
    pub channels: usize,
    /// The moments in a second.
    pub rate: u32,
}

/// Reads integers of 8 to 32 bits, or floats.
#[cfg(feature = "audio")]
pub fn decode(file: &[u8]) -> Result<Sound> {
    let unreadable = |error| match error {
        hound::Error::Unsupported => error!(Unsupported, "the WAV is compressed; save it as PCM"),
        error => error!(Damaged, "the WAV cannot be read: {error}"),
    };
    let reader = hound::WavReader::new(file).map_err(unreadable)?;
    let spec = reader.spec();
    let unit = 0.5f32.powi(i32::from(spec.bits_per_sample) - 1);
    // Collecting results reserves nothing, so the length in the header claims no memory.
    let samples: hound::Result<_> = match spec.sample_format {
        hound::SampleFormat::Float => reader.into_samples().collect(),
        hound::SampleFormat::Int => {
            reader.into_samples::<i32>().map(|level| Ok(level? as f32 * unit)).collect()
        }
    };
    let samples = samples.map_err(unreadable)?;
    Ok(Sound { samples, channels: spec.channels.into(), rate: spec.sample_rate })
}

/// Says that the feature is off.
#[cfg(not(feature = "audio"))]
pub fn decode(_: &[u8]) -> Result<Sound> {
    Err(crate::error::feature_is_off("audio"))
}

/// Writes integers of 16 bits. The header is the plain one for any number of channels, since
/// TensorFlow reads no other.
pub fn encode(sound: &Sound) -> Result<Vec<u8>> {
    let header = || {
        let len = u32::try_from(sound.samples.len().checked_mul(2)?).ok()?;
        let moment = u16::try_from(sound.channels.checked_mul(2)?).ok().filter(|&len| len > 0)?;
        let per_second = sound.rate.checked_mul(moment.into()).filter(|&len| len > 0)?;
        let words = |words: &[u32]| words.iter().flat_map(|word| word.to_le_bytes()).collect();
        let pair = |low: u16, high: u16| u32::from(low) | u32::from(high) << 16;
        let parts: [Vec<u8>; 6] = [
            b"RIFF".into(),
            words(&[len.checked_add(36)?]),
            b"WAVEfmt ".into(),
            words(&[16, pair(1, moment / 2), sound.rate, per_second, pair(moment, 16)]),
            b"data".into(),
            words(&[len]),
        ];
        Some(parts.concat())
    };
    let unfit = || error!(Unsupported, "no WAV has this rate, these channels and this length");
    let mut file = header().ok_or_else(unfit)?;
    file.extend(sound.samples.iter().flat_map(|x| ((x * 32768.0).round() as i16).to_le_bytes()));
    Ok(file)
}
