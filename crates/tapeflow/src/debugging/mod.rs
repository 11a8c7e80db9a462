//! Finding out where numbers go wrong.

mod gradients;
mod numerics;

pub use gradients::check_gradients;
pub(crate) use numerics::inspect;
pub use numerics::{CheckNumerics, enable_check_numerics};
