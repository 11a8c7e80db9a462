//! Products so small that packing them, or choosing their tiles, would take longer than they do.

use super::{Matrix, MatrixMut, Store};
use crate::simd::{Isa, Lanes, Vector};

/// The most multiplications of whole vectors in such a product.
const MAX_STEPS: usize = 96;

#[inline(always)]
pub(super) fn is_small<I: Isa, T: Lanes>(a: Matrix<T>, b: Matrix<T>) -> bool {
    let vectors = b.cols().div_ceil(T::Vector::<I>::LEN);
    b.col_stride == 1 && (a.rows() * vectors).saturating_mul(a.cols()) <= MAX_STEPS
}

/// The terms are added in the order in which a tile adds them, so the results have the same bits.
pub(super) fn multiply<I: Isa, T: Lanes>(
    isa: I,
    a: Matrix<T>,
    b: Matrix<T>,
    mut c: MatrixMut<T>,
    store: Store,
) {
    isa.enable(
        #[inline(always)]
        move || {
            let lanes = T::Vector::<I>::LEN;
            for i in 0..a.rows() {
                for (out, col) in c.row(i).chunks_mut(lanes).zip((0..).step_by(lanes)) {
                    let len = out.len();
                    let mut sum = T::Vector::<I>::splat(isa, T::ZERO);
                    for k in 0..a.cols() {
                        let factor = T::Vector::<I>::splat(isa, a.at(i, k));
                        sum = factor.mul_add(
                            Vector::load_some(isa, &b.data[k * b.row_stride + col..][..len]),
                            sum,
                        );
                    }
                    if store == Store::Accumulate {
                        sum = sum + Vector::load_some(isa, out);
                    }
                    sum.store_some(out);
                }
            }
        },
    );
}
