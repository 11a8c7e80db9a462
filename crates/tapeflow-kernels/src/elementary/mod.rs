//! Elementary functions of real numbers.
//!
//! They have no branches or calls, so a loop over them vectorises. They use no fused multiply-add,
//! so they give the same bits on every processor. Each formula is written once, for any [`Format`].
//! The few functions that need a second pass over a block are whole kernels.

mod angles;
mod circular;
mod error_function;
mod exponential;
mod format;
mod gamma;
mod hyperbolic;
mod logarithm;
mod loops;
mod power;
mod series;
mod staged;
mod traits;

pub use circular::{COS, SIN, TAN};
pub use gamma::{DIGAMMA, LGAMMA};
pub use loops::RealKernels;
pub use power::POW;
pub use traits::{Elementary, ErrorFunction, Trigonometry};

/// The kernels of `1 / (1 + e^-x)`.
pub const SIGMOID: RealKernels = RealKernels::in_stages::<exponential::Sigmoid>();
/// Those of `x` times its sigmoid.
pub const SILU: RealKernels = RealKernels::in_stages::<exponential::Silu>();
/// Those of the hyperbolic tangent.
pub const TANH: RealKernels = RealKernels::in_stages::<hyperbolic::Tanh>();

macro_rules! methods {
    ($($file:ident: $($function:ident)+;)+) => {$($(
        #[inline(always)]
        fn $function(self) -> Self {
            $file::$function(self)
        }
    )+)+};
}

macro_rules! reals {
    ($($type:ty)*) => {$(
        impl Elementary for $type {
            methods! { exponential: exp expm1 sigmoid; logarithm: log log1p; hyperbolic: tanh; }
        }

        impl ErrorFunction for $type {
            methods! { error_function: erf erfc; }

            #[inline(always)]
            fn normal(self) -> (Self, Self) {
                error_function::normal(self)
            }
        }

        impl Trigonometry for $type {
            methods! { angles: asin acos atan; hyperbolic: sinh cosh asinh acosh atanh; }

            #[inline(always)]
            fn atan2(self, x: Self) -> Self {
                angles::atan2(self, x)
            }
        }
    )*};
}
reals!(f32 f64);
