//! Fetching the next block of the right operand while the tiles work on the present one.
//!
//! A large model's weights come from main memory. With few rows to multiply, waiting for each block
//! would take as long as its arithmetic.

use super::Matrix;
use crate::simd::prefetch_far;

pub(super) const LINE_BYTES: usize = 64;
/// So many lines are asked for at once.
const BURST: usize = 4;

/// Evenly spaced runs of bytes, and how far they have been asked for.
pub(super) struct Ahead {
    next: *const u8,
    /// The end of the present run.
    end: *const u8,
    run_bytes: usize,
    stride: usize,
    runs_left: usize,
}

impl Ahead {
    /// The terms that a tile sums between two bursts. At this rate, the tiles of 24 rows fetch a
    /// block as large as their own.
    pub(super) const PERIOD: usize = 16;

    pub(super) fn nothing() -> Self {
        Self::runs::<u8>(&[], 0, 0, 0)
    }

    /// `count` runs of `len` elements, which start `stride` apart in `data`.
    pub(super) fn runs<T>(data: &[T], count: usize, len: usize, stride: usize) -> Self {
        let (next, run_bytes) = (data.as_ptr().cast::<u8>(), len * size_of::<T>());
        let (end, stride) = (next.wrapping_add(run_bytes), stride * size_of::<T>());
        Self { next, end, run_bytes, stride, runs_left: count }
    }

    pub(super) fn of<T: Copy>(matrix: Matrix<T>) -> Self {
        let lines = if matrix.col_stride == 1 { matrix } else { matrix.transposed() };
        Self::runs(lines.data, lines.rows(), lines.cols(), lines.row_stride)
    }

    /// Asks for the next few lines.
    #[inline(always)]
    pub(super) fn burst(&mut self) {
        if self.runs_left == 0 {
            return;
        }
        (0..BURST).for_each(|line| prefetch_far(self.next.wrapping_add(line * LINE_BYTES)));
        self.next = self.next.wrapping_add(BURST * LINE_BYTES);
        if self.next >= self.end {
            self.end = self.end.wrapping_add(self.stride);
            self.next = self.end.wrapping_sub(self.run_bytes);
            self.runs_left -= 1;
        }
    }
}
