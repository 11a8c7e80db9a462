//! The attention layer, and the cache that it generates with.

mod cache;
mod heads;
mod multi_head;
mod projection;

pub use cache::KeyValueCache;
pub use multi_head::{MultiHeadAttention, MultiHeadAttentionBuilder};
