//! What the built-in optimizers are made of.

use super::super::rule::Slot;
use crate::Tensor;
use crate::math::{expm1, pow, square};

/// Defines an optimizer, its rule's type, and a method for each option. After an option's default
/// comes the check of its range, from `limits.rs`.
macro_rules! optimizer {
    (
        $(#[$doc:meta])*
        $name:ident($rule:ident) $(, decay $decay:literal)? {
            $($(#[$option_doc:meta])* $option:ident: $type:ty = $default:expr $(, $check:path)?;)*
        }
    ) => {
        $(#[$doc])*
        pub type $name = super::super::descent::Descent<$rule>;

        #[derive(Debug)]
        pub struct $rule {
            $(pub(super) $option: $type,)*
        }

        impl $name {
            /// The optimizer of these variables, which must be distinct and have their values.
            #[track_caller]
            pub fn new(variables: &[Variable], learning_rate: f64) -> Result<Self> {
                let rule = Box::new($rule { $($option: $default,)* });
                Self::of(variables, learning_rate, rule) $(.map(|own| own.weight_decay($decay)))?
            }

            $(
                $(#[$option_doc])*
                #[doc = concat!("By default, `", stringify!($default), "`.")]
                #[must_use]
                pub fn $option(self, value: $type) -> Self {
                    self.with_option(|rule| {
                        $($check(stringify!($option), value)?;)?
                        rule.$option = value;
                        Ok(())
                    })
                }
            )*
        }
    };
}
pub(super) use optimizer;

/// Zeros of the weight's shape, under each of the `names` that is marked.
pub(super) fn slots_if<const N: usize>(names: [(&'static str, bool); N]) -> Vec<Slot> {
    names.into_iter().filter(|&(_, is_kept)| is_kept).map(|(name, _)| Slot::new(name)).collect()
}

/// `epsilon`, to add to a square. An epsilon of 0 would turn a gradient of 0 into NaN, so it is
/// raised to the smallest value of `f32`.
pub(super) fn under_root(epsilon: f64) -> f64 {
    epsilon.max(f32::MIN_POSITIVE.into())
}

/// As [`under_root`], to add to a root.
pub(super) fn beside_root(epsilon: f64) -> f64 {
    if (epsilon as f32) < f32::MIN_POSITIVE { under_root(0.0).sqrt() } else { epsilon }
}

/// Moves the running mean `slot` towards `x`, keeping the share `beta`, and returns it.
pub(super) fn track(slot: &mut Tensor, x: &Tensor, beta: f64) -> Tensor {
    *slot += (x - &*slot) * (1.0 - beta);
    slot.clone()
}

/// Tracks the means of `gradient` and of its square in the first two `slots`.
pub(super) fn moments(slots: &mut [Tensor], gradient: &Tensor, betas: [f64; 2]) -> [Tensor; 2] {
    [track(&mut slots[0], gradient, betas[0]), track(&mut slots[1], &square(gradient), betas[1])]
}

/// `1 - beta^number`: how far a running mean that started at 0 has come.
pub(super) fn progress(beta: f64, number: &Tensor) -> Tensor {
    // A beta may be so near 1 that it rounds to it.
    if (beta as f32) < 1.0 { 1 - pow(beta, number) } else { -expm1(number * beta.ln()) }
}
