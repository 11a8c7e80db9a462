//! Element-wise ops.
//!
//! An op supplies only a [`Kernel`]: a loop over equally long slices. One driver, [`run`], gives
//! every kernel broadcasting, threads and in-place operation, by feeding it block after block and
//! staging in the L1 cache whichever operands are not already laid out as it wants them.

use std::marker::PhantomData;

use bytemuck::{NoUninit, Pod, bytes_of, cast_slice, cast_slice_mut};
use smallvec::SmallVec;

use crate::buffer::with_scratch;
use crate::parallel::for_rows;
use crate::simd::{vectorized, vectorized_if};
use crate::strided::{self, View, by_width};

/// Elements in a block.
const BLOCK: usize = 1024;

/// A loop over inputs and an output that have the same number of elements.
pub trait Kernel: Sync {
    /// Computes `out` from `inputs`.
    fn run(&self, inputs: &[&[u8]], out: &mut [u8]);
}

/// The kernel that applies a function to `N` inputs of type `T`. If `HOT`, it is compiled for each
/// instruction set.
pub struct Map<T, const N: usize, const HOT: bool, F>(F, PhantomData<fn(T)>);

impl<T, const N: usize, const HOT: bool, F> Map<T, N, HOT, F> {
    /// Wraps `function`, which must be inlined to be vectorised.
    pub const fn new<U>(function: F) -> Self
    where
        F: Fn([T; N]) -> U,
    {
        Self(function, PhantomData)
    }
}

impl<T: Pod, U: NoUninit, const N: usize, const HOT: bool, F> Kernel for Map<T, N, HOT, F>
where
    F: Fn([T; N]) -> U + Sync,
{
    fn run(&self, inputs: &[&[u8]], out: &mut [u8]) {
        let inputs: [&[T]; N] = std::array::from_fn(|i| cast_slice(inputs[i]));
        assert!(inputs.iter().all(|input| input.len() == out.len() / size_of::<U>()));
        vectorized_if::<HOT, _>(
            #[inline(always)]
            move || {
                for (i, out) in out.chunks_exact_mut(size_of::<U>()).enumerate() {
                    // SAFETY: every input has as many elements as `out`, as asserted above.
                    let elements = inputs.map(|input| unsafe { *input.get_unchecked(i) });
                    out.copy_from_slice(bytes_of(&(self.0)(elements)));
                }
            },
        );
    }
}

/// The kernel that picks its second input where its first, of bytes, is not 0, and else its third.
pub struct Select;

impl Kernel for Select {
    fn run(&self, inputs: &[&[u8]], out: &mut [u8]) {
        fn typed<const W: usize>(inputs: &[&[u8]], out: &mut [u8]) {
            match W {
                4 => vectorized(
                    #[inline(always)]
                    || pick::<u32>(inputs, out),
                ),
                _ => pick::<[u8; W]>(inputs, out),
            }
        }

        #[inline(always)]
        fn pick<T: Pod>(inputs: &[&[u8]], out: &mut [u8]) {
            let choices = cast_slice::<_, T>(inputs[1]).iter().zip(cast_slice::<_, T>(inputs[2]));
            for ((out, &flag), (&yes, &no)) in
                cast_slice_mut(out).iter_mut().zip(inputs[0]).zip(choices)
            {
                *out = std::hint::select_unpredictable(flag != 0, yes, no);
            }
        }

        if !out.is_empty() {
            by_width!(out.len() / inputs[0].len(), typed(inputs, out));
        }
    }
}

/// An input of [`run`].
#[derive(Clone, Copy)]
pub enum Operand<'a> {
    /// What the output holds before the call.
    InPlace,
    /// An array that broadcasts to the output's shape.
    Array {
        /// Its elements.
        bytes: &'a [u8],
        /// Its shape.
        dims: &'a [usize],
    },
}

/// How the blocks of one operand reach the kernel.
enum Feed<'a> {
    Direct(&'a [u8]),
    InPlace,
    /// Every block is a window on one staged run of repeats: a scalar or a bias, say.
    Repeating(&'a [u8], View, usize),
    Gathered(&'a [u8], View),
}

impl<'a> Feed<'a> {
    /// The feed, and the width of its elements.
    fn new(
        operand: Operand<'a>,
        out_dims: &[usize],
        len: usize,
        out_width: usize,
    ) -> (Self, usize) {
        let Operand::Array { bytes, dims } = operand else {
            return (Self::InPlace, out_width);
        };
        let count: usize = dims.iter().product();
        let feed = if count == len {
            Self::Direct(bytes)
        } else {
            let view = View::broadcast(dims, out_dims);
            match view.period() {
                Some(period) if period <= BLOCK && len > BLOCK => {
                    Self::Repeating(bytes, view, period)
                }
                _ => Self::Gathered(bytes, view),
            }
        };
        (feed, bytes.len() / count)
    }
}

/// Computes `out`, of shape `dims`. `cost` is the kernel's time for an element, where an addition
/// takes 1.
pub fn run(kernel: &dyn Kernel, operands: &[Operand], dims: &[usize], cost: usize, out: &mut [u8]) {
    let len: usize = dims.iter().product();
    if len == 0 {
        return;
    }
    let out_width = out.len() / len;
    let feed = |&operand| Feed::new(operand, dims, len, out_width);
    let feeds: SmallVec<[_; 3]> = operands.iter().map(feed).collect();
    // Room for a block that starts anywhere in a period, of the widest elements.
    const STAGE: usize = 2 * BLOCK * 16;

    for_rows(out, len, len.saturating_mul(cost), |range, out| {
        with_scratch(feeds.len() * STAGE, |stages: &mut [u8]| {
            for ((feed, width), stage) in feeds.iter().zip(stages.chunks_exact_mut(STAGE)) {
                if let Feed::Repeating(bytes, view, period) = feed {
                    let staged = (BLOCK + period - 1).min(len);
                    strided::read_from(bytes, view, *width, 0, &mut stage[..staged * width]);
                }
            }
            for (start, out) in range.clone().step_by(BLOCK).zip(out.chunks_mut(BLOCK * out_width))
            {
                let count = BLOCK.min(range.end - start);
                let mut blocks = SmallVec::<[&[u8]; 3]>::new();
                for (&(ref feed, width), stage) in feeds.iter().zip(stages.chunks_exact_mut(STAGE))
                {
                    let size = count * width;
                    blocks.push(match feed {
                        Feed::Direct(bytes) => &bytes[start * width..][..size],
                        Feed::Repeating(_, _, period) => &stage[start % period * width..][..size],
                        Feed::InPlace => {
                            stage[..size].copy_from_slice(out);
                            &stage[..size]
                        }
                        Feed::Gathered(bytes, view) => {
                            strided::read_from(bytes, view, width, start, &mut stage[..size]);
                            &stage[..size]
                        }
                    });
                }
                kernel.run(&blocks, out);
            }
        });
    });
}

/// Replaces `target` with `kernel(target, other)`, on the calling thread.
pub fn update(kernel: &dyn Kernel, target: &mut [u8], other: &[u8]) {
    const STEP: usize = BLOCK * size_of::<f32>();
    with_scratch(STEP, |stage: &mut [u8]| {
        for (target, other) in target.chunks_mut(STEP).zip(other.chunks(STEP)) {
            let stage = &mut stage[..target.len()];
            stage.copy_from_slice(target);
            kernel.run(&[stage, other], target);
        }
    });
}
