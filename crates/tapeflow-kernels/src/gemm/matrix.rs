//! Views of matrices. Their constructors check bounds once, so that kernels need not.

use std::marker::PhantomData;
use std::ops::Range;

use crate::epilogue::Step;
use crate::threads;

/// What becomes of the values that the output held.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Store {
    /// The product replaces them.
    Overwrite,
    /// The product is added to them.
    Accumulate,
}

/// A matrix that is stored by rows or by columns.
#[derive(Debug, Clone, Copy)]
pub struct Matrix<'a, T> {
    /// Reaches at least to the last element, if there is one.
    pub(super) data: &'a [T],
    rows: usize,
    cols: usize,
    pub(super) row_stride: usize,
    pub(super) col_stride: usize,
}

impl<'a, T: Copy> Matrix<'a, T> {
    /// The row-major matrix at the start of `data`.
    pub fn new(data: &'a [T], rows: usize, cols: usize) -> Self {
        assert!(rows.checked_mul(cols).is_some_and(|len| len <= data.len()));
        Self { data, rows, cols, row_stride: cols, col_stride: 1 }
    }

    /// The transpose, which moves nothing.
    pub fn transposed(self) -> Self {
        Self {
            data: self.data,
            rows: self.cols,
            cols: self.rows,
            row_stride: self.col_stride,
            col_stride: self.row_stride,
        }
    }

    /// The same layout, over as many elements of another type.
    pub(super) fn with_data<U>(self, data: &'a [U]) -> Matrix<'a, U> {
        assert_eq!(data.len(), self.data.len());
        let Self { rows, cols, row_stride, col_stride, .. } = self;
        Matrix { data, rows, cols, row_stride, col_stride }
    }

    /// The number of rows.
    pub fn rows(&self) -> usize {
        self.rows
    }

    /// The number of columns.
    pub fn cols(&self) -> usize {
        self.cols
    }

    #[inline(always)]
    pub(super) fn at(&self, row: usize, col: usize) -> T {
        self.data[row * self.row_stride + col * self.col_stride]
    }

    /// Row number `index` of a matrix that is stored by rows.
    #[inline(always)]
    pub(crate) fn row(&self, index: usize) -> &'a [T] {
        assert!(self.col_stride == 1 && index < self.rows);
        &self.data[index * self.row_stride..][..self.cols]
    }

    #[inline(always)]
    pub(crate) fn block(self, rows: Range<usize>, cols: Range<usize>) -> Self {
        assert!(rows.end <= self.rows && cols.end <= self.cols);
        let data = if rows.is_empty() || cols.is_empty() {
            &[]
        } else {
            &self.data[rows.start * self.row_stride + cols.start * self.col_stride..]
        };
        Self { data, rows: rows.len(), cols: cols.len(), ..self }
    }
}

/// A block of a row-major matrix, borrowed exclusively. Blocks side by side interleave in memory,
/// which a slice cannot express.
pub struct MatrixMut<'a, T> {
    start: *mut T,
    rows: usize,
    cols: usize,
    row_stride: usize,
    /// What a product does to each element once it is complete.
    pub(super) steps: &'a [Step<'a, T>],
    /// The row and the column of the first element, as the steps count them.
    pub(super) corner: [usize; 2],
    _borrow: PhantomData<&'a mut [T]>,
}

/// How an axis is cut: the number of parts, and each part's range.
type Cut<'a> = (usize, &'a (dyn Fn(usize) -> Range<usize> + Sync));
type BlockTask<'a, T> = dyn Fn(Range<usize>, Range<usize>, MatrixMut<T>) + Sync + 'a;

// SAFETY: like `&mut [T]`, a block is the only way to its elements, and sharing it gives no access.
unsafe impl<T: Send + Sync> Sync for MatrixMut<'_, T> {}

impl<'a, T: Send + Sync> MatrixMut<'a, T> {
    pub(crate) fn new(data: &'a mut [T], rows: usize, cols: usize) -> Self {
        assert_eq!(rows.checked_mul(cols), Some(data.len()));
        let (start, row_stride) = (data.as_mut_ptr(), cols);
        Self { start, rows, cols, row_stride, steps: &[], corner: [0, 0], _borrow: PhantomData }
    }

    /// This matrix, as the rows from `first_row` on of a result that goes through `steps`.
    pub(super) fn with_steps(self, steps: &'a [Step<'a, T>], first_row: usize) -> Self {
        Self { steps, corner: [first_row, 0], ..self }
    }

    pub(crate) fn shape(&self) -> (usize, usize) {
        (self.rows, self.cols)
    }

    /// Row number `index`.
    #[inline(always)]
    pub(super) fn row(&mut self, index: usize) -> &mut [T] {
        assert!(index < self.rows);
        let start = self.start.wrapping_add(index * self.row_stride);
        // SAFETY: the row lies within the block, which `self` borrows exclusively.
        unsafe { std::slice::from_raw_parts_mut(start, self.cols) }
    }

    /// A part of this block.
    #[inline(always)]
    pub(crate) fn block(&mut self, rows: Range<usize>, cols: Range<usize>) -> MatrixMut<'_, T> {
        // SAFETY: the result keeps `self` borrowed, so no other block can overlap it.
        unsafe { self.block_unchecked(rows, cols) }
    }

    /// # Safety
    ///
    /// No other block in use may overlap this one.
    #[inline(always)]
    unsafe fn block_unchecked(&self, rows: Range<usize>, cols: Range<usize>) -> MatrixMut<'_, T> {
        assert!(rows.start <= rows.end && rows.end <= self.rows);
        assert!(cols.start <= cols.end && cols.end <= self.cols);
        MatrixMut {
            start: self.start.wrapping_add(rows.start * self.row_stride + cols.start),
            rows: rows.len(),
            cols: cols.len(),
            row_stride: self.row_stride,
            steps: self.steps,
            corner: [self.corner[0] + rows.start, self.corner[1] + cols.start],
            _borrow: PhantomData,
        }
    }

    /// Calls `task` in parallel on each block of a grid.
    pub(crate) fn for_blocks(self, down: Cut, across: Cut, task: &BlockTask<T>) {
        let ranges = |(parts, range): Cut| {
            let ranges: smallvec::SmallVec<[_; 4]> = (0..parts).map(range).collect();
            assert!(ranges.windows(2).all(|pair| pair[0].end <= pair[1].start));
            assert!(ranges.iter().all(|range| range.start <= range.end));
            ranges
        };
        let (down, across) = (ranges(down), ranges(across));
        threads::run(down.len() * across.len(), &|index| {
            let (rows, cols) = (&down[index / across.len()], &across[index % across.len()]);
            // SAFETY: the ranges of each axis are disjoint, and each index comes up once.
            let block = unsafe { self.block_unchecked(rows.clone(), cols.clone()) };
            task(rows.clone(), cols.clone(), block);
        });
    }
}
