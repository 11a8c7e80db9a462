//! What is done to the result of a product or a convolution before it leaves the processor.
//!
//! The result is seen as a matrix, with a column for each feature. Simple steps, such as a bias or a
//! `relu`, are applied to each tile in its registers. All else is done to runs of whole rows, while
//! they are in the cache.

use crate::simd::{Isa, Lanes, Vector};
use crate::{Number, Real};

/// One element-wise op, whose first operand is the result so far.
#[derive(Debug, Clone, Copy)]
pub enum Step<'a, T> {
    /// Adds the term.
    Add(Term<'a, T>),
    /// Subtracts the term.
    Subtract(Term<'a, T>),
    /// Multiplies by the term.
    Multiply(Term<'a, T>),
    /// Raises what is below the bound to it. A NaN stays.
    AtLeast(T),
    /// Lowers what is above the bound to it. A NaN stays.
    AtMost(T),
}

/// The second operand of a [`Step`].
#[derive(Debug, Clone, Copy)]
pub struct Term<'a, T> {
    /// A value for each column, or for each element.
    pub values: &'a [T],
    /// The distance between its rows, which is 0 if one row serves all.
    pub row_stride: usize,
}

impl<'a, T> Term<'a, T> {
    #[inline(always)]
    fn run(&self, [row, col]: [usize; 2], len: usize) -> &'a [T] {
        &self.values[row * self.row_stride + col..][..len]
    }
}

/// Changes a run of whole rows in place, given the number of its first element.
pub type Finish<'a, T> = &'a (dyn Fn(usize, &mut [T]) + Sync);

/// The steps, and then the rest.
#[derive(Clone, Copy)]
pub struct Epilogue<'a, T> {
    /// Only real numbers may have any.
    pub steps: &'a [Step<'a, T>],
    /// What follows the steps.
    pub finish: Option<Finish<'a, T>>,
}

impl<T> Default for Epilogue<'_, T> {
    fn default() -> Self {
        Self { steps: &[], finish: None }
    }
}

/// Where a result goes.
pub struct Output<'a, T> {
    /// The elements, or those of some rows.
    pub(crate) values: &'a mut [T],
    /// The number of the first of those rows.
    pub(crate) first_row: usize,
    pub(crate) epilogue: Epilogue<'a, T>,
}

impl<'a, T> Output<'a, T> {
    /// A result that goes through `epilogue`.
    pub fn new(values: &'a mut [T], epilogue: Epilogue<'a, T>) -> Self {
        Self { values, first_row: 0, epilogue }
    }

    /// These values as a part of the result, from row number `first_row` on.
    pub fn at_row(self, first_row: usize) -> Self {
        Self { first_row, ..self }
    }
}

impl<'a, T: Number> From<&'a mut [T]> for Output<'a, T> {
    fn from(values: &'a mut [T]) -> Self {
        Self::new(values, Epilogue::default())
    }
}

/// Applies `steps` to a part of one row, which starts at `place`.
#[inline(always)]
pub(crate) fn step_run<T: Real>(steps: &[Step<T>], place: [usize; 2], run: &mut [T]) {
    macro_rules! with_term {
        ($term:expr, $operator:tt) => {{
            let terms = $term.run(place, run.len());
            run.iter_mut().zip(terms).for_each(|(x, &term)| *x $operator term)
        }};
    }
    for step in steps {
        match *step {
            Step::Add(term) => with_term!(term, +=),
            Step::Subtract(term) => with_term!(term, -=),
            Step::Multiply(term) => with_term!(term, *=),
            Step::AtLeast(low) => run.iter_mut().for_each(|x| *x = if *x < low { low } else { *x }),
            Step::AtMost(high) => {
                run.iter_mut().for_each(|x| *x = if *x > high { high } else { *x })
            }
        }
    }
}

/// Applies `steps` to a tile of whole vectors, whose corner is at `[row, col]`.
#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "counted loops are sure to be unrolled")]
pub(crate) fn step_tile<I: Isa, T: Lanes, V: Vector<I, T>, const M: usize, const N: usize>(
    isa: I,
    steps: &[Step<T>],
    [row, col]: [usize; 2],
    tile: &mut [[V; N]; M],
) {
    macro_rules! with_term {
        ($term:expr, $operator:tt) => {{
            let stride = $term.row_stride;
            let terms = $term.run([row, col], (M - 1) * stride + N * V::LEN);
            // SAFETY: `terms` reaches to the end of the last vector of the last row.
            let vector = |at: usize| unsafe { terms.get_unchecked(at..at + V::LEN) };
            if stride == 0 {
                for j in 0..N {
                    let term = V::load(isa, vector(j * V::LEN));
                    for i in 0..M {
                        tile[i][j] = tile[i][j] $operator term;
                    }
                }
            } else {
                for i in 0..M {
                    for j in 0..N {
                        tile[i][j] = tile[i][j] $operator V::load(isa, vector(i * stride + j * V::LEN));
                    }
                }
            }
        }};
    }
    macro_rules! with_bound {
        ($bound:expr, $method:ident) => {{
            let bound = V::splat(isa, $bound);
            for i in 0..M {
                for j in 0..N {
                    tile[i][j] = tile[i][j].$method(bound);
                }
            }
        }};
    }
    for step in steps {
        match *step {
            Step::Add(term) => with_term!(term, +),
            Step::Subtract(term) => with_term!(term, -),
            Step::Multiply(term) => with_term!(term, *),
            Step::AtLeast(low) => with_bound!(low, at_least),
            Step::AtMost(high) => with_bound!(high, at_most),
        }
    }
}
