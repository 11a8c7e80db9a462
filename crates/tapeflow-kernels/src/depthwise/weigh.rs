//! The gradient for the filters, a line of the output at a time.

use super::sources::{Axis, Direction, load_front, work};
use crate::buffer::OutOfMemory;
use crate::gemm::{Store, sum_of_parts};
use crate::parallel::{part, task_count};
use crate::simd::{Isa, Lanes, Vector, for_groups, on_widest};
use crate::window::{Slide, Window};

pub(super) fn filter_gradient<T: Lanes>(
    images: &[T],
    dy: &[T],
    window: &Window,
    out: &mut [T],
) -> Result<(), OutOfMemory> {
    /// A sum of more lines than this is taken in parts, which keeps it accurate.
    const MAX_LINES: usize = 1 << 9;
    if dy.is_empty() {
        out.fill(T::ZERO);
        return Ok(());
    }
    let Window { down, across, channels, .. } = *window;
    let (lines, rows) = (window.batch * down.output, Axis::new(down, Direction::Forward));
    let spans: Vec<_> = (0..across.taps).filter_map(|tap| Span::new(across, tap)).collect();
    let parts = task_count(work(window)).max(lines.div_ceil(MAX_LINES)).min(lines);
    sum_of_parts(out, parts, Store::Overwrite, &|index, sums| {
        sums.fill(T::ZERO);
        for line in part(lines, 1, index, parts) {
            for (tap_row, row) in rows.taps(line % down.output) {
                let row = line / down.output * down.input + row;
                let line = Line {
                    pixels: &images[row * across.input * channels..],
                    dy: &dy[line * across.output * channels..],
                    spans: &spans,
                    channels,
                    step: window.step(),
                };
                let sums = &mut sums[tap_row * across.taps * channels..];
                on_widest!(isa => line.add_to(isa, sums));
            }
        }
        Ok(())
    })
}

/// The stops of a line at which a tap is inside the image.
struct Span {
    tap: usize,
    first_stop: usize,
    first_cell: usize,
    count: usize,
}

impl Span {
    fn new(slide: Slide, tap: usize) -> Option<Self> {
        let offset = tap * slide.dilation;
        let stops_before = |edge: usize| edge.saturating_sub(offset).div_ceil(slide.stride);
        let first_stop = stops_before(slide.padding);
        let end = stops_before(slide.padding + slide.input).min(slide.output);
        let count = end.checked_sub(first_stop).filter(|&count| count > 0)?;
        Some(Self {
            tap,
            first_stop,
            first_cell: first_stop * slide.stride + offset - slide.padding,
            count,
        })
    }
}

/// A line of the output's gradient, and the line of the image under one row of taps.
struct Line<'a, T> {
    pixels: &'a [T],
    dy: &'a [T],
    spans: &'a [Span],
    channels: usize,
    /// The elements from the pixel under a tap at one stop to that at the next.
    step: usize,
}

impl<T: Lanes> Line<'_, T> {
    #[inline(always)]
    fn add_to<I: Isa>(&self, isa: I, sums: &mut [T]) {
        let (lanes, channels) = (T::Vector::<I>::LEN, self.channels);
        for_groups!(channels / lanes, [8, 4, 2, 1], |vector, N| {
            for span in self.spans {
                self.add_vectors::<I, T::Vector<I>, N>(isa, span, vector * lanes, sums);
            }
        });
        let channel = channels - channels % lanes;
        for span in self.spans.iter().filter(|_| channel < channels) {
            let [pixels, dy] = self.starts(span, channel);
            let mut sum = T::Vector::<I>::splat(isa, T::ZERO);
            for stop in 0..span.count {
                let pixel = load_front::<I, T>(isa, &pixels[stop * self.step..]);
                sum = pixel.mul_add(load_front::<I, T>(isa, &dy[stop * channels..]), sum);
            }
            let out = &mut sums[span.tap * channels..][channel..channels];
            (sum + Vector::load_first(isa, out)).store_first(out);
        }
    }

    #[inline(always)]
    fn starts(&self, span: &Span, channel: usize) -> [&[T]; 2] {
        let [cell, stop] = [span.first_cell, span.first_stop];
        [&self.pixels[cell * self.channels + channel..], &self.dy[stop * self.channels + channel..]]
    }

    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "counted loops are sure to be unrolled")]
    fn add_vectors<I: Isa, V: Vector<I, T>, const N: usize>(
        &self,
        isa: I,
        span: &Span,
        channel: usize,
        sums: &mut [T],
    ) {
        let ([pixels, dy], len) = (self.starts(span, channel), N * V::LEN);
        let mut totals = [V::splat(isa, T::ZERO); N];
        for stop in 0..span.count {
            let (pixel, dy) =
                (&pixels[stop * self.step..][..len], &dy[stop * self.channels..][..len]);
            for j in 0..N {
                let lanes = j * V::LEN..(j + 1) * V::LEN;
                totals[j] = V::load(isa, &pixel[lanes.clone()])
                    .mul_add(V::load(isa, &dy[lanes]), totals[j]);
            }
        }
        let sums = &mut sums[span.tap * self.channels + channel..][..len];
        for j in 0..N {
            let out = &mut sums[j * V::LEN..][..V::LEN];
            (totals[j] + V::load(isa, out)).store(out);
        }
    }
}
