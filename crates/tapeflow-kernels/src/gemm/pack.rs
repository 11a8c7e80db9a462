//! Copying operands into the order in which the tiles read them.

use std::ops::Range;

use fearless_simd::{Simd, SimdBase};

use super::Matrix;
use super::tiles::most_vectors;
use crate::parallel::runs;
use crate::simd::{Isa, Lanes, prefetch};

const ROWS_AHEAD: usize = 8;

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

/// Copies a left operand whose columns lie far apart, as bands of rows whose columns are next to
/// each other. Gives each band with its rows. A band stays in the L1 cache for all the panels.
#[inline(always)]
pub(super) fn bands<'a, I: Isa, T: Lanes>(
    isa: I,
    source: Matrix<T>,
    out: &'a mut [T],
) -> impl Iterator<Item = (Range<usize>, Matrix<'a, T>)> + use<'a, I, T> {
    const HEIGHT: usize = 12;
    let (rows, depth, columns) = (source.rows(), source.cols(), source.transposed());
    let bands = out.as_chunks_mut::<HEIGHT>().0;
    isa.enable(
        #[inline(always)]
        || {
            for k in 0..depth {
                let column = columns.row(k);
                prefetch(column.as_ptr().wrapping_add(ROWS_AHEAD * columns.row_stride), rows);
                let (whole, rest) = column.as_chunks::<HEIGHT>();
                for (band, &values) in whole.iter().enumerate() {
                    bands[band * depth + k] = values;
                }
                if !rest.is_empty() {
                    let last = &mut bands[whole.len() * depth + k];
                    (0..HEIGHT).for_each(|i| last[i] = rest.get(i).copied().unwrap_or(T::ZERO));
                }
            }
        },
    );
    runs(rows, HEIGHT).zip(out.chunks_exact(HEIGHT * depth)).map(move |(rows, band)| {
        (rows.clone(), Matrix::new(band, depth, HEIGHT).transposed().block(0..rows.len(), 0..depth))
    })
}

#[inline(always)]
fn copy_rows<I: Isa, T: Lanes, V: crate::simd::Vector<I, T>>(
    isa: I,
    source: Matrix<T>,
    width: usize,
    out: &mut [T],
) {
    let (rows, cols) = (source.rows(), source.cols());
    let whole = cols / width;
    match width / V::LEN {
        1 => copy_panels::<I, T, V, 1>(isa, source, whole, out),
        3 if const { most_vectors::<I>() > 2 } => {
            copy_panels::<I, T, V, 3>(isa, source, whole, out)
        }
        4 if const { most_vectors::<I>() > 2 } => {
            copy_panels::<I, T, V, 4>(isa, source, whole, out)
        }
        _ => copy_panels::<I, T, V, 2>(isa, source, whole, out),
    }
    if whole * width < cols {
        for (row, to) in (0..rows).zip(out[whole * rows * width..].chunks_exact_mut(width)) {
            let from = source.row(row)[whole * width..].chunks(V::LEN);
            for (from, to) in from.zip(to.chunks_exact_mut(V::LEN)) {
                V::load_some(isa, from).store(to);
            }
        }
    }
}

/// Copies the first `count` panels of `N` vectors.
#[inline(always)]
fn copy_panels<I: Isa, T: Lanes, V: crate::simd::Vector<I, T>, const N: usize>(
    isa: I,
    source: Matrix<T>,
    count: usize,
    out: &mut [T],
) {
    let (rows, stride, width) = (source.rows(), source.row_stride, N * V::LEN);
    assert!(count * width <= source.cols() && count * rows * width <= out.len());
    // A few rows go through all the panels together, so that reads and writes are both in order.
    for group in runs(rows, ROWS_AHEAD) {
        for panel in 0..count {
            for row in group.clone() {
                let (from, to) = (row * stride + panel * width, (panel * rows + row) * width);
                // Rows that lie far apart are more than the processor's own prefetcher follows.
                prefetch(source.data.as_ptr().wrapping_add(from + ROWS_AHEAD * stride), width);
                for at in (0..N).map(|vector| vector * V::LEN) {
                    // SAFETY: by the assertion, this vector is in the row and in the panel.
                    unsafe {
                        V::load(isa, source.data.get_unchecked(from + at..from + at + V::LEN))
                            .store(out.get_unchecked_mut(to + at..to + at + V::LEN));
                    }
                }
            }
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
