//! The convolution and its gradient for the images, a tile of pixels and channels at a time.

use smallvec::SmallVec;

use super::sliding::Sliding;
use super::sources::{Axis, Direction, load_front, work};
use crate::epilogue::{Output, Step, step_run, step_tile};
use crate::parallel::{for_rows, runs};
use crate::simd::{Isa, Lanes, Vector, for_groups, on_widest};
use crate::window::Window;

/// Makes each pixel of `out` the sum of its `sources`, each times a tap of `filters`.
pub(super) fn gather<T: Lanes>(
    sources: &[T],
    filters: &[T],
    window: &Window,
    direction: Direction,
    Output { values, first_row, epilogue }: Output<T>,
) {
    /// The elements that are finished at once.
    const RUN: usize = 16 << 10;
    if values.is_empty() {
        return;
    }
    let [down, across] = [window.down, window.across].map(|slide| Axis::new(slide, direction));
    let (channels, sliding) = (window.channels, Sliding::of::<T>(&across, window.channels));
    let stretches = if sliding.is_none() { across.stretches() } else { Vec::new() };
    let line_len = across.targets * channels;
    let fill_line = |line: usize, out: &mut [T]| {
        let (image, rows) = (line / down.targets, down.taps(line % down.targets));
        let first = first_row + line * across.targets;
        if let Some(sliding) = sliding {
            let lens = [window.across.taps * channels, across.sources * channels];
            let pair = |&(tap, row): &(usize, usize)| {
                let row = image * down.sources + row;
                [&filters[tap * lens[0]..][..lens[0]], &sources[row * lens[1]..][..lens[1]]]
            };
            let rows: SmallVec<[_; 8]> = rows.iter().map(pair).collect();
            return sliding.fill(&rows, (epilogue.steps, first), out);
        }
        let mut taps = SmallVec::<[_; 49]>::new();
        for stretch in &stretches {
            taps.clear();
            for &(tap_row, row) in &rows {
                let first_pixel = (image * down.sources + row) * across.sources;
                for &(tap, col) in &stretch.taps {
                    let tap = tap_row * window.across.taps + tap;
                    taps.push((tap * channels, (first_pixel + col) * channels));
                }
            }
            let pixels = Pixels {
                sources,
                filters,
                taps: &taps,
                channels,
                source_step: across.source_step * channels,
                target_step: across.target_step * channels,
                steps: epilogue.steps,
                first: first + stretch.first,
            };
            pixels.fill(stretch.count, &mut out[stretch.first * channels..]);
        }
    };
    for_rows(values, window.batch * down.targets, work(window), |lines, out| {
        for run in runs(lines.len(), RUN.div_ceil(line_len)) {
            let (first, out) =
                (lines.start + run.start, &mut out[run.start * line_len..run.end * line_len]);
            (first..)
                .zip(out.chunks_exact_mut(line_len))
                .for_each(|(line, out)| fill_line(line, out));
            epilogue.finish.inspect(|finish| finish(first_row * channels + first * line_len, out));
        }
    });
}

/// Evenly spaced pixels that have the same taps.
struct Pixels<'a, T> {
    sources: &'a [T],
    filters: &'a [T],
    /// Where each tap starts in the filters, and in the sources of the first pixel.
    taps: &'a [(usize, usize)],
    channels: usize,
    source_step: usize,
    target_step: usize,
    /// Only pixels that are neighbours have any.
    steps: &'a [Step<'a, T>],
    /// The number of the first pixel in the whole result.
    first: usize,
}

impl<T: Lanes> Pixels<'_, T> {
    fn fill(&self, count: usize, out: &mut [T]) {
        let reach = (count - 1) * self.source_step + self.channels;
        assert!(self.taps.iter().all(|&(weights, source)| {
            weights + self.channels <= self.filters.len() && source + reach <= self.sources.len()
        }));
        // SAFETY: the assertion holds for all `count` pixels.
        on_widest!(isa => unsafe { self.fill_with(isa, count, out) });
    }

    /// # Safety
    ///
    /// Each tap must lie within the filters, and within the sources for `count` pixels.
    #[inline(always)]
    unsafe fn fill_with<I: Isa>(&self, isa: I, count: usize, out: &mut [T]) {
        let lanes = T::Vector::<I>::LEN;
        let vectors = self.channels / lanes;
        // Several pixels share each load of a weight. A pixel alone takes more channels instead.
        macro_rules! tiles {
            ($pixel:expr, $height:literal, $widths:tt) => {
                for_groups!(vectors, $widths, |vector, N| {
                    // SAFETY: the tile's pixels are below `count`, and its vectors are whole.
                    unsafe {
                        self.tile::<I, T::Vector<I>, $height, N>(isa, $pixel, vector * lanes, out)
                    };
                })
            };
        }
        let mut pixel = 0;
        while T::IS_HOT && count - pixel >= 4 {
            tiles!(pixel, 4, [2, 1]);
            pixel += 4;
        }
        if T::IS_HOT && count - pixel >= 2 {
            tiles!(pixel, 2, [4, 1]);
            pixel += 2;
        }
        for pixel in pixel..count {
            tiles!(pixel, 1, [6, 2, 1]);
        }
        if vectors * lanes < self.channels {
            for pixel in 0..count {
                self.last_channels(isa, pixel, vectors * lanes, out);
            }
        }
    }

    /// # Safety
    ///
    /// As for [`fill_with`](Self::fill_with), for these pixels. The vectors must not pass the last
    /// channel.
    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "counted loops are sure to be unrolled")]
    unsafe fn tile<I: Isa, V: Vector<I, T>, const M: usize, const N: usize>(
        &self,
        isa: I,
        pixel: usize,
        channel: usize,
        out: &mut [T],
    ) {
        let mut sums = [[V::splat(isa, T::ZERO); N]; M];
        let corner = pixel * self.source_step + channel;
        for &(weights, source) in self.taps {
            let mut row = [V::splat(isa, T::ZERO); N];
            for j in 0..N {
                let at = weights + channel + j * V::LEN;
                // SAFETY: the caller has checked the tap.
                row[j] = V::load(isa, unsafe { self.filters.get_unchecked(at..at + V::LEN) });
            }
            for i in 0..M {
                for j in 0..N {
                    let at = source + corner + i * self.source_step + j * V::LEN;
                    // SAFETY: likewise.
                    let value =
                        V::load(isa, unsafe { self.sources.get_unchecked(at..at + V::LEN) });
                    sums[i][j] = row[j].mul_add(value, sums[i][j]);
                }
            }
        }
        step_tile(isa, self.steps, [self.first + pixel, channel], &mut sums);
        for i in 0..M {
            let out = &mut out[(pixel + i) * self.target_step + channel..][..N * V::LEN];
            for j in 0..N {
                sums[i][j].store(&mut out[j * V::LEN..][..V::LEN]);
            }
        }
    }

    /// The channels from `channel` on, which do not fill a vector.
    #[inline(always)]
    fn last_channels<I: Isa>(&self, isa: I, pixel: usize, channel: usize, out: &mut [T]) {
        let (len, corner) = (self.channels - channel, pixel * self.source_step + channel);
        let mut sum = T::Vector::<I>::splat(isa, T::ZERO);
        for &(weights, source) in self.taps {
            let weight = load_front::<I, T>(isa, &self.filters[weights + channel..]);
            sum = weight.mul_add(load_front::<I, T>(isa, &self.sources[source + corner..]), sum);
        }
        let out = &mut out[pixel * self.target_step + channel..][..len];
        sum.store_first(out);
        step_run(self.steps, [self.first + pixel, channel], out);
    }
}
