//! The right operand of a product, which is read in panels of a few columns.

use std::ops::Range;

use super::Matrix;
use super::tiles::{Panels, TILE_ROWS};
use crate::Number;
use crate::buffer::{Memo, OutOfMemory};

/// A matrix, as it lies or already in the order in which a product reads it.
#[derive(Debug, Clone, Copy)]
pub enum Right<'a, T> {
    /// Each product packs it anew, a block at a time.
    Plain(Matrix<'a, T>),
    /// It has been packed ahead.
    Packed(Packed<'a, T>),
}

/// Row-major panels of equal width, side by side. The last is padded.
#[derive(Debug, Clone, Copy)]
pub struct Packed<'a, T> {
    data: &'a [T],
    rows: usize,
    cols: usize,
    pub(super) width: usize,
    panel_len: usize,
}

impl<'a, T: Number> Packed<'a, T> {
    /// The elements that [`Number::pack`] writes for a matrix of this shape.
    pub(crate) fn len(rows: usize, cols: usize) -> usize {
        rows * cols.next_multiple_of(T::panel_width(cols))
    }

    /// What [`Number::pack`] wrote to `data`.
    pub(crate) fn new(data: &'a [T], rows: usize, cols: usize) -> Self {
        Self::of_width(data, rows, cols, T::panel_width(cols))
    }

    pub(super) fn of_width(data: &'a [T], rows: usize, cols: usize, width: usize) -> Self {
        Self { data, rows, cols, width, panel_len: rows * width }
    }

    pub(super) fn panels(self) -> Panels<'a, T> {
        let Self { data, width, panel_len, .. } = self;
        Panels { data, width, row_stride: width, panel_stride: panel_len }
    }
}

impl<'a, T: Number> Right<'a, T> {
    pub(super) fn shape(&self) -> (usize, usize) {
        match self {
            Self::Plain(matrix) => (matrix.rows(), matrix.cols()),
            Self::Packed(packed) => (packed.rows, packed.cols),
        }
    }

    pub(super) fn at(&self, row: usize, col: usize) -> T {
        match self {
            Self::Plain(matrix) => matrix.at(row, col),
            Self::Packed(Packed { data, width, panel_len, .. }) => {
                data[col / width * panel_len + row * width + col % width]
            }
        }
    }

    /// What the first column of a [`block`](Self::block) should be a multiple of.
    pub(super) fn column_unit(&self) -> usize {
        if let Self::Packed(packed) = self { packed.width } else { 16 }
    }

    #[inline(always)]
    pub(super) fn block(self, rows: Range<usize>, cols: Range<usize>) -> Self {
        match self {
            Self::Plain(matrix) => Self::Plain(matrix.block(rows, cols)),
            Self::Packed(Packed { data, width, panel_len, .. }) => {
                let panels = if cols.start == 0 { 0 } else { cols.start / width };
                assert!(cols.is_empty() || panels * width == cols.start);
                let data = data.get(panels * panel_len + rows.start * width..).unwrap_or_default();
                Self::Packed(Packed { data, rows: rows.len(), cols: cols.len(), width, panel_len })
            }
        }
    }
}

impl<'a, T> From<Matrix<'a, T>> for Right<'a, T> {
    fn from(matrix: Matrix<'a, T>) -> Self {
        Self::Plain(matrix)
    }
}

/// Gives `body` the matrix `b`, by which it will multiply `rows` rows. It is packed, if the `memo`
/// of its buffer has seen it before.
pub fn with_packed<T: Number>(
    b: Matrix<T>,
    memo: Option<&Memo>,
    rows: usize,
    body: impl FnOnce(Right<T>) -> Result<(), OutOfMemory>,
) -> Result<(), OutOfMemory> {
    /// A matrix of fewer elements is packed in less time than it is looked up.
    const LEAST_LEN: usize = 2048;
    let (depth, cols) = (b.rows(), b.cols());
    let is_read_once = b.col_stride == 1 && rows <= TILE_ROWS;
    let is_mostly_padding = Packed::<T>::len(depth, cols) > 2 * depth * cols;
    let pays = T::IS_HOT && depth * cols >= LEAST_LEN && !is_read_once && !is_mostly_padding;
    let Some(memo) = memo.filter(|_| pays) else { return body(b.into()) };
    let key = ("panels", [b.data.as_ptr().addr(), depth, cols, b.row_stride, b.col_stride]);
    let packed = memo.recall(key, Packed::<T>::len(depth, cols) * size_of::<T>(), &|out| {
        T::pack(b, out.typed());
        Ok(())
    })?;
    body(match &packed {
        Some(data) => Right::Packed(Packed::new(bytemuck::cast_slice(data), depth, cols)),
        None => b.into(),
    })
}
