//! A matrix that owns its elements, and products of its blocks.

use std::ops::{Index, IndexMut, Range};

use bytemuck::{cast_slice, cast_slice_mut};

use super::scalar::Scalar;
use crate::gemm::{Matrix, MatrixMut, Multiply, Store};

/// A row-major matrix. Indexing it gives a row.
#[derive(Clone)]
pub(super) struct Dense<T> {
    pub(super) values: Vec<T>,
    pub(super) rows: usize,
    pub(super) cols: usize,
}

/// A block of a [`Dense`] matrix, as real numbers. A complex element takes two columns.
pub(super) type View<'a> = Matrix<'a, f64>;

impl<T: Scalar> Dense<T> {
    pub(super) fn zeros(rows: usize, cols: usize) -> Self {
        Self { values: vec![T::ZERO; rows * cols], rows, cols }
    }

    pub(super) fn identity(rows: usize, cols: usize) -> Self {
        let mut identity = Self::zeros(rows, cols);
        (0..rows.min(cols)).for_each(|i| identity[i][i] = T::ONE);
        identity
    }

    pub(super) fn diagonal(&self) -> impl Iterator<Item = T> {
        (0..self.rows.min(self.cols)).map(|i| self[i][i])
    }

    pub(super) fn transposed(&self) -> Self {
        let mut transposed = Self::zeros(self.cols, self.rows);
        for row in 0..self.rows {
            self[row].iter().enumerate().for_each(|(col, &value)| transposed[col][row] = value);
        }
        transposed
    }

    pub(super) fn adjoint(&self) -> Self {
        self.transposed().map(T::conj)
    }

    /// Replaces a square matrix with its adjoint, in place.
    pub(super) fn mirror(&mut self) {
        let (side, values) = (self.rows, &mut self.values[..]);
        for i in 0..side {
            for j in 0..i + 1 {
                let (below, above) = (i * side + j, j * side + i);
                (values[below], values[above]) = (values[above].conj(), values[below].conj());
            }
        }
    }

    pub(super) fn map(mut self, function: impl Fn(T) -> T) -> Self {
        self.values.iter_mut().for_each(|value| *value = function(*value));
        self
    }

    /// Puts zeros above the diagonal.
    pub(super) fn lower_triangle(mut self) -> Self {
        (0..self.rows.min(self.cols)).for_each(|i| self[i][i + 1..].fill(T::ZERO));
        self
    }

    /// A copy of a block.
    pub(super) fn block(&self, rows: Range<usize>, cols: Range<usize>) -> Self {
        let mut values = Vec::with_capacity(rows.len() * cols.len());
        rows.clone().for_each(|row| values.extend_from_slice(&self[row][cols.clone()]));
        Self { values, rows: rows.len(), cols: cols.len() }
    }

    /// Overwrites the block whose first element is at `[row, col]`.
    pub(super) fn set_block(&mut self, [row, col]: [usize; 2], block: &Self) {
        (0..block.rows).for_each(|i| self[row + i][col..][..block.cols].copy_from_slice(&block[i]));
    }

    /// Two different rows.
    pub(super) fn pair(&mut self, first: usize, second: usize) -> [&mut [T]; 2] {
        let rows = [first, second].map(|row| row * self.cols..(row + 1) * self.cols);
        self.values.get_disjoint_mut(rows).expect("two rows of the matrix")
    }

    pub(super) fn view(&self, rows: Range<usize>, cols: Range<usize>) -> View<'_> {
        Matrix::new(cast_slice(&self.values), self.rows, self.cols * T::PARTS)
            .block(rows, cols.start * T::PARTS..cols.end * T::PARTS)
    }

    pub(super) fn whole(&self) -> View<'_> {
        self.view(0..self.rows, 0..self.cols)
    }

    pub(super) fn product(a: View, b: &Self) -> Self {
        let mut product = Self::zeros(a.rows(), b.cols);
        product.add_product([0, 0], a, b);
        product
    }

    /// Subtracts `a b` from the block whose first element is at `corner`.
    pub(super) fn subtract_product(&mut self, corner: [usize; 2], a: Self, b: &Self) {
        self.add_product(corner, a.map(T::neg).whole(), b);
    }

    fn add_product(&mut self, [row, col]: [usize; 2], a: View, b: &Self) {
        // Only real products are fast. A complex one is a real one in which each element of `b`
        // has become the 2×2 matrix that multiplies by it.
        let mut expanded = Vec::new();
        let real_b = if T::PARTS == 1 {
            b.whole()
        } else {
            expanded.reserve(4 * b.values.len());
            for row in 0..b.rows {
                expanded.extend_from_slice(cast_slice(&b[row]));
                expanded.extend(b[row].iter().flat_map(|z| [-z.im(), z.re()]));
            }
            Matrix::new(&expanded, 2 * b.rows, 2 * b.cols)
        };
        let values = cast_slice_mut(&mut self.values);
        let mut all = MatrixMut::new(values, self.rows, self.cols * T::PARTS);
        let block = all.block(row..row + a.rows(), col * T::PARTS..(col + b.cols) * T::PARTS);
        f64::multiply(a, real_b.into(), block, Store::Accumulate);
    }
}

impl<T> Index<usize> for Dense<T> {
    type Output = [T];

    fn index(&self, row: usize) -> &[T] {
        &self.values[row * self.cols..][..self.cols]
    }
}

impl<T> IndexMut<usize> for Dense<T> {
    fn index_mut(&mut self, row: usize) -> &mut [T] {
        &mut self.values[row * self.cols..][..self.cols]
    }
}
