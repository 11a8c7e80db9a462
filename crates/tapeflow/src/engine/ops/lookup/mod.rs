//! Tables from keys to values, such as a vocabulary.

mod fixed;
pub(crate) mod index;
mod vocabulary;

pub use fixed::StaticHashTable;
pub(crate) use fixed::{Entries, or_default};
pub use vocabulary::StaticVocabularyTable;
