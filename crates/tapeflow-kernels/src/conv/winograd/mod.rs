//! Winograd's F(2×2, 3×3), which gives a 2×2 tile of a 3×3 convolution in 16 products, not 36.
//!
//! The 4×4 pixels under a tile and the 3×3 taps are each transformed into 16 *planes*. A plane of
//! pixels times a plane of taps is a matrix product over the channels, and the 16 products are
//! transformed into the tile. The transforms only add and halve, so they cost little accuracy; the
//! larger tiles of the same family cost much more.

mod filters;
mod gradient;
mod transform;

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::buffer::{Buffer, Memo, Result};
use crate::epilogue::Finish;
use crate::gemm::{tasks_for, threads_for};
use crate::parallel::{Rows, runs, try_in_tasks};
use crate::reduce::all_finite;
use crate::simd::on_widest;
use crate::window::{Slide, Window};
use filters::Filters;
use transform::{PLANES, Planes, Runs, Square, transform};

/// The channels must fill the widest vector.
const MIN_CHANNELS: usize = 16;
/// Fewer tiles do not repay transforming the filters.
const MIN_TILES: usize = 24;

/// One side of a convolution: its images, or its output.
#[derive(Debug, Clone, Copy)]
struct Images {
    sizes: [usize; 2],
    channels: usize,
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Tiling {
    batch: usize,
    input: Images,
    output: Images,
    padding: [usize; 2],
    is_transposed: bool,
}

impl Tiling {
    /// `None` where the method does not apply, or would not pay.
    pub(super) fn of(window: &Window, features: usize) -> Option<Self> {
        let Window { batch, down, across, channels } = *window;
        let fits = |s: Slide| (s.taps, s.stride, s.dilation) == (3, 1, 1) && s.padding <= 2;
        let tiling = Self {
            batch,
            input: Images { sizes: [down.input, across.input], channels },
            output: Images { sizes: [down.output, across.output], channels: features },
            padding: [down.padding, across.padding],
            is_transposed: false,
        };
        let pays = channels.min(features) >= MIN_CHANNELS
            && down.output.min(across.output) >= 4
            && tiling.count() >= MIN_TILES
            && window.image_len() > 0;
        (fits(down) && fits(across) && pays).then_some(tiling)
    }

    /// The convolution from the output back to the images, by the same filters turned about.
    pub(super) fn transposed(self) -> Self {
        let padding = self.padding.map(|padding| 2 - padding);
        Self { input: self.output, output: self.input, padding, is_transposed: true, ..self }
    }

    /// Convolves, and tells whether the whole result was finite before `finish` changed it.
    pub(super) fn convolve(
        &self,
        images: &[f32],
        filters: (&[f32], Option<&Memo>),
        out: &mut [f32],
        finish: Finish<f32>,
    ) -> Result<bool> {
        let sides = [self.input.channels, self.output.channels];
        let filters = Filters::new(filters, sides, self.is_transposed)?;
        let [down, across] = self.tiles();
        let (bands, is_finite) = (Bands { tiling: self, first: 0, out }, AtomicBool::new(true));
        try_in_tasks(bands, self.batch * down, self.tasks(), &|bands, Bands { out, .. }| {
            let tiles = bands.start * across..bands.end * across;
            let (first, mut finished) = (self.band_start(bands.start), 0);
            self.for_groups(tiles, |tiles, mut pixels, mut products| {
                self.read::<4>(images, self.input, self.padding, tiles.clone(), &mut pixels);
                filters.multiply(&pixels, &mut products);
                let complete = self.band_start(tiles.end / across) - first;
                self.write(&products, tiles, first, out);
                let run = &mut out[finished..complete];
                if !all_finite(run) {
                    is_finite.store(false, Relaxed);
                }
                finish(first + finished, run);
                finished = complete;
                Ok(())
            })
        })?;
        Ok(is_finite.into_inner())
    }

    /// The tiles down and across one output image.
    fn tiles(&self) -> [usize; 2] {
        self.output.sizes.map(|size| size.div_ceil(2))
    }

    /// The tiles in the batch.
    fn count(&self) -> usize {
        self.batch * self.tiles().iter().product::<usize>()
    }

    fn tasks(&self) -> usize {
        let tiles = self.count();
        let work = tiles.saturating_mul(PLANES * self.input.channels * self.output.channels);
        let threads = threads_for(work).min(tiles);
        if tiles < 4 * tasks_for(threads) * self.group_len() { threads } else { tasks_for(threads) }
    }

    /// The most tiles that are transformed at once: so few that they stay in the cache beside the
    /// filters, or else enough to repay fetching those.
    fn group_len(&self) -> usize {
        if self.input.channels * self.output.channels <= 64 * 64 { 96 } else { 216 }
    }

    /// Calls `body` on runs of `tiles`, with planes for their input and output channels.
    fn for_groups(
        &self,
        tiles: Range<usize>,
        mut body: impl FnMut(Range<usize>, Planes, Planes) -> Result,
    ) -> Result {
        let most = tiles.len().div_ceil(tiles.len().div_ceil(self.group_len())).next_multiple_of(6);
        let lens = |count: usize| [self.input, self.output].map(|side| count * side.channels);
        let [first_len, second_len] = lens(most).map(Planes::len);
        let mut buffer = Buffer::of::<f32>(first_len + second_len)?;
        let (first, second) = buffer.typed().split_at_mut(first_len);
        runs(tiles.len(), most).try_for_each(|run| {
            let [input, output] = lens(run.len());
            let run = tiles.start + run.start..tiles.start + run.end;
            body(run, Planes::new(first, input), Planes::new(second, output))
        })
    }

    /// Calls `visit(row, square)` with the square of `N` pixels of `images` at each of `tiles`.
    #[inline(always)]
    fn for_squares<const N: usize>(
        &self,
        images: Images,
        [top, left]: [usize; 2],
        tiles: Range<usize>,
        mut visit: impl FnMut(usize, Square),
    ) {
        let ([down, across], [height, width]) = (self.tiles(), images.sizes);
        let (band, mut x) = (tiles.start / across, tiles.start % across);
        let (mut image, mut y) = (band / down, band % down);
        let steps = [width * images.channels, images.channels];
        // A bit for each of `N` cells that is inside, where the first is `before` cells early.
        let inside = |cell: usize, before: usize, size: usize| {
            let bit = |i: usize| u8::from((cell + i).wrapping_sub(before) < size) << i;
            (0..N).map(bit).sum()
        };
        for row in 0..tiles.len() {
            let corner = (image * height + 2 * y) * steps[0] + 2 * x * steps[1];
            let corner = corner.wrapping_sub(top * steps[0] + left * steps[1]);
            let inside = [inside(2 * y, top, height), inside(2 * x, left, width)];
            visit(row, Square { corner, steps, inside });
            (x, y) = if x + 1 < across { (x + 1, y) } else { (0, y + 1) };
            (y, image) = if y < down { (y, image) } else { (0, image + 1) };
        }
    }

    /// Transforms the square of `N` pixels at each of `tiles` into a row of each plane.
    fn read<const N: usize>(
        &self,
        values: &[f32],
        images: Images,
        padding: [usize; 2],
        tiles: Range<usize>,
        planes: &mut Planes,
    ) {
        let len = images.channels;
        on_widest!(isa => self.for_squares::<N>(
            images,
            padding,
            tiles,
            #[inline(always)]
            |row, square| {
                let pixels = Runs { data: values, square };
                transform::<_, N, 4>(isa, len, &pixels, &mut planes.runs_mut(row * len));
            },
        ));
    }

    /// Transforms each row of the planes into its tile. `out` starts at element number `first`.
    fn write(&self, planes: &Planes, tiles: Range<usize>, first: usize, out: &mut [f32]) {
        let len = self.output.channels;
        on_widest!(isa => self.for_squares::<2>(
            self.output,
            [0, 0],
            tiles,
            #[inline(always)]
            |row, square| {
                let square = Square { corner: square.corner - first, ..square };
                let mut tile = Runs { data: &mut *out, square };
                transform::<_, 4, 2>(isa, len, &planes.runs(row * len), &mut tile);
            },
        ));
    }

    /// Where a row of tiles starts in the output.
    fn band_start(&self, band: usize) -> usize {
        let ([down, _], [height, width]) = (self.tiles(), self.output.sizes);
        (band / down * height + band % down * 2) * width * self.output.channels
    }
}

/// Rows of tiles of the output, from number `first` on. An image's last may be one pixel high.
struct Bands<'a> {
    tiling: &'a Tiling,
    first: usize,
    out: &'a mut [f32],
}

impl Rows for Bands<'_> {
    fn split(self, taken: usize, _: usize) -> (Self, Self) {
        let Self { tiling, first, out } = self;
        let len = tiling.band_start(first + taken) - tiling.band_start(first);
        let (head, tail) = out.split_at_mut(len);
        (Self { tiling, first, out: head }, Self { tiling, first: first + taken, out: tail })
    }
}
