//! Convolution in which each channel has one filter of its own, and its two gradients.
//!
//! Images are NHWC and filters HWC, so each tap is an element-wise product of two rows of channels.

use std::ops::Range;

use crate::Real;
use crate::buffer::OutOfMemory;
use crate::conv::Output;
use crate::gemm::{Store, sum_of_parts};
use crate::parallel::{for_rows, part, task_count};
use crate::pooling::for_output_pixels;
use crate::simd::{for_groups, group, vectorized_for};
use crate::window::{Grain, Window};

type Result = std::result::Result<(), OutOfMemory>;

fn work(window: &Window) -> usize {
    (window.batch * window.stops()).saturating_mul(window.patch_len())
}

/// Calls `visit` for each tap at each of `stops`, with the positions of its channels in the images,
/// in the filters, and in an output that starts at the first of `stops`.
#[inline(always)]
fn for_taps<T: Real>(window: &Window, stops: Range<usize>, mut visit: impl FnMut([usize; 3])) {
    vectorized_for::<T, _>(
        #[inline(always)]
        || {
            window.for_patches(
                stops,
                Grain::Taps,
                #[inline(always)]
                |stop, patch| {
                    for (tap, position) in patch.runs() {
                        visit([position, tap * window.channels, stop * window.channels]);
                    }
                },
            );
        },
    );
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
    out.fill(T::ZERO);
    if dy.is_empty() || out.is_empty() {
        return Ok(());
    }
    // Patches overlap, so threads take whole images.
    for_rows(out, window.batch, work(window), |images, out| {
        let dy = &dy[images.start * window.stops() * window.channels..];
        for_taps::<T>(
            window,
            0..images.len() * window.stops(),
            #[inline(always)]
            |[x, w, y]| add_products(&mut out[x..][..window.channels], &dy[y..], &filters[w..]),
        );
    });
    Ok(())
}

/// The gradient of [`conv2d`] for its filters, given the gradient `dy` of its output.
pub fn filter_gradient<T: Real>(images: &[T], dy: &[T], window: &Window, out: &mut [T]) -> Result {
    /// A sum of more terms than this is taken in parts, which keeps it accurate.
    const MOST_TERMS: usize = 1 << 12;
    if dy.is_empty() {
        out.fill(T::ZERO);
        return Ok(());
    }
    let stops = window.batch * window.stops();
    let parts = task_count(work(window)).max(stops.div_ceil(MOST_TERMS)).min(stops);
    sum_of_parts(out, parts, Store::Overwrite, &|index, sums| {
        sums.fill(T::ZERO);
        let stops = part(stops, 1, index, parts);
        let dy = &dy[stops.start * window.channels..];
        for_taps::<T>(
            window,
            stops,
            #[inline(always)]
            |[x, w, y]| add_products(&mut sums[w..][..window.channels], &images[x..], &dy[y..]),
        );
        Ok(())
    })
}
