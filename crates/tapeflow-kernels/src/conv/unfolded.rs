//! Convolution with any window, as matrix products.
//!
//! The filters are a matrix with one row for each element of a patch. Patches are unfolded into
//! rows a few hundred at a time, and multiplied while they are still in the cache.

use std::ops::Range;

use crate::Real;
use crate::buffer::{Buffer, Result};
use crate::epilogue::Output;
use crate::gemm::{
    Matrix, Multiply, Right, Store, gemm, gemm_into, sum_of_parts, tasks_for, threads_for,
};
use crate::parallel::{for_rows, part, try_in_tasks};
use crate::simd::vectorized_for;
use crate::threads;
use crate::window::{Grain, Patch, Window};

/// The size to which a tile of patches is held, unless that leaves too few to repay packing.
const TILE_BYTES: usize = 128 << 10;
const TILE_PATCHES: Range<usize> = 192..768;
/// A hard limit, for huge filters.
const MAX_TILE_BYTES: usize = 8 << 20;

/// Calls `body` on runs of `stops`, with room for their unfolded patches.
fn for_tiles<T: Real>(
    window: &Window,
    stops: Range<usize>,
    mut body: impl FnMut(Range<usize>, &mut [T]) -> Result,
) -> Result {
    let patch_bytes = window.patch_len() * size_of::<T>();
    let patches = (TILE_BYTES / patch_bytes).clamp(TILE_PATCHES.start, TILE_PATCHES.end);
    let patches = patches.min(MAX_TILE_BYTES.div_ceil(patch_bytes)).next_multiple_of(6);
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
    let work = out.len();
    for_rows(out, stops.len(), work, |range, out| {
        let stops = stops.start + range.start..stops.start + range.end;
        match window.across.taps * window.channels {
            ..=4 if T::IS_HOT => unfold_in::<T, 4>(images, window, stops, out),
            5..=16 if T::IS_HOT => unfold_in::<T, 16>(images, window, stops, out),
            17..=32 if T::IS_HOT => unfold_in::<T, 32>(images, window, stops, out),
            _ => unfold_in::<T, 0>(images, window, stops, out),
        }
    });
}

/// Unless `N` is 0, no run of a patch is longer than `N`. A copy of that fixed length needs no call
/// to `memcpy`.
fn unfold_in<T: Real, const N: usize>(
    images: &[T],
    window: &Window,
    stops: Range<usize>,
    out: &mut [T],
) {
    let (channels, patch_len) = (window.channels, window.patch_len());
    let taps = window.down.taps * window.across.taps;
    vectorized_for::<T, _>(
        #[inline(always)]
        move || {
            window.for_patches(
                stops,
                Grain::Rows,
                #[inline(always)]
                move |index, patch| {
                    let rest = &mut out[index * patch_len..];
                    let last = patch.runs().next_back().map_or(0, |(_, position)| position);
                    // What spills past each run of a whole patch is overwritten by the next.
                    if N > 0
                        && patch.taps() == taps
                        && last + N <= images.len()
                        && patch_len + N <= rest.len()
                    {
                        for (tap, position) in patch.runs() {
                            rest[tap * channels..][..N].copy_from_slice(&images[position..][..N]);
                        }
                    } else {
                        copy_patch(images, patch, channels, &mut rest[..patch_len]);
                    }
                },
            );
        },
    );
}

#[inline(never)]
fn copy_patch<T: Real>(images: &[T], patch: Patch, channels: usize, row: &mut [T]) {
    if patch.taps() * channels < row.len() {
        row.fill(T::ZERO);
    }
    let len = patch.run_len * channels;
    for (tap, position) in patch.runs() {
        row[tap * channels..][..len].copy_from_slice(&images[position..][..len]);
    }
}

/// The reverse of [`unfold`]: adds each row to its patch.
fn fold<T: Real>(rows: &[T], window: &Window, stops: Range<usize>, images: &mut [T]) {
    let channels = window.channels;
    vectorized_for::<T, _>(
        #[inline(always)]
        || {
            window.for_patches(
                stops,
                Grain::Rows,
                #[inline(always)]
                |index, patch| {
                    let row = &rows[index * window.patch_len()..];
                    for (tap, position) in patch.runs() {
                        let run = &mut images[position..][..patch.run_len * channels];
                        for (total, &term) in run.iter_mut().zip(&row[tap * channels..]) {
                            *total += term;
                        }
                    }
                },
            );
        },
    );
}

/// How many tasks should share the stops. With one task, the threads share each product instead.
fn tasks(window: &Window, features: usize) -> usize {
    let stops = window.batch * window.stops();
    let threads = threads_for(stops.saturating_mul(window.patch_len() * features));
    // Each task reads all the filters, or has its own sum of their gradient.
    if stops < threads * features {
        1
    } else if stops / tasks_for(threads) < TILE_PATCHES.end {
        threads
    } else {
        tasks_for(threads)
    }
}

pub(super) fn conv2d<T: Real + Multiply>(
    images: &[T],
    filters: Right<T>,
    window: &Window,
    features: usize,
    Output { values, first_row, epilogue }: Output<T>,
) -> Result {
    try_in_tasks(values, window.batch * window.stops(), tasks(window, features), &|stops, out| {
        for_tiles(window, stops.clone(), |tile, patches| {
            unfold(images, window, tile.clone(), patches);
            let out = &mut out[(tile.start - stops.start) * features..][..tile.len() * features];
            let patches = Matrix::new(patches, tile.len(), window.patch_len());
            let out = Output { values: out, first_row: first_row + tile.start, epilogue };
            gemm_into(patches, filters, out, Store::Overwrite)
        })
    })
}

/// `filters` is the transpose of the filters' matrix.
pub(super) fn input_gradient<T: Real + Multiply>(
    dy: &[T],
    filters: Right<T>,
    window: &Window,
    features: usize,
    out: &mut [T],
) -> Result {
    let (Window { down, across, .. }, tasks) = (*window, tasks(window, features));
    let (line_len, stops_len) = (across.input * window.channels, across.output * features);
    // Patches overlap, so threads take whole images if there are enough.
    if window.batch >= tasks || down.input == 0 {
        return try_in_tasks(out, window.batch, tasks, &|images, out| {
            let dy = &dy[images.start * down.output * stops_len..];
            spread(dy, filters, &Window { batch: images.len(), ..*window }, features, out)
        });
    }
    // Otherwise they take bands of lines, and both compute the patches that reach into two.
    for (index, image) in out.chunks_exact_mut(window.image_len()).enumerate() {
        try_in_tasks(image, down.input, tasks.min(threads::count()), &|lines, out| {
            let stops = down.stops_over(lines.clone());
            let first = (stops.start * down.stride)
                .saturating_sub(down.padding)
                .clamp(lines.start, lines.end);
            let (unread, out) = out.split_at_mut((first - lines.start) * line_len);
            unread.fill(T::ZERO);
            let dy = &dy[(index * down.output + stops.start) * stops_len..];
            match down.part(stops, first..lines.end).filter(|down| down.output > 0) {
                Some(down) => {
                    spread(dy, filters, &Window { batch: 1, down, ..*window }, features, out)
                }
                None => {
                    out.fill(T::ZERO);
                    Ok(())
                }
            }
        })?;
    }
    Ok(())
}

/// [`input_gradient`] as one task.
fn spread<T: Real + Multiply>(
    dy: &[T],
    filters: Right<T>,
    window: &Window,
    features: usize,
    out: &mut [T],
) -> Result {
    let mut cleared = 0;
    for_tiles(window, 0..window.batch * window.stops(), |tile, patches| {
        let dy = Matrix::new(&dy[tile.start * features..], tile.len(), features);
        gemm(dy, filters, patches, Store::Overwrite)?;
        let reached = tile.end.div_ceil(window.stops()) * window.image_len();
        out[cleared..reached].fill(T::ZERO);
        cleared = reached;
        fold(patches, window, tile, out);
        Ok(())
    })
}

pub(super) fn filter_gradient<T: Real + Multiply>(
    images: &[T],
    dy: &[T],
    window: &Window,
    features: usize,
    out: &mut [T],
) -> Result {
    let tasks = tasks(window, features);
    sum_of_parts(out, tasks, Store::Overwrite, &|index, sums| {
        let stops = part(window.batch * window.stops(), 1, index, tasks);
        for_tiles(window, stops.clone(), |tile, patches| {
            unfold(images, window, tile.clone(), patches);
            let patches = Matrix::new(patches, tile.len(), window.patch_len()).transposed();
            let dy = Matrix::new(&dy[tile.start * features..], tile.len(), features);
            let store =
                if tile.start == stops.start { Store::Overwrite } else { Store::Accumulate };
            gemm(patches, dy, sums, store)
        })
    })
}
