//! Moving elements between a contiguous array and a strided view of another. Transposes, slices,
//! pads and broadcasts are all such moves.
//!
//! Elements are opaque: `width` bytes each, which must be 1, 2, 4, 8 or 16.

use smallvec::SmallVec;

use crate::parallel::for_rows;

/// Calls a function that is generic over the element's width in bytes.
macro_rules! by_width {
    ($width:expr, $function:ident($($argument:expr),*)) => {
        match $width {
            1 => $function::<1>($($argument),*),
            2 => $function::<2>($($argument),*),
            4 => $function::<4>($($argument),*),
            8 => $function::<8>($($argument),*),
            16 => $function::<16>($($argument),*),
            other => panic!("no element is {other} bytes wide"),
        }
    };
}
pub(crate) use by_width;

/// Which elements of a flat array a view shows, in row-major order.
#[derive(Debug, Clone)]
pub struct View {
    offset: usize,
    /// Sizes and strides, outermost first. Never empty, and with neighbours merged where possible.
    axes: SmallVec<[(usize, isize); 4]>,
}

/// The strides of a contiguous array, in elements.
pub fn strides(dims: &[usize]) -> SmallVec<[isize; 6]> {
    let mut strides = SmallVec::from_elem(1, dims.len());
    for axis in (1..dims.len()).rev() {
        strides[axis - 1] = strides[axis] * dims[axis] as isize;
    }
    strides
}

impl View {
    /// The view that starts at `offset` and has these sizes and strides, outermost first.
    pub fn new(offset: usize, axes: impl IntoIterator<Item = (usize, isize)>) -> Self {
        let mut merged = SmallVec::<[(usize, isize); 4]>::new();
        for (size, stride) in axes.into_iter().filter(|&(size, _)| size != 1) {
            match merged.last_mut() {
                Some(outer) if outer.1 == stride * size as isize => {
                    *outer = (outer.0 * size, stride)
                }
                _ => merged.push((size, stride)),
            }
        }
        if merged.is_empty() {
            merged.push((1, 1));
        }
        Self { offset, axes: merged }
    }

    /// An array of shape `from`, seen with the shape `to` that it broadcasts to.
    pub fn broadcast(from: &[usize], to: &[usize]) -> Self {
        let (added, kept) = to.split_at(to.len() - from.len());
        let strides = strides(from);
        let kept = (0..from.len()).map(|i| (kept[i], if from[i] == 1 { 0 } else { strides[i] }));
        Self::new(0, added.iter().map(|&size| (size, 0)).chain(kept))
    }

    /// The number of elements that it shows.
    pub fn count(&self) -> usize {
        self.axes.iter().map(|&(size, _)| size).product()
    }

    /// The position of the first element.
    pub fn offset(&self) -> usize {
        self.offset
    }

    /// The sizes and strides, outermost first. There is at least one pair.
    pub fn axes(&self) -> &[(usize, isize)] {
        &self.axes
    }

    /// Where the view starts, if it is one contiguous run.
    pub fn contiguous_start(&self) -> Option<usize> {
        matches!(self.axes[..], [(_, 1)]).then_some(self.offset)
    }

    /// The position in the flat array of the view's element number `index`.
    pub fn position(&self, mut index: usize) -> usize {
        let mut position = self.offset as isize;
        for &(size, stride) in self.axes.iter().rev() {
            position += (index % size) as isize * stride;
            index /= size;
        }
        position as usize
    }

    /// Calls `visit(done, position, count)` for each innermost run of the `len` elements from
    /// number `start` on; `done` counts the elements of the runs before.
    #[inline(always)]
    fn for_runs(&self, start: usize, len: usize, mut visit: impl FnMut(usize, usize, usize)) {
        if len == 0 {
            return;
        }
        let (&(run, step), outer) = self.axes.split_last().expect("a view has an axis");
        let mut counters = SmallVec::<[usize; 6]>::from_elem(0, outer.len());
        let mut rest = start / run;
        for (counter, &(size, _)) in counters.iter_mut().zip(outer).rev() {
            (*counter, rest) = (rest % size, rest / size);
        }
        let mut skipped = start % run;
        let mut row = self.position(start - skipped) as isize;
        let mut done = 0;
        while done < len {
            let count = (run - skipped).min(len - done);
            visit(done, (row + skipped as isize * step) as usize, count);
            done += count;
            skipped = 0;
            for (counter, &(size, stride)) in counters.iter_mut().zip(outer).rev() {
                *counter += 1;
                row += stride;
                if *counter < size {
                    break;
                }
                *counter = 0;
                row -= stride * size as isize;
            }
        }
    }

    fn step(&self) -> isize {
        self.axes[self.axes.len() - 1].1
    }
}

/// Finding a run costs more than copying one of this many elements.
const MAX_SHORT_RUN: usize = 8;

/// Copies all that `view` shows of `source` into `out`.
pub fn read(source: &[u8], view: &View, width: usize, out: &mut [u8]) {
    let len = out.len() / width;
    if let [outer @ .., (columns @ 2..=MAX_SHORT_RUN, step)] = &view.axes[..]
        && !outer.is_empty()
    {
        let rows = View::new(view.offset, outer.iter().copied());
        return for_rows(out, len / columns, 2 * len, |range, out| {
            by_width!(width, read_columns(source, &rows, (*columns, *step), range.start, out));
        });
    }
    let work = if matches!(view.step(), 0 | 1) { len } else { 4 * len };
    for_rows(out, len, work, |range, out| read_from(source, view, width, range.start, out));
}

/// Fills `out` with short rows, from number `start` on, a column at a time. `rows` shows the first
/// element of each, and the others follow it by `step`.
fn read_columns<const W: usize>(
    source: &[u8],
    rows: &View,
    (columns, step): (usize, isize),
    start: usize,
    out: &mut [u8],
) {
    /// So many rows stay in the nearest cache until their last column is written.
    const BLOCK: usize = 256;
    let (source, out) = (source.as_chunks::<W>().0, out.as_chunks_mut::<W>().0);
    let row_step = rows.step();
    rows.for_runs(start, out.len() / columns, |done, position, count| {
        let blocks = out[done * columns..][..count * columns].chunks_mut(BLOCK * columns);
        for (block, first) in blocks.zip((0..).step_by(BLOCK)) {
            for column in 0..columns {
                let top = position.wrapping_add_signed(first * row_step + column as isize * step);
                let places = block.chunks_exact_mut(columns).map(|row| &mut row[column]);
                match row_step {
                    1 => places.zip(&source[top..]).for_each(|(to, from)| *to = *from),
                    _ => places.zip(0..).for_each(|(to, row)| {
                        *to = source[top.wrapping_add_signed(row * row_step)];
                    }),
                }
            }
        }
    });
}

/// Fills `out` with the view's elements from number `start` on.
pub(crate) fn read_from(source: &[u8], view: &View, width: usize, start: usize, out: &mut [u8]) {
    fn typed<const W: usize>(source: &[u8], view: &View, start: usize, out: &mut [u8]) {
        let (source, out) = (source.as_chunks::<W>().0, out.as_chunks_mut::<W>().0);
        let step = view.step();
        view.for_runs(start, out.len(), |done, position, count| {
            let run = &mut out[done..][..count];
            match step {
                0 => run.fill(source[position]),
                1 => run.copy_from_slice(&source[position..][..count]),
                _ => {
                    for (i, element) in run.iter_mut().enumerate() {
                        *element = source[position.wrapping_add_signed(i as isize * step)];
                    }
                }
            }
        });
    }
    by_width!(width, typed(source, view, start, out));
}

/// Copies `source` over what `view` shows of `out`.
pub fn write(source: &[u8], view: &View, width: usize, out: &mut [u8]) {
    fn typed<const W: usize>(source: &[u8], view: &View, out: &mut [u8]) {
        let (source, out) = (source.as_chunks::<W>().0, out.as_chunks_mut::<W>().0);
        let step = view.step();
        view.for_runs(0, source.len(), |done, position, count| {
            let run = &source[done..][..count];
            if step == 1 {
                return out[position..][..count].copy_from_slice(run);
            }
            for (i, element) in run.iter().enumerate() {
                out[position.wrapping_add_signed(i as isize * step)] = *element;
            }
        });
    }
    by_width!(width, typed(source, view, out));
}

/// Joins arrays of `rows` rows each, side by side.
pub fn concat(parts: &[&[u8]], rows: usize, out: &mut [u8]) {
    let (len, work) = (out.len(), out.len() / size_of::<f32>());
    if len > 0 && parts.iter().all(|part| part.len() == rows * size_of::<f32>()) {
        // Each part is one column. A call to `memcpy` for each of its elements would be slow.
        return for_rows(out, rows, 2 * work, |rows, out| {
            for (index, part) in parts.iter().enumerate() {
                let places = out.as_chunks_mut::<4>().0[index..].iter_mut().step_by(parts.len());
                places.zip(&part.as_chunks().0[rows.clone()]).for_each(|(to, from)| *to = *from);
            }
        });
    }
    for_rows(out, len, work, |range, mut out| {
        let row_len = len / rows;
        let lens: SmallVec<[usize; 4]> = parts.iter().map(|part| part.len() / rows).collect();
        let (mut row, mut skipped) = (range.start / row_len, range.start % row_len);
        while !out.is_empty() {
            for (part, &len) in parts.iter().zip(&lens) {
                let piece = &part[row * len..][..len];
                let rest = piece.get(skipped..).unwrap_or_default();
                skipped -= piece.len() - rest.len();
                let taken = out.split_off_mut(..rest.len().min(out.len())).expect("within `out`");
                taken.copy_from_slice(&rest[..taken.len()]);
            }
            row += 1;
        }
    });
}
