//! Convolution and pooling of NHWC images. A *tap* is one cell of the window, and a *stop* is one
//! of the positions that the window takes.

use tapeflow_kernels::reduce::Axis;
use tapeflow_kernels::window::{Slide, Window};

use super::product::Sizes;
use crate::shader::{MAX_STEPS, Shader};
use crate::{Array, Element, Error, Fold, Gpu, Result};

const CONVOLUTION: &str = include_str!("../wgsl/convolution.wgsl");
const CHANNELWISE: &str = include_str!("../wgsl/channelwise.wgsl");
/// The stops that one thread takes for a depthwise filter's gradient.
const RUN: usize = 128;

/// `[stops, taps × channels]` of the images, times the filters.
const OUTPUT: &str = "
fn left_lines(batch: u32, rows: vec4u) -> Places { return stops(rows); }
fn left(rows: Places, term: u32) -> vec4f { return read_images(rows, taps(vec4u(term))); }
fn right_lines(batch: u32, cols: vec4u) -> Places { return plain(cols); }
fn right(cols: Places, term: u32) -> vec4f { return four_on_right(cols.at + term * p.cols); }
";

/// `[taps × channels, stops]` of the images, times the output's gradient.
const FILTERS: &str = "
fn left_lines(batch: u32, rows: vec4u) -> Places { return taps(rows); }
fn left(rows: Places, term: u32) -> vec4f { return read_images(rows, stops(vec4u(term))); }
fn right_lines(batch: u32, cols: vec4u) -> Places { return plain(cols); }
fn right(cols: Places, term: u32) -> vec4f { return four_on_right(cols.at + term * p.cols); }
";

/// `[pixels, taps × features]` of the output's gradient, times the filters with each tap's matrix
/// transposed.
const IMAGES: &str = "
fn left_lines(batch: u32, rows: vec4u) -> Places { return pixels(rows, p.input_y, p.input_x); }
fn left(rows: Places, term: u32) -> vec4f { return read_stops(rows, cells(vec4u(term), p.features)); }
fn right_lines(batch: u32, cols: vec4u) -> Places { return plain(cols * p.features); }
fn right(cols: Places, term: u32) -> vec4f {
    return four_on_right(cols.at + term / p.features * p.channels * p.features + term % p.features);
}";

/// Which of a convolution's three parts is computed. The other two are given, in this order.
#[derive(Clone, Copy)]
pub enum Part {
    /// The gradient of the images.
    Images,
    /// The gradient of the filters.
    Filters,
    /// The result.
    Output,
}

/// The numbers of pixels, taps and stops of a window. Pixels and stops are counted over the whole
/// batch.
fn counts(Window { batch, down, across, .. }: &Window) -> [usize; 3] {
    [
        batch * down.input * across.input,
        down.taps * across.taps,
        batch * down.output * across.output,
    ]
}

impl Gpu {
    /// A convolution with `features` output channels, or one of its gradients, as an implicit
    /// matrix product.
    pub fn convolve(
        &self,
        part: Part,
        [a, b]: &[Array; 2],
        window: &Window,
        features: usize,
    ) -> Result<Array> {
        let ([pixels, taps, stops], channels) = (counts(window), window.channels);
        let (code, operands, [rows, terms, cols], has_adjacent_terms) = match part {
            Part::Images => (IMAGES, [b, a], [pixels, taps * features, channels], [true, true]),
            Part::Filters => (FILTERS, [a, b], [taps * channels, stops, features], [false, false]),
            Part::Output => (OUTPUT, [a, b], [stops, taps * channels, features], [true, false]),
        };
        let shader = self.sliding(CONVOLUTION, window)?.include(code).size("features", features);
        self.product(shader, operands, Sizes { batch: 1, rows, cols, terms, has_adjacent_terms })
    }

    /// A convolution with one filter for each channel, or one of its gradients.
    pub fn depthwise(&self, part: Part, [a, b]: &[Array; 2], window: &Window) -> Result<Array> {
        let [pixels, taps, stops] = counts(window);
        match part {
            Part::Images => self.channelwise("depthwise_images", [a, b], window, pixels),
            Part::Output => self.channelwise("depthwise_output", [a, b], window, stops),
            Part::Filters => {
                let runs = stops.div_ceil(RUN);
                let parts = self.channelwise("depthwise_filters", [a, b], window, runs * taps)?;
                self.fold(Fold::Sum, &parts, Axis::of(&[runs, taps * window.channels], 0))
            }
        }
    }

    /// `values` at the first maximum of each patch of `images`, or at its first NaN.
    pub fn pick_at_max(&self, images: &Array, values: &Array, window: &Window) -> Result<Array> {
        self.channelwise("pick_at_max", [images, values], window, counts(window)[2])
    }

    /// Sends each element of `dy` to the first maximum of its patch of `images`.
    pub fn max_gradient(&self, images: &Array, dy: &Array, window: &Window) -> Result<Array> {
        let [pixels, _, stops] = counts(window);
        let winners = self.channelwise("winner", [images; 2], window, stops)?;
        self.channelwise("send_to_max", [&winners, dy], window, pixels)
    }

    /// The mean of each patch.
    pub fn average(&self, images: &Array, window: &Window) -> Result<Array> {
        self.channelwise("average", [images; 2], window, counts(window)[2])
    }

    /// Shares each element of `dy` equally over its patch.
    pub fn average_gradient(&self, dy: &Array, window: &Window) -> Result<Array> {
        self.channelwise("spread_average", [dy; 2], window, counts(window)[0])
    }

    /// Calls the WGSL `function` for each channel of each of `pixels` output pixels.
    fn channelwise(
        &self,
        function: &str,
        [a, b]: [&Array; 2],
        window: &Window,
        pixels: usize,
    ) -> Result<Array> {
        let [_, taps, stops] = counts(window);
        if taps > MAX_STEPS {
            return Err(Error::NoKernel);
        }
        let out = self.allocate(Element::F32, pixels * window.channels)?;
        self.sliding(CHANNELWISE, window)?
            .define(format_args!(
                "fn element(i: u32) {{ set_out(i, {function}(i / p.channels, i % p.channels)); }}"
            ))
            .size("all_stops", stops)
            .size("runs", stops.div_ceil(RUN))
            .input("a", a)
            .input("b", b)
            .output("out", &out)
            .for_each(out.len)?;
        Ok(out)
    }

    fn sliding(&self, code: &'static str, window: &Window) -> Result<Shader<'_>> {
        let mut shader = self.shader(code).size("channels", window.channels);
        for (axis, slide) in [('y', window.down), ('x', window.across)] {
            let Slide { input, output, taps, stride, dilation, padding } = slide;
            // Positions wrap around where they are negative, and must not wrap back into the image.
            if input + output * stride + taps * dilation + padding > i32::MAX as usize {
                return Err(Error::NoKernel);
            }
            let names = ["input", "stops", "taps", "stride", "dilation", "padding"];
            for (name, value) in names.iter().zip([input, output, taps, stride, dilation, padding])
            {
                shader = shader.size(format_args!("{name}_{axis}"), value);
            }
        }
        Ok(shader)
    }
}
