//! Words as numbers, with buckets for those that are not known.

use super::Entries;
use crate::engine::error::ensure;
use crate::engine::graph::trace::isolated;
use crate::engine::op::compose;
use crate::engine::ops::create::iota;
use crate::engine::ops::strings::hash::to_hash_bucket_fast;
use crate::engine::ops::strings::shape_of_strings;
use crate::{IntoTensor, Result, Tensor, less, select};

/// Gives each word its place in a list. Any other word is hashed to one of the numbers after those.
///
/// ```
/// use tapeflow::lookup::StaticVocabularyTable;
///
/// let vocabulary = StaticVocabularyTable::new(["the", "cat"], 1)?;
/// assert_eq!(vocabulary.lookup(["cat", "emu", "the"]).to_vec::<i64>()?, [1, 2, 0]);
/// assert_eq!(vocabulary.size(), 3);
/// # Ok::<(), tapeflow::Error>(())
/// ```
#[derive(Debug, Clone)]
pub struct StaticVocabularyTable {
    entries: Entries,
    oov_buckets: usize,
}

impl StaticVocabularyTable {
    /// `words` is a vector of distinct strings, and there is at least one bucket for the others.
    #[track_caller]
    pub fn new(words: impl IntoTensor, oov_buckets: usize) -> Result<Self> {
        let words = words.into_tensor();
        shape_of_strings(&words)?;
        let is_count = (1..=u32::MAX as usize).contains(&oov_buckets);
        ensure!(is_count, InvalidArgument, "there cannot be {oov_buckets} buckets for other words");
        let places = isolated(|| iota(&words.dim(0)));
        Ok(Self { entries: Entries::new(words, places)?, oov_buckets })
    }

    /// The `i64` number of each of `words`.
    #[track_caller]
    pub fn lookup(&self, words: impl IntoTensor) -> Tensor {
        compose("LookupTableFind", [words.into_tensor()], |[words]| {
            let places = self.entries.places(words.clone());
            let buckets = to_hash_bucket_fast(words, self.oov_buckets) + self.entries.len();
            Ok(select(less(&places, 0), buckets, places))
        })
    }

    /// How many numbers there are, which is how many rows an embedding needs.
    pub fn size(&self) -> usize {
        self.entries.len() + self.oov_buckets
    }
}
