//! The names of imported nodes and of layers, interned so that every op can afford to carry one.

use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::sync::{Arc, Mutex, PoisonError};

/// The index of a name in a global list that only grows. Loading the same model again adds nothing
/// to the list.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct NodeName(NonZeroU32);

struct Names {
    texts: Vec<Arc<str>>,
    places: BTreeMap<Arc<str>, NodeName>,
}

static NAMES: Mutex<Names> = Mutex::new(Names { texts: Vec::new(), places: BTreeMap::new() });

impl NodeName {
    pub(crate) fn new(text: &str) -> Self {
        let names = &mut *NAMES.lock().unwrap_or_else(PoisonError::into_inner);
        names.places.get(text).copied().unwrap_or_else(|| {
            let name = Self(NonZeroU32::MIN.saturating_add(names.texts.len() as u32));
            let text = Arc::<str>::from(text);
            names.texts.push(text.clone());
            names.places.insert(text, name);
            name
        })
    }

    pub(crate) fn text(self) -> Arc<str> {
        NAMES.lock().unwrap_or_else(PoisonError::into_inner).texts[self.0.get() as usize - 1]
            .clone()
    }
}
