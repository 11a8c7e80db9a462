//! Matrix products.

use tapeflow_kernels::reduce::Axis;
use tapeflow_kernels::strided::View;

use crate::array::whole;
use crate::shader::{MAX_STEPS, Shader};
use crate::{Array, Element, Fold, Gpu, Result};

const PRODUCT: &str = include_str!("../wgsl/product.wgsl");
/// The rows or the columns of a small tile. A large one has twice as many.
const TILE: usize = 64;
/// How many workgroups keep a large card busy. With fewer tiles than this, the inner dimension is
/// split among workgroups too.
const ENOUGH_GROUPS: usize = 256;
const MIN_TERMS: usize = 256;

const MATRICES: &str = "
fn left_lines(batch: u32, rows: vec4u) -> Places {
    return plain(left_matrix(batch) * p.rows * p.terms + rows * p.row_step);
}
fn right_lines(batch: u32, cols: vec4u) -> Places {
    return plain(right_matrix(batch) * p.cols * p.terms + cols * p.col_step);
}
fn left(rows: Places, term: u32) -> vec4f { return four_on_left(rows.at + term * p.left_step); }
fn right(cols: Places, term: u32) -> vec4f { return four_on_right(cols.at + term * p.right_step); }
";

/// One operand of a batch of products.
#[derive(Clone)]
pub struct Matrices {
    /// The matrices, one after the other.
    pub array: Array,
    /// Which of them each product takes.
    pub batch: View,
    /// The rows and the columns of each, as it is stored.
    pub dims: [usize; 2],
    /// Whether the product takes its transpose.
    pub is_transposed: bool,
}

impl Matrices {
    /// `count` matrices, one for each product.
    pub fn new(array: Array, count: usize, dims: [usize; 2]) -> Self {
        Self { array, batch: whole(count), dims, is_transposed: false }
    }

    pub(super) fn transposed(self) -> Self {
        Self { is_transposed: !self.is_transposed, ..self }
    }

    /// The size and the stride of the rows and of the columns, as the product sees them.
    fn axes(&self) -> [(usize, usize); 2] {
        let [rows, cols] = [(self.dims[0], self.dims[1]), (self.dims[1], 1)];
        if self.is_transposed { [cols, rows] } else { [rows, cols] }
    }
}

/// The sizes of a batch of products.
pub(super) struct Sizes {
    pub(super) batch: usize,
    pub(super) rows: usize,
    pub(super) cols: usize,
    pub(super) terms: usize,
    /// For each operand, whether the terms of a line are side by side in memory.
    pub(super) has_adjacent_terms: [bool; 2],
}

impl Gpu {
    /// `a · b`, for each of the batch.
    pub fn matmul(&self, a: &Matrices, b: &Matrices) -> Result<Array> {
        let ([(rows, row_step), (terms, left_step)], [(_, right_step), (cols, col_step)]) =
            (a.axes(), b.axes());
        let batch = a.batch.count();
        let shader = self
            .shader(MATRICES)
            .view("left_matrix", &a.batch)
            .view("right_matrix", &b.batch)
            .size("row_step", row_step)
            .size("col_step", col_step)
            .size("left_step", left_step)
            .size("right_step", right_step);
        let has_adjacent_terms = [left_step == 1, right_step == 1];
        self.product(
            shader,
            [&a.array, &b.array],
            Sizes { batch, rows, cols, terms, has_adjacent_terms },
        )
    }

    /// The products of the operands that `shader` reads from two arrays.
    pub(super) fn product(
        &self,
        shader: Shader,
        [lhs, rhs]: [&Array; 2],
        sizes: Sizes,
    ) -> Result<Array> {
        let Sizes { batch, rows, cols, terms, has_adjacent_terms } = sizes;
        if lhs.element != Element::F32 {
            return Err(crate::Error::NoKernel);
        }
        let (len, most_slices) = (batch * rows * cols, (terms / MIN_TERMS).max(1));
        let tiles = |size: usize, is_large: bool| size.div_ceil(TILE << u32::from(is_large));
        // Large tiles load less for each sum, but only if there are still enough of them.
        let is_large =
            2 * batch * tiles(rows, true) * tiles(cols, true) * most_slices >= ENOUGH_GROUPS;
        let [is_tall, is_wide] = [rows, cols].map(|size| is_large && size > TILE);
        let (down, across) = (tiles(rows, is_tall), tiles(cols, is_wide));
        let slices = (ENOUGH_GROUPS / (batch * down * across).max(1)).clamp(1, most_slices);
        let slices = slices.max(terms.div_ceil(MAX_STEPS));

        let out = self.allocate(Element::F32, slices.saturating_mul(len))?;
        shader
            .include(PRODUCT)
            .flag("IS_TALL", is_tall)
            .flag("IS_WIDE", is_wide)
            .size("batch", batch)
            .size("rows", rows)
            .size("cols", cols)
            .size("terms", terms)
            .size("slice", terms.div_ceil(slices))
            .size("tiles_down", down)
            .size("tiles_across", across)
            .size("left_has_adjacent_terms", has_adjacent_terms[0].into())
            .size("right_has_adjacent_terms", has_adjacent_terms[1].into())
            .input("lhs", lhs)
            .input("rhs", rhs)
            .output("out", &out)
            .for_groups(slices * batch * down * across)?;
        if slices == 1 { Ok(out) } else { self.fold(Fold::Sum, &out, Axis::of(&[slices, len], 0)) }
    }
}
