//! Sound as frequencies over time.

use std::f64::consts::{LN_10, TAU};

use super::layout::{Layout, move_axis};
use crate::engine::error::ensure;
use crate::engine::ops::cast::cast_if_needed;
use crate::engine::ops::create::iota;
use crate::keras::builder::{Builder, Class, giving};
use crate::keras::unit::Apply;
use crate::nn::{self, Padding};
use crate::{
    DType, PadMode, Result, Tensor, Variable, abs, atan2, cast, concat, expand_dims, gather,
};
use crate::{
    linalg, log, matmul, maximum, pad, pad_with, pow, reduce_max, reshape, s, signal, sqrt,
};
use crate::{square, transpose};

pub(super) const CLASSES: &[Class] = &[
    Class::new(
        "MelSpectrogram",
        "fft_length sequence_stride sequence_length window sampling_rate num_mel_bins min_freq \
         max_freq power_to_db top_db mag_exp min_power ref_power",
        mel,
    ),
    Class::new(
        "STFTSpectrogram",
        "mode frame_length frame_step fft_length window periodic scaling padding expand_dims \
         data_format",
        stft,
    ),
];

/// The most entries of a matrix of mel filters.
const MAX_FILTERS: usize = 1 << 26;

/// The triangular filters from `bins` frequencies up to `nyquist`, to `count` bands in `range`.
fn mel_filters(bins: usize, count: usize, nyquist: f64, range: [f64; 2]) -> Tensor {
    let mel = |hertz: f64| 1127.0 * (hertz / 700.0).ln_1p();
    let [low, high] = range.map(mel);
    let step = (high - low) / (count + 1) as f64;
    let weight = |cell: usize| {
        let (bin, band) = (cell / count, cell % count);
        let centre = low + step * (band + 1) as f64;
        let distance = (mel(nyquist * bin as f64 / (bins - 1) as f64) - centre).abs() / step;
        if bin == 0 { 0.0 } else { (1.0 - distance).max(0.0) }
    };
    reshape((0..bins * count).map(weight).collect::<Vec<_>>(), [bins, count])
}

fn mel(builder: &mut Builder) -> Result<Apply> {
    let (options, dtype) = (&builder.options, builder.dtype.computed_as());
    let (size, stride) = (options.size("fft_length")?, options.size("sequence_stride")?);
    let (length, count) = (options.or("sequence_length", size)?, options.size("num_mel_bins")?);
    ensure!((1..=size).contains(&length), InvalidArgument, "a frame is longer than its transform");
    ensure!(size * count <= MAX_FILTERS, TooLarge, "there are too many mel filters");
    let depth = options.choice("window", &[("none", 0.0), ("hann", 0.5), ("hamming", 0.46)])?;
    let before = (size - length) / 2;
    let taper = |at: usize| match at.checked_sub(before).filter(|&at| at < length) {
        Some(at) => 1.0 - depth - depth * (TAU * at as f64 / length as f64).cos(),
        None => 0.0,
    };
    let window = cast((0..size).map(taper).collect::<Vec<_>>(), dtype);
    let nyquist = options.get::<f64>("sampling_rate")? / 2.0;
    let range = [options.get("min_freq")?, options.or("max_freq", nyquist)?];
    let filters = cast(mel_filters(size / 2 + 1, count, nyquist, range), dtype);
    let (exponent, in_decibels) = (options.get::<f64>("mag_exp")?, options.flag("power_to_db")?);
    let (floor, span) = (options.get::<f64>("min_power")?, options.get::<f64>("top_db")?);
    let reference = options.get::<f64>("ref_power")?.abs().max(floor);
    giving(move |call| {
        let x = cast_if_needed(call.input()?, dtype);
        let mut margins = vec![[0; 2]; x.rank()?.max(1) - 1];
        margins.push([size / 2; 2]);
        let x = pad_with(x, margins, PadMode::Reflect);
        let frames = (x.dim(-1) - size).over(stride) + 1;
        let starts = expand_dims(cast_if_needed(iota(&frames), DType::I64) * stride, 1);
        let frames = gather(x, starts + crate::range(0i64, size as i64, 1), -1) * &window;
        let power = matmul(pow(abs(signal::rfft(frames, [size])), exponent), &filters);
        let level = || {
            let level = log(maximum(&power, floor) / reference) * (10.0 / LN_10);
            maximum(&level, reduce_max(&level, ..) - span)
        };
        Ok(linalg::matrix_transpose(if in_decibels { level() } else { power.clone() }))
    })
}

/// The transform is a convolution, whose kernels are weights.
fn stft(builder: &mut Builder) -> Result<Apply> {
    let options = builder.options.clone();
    let modes =
        ["log", "magnitude", "psd", "real", "imag", "angle", "stft"].map(|mode| (mode, mode));
    let (mode, length) = (options.choice("mode", &modes)?, options.size("frame_length")?);
    let stride = options.or("frame_step", length / 2)?;
    let dims = [length, 1, options.or("fft_length", length.next_power_of_two())? / 2 + 1];
    let mut kernel =
        |name, unless| (mode != unless).then(|| builder.weight(name, &dims)).transpose();
    let kernels: Vec<Variable> =
        kernel("real_kernel", "imag")?.into_iter().chain(kernel("imag_kernel", "real")?).collect();
    let padding =
        options.choice("padding", &[("valid", Padding::Valid), ("same", Padding::Same)])?;
    let (layout, keeps_channels) = (Layout::of(&options)?, options.flag("expand_dims")?);
    giving(move |call| {
        let x = move_axis(layout.to_last(call.floats()?)?, -1, 1)?;
        let tracks = reshape(&x, [x.dim(0) * x.dim(1), x.dim(2), 1.into()]);
        let parts: Vec<_> =
            kernels.iter().map(|own| nn::conv1d(&tracks, own, stride, padding)).collect();
        let power = || square(&parts[0]) + square(&parts[1]);
        let magnitude = || sqrt(maximum(power(), 1e-7));
        let bands = match mode {
            "real" | "imag" | "stft" => concat(&parts, -1),
            "angle" => atan2(&parts[1], &parts[0]),
            "psd" => power() + pad(power().slice(s![..., 1..-1]), [[0, 0], [0, 0], [1, 1]]),
            "magnitude" => magnitude(),
            _ => log(maximum(magnitude(), 1e-7)),
        };
        let (steps, count) = (bands.dim(1), bands.dim(2));
        let bands = reshape(bands, [x.dim(0), x.dim(1), steps.clone(), count.clone()]);
        layout.back(match keeps_channels {
            true => transpose(bands, [0, 2, 3, 1]),
            false => reshape(transpose(bands, [0, 2, 1, 3]), [x.dim(0), steps, x.dim(1) * count]),
        })
    })
}
