//! Finding a key among the elements of a tensor, by open addressing.
//!
//! An index is plain numbers, so a table that changes can keep it in a variable. Each of its *slots*
//! is 0, or one more than the place of a key. Their number is a power of two, and at most half are
//! in use.

use std::ops::Range;

use tapeflow_kernels::fingerprint::fingerprint;

use crate::engine::error::error;
use crate::engine::ops::strings::measured;
use crate::engine::tensor::Strings;
use crate::{DType, Result, Tensor};

/// The elements of a tensor, each as bytes that are equal if the elements are.
#[derive(Clone, Copy)]
pub(crate) enum Keys<'a> {
    Strings(Strings<'a>),
    Numbers { bytes: &'a [u8], width: usize },
}

impl<'a> Keys<'a> {
    pub(crate) fn of(x: &'a Tensor) -> Result<Self> {
        Ok(match x.dtype() {
            DType::String => Self::Strings(x.strings()?),
            dtype => Self::Numbers { bytes: x.bytes()?, width: dtype.width() },
        })
    }

    pub(crate) fn len(self) -> usize {
        match self {
            Self::Strings(strings) => strings.len(),
            Self::Numbers { bytes, width } => bytes.len() / width,
        }
    }

    #[inline]
    pub(crate) fn get(self, place: usize) -> &'a [u8] {
        match self {
            Self::Strings(strings) => strings.get(place),
            Self::Numbers { bytes, width } => &bytes[place * width..][..width],
        }
    }

    pub(crate) fn iter(self) -> impl ExactSizeIterator<Item = &'a [u8]> {
        (0..self.len()).map(move |place| self.get(place))
    }
}

/// An index with room for `count` keys, and none in it.
pub(crate) fn empty(count: usize) -> Result<Vec<u32>> {
    let len = u32::try_from(count).ok().and_then(|count| count.checked_mul(2));
    let len = len.and_then(u32::checked_next_power_of_two);
    Ok(vec![0; len.ok_or_else(|| error!(TooLarge, "a table has at most 2³⁰ keys"))? as usize])
}

fn home(slots: &[u32], key: &[u8]) -> usize {
    fingerprint(key) as usize & (slots.len() - 1)
}

/// The slot that has `key`, or else the one that it would go in.
#[inline]
pub(crate) fn slot_of(slots: &[u32], keys: Keys, key: &[u8]) -> usize {
    let mut slot = home(slots, key);
    // The steps are counted, since an index in a variable may have been assigned anything.
    for _ in 1..slots.len() {
        match (slots[slot] as usize).checked_sub(1) {
            Some(place) if place < keys.len() && keys.get(place) != key => {}
            _ => break,
        }
        slot = (slot + 1) & (slots.len() - 1);
    }
    slot
}

/// The place of `key` among `keys`.
#[inline]
pub(crate) fn place_of(slots: &[u32], keys: Keys, key: &[u8]) -> Option<usize> {
    (slots[slot_of(slots, keys, key)] as usize).checked_sub(1).filter(|&place| place < keys.len())
}

/// The place of each of `wanted`, or -1, as `i64`.
pub(crate) fn places(slots: &[u32], keys: Keys, wanted: &Tensor) -> Result<Tensor> {
    let found = |key: &[u8]| place_of(slots, keys, key).map_or(-1, |place| place as i64);
    if wanted.dtype() == DType::String {
        return measured(wanted, |key| Ok(found(key)));
    }
    Tensor::from_vec(Keys::of(wanted)?.iter().map(found).collect(), wanted.dims()?)
}

/// Enters the keys at `places`, which are distinct and not yet in the index.
pub(crate) fn add(slots: &mut [u32], keys: Keys, places: Range<usize>) {
    places.for_each(|place| slots[slot_of(slots, keys, keys.get(place))] = place as u32 + 1);
}

/// Takes `key` out, and gives the place that it had. The keys that had to pass its slot are entered
/// again.
pub(crate) fn remove(slots: &mut [u32], keys: Keys, key: &[u8]) -> Option<usize> {
    let (removed, mut slot) = (place_of(slots, keys, key)?, slot_of(slots, keys, key));
    slots[slot] = 0;
    for _ in 1..slots.len() {
        slot = (slot + 1) & (slots.len() - 1);
        let entry = std::mem::take(&mut slots[slot]);
        match (entry as usize).checked_sub(1).filter(|&place| place < keys.len()) {
            Some(place) => add(slots, keys, place..place + 1),
            None => break,
        }
    }
    Some(removed)
}
