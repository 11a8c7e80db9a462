//! Element-wise ops.
//!
//! An op supplies only a [`Kernel`]: a loop over equally long slices. One driver, [`run`], gives
//! every kernel broadcasting, threads and in-place operation, by feeding it block after block and
//! staging in the L1 cache whichever operands are not already laid out as it wants them. It takes a
//! block through a whole chain of kernels before it turns to the next.

use std::marker::PhantomData;

use bytemuck::{NoUninit, Pod, cast_slice, cast_slice_mut};
use smallvec::SmallVec;

use crate::buffer::with_scratch;
use crate::parallel::{for_rows, runs};
use crate::simd::{vectorized, vectorized_if};
use crate::strided::{self, View, by_width};

/// Elements in a block.
const BLOCK: usize = 1024;
/// The longest run that is staged once and repeated.
const MAX_PERIOD: usize = 2 * BLOCK;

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
    // This is compiled for every op and dtype, some 700 times. With iterators and closures in place
    // of pointers, it was a fifth of all the code in the library.
    fn run(&self, inputs: &[&[u8]], out: &mut [u8]) {
        let len = out.len() / size_of::<U>();
        let inputs = Inputs::<T, N>::of_len(inputs, len);
        vectorized_if::<HOT, _>(
            #[inline(always)]
            move || {
                let (mut i, out) = (0, out.as_mut_ptr().cast::<U>());
                while i < len {
                    // SAFETY: `out` and each input have room for `len` elements. A `U` has no
                    // padding, so all the bytes of `out` stay initialised.
                    unsafe { out.add(i).write_unaligned((self.0)(inputs.at(i))) };
                    i += 1;
                }
            },
        );
    }
}

/// Where the inputs of a [`Map`] start.
struct Inputs<'a, T, const N: usize>([*const T; N], PhantomData<&'a [u8]>);

impl<'a, T: Pod, const N: usize> Inputs<'a, T, N> {
    /// Panics unless each input has `len` elements.
    #[inline]
    fn of_len(inputs: &[&'a [u8]], len: usize) -> Self {
        let mut starts = [std::ptr::null(); N];
        for k in 0..N {
            assert!(inputs[k].len() / size_of::<T>() == len);
            starts[k] = inputs[k].as_ptr().cast();
        }
        Self(starts, PhantomData)
    }

    /// Element `i` of each input.
    ///
    /// # Safety
    ///
    /// `i` must be below the length that was checked.
    #[inline(always)]
    unsafe fn at(&self, i: usize) -> [T; N] {
        let (mut elements, mut k) = ([T::zeroed(); N], 0);
        while k < N {
            // SAFETY: the element is within the input, and any bytes are a valid `T`.
            elements[k] = unsafe { self.0[k].add(i).read_unaligned() };
            k += 1;
        }
        elements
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
    /// What the output of this number holds before the call.
    InPlace(usize),
    /// An array that broadcasts to the output's shape.
    Array {
        /// Its elements.
        bytes: &'a [u8],
        /// Its shape.
        dims: &'a [usize],
    },
}

/// One kernel of a chain.
#[derive(Clone)]
pub struct Link<'k> {
    /// The loop.
    pub kernel: &'k dyn Kernel,
    /// What it reads.
    pub inputs: SmallVec<[Source; 3]>,
    /// The bytes in an element of its result.
    pub width: usize,
    /// Where its result goes: the output of this number, or past the outputs a block of scratch
    /// space. None of its inputs may be there.
    pub slot: usize,
}

/// An input of a [`Link`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Source {
    /// The operand of this number.
    Operand(usize),
    /// The result of the earlier link of this number.
    Link(usize),
}

/// The outputs of a chain.
pub type Outputs<'a> = SmallVec<[&'a mut [u8]; 2]>;

/// How the blocks of one operand reach the kernels.
enum Feed<'a> {
    Direct(&'a [u8]),
    /// Read straight from an output, which is written only after the last read.
    Unwritten(usize),
    /// Copied out of an output first.
    InPlace(usize),
    /// Every block is a window on one staged run of repeats: a scalar or a bias, say.
    Repeating(&'a [u8], usize),
    Gathered(&'a [u8], View),
}

impl<'a> Feed<'a> {
    /// The feed, and the width of its elements.
    fn new(
        (index, &operand): (usize, &Operand<'a>),
        out_dims: &[usize],
        len: usize,
        links: &[Link],
    ) -> (Self, usize) {
        let (bytes, dims) = match operand {
            Operand::Array { bytes, dims } => (bytes, dims),
            Operand::InPlace(output) => {
                let mut later = links.iter().skip_while(|link| link.slot != output);
                let is_overwritten =
                    later.any(|link| link.inputs.contains(&Source::Operand(index)));
                let feed =
                    if is_overwritten { Self::InPlace(output) } else { Self::Unwritten(output) };
                return (feed, output_width(links, output));
            }
        };
        let count: usize = dims.iter().product();
        let inner = &dims[dims.iter().take_while(|&&size| size == 1).count()..];
        let feed = if count == len {
            Self::Direct(bytes)
        } else if count <= MAX_PERIOD
            && inner.iter().rev().zip(out_dims.iter().rev()).all(|(a, b)| a == b)
        {
            Self::Repeating(bytes, count)
        } else {
            Self::Gathered(bytes, View::broadcast(dims, out_dims))
        };
        (feed, width_of(bytes, count))
    }
}

fn output_width(links: &[Link], output: usize) -> usize {
    links.iter().find(|link| link.slot == output).expect("a link writes each output").width
}

/// Fills `out` with `pattern`, over and over.
#[inline]
pub(crate) fn repeat(pattern: &[u8], out: &mut [u8]) {
    if let (Ok(word), Ok(out)) = (pattern.try_into(), bytemuck::try_cast_slice_mut(out)) {
        return out.fill(u32::from_ne_bytes(word));
    }
    let mut done = pattern.len().min(out.len());
    out[..done].copy_from_slice(&pattern[..done]);
    while done < out.len() {
        let more = done.min(out.len() - done);
        out.copy_within(..more, done);
        done += more;
    }
}

/// The bytes in each of `count` elements. That is a power of two, so it is found without dividing.
fn width_of(bytes: &[u8], count: usize) -> usize {
    1 << (bytes.len().ilog2() - count.ilog2())
}

/// Computes arrays of shape `dims`, of which `outputs` hold a run from element number `first` on.
/// `cost` is the links' time for an element, where an addition takes 1.
pub fn run(
    links: &[Link],
    operands: &[Operand],
    dims: &[usize],
    cost: usize,
    (first, outputs): (usize, Outputs),
) {
    let (len, count) = (dims.iter().product(), outputs[0].len() >> output_width(links, 0).ilog2());
    if count == 0 {
        return;
    }
    let feed = |operand| Feed::new(operand, dims, len, links);
    let feeds: SmallVec<[_; 4]> = operands.iter().enumerate().map(feed).collect();
    let widths = feeds.iter().map(|(_, width)| *width).chain(links.iter().map(|link| link.width));
    // Room for a block that starts anywhere in a period, of the widest elements.
    let stage_len = (BLOCK + MAX_PERIOD) * widths.max().unwrap_or(1);
    let slots = links.iter().map(|link| link.slot + 1).max().unwrap_or(0);
    let stages = feeds.len() + slots.saturating_sub(outputs.len());

    for_rows(outputs, count, count.saturating_mul(cost), |range, mut outputs| {
        with_scratch(stages * stage_len, |mut scratch: &mut [u8]| {
            let stage = |_| scratch.split_off_mut(..stage_len).expect("room for each stage");
            let mut stages: SmallVec<[_; 8]> = (0..stages).map(stage).collect();
            let (stages, spares) = stages.split_at_mut(feeds.len());
            for ((feed, width), stage) in feeds.iter().zip(&mut *stages) {
                if let Feed::Repeating(bytes, period) = feed {
                    repeat(bytes, &mut stage[..(BLOCK + period - 1).min(len) * width]);
                }
            }
            for block in runs(range.len(), BLOCK) {
                let (start, count) = (first + range.start + block.start, block.len());
                let mut slots = SmallVec::<[&mut [u8]; 8]>::new();
                for output in &mut outputs {
                    let width = width_of(output, range.len());
                    slots.push(&mut output[block.start * width..block.end * width]);
                }
                spares.iter_mut().for_each(|spare| slots.push(spare));

                let mut blocks = SmallVec::<[&[u8]; 8]>::new();
                for (&(ref feed, width), stage) in feeds.iter().zip(&mut *stages) {
                    let size = count * width;
                    blocks.push(match feed {
                        Feed::Direct(bytes) => &bytes[start * width..][..size],
                        Feed::Repeating(_, period) => &stage[start % period * width..][..size],
                        Feed::Unwritten(_) => &[],
                        Feed::InPlace(output) => {
                            stage[..size].copy_from_slice(slots[*output]);
                            &stage[..size]
                        }
                        Feed::Gathered(bytes, view) => {
                            strided::read_from(bytes, view, width, start, &mut stage[..size]);
                            &stage[..size]
                        }
                    });
                }
                run_block(links, count, &feeds, &blocks, &mut slots);
            }
        });
    });
}

/// Takes `count` elements through every link.
fn run_block(
    links: &[Link],
    count: usize,
    feeds: &[(Feed, usize)],
    blocks: &[&[u8]],
    slots: &mut [&mut [u8]],
) {
    for link in links {
        let out = std::mem::take(&mut slots[link.slot]);
        let mut inputs: [&[u8]; 3] = [&[]; 3];
        for (input, source) in inputs.iter_mut().zip(&link.inputs) {
            *input = match *source {
                Source::Operand(index) => match feeds[index].0 {
                    Feed::Unwritten(output) => slots[output],
                    _ => blocks[index],
                },
                Source::Link(index) => &slots[links[index].slot][..count * links[index].width],
            };
        }
        link.kernel.run(&inputs[..link.inputs.len()], &mut out[..count * link.width]);
        slots[link.slot] = out;
    }
}

/// As [`run`], for one kernel that reads every operand.
pub fn run_one(
    kernel: &dyn Kernel,
    operands: &[Operand],
    dims: &[usize],
    cost: usize,
    out: &mut [u8],
) {
    if !out.is_empty() {
        let inputs = (0..operands.len()).map(Source::Operand).collect();
        let link = Link { kernel, inputs, width: width_of(out, dims.iter().product()), slot: 0 };
        run(&[link], operands, dims, cost, (0, smallvec::smallvec![out]));
    }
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
