//! The filters' side of the products: their planes, whole or a block at a time.

use std::ops::Range;
use std::sync::Arc;

use super::transform::{PLANES, Planes, Runs, transform};
use crate::buffer::{Buffer, Memo, Memory, Result, with_scratch};
use crate::gemm::{Matrix, MatrixMut, Multiply, Packed, Right, Store};
use crate::parallel::runs;
use crate::simd::on_widest;

pub(super) const TAPS: usize = 9;
/// The planes of more pairs of channels than this would not stay in a core's cache. Reading them
/// back would cost more than making each block again, where it is needed.
const MAX_WHOLE_PAIRS: usize = 128 * 128;
/// The channels of a block, which is one panel wide.
const BLOCK_DEPTH: usize = 256;

pub(super) fn are_wide(channels: usize, features: usize) -> bool {
    channels * features > MAX_WHOLE_PAIRS
}

pub(super) struct Filters<'a> {
    taps: &'a [f32],
    channels: usize,
    features: usize,
    /// Whether the taps are turned about, for the convolution from the output back to the images.
    is_transposed: bool,
    whole: Option<Arc<Memory>>,
}

impl<'a> Filters<'a> {
    pub(super) fn new(
        (taps, memo): (&'a [f32], Option<&Memo>),
        [channels, features]: [usize; 2],
        is_transposed: bool,
    ) -> Result<Self> {
        let filters = Self { taps, channels, features, is_transposed, whole: None };
        if are_wide(channels, features) {
            return Ok(filters);
        }
        let len = Packed::<f32>::len(channels, features);
        let fill = |planes: &mut Memory| {
            let mut packed = Buffer::of::<f32>(TAPS * len)?;
            filters.transform(0..channels, 0..features, packed.typed(), planes.typed());
            Ok(())
        };
        let bytes = Planes::len(len) * size_of::<f32>();
        let key = [taps.as_ptr().addr(), channels, features, is_transposed.into(), 0];
        let recalled = memo.map(|memo| memo.recall(("winograd", key), bytes, &fill));
        let whole = match recalled.transpose()?.flatten() {
            Some(planes) => planes,
            None => {
                let mut planes = Memory::new(bytes)?;
                fill(&mut planes)?;
                planes.into()
            }
        };
        Ok(Self { whole: Some(whole), ..filters })
    }

    /// Multiplies each plane of `pixels` by the same plane of the filters.
    pub(super) fn multiply(&self, pixels: &Planes, products: &mut Planes) {
        let Self { channels, features, .. } = *self;
        let tiles = pixels.len / channels;
        let mut multiply = |rows: Range<usize>, cols: Range<usize>, planes: &[f32]| {
            let store = if rows.start == 0 { Store::Overwrite } else { Store::Accumulate };
            let stride = Planes::stride(Packed::<f32>::len(rows.len(), cols.len()));
            for plane in 0..PLANES {
                let a =
                    Matrix::new(pixels.plane(plane), tiles, channels).block(0..tiles, rows.clone());
                let b =
                    Right::Packed(Packed::new(&planes[plane * stride..], rows.len(), cols.len()));
                let mut c = MatrixMut::new(products.plane_mut(plane), tiles, features);
                f32::multiply(a, b, c.block(0..tiles, cols.clone()), store);
            }
        };
        if let Some(whole) = &self.whole {
            return multiply(0..channels, 0..features, bytemuck::cast_slice(whole));
        }
        let width = f32::panel_width(features);
        let len = BLOCK_DEPTH * width;
        with_scratch(TAPS * len + Planes::len(len), |scratch| {
            let (packed, planes) = scratch.split_at_mut(TAPS * len);
            for cols in runs(features, width) {
                for rows in runs(channels, BLOCK_DEPTH) {
                    self.transform(rows.clone(), cols.clone(), packed, planes);
                    multiply(rows, cols.clone(), planes);
                }
            }
        });
    }

    /// Packs a block of each tap and then transforms the taps. That order is valid because packing
    /// only moves elements, and the transform combines those at the same place in each tap.
    fn transform(
        &self,
        rows: Range<usize>,
        cols: Range<usize>,
        packed: &mut [f32],
        planes: &mut [f32],
    ) {
        let Self { channels, features, .. } = *self;
        let len = Packed::<f32>::len(rows.len(), cols.len());
        for (tap, packed) in (0..TAPS).zip(packed.chunks_exact_mut(len)) {
            let from = |tap: usize| &self.taps[tap * channels * features..];
            let matrix = match self.is_transposed {
                false => Matrix::new(from(tap), channels, features),
                true => Matrix::new(from(TAPS - 1 - tap), features, channels).transposed(),
            };
            f32::pack(matrix.block(rows.clone(), cols.clone()), packed);
        }
        let (taps, mut planes) = (Runs::taps(&*packed, len), Planes::new(planes, len));
        on_widest!(isa => transform::<_, 3, 4>(isa, len, &taps, &mut planes.runs_mut(0)));
    }
}
