//! Finding out where numbers go wrong.

mod assertions;
mod gradients;
mod numerics;

pub use crate::engine::graph::without_passes;
pub(crate) use assertions::check as assert_showing;
pub use assertions::{assert, assert_all_finite, assert_equal, assert_near, check_numerics};
#[cfg(test)]
pub(crate) use gradients::check_both_modes;
pub use gradients::check_gradients;
pub use numerics::{CheckNumerics, enable_check_numerics};
pub(crate) use numerics::{check_finite, inspect};
