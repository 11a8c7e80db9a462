//! Winograd's F(2×2, 3×3), which gives a 2×2 tile of a 3×3 convolution in 16 products, not 36.
//!
//! The 4×4 pixels under a tile and the 3×3 taps are each transformed into 16 *planes*. A plane of
//! pixels times a plane of taps is a matrix product over the channels, and the 16 products are
//! transformed into the tile. The transforms only add and halve, so they cost little accuracy; the
//! larger tiles of the same family cost much more.

mod transform;

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::output::{Output, Result};
use crate::buffer::{Buffer, Memo};
use crate::gemm::{
    Matrix, Multiply, Packed, Right, Store, gemm, sum_of_parts, tasks_for, threads_for,
};
use crate::parallel::{Rows, part, runs, try_in_tasks};
use crate::reduce::all_finite;
use crate::simd::on_widest;
use crate::window::{Slide, Window};
use transform::{PLANES, Planes, Runs, Square, transform};

const TAPS: usize = 9;
/// The channels must fill the widest vector.
const MIN_CHANNELS: usize = 16;
/// Fewer tiles do not repay reading the transformed filters, which are larger.
const MIN_TILES: usize = 32;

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
        filters: &[f32],
        memo: Option<&Memo>,
        Output { values: out, finish }: Output<f32>,
    ) -> Result<bool> {
        let (channels, features) = (self.input.channels, self.output.channels);
        let plane_len = Packed::<f32>::len(channels, features);
        let bytes = Planes::len(plane_len) * size_of::<f32>();
        let fill = |planes: &mut Buffer| self.transform_filters(filters, planes.typed());
        let key = [filters.as_ptr().addr(), channels, features, self.is_transposed.into(), 0];
        let recalled = memo.map(|memo| memo.recall(("winograd", key), bytes, &fill));
        let filters = match recalled.transpose()?.flatten() {
            Some(planes) => planes,
            None => {
                let mut planes = Buffer::new(bytes)?;
                fill(&mut planes)?;
                planes.into()
            }
        };
        let filters = bytemuck::cast_slice::<_, f32>(&filters);

        let [down, across] = self.tiles();
        let (bands, is_finite) = (Bands { tiling: self, first: 0, out }, AtomicBool::new(true));
        try_in_tasks(bands, self.batch * down, self.tasks(), &|bands, Bands { out, .. }| {
            let tiles = bands.start * across..bands.end * across;
            let (first, mut finished) = (self.band_start(bands.start), 0);
            self.for_groups(tiles, |tiles, mut pixels, mut products| {
                self.read::<4>(images, self.input, self.padding, tiles.clone(), &mut pixels);
                for (plane, filters) in filters.chunks(Planes::stride(plane_len)).enumerate() {
                    let filters = Right::Packed(Packed::new(filters, channels, features));
                    let pixels = Matrix::new(pixels.plane(plane), tiles.len(), channels);
                    gemm(pixels, filters, products.plane(plane), Store::Overwrite)?;
                }
                let complete = self.band_start(tiles.end / across) - first;
                self.write(&products, tiles, first, out);
                let run = &mut out[finished..complete];
                if !all_finite(run) {
                    is_finite.store(false, Relaxed);
                }
                finish.inspect(|finish| finish(first + finished, run));
                finished = complete;
                Ok(())
            })
        })?;
        Ok(is_finite.into_inner())
    }

    pub(super) fn filter_gradient(&self, images: &[f32], dy: &[f32], out: &mut [f32]) -> Result {
        let (channels, features) = (self.input.channels, self.output.channels);
        let (count, tasks) = (self.count(), self.tasks());
        sum_of_parts(out, tasks, Store::Overwrite, &|index, out| {
            let mut buffer = Buffer::of::<f32>(Planes::len(channels * features))?;
            let mut sums = Planes::new(buffer.typed(), channels * features);
            let mut store = Store::Overwrite;
            self.for_groups(part(count, 1, index, tasks), |tiles, mut pixels, mut slopes| {
                self.read::<4>(images, self.input, self.padding, tiles.clone(), &mut pixels);
                self.read::<2>(dy, self.output, [0, 0], tiles.clone(), &mut slopes);
                for plane in 0..PLANES {
                    let pixels = Matrix::new(pixels.plane(plane), tiles.len(), channels);
                    let slopes = Matrix::new(slopes.plane(plane), tiles.len(), features);
                    gemm(pixels.transposed(), slopes, sums.plane(plane), store)?;
                }
                store = Store::Accumulate;
                Ok(())
            })?;
            let (sums, len) = (&sums.runs(0), sums.len);
            on_widest!(isa => transform::<_, 4, 3>(isa, len, sums, &mut Runs::taps(out, len)));
            Ok(())
        })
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
        if self.input.channels * self.output.channels <= 64 * 64 { 48 } else { 144 }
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

    /// Packs each tap and then transforms the taps. That order is valid because packing only moves
    /// elements, and the transform combines those at the same place in each tap.
    fn transform_filters(&self, filters: &[f32], planes: &mut [f32]) -> Result {
        let (rows, cols) = (self.input.channels, self.output.channels);
        let len = Packed::<f32>::len(rows, cols);
        let mut buffer = Buffer::of::<f32>(TAPS * len)?;
        for (tap, packed) in buffer.typed().chunks_exact_mut(len).enumerate() {
            let matrix = match self.is_transposed {
                false => Matrix::new(&filters[tap * rows * cols..], rows, cols),
                true => {
                    Matrix::new(&filters[(TAPS - 1 - tap) * rows * cols..], cols, rows).transposed()
                }
            };
            f32::pack(matrix, packed);
        }
        let (taps, mut planes) = (Runs::taps(&*buffer.typed(), len), Planes::new(planes, len));
        on_widest!(isa => transform::<_, 3, 4>(isa, len, &taps, &mut planes.runs_mut(0)));
        Ok(())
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
