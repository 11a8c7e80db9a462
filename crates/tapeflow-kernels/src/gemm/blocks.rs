//! The product of real matrices, block by block.
//!
//! A block of the right operand is packed into narrow panels that stay in the L2 cache. A few rows
//! of the left operand, read where they lie, then meet each panel in turn.

use std::ops::Range;

use super::ahead::Ahead;
use super::plain::multiply_plainly;
use super::tiles::{self, Panels, TILE_ROWS};
use super::{Matrix, MatrixMut, Packed, Right, Store, pack, small, thin};
use crate::buffer::with_scratch;
use crate::parallel::{even_part, runs};
use crate::simd::{Isa, Lanes, Vector, on_widest};

/// The size of a packed block of the right operand, for each of the processor's registers. Those
/// with 32 have the larger L2 caches too.
const BLOCK_BYTES_PER_REGISTER: usize = 8 << 10;
/// Rows of a column-major left operand that are packed at once: whole tiles and whole cache lines.
const STRIP_ROWS: usize = 48;
/// An operand that spans no more than this is read in place, whatever its strides.
const COMPACT_BYTES: usize = 24 << 10;

/// The width of a panel, for an output of `cols` columns.
pub(super) fn panel_width<T: Lanes>(cols: usize) -> usize {
    on_widest!(isa => width_on::<_, T>(isa, cols))
}

#[inline(always)]
fn width_on<I: Isa, T: Lanes>(_: I, cols: usize) -> usize {
    let lanes = T::Vector::<I>::LEN;
    cols.div_ceil(lanes).clamp(1, tiles::most_vectors::<I>()) * lanes
}

pub(super) fn pack_whole<T: Lanes>(b: Matrix<T>, out: &mut [T]) {
    on_widest!(isa => pack::panels(isa, b, width_on::<_, T>(isa, b.cols()), out));
}

pub(super) fn take_steps<T: Lanes>(c: MatrixMut<T>) {
    on_widest!(isa => tiles::take_steps(isa, c));
}

pub(super) fn multiply_in_blocks<T: Lanes>(
    a: Matrix<T>,
    b: Right<T>,
    c: MatrixMut<T>,
    store: Store,
) {
    on_widest!(isa => multiply(isa, a, b, c, store));
}

fn multiply<I: Isa, T: Lanes>(
    isa: I,
    a: Matrix<T>,
    b: Right<T>,
    mut c: MatrixMut<T>,
    store: Store,
) {
    let (m, (depth, n)) = (a.rows(), b.shape());
    assert!(a.cols() == depth && c.shape() == (m, n));
    let untiled = c.block(0..m, 0..n);
    match b {
        _ if m == 0 || n == 0 || depth == 0 => multiply_plainly(a, b, untiled, store),
        Right::Plain(b) if small::is_small::<I, T>(a, b) => {
            small::multiply(isa, a, b, untiled, store)
        }
        Right::Plain(b) if T::IS_HOT && thin::suits(m, b) => {
            thin::multiply(isa, (a, b), untiled, store)
        }
        _ => return multiply_by_tiles(isa, a, b, c, store),
    }
    if !c.steps.is_empty() {
        tiles::take_steps(isa, c);
    }
}

#[inline(always)]
fn multiply_by_tiles<I: Isa, T: Lanes>(
    isa: I,
    a: Matrix<T>,
    b: Right<T>,
    mut c: MatrixMut<T>,
    store: Store,
) {
    let (m, (depth, n), steps) = (a.rows(), b.shape(), c.steps);
    let width = if let Right::Packed(b) = b { b.width } else { width_on::<I, T>(isa, n) };
    let block_len = I::REGISTERS * BLOCK_BYTES_PER_REGISTER / size_of::<T>();
    let block_depth = tiles::block_depth(depth);
    let block_cols = match n * block_depth <= block_len {
        true => n,
        false => {
            even_part(n, (block_len / block_depth / width).max(1) * width).next_multiple_of(width)
        }
    };
    let is_compact = |stride: usize| stride * block_depth * size_of::<T>() <= COMPACT_BYTES;
    let pack_a = a.col_stride != 1 && n > width && !is_compact(a.col_stride);
    let is_in_place = |b: Matrix<T>| {
        let is_whole_vectors = b.cols().is_multiple_of(T::Vector::<I>::LEN);
        b.col_stride == 1
            && is_whole_vectors
            && (m <= TILE_ROWS || b.row_stride <= width || is_compact(b.row_stride))
    };

    with_scratch(block_depth * (STRIP_ROWS + block_cols + width), |scratch: &mut [T]| {
        let (packed_a, packed_b) = scratch.split_at_mut(block_depth * STRIP_ROWS);
        for terms in runs(depth, block_depth) {
            let store = if terms.start == 0 { store } else { Store::Accumulate };
            c.steps = if terms.end == depth { steps } else { &[] };
            for cols in runs(n, block_cols) {
                let next = |run: &Range<usize>, len: usize| run.end..len.min(run.end + run.len());
                let ahead = &mut match (cols.end < n, terms.end < depth) {
                    (true, _) => b.block(terms.clone(), next(&cols, n)).ahead(),
                    (false, true) => b.block(next(&terms, depth), 0..block_cols.min(n)).ahead(),
                    (false, false) => Ahead::nothing(),
                };
                let panels = match b.block(terms.clone(), cols.clone()) {
                    Right::Packed(packed) => packed.panels(),
                    Right::Plain(b) | Right::Unpacked(b) if is_in_place(b) => {
                        Panels::in_place(b, width)
                    }
                    Right::Plain(b) | Right::Unpacked(b) => {
                        pack::panels(isa, b, width, packed_b);
                        Packed::of_width(packed_b, b.rows(), b.cols(), width).panels()
                    }
                };
                for rows in runs(m, if pack_a || n % width != 0 { STRIP_ROWS } else { m }) {
                    let (a, mut c) =
                        (a.block(rows.clone(), terms.clone()), c.block(rows, cols.clone()));
                    if !pack_a {
                        tiles::strip(isa, a, panels, c, store, ahead);
                        continue;
                    }
                    for (rows, a) in pack::bands(isa, a, packed_a) {
                        tiles::strip(isa, a, panels, c.block(rows, 0..cols.len()), store, ahead);
                    }
                }
            }
        }
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The widest instruction set is what every other test uses.
    #[test]
    fn the_narrower_instruction_sets_match_the_plain_product() {
        fn check<I: Isa>(isa: I) {
            let values: Vec<f32> = (0..50_000).map(|i| (i * 7 % 11 - 5) as f32).collect();
            let layouts = |rows, cols| {
                [Matrix::new(&values, rows, cols), Matrix::new(&values, cols, rows).transposed()]
            };
            for (m, depth, n) in [(1, 1, 1), (8, 33, 64), (15, 9, 20), (53, 331, 131)] {
                for (a, b) in layouts(m, depth).into_iter().zip(layouts(depth, n)) {
                    let (mut tiled, mut plain) = (vec![1.0; m * n], vec![1.0; m * n]);
                    let (b, store) = (b.into(), Store::Accumulate);
                    multiply(isa, a, b, MatrixMut::new(&mut tiled, m, n), store);
                    multiply_plainly(a, b, MatrixMut::new(&mut plain, m, n), store);
                    assert_eq!(tiled, plain);
                }
            }
        }
        let level = fearless_simd::Level::new();
        #[cfg(target_arch = "x86_64")]
        {
            level.as_avx2().map(crate::simd::Portable).into_iter().for_each(check);
            check(crate::simd::Portable(level.as_sse2().unwrap()));
        }
        #[cfg(not(target_arch = "x86_64"))]
        fearless_simd::dispatch!(level, simd => check(crate::simd::Portable(simd)));
    }
}
