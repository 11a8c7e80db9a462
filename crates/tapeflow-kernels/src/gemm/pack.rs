//! Copying operands into the order in which the tiles read them.

use fearless_simd::{Simd, SimdBase};

use super::Matrix;
use super::tiles::Lanes;
use crate::simd::prefetch;

const ROWS_AHEAD: usize = 6;

/// Lays `source` out as panels of `width` columns, each row-major, padding the last with zeros.
///
/// `V` is a vector whose length divides `width`.
#[inline(always)]
pub(super) fn panels<S: Simd, T: Lanes, V: SimdBase<S, Element = T>>(
    simd: S,
    source: Matrix<T>,
    width: usize,
    out: &mut [T],
) {
    let (rows, cols) = (source.rows(), source.cols());
    let whole = cols / width;
    if cols % width != 0 {
        out[whole * rows * width..][..rows * width].fill(T::ZERO);
    }
    if source.col_stride == 1 {
        for row in 0..rows {
            let values = &source.data[row * source.row_stride..][..cols];
            // Rows that lie far apart are more than the processor's own prefetcher follows.
            prefetch(values.as_ptr().wrapping_add(ROWS_AHEAD * source.row_stride), cols);
            let mut pieces = values.chunks_exact(width);
            for (panel, piece) in (&mut pieces).enumerate() {
                out[(panel * rows + row) * width..][..width].copy_from_slice(piece);
            }
            if let rest @ [_, ..] = pieces.remainder() {
                out[(whole * rows + row) * width..][..rest.len()].copy_from_slice(rest);
            }
        }
    } else {
        for (first, panel) in (0..cols).step_by(width).zip(out.chunks_exact_mut(rows * width)) {
            let columns = source.block(0..rows, first..cols.min(first + width));
            transpose::<S, T, V::Block>(simd, columns, width, panel);
        }
    }
}

/// Writes a column-major matrix by rows that are `stride` apart, in squares of 128-bit vectors.
#[inline(always)]
fn transpose<S: Simd, T: Lanes, V: SimdBase<S, Element = T>>(
    simd: S,
    source: Matrix<T>,
    stride: usize,
    out: &mut [T],
) {
    let side = V::LEN;
    let (rows, cols) = (source.rows(), source.cols());
    let (square_rows, square_cols) = (rows - rows % side, cols - cols % side);
    assert!(source.row_stride == 1 && side <= 4 && cols <= stride && rows * stride <= out.len());
    for col in (0..square_cols).step_by(side) {
        for row in (0..square_rows).step_by(side) {
            let mut square = [V::splat(simd, T::ZERO); 4];
            for (i, vector) in square[..side].iter_mut().enumerate() {
                let at = (col + i) * source.col_stride + row;
                // SAFETY: these are rows `row..row + side` of a column of `source`.
                *vector = V::from_slice(simd, unsafe { source.data.get_unchecked(at..at + side) });
            }
            for _ in 0..side.ilog2() {
                let before = square;
                for i in 0..side / 2 {
                    (square[2 * i], square[2 * i + 1]) = before[i].interleave(before[i + side / 2]);
                }
            }
            for (i, vector) in square[..side].iter().enumerate() {
                let at = (row + i) * stride + col;
                // SAFETY: the row is below `rows` and the columns below `stride`; see the
                // assertion.
                vector.store_slice(unsafe { out.get_unchecked_mut(at..at + side) });
            }
        }
    }
    for col in 0..cols {
        for row in if col < square_cols { square_rows } else { 0 }..rows {
            out[row * stride + col] = source.at(row, col);
        }
    }
}
