//! Chains of element-wise kernels that overwrite their own operands, as an optimizer's step does.
//!
//! Such a chain is long, and nearly all plain arithmetic. [`map::run`](crate::map::run) would take
//! each link through memory, at three times the cost of a loop written by hand. Here a *tile* of
//! twelve vectors stays in the registers from one link to the next, and only the links that are not
//! arithmetic on `f32` call their kernels.

use std::ops::Range;
use std::slice::{from_raw_parts, from_raw_parts_mut};

use smallvec::SmallVec;

use crate::buffer::with_scratch;
use crate::map::{Kernel, Source, repeat};
use crate::parallel::{part, task_count};
use crate::simd::{Isa, Vector, on_widest, prefetch};
use crate::{Ordered, threads};

/// The vectors of a tile. Every processor has registers for them and a few more.
const VECTORS: usize = 12;
/// The elements of a tile of the widest vectors.
const MAX_TILE: usize = VECTORS * 16;
const TILES_AHEAD: usize = 2;
const F32: usize = size_of::<f32>();

/// What the registers can do to `f32`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[allow(missing_docs, reason = "the names say it all")]
pub enum Arithmetic {
    Add,
    Subtract,
    Multiply,
    Divide,
    Larger,
    Smaller,
    Square,
    Root,
    Sign,
}

/// One kernel of a [`Routine`].
#[derive(Clone)]
pub struct Link {
    /// The loop.
    pub kernel: &'static dyn Kernel,
    /// What the loop does, if the registers can do the same.
    pub arithmetic: Option<Arithmetic>,
    /// What it reads. The targets count as the first operands, and are read as they were before.
    pub inputs: SmallVec<[Source; 3]>,
    /// The bytes in an element of its result.
    pub width: usize,
    /// The target that its result overwrites.
    pub target: Option<usize>,
}

/// An operand that is only read.
#[derive(Clone, Copy)]
pub enum Operand<'a> {
    /// One element for all.
    Scalar(&'a [u8]),
    /// As many elements as a target has.
    Array(&'a [u8]),
    /// The rows that are listed for [`Routine::run_on_rows`], one after the other.
    Rows(&'a [u8]),
}

/// Where a tile is: the number of an operand, or past the operands that of a link's scratch space.
type Place = usize;

/// The memory of a place.
#[derive(Clone, Copy)]
struct Cursor {
    start: *mut u8,
    /// The bytes to move on for each element, which are 0 for scratch space.
    stride: usize,
}

impl Cursor {
    #[inline(always)]
    fn at(self, element: usize) -> *mut u8 {
        self.start.wrapping_add(element * self.stride)
    }
}

/// What to do with the tile in the registers.
enum Instruction {
    Load(Place),
    Store(Place),
    Add(Place),
    Subtract(Place),
    SubtractFrom(Place),
    Multiply(Place),
    Divide(Place),
    DivideInto(Place),
    Larger(Place),
    Smaller(Place),
    Square,
    Root,
    Sign,
    /// Works in memory, and spoils the registers.
    Call(Box<Call>),
}

/// Calls a kernel, or else copies the one input. The output is not among the inputs.
struct Call {
    kernel: Option<&'static dyn Kernel>,
    inputs: SmallVec<[Place; 3]>,
    output: Place,
}

/// A chain, compiled to instructions.
pub struct Routine {
    instructions: Vec<Instruction>,
    targets: usize,
    operands: usize,
    /// The bytes in an element of each place.
    widths: Vec<usize>,
    /// The bytes of scratch space for each place.
    room: usize,
}

impl Routine {
    /// `widths` has the bytes in an element of each target, and then of each other operand. Each
    /// target must be overwritten by one link.
    pub fn new(links: &[Link], widths: &[usize]) -> Self {
        let (operands, targets) = (widths.len(), links.iter().flat_map(|link| link.target).count());
        for (target, &width) in widths[..targets].iter().enumerate() {
            assert!(links.iter().any(|link| link.target == Some(target) && link.width == width));
        }
        let widths: Vec<_> = widths.iter().copied().chain(links.iter().map(|l| l.width)).collect();
        let width = |source: &Source| match *source {
            Source::Operand(operand) => widths[..operands][operand],
            Source::Link(earlier) => links[earlier].width,
        };
        let (mut instructions, mut homes, mut copies) = (Vec::new(), Vec::new(), Vec::new());
        for (index, link) in links.iter().enumerate() {
            // `width` checks each source's index, so it must see them all.
            let others = link.inputs.iter().map(width).filter(|&width| width != F32).count();
            let is_f32 = others == 0 && link.width == F32;
            assert!(is_f32 || link.arithmetic.is_none());

            // A target that is still to be read is overwritten at the end, from scratch space.
            let readers = &links[index + usize::from(link.arithmetic.is_some())..];
            let is_read = |x| readers.iter().any(|link| link.inputs.contains(&Source::Operand(x)));
            let home = link.target.filter(|&x| !is_read(x)).unwrap_or(operands + index);
            copies.extend(link.target.filter(|&x| x != home).map(|x| (home, x)));

            let place = |input: usize| match link.inputs[input] {
                Source::Operand(operand) => operand,
                Source::Link(earlier) => homes[earlier],
            };
            if let Some(arithmetic) = link.arithmetic {
                let held = input_in_registers(links, index);
                instructions.extend(held.is_none().then(|| Instruction::Load(place(0))));
                instructions.push(Instruction::of(arithmetic, held == Some(1), place));
                let is_stored = link.target.is_some() || is_read_from_memory(links, index);
                instructions.extend(is_stored.then_some(Instruction::Store(home)));
            } else {
                let inputs = (0..link.inputs.len()).map(place).collect();
                instructions.push(Instruction::call(Some(link.kernel), inputs, home));
            }
            homes.push(home);
        }
        let copy = |(from, to)| Instruction::call(None, smallvec::smallvec![from], to);
        instructions.extend(copies.into_iter().map(copy));
        let room = MAX_TILE * widths.iter().max().expect("a chain has links");
        Self { instructions, targets, operands, widths, room }
    }

    /// Overwrites `targets`, which have the same number of elements.
    pub fn run(&self, targets: &mut [&mut [u8]], operands: &[Operand]) {
        let arrays = Arrays::new(self, targets, operands, None);
        match task_count(4 * arrays.len) {
            1 => arrays.run(&mut std::iter::once(0..arrays.len)),
            tasks => threads::run(tasks, &|task| {
                arrays.run(&mut std::iter::once(part(arrays.len, MAX_TILE, task, tasks)));
            }),
        }
    }

    /// Overwrites only the `rows` of `targets`, of `len` elements each.
    pub fn run_on_rows(
        &self,
        targets: &mut [&mut [u8]],
        operands: &[Operand],
        rows: &[usize],
        len: usize,
    ) {
        let arrays = Arrays::new(self, targets, operands, rows.len().checked_mul(len));
        assert!(rows.iter().all(|&row| len == 0 || row < arrays.len / len));
        arrays.run(&mut rows.iter().map(|row| row * len..(row + 1) * len));
    }

    /// Runs the instructions on `count` elements from `first` on.
    ///
    /// # Safety
    ///
    /// `places` must have a whole tile at `first` for each of `widths`. The tiles of the targets and the
    /// links must be writable, overlap no other, and be used by no other thread.
    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "counted loops are sure to be unrolled")]
    unsafe fn run_tile<I: Isa>(&self, isa: I, places: &[Cursor], first: usize, count: usize) {
        let lanes = I::F32s::LEN;
        let zeros = [I::F32s::splat(isa, 0.0); VECTORS];
        let mut tile = zeros;
        // SAFETY: `new` has checked every instruction's place.
        let start = |place: Place| unsafe { places.get_unchecked(place) }.at(first).cast::<f32>();
        macro_rules! each {
            (|$own:ident| $result:expr) => {
                for i in 0..VECTORS {
                    let $own = tile[i];
                    tile[i] = $result;
                }
            };
            ($place:expr, |$own:tt, $other:ident| $result:expr) => {{
                // SAFETY: `new` has checked that arithmetic reads only places of `f32`.
                let values = unsafe { from_raw_parts(start($place), VECTORS * lanes) };
                for i in 0..VECTORS {
                    let ($own, $other) =
                        (tile[i], I::F32s::load(isa, &values[i * lanes..][..lanes]));
                    tile[i] = $result;
                }
            }};
        }
        for instruction in &self.instructions {
            match *instruction {
                Instruction::Load(place) => each!(place, |_, y| y),
                Instruction::Store(place) => {
                    // SAFETY: the place is a target's or a link's, and holds `f32`.
                    let out = unsafe { from_raw_parts_mut(start(place), VECTORS * lanes) };
                    for i in 0..VECTORS {
                        tile[i].store(&mut out[i * lanes..][..lanes]);
                    }
                }
                Instruction::Add(place) => each!(place, |x, y| x + y),
                Instruction::Subtract(place) => each!(place, |x, y| x - y),
                Instruction::SubtractFrom(place) => each!(place, |x, y| y - x),
                Instruction::Multiply(place) => each!(place, |x, y| x * y),
                Instruction::Divide(place) => each!(place, |x, y| x / y),
                Instruction::DivideInto(place) => each!(place, |x, y| y / x),
                Instruction::Larger(place) => each!(place, |x, y| by_lane(isa, x, y, f32::larger)),
                Instruction::Smaller(place) => {
                    each!(place, |x, y| by_lane(isa, x, y, f32::smaller))
                }
                Instruction::Square => each!(|x| x * x),
                Instruction::Root => each!(|x| x.root()),
                Instruction::Sign => each!(|x| by_lane(isa, x, x, sign)),
                Instruction::Call(ref call) => {
                    // SAFETY: the caller has promised the same.
                    unsafe { self.call(call, places, first, count) };
                    // A tile that had to outlive the call would be kept in memory throughout.
                    tile = zeros;
                }
            }
        }
    }

    /// # Safety
    ///
    /// As for [`run_tile`](Self::run_tile).
    #[inline(never)]
    unsafe fn call(&self, call: &Call, places: &[Cursor], first: usize, count: usize) {
        let mut inputs: [&[u8]; 3] = [&[]; 3];
        for (input, &place) in inputs.iter_mut().zip(&call.inputs) {
            // SAFETY: a tile has at least `count` elements.
            *input = unsafe { from_raw_parts(places[place].at(first), count * self.widths[place]) };
        }
        let (start, width) = (places[call.output].at(first), self.widths[call.output]);
        // SAFETY: the output is a target's or a link's place, and is not among the inputs.
        let out = unsafe { from_raw_parts_mut(start, count * width) };
        match call.kernel {
            Some(kernel) => kernel.run(&inputs[..call.inputs.len()], out),
            None => out.copy_from_slice(inputs[0]),
        }
    }
}

impl Instruction {
    fn call(
        kernel: Option<&'static dyn Kernel>,
        inputs: SmallVec<[Place; 3]>,
        output: Place,
    ) -> Self {
        Self::Call(Box::new(Call { kernel, inputs, output }))
    }

    /// `arithmetic`, while the registers hold its first input, or its second if `is_swapped`.
    fn of(arithmetic: Arithmetic, is_swapped: bool, place: impl Fn(usize) -> Place) -> Self {
        let other = || place(usize::from(!is_swapped));
        match (arithmetic, is_swapped) {
            (Arithmetic::Add, _) => Self::Add(other()),
            (Arithmetic::Subtract, false) => Self::Subtract(other()),
            (Arithmetic::Subtract, true) => Self::SubtractFrom(other()),
            (Arithmetic::Multiply, _) => Self::Multiply(other()),
            (Arithmetic::Divide, false) => Self::Divide(other()),
            (Arithmetic::Divide, true) => Self::DivideInto(other()),
            (Arithmetic::Larger, _) => Self::Larger(other()),
            (Arithmetic::Smaller, _) => Self::Smaller(other()),
            (Arithmetic::Square, _) => Self::Square,
            (Arithmetic::Root, _) => Self::Root,
            (Arithmetic::Sign, _) => Self::Sign,
        }
    }
}

/// Applies `function` to each pair of lanes, in a form that the compiler vectorises.
#[inline(always)]
fn by_lane<I: Isa>(isa: I, x: I::F32s, y: I::F32s, function: impl Fn(f32, f32) -> f32) -> I::F32s {
    let (lanes, [mut xs, mut ys]) = (I::F32s::LEN, [[0.0; MAX_TILE / VECTORS]; 2]);
    x.store(&mut xs[..lanes]);
    y.store(&mut ys[..lanes]);
    for lane in 0..lanes {
        xs[lane] = function(xs[lane], ys[lane]);
    }
    I::F32s::load(isa, &xs[..lanes])
}

#[inline(always)]
fn sign(x: f32, _: f32) -> f32 {
    if x.abs() > 0.0 { 1f32.copysign(x) } else { x }
}

/// The input that link number `index` takes from the registers, where the link before has left it.
fn input_in_registers(links: &[Link], index: usize) -> Option<usize> {
    let before = index.checked_sub(1)?;
    let arithmetic = links[before].arithmetic.and(links[index].arithmetic)?;
    // Of 0 and -0, these give the first.
    let is_ordered = matches!(arithmetic, Arithmetic::Larger | Arithmetic::Smaller);
    let input = links[index].inputs.iter().position(|&input| input == Source::Link(before));
    input.filter(|&input| input == 0 || !is_ordered)
}

fn is_read_from_memory(links: &[Link], index: usize) -> bool {
    (index + 1..links.len()).any(|later| {
        let held = input_in_registers(links, later);
        let mut inputs = links[later].inputs.iter().enumerate();
        inputs.any(|(input, &source)| source == Source::Link(index) && Some(input) != held)
    })
}

/// The operands of one run, whose lengths have been checked.
struct Arrays<'a> {
    routine: &'a Routine,
    targets: SmallVec<[*mut u8; 8]>,
    operands: &'a [Operand<'a>],
    len: usize,
}

// SAFETY: the targets are borrowed exclusively, and each thread is given its own span of them.
unsafe impl Sync for Arrays<'_> {}

impl<'a> Arrays<'a> {
    /// `listed` is the number of elements in the listed rows, if there is a list.
    fn new(
        routine: &'a Routine,
        targets: &'a mut [&mut [u8]],
        operands: &'a [Operand<'a>],
        listed: Option<usize>,
    ) -> Self {
        assert!(
            targets.len() == routine.targets && targets.len() + operands.len() == routine.operands
        );
        let len = targets[0].len() >> routine.widths[0].ilog2();
        let sizes = operands.iter().map(|operand| match *operand {
            Operand::Scalar(bytes) => (bytes, Some(1)),
            Operand::Array(bytes) => (bytes, Some(len)),
            Operand::Rows(bytes) => (bytes, listed),
        });
        let sizes = targets.iter().map(|bytes| (&**bytes, Some(len))).chain(sizes);
        for ((bytes, count), &width) in sizes.zip(&routine.widths) {
            assert!(count.and_then(|count| count.checked_mul(width)) == Some(bytes.len()));
            assert!(width != F32 || bytes.as_ptr().cast::<f32>().is_aligned() || len == 0);
        }
        let targets = targets.iter_mut().map(|bytes| bytes.as_mut_ptr()).collect();
        Self { routine, targets, operands, len }
    }

    /// Overwrites `spans` of the targets.
    fn run(&self, spans: &mut dyn Iterator<Item = Range<usize>>) {
        let Routine { ref widths, room, .. } = *self.routine;
        with_scratch(widths.len() * room, |scratch: &mut [u8]| {
            on_widest!(isa => self.run_with(isa, scratch, spans));
        });
    }

    #[inline(always)]
    fn run_with<I: Isa>(
        &self,
        isa: I,
        scratch: &mut [u8],
        spans: &mut dyn Iterator<Item = Range<usize>>,
    ) {
        let Routine { ref widths, room, targets, .. } = *self.routine;
        let tile = VECTORS * I::F32s::LEN;
        assert!(tile <= MAX_TILE);
        // Each array's place, its start, and whether it has only the listed rows.
        let mut arrays = SmallVec::<[_; 8]>::new();
        for (place, &start) in self.targets.iter().enumerate() {
            arrays.push((place, start, false));
        }
        for (place, operand) in (targets..).zip(self.operands) {
            match *operand {
                Operand::Scalar(x) => repeat(x, &mut scratch[place * room..][..tile * x.len()]),
                Operand::Array(x) => arrays.push((place, x.as_ptr().cast_mut(), false)),
                Operand::Rows(x) => arrays.push((place, x.as_ptr().cast_mut(), true)),
            }
        }
        let scratch = scratch.as_mut_ptr();
        let stage = |place: Place| Cursor { start: scratch.wrapping_add(place * room), stride: 0 };
        let mut places = SmallVec::<[_; 32]>::from_elem(stage(0), widths.len());
        (0..).zip(&mut places).for_each(|(place, cursor)| *cursor = stage(place));
        let (places, arrays, mut done) = (&mut places[..], &arrays[..], 0);

        for span in spans {
            let own = |&(place, start, is_listed): &(Place, *mut u8, bool)| {
                let whole = Cursor { start, stride: widths[place] };
                (
                    place,
                    Cursor { start: whole.at(if is_listed { done } else { span.start }), ..whole },
                )
            };
            arrays.iter().map(own).for_each(|(place, cursor)| places[place] = cursor);
            let mut first = 0;
            while first + tile <= span.len() {
                // A tile reads its arrays in bursts, and memory would idle during its arithmetic.
                for &(place, ..) in arrays {
                    prefetch(places[place].at(first + TILES_AHEAD * tile), tile * widths[place]);
                }
                // SAFETY: `new` has checked that each array has the span.
                unsafe { self.routine.run_tile(isa, places, first, tile) };
                first += tile;
            }
            // What is left goes through scratch space, which has room for a whole tile.
            let count = span.len() - first;
            if count > 0 {
                // SAFETY: only the rest of the span is copied out of the arrays, and back.
                unsafe {
                    for (place, array) in arrays.iter().map(own) {
                        places[place] = stage(place);
                        array
                            .at(first)
                            .copy_to_nonoverlapping(stage(place).start, count * array.stride);
                    }
                    self.routine.run_tile(isa, places, 0, count);
                    for (place, array) in arrays[..targets].iter().map(own) {
                        stage(place)
                            .start
                            .copy_to_nonoverlapping(array.at(first), count * array.stride);
                    }
                }
            }
            done += span.len();
        }
    }
}
