//! What traced functions, branches and loops take and give.

use std::collections::BTreeMap;
use std::fmt::{Debug, Write};

use super::{Argument, Takes};
use crate::engine::nest::for_tuples;
use crate::engine::variable::WeightFunction;
use crate::{Tensor, Variable};

/// A tensor, a variable or a [`TensorArray`](crate::TensorArray), or tuples, arrays, vectors,
/// options, `BTreeMap`s and structs of those, nested to any depth.
///
/// A struct derives it. Its tensors count in the order of its fields.
///
/// ```
/// use tapeflow::{self as tf, Tensor, Traceable};
///
/// #[derive(Traceable)]
/// struct Body {
///     place: Tensor,
///     speed: Tensor,
/// }
///
/// let fall = tf::function(|Body { place, speed }| {
///     Ok(Body { place: place + &speed, speed: speed - 10 })
/// });
///
/// let start = Body { place: tf::constant(100), speed: tf::constant(-5) };
/// assert_eq!(fall.call(fall.call(&start)?)?.place.scalar::<i32>()?, 80);
/// # Ok::<(), tf::Error>(())
/// ```
///
/// A variable is returned as its value, so a field that may hold one has a type parameter, as in
/// `struct Line<W> { slope: W }`.
#[diagnostic::on_unimplemented(
    message = "a traced closure takes and gives tensors by value, and not `{Self}`",
    label = "expected tensors or variables, alone or in a tuple, a `Vec` or a struct",
    note = "for a struct of your own, write `#[derive(tapeflow::Traceable)]`",
    note = "let the closure capture a host value or a model, or pass `tf::constant(value)`"
)]
pub trait Traceable: Sized + Argument<Self> + Takes<Self> {
    /// The same structure, with each variable replaced by its value.
    type Values: Traceable;

    /// Reads the variables.
    #[doc(hidden)]
    fn into_values(self) -> Self::Values;

    /// Appends the tensors, with a variable as its handle.
    #[doc(hidden)]
    fn flatten(&self, tensors: &mut Vec<Tensor>);

    /// The same structure around other tensors.
    #[doc(hidden)]
    fn refill(&self, next: &mut dyn FnMut() -> Tensor) -> Self;

    /// Writes the parts of the structure that the type and the tensors' specs do not determine,
    /// such as a vector's length.
    #[doc(hidden)]
    fn describe(&self, _layout: &mut String) {}
}

pub(crate) fn flatten(structure: &impl Traceable) -> Vec<Tensor> {
    let mut tensors = Vec::new();
    structure.flatten(&mut tensors);
    tensors
}

/// Puts `tensors`, one for each tensor of `model`, into the structure of `model`.
pub(crate) fn refill<T: Traceable>(model: &T, tensors: impl IntoIterator<Item = Tensor>) -> T {
    let mut tensors = tensors.into_iter();
    model.refill(&mut || tensors.next().expect("a tensor for each place"))
}

/// A string that is equal for two values of a type exactly if their structures are.
pub(crate) fn layout(structure: &impl Traceable) -> String {
    let mut layout = String::new();
    structure.describe(&mut layout);
    layout
}

impl Traceable for Tensor {
    type Values = Self;

    fn into_values(self) -> Self {
        self
    }

    fn flatten(&self, tensors: &mut Vec<Tensor>) {
        tensors.push(self.clone());
    }

    fn refill(&self, next: &mut dyn FnMut() -> Tensor) -> Self {
        next()
    }
}

impl Traceable for Variable {
    type Values = Tensor;

    fn into_values(self) -> Tensor {
        self.value()
    }

    fn flatten(&self, tensors: &mut Vec<Tensor>) {
        tensors.push(self.handle());
    }

    fn refill(&self, next: &mut dyn FnMut() -> Tensor) -> Self {
        Self::of_handle(&next()).unwrap_or(self).clone()
    }

    fn describe(&self, layout: &mut String) {
        let _ = write!(layout, "{:?}{};", self.traced_spec().ok(), self.trainable());
        let functions = [self.regularizer(), self.constraint()];
        if functions.iter().any(Option::is_some) {
            let _ = write!(layout, "{:?};", functions.map(|own| own.map(WeightFunction::address)));
        }
    }
}

/// Implements the trait for a collection, given how to map it and what distinguishes its
/// structures.
macro_rules! collections {
    ($([$($generics:tt)*] $type:ty => $values:ty, |$this:ident| {
        items: $items:expr, form: $form:expr,
        into_values: $into_values:expr, refill: |$next:ident| $refill:expr
    })*) => {$(
        impl<T: Traceable, $($generics)*> Traceable for $type {
            type Values = $values;

            fn into_values(self) -> Self::Values {
                let $this = self;
                $into_values
            }

            fn flatten(&self, tensors: &mut Vec<Tensor>) {
                let $this = self;
                $items.for_each(|item| item.flatten(tensors));
            }

            fn refill(&self, $next: &mut dyn FnMut() -> Tensor) -> Self {
                let $this = self;
                $refill
            }

            fn describe(&self, layout: &mut String) {
                let $this = self;
                let _ = write!(layout, "{:?};", $form);
                $items.for_each(|item| item.describe(layout));
            }
        }
    )*};
}
collections! {
    [] Option<T> => Option<T::Values>, |option| {
        items: option.iter(),
        form: option.is_some(),
        into_values: option.map(T::into_values),
        refill: |next| option.as_ref().map(|item| item.refill(next))
    }
    [] Vec<T> => Vec<T::Values>, |list| {
        items: list.iter(),
        form: list.len(),
        into_values: list.into_iter().map(T::into_values).collect(),
        refill: |next| list.iter().map(|item| item.refill(next)).collect()
    }
    [const LEN: usize] [T; LEN] => [T::Values; LEN], |array| {
        items: array.iter(),
        form: LEN,
        into_values: array.map(T::into_values),
        refill: |next| array.each_ref().map(|item| item.refill(next))
    }
    [K: Ord + Clone + Debug] BTreeMap<K, T> => BTreeMap<K, T::Values>, |map| {
        items: map.values(),
        form: map.keys(),
        into_values: map.into_iter().map(|(key, item)| (key, item.into_values())).collect(),
        refill: |next| map.iter().map(|(key, item)| (key.clone(), item.refill(next))).collect()
    }
}

macro_rules! tuple {
    ($($part:ident $field:tt),*) => {
        #[allow(unused_variables, clippy::unused_unit, reason = "one of the tuples is empty")]
        impl<$($part: Traceable),*> Traceable for ($($part,)*) {
            type Values = ($($part::Values,)*);

            fn into_values(self) -> Self::Values {
                ($(self.$field.into_values(),)*)
            }

            fn flatten(&self, tensors: &mut Vec<Tensor>) {
                $(self.$field.flatten(tensors);)*
            }

            fn refill(&self, next: &mut dyn FnMut() -> Tensor) -> Self {
                ($(self.$field.refill(next),)*)
            }

            fn describe(&self, layout: &mut String) {
                $(self.$field.describe(layout);)*
            }
        }
    };
}
tuple!();
for_tuples!(tuple);
