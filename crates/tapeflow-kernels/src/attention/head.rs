//! The sizes and the inputs of attention.

use crate::Real;

/// The sizes of one head.
#[derive(Debug, Clone, Copy)]
pub struct Attention {
    /// The number of heads, through the whole batch.
    pub heads: usize,
    /// The number of queries.
    pub queries: usize,
    /// The number of keys and of values.
    pub keys: usize,
    /// The length of a query and of a key.
    pub depth: usize,
    /// The length of a value.
    pub features: usize,
    /// Under a causal mask, the position of the first query among the keys. A query sees only the
    /// keys up to its own position.
    pub causal_offset: Option<isize>,
}

impl Attention {
    pub(super) fn scale<T: Real>(&self) -> T {
        T::of(self.depth.max(1) as f64).sqrt().recip()
    }

    /// How many keys the queries before number `end` could see, if there were no mask.
    pub(super) fn keys_within_reach(&self, end: usize) -> usize {
        self.causal_offset.map_or(self.keys, |by| end.saturating_add_signed(by).min(self.keys))
    }
}

/// The inputs of one head.
pub struct Head<'a, T> {
    /// `[queries, depth]`.
    pub queries: &'a [T],
    /// `[keys, depth]`.
    pub keys: &'a [T],
    /// `[keys, features]`.
    pub values: &'a [T],
    /// Which keys each query may see, if not all. A query that sees none gives zeros.
    pub mask: Option<Mask<'a>>,
}

/// A flag for each query and each key.
#[derive(Clone, Copy)]
pub struct Mask<'a> {
    /// Not zero where the query may see the key.
    pub flags: &'a [u8],
    /// How far apart the flags of neighbouring queries are, and those of neighbouring keys.
    pub strides: [usize; 2],
}

impl Mask<'_> {
    #[inline]
    pub(super) fn shows(&self, query: usize, key: usize) -> bool {
        self.flags[query * self.strides[0] + key * self.strides[1]] != 0
    }
}
