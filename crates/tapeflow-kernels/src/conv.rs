//! Two-dimensional convolution and its two gradients, as matrix products.
//!
//! Images are NHWC and filters HWIO, so the filters are a matrix with one row for each element of a
//! patch. Patches are unfolded into rows a few hundred at a time, and multiplied while they are
//! still in the cache.

use std::ops::Range;

use crate::Real;
use crate::buffer::{Buffer, OutOfMemory};
use crate::gemm::{Matrix, MatrixMut, Store, gemm, sum_of_parts, tasks_for, threads_for};
use crate::parallel::{part, try_in_tasks};
use crate::simd::vectorized_for;
use crate::window::Window;

type Result = std::result::Result<(), OutOfMemory>;

/// The size to which a tile of patches is held, unless that leaves too few to repay packing.
const TILE_BYTES: usize = 128 << 10;
const TILE_PATCHES: Range<usize> = 192..768;
/// A hard limit, for huge filters.
const MOST_TILE_BYTES: usize = 8 << 20;

/// Calls `body` on runs of `stops`, with room for their unfolded patches.
fn for_tiles<T: Real>(
    window: &Window,
    stops: Range<usize>,
    mut body: impl FnMut(Range<usize>, &mut [T]) -> Result,
) -> Result {
    let patch_bytes = window.patch_len() * size_of::<T>();
    let patches = (TILE_BYTES / patch_bytes).clamp(TILE_PATCHES.start, TILE_PATCHES.end);
    let patches = patches.min(MOST_TILE_BYTES.div_ceil(patch_bytes)).next_multiple_of(6);
    let mut buffer = Buffer::of::<T>(patches.min(stops.len()) * window.patch_len())?;
    for first in stops.clone().step_by(patches) {
        let tile = first..stops.end.min(first + patches);
        let len = tile.len() * window.patch_len();
        body(tile, &mut buffer.typed()[..len])?;
    }
    Ok(())
}

/// Copies the patches at `stops` into the rows of `out`, with zeros for the padding.
fn unfold<T: Real>(images: &[T], window: &Window, stops: Range<usize>, out: &mut [T]) {
    let (channels, taps) = (window.channels, window.down.taps * window.across.taps);
    vectorized_for::<T, _>(
        #[inline(always)]
        || {
            let mut rows = out.chunks_exact_mut(window.patch_len());
            for patch in window.patches(stops) {
                let row = rows.next().expect("a row for each patch");
                if patch.taps() < taps {
                    row.fill(T::ZERO);
                }
                window.for_runs(
                    &patch,
                    #[inline(always)]
                    |tap, position, taps| {
                        let len = taps * channels;
                        copy_run(&images[position..][..len], &mut row[tap * channels..][..len]);
                    },
                );
            }
        },
    );
}

/// A copy that spares a run of a few elements the call to `memcpy`.
#[inline(always)]
fn copy_run<T: Copy>(from: &[T], to: &mut [T]) {
    match *from {
        [a] => to[0] = a,
        [a, b] => to.copy_from_slice(&[a, b]),
        [a, b, c] => to.copy_from_slice(&[a, b, c]),
        _ => to.copy_from_slice(from),
    }
}

/// The reverse of [`unfold`]: adds each row to its patch.
fn fold<T: Real>(rows: &[T], window: &Window, stops: Range<usize>, images: &mut [T]) {
    let channels = window.channels;
    vectorized_for::<T, _>(
        #[inline(always)]
        || {
            for (patch, row) in window.patches(stops).zip(rows.chunks_exact(window.patch_len())) {
                window.for_runs(
                    &patch,
                    #[inline(always)]
                    |tap, position, taps| {
                        let run = &mut images[position..][..taps * channels];
                        for (total, &term) in run.iter_mut().zip(&row[tap * channels..]) {
                            *total += term;
                        }
                    },
                );
            }
        },
    );
}

/// The number of output channels and of tasks, or `None` if there is nothing to multiply.
fn plan(window: &Window, filter_len: usize) -> Option<(usize, usize)> {
    let stops = window.batch * window.stops();
    let threads = threads_for(stops.saturating_mul(filter_len));
    // Each task packs the filters, or has its own sum of their gradient.
    let can_split_finely = stops / tasks_for(threads) >= TILE_PATCHES.end;
    let tasks = if can_split_finely { tasks_for(threads) } else { threads };
    (stops > 0 && filter_len > 0).then(|| (filter_len / window.patch_len(), tasks))
}

/// Convolves `images` with `filters`.
pub fn conv2d<T: Real>(images: &[T], filters: &[T], window: &Window, out: &mut [T]) -> Result {
    let Some((features, tasks)) = plan(window, filters.len()) else {
        out.fill(T::ZERO);
        return Ok(());
    };
    let filters = Matrix::new(filters, window.patch_len(), features);
    try_in_tasks(out, window.batch * window.stops(), tasks, &|stops, out| {
        for_tiles(window, stops.clone(), |tile, patches| {
            unfold(images, window, tile.clone(), patches);
            let out = &mut out[(tile.start - stops.start) * features..][..tile.len() * features];
            let patches = Matrix::new(patches, tile.len(), window.patch_len());
            let out = MatrixMut::new(out, tile.len(), features);
            T::multiply(patches, filters, out, Store::Overwrite);
            Ok(())
        })
    })
}

/// The gradient of [`conv2d`] for its images, given the gradient `dy` of its output.
pub fn input_gradient<T: Real>(dy: &[T], filters: &[T], window: &Window, out: &mut [T]) -> Result {
    let Some((features, tasks)) = plan(window, filters.len()) else {
        out.fill(T::ZERO);
        return Ok(());
    };
    let filters = Matrix::new(filters, window.patch_len(), features).transposed();
    // Patches overlap, so threads take whole images. A lone image shares its products instead.
    try_in_tasks(out, window.batch, tasks, &|images, out| {
        let dy = &dy[images.start * window.stops() * features..];
        let mut cleared = 0;
        for_tiles(window, 0..images.len() * window.stops(), |tile, patches| {
            let dy = Matrix::new(&dy[tile.start * features..], tile.len(), features);
            gemm(dy, filters, patches, Store::Overwrite)?;
            let reached = tile.end.div_ceil(window.stops()) * window.image_len();
            out[cleared..reached].fill(T::ZERO);
            cleared = reached;
            fold(patches, window, tile, out);
            Ok(())
        })
    })
}

/// The gradient of [`conv2d`] for its filters, given the gradient `dy` of its output.
pub fn filter_gradient<T: Real>(images: &[T], dy: &[T], window: &Window, out: &mut [T]) -> Result {
    let Some((features, tasks)) = plan(window, out.len()) else {
        out.fill(T::ZERO);
        return Ok(());
    };
    sum_of_parts(out, tasks, Store::Overwrite, &|index, partial| {
        partial.fill(T::ZERO);
        let stops = part(window.batch * window.stops(), 1, index, tasks);
        for_tiles(window, stops, |tile, patches| {
            unfold(images, window, tile.clone(), patches);
            let patches = Matrix::new(patches, tile.len(), window.patch_len()).transposed();
            let dy = Matrix::new(&dy[tile.start * features..], tile.len(), features);
            let partial = MatrixMut::new(partial, window.patch_len(), features);
            T::multiply(patches, dy, partial, Store::Accumulate);
            Ok(())
        })
    })
}
