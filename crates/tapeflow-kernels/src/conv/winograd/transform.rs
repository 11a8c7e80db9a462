//! Winograd's transforms, from one square of runs of channels to another.

use crate::simd::{Isa, Vector};

pub(super) const PLANES: usize = 16;

/// Where the runs of a square start.
#[derive(Clone, Copy)]
pub(super) struct Square {
    /// The start of the first run. It wraps around if that run lies in the padding before the data.
    pub(super) corner: usize,
    /// The distances to the next run down, and to the next across.
    pub(super) steps: [usize; 2],
    /// A bit for each row, and for each column, that is there. The rest read as zeros, and are not
    /// written.
    pub(super) inside: [u8; 2],
}

impl Square {
    #[inline(always)]
    fn whole(corner: usize, side: usize, step: usize) -> Self {
        Self { corner, steps: [side * step, step], inside: [!0; 2] }
    }

    #[inline(always)]
    fn start(&self, row: usize, col: usize) -> usize {
        self.corner.wrapping_add(row * self.steps[0] + col * self.steps[1])
    }

    #[inline(always)]
    fn has(&self, row: usize, col: usize) -> bool {
        self.inside[0] >> row & self.inside[1] >> col & 1 == 1
    }

    /// Whether the square has all its `side` by `side` runs, each of `len` elements within `total`.
    #[inline(always)]
    fn is_whole(&self, side: usize, len: usize, total: usize) -> bool {
        let span = (side - 1).saturating_mul(self.steps[0].saturating_add(self.steps[1]));
        (self.inside[0] & self.inside[1]).trailing_ones() as usize >= side
            && self.corner.saturating_add(span).saturating_add(len) <= total
    }
}

/// A square of runs in `data`.
pub(super) struct Runs<D> {
    pub(super) data: D,
    pub(super) square: Square,
}

impl<D> Runs<D> {
    /// The nine taps of a filter, each of `len` elements.
    pub(super) fn taps(data: D, len: usize) -> Self {
        Self { data, square: Square::whole(0, 3, len) }
    }
}

/// Sixteen arrays of `len` elements.
pub(super) struct Planes<'a> {
    data: &'a mut [f32],
    pub(super) len: usize,
}

impl<'a> Planes<'a> {
    /// An odd number of cache lines, so that the planes do not compete for the same sets.
    #[inline(always)]
    pub(super) fn stride(len: usize) -> usize {
        (len.div_ceil(16) | 1) * 16
    }

    pub(super) fn len(plane_len: usize) -> usize {
        PLANES * Self::stride(plane_len)
    }

    pub(super) fn new(data: &'a mut [f32], len: usize) -> Self {
        Self { data, len }
    }

    pub(super) fn plane(&self, index: usize) -> &[f32] {
        &self.data[index * Self::stride(self.len)..][..self.len]
    }

    pub(super) fn plane_mut(&mut self, index: usize) -> &mut [f32] {
        &mut self.data[index * Self::stride(self.len)..][..self.len]
    }

    /// The runs that start at `offset` in each plane.
    #[inline(always)]
    pub(super) fn runs(&self, offset: usize) -> Runs<&[f32]> {
        Runs { data: self.data, square: Square::whole(offset, 4, Self::stride(self.len)) }
    }

    #[inline(always)]
    pub(super) fn runs_mut(&mut self, offset: usize) -> Runs<&mut [f32]> {
        Runs { data: self.data, square: Square::whole(offset, 4, Self::stride(self.len)) }
    }
}

/// Transforms runs of `len` elements, down and across the square, element by element.
#[inline(always)]
pub(super) fn transform<I: Isa, const FROM: usize, const TO: usize>(
    isa: I,
    len: usize,
    from: &Runs<&[f32]>,
    to: &mut Runs<&mut [f32]>,
) {
    let (lanes, zero) = (I::F32s::LEN, I::F32s::splat(isa, 0.0));
    assert!(len >= lanes);
    let reads_whole = from.square.is_whole(FROM, len, from.data.len());
    let writes_whole = to.square.is_whole(TO, len, to.data.len());
    for vector in 0..len.div_ceil(lanes) {
        // The last vector overlaps the one before.
        let offset = (vector * lanes).min(len - lanes);
        let span = |square: &Square, row, col| {
            let start = square.start(row, col).wrapping_add(offset);
            start..start.wrapping_add(lanes)
        };
        let mut columns = [[zero; FROM]; TO];
        for i in 0..FROM {
            let mut row = [zero; FROM];
            for (j, value) in row.iter_mut().enumerate() {
                let span = span(&from.square, i, j);
                if reads_whole {
                    // SAFETY: `is_whole` found every run within the data.
                    *value = I::F32s::load(isa, unsafe { from.data.get_unchecked(span) });
                } else if from.square.has(i, j) {
                    *value = I::F32s::load(isa, &from.data[span]);
                }
            }
            for (column, value) in columns.iter_mut().zip(along_line::<I, FROM, TO>(isa, row)) {
                column[i] = value;
            }
        }
        for (j, column) in columns.into_iter().enumerate() {
            for (i, value) in along_line::<I, FROM, TO>(isa, column).into_iter().enumerate() {
                let span = span(&to.square, i, j);
                if writes_whole {
                    // SAFETY: `is_whole` found every run within the data.
                    value.store(unsafe { to.data.get_unchecked_mut(span) });
                } else if to.square.has(i, j) {
                    value.store(&mut to.data[span]);
                }
            }
        }
    }
}

/// The transform along one axis. The lengths say which it is.
#[inline(always)]
fn along_line<I: Isa, const FROM: usize, const TO: usize>(
    isa: I,
    line: [I::F32s; FROM],
) -> [I::F32s; TO] {
    let [zero, half] = [I::F32s::splat(isa, 0.0), I::F32s::splat(isa, 0.5)];
    let result: &[_] = match (&line[..], TO) {
        // Pixels, and taps, to planes.
        (&[a, b, c, d], 4) => &[a - c, b + c, c - b, b - d],
        (&[a, b, c], 4) => &[a, (a + c + b) * half, (a + c - b) * half, c],
        // Planes to a tile.
        (&[a, b, c, d], 2) => &[a + b + c, b - c - d],
        // The transposes of the last two, for the gradient.
        (&[a, b], 4) => &[a, a + b, a - b, zero - b],
        (&[a, b, c, d], 3) => &[a + (b + c) * half, (b - c) * half, (b + c) * half + d],
        _ => unreachable!("no transform has these lengths"),
    };
    *result.first_chunk().expect("a result of the length that was asked for")
}
