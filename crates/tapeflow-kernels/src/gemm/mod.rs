//! Matrix products.

mod blocks;
mod matrix;
mod pack;
mod right;
mod tiles;

pub(crate) use blocks::{multiply_in_blocks, pack_whole, panel_width};
pub use matrix::{Matrix, MatrixMut};
pub use right::{Packed, Right, with_packed};

use crate::buffer::{Buffer, OutOfMemory};
use crate::parallel::{TASKS_PER_THREAD, for_rows, part, try_in_tasks};
use crate::{Number, threads};

/// What becomes of the values that the output held.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Store {
    /// The product replaces them.
    Overwrite,
    /// The product is added to them.
    Accumulate,
}

/// The fewest multiply-adds that repay another thread.
const WORK_PER_THREAD: usize = 1 << 18;
/// The largest output of which each thread may have a copy.
const MOST_COPIED_ELEMENTS: usize = 1 << 16;

/// The fewest rows and columns to which a thread's share is cut further.
const LEAST_BLOCK: (usize, usize) = (240, 128);

/// How many threads should share `work` multiply-adds.
pub(crate) fn threads_for(work: usize) -> usize {
    match work / WORK_PER_THREAD {
        0 | 1 => 1,
        worthwhile => worthwhile.min(threads::count()),
    }
}

/// How many tasks `threads` should share, where more tasks cost nothing.
pub(crate) fn tasks_for(threads: usize) -> usize {
    if threads == 1 { 1 } else { threads * TASKS_PER_THREAD }
}

/// Multiplies `a` by `b` into the contiguous matrix `c`.
pub fn gemm<'b, T: Number>(
    a: Matrix<T>,
    b: impl Into<Right<'b, T>>,
    c: &mut [T],
    store: Store,
) -> Result<(), OutOfMemory> {
    share(a, b.into(), c, store)
}

fn share<T: Number>(
    a: Matrix<T>,
    b: Right<T>,
    c: &mut [T],
    store: Store,
) -> Result<(), OutOfMemory> {
    let (m, (depth, n)) = (a.rows(), b.shape());
    if let Right::Plain(b) = b
        && (n == 1 && m > 1 && a.col_stride != 1)
    {
        // A column fills one lane of each vector. Its transpose is a row, and lies the same.
        return share(b.transposed(), a.transposed().into(), c, store);
    }
    // Narrow operands cost as much as a whole vector of columns.
    let threads = threads_for((m * n.max(8)).saturating_mul(depth));
    if threads == 1 {
        T::multiply(a, b, MatrixMut::new(c, m, n), store);
    } else if depth >= 2 * m.max(n) && m * n <= MOST_COPIED_ELEMENTS {
        // A weight's gradient: each thread keeps to the rows of the batch that it already holds.
        sum_of_parts(c, threads, store, &|index, partial| {
            let range = part(depth, 1, index, threads);
            let (a, b) = (a.block(0..m, range.clone()), b.block(range, 0..n));
            T::multiply(a, b, MatrixMut::new(partial, m, n), Store::Overwrite);
            Ok(())
        })?;
    } else {
        let (down, across) = grid(m, n, threads);
        // Smaller blocks let a fast thread relieve a slow one. They stay tall enough to repay
        // packing.
        let down = down * (m / down / LEAST_BLOCK.0).clamp(1, TASKS_PER_THREAD);
        let across = across * (n / across / LEAST_BLOCK.1).clamp(1, TASKS_PER_THREAD);
        let rows = |index| part(m, 2, index, down);
        let cols = |index| part(n, b.column_unit(), index, across);
        MatrixMut::new(c, m, n).for_blocks((down, &rows), (across, &cols), &|rows, cols, c| {
            T::multiply(a.block(rows, 0..depth), b.block(0..depth, cols), c, store);
        });
    }
    Ok(())
}

/// Cuts an `m` by `n` output into `threads` blocks so that each thread has the least to read.
fn grid(m: usize, n: usize, threads: usize) -> (usize, usize) {
    let grids = (1..=threads).filter(|&down| threads.is_multiple_of(down));
    // Columns count double because they are packed as well as read.
    let cost =
        |&(down, across): &(usize, usize)| m.div_ceil(down) + 2 * n.div_ceil(16 * across) * 16;
    grids.map(|down| (down, threads / down)).min_by_key(cost).unwrap_or((1, 1))
}

/// Fills one part of a sum, given its number.
pub(crate) type Part<'a, T> = dyn Fn(usize, &mut [T]) -> Result<(), OutOfMemory> + Sync + 'a;

/// Computes `parts` arrays in parallel and stores their sum in `out`.
pub(crate) fn sum_of_parts<T: Number>(
    out: &mut [T],
    parts: usize,
    store: Store,
    compute: &Part<T>,
) -> Result<(), OutOfMemory> {
    if parts == 1 && store == Store::Overwrite {
        return compute(0, out);
    }
    let mut buffer = Buffer::of::<T>(out.len().saturating_mul(parts))?;
    let partials = buffer.typed::<T>();
    try_in_tasks(&mut *partials, parts, parts, &|range, partial| compute(range.start, partial))?;
    let len = out.len();
    for_rows(out, len, partials.len(), |range, out| {
        for (index, partial) in partials.chunks_exact(len).enumerate() {
            let terms = &partial[range.clone()];
            if index == 0 && store == Store::Overwrite {
                out.copy_from_slice(terms);
            } else {
                out.iter_mut().zip(terms).for_each(|(total, &term)| *total = total.plus(term));
            }
        }
    });
    Ok(())
}

/// Fills `c` with `count` products, whose operands `operands` gives by number.
pub fn batched<'a, T: Number>(
    count: usize,
    operands: &(dyn Fn(usize) -> (Matrix<'a, T>, Matrix<'a, T>) + Sync),
    c: &mut [T],
) -> Result<(), OutOfMemory> {
    if c.is_empty() {
        return Ok(());
    }
    let size = c.len() / count;
    let threads = threads_for(c.len().saturating_mul(operands(0).0.cols().max(16)));
    // With too few products to go round evenly, each is shared instead.
    let whole = count.is_multiple_of(threads) || count >= 4 * threads;
    try_in_tasks(c, count, if whole { tasks_for(threads) } else { 1 }, &|range, c| {
        for (index, c) in range.zip(c.chunks_exact_mut(size)) {
            let (a, b) = operands(index);
            gemm(a, b, c, Store::Overwrite)?;
        }
        Ok(())
    })
}

/// The product for integers and complex numbers.
pub(crate) fn multiply_plainly<T: Number>(
    a: Matrix<T>,
    b: Right<T>,
    mut c: MatrixMut<T>,
    store: Store,
) {
    for i in 0..a.rows() {
        let row = c.row(i);
        if store == Store::Overwrite {
            row.fill(T::ZERO);
        }
        for k in 0..a.cols() {
            let factor = a.at(i, k);
            for (j, total) in row.iter_mut().enumerate() {
                *total = total.plus(factor.times(b.at(k, j)));
            }
        }
    }
}

/// Packs `b` for [`multiply_plainly`], as one panel.
pub(crate) fn pack_plainly<T: Number>(b: Matrix<T>, out: &mut [T]) {
    for (index, out) in out.iter_mut().enumerate() {
        *out = b.at(index / b.cols(), index % b.cols());
    }
}
