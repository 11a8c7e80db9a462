//! The right operand of a product, which is read in panels of a few columns.

use std::ops::Range;

use super::Matrix;
use super::ahead::Ahead;
use super::tiles::Panels;
use crate::Number;

/// The right operand: a matrix as it is stored, or a copy in the order in which a product reads it.
#[derive(Debug, Clone, Copy)]
pub enum Right<'a, T> {
    /// Each product packs it anew, a block at a time.
    Plain(Matrix<'a, T>),
    /// As `Plain`, where another call may have a packed copy. Its sums keep the order of those.
    Unpacked(Matrix<'a, T>),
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
            Self::Plain(matrix) | Self::Unpacked(matrix) => (matrix.rows(), matrix.cols()),
            Self::Packed(packed) => (packed.rows, packed.cols),
        }
    }

    pub(super) fn at(&self, row: usize, col: usize) -> T {
        match self {
            Self::Plain(matrix) | Self::Unpacked(matrix) => matrix.at(row, col),
            Self::Packed(Packed { data, width, panel_len, .. }) => {
                data[col / width * panel_len + row * width + col % width]
            }
        }
    }

    /// Its memory, to be fetched before it is needed.
    pub(super) fn ahead(self) -> Ahead {
        match self {
            Self::Plain(matrix) | Self::Unpacked(matrix) => Ahead::of(matrix),
            Self::Packed(Packed { data, rows, cols, width, panel_len }) => {
                Ahead::runs(data, cols.div_ceil(width), rows * width, panel_len)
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
            Self::Unpacked(matrix) => Self::Unpacked(matrix.block(rows, cols)),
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
