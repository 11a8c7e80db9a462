//! Copies of what the host holds, which are kept only while there is room.

use std::sync::{Arc, Mutex, Weak};

use crate::Array;
use crate::lock::lock;

type Place = Mutex<Option<Array>>;

/// A slot for a cached array. Its GPU may evict the array, which can then be made again.
pub struct Spare(Arc<Place>);

impl Spare {
    /// The array that is here, or else what `make` gives, which is left here.
    pub fn get_or_make<E>(&self, make: impl FnOnce() -> Result<Array, E>) -> Result<Array, E> {
        if let Some(array) = &*lock(&self.0) {
            return Ok(array.clone());
        }
        // Not under the lock, since `make` may have the GPU take its spares back.
        make().inspect(|array| *lock(&self.0) = Some(array.clone()))
    }
}

#[derive(Default)]
pub(crate) struct Spares(Mutex<Vec<Weak<Place>>>);

impl Spares {
    pub(crate) fn take_back(&self) {
        lock(&self.0).iter().filter_map(Weak::upgrade).for_each(|place| *lock(&place) = None);
    }

    pub(crate) fn add(&self) -> Spare {
        let (spare, mut places) = (Spare(Arc::default()), lock(&self.0));
        if places.len() == places.capacity() {
            places.retain(|place| place.strong_count() > 0);
            // Leaves room for as many again, so that sweeps are rare.
            let alive = places.len();
            places.reserve(alive);
        }
        places.push(Arc::downgrade(&spare.0));
        spare
    }
}
