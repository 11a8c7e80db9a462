//! A faster way to fill a line for the commonest windows. A source is loaded once for all the taps
//! of a row that meet it, which halves the loads.

use std::ops::Range;

use super::sources::{Axis, Direction};
use crate::epilogue::{Step, step_tile};
use crate::simd::{Isa, Lanes, Vector, on_widest};
use crate::window::Slide;

/// The pixels and the vectors of a tile.
const PIXELS: usize = 5;
const VECTORS: usize = 2;
/// The channels must fill a tile of the widest vectors.
const MIN_CHANNELS: usize = VECTORS * 16;

/// Repeats `$body` for each number.
macro_rules! for_each_number {
    ($name:ident in [$($number:literal),*] $body:block) => {$({
        let $name: usize = $number;
        $body
    })*};
}

/// The taps along a line, as a window that slides forward over the sources.
#[derive(Clone, Copy)]
pub(super) struct Sliding {
    slide: Slide,
    channels: usize,
    /// Whether the window's first tap is the filter's last.
    is_flipped: bool,
}

impl Sliding {
    /// `None` where the method does not apply, or would not pay.
    pub(super) fn of<T: Lanes>(axis: &Axis, channels: usize) -> Option<Self> {
        let (slide, is_flipped) = (axis.slide, axis.direction == Direction::Backward);
        let padding =
            if is_flipped { (slide.taps - 1).checked_sub(slide.padding)? } else { slide.padding };
        let slide = Slide { input: axis.sources, output: axis.targets, padding, ..slide };
        let is_common =
            matches!((slide.taps, slide.stride, is_flipped), (3 | 5 | 7, 1, _) | (3 | 5, 2, false));
        // The last tile overlaps the one before it.
        let wastes_little =
            slide.output >= PIXELS && slide.output.next_multiple_of(PIXELS) * 4 <= slide.output * 5;
        (T::IS_HOT && is_common && slide.dilation == 1 && wastes_little && channels >= MIN_CHANNELS)
            .then_some(Self { slide, channels, is_flipped })
    }

    /// Writes a line of the result, whose first pixel has number `first`. Each of `rows` is a row of
    /// the filters, with the line of the sources that it slides over.
    pub(super) fn fill<T: Lanes>(
        &self,
        rows: &[[&[T]; 2]],
        (steps, first): (&[Step<T>], usize),
        out: &mut [T],
    ) {
        let Slide { taps, input, stride, .. } = self.slide;
        let lens = [taps * self.channels, input * self.channels];
        assert!(rows.iter().all(|row| row.map(<[T]>::len) == lens));
        let line = Line { sliding: *self, rows, steps, first };
        match (taps, stride) {
            _ if const { !T::IS_HOT } => unreachable!("`of` has refused this type"),
            (3, 1) => line.fill::<3, 1>(out),
            (5, 1) => line.fill::<5, 1>(out),
            (7, 1) => line.fill::<7, 1>(out),
            (3, _) => line.fill::<3, 2>(out),
            _ => line.fill::<5, 2>(out),
        }
    }
}

/// The arguments of [`Sliding::fill`], once it has checked the lengths of the rows.
struct Line<'a, T> {
    sliding: Sliding,
    rows: &'a [[&'a [T]; 2]],
    steps: &'a [Step<'a, T>],
    first: usize,
}

impl<T: Lanes> Line<'_, T> {
    #[inline(never)]
    fn fill<const TAPS: usize, const STRIDE: usize>(&self, out: &mut [T]) {
        let Sliding { slide, channels, .. } = self.sliding;
        assert!(slide.taps == TAPS);
        on_widest!(isa => {
            for pixel in (0..slide.output).step_by(PIXELS).map(|at| at.min(slide.output - PIXELS)) {
                // The cells under the tile, counted from that of its first tap, that are there.
                let (start, reach) = (pixel * STRIDE, (PIXELS - 1) * STRIDE + TAPS);
                let [low, high] = [0, slide.input].map(|edge| (edge + slide.padding).saturating_sub(start));
                let out = &mut out[pixel * channels..][..PIXELS * channels];
                if low == 0 && high >= reach {
                    self.tiles::<_, T::Vector<_>, TAPS, STRIDE>(isa, pixel, 0..reach, out);
                } else {
                    self.tiles::<_, T::Vector<_>, TAPS, STRIDE>(isa, pixel, low..high, out);
                }
            }
        });
    }

    /// Writes all the channels of the pixels from `pixel` on.
    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "counted loops are sure to be unrolled")]
    fn tiles<I: Isa, V: Vector<I, T>, const TAPS: usize, const STRIDE: usize>(
        &self,
        isa: I,
        pixel: usize,
        inside: Range<usize>,
        out: &mut [T],
    ) {
        let (Sliding { slide, channels, is_flipped }, width) = (self.sliding, VECTORS * V::LEN);
        assert!(channels >= width && out.len() == PIXELS * channels);
        let corner = (pixel * STRIDE).wrapping_sub(slide.padding).wrapping_mul(channels);
        let zero = V::splat(isa, T::ZERO);
        for channel in (0..channels).step_by(width).map(|at| at.min(channels - width)) {
            let mut sums = [[zero; VECTORS]; PIXELS];
            for &[filters, sources] in self.rows {
                macro_rules! add_vector {
                    ($j:literal) => {
                        let (mut weights, own) = ([zero; TAPS], channel + $j * V::LEN);
                        for tap in 0..TAPS {
                            let at = if is_flipped { TAPS - 1 - tap } else { tap } * channels + own;
                            // SAFETY: the row has `TAPS` pixels, and the vector is within one.
                            weights[tap] = V::load(isa, unsafe { filters.get_unchecked(at..at + V::LEN) });
                        }
                        // The compiler would not unroll a loop this long, and the sums must stay in registers.
                        for_each_number!(cell in [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12] {
                            if cell < (PIXELS - 1) * STRIDE + TAPS && inside.contains(&cell) {
                                let at = corner.wrapping_add(cell * channels + own);
                                // SAFETY: the cell is within the line, and the vector within the cell.
                                let value = V::load(isa, unsafe { sources.get_unchecked(at..at + V::LEN) });
                                for i in 0..PIXELS {
                                    if let Some(weight) = weights.get(cell.wrapping_sub(i * STRIDE)) {
                                        sums[i][$j] = weight.mul_add(value, sums[i][$j]);
                                    }
                                }
                            }
                        });
                    };
                }
                add_vector!(0);
                add_vector!(1);
            }
            step_tile(isa, self.steps, [self.first + pixel, channel], &mut sums);
            for i in 0..PIXELS {
                for j in 0..VECTORS {
                    let at = i * channels + channel + j * V::LEN;
                    // SAFETY: by the assertion, `out` has the pixel, and the vector is within that.
                    sums[i][j].store(unsafe { out.get_unchecked_mut(at..at + V::LEN) });
                }
            }
        }
    }
}
