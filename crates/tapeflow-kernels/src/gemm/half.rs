//! Products whose right operand is in half precision, and is never widened as a whole.

use bytemuck::cast_slice;

use super::thin::{self, Widen};
use super::{Matrix, MatrixMut, Store, blocks, threads_for};
use crate::buffer::with_scratch;
use crate::parallel::{part, runs};
use crate::simd::{on_widest, vectorized};

/// The formats of sixteen bits.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Half {
    /// IEEE 754's binary16.
    F16,
    /// The upper half of an `f32`.
    Bf16,
}

/// The bits of a [`Half::Bf16`].
type Bf16 = u16;
/// The bits of a [`Half::F16`].
type F16 = i16;

impl Widen<f32> for Bf16 {
    #[inline(always)]
    fn widen(self) -> f32 {
        f32::from_bits(u32::from(self) << 16)
    }
}

impl Widen<f32> for F16 {
    #[inline(always)]
    fn widen(self) -> f32 {
        const ONE_EXPONENT: u32 = 1 << 23;
        const REBIAS: u32 = (127 - 15) * ONE_EXPONENT;
        let bits = i32::from(self) as u32;
        let (sign, size) = (bits & 1 << 31, (bits & 0x7fff) << 13);
        let normal = size + if size >= 31 * ONE_EXPONENT { 2 * REBIAS } else { REBIAS };
        // A subnormal is given a leading one, which is then subtracted.
        let least_normal = REBIAS + ONE_EXPONENT;
        let subnormal = f32::from_bits(size + least_normal) - f32::from_bits(least_normal);
        f32::from_bits(sign | if size < ONE_EXPONENT { subnormal.to_bits() } else { normal })
    }
}

/// Multiplies `a` by `b`, whose elements are the bits of numbers in `format`, into `c`.
pub fn gemm_by_halves(a: Matrix<f32>, (b, format): (Matrix<u16>, Half), c: &mut [f32]) {
    let (m, depth, n) = (a.rows(), a.cols(), b.cols());
    assert!(b.rows() == depth);
    if c.is_empty() || depth == 0 {
        return c.fill(0.0);
    }
    let across = threads_for((m.max(thin::ROWS_PER_READ) * n).saturating_mul(depth));
    let cols = |index| part(n, 32, index, across);
    MatrixMut::new(c, m, n).for_blocks((1, &|_| 0..m), (across, &cols), &|_, cols, c| {
        let b = b.block(0..depth, cols);
        match format {
            Half::Bf16 => multiply::<Bf16>(a, b, c),
            Half::F16 => multiply::<F16>(a, b.with_data(cast_slice(b.data)), c),
        }
    });
}

fn multiply<S: Widen<f32>>(a: Matrix<f32>, b: Matrix<S>, mut c: MatrixMut<f32>) {
    /// The side of a block that is widened at once.
    const SIDE: usize = 192;
    let (m, depth, n) = (a.rows(), a.cols(), b.cols());
    if m <= thin::MAX_ROWS {
        return on_widest!(isa => thin::multiply(isa, (a, b), c, Store::Overwrite));
    }
    with_scratch(SIDE * SIDE, |wide: &mut [f32]| {
        for terms in runs(depth, SIDE) {
            let store = if terms.start == 0 { Store::Overwrite } else { Store::Accumulate };
            for cols in runs(n, SIDE) {
                let block = b.block(terms.clone(), cols.clone());
                let block = match block.col_stride {
                    1 => widened(block, wide),
                    _ => widened(block.transposed(), wide).transposed(),
                };
                let (a, c) = (a.block(0..m, terms.clone()), c.block(0..m, cols));
                blocks::multiply_in_blocks(a, block.into(), c, store);
            }
        }
    });
}

/// A copy in `out` of a matrix that is stored by rows.
fn widened<'a, S: Widen<f32>>(source: Matrix<S>, out: &'a mut [f32]) -> Matrix<'a, f32> {
    vectorized(
        #[inline(always)]
        || {
            for (index, row) in (0..source.rows()).zip(out.chunks_exact_mut(source.cols())) {
                row.iter_mut().zip(source.row(index)).for_each(|(to, from)| *to = from.widen());
            }
        },
    );
    Matrix::new(out, source.rows(), source.cols())
}
