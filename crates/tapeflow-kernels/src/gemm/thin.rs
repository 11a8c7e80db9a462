//! Products with so few rows that their time is that of reading the right operand.
//!
//! That operand is read once, in the order in which it lies, and may be of a narrower type.

use super::ahead::LINE_BYTES;
use super::tiles::block_depth;
use super::{Matrix, MatrixMut, Store};
use crate::buffer::with_scratch;
use crate::parallel::runs;
use crate::simd::{Isa, Lanes, Vector, for_groups, group, prefetch};

/// The most rows of such a product.
pub(super) const MAX_ROWS: usize = 3;
/// Reading the right operand takes as long as multiplying this many rows by it.
pub(super) const ROWS_PER_READ: usize = 4;
/// The lines of the right operand that are read side by side.
const LINES: usize = 4;
/// The lines are asked for this far ahead of their use. A thread's part of each is too short for the
/// processor's own prefetcher.
const BYTES_AHEAD: usize = 4 << 10;
/// The most elements in a vector.
const MAX_LANES: usize = 16;

/// Whether `rows` rows times `b` are such a product. Short lines would not repay starting on each.
pub(super) fn suits<T: Copy>(rows: usize, b: Matrix<T>) -> bool {
    rows <= MAX_ROWS && (if b.col_stride == 1 { b.cols() } else { b.rows() }) >= 64
}

/// A type in which the right operand of a product of `T` may be stored.
pub(super) trait Widen<T>: Copy {
    fn widen(self) -> T;
}

impl<T: Lanes> Widen<T> for T {
    #[inline(always)]
    fn widen(self) -> T {
        self
    }
}

/// A vector of the first of `values`.
#[inline(always)]
fn load<I: Isa, T: Lanes, S: Widen<T>>(isa: I, values: &[S]) -> T::Vector<I> {
    let (lanes, mut wide) = (T::Vector::<I>::LEN, [T::ZERO; MAX_LANES]);
    for (wide, value) in wide.iter_mut().zip(&values[..lanes]) {
        *wide = value.widen();
    }
    Vector::load(isa, &wide[..lanes])
}

/// How many elements lie between a row of `lines` and the one to ask for while it is read.
#[inline(always)]
fn lead<S: Copy>(lines: Matrix<S>) -> usize {
    let bytes = LINES * lines.cols() * size_of::<S>();
    BYTES_AHEAD.div_ceil(bytes.max(1)) * LINES * lines.row_stride
}

/// Asks for what lies `lead` elements past vector number `index` of each line, once for each line of
/// the cache.
#[inline(always)]
fn ask_ahead<S, const N: usize>(lines: [&[S]; N], index: usize, lanes: usize, lead: usize) {
    if (index * lanes * size_of::<S>()).is_multiple_of(LINE_BYTES) {
        lines.iter().for_each(|line| prefetch(line.as_ptr().wrapping_add(index * lanes + lead), 1));
    }
}

/// Leaves out the steps of `c`.
#[inline(never)]
pub(super) fn multiply<I: Isa, T: Lanes, S: Widen<T>>(
    isa: I,
    (a, b): (Matrix<T>, Matrix<S>),
    mut c: MatrixMut<T>,
    store: Store,
) {
    /// So many sums stay in the L1 cache.
    const COLS: usize = 3072;
    let (m, depth, n) = (a.rows(), a.cols(), b.cols());
    let is_by_rows = b.col_stride == 1;
    let (most_terms, most_cols) = (if is_by_rows { block_depth(depth) } else { COLS }, COLS / m);
    with_scratch((MAX_ROWS + 1) * COLS, |scratch: &mut [T]| {
        let (sums, factors) = scratch.split_at_mut(COLS);
        for terms in runs(depth, most_terms) {
            let factors = &mut factors[..m * terms.len()];
            for (i, row) in factors.chunks_exact_mut(terms.len()).enumerate() {
                row.iter_mut().zip(terms.clone()).for_each(|(factor, k)| *factor = a.at(i, k));
            }
            let adds = terms.start > 0 || store == Store::Accumulate;
            for cols in runs(n, most_cols) {
                let (b, sums) = (b.block(terms.clone(), cols.clone()), &mut sums[..m * cols.len()]);
                isa.enable(
                    #[inline(always)]
                    || {
                        match is_by_rows {
                            true => add_rows(isa, factors, b, sums),
                            false => dot_columns(isa, factors, b.transposed(), sums),
                        }
                        for (i, sums) in sums.chunks_exact(cols.len()).enumerate() {
                            for (out, &sum) in c.row(i)[cols.clone()].iter_mut().zip(sums) {
                                *out = if adds { sum + *out } else { sum };
                            }
                        }
                    },
                );
            }
        }
    });
}

/// Each row of `sums` becomes the sum of the rows of `b`, times a row of `factors`.
#[inline(always)]
fn add_rows<I: Isa, T: Lanes, S: Widen<T>>(isa: I, factors: &[T], b: Matrix<S>, sums: &mut [T]) {
    let (depth, n, lead) = (b.rows(), b.cols(), lead(b));
    sums.fill(T::ZERO);
    for_groups!(depth, [4, 1], |first, N| {
        let rows: [_; N] = std::array::from_fn(|k| b.row(first + k));
        for (sums, factors) in sums.chunks_exact_mut(n).zip(factors.chunks_exact(depth)) {
            add_lines::<I, T, S, N>(isa, group(factors, first), (rows, lead), sums);
        }
    });
}

#[inline(always)]
fn add_lines<I: Isa, T: Lanes, S: Widen<T>, const N: usize>(
    isa: I,
    factors: [T; N],
    (rows, lead): ([&[S]; N], usize),
    sums: &mut [T],
) {
    let (lanes, len) = (T::Vector::<I>::LEN, sums.len());
    let mut splats = [T::Vector::<I>::splat(isa, T::ZERO); N];
    for k in 0..N {
        assert!(rows[k].len() == len);
        splats[k] = Vector::splat(isa, factors[k]);
    }
    let whole = len - len % lanes;
    let (vectors, rest) = sums.split_at_mut(whole);
    for (index, out) in vectors.chunks_exact_mut(lanes).enumerate() {
        ask_ahead(rows, index, lanes, lead);
        let mut sum = Vector::load(isa, out);
        for k in 0..N {
            // SAFETY: by the assertion, each row is as long as `sums`.
            let values = unsafe { rows[k].get_unchecked(index * lanes..(index + 1) * lanes) };
            sum = splats[k].mul_add(load(isa, values), sum);
        }
        sum.store(out);
    }
    if !rest.is_empty() {
        let mut sum = Vector::load_first(isa, rest);
        for k in 0..N {
            sum = splats[k].mul_add(load_rest(isa, &rows[k][whole..]), sum);
        }
        sum.store_first(rest);
    }
}

/// A vector of `values`, which do not fill it.
#[inline(always)]
fn load_rest<I: Isa, T: Lanes, S: Widen<T>>(isa: I, values: &[S]) -> T::Vector<I> {
    let mut wide = [T::ZERO; MAX_LANES];
    wide.iter_mut().zip(values).for_each(|(wide, value)| *wide = value.widen());
    Vector::load(isa, &wide[..T::Vector::<I>::LEN])
}

/// Each row of `sums` becomes the dot products of a row of `factors` with each of `columns`.
#[inline(always)]
fn dot_columns<I: Isa, T: Lanes, S: Widen<T>>(
    isa: I,
    factors: &[T],
    columns: Matrix<S>,
    sums: &mut [T],
) {
    let (n, depth, lanes) = (columns.rows(), columns.cols(), T::Vector::<I>::LEN);
    let (whole, lead) = (depth - depth % lanes, lead(columns));
    for cols in runs(n, LINES) {
        // Past the end, the last column is taken again.
        let lines: [_; LINES] = std::array::from_fn(|j| columns.row((cols.start + j).min(n - 1)));
        for (sums, factors) in sums.chunks_exact_mut(n).zip(factors.chunks_exact(depth)) {
            let mut totals = [T::Vector::<I>::splat(isa, T::ZERO); LINES];
            for (index, factors) in factors[..whole].chunks_exact(lanes).enumerate() {
                ask_ahead(lines, index, lanes, lead);
                let factors: T::Vector<I> = Vector::load(isa, factors);
                for j in 0..LINES {
                    // SAFETY: each line has `depth` elements, as a row of `factors` has.
                    let values =
                        unsafe { lines[j].get_unchecked(index * lanes..(index + 1) * lanes) };
                    totals[j] = factors.mul_add(load(isa, values), totals[j]);
                }
            }
            for ((out, total), line) in sums[cols.clone()].iter_mut().zip(totals).zip(lines) {
                let (mut parts, mut len) = ([T::ZERO; MAX_LANES], lanes);
                total.store(&mut parts[..lanes]);
                while len > 1 {
                    len /= 2;
                    (0..len).for_each(|lane| parts[lane] += parts[lane + len]);
                }
                let rest = factors[whole..].iter().zip(&line[whole..]);
                *out = rest.fold(parts[0], |sum, (&factor, value)| sum + factor * value.widen());
            }
        }
    }
}
