//! Images from their files, and back. The codecs need the feature `images`.

use tapeflow_formats::image::{self, Format, Image, JpegSettings, Request, Samples};

use super::check_one_file;
use crate::engine::error::{ensure, error};
use crate::engine::op::{Routine, compose};
use crate::files::from_file;
use crate::{DType, IntoTensor, Result, Tensor, TensorSpec};

/// The pixels of a JPEG, PNG, GIF or BMP file, as `u8` of shape `[height, width, channels]`. They
/// are exactly TensorFlow's.
///
/// `file` is a scalar string. `channels` is 1 for grey, 3 for colour, 4 for colour with opacity, or
/// 0 for what the file has. Of an animation it gives the first frame. A damaged file is an error, and
/// so is one of more than 2²⁹ samples.
///
/// ```
/// use tapeflow::{self as tf, io};
///
/// let file = io::encode_png(tf::fill([2, 5, 1], 200u8));
/// let image = io::decode_image(file, 3);
/// assert_eq!((image.dims()?, image.as_slice::<u8>()?[29]), (&[2, 5, 3][..], 200));
/// # Ok::<(), tf::Error>(())
/// ```
#[track_caller]
pub fn decode_image(file: impl IntoTensor, channels: usize) -> Tensor {
    let image = compose("DecodeImage", [file.into_tensor()], |[file]| {
        let routine = decoding("DecodeImage", Request { channels, ..Request::default() }, false)?;
        Ok(routine.attr("channels", channels).attr("expand_animations", false).apply(file))
    });
    Tensor::or_failed(DType::U8, image.check().map(|()| image))
}

/// An op that takes a file, and perhaps a window of a JPEG. It gives an axis of frames if it
/// `is_animated`, and otherwise refuses a file of which the `request` reads several.
pub(crate) fn decoding(op: &'static str, request: Request, is_animated: bool) -> Result<Routine> {
    let channels = request.channels;
    ensure!(channels <= 4, InvalidArgument, "an image has at most 4 channels, not {channels}");
    let first_axis = usize::from(!is_animated);
    let rule = move |x: &[Tensor]| {
        let sizes = [None, None, None, (channels > 0).then_some(channels)];
        let dtype = if request.is_deep { DType::U16 } else { DType::U8 };
        let shape = sizes.into_iter().skip(first_axis).collect();
        check_one_file(&x[0]).map(|()| vec![TensorSpec::of(dtype, shape)])
    };
    Ok(Routine::new(op, rule, move |x| {
        let request =
            Request { window: x.get(1).map(|own| window(&x[0], own)).transpose()?, ..request };
        let Image { dims, samples } = image::decode(x[0].string()?, request).map_err(from_file)?;
        ensure!(
            is_animated || dims[0] == 1,
            Unsupported,
            "the GIF has {} frames, not one",
            dims[0]
        );
        let dims = &dims[first_axis..];
        Ok(vec![match samples {
            Samples::Deep(samples) => Tensor::from_vec(samples, dims)?,
            Samples::Narrow(samples) if request.is_deep => Tensor::from_vec(
                samples.into_iter().map(|own| u16::from(own) << 8).collect(),
                dims,
            )?,
            Samples::Narrow(samples) => Tensor::from_vec(samples, dims)?,
        }])
    }))
}

fn window(file: &Tensor, window: &Tensor) -> Result<[usize; 4]> {
    ensure!(is_of_format(file, Format::Jpeg)?, Damaged, "the image is no JPEG");
    let sizes = window.indices(usize::MAX)?.try_into();
    sizes.map_err(|_| error!(Shape, "a window is its top, its left, its height and its width"))
}

pub(crate) fn is_of_format(file: &Tensor, format: Format) -> Result<bool> {
    Ok(Format::of(file.string()?).is_ok_and(|own| own == format))
}

/// The PNG file of an image of `u8` or `u16`, `[height, width, channels]`, as a string. A batch
/// gives a string for each image.
#[track_caller]
pub fn encode_png(images: impl IntoTensor) -> Tensor {
    let rule = |x: &[Tensor]| {
        x[0].dtype().require(|dtype| matches!(dtype, DType::U8 | DType::U16))?;
        let leading = x[0].rank()?.checked_sub(3);
        ensure!(leading.is_some(), Shape, "expected an image of [height, width, channels]");
        let shape = x[0].shape()?.iter().take(leading.unwrap_or(0)).collect();
        Ok(vec![TensorSpec::of(DType::String, shape)])
    };
    let kernel = |x: &[Tensor]| {
        let (batch, &[height, width, channels]) = x[0].dims()?.split_last_chunk().expect("checked");
        let file = |index: usize| {
            let own = index * height * width * channels..(index + 1) * height * width * channels;
            let samples = match x[0].dtype() {
                DType::U8 => Samples::Narrow(x[0].values()?[own].to_vec()),
                _ => Samples::Deep(x[0].values()?[own].to_vec()),
            };
            let file = image::encode_png(&Image { dims: [1, height, width, channels], samples });
            file.map(Box::<[u8]>::from).map_err(from_file)
        };
        let files = (0..batch.iter().product()).map(file).collect::<Result<_>>()?;
        Ok(vec![Tensor::from_vec(files, batch)?])
    };
    let images = images.into_tensor();
    Routine::new("EncodePng", rule, kernel).attr("T", images.dtype()).apply(images)
}

/// What TensorFlow writes a JPEG with, unless it is told otherwise.
pub(crate) const USUAL_JPEG: JpegSettings = JpegSettings {
    quality: 95,
    is_progressive: false,
    is_optimized: false,
    halves_colours: true,
    density: (1, 300, 300),
};

/// The JPEG file of an image of `u8`, `[height, width, channels]`, as a scalar string. `quality` is
/// from 0 to 100.
#[track_caller]
pub fn encode_jpeg(image: impl IntoTensor, quality: impl IntoTensor) -> Tensor {
    let kernel = |x: &[Tensor]| jpeg_of(&x[0], USUAL_JPEG, x[1].scalar::<i32>()?.into());
    let quality = crate::engine::tensor::like(quality, DType::I32);
    Routine::new("EncodeJpegVariableQuality", jpeg_rule, kernel)
        .apply([image.into_tensor(), quality])
}

pub(crate) fn jpeg_rule(x: &[Tensor]) -> Result<Vec<TensorSpec>> {
    TensorSpec::new(DType::U8, [-1, -1, -1]).check_fit(x[0].spec()?, "the image")?;
    Ok(vec![TensorSpec::new(DType::String, [])])
}

pub(crate) fn jpeg_of(image: &Tensor, settings: JpegSettings, quality: i64) -> Result<Vec<Tensor>> {
    ensure!((0..=100).contains(&quality), InvalidArgument, "a quality is from 0 to 100");
    let (dims, settings) = (image.dims()?, JpegSettings { quality: quality as u8, ..settings });
    let file = image::encode_jpeg(image.values()?, [dims[0], dims[1], dims[2]], settings);
    Ok(vec![Tensor::of_string(&file.map_err(from_file)?)])
}
