//! The list type of ops' inputs and outputs.

use std::ops::{Deref, DerefMut};

use smallvec::SmallVec;

type Items<T> = SmallVec<[T; 2]>;

/// A list that needs no allocation while it is short. Make one with `into()` from one item, an
/// array or a vector, or with `collect()`.
#[derive(Debug, Clone)]
pub struct Several<T>(Items<T>);

impl<T> Several<T> {
    #[inline]
    pub(crate) fn pair(first: T, second: T) -> Self {
        Self(Items::from_buf([first, second]))
    }

    pub(crate) fn push(&mut self, item: T) {
        self.0.push(item);
    }

    #[inline]
    pub(crate) fn pop(&mut self) -> Option<T> {
        self.0.pop()
    }

    /// The first item, for an op that has only one.
    #[inline]
    pub(crate) fn into_only(mut self) -> Option<T> {
        self.0.pop().filter(|_| self.0.is_empty())
    }
}

impl<T> Default for Several<T> {
    fn default() -> Self {
        Self(Items::new())
    }
}

impl<T> From<T> for Several<T> {
    #[inline]
    fn from(item: T) -> Self {
        let mut items = Items::new();
        items.push(item);
        Self(items)
    }
}

impl<T, const N: usize> From<[T; N]> for Several<T> {
    #[inline]
    fn from(items: [T; N]) -> Self {
        items.into_iter().collect()
    }
}

impl<T> From<Vec<T>> for Several<T> {
    fn from(items: Vec<T>) -> Self {
        Self(items.into())
    }
}

impl<T> FromIterator<T> for Several<T> {
    #[inline]
    fn from_iter<I: IntoIterator<Item = T>>(items: I) -> Self {
        // For one or two items, this beats the vector's own `extend`.
        let items = items.into_iter();
        let mut several = Items::with_capacity(items.size_hint().0);
        items.for_each(|item| several.push(item));
        Self(several)
    }
}

impl<T> Deref for Several<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        &self.0
    }
}

impl<T> DerefMut for Several<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [T] {
        &mut self.0
    }
}

impl<T> AsMut<[T]> for Several<T> {
    fn as_mut(&mut self) -> &mut [T] {
        self
    }
}

impl<T> IntoIterator for Several<T> {
    type Item = T;
    type IntoIter = IntoIter<T>;

    #[inline]
    fn into_iter(self) -> IntoIter<T> {
        IntoIter(self.0.into_iter())
    }
}

/// The items of a [`Several`].
pub struct IntoIter<T>(smallvec::IntoIter<[T; 2]>);

impl<T> Iterator for IntoIter<T> {
    type Item = T;

    #[inline]
    fn next(&mut self) -> Option<T> {
        self.0.next()
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        self.0.size_hint()
    }
}

impl<T> ExactSizeIterator for IntoIter<T> {}
