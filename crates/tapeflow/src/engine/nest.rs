//! Structures of tensors and variables.

use std::collections::BTreeMap;
use std::fmt;

use crate::engine::tensor::Id;
use crate::{DType, Tensor, Variable};

/// A tensor or a variable, or references, tuples, arrays, slices, vectors, options, `BTreeMap`s and
/// structs of those, nested to any depth.
///
/// A struct derives it, and can then be cut into batches, watched, fetched, and be the
/// [sources](crate::Sources) of a gradient. A field that may hold a variable has a type parameter,
/// since a tensor takes its place in the answer.
///
/// ```
/// use tapeflow::{self as tf, GradientTape, Nest, Tensor, Variable};
///
/// #[derive(Nest)]
/// struct Line<W> {
///     slope: W,
///     offset: W,
/// }
///
/// let line = Line { slope: Variable::new(2.0)?, offset: Variable::new(1.0)? };
///
/// let tape = GradientTape::new();
/// let gradients: Line<Tensor> = tape.gradient(&line.slope * 5 + &line.offset, &line)?;
///
/// assert_eq!(gradients.slope.scalar::<f64>()?, 5.0);
/// # Ok::<(), tf::Error>(())
/// ```
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a structure of tensors",
    label = "expected tensors or variables, alone or in a tuple, a `Vec` or a struct",
    note = "for a struct of your own, write `#[derive(tapeflow::Nest)]`",
    note = "make host values a tensor with `tf::constant`, and open a `Result` with `?`"
)]
pub trait Nest {
    /// The same structure, owned, with a `T` in place of each tensor and variable. `T` is `Tensor`
    /// or `Option<Tensor>`. A struct has no place for `None`, so its options come as one vector.
    type Of<T: Filling>;

    #[doc(hidden)]
    fn map_leaves<T: Filling>(&self, convert: &mut dyn FnMut(Leaf<'_>) -> T) -> Self::Of<T>;

    /// Visits the leaves in the order of `map_leaves`, with `None` for each empty option.
    #[doc(hidden)]
    fn visit_leaves<'a>(&'a self, visit: &mut dyn FnMut(Option<Leaf<'a>>));
}

/// What can take the place of the leaves of a [`Nest`].
pub trait Filling: Sized {
    /// What stands for a struct that is an `S` when it holds tensors.
    type Struct<S>;

    /// Maps the leaves of the struct `nest`, which `with_tensors` does if they become tensors.
    fn fill<S>(
        nest: &impl Nest,
        convert: &mut dyn FnMut(Leaf<'_>) -> Self,
        with_tensors: impl FnOnce(&mut dyn FnMut(Leaf<'_>) -> Tensor) -> S,
    ) -> Self::Struct<S>;
}

impl Filling for Tensor {
    type Struct<S> = S;

    fn fill<S>(
        _: &impl Nest,
        convert: &mut dyn FnMut(Leaf<'_>) -> Self,
        with_tensors: impl FnOnce(&mut dyn FnMut(Leaf<'_>) -> Self) -> S,
    ) -> S {
        with_tensors(convert)
    }
}

impl Filling for Option<Tensor> {
    type Struct<S> = Vec<Self>;

    fn fill<S>(
        nest: &impl Nest,
        convert: &mut dyn FnMut(Leaf<'_>) -> Self,
        _: impl FnOnce(&mut dyn FnMut(Leaf<'_>) -> Tensor) -> S,
    ) -> Vec<Self> {
        leaves(nest).into_iter().map(convert).collect()
    }
}

/// What a derived struct's field has become, which must still fit the field.
#[diagnostic::on_unimplemented(
    message = "this field's `{Field}` comes back as `{Self}`",
    note = "a variable comes back as a tensor, so give its field a type parameter, as in \
            `struct Line<W> {{ slope: W }}`"
)]
pub trait Fits<Field> {
    /// The same value.
    fn into_field(self) -> Field;
}

#[diagnostic::do_not_recommend]
impl<T> Fits<T> for T {
    fn into_field(self) -> T {
        self
    }
}

/// A tensor or a variable in a [`Nest`].
#[derive(Clone, Copy)]
pub enum Leaf<'a> {
    /// It stands for itself.
    Tensor(&'a Tensor),
    /// It stands for its value.
    Variable(&'a Variable),
}

impl Leaf<'_> {
    pub(crate) fn id(self) -> Id {
        match self {
            Self::Tensor(tensor) => tensor.id(),
            Self::Variable(variable) => variable.id(),
        }
    }

    pub(crate) fn dtype(self) -> DType {
        match self {
            Self::Tensor(tensor) => tensor.dtype(),
            Self::Variable(variable) => variable.dtype(),
        }
    }

    /// The tensor, or a read of the variable.
    #[track_caller]
    pub(crate) fn read(self) -> Tensor {
        match self {
            Self::Tensor(tensor) => tensor.clone(),
            Self::Variable(variable) => variable.value(),
        }
    }

    /// As [`read`](Self::read), without telling the tapes.
    pub(crate) fn peek(self) -> Tensor {
        match self {
            Self::Tensor(tensor) => tensor.clone(),
            Self::Variable(variable) => variable.snapshot(),
        }
    }
}

/// How an error names the leaf.
impl fmt::Display for Leaf<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tensor(tensor) => write!(f, "a tensor {}", tensor.spec_unchecked()),
            Self::Variable(variable) => write!(f, "the variable {:?}", variable.name()),
        }
    }
}

/// The initial capacity of a list of leaves. A small model's step is so short that growing the list
/// would take a measurable part of it.
const USUAL_LEAVES: usize = 16;

/// The leaves of `nest`, with `None` for each empty option.
pub(crate) fn slots<N: Nest + ?Sized>(nest: &N) -> Vec<Option<Leaf<'_>>> {
    let mut slots = Vec::with_capacity(USUAL_LEAVES);
    nest.visit_leaves(&mut |slot| slots.push(slot));
    slots
}

pub(crate) fn leaves<N: Nest + ?Sized>(nest: &N) -> Vec<Leaf<'_>> {
    let mut leaves = Vec::with_capacity(USUAL_LEAVES);
    nest.visit_leaves(&mut |slot| leaves.extend(slot));
    leaves
}

/// Puts `values`, one for each leaf, into the structure of `nest`.
pub(crate) fn rebuild<N: Nest + ?Sized, T: Filling>(
    nest: &N,
    values: impl IntoIterator<Item = T>,
) -> N::Of<T> {
    let mut values = values.into_iter();
    nest.map_leaves(&mut |_| values.next().expect("a value for each leaf"))
}

macro_rules! leaves {
    ($($type:ident)*) => {$(
        impl Nest for $type {
            type Of<T: Filling> = T;

            fn map_leaves<T: Filling>(&self, convert: &mut dyn FnMut(Leaf<'_>) -> T) -> T {
                convert(Leaf::$type(self))
            }

            fn visit_leaves<'a>(&'a self, visit: &mut dyn FnMut(Option<Leaf<'a>>)) {
                visit(Some(Leaf::$type(self)));
            }
        }
    )*};
}
leaves!(Tensor Variable);

impl<N: Nest + ?Sized> Nest for &N {
    type Of<T: Filling> = N::Of<T>;

    fn map_leaves<T: Filling>(&self, convert: &mut dyn FnMut(Leaf<'_>) -> T) -> N::Of<T> {
        N::map_leaves(self, convert)
    }

    fn visit_leaves<'a>(&'a self, visit: &mut dyn FnMut(Option<Leaf<'a>>)) {
        N::visit_leaves(self, visit);
    }
}

impl<N: Nest> Nest for Option<N> {
    type Of<T: Filling> = Option<N::Of<T>>;

    fn map_leaves<T: Filling>(&self, convert: &mut dyn FnMut(Leaf<'_>) -> T) -> Self::Of<T> {
        self.as_ref().map(|nest| nest.map_leaves(convert))
    }

    fn visit_leaves<'a>(&'a self, visit: &mut dyn FnMut(Option<Leaf<'a>>)) {
        match self {
            Some(nest) => nest.visit_leaves(visit),
            None => visit(None),
        }
    }
}

macro_rules! lists {
    ($($type:ty),*) => {$(
        impl<N: Nest> Nest for $type {
            type Of<T: Filling> = Vec<N::Of<T>>;

            fn map_leaves<T: Filling>(&self, convert: &mut dyn FnMut(Leaf<'_>) -> T) -> Self::Of<T> {
                self.iter().map(|nest| nest.map_leaves(convert)).collect()
            }

            fn visit_leaves<'a>(&'a self, visit: &mut dyn FnMut(Option<Leaf<'a>>)) {
                self.iter().for_each(|nest| nest.visit_leaves(visit));
            }
        }
    )*};
}
lists!([N], Vec<N>);

impl<N: Nest, const LEN: usize> Nest for [N; LEN] {
    type Of<T: Filling> = [N::Of<T>; LEN];

    fn map_leaves<T: Filling>(&self, convert: &mut dyn FnMut(Leaf<'_>) -> T) -> Self::Of<T> {
        self.each_ref().map(|nest| nest.map_leaves(convert))
    }

    fn visit_leaves<'a>(&'a self, visit: &mut dyn FnMut(Option<Leaf<'a>>)) {
        self[..].visit_leaves(visit);
    }
}

impl<K: Ord + Clone, N: Nest> Nest for BTreeMap<K, N> {
    type Of<T: Filling> = BTreeMap<K, N::Of<T>>;

    fn map_leaves<T: Filling>(&self, convert: &mut dyn FnMut(Leaf<'_>) -> T) -> Self::Of<T> {
        self.iter().map(|(key, nest)| (key.clone(), nest.map_leaves(convert))).collect()
    }

    fn visit_leaves<'a>(&'a self, visit: &mut dyn FnMut(Option<Leaf<'a>>)) {
        self.values().for_each(|nest| nest.visit_leaves(visit));
    }
}

/// Calls a macro with the type parameters and field numbers of each size of tuple.
macro_rules! for_tuples {
    ($implement:ident) => {
        $implement!(A 0);
        $implement!(A 0, B 1);
        $implement!(A 0, B 1, C 2);
        $implement!(A 0, B 1, C 2, D 3);
        $implement!(A 0, B 1, C 2, D 3, E 4);
        $implement!(A 0, B 1, C 2, D 3, E 4, F 5);
        $implement!(A 0, B 1, C 2, D 3, E 4, F 5, G 6);
        $implement!(A 0, B 1, C 2, D 3, E 4, F 5, G 6, H 7);
    };
}
pub(crate) use for_tuples;

macro_rules! tuple {
    ($($part:ident $field:tt),*) => {
        impl<$($part: Nest),*> Nest for ($($part,)*) {
            type Of<T: Filling> = ($($part::Of<T>,)*);

            fn map_leaves<T: Filling>(&self, convert: &mut dyn FnMut(Leaf<'_>) -> T) -> Self::Of<T> {
                ($(self.$field.map_leaves(convert),)*)
            }

            fn visit_leaves<'a>(&'a self, visit: &mut dyn FnMut(Option<Leaf<'a>>)) {
                $(self.$field.visit_leaves(visit);)*
            }
        }
    };
}
for_tuples!(tuple);

impl Nest for () {
    type Of<T: Filling> = ();

    fn map_leaves<T: Filling>(&self, _: &mut dyn FnMut(Leaf<'_>) -> T) {}

    fn visit_leaves<'a>(&'a self, _: &mut dyn FnMut(Option<Leaf<'a>>)) {}
}
