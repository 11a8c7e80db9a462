//! Images from their files, and back.

use tapeflow_formats::image::{Format, JpegSettings, Request, jpeg_dims};

use super::super::call::Call;
use super::super::surprise::ANIMATED;
use super::entry::table;
use crate::data::decode::check_one_file;
use crate::data::decode::images::*;
use crate::engine::ops::require::{require, require_shape};
use crate::files::from_file;
use crate::image::convert_image_dtype;
use crate::strings::{Unit, substr};
use crate::{DType, Result, Tensor, TensorSpec, cast, constant, not_equal};

// As in TensorFlow, an op for one format reads the others too.
table! {
    OPS;
    DecodeImage -> image: |c| any_image(c)?;
    DecodeJpeg | DecodePng | DecodeBmp -> image: |c| decoded(c, request(c)?, false)?;
    DecodeGif -> image: |c| decoded(c, Request { channels: 3, ..request(c)? }, true)?;
    DecodeAndCropJpeg -> image: |c| {
        c.describe(decoding(c.op, request(c)?, false)?)?.apply(c.inputs::<2>())
    };
    ExtractJpegShape -> image_shape: |c| {
        let rule = |x: &[Tensor]| check_one_file(&x[0]).map(|()| vec![TensorSpec::new(DType::I64, [3])]);
        let kernel = |x: &[Tensor]| Ok(vec![constant(jpeg_dims(x[0].string()?).map_err(from_file)?)]);
        let shape = c.routine(rule, kernel)?.attr("output_type", DType::I64).apply(c.input(0));
        cast(shape, c.attr_or("output_type", DType::I32)?)
    };

    EncodePng -> contents: |c| c.unary(encode_png);
    EncodeJpegVariableQuality -> contents: |c| c.binary(encode_jpeg);
    EncodeJpeg -> contents: |c| jpeg(c)?;
}

fn request(c: &Call) -> Result<Request> {
    let shrinking = match c.attr_or::<i64>("ratio", 1)? {
        ratio @ (1 | 2 | 4 | 8) => ratio as u32,
        other => return Err(c.refuse("ratio", other)),
    };
    Ok(Request {
        channels: c.attr_or("channels", 0usize)?,
        is_deep: c.attr_or::<DType>("dtype", DType::U8)? == DType::U16,
        has_all_frames: c.attr_or("expand_animations", true)?,
        shrinking,
        is_accurate: c.attr_or::<String>("dct_method", "")? == "INTEGER_ACCURATE",
        smooths_colours: c.attr_or("fancy_upscaling", true)?,
        window: None,
    })
}

fn decoded(c: &Call, request: Request, is_animated: bool) -> Result<Tensor> {
    Ok(c.describe(decoding(c.op, request, is_animated)?)?.apply(c.input(0)))
}

/// Its result has an axis of frames only for a GIF. A trace assumes that the file is none.
fn any_image(c: &Call) -> Result<Tensor> {
    let (mut file, request) = (c.input(0), request(c)?);
    let is_animated =
        request.has_all_frames && file.has_value() && is_of_format(&file, Format::Gif)?;
    let is_png =
        |file: &Tensor| crate::equal(substr(file, 0, 4, Unit::Byte), Tensor::of_string(b"\x89PNG"));
    if request.has_all_frames && !is_animated {
        file = require(file.clone(), not_equal(substr(file, 0, 4, Unit::Byte), "GIF8"), ANIMATED);
    }
    if c.attr_or::<DType>("dtype", DType::U8)? != DType::F32 {
        return Ok(c.describe(decoding(c.op, request, is_animated)?)?.apply(file));
    }
    // Only a PNG has more than 8 bits, and the levels of the others are shifted to 16.
    let routine = c.describe(decoding(c.op, Request { is_deep: true, ..request }, is_animated)?)?;
    let levels = routine.attr("dtype", DType::U16).apply(file.clone());
    let of_bytes = cast(&levels, DType::F32) * (1.0 / (255.0 * 256.0));
    Ok(crate::select(is_png(&file), convert_image_dtype(levels, DType::F32), of_bytes))
}

fn jpeg(c: &Call) -> Result<Tensor> {
    let (xmp, format) =
        (super::strings::bytes(c, "xmp_metadata")?, c.attr_or::<String>("format", "")?);
    if !xmp.is_empty() {
        return Err(c.refuse("xmp_metadata", xmp.escape_ascii().to_string()));
    }
    let channels = match &*format {
        "" => c.input(0).dim(-1),
        "grayscale" => 1.into(),
        "rgb" => 3.into(),
        other => return Err(c.refuse("format", other)),
    };
    let image =
        require_shape(c.input(0), &[c.input(0).dim(0), c.input(0).dim(1), channels], "the image")?;
    let density = |name| c.attr_or::<i64>(name, 300).map(|density| density as u16);
    let unit = if c.attr_or::<String>("density_unit", "in")? == "cm" { 2 } else { 1 };
    let settings = JpegSettings {
        is_progressive: c.flag("progressive")?,
        is_optimized: c.flag("optimize_size")?,
        halves_colours: c.attr_or("chroma_downsampling", true)?,
        density: (unit, density("x_density")?, density("y_density")?),
        ..USUAL_JPEG
    };
    let quality = c.attr_or("quality", USUAL_JPEG.quality)?;
    Ok(c.routine(jpeg_rule, move |x| jpeg_of(&x[0], settings, quality))?.apply(image))
}
