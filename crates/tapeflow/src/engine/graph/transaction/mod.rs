//! Changing many variables in one atomic step, by a formula that is written in ordinary ops.
//!
//! The formula is traced, and compiled in two parts. The first does all that can fail, and changes
//! nothing. The second has the element-wise ops that end the formula, as chains that overwrite the
//! variables where they lie. A new value that an op of another kind needs is computed in the first
//! part, and then takes the place of the old one.

mod branch;
mod op;
mod overwrite;
mod split;

pub(crate) use op::{Formula, Transaction, Values};
pub(crate) use overwrite::Overwrite;
