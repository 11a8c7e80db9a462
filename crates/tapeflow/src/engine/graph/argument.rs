//! What a traced function can be called with.

use std::collections::BTreeMap;

use super::{Traceable, flatten, refill};
use crate::{Tensor, TensorArray, Variable};

/// What can be passed to a function whose closure takes an `A`.
#[diagnostic::on_unimplemented(
    message = "the function takes `{A}`, and is called with `{Self}`",
    label = "expected `{A}`",
    note = "pass several arguments as one tuple, and a host value as `tf::constant(value)`"
)]
pub trait Argument<A> {
    /// The argument without its references.
    fn into_argument(self) -> A;
}

/// The converse of [`Argument`]. By that trait the compiler infers the closure's type from a call,
/// and by this one the type of a call's `None` or `collect()` from the closure. The second works
/// only if there is one choice, so a collection cannot be lent.
#[diagnostic::on_unimplemented(
    message = "the function takes `{Self}`, and is called with `{B}`",
    label = "expected `{Self}`",
    note = "a tensor, a variable, a struct or a tuple may be lent; clone a collection, which \
            copies no element"
)]
pub trait Takes<B> {}

#[diagnostic::do_not_recommend]
impl<T: Traceable> Argument<T> for &T {
    fn into_argument(self) -> T {
        refill(self, flatten(self))
    }
}

/// Lets [`Traceable`] types be passed as they are.
macro_rules! by_value {
    ($([$($generics:tt)*] $type:ty),* $(,)?) => {$(
        impl<$($generics)*> $crate::engine::graph::Argument<Self> for $type {
            fn into_argument(self) -> Self {
                self
            }
        }

        impl<$($generics)*> $crate::engine::graph::Takes<Self> for $type {}
    )*};
}
pub(crate) use by_value;

by_value! {
    [] Tensor, [] Variable, [] TensorArray,
    [T] Option<T>, [T] Vec<T>, [T, const LEN: usize] [T; LEN], [K, T] BTreeMap<K, T>,
}

impl Takes<&Self> for Tensor {}
impl Takes<&Self> for Variable {}
impl Takes<&Self> for TensorArray {}

macro_rules! tuple {
    ($($part:ident $field:tt $given:ident),*) => {
        #[allow(clippy::unused_unit, reason = "one of the tuples is empty")]
        impl<$($part, $given: Argument<$part>),*> Argument<($($part,)*)> for ($($given,)*) {
            fn into_argument(self) -> ($($part,)*) {
                ($(self.$field.into_argument(),)*)
            }
        }

        impl<$($part: Takes<$given>, $given),*> Takes<($($given,)*)> for ($($part,)*) {}
        impl<$($part),*> Takes<&Self> for ($($part,)*) {}
    };
}
tuple!();
tuple!(A 0 S);
tuple!(A 0 S, B 1 T);
tuple!(A 0 S, B 1 T, C 2 U);
tuple!(A 0 S, B 1 T, C 2 U, D 3 V);
tuple!(A 0 S, B 1 T, C 2 U, D 3 V, E 4 W);
tuple!(A 0 S, B 1 T, C 2 U, D 3 V, E 4 W, F 5 X);
tuple!(A 0 S, B 1 T, C 2 U, D 3 V, E 4 W, F 5 X, G 6 Y);
tuple!(A 0 S, B 1 T, C 2 U, D 3 V, E 4 W, F 5 X, G 6 Y, H 7 Z);
