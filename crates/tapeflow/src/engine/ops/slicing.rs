//! The language of slices, which is NumPy's.

use std::borrow::Cow;
use std::ops::{Range, RangeFrom, RangeFull, RangeInclusive, RangeTo, RangeToInclusive};

use smallvec::SmallVec;
use tapeflow_kernels::strided::{self, View};

use crate::engine::error::ensure;
use crate::engine::graph::Raw;
use crate::{DType, Integer, Result, Shape, Tensor, TensorSpec, cast, constant};

/// Writes a slice for [`Tensor::slice`](crate::Tensor::slice) and
/// [`Variable::assign_slice`](crate::Variable::assign_slice), with NumPy's meaning.
///
/// | Here | NumPy | |
/// |---|---|---|
/// | `2`, `-1` | `2`, `-1` | one index, which removes the axis |
/// | `1..3`, `..-1`, `..`, `1..=2` | `1:3`, `:-1`, `:`, `1:3` | a range, cut to fit the axis |
/// | `..;2`, `3..0;-1` | `::2`, `3:0:-1` | a range with a step |
/// | `...` | `...` | all the axes that are not named |
/// | [`NewAxis`] | `None` | a new axis of size 1 |
///
/// ```
/// use tapeflow::{self as tf, NewAxis, s};
///
/// let x = tf::reshape(tf::range(0, 24, 1), [2, 3, 4]);
///
/// assert_eq!(x.slice(s![1, -1, ..;-2]).to_vec::<i32>()?, [23, 21]);
/// assert_eq!(x.slice(s![NewAxis, ..., 1..3]).dims()?, [1, 2, 3, 2]);
/// # Ok::<(), tf::Error>(())
/// ```
#[macro_export]
macro_rules! s {
    (@[$($done:expr,)*]) => {{
        #[allow(clippy::reversed_empty_ranges)]
        let items: [$crate::SliceItem; _] = [$($done),*];
        items
    }};
    (@[$($done:expr,)*] ... $(, $($rest:tt)*)?) => {
        $crate::s!(@[$($done,)* $crate::SliceItem::ELLIPSIS,] $($($rest)*)?)
    };
    (@[$($done:expr,)*] $range:expr ; $step:expr $(, $($rest:tt)*)?) => {
        $crate::s!(@[$($done,)* $crate::SliceItem::stepped($range, $step),] $($($rest)*)?)
    };
    (@[$($done:expr,)*] $item:expr $(, $($rest:tt)*)?) => {
        $crate::s!(@[$($done,)* $crate::SliceItem::from($item),] $($($rest)*)?)
    };
    (@$($unknown:tt)*) => {
        compile_error!("a slice holds indices, ranges, `range;step`, `...` and `NewAxis`")
    };
    ($($items:tt)*) => { $crate::s!(@[] $($items)*) };
}

/// In [`s!`], a new axis of size 1.
#[derive(Debug, Clone, Copy)]
pub struct NewAxis;

/// One item of a slice; see [`s!`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct SliceItem(Item);

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
enum Item {
    Index(i64),
    Span(Span),
    NewAxis,
    Ellipsis,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Span {
    start: Option<i64>,
    end: Option<i64>,
    includes_end: bool,
    step: i64,
}

impl Span {
    const WHOLE: Self = Self { start: None, end: None, includes_end: false, step: 1 };

    /// The same indices, as a range that stops before its end.
    fn without_its_end(self) -> Self {
        let past = |end: i64| {
            Some(end.saturating_add(self.step.signum())).filter(|&past| (past < 0) == (end < 0))
        };
        let end = if self.includes_end { self.end.and_then(past) } else { self.end };
        Self { end, includes_end: false, ..self }
    }

    /// The first index and the number of indices, on an axis of this size.
    fn cut(self, size: usize) -> (usize, usize) {
        let (size, direction) = (size as i64, self.step.signum());
        let (first, last) = if direction > 0 { (0, size) } else { (size - 1, -1) };
        let place = |index: i64, past: bool| {
            let index = if index < 0 { index + size } else { index };
            index
                .saturating_add(direction * i64::from(past))
                .clamp(first.min(last), first.max(last))
        };
        let start = self.start.map_or(first, |start| place(start, false));
        let end = self.end.map_or(last, |end| place(end, self.includes_end));
        let len = (((end - start) * direction).max(0) as u64).div_ceil(self.step.unsigned_abs());
        (start.max(0) as usize, len as usize)
    }
}

impl SliceItem {
    /// All the axes that the other items do not name.
    pub const ELLIPSIS: Self = Self(Item::Ellipsis);

    /// Every `step`th index of `range`, backwards from its start if `step` is negative.
    pub fn stepped(range: impl Into<Span>, step: impl Integer) -> Self {
        Self(Item::Span(Span { step: step.saturated(), ..range.into() }))
    }

    /// A range with a step, either end of which may be open.
    pub(crate) fn span(start: Option<i64>, end: Option<i64>, step: i64) -> Self {
        Self(Item::Span(Span { start, end, includes_end: false, step }))
    }

    /// The slice that applies this item to one axis.
    pub(crate) fn on_axis(self, axis: usize) -> SmallVec<[Self; 4]> {
        std::iter::repeat_n(Self::from(..), axis).chain([self]).collect()
    }
}

impl<I: Integer> From<I> for SliceItem {
    fn from(index: I) -> Self {
        Self(Item::Index(index.saturated()))
    }
}

impl From<NewAxis> for SliceItem {
    fn from(_: NewAxis) -> Self {
        Self(Item::NewAxis)
    }
}

macro_rules! ranges {
    ($([$($generics:tt)*] $type:ty: |$range:pat_param| { $($field:ident: $value:expr),* })*) => {$(
        impl<$($generics)*> From<$type> for Span {
            fn from($range: $type) -> Self {
                Self { $($field: $value,)* ..Self::WHOLE }
            }
        }

        impl<$($generics)*> From<$type> for SliceItem {
            fn from(range: $type) -> Self {
                Self(Item::Span(range.into()))
            }
        }
    )*};
}
ranges! {
    [] RangeFull: |_| {}
    [I: Integer] RangeFrom<I>: |range| { start: Some(range.start.saturated()) }
    [I: Integer] RangeTo<I>: |range| { end: Some(range.end.saturated()) }
    [I: Integer] Range<I>: |range| {
        start: Some(range.start.saturated()), end: Some(range.end.saturated())
    }
    [I: Integer] RangeToInclusive<I>: |range| {
        end: Some(range.end.saturated()), includes_end: true
    }
    [I: Integer] RangeInclusive<I>: |range| {
        start: Some(range.start().saturated()), end: Some(range.end().saturated()),
        includes_end: true
    }
}

/// A whole slice, as an op's attribute.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) struct Slicing {
    items: SmallVec<[SliceItem; 4]>,
    /// Whether the op's last two inputs hold a start and an end for each item, which replace the
    /// item's own.
    is_computed: bool,
}

/// A contiguous run along an axis: the axis, and how many cells are left out before and after the
/// run.
pub(crate) type Run = (usize, [usize; 2]);

/// What a slice does to one axis.
enum Choice {
    Pick { axis: usize, index: i64 },
    Keep { axis: usize, span: Span },
    Insert,
}

impl Slicing {
    pub(crate) fn new(items: &[SliceItem]) -> Self {
        Self { items: items.into(), is_computed: false }
    }

    /// The slice of the form of `items`, with its bounds taken from `starts` and `ends`. Also
    /// returns the inputs that the op needs, which are none if the bounds are known already.
    pub(crate) fn at(
        items: &[SliceItem],
        starts: Tensor,
        ends: Tensor,
    ) -> Result<(Self, Vec<Tensor>)> {
        let (slicing, bounds) =
            (Self { items: items.into(), is_computed: true }, vec![starts, ends]);
        let bound = slicing.bound(&bounds)?.into_owned();
        Ok(if bound.is_computed { (bound, bounds) } else { (bound, Vec::new()) })
    }

    /// The same slice of each example in a batch, and its bounds.
    pub(crate) fn batched(&self, bounds: &[Tensor]) -> (Self, Vec<Tensor>) {
        let items = [SliceItem::from(..)].into_iter().chain(self.items.iter().copied()).collect();
        (
            Self { items, ..*self },
            bounds.iter().map(|bounds| crate::pad(bounds, [[1, 0]])).collect(),
        )
    }

    /// Which of an op's `inputs` are bounds.
    pub(crate) fn bounds<'a, T>(&self, inputs: &'a [T]) -> &'a [T] {
        &inputs[inputs.len() - 2 * usize::from(self.is_computed)..]
    }

    /// This slice with its bounds filled in from an op's `inputs`, if they are known yet.
    pub(crate) fn bound(&self, inputs: &[Tensor]) -> Result<Cow<'_, Self>> {
        let [starts, ends] = self.bounds(inputs) else { return Ok(Cow::Borrowed(self)) };
        for bounds in [starts, ends] {
            let dtype = bounds.dtype().require(DType::is_integer)?;
            TensorSpec::new(dtype, [self.items.len()]).check_fit(bounds.spec()?, "the bounds")?;
        }
        let Some((starts, ends)) = starts.known_integers()?.zip(ends.known_integers()?) else {
            return Ok(Cow::Borrowed(self));
        };
        let fill = |((item, start), end): ((&SliceItem, i64), i64)| match item.0 {
            Item::Index(_) => start.into(),
            Item::Span(span) => {
                let (start, end) = (span.start.and(Some(start)), span.end.and(Some(end)));
                SliceItem(Item::Span(Span { start, end, ..span }))
            }
            _ => *item,
        };
        let items = self.items.iter().zip(starts).zip(ends).map(fill).collect();
        Ok(Cow::Owned(Self { items, is_computed: false }))
    }

    /// TensorFlow's `op`, whose operands are the first of `inputs`, this slice, and `rest`.
    pub(crate) fn as_raw(&self, op: &'static str, inputs: &[Tensor], rest: Option<Tensor>) -> Raw {
        let spans = self.items.iter().map(|item| match item.0 {
            Item::Index(index) => Span { start: Some(index), end: Some(index), ..Span::WHOLE },
            Item::Span(span) => span.without_its_end(),
            Item::NewAxis | Item::Ellipsis => Span::WHOLE,
        });
        let spans: Vec<_> = spans.collect();
        let column = |of: fn(&Span) -> i64| constant(spans.iter().map(of).collect::<Vec<_>>());
        let [starts, ends] = match self.bounds(inputs) {
            [starts, ends] => [starts, ends].map(|bounds| cast(bounds, DType::I64)),
            _ => [column(|span| span.start.unwrap_or(0)), column(|span| span.end.unwrap_or(0))],
        };
        let mask = |is_set: fn(Item, &Span) -> bool| {
            let bits = self.items.iter().zip(&spans).map(|(item, span)| is_set(item.0, span));
            bits.rev().fold(0i64, |mask, bit| mask << 1 | i64::from(bit))
        };
        let operands = [inputs[0].clone(), starts, ends, column(|span| span.step)];
        Raw::of(op, operands.into_iter().chain(rest).collect::<Vec<_>>())
            .attr("Index", DType::I64)
            .attr(
                "begin_mask",
                mask(|item, span| matches!(item, Item::Span(_)) && span.start.is_none()),
            )
            .attr(
                "end_mask",
                mask(|item, span| matches!(item, Item::Span(_)) && span.end.is_none()),
            )
            .attr("ellipsis_mask", mask(|item, _| item == Item::Ellipsis))
            .attr("new_axis_mask", mask(|item, _| item == Item::NewAxis))
            .attr("shrink_axis_mask", mask(|item, _| matches!(item, Item::Index(_))))
    }

    /// How many cells lie before and after the slice along each of `rank` axes, if it is a box that
    /// is measured from the two ends of each, as the inside of a padding is.
    pub(crate) fn stated_margins(&self, rank: usize) -> Option<Vec<[i64; 2]>> {
        let margins = |item: &SliceItem| match item.0 {
            Item::Span(Span { start, end, includes_end: false, step: 1 }) => {
                let is_inside =
                    start.is_none_or(|start| start >= 0) && end.is_none_or(|end| end < 0);
                is_inside.then(|| [start.unwrap_or(0), end.unwrap_or(0).saturating_neg()])
            }
            _ => None,
        };
        let is_box = !self.is_computed && self.items.len() == rank;
        self.items.iter().map(margins).collect::<Option<_>>().filter(|_| is_box)
    }

    fn choices(&self, rank: usize) -> Result<SmallVec<[Choice; 4]>> {
        let count = |is_counted: fn(&Item) -> bool| {
            self.items.iter().filter(|item| is_counted(&item.0)).count()
        };
        let named = count(|item| matches!(item, Item::Index(_) | Item::Span(_)));
        let ellipses = count(|item| *item == Item::Ellipsis);
        ensure!(named <= rank, Shape, "the slice names {named} axes, of {rank}");
        ensure!(ellipses <= 1, InvalidArgument, "a slice has at most one ellipsis");

        let (mut choices, mut axes) = (SmallVec::new(), 0..rank);
        let whole = |axis| Choice::Keep { axis, span: Span::WHOLE };
        for item in &self.items {
            match item.0 {
                Item::Index(index) => {
                    choices.extend(axes.next().map(|axis| Choice::Pick { axis, index }))
                }
                Item::Span(span) => {
                    ensure!(span.step != 0, InvalidArgument, "a slice's step cannot be 0");
                    choices.extend(axes.next().map(|axis| Choice::Keep { axis, span }));
                }
                Item::NewAxis => choices.push(Choice::Insert),
                Item::Ellipsis => choices.extend(axes.by_ref().take(rank - named).map(whole)),
            }
        }
        choices.extend(axes.map(whole));
        Ok(choices)
    }

    /// The shape of this slice of a tensor of shape `input`.
    pub(crate) fn shape(&self, input: &Shape) -> Result<Shape> {
        let mut sizes = SmallVec::<[_; 4]>::new();
        for choice in self.choices(input.rank())? {
            match choice {
                Choice::Pick { .. } if self.is_computed => {}
                Choice::Keep { span, .. }
                    if self.is_computed && span.start.or(span.end).is_some() =>
                {
                    sizes.push(None)
                }
                Choice::Pick { axis, index } => {
                    _ = input.size(axis).map(|size| place(index, size)).transpose()?
                }
                Choice::Keep { axis, span } => {
                    sizes.push(input.size(axis).map(|size| span.cut(size).1))
                }
                Choice::Insert => sizes.push(Some(1)),
            }
        }
        Ok(sizes.into_iter().collect())
    }

    /// For each axis of the slice, the contiguous run that it takes of an axis of `dims`, or `None`
    /// if it is not such a run.
    pub(crate) fn margins(&self, dims: &[usize]) -> Result<Vec<Option<Run>>> {
        let margins = |choice| match choice {
            Choice::Pick { .. } => None,
            Choice::Keep { axis, span } if span.step == 1 && !self.is_computed => {
                let (start, len) = span.cut(dims[axis]);
                Some(Some((axis, [start, dims[axis] - start - len])))
            }
            Choice::Keep { .. } | Choice::Insert => Some(None),
        };
        Ok(self.choices(dims.len())?.into_iter().filter_map(margins).collect())
    }

    /// The axes of `dims` that are kept whole, each with its number in the slice.
    pub(crate) fn whole_axes(&self, dims: &[usize]) -> Result<impl Iterator<Item = [usize; 2]>> {
        let margins = self.margins(dims)?.into_iter().enumerate();
        Ok(margins
            .filter_map(|(own, run)| run.filter(|run| run.1 == [0, 0]).map(|run| [run.0, own])))
    }

    /// The elements of this slice of an array of shape `dims`.
    pub(crate) fn view(&self, dims: &[usize]) -> Result<View> {
        let strides = strided::strides(dims);
        let (mut offset, mut axes) = (0, SmallVec::<[_; 4]>::new());
        for choice in self.choices(dims.len())? {
            match choice {
                Choice::Pick { axis, index } => {
                    offset += place(index, dims[axis])? * strides[axis] as usize
                }
                Choice::Keep { axis, span } => {
                    let (start, len) = span.cut(dims[axis]);
                    offset += start * strides[axis] as usize;
                    // A step that is never taken may be too large to multiply.
                    axes.push((len, strides[axis] * if len > 1 { span.step as isize } else { 1 }));
                }
                Choice::Insert => {}
            }
        }
        Ok(View::new(offset, axes))
    }
}

fn place(index: i64, size: usize) -> Result<usize> {
    let place = if index < 0 { index + size as i64 } else { index };
    ensure!(
        (0..size as i64).contains(&place),
        OutOfRange,
        "index {index} is outside an axis of size {size}"
    );
    Ok(place as usize)
}
