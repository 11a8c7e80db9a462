//! What an op does besides computing.

/// From the op that a compiler may treat most freely to the one that it must leave alone.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Purity {
    /// Depends on its inputs alone.
    Pure,
    /// Reads a variable.
    Reads,
    /// Has an effect.
    Changes,
}
