//! The list inside a shape.

use std::ops::{Deref, DerefMut};

const INLINE: usize = 4;

/// A list of sizes. Every op copies and compares several, so a short one is a fixed block of words,
/// with zeros after its end, and needs neither a loop nor an allocation.
#[derive(Clone, Eq, Hash)]
#[expect(clippy::derived_hash_with_manual_eq, reason = "equality is still that of the fields")]
pub(super) enum Sizes {
    Short(u8, [usize; INLINE]),
    Long(Box<[usize]>),
}

impl Sizes {
    pub(super) const EMPTY: Self = Self::Short(0, [0; INLINE]);
}

impl PartialEq for Sizes {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Short(len, a), Self::Short(other_len, b)) => {
                (0..INLINE).fold(len == other_len, |same, i| same & (a[i] == b[i]))
            }
            _ => **self == **other,
        }
    }
}

impl FromIterator<usize> for Sizes {
    fn from_iter<I: IntoIterator<Item = usize>>(sizes: I) -> Self {
        let (mut sizes, mut short) = (sizes.into_iter(), [0; INLINE]);
        for len in 0..INLINE {
            let Some(size) = sizes.next() else { return Self::Short(len as u8, short) };
            short[len] = size;
        }
        match sizes.next() {
            None => Self::Short(INLINE as u8, short),
            Some(size) => long(short, size, &mut sizes),
        }
    }
}

/// Not generic, so that this rare case is compiled only once.
#[cold]
fn long(first: [usize; INLINE], next: usize, rest: &mut dyn Iterator<Item = usize>) -> Sizes {
    Sizes::Long(first.into_iter().chain([next]).chain(rest).collect())
}

impl Deref for Sizes {
    type Target = [usize];

    #[inline]
    fn deref(&self) -> &[usize] {
        match self {
            Self::Short(len, sizes) => &sizes[..usize::from(*len)],
            Self::Long(sizes) => sizes,
        }
    }
}

impl DerefMut for Sizes {
    fn deref_mut(&mut self) -> &mut [usize] {
        match self {
            Self::Short(len, sizes) => &mut sizes[..usize::from(*len)],
            Self::Long(sizes) => sizes,
        }
    }
}
