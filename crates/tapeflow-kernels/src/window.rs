//! The geometry that convolution and pooling share: a window that slides over NHWC images.

use std::ops::Range;

/// How a window slides along one axis.
#[derive(Debug, Clone, Copy)]
pub struct Slide {
    /// The input's size.
    pub input: usize,
    /// The number of places where the window stops.
    pub output: usize,
    /// The number of cells that the window reads.
    pub taps: usize,
    /// The distance between stops.
    pub stride: usize,
    /// The distance between taps.
    pub dilation: usize,
    /// The padding before the input's first cell.
    pub padding: usize,
}

impl Slide {
    /// The taps that fall inside the input at `stop`, and the cell of the first of them.
    #[inline(always)]
    pub(crate) fn taps_inside(&self, stop: usize) -> (Range<usize>, usize) {
        let start = stop * self.stride;
        let taps_before = |edge: usize| match edge.saturating_sub(start) {
            distance if self.dilation == 1 => distance.min(self.taps),
            distance => distance.div_ceil(self.dilation).min(self.taps),
        };
        let (first, end) = (taps_before(self.padding), taps_before(self.padding + self.input));
        (first..end, (start + first * self.dilation).saturating_sub(self.padding))
    }
}

/// A window that slides over a batch of images.
#[derive(Debug, Clone, Copy)]
pub struct Window {
    /// The number of images.
    pub batch: usize,
    /// The slide down an image.
    pub down: Slide,
    /// The slide across an image.
    pub across: Slide,
    /// The input's channels.
    pub channels: usize,
}

impl Window {
    /// Whether at every stop some tap falls inside the input.
    pub fn always_meets_the_input(&self) -> bool {
        let meets =
            |slide: &Slide| (0..slide.output).all(|stop| !slide.taps_inside(stop).0.is_empty());
        meets(&self.down) && meets(&self.across)
    }

    /// Elements in one input image.
    pub(crate) fn image_len(&self) -> usize {
        self.down.input * self.across.input * self.channels
    }

    /// Places where the window stops in one image.
    pub(crate) fn stops(&self) -> usize {
        self.down.output * self.across.output
    }

    /// Elements under the window.
    pub(crate) fn patch_len(&self) -> usize {
        self.down.taps * self.across.taps * self.channels
    }

    /// The window at each of `stops`, which are numbered through the whole batch.
    #[inline(always)]
    pub(crate) fn patches(&self, stops: Range<usize>) -> Patches<'_> {
        let (image, within) = (stops.start / self.stops(), stops.start % self.stops());
        let (y, x) = (within / self.across.output, within % self.across.output);
        Patches { window: self, left: stops.len(), image, y, x }
    }

    /// Calls `visit(tap, position, taps)` for each run of neighbouring taps of `patch`. `tap`
    /// numbers the first within the window, and `position` is that of its first channel in the
    /// input.
    #[inline(always)]
    pub(crate) fn for_runs(&self, patch: &Patch, mut visit: impl FnMut(usize, usize, usize)) {
        if self.across.dilation != 1 {
            return self.for_taps(
                patch,
                #[inline(always)]
                |tap, position| visit(tap, position, 1),
            );
        }
        if !patch.cols.is_empty() {
            let mut position = patch.start;
            for row in patch.rows.clone() {
                visit(row * self.across.taps + patch.cols.start, position, patch.cols.len());
                position += self.row_step();
            }
        }
    }

    /// Calls `visit(tap, position)` for each tap of `patch`, in row-major order.
    #[inline(always)]
    pub(crate) fn for_taps(&self, patch: &Patch, mut visit: impl FnMut(usize, usize)) {
        for (i, row) in patch.rows.clone().enumerate() {
            let mut position = patch.start + i * self.row_step();
            for col in patch.cols.clone() {
                visit(row * self.across.taps + col, position);
                position += self.across.dilation * self.channels;
            }
        }
    }

    #[inline(always)]
    fn row_step(&self) -> usize {
        self.down.dilation * self.across.input * self.channels
    }
}

pub(crate) struct Patches<'a> {
    window: &'a Window,
    left: usize,
    image: usize,
    y: usize,
    x: usize,
}

impl Iterator for Patches<'_> {
    type Item = Patch;

    #[inline(always)]
    fn next(&mut self) -> Option<Patch> {
        self.left = self.left.checked_sub(1)?;
        let Window { down, across, channels, .. } = self.window;
        let ((rows, top), (cols, left)) = (down.taps_inside(self.y), across.taps_inside(self.x));
        let corner = (self.image * down.input + top) * across.input + left;
        self.x += 1;
        if self.x == across.output {
            (self.y, self.x) = (self.y + 1, 0);
            if self.y == down.output {
                (self.image, self.y) = (self.image + 1, 0);
            }
        }
        Some(Patch { rows, cols, start: corner * channels })
    }
}

/// The taps of the window that fall inside the input at one stop.
pub(crate) struct Patch {
    rows: Range<usize>,
    cols: Range<usize>,
    /// The position in the input of the first of them.
    start: usize,
}

impl Patch {
    /// How many they are.
    #[inline(always)]
    pub(crate) fn taps(&self) -> usize {
        self.rows.len() * self.cols.len()
    }
}
