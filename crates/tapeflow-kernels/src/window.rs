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
    /// The cells from the first tap to the last.
    pub(crate) fn reach(&self) -> usize {
        (self.taps - 1) * self.dilation + 1
    }

    /// The cells from the first that any of `stops` reads to the last.
    pub(crate) fn cells_under(&self, stops: Range<usize>) -> Range<usize> {
        let cell = |padded: usize| padded.saturating_sub(self.padding).min(self.input);
        cell(stops.start * self.stride)..cell((stops.end - 1) * self.stride + self.reach())
    }

    /// The stops from the first that may read any of `cells` to the last.
    pub(crate) fn stops_over(&self, cells: Range<usize>) -> Range<usize> {
        let before = (cells.start + self.padding + 1).saturating_sub(self.reach());
        let stop = |padded: usize| padded.div_ceil(self.stride).min(self.output);
        stop(before)..stop(cells.end + self.padding)
    }

    /// The slide of only these `stops` over only these `cells`, if the first stop does not start
    /// after the first cell.
    pub(crate) fn part(&self, stops: Range<usize>, cells: Range<usize>) -> Option<Self> {
        let padding = (self.padding + cells.start).checked_sub(stops.start * self.stride)?;
        Some(Self { input: cells.len(), output: stops.len(), padding, ..*self })
    }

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

    /// Calls `visit(index, patch)` for each of `stops`, which are numbered through the whole batch.
    /// `index` counts from the first of them.
    #[inline(always)]
    pub(crate) fn for_patches(
        &self,
        stops: Range<usize>,
        grain: Grain,
        mut visit: impl FnMut(usize, Patch),
    ) {
        self.for_stretches(
            stops,
            grain,
            #[inline(always)]
            |indices, first| {
                for (i, index) in indices.enumerate() {
                    visit(index, Patch { start: first.start + i * self.step(), ..first });
                }
            },
        );
    }

    /// As [`for_patches`](Self::for_patches), with one call for neighbours whose patches differ
    /// only by a [`step`](Self::step). It is given their indices, and the first patch.
    #[inline(always)]
    pub(crate) fn for_stretches(
        &self,
        stops: Range<usize>,
        grain: Grain,
        mut visit: impl FnMut(Range<usize>, Patch),
    ) {
        let (mut index, mut runs) = (0, Runs::new());
        while index < stops.len() {
            let (start, count, run_len) =
                self.stretch(stops.start + index..stops.end, grain, &mut runs);
            visit(index..index + count, Patch { runs: &runs, run_len, start });
            index += count;
        }
    }

    /// The elements from one patch of a row to the next.
    #[inline(always)]
    pub(crate) fn step(&self) -> usize {
        self.across.stride * self.channels
    }

    /// Describes in `runs` the patch at the first of `stops`. Gives where it starts, how many stops
    /// of its row have one like it, and the taps in a run.
    fn stretch(&self, stops: Range<usize>, grain: Grain, runs: &mut Runs) -> (usize, usize, usize) {
        let Self { down, across, channels, .. } = *self;
        let (line, x) = (stops.start / across.output, stops.start % across.output);
        let (image, y) = (line / down.output, line % down.output);
        let ((rows, top), (cols, left)) = (down.taps_inside(y), across.taps_inside(x));
        let count = match cols.len() == across.taps {
            true => (across.input - left - across.reach()) / across.stride + 1,
            false => 1,
        };
        let run_len =
            if grain == Grain::Rows && across.dilation == 1 { cols.len().max(1) } else { 1 };
        runs.clear();
        for (i, row) in rows.enumerate() {
            let mut col = cols.start;
            while col < cols.end {
                let cell = i * down.dilation * across.input + (col - cols.start) * across.dilation;
                runs.push((row * across.taps + col, cell * channels));
                col += run_len;
            }
        }
        let start = ((image * down.input + top) * across.input + left) * channels;
        (start, count.min(across.output - x).min(stops.len()), run_len)
    }
}

/// How a [`Patch`] gives its taps.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Grain {
    /// One at a time.
    Taps,
    /// Together, where they are neighbours in the input.
    Rows,
}

/// For each run, the number of its first tap within the window, and its offset in the input.
type Runs = smallvec::SmallVec<[(usize, usize); 16]>;

/// The taps of the window that fall inside the input at one stop.
#[derive(Clone, Copy)]
pub(crate) struct Patch<'a> {
    runs: &'a [(usize, usize)],
    /// The taps in each run.
    pub(crate) run_len: usize,
    start: usize,
}

impl Patch<'_> {
    /// How many they are.
    #[inline(always)]
    pub(crate) fn taps(&self) -> usize {
        self.runs.len() * self.run_len
    }

    /// For each run in row-major order, the number of its first tap within the window, and the
    /// position of its first channel in the input.
    #[inline(always)]
    pub(crate) fn runs(&self) -> impl DoubleEndedIterator<Item = (usize, usize)> {
        let start = self.start;
        self.runs.iter().map(move |&(tap, offset)| (tap, start + offset))
    }
}
