//! Applying many plane rotations to neighbouring rows of a matrix.
//!
//! One rotation does too little work to repay reading two rows from memory. So rotations are
//! collected, and then all applied to one narrow strip of columns while that is in the cache. They
//! are real, so a complex matrix is just one of twice the width.

use crate::FlushDenormals;
use crate::parallel::for_rows;
use crate::simd::vectorized;

/// The columns in a strip, which are few enough to keep a row of it in registers.
const WIDTH: usize = 32;
/// How many rotations are collected before they are applied.
const BATCH: usize = 1 << 14;

/// Turns `[a, b]` into `[cos a + sin b, cos b - sin a]`.
#[derive(Clone, Copy)]
pub(super) struct Rotation {
    pub(super) cos: f64,
    pub(super) sin: f64,
}

impl Rotation {
    pub(super) const NONE: Self = Self { cos: 1.0, sin: 0.0 };

    /// The rotation that turns `[a, b]` into `[length, 0]`, and that length. The squares of `a` and
    /// `b` must not overflow.
    pub(super) fn zeroing(a: f64, b: f64) -> (Self, f64) {
        let squares = a * a + b * b;
        // `hypot` is slow, and is needed only where the squares lose digits to underflow.
        let length = if squares > 1e-280 { squares.sqrt() } else { a.hypot(b) };
        (if length == 0.0 { Self::NONE } else { Self { cos: a / length, sin: b / length } }, length)
    }

    #[inline(always)]
    pub(super) fn of(self, a: f64, b: f64) -> (f64, f64) {
        (self.cos * a + self.sin * b, self.cos * b - self.sin * a)
    }
}

#[derive(Clone, Copy)]
#[repr(align(64))]
struct StripRow([f64; WIDTH]);

/// A matrix that is being rotated. With no columns, it costs nothing.
#[derive(Default)]
pub(super) struct Rotated {
    /// All the rows of one strip, and then those of the next.
    strips: Vec<StripRow>,
    rows: usize,
    /// Each with the first of its two rows.
    pending: Vec<(usize, Rotation)>,
}

impl Rotated {
    pub(super) fn new(values: &[f64], rows: usize) -> Self {
        let cols = values.len() / rows;
        let mut strips = vec![StripRow([0.0; WIDTH]); cols.div_ceil(WIDTH) * rows];
        for (row, values) in values.chunks(cols).enumerate() {
            for (strip, part) in values.chunks(WIDTH).enumerate() {
                strips[strip * rows + row].0[..part.len()].copy_from_slice(part);
            }
        }
        Self { strips, rows, pending: Vec::new() }
    }

    /// Rotates `row` and the row after it.
    pub(super) fn rotate(&mut self, row: usize, rotation: Rotation) {
        if !self.strips.is_empty() {
            self.pending.push((row, rotation));
            if self.pending.len() == BATCH {
                self.catch_up();
            }
        }
    }

    /// Writes the rows to `out`, in this `order`.
    pub(super) fn store(mut self, order: &[usize], out: &mut [f64]) {
        self.catch_up();
        for (&row, out) in order.iter().zip(out.chunks_mut(out.len() / self.rows)) {
            for (strip, part) in out.chunks_mut(WIDTH).enumerate() {
                part.copy_from_slice(&self.strips[strip * self.rows + row].0[..part.len()]);
            }
        }
    }

    fn catch_up(&mut self) {
        let (rows, pending, count) = (self.rows, &self.pending, self.strips.len() / self.rows);
        // The pool's threads flush denormals, and the bits must not depend on who takes a strip.
        let _flush = FlushDenormals::begin();
        for_rows(&mut self.strips[..], count, count * WIDTH * pending.len(), |_, strips| {
            for strip in strips.chunks_exact_mut(rows) {
                vectorized(
                    #[inline(always)]
                    || rotate_strip(strip, pending),
                );
            }
        });
        self.pending.clear();
    }
}

/// A rotation usually starts at the row where the one before ended, so that row is carried along.
#[inline(always)]
fn rotate_strip(strip: &mut [StripRow], rotations: &[(usize, Rotation)]) {
    for sweep in rotations.chunk_by(|before, after| before.0 + 1 == after.0) {
        let rows = &mut strip[sweep[0].0..][..=sweep.len()];
        let mut carried = rows[0].0;
        for (i, &(_, rotation)) in sweep.iter().enumerate() {
            let (next, done) = (rows[i + 1].0, &mut rows[i].0);
            for lane in 0..WIDTH {
                (done[lane], carried[lane]) = rotation.of(carried[lane], next[lane]);
            }
        }
        rows[sweep.len()].0 = carried;
    }
}
