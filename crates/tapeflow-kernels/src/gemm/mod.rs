//! Matrix products.

mod ahead;
mod blocks;
mod half;
mod matrix;
mod multiply;
mod pack;
mod plain;
mod right;
mod small;
mod thin;
mod tiles;

pub use half::{Half, gemm_by_halves};
pub use matrix::{Matrix, MatrixMut, Store};
pub use multiply::{Multiply, with_packed};
pub use right::{Packed, Right};

use crate::buffer::{Buffer, OutOfMemory};
use crate::epilogue::Output;
use crate::parallel::{TASKS_PER_THREAD, even_part, for_rows, part, runs, try_in_tasks};
use crate::{Number, threads};

/// The fewest multiply-adds that repay another thread.
const WORK_PER_THREAD: usize = 1 << 18;
/// The largest output of which each thread may have a copy.
const MAX_COPIED_ELEMENTS: usize = 1 << 16;

/// The fewest rows and columns to which a thread's share is cut further.
const MIN_BLOCK: (usize, usize) = (240, 128);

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
pub fn gemm<'b, T: Multiply>(
    a: Matrix<T>,
    b: impl Into<Right<'b, T>>,
    c: &mut [T],
    store: Store,
) -> Result<(), OutOfMemory> {
    share(a, b.into(), c.into(), store)
}

/// As [`gemm`], into a result that has an epilogue.
pub fn gemm_into<T: Multiply>(
    a: Matrix<T>,
    b: Right<T>,
    out: Output<T>,
    store: Store,
) -> Result<(), OutOfMemory> {
    /// So many bytes of the result are still in the cache when they are finished.
    const BAND_BYTES: usize = 128 << 10;
    let Output { values, first_row, epilogue } = out;
    let Some(finish) = epilogue.finish.filter(|_| !values.is_empty()) else {
        return share(a, b, Output { values, first_row, epilogue }, store);
    };
    let (m, (depth, n)) = (a.rows(), b.shape());
    // Each band reads all of `b`, and must be tall enough to repay that.
    let height = (BAND_BYTES / size_of::<T>() / n).max(depth.min(MIN_BLOCK.0)).next_multiple_of(24);
    let threads = threads_for(values.len().saturating_mul(depth));
    let tasks = (m / height / threads * threads).clamp(1, tasks_for(threads));
    try_in_tasks(values, m, tasks, &|rows, values| {
        let height =
            if tasks < threads { m } else { even_part(rows.len(), height).next_multiple_of(6) };
        runs(rows.len(), height).try_for_each(|band| {
            let values = &mut values[band.start * n..band.end * n];
            let band = rows.start + band.start..rows.start + band.end;
            let first_row = first_row + band.start;
            share(a.block(band, 0..depth), b, Output { values, first_row, epilogue }, store)?;
            finish(first_row * n, values);
            Ok(())
        })
    })
}

/// Takes `out`, whose rows have `width` elements and were not made by a product, through its epilogue.
pub(crate) fn finish_rows<T: Multiply>(out: Output<T>, width: usize) {
    let Output { values, first_row, epilogue } = out;
    if !epilogue.steps.is_empty() && width > 0 {
        let rows = values.len() / width;
        T::take_steps(MatrixMut::new(values, rows, width).with_steps(epilogue.steps, first_row));
    }
    epilogue.finish.inspect(|finish| finish(first_row * width, values));
}

/// Leaves out the epilogue's `finish`.
fn share<T: Multiply>(
    a: Matrix<T>,
    b: Right<T>,
    out: Output<T>,
    store: Store,
) -> Result<(), OutOfMemory> {
    let (m, (depth, n)) = (a.rows(), b.shape());
    let (c, steps) = (out.values, out.epilogue.steps);
    if let Right::Plain(b) = b
        && (n == 1 && m > 1 && a.col_stride != 1 && steps.is_empty())
    {
        // An output of one column would use one lane of each vector. The transposed product gives a
        // row, which has the same layout in memory.
        return share(b.transposed(), a.transposed().into(), c.into(), store);
    }
    // Narrow operands cost as much as a whole vector of columns.
    let threads = threads_for((m.max(thin::ROWS_PER_READ) * n.max(8)).saturating_mul(depth));
    if threads == 1 {
        T::multiply(a, b, MatrixMut::new(c, m, n).with_steps(steps, out.first_row), store);
    } else if depth >= 2 * m.max(n) && m * n <= MAX_COPIED_ELEMENTS && steps.is_empty() {
        // This is the shape of a weight's gradient, whose depth is the batch. Each thread sums over
        // the rows of the batch that are already in its cache.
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
        let down = down * (m / down / MIN_BLOCK.0).clamp(1, TASKS_PER_THREAD);
        let across = across * (n / across / MIN_BLOCK.1).clamp(1, TASKS_PER_THREAD);
        let rows = |index| part(m, 2, index, down);
        let cols = |index| part(n, b.column_unit(), index, across);
        let c = MatrixMut::new(c, m, n).with_steps(steps, out.first_row);
        c.for_blocks((down, &rows), (across, &cols), &|rows, cols, c| {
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
pub fn batched<'a, T: Multiply>(
    count: usize,
    operands: &(dyn Fn(usize) -> (Matrix<'a, T>, Matrix<'a, T>) + Sync),
    c: &mut [T],
) -> Result<(), OutOfMemory> {
    if c.is_empty() {
        return Ok(());
    }
    let size = c.len() / count;
    let threads = threads_for(c.len().saturating_mul(operands(0).0.cols().max(16)));
    // With too few products to give each thread the same number, the threads share each product.
    let whole = count.is_multiple_of(threads) || count >= 4 * threads;
    try_in_tasks(c, count, if whole { tasks_for(threads) } else { 1 }, &|range, c| {
        for (index, c) in range.zip(c.chunks_exact_mut(size)) {
            let (a, b) = operands(index);
            gemm(a, b, c, Store::Overwrite)?;
        }
        Ok(())
    })
}
