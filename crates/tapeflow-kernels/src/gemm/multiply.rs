//! Which product each type of number gets, and how its right operand is packed.

use num_complex::Complex;

use super::tiles::TILE_ROWS;
use super::{Matrix, MatrixMut, Packed, Right, Store, blocks, plain, thin};
use crate::Number;
use crate::buffer::{Memo, OutOfMemory};

const ONLY_REAL: &str = "only real numbers take steps";

/// A number whose matrices can be multiplied. Every [`Number`] is one.
pub trait Multiply: Number {
    /// The fastest matrix product for this type, on the calling thread alone.
    fn multiply(a: Matrix<Self>, b: Right<Self>, c: MatrixMut<Self>, store: Store) {
        assert!(c.steps.is_empty(), "{ONLY_REAL}");
        plain::multiply_plainly(a, b, c, store);
    }

    /// Applies the steps of `c` to what it holds.
    fn take_steps(c: MatrixMut<Self>) {
        assert!(c.steps.is_empty(), "{ONLY_REAL}");
    }

    /// How many of its `cols` columns a product reads of its right operand at a time.
    fn panel_width(cols: usize) -> usize {
        cols.max(1)
    }

    /// Writes `b` as panels of that width.
    fn pack(b: Matrix<Self>, out: &mut [Self]) {
        plain::pack_plainly(b, out);
    }
}

macro_rules! plainly {
    ($($type:ty),*) => { $(impl Multiply for $type {})* };
}
plainly!(i8, i16, i32, i64, u8, u16, u32, u64, Complex<f32>, Complex<f64>);

macro_rules! in_blocks {
    ($($type:ty),*) => {$(
        impl Multiply for $type {
            // Not inlined, so that the kernel is compiled only once, in this crate.
            #[inline(never)]
            fn multiply(a: Matrix<Self>, b: Right<Self>, c: MatrixMut<Self>, store: Store) {
                blocks::multiply_in_blocks(a, b, c, store);
            }

            #[inline(never)]
            fn take_steps(c: MatrixMut<Self>) {
                blocks::take_steps(c);
            }

            fn panel_width(cols: usize) -> usize {
                blocks::panel_width::<Self>(cols)
            }

            #[inline(never)]
            fn pack(b: Matrix<Self>, out: &mut [Self]) {
                blocks::pack_whole(b, out);
            }
        }
    )*};
}
in_blocks!(f32, f64);

impl<'a, T: Multiply> Packed<'a, T> {
    /// The elements that [`Multiply::pack`] writes for a matrix of this shape.
    pub(crate) fn len(rows: usize, cols: usize) -> usize {
        rows * cols.next_multiple_of(T::panel_width(cols))
    }

    /// What [`Multiply::pack`] wrote to `data`.
    pub(crate) fn new(data: &'a [T], rows: usize, cols: usize) -> Self {
        Self::of_width(data, rows, cols, T::panel_width(cols))
    }
}

/// Gives `body` the matrix `b`, by which it will multiply `rows` rows. If the `memo` of its buffer
/// has seen `b` before, `body` gets a packed copy.
pub fn with_packed<T: Multiply>(
    b: Matrix<T>,
    memo: Option<&Memo>,
    rows: usize,
    body: impl FnOnce(Right<T>) -> Result<(), OutOfMemory>,
) -> Result<(), OutOfMemory> {
    /// A matrix of fewer elements is packed in less time than it is looked up.
    const MIN_LEN: usize = 2048;
    /// Beside a product of more rows, packing takes no time.
    const MAX_ROWS: usize = 512;
    let (depth, cols) = (b.rows(), b.cols());
    let is_read_once = b.col_stride == 1 && rows <= TILE_ROWS || thin::suits(rows, b);
    let is_mostly_padding = Packed::<T>::len(depth, cols) > 2 * depth * cols;
    let pays = T::IS_HOT
        && depth * cols >= MIN_LEN
        && rows <= MAX_ROWS
        && !is_read_once
        && !is_mostly_padding;
    let Some(memo) = memo.filter(|_| pays) else { return body(b.into()) };
    let key = ("panels", [b.data.as_ptr().addr(), depth, cols, b.row_stride, b.col_stride]);
    let packed = memo.recall(key, Packed::<T>::len(depth, cols) * size_of::<T>(), &|out| {
        T::pack(b, out.typed());
        Ok(())
    })?;
    body(match &packed {
        Some(data) => Right::Packed(Packed::new(bytemuck::cast_slice(data), depth, cols)),
        None => Right::Unpacked(b),
    })
}
