//! Scaled dot-product attention.

mod fused;
mod mask;
mod padding;
mod rotary;
mod scaled;

#[cfg(feature = "gpu")]
pub(crate) use fused::{Attention, AttentionGrad};
pub(crate) use fused::{composed, fused};
pub use mask::Mask;
#[cfg(feature = "gpu")]
pub(crate) use mask::Order;
pub(crate) use mask::Visibility;
pub(crate) use padding::without_padding;
pub(crate) use rotary::check_rotary;
pub use rotary::rotary_embedding;
pub use scaled::attention;
