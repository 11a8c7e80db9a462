//! Convolution in which each channel has one filter of its own, and its two gradients.
//!
//! Images are NHWC and filters HWC, so each tap is an element-wise product of two rows of channels.

use crate::Real;
use crate::buffer::OutOfMemory;
use crate::conv::Output;
use crate::gemm::{Store, sum_of_parts};
use crate::parallel::{for_rows, part, runs, task_count};
use crate::pooling::for_output_pixels;
use crate::simd::{for_groups, group, vectorized_for};
use crate::window::{Grain, Window};

type Result = std::result::Result<(), OutOfMemory>;

fn work(window: &Window) -> usize {
    (window.batch * window.stops()).saturating_mul(window.patch_len())
}

/// Calls `$body` for each tap of a group of `$n` channels, with its position in the filters, and
/// its positions in the images and in the output at a few neighbouring stops. The output starts at
/// the first of `$stops`.
macro_rules! for_taps {
    ($type:ty, $window:expr, $stops:expr, |$n:ident, $w:ident, $places:ident| $body:block) => {{
        /// So many stops stay in the L1 cache from one tap to the next.
        const STOPS_AT_ONCE: usize = 16;
        let (channels, step) = ($window.channels, $window.step());
        vectorized_for::<$type, _>(
            #[inline(always)]
            || {
                $window.for_stretches(
                    $stops,
                    Grain::Taps,
                    #[inline(always)]
                    |stops, patch| {
                        for run in runs(stops.len(), STOPS_AT_ONCE) {
                            for_groups!(channels, [64, 16, 1], |first, $n| {
                                for (tap, position) in patch.runs() {
                                    let $w = tap * channels + first;
                                    let (x, y) = (position + first, stops.start * channels + first);
                                    let $places =
                                        run.clone().map(|i| (x + i * step, y + i * channels));
                                    $body
                                }
                            });
                        }
                    },
                );
            },
        );
    }};
}

#[inline(always)]
fn add_products<T: Real>(sums: &mut [T], a: &[T], b: &[T]) {
    for ((sum, &a), &b) in sums.iter_mut().zip(a).zip(b) {
        *sum += a * b;
    }
}

/// Convolves `images` with `filters`.
pub fn conv2d<T: Real>(images: &[T], filters: &[T], window: &Window, out: Output<T>) -> Result {
    let channels = window.channels;
    for_output_pixels(
        window,
        out,
        #[inline(always)]
        |patch, pixel| {
            for_groups!(channels, [64, 32, 16, 4, 1], |first, N| {
                let mut sums = [T::ZERO; N];
                for (tap, position) in patch.runs() {
                    let values = group::<T, N>(images, position + first);
                    let weights = group::<T, N>(filters, tap * channels + first);
                    add_products(&mut sums, &values, &weights);
                }
                pixel[first..first + N].copy_from_slice(&sums);
            });
        },
    );
    Ok(())
}

/// The gradient of [`conv2d`] for its images, given the gradient `dy` of its output.
pub fn input_gradient<T: Real>(dy: &[T], filters: &[T], window: &Window, out: &mut [T]) -> Result {
    if dy.is_empty() || out.is_empty() {
        out.fill(T::ZERO);
        return Ok(());
    }
    // Patches overlap, so threads take whole images.
    for_rows(out, window.batch, work(window), |images, out| {
        for (index, image) in images.zip(out.chunks_exact_mut(window.image_len())) {
            let dy = &dy[index * window.stops() * window.channels..];
            image.fill(T::ZERO);
            for_taps!(T, window, 0..window.stops(), |N, w, places| {
                let weights = group::<T, N>(filters, w);
                for (x, y) in places {
                    let mut sums = group::<T, N>(image, x);
                    add_products(&mut sums, &group::<T, N>(dy, y), &weights);
                    image[x..x + N].copy_from_slice(&sums);
                }
            });
        }
    });
    Ok(())
}

/// The gradient of [`conv2d`] for its filters, given the gradient `dy` of its output.
pub fn filter_gradient<T: Real>(images: &[T], dy: &[T], window: &Window, out: &mut [T]) -> Result {
    /// A sum of more terms than this is taken in parts, which keeps it accurate.
    const MAX_TERMS: usize = 1 << 12;
    if dy.is_empty() {
        out.fill(T::ZERO);
        return Ok(());
    }
    let stops = window.batch * window.stops();
    let parts = task_count(work(window)).max(stops.div_ceil(MAX_TERMS)).min(stops);
    sum_of_parts(out, parts, Store::Overwrite, &|index, sums| {
        sums.fill(T::ZERO);
        let stops = part(stops, 1, index, parts);
        let dy = &dy[stops.start * window.channels..];
        for_taps!(T, window, stops, |N, w, places| {
            let mut part = group::<T, N>(sums, w);
            for (x, y) in places {
                add_products(&mut part, &group::<T, N>(images, x), &group::<T, N>(dy, y));
            }
            sums[w..w + N].copy_from_slice(&part);
        });
        Ok(())
    })
}
