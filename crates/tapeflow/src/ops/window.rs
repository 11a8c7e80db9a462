//! How a window slides over images, as convolution and pooling are told it.

use tapeflow_kernels::window::{Slide, Window};

use crate::error::ensure;
use crate::{Result, Shape};

pub(crate) const IMAGES: &str = "images of shape [batch, height, width, channels]";
/// The largest window, stride, dilation or padding. Below this, no position overflows.
const LARGEST: usize = 1 << 24;

/// What a window reads past the edge of an image: zeros in a convolution, and nothing in pooling.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default)]
#[non_exhaustive]
pub enum Padding {
    /// None: the window stays inside.
    #[default]
    Valid,
    /// As much as makes the output `ceil(input / stride)` long, with an odd cell going last.
    Same,
    /// `[[top, bottom], [left, right]]`.
    Explicit([[usize; 2]; 2]),
}

/// Strides, dilations and padding, for height and width.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Sliding {
    pub(crate) strides: [usize; 2],
    pub(crate) dilations: [usize; 2],
    pub(crate) padding: Padding,
}

impl Sliding {
    fn slide(&self, axis: usize, input: usize, taps: usize) -> Result<Slide> {
        let (stride, dilation) = (self.strides[axis], self.dilations[axis]);
        for (name, value) in [("window size", taps), ("stride", stride), ("dilation", dilation)] {
            ensure!(
                (1..=LARGEST).contains(&value),
                InvalidArgument,
                "a {name} of {value} is not in 1..={LARGEST}"
            );
        }
        let reach = (taps - 1) * dilation + 1;
        let [before, after] = match self.padding {
            Padding::Valid => [0, 0],
            Padding::Explicit(paddings) => paddings[axis],
            Padding::Same => {
                let output = input.div_ceil(stride);
                let padding = (output.saturating_sub(1) * stride + reach).saturating_sub(input) / 2;
                return Ok(Slide { input, output, taps, stride, dilation, padding });
            }
        };
        ensure!(before.max(after) <= LARGEST, InvalidArgument, "a padding is at most {LARGEST}");
        let padded = input + before + after;
        ensure!(
            padded + stride >= reach,
            Shape,
            "a window that spans {reach} cells does not fit in {padded}"
        );
        Ok(Slide {
            input,
            output: (padded + stride - reach) / stride,
            taps,
            stride,
            dilation,
            padding: before,
        })
    }

    /// The shape after a window of `taps` has slid over `images` and given `channels` at each stop.
    pub(crate) fn output_shape(
        &self,
        images: &Shape,
        taps: [Option<usize>; 2],
        channels: Option<usize>,
    ) -> Result<Shape> {
        let [batch, height, width, _] = images.of_rank(IMAGES)?;
        let size = |axis: usize, input: Option<usize>| {
            input
                .zip(taps[axis])
                .map(|(input, taps)| Ok(self.slide(axis, input, taps)?.output))
                .transpose()
        };
        Ok([batch, size(0, height)?, size(1, width)?, channels].into_iter().collect())
    }

    /// The kernels' description of a window of `taps` over images of shape `dims`.
    pub(crate) fn window(&self, dims: &[usize], taps: &[usize]) -> Result<Window> {
        let (down, across) = (self.slide(0, dims[1], taps[0])?, self.slide(1, dims[2], taps[1])?);
        Ok(Window { batch: dims[0], down, across, channels: dims[3] })
    }
}
