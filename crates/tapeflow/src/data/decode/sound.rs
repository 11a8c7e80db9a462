//! Sound from its files.

use tapeflow_formats::wav::{self, Sound};

use super::check_one_file;
use crate::engine::error::error;
use crate::engine::op::Routine;
use crate::files::from_file;
use crate::{DType, IntoTensor, Tensor, TensorSpec, constant};

/// The samples of a WAV file, as `f32` from -1 to 1 of shape `[moments, channels]`, and the `i32`
/// number of moments in a second. `file` is a scalar string.
#[track_caller]
pub fn decode_wav(file: impl IntoTensor) -> [Tensor; 2] {
    let both = decoding([None; 2]).apply_many(file.into_tensor());
    Tensor::all_or_failed(
        [DType::F32, DType::I32],
        both.map(|both| [0, 1].map(|i| both[i].clone())),
    )
}

/// Where a number of moments is `wanted`, the sound is cut or followed by silence. Where more
/// channels are, the last is repeated.
pub(crate) fn decoding(wanted: [Option<usize>; 2]) -> Routine {
    let rule = move |x: &[Tensor]| {
        let samples = TensorSpec::of(DType::F32, wanted.into_iter().collect());
        check_one_file(&x[0]).map(|()| vec![samples, TensorSpec::new(DType::I32, [])])
    };
    let kernel = move |x: &[Tensor]| {
        let Sound { samples, channels, rate } = wav::decode(x[0].string()?).map_err(from_file)?;
        let rate =
            i32::try_from(rate).map_err(|_| error!(Damaged, "no WAV has a rate of {rate}"))?;
        let dims = [wanted[0].unwrap_or(samples.len() / channels), wanted[1].unwrap_or(channels)];
        let spec = TensorSpec::new(DType::F32, dims);
        let mut out = spec.shape.check_limits().and_then(|()| Tensor::zeroed(&spec))?;
        let moments = out.values_mut::<f32>()?.chunks_mut(dims[1].max(1));
        for (out, moment) in moments.zip(samples.chunks_exact(channels)) {
            out.iter_mut().enumerate().for_each(|(i, out)| *out = moment[i.min(channels - 1)]);
        }
        Ok(vec![out, constant(rate)])
    };
    let [moments, channels] = wanted.map(|size| size.map_or(-1, |size| size as i64));
    Routine::new("DecodeWav", rule, kernel)
        .attr("desired_samples", moments)
        .attr("desired_channels", channels)
}
