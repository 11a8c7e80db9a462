//! The product by its definition, which serves integers and complex numbers.

use super::{Matrix, MatrixMut, Right, Store};
use crate::Number;

pub(super) fn multiply_plainly<T: Number>(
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
pub(super) fn pack_plainly<T: Number>(b: Matrix<T>, out: &mut [T]) {
    for (index, out) in out.iter_mut().enumerate() {
        *out = b.at(index / b.cols(), index % b.cols());
    }
}
