//! The register-tiled product of real matrices.
//!
//! A block of the right operand is packed into narrow panels that stay in the L2 cache. Six rows of
//! the left operand, read where they lie, then meet each panel in turn, with their tile of the
//! output held in registers.

use fearless_simd::{Level, Simd, SimdBase, SimdFloat, SimdFloatElement, dispatch};

use super::{Matrix, MatrixMut, Store, pack};
use crate::Real;
use crate::buffer::with_scratch;

const TILE_ROWS: usize = 6;
/// The most terms that a tile sums before it is stored.
const BLOCK_DEPTH: usize = 320;
/// The size of a packed block of the right operand.
const BLOCK_BYTES: usize = 200 << 10;
/// Rows of a column-major left operand that are packed at once: whole tiles and whole cache lines.
const STRIP_ROWS: usize = 48;
/// An operand that spans no more than this is read in place, whatever its strides.
const COMPACT_BYTES: usize = 24 << 10;

/// A real type, and its widest vector.
pub(crate) trait Lanes: Real + SimdFloatElement {
    type Vector<S: Simd>: SimdFloat<S, Element = Self>;
}

impl Lanes for f32 {
    type Vector<S: Simd> = S::f32s;
}

impl Lanes for f64 {
    type Vector<S: Simd> = S::f64s;
}

pub(crate) fn multiply_in_tiles<T: Lanes>(
    a: Matrix<T>,
    b: Matrix<T>,
    c: MatrixMut<T>,
    store: Store,
) {
    dispatch!(Level::new(), simd => multiply_on(simd, a, b, c, store));
}

#[inline(always)]
fn multiply_on<S: Simd, T: Lanes>(
    simd: S,
    a: Matrix<T>,
    b: Matrix<T>,
    c: MatrixMut<T>,
    store: Store,
) {
    let lanes = T::Vector::<S>::LEN;
    let has_32_registers = cfg!(target_arch = "aarch64") || size_of::<T::Vector<S>>() == 64;
    if b.cols() <= lanes {
        multiply::<S, T, T::Vector<S>, 1>(simd, a, b, c, store);
    } else if has_32_registers && b.cols() > 2 * lanes {
        multiply::<S, T, T::Vector<S>, 4>(simd, a, b, c, store);
    } else {
        multiply::<S, T, T::Vector<S>, 2>(simd, a, b, c, store);
    }
}

/// The product, in tiles that are `N` vectors wide.
fn multiply<S: Simd, T: Lanes, V: SimdFloat<S, Element = T>, const N: usize>(
    simd: S,
    a: Matrix<T>,
    b: Matrix<T>,
    mut c: MatrixMut<T>,
    store: Store,
) {
    let (m, depth, n) = (a.rows(), a.cols(), b.cols());
    assert!(b.rows() == depth && c.shape() == (m, n));
    if m == 0 || n == 0 || depth == 0 {
        return super::multiply_plainly(a, b, c, store);
    }
    let width = N * V::LEN;
    let block_depth = depth.div_ceil(depth.div_ceil(BLOCK_DEPTH));
    let most_cols = (BLOCK_BYTES / size_of::<T>() / block_depth / width).max(1) * width;
    let block_cols = n.div_ceil(n.div_ceil(most_cols)).next_multiple_of(width);
    let is_compact = |stride: usize| stride * block_depth * size_of::<T>() <= COMPACT_BYTES;
    let pack_a = a.col_stride != 1 && n > width && !is_compact(a.col_stride);
    let b_in_place = b.col_stride == 1 && (m <= TILE_ROWS || is_compact(b.row_stride));

    with_scratch(block_depth * (block_cols + STRIP_ROWS), |scratch: &mut [T]| {
        let (packed_b, packed_a) = scratch.split_at_mut(block_depth * block_cols);
        for first_term in (0..depth).step_by(block_depth) {
            let terms = first_term..depth.min(first_term + block_depth);
            let store = if first_term == 0 { store } else { Store::Accumulate };
            for first_col in (0..n).step_by(block_cols) {
                let cols = first_col..n.min(first_col + block_cols);
                let b = b.block(terms.clone(), cols.clone());
                let panels = Panels::new::<S, V, N>(simd, b, b_in_place, packed_b);
                for first_row in (0..m).step_by(STRIP_ROWS) {
                    let rows = first_row..m.min(first_row + STRIP_ROWS);
                    let mut a = a.block(rows.clone(), terms.clone());
                    if pack_a {
                        a = pack_strip::<S, T, V>(simd, a, packed_a);
                    }
                    strip::<S, T, V, N>(simd, a, &panels, c.block(rows, cols.clone()), store);
                }
            }
        }
    });
}

/// Gathers the columns of a strip, which lie far apart, into one column-major run.
#[inline(always)]
fn pack_strip<'a, S: Simd, T: Lanes, V: SimdFloat<S, Element = T>>(
    simd: S,
    a: Matrix<T>,
    out: &'a mut [T],
) -> Matrix<'a, T> {
    simd.vectorize(
        #[inline(always)]
        || pack::panels::<S, T, V>(simd, a.transposed(), STRIP_ROWS, out),
    );
    Matrix::new(out, a.cols(), STRIP_ROWS).transposed().block(0..a.rows(), 0..a.cols())
}

/// A block of the right operand, as panels that are one tile wide.
struct Panels<'a, T> {
    /// The whole panels that are read where they lie.
    in_place: Matrix<'a, T>,
    /// The panels after those.
    packed: &'a [T],
}

impl<'a, T: Lanes> Panels<'a, T> {
    #[inline(always)]
    fn new<S: Simd, V: SimdFloat<S, Element = T>, const N: usize>(
        simd: S,
        b: Matrix<'a, T>,
        in_place: bool,
        packed: &'a mut [T],
    ) -> Self {
        let width = N * V::LEN;
        let first_packed = if in_place { b.cols() / width * width } else { 0 };
        if first_packed < b.cols() {
            let rest = b.block(0..b.rows(), first_packed..b.cols());
            simd.vectorize(
                #[inline(always)]
                || pack::panels::<S, T, V>(simd, rest, N * V::LEN, packed),
            );
        }
        Self { in_place: b.block(0..b.rows(), 0..first_packed), packed }
    }

    /// The panel that starts at column `col`.
    #[inline(always)]
    fn at(&self, col: usize, width: usize) -> Matrix<'a, T> {
        let depth = self.in_place.rows();
        match col.checked_sub(self.in_place.cols()) {
            None => self.in_place.block(0..depth, col..col + width),
            Some(packed_col) => Matrix::new(&self.packed[packed_col * depth..], depth, width),
        }
    }
}

/// Multiplies some rows of the left operand by every panel.
#[inline(always)]
fn strip<S: Simd, T: Lanes, V: SimdFloat<S, Element = T>, const N: usize>(
    simd: S,
    a: Matrix<T>,
    panels: &Panels<T>,
    mut c: MatrixMut<T>,
    store: Store,
) {
    let (m, n) = c.shape();
    let mut first = 0;
    while first < m {
        // A last tile of one or two rows would wait on its few accumulators, so 8 rows go as 4 + 4.
        let height = match m - first {
            7 | 8 => 4,
            left => left.min(TILE_ROWS),
        };
        let rows = first..first + height;
        let (a, c) = (a.block(rows.clone(), 0..a.cols()), c.block(rows, 0..n));
        match height {
            1 => tile_row::<S, T, V, 1, N>(simd, a, panels, c, store),
            2 => tile_row::<S, T, V, 2, N>(simd, a, panels, c, store),
            3 => tile_row::<S, T, V, 3, N>(simd, a, panels, c, store),
            4 => tile_row::<S, T, V, 4, N>(simd, a, panels, c, store),
            5 => tile_row::<S, T, V, 5, N>(simd, a, panels, c, store),
            _ => tile_row::<S, T, V, 6, N>(simd, a, panels, c, store),
        }
        first += height;
    }
}

/// Multiplies `M` rows by every panel. Not inlined, so that each shape has the registers to itself.
#[inline(never)]
fn tile_row<S: Simd, T: Lanes, V: SimdFloat<S, Element = T>, const M: usize, const N: usize>(
    simd: S,
    a: Matrix<T>,
    panels: &Panels<T>,
    c: MatrixMut<T>,
    store: Store,
) {
    simd.vectorize(
        #[inline(always)]
        move || {
            let depth = a.cols();
            assert!(a.rows() == M && panels.in_place.rows() == depth);
            // With one stride known to be 1, the addresses in `a` take no arithmetic in the loop.
            if a.col_stride == 1 {
                let rows: [&[T]; M] = std::array::from_fn(|i| a.row(i));
                // SAFETY: each row has `depth` elements, as many as a panel has rows.
                tiles::<S, T, V, M, N>(
                    simd,
                    |i, k| unsafe { *rows[i].get_unchecked(k) },
                    panels,
                    c,
                    store,
                );
            } else {
                assert_eq!(a.row_stride, 1);
                // SAFETY: by the assertions, `a` has an element in row `i` and column `k`.
                let factor = |i, k| unsafe { *a.data.get_unchecked(i + k * a.col_stride) };
                tiles::<S, T, V, M, N>(simd, factor, panels, c, store);
            }
        },
    );
}

/// Fills `c` tile by tile. `factor(i, k)` is asked only for `i` below `M`, and rows `k` of a panel.
#[inline(always)]
fn tiles<S: Simd, T: Lanes, V: SimdFloat<S, Element = T>, const M: usize, const N: usize>(
    simd: S,
    factor: impl Fn(usize, usize) -> T + Copy,
    panels: &Panels<T>,
    mut c: MatrixMut<T>,
    store: Store,
) {
    let (width, n) = (N * V::LEN, c.shape().1);
    assert_eq!(c.shape().0, M);
    for col in (0..n).step_by(width) {
        let sums = sum_terms::<S, T, V, M, N>(simd, panels.at(col, width), factor);
        if col + width > n {
            return store_edge::<S, T, V, M, N>(sums, c.block(0..M, col..n), store);
        }
        for (i, sums) in sums.iter().enumerate() {
            store_vectors(simd, sums, &mut c.row(i)[col..col + width], store);
        }
    }
}

/// The sum over the panel's rows `k` of `factor(i, k)` times that row, for each `i` below `M`.
#[inline(always)]
fn sum_terms<S: Simd, T: Lanes, V: SimdFloat<S, Element = T>, const M: usize, const N: usize>(
    simd: S,
    panel: Matrix<T>,
    factor: impl Fn(usize, usize) -> T,
) -> [[V; N]; M] {
    const UNROLL: usize = 4;
    assert!(panel.cols() == N * V::LEN && panel.col_stride == 1);
    let mut sums = [[V::splat(simd, T::ZERO); N]; M];
    macro_rules! add_term {
        ($k:expr) => {
            let mut row = [V::splat(simd, T::ZERO); N];
            for (j, vector) in row.iter_mut().enumerate() {
                let at = $k * panel.row_stride + j * V::LEN;
                // SAFETY: by the assertion, these elements are in a row of the panel.
                *vector = V::from_slice(simd, unsafe { panel.data.get_unchecked(at..at + V::LEN) });
            }
            for (i, sums) in sums.iter_mut().enumerate() {
                let factor = V::splat(simd, factor(i, $k));
                for (sum, &vector) in sums.iter_mut().zip(&row) {
                    *sum = factor.mul_add(vector, *sum);
                }
            }
        };
    }
    let rounds = panel.rows() / UNROLL;
    for round in 0..rounds {
        for step in 0..UNROLL {
            add_term!(round * UNROLL + step);
        }
    }
    for k in rounds * UNROLL..panel.rows() {
        add_term!(k);
    }
    sums
}

#[inline(always)]
fn store_vectors<S: Simd, T: Lanes, V: SimdFloat<S, Element = T>, const N: usize>(
    simd: S,
    sums: &[V; N],
    out: &mut [T],
    store: Store,
) {
    for (&sum, out) in sums.iter().zip(out.chunks_exact_mut(V::LEN)) {
        match store {
            Store::Overwrite => sum.store_slice(out),
            Store::Accumulate => (sum + V::from_slice(simd, out)).store_slice(out),
        }
    }
}

/// Stores as much of a tile as the output has columns for.
#[inline(always)]
fn store_edge<S: Simd, T: Lanes, V: SimdFloat<S, Element = T>, const M: usize, const N: usize>(
    sums: [[V; N]; M],
    mut c: MatrixMut<T>,
    store: Store,
) {
    // Indexing the vectors by a variable would keep them in memory for the whole tile.
    let mut spilled = [[T::ZERO; 64]; M];
    for (sums, spilled) in sums.iter().zip(&mut spilled) {
        for (sum, out) in sums.iter().zip(spilled.chunks_exact_mut(V::LEN)) {
            sum.store_slice(out);
        }
    }
    for (i, spilled) in spilled.iter().enumerate() {
        for (out, &sum) in c.row(i).iter_mut().zip(spilled) {
            *out = if store == Store::Overwrite { sum } else { *out + sum };
        }
    }
}

#[cfg(test)]
mod tests {
    use fearless_simd::{f32x4, f32x16};

    use super::*;

    /// Covers the tile shapes of AVX-512 and NEON on whatever processor runs the tests.
    #[test]
    fn every_tile_shape_matches_the_plain_product() {
        fn check<S: Simd, V: SimdFloat<S, Element = f32>, const N: usize>(simd: S) {
            let values: Vec<f32> = (0..50_000).map(|i| (i * 7 % 11 - 5) as f32).collect();
            for (m, depth, n) in [(1, 1, 1), (8, 33, 64), (53, 331, 131)] {
                let layouts = |rows, cols| {
                    [
                        Matrix::new(&values, rows, cols),
                        Matrix::new(&values, cols, rows).transposed(),
                    ]
                };
                for (a, b) in layouts(m, depth).into_iter().zip(layouts(depth, n)) {
                    let (mut tiled, mut plain) = (vec![1.0; m * n], vec![1.0; m * n]);
                    let store = Store::Accumulate;
                    multiply::<S, f32, V, N>(simd, a, b, MatrixMut::new(&mut tiled, m, n), store);
                    super::super::multiply_plainly(a, b, MatrixMut::new(&mut plain, m, n), store);
                    assert_eq!(tiled, plain);
                }
            }
        }
        fn check_all<S: Simd>(simd: S) {
            check::<S, f32x16<S>, 4>(simd);
            check::<S, f32x4<S>, 4>(simd);
        }
        dispatch!(Level::baseline(), simd => check_all(simd));
    }
}
