//! Copying operands into the order in which the tiles read them.

use fearless_simd::{Simd, SimdBase};

use super::Matrix;
use crate::parallel::runs;
use crate::simd::{Isa, Lanes, prefetch};

const ROWS_AHEAD: usize = 6;

/// Lays `source` out as panels of `width` columns, each row-major. `width` is whole vectors, and
/// the last vector that holds anything is padded with zeros.
#[inline(never)]
pub(super) fn panels<I: Isa, T: Lanes>(isa: I, source: Matrix<T>, width: usize, out: &mut [T]) {
    isa.enable(
        #[inline(always)]
        || match source.col_stride {
            1 => copy_rows::<I, T, T::Vector<I>>(isa, source, width, out),
            _ => {
                let (rows, cols) = (source.rows(), source.cols());
                for (cols, panel) in runs(cols, width).zip(out.chunks_exact_mut(rows * width)) {
                    if cols.len() < width {
                        panel.fill(T::ZERO);
                    }
                    let columns = source.block(0..rows, cols);
                    transpose::<_, T, T::Short<_>>(isa.subset(), columns, width, panel);
                }
            }
        },
    );
}

#[inline(always)]
fn copy_rows<I: Isa, T: Lanes, V: crate::simd::Vector<I, T>>(
    isa: I,
    source: Matrix<T>,
    width: usize,
    out: &mut [T],
) {
    let (rows, cols) = (source.rows(), source.cols());
    let (whole, vectors) = (cols / width, width / V::LEN);
    for row in 0..rows {
        let values = source.row(row);
        for panel in 0..whole {
            let from = &values[panel * width..][..vectors * V::LEN];
            let to = &mut out[(panel * rows + row) * width..][..vectors * V::LEN];
            for (from, to) in from.chunks_exact(V::LEN).zip(to.chunks_exact_mut(V::LEN)) {
                // Rows that lie far apart are more than the processor's own prefetcher follows.
                prefetch(from.as_ptr().wrapping_add(ROWS_AHEAD * source.row_stride), 1);
                V::load(isa, from).store(to);
            }
        }
        let to = out.get_mut((whole * rows + row) * width..).unwrap_or_default();
        for (from, to) in values[whole * width..].chunks(V::LEN).zip(to.chunks_exact_mut(V::LEN)) {
            V::load_first(isa, from).store(to);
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
