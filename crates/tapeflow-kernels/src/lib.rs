//! The CPU kernels of tapeflow: slices in, slices out.
//!
//! This crate is an implementation detail of `tapeflow` and makes no promise of stability. It knows
//! nothing of tensors. Callers check shapes and indices first; a kernel that is handed slices of
//! the wrong length panics, and never reads or writes out of bounds.
//!
//! Outputs may hold stale values on entry. Arrays are row-major.

pub mod attention;
pub mod bilinear;
pub mod buffer;
pub mod conv;
pub mod ctc;
pub mod depthwise;
pub mod epilogue;
pub mod factor;
pub mod fingerprint;
#[cfg(feature = "fft")]
pub mod fourier;
pub mod gemm;
pub mod index;
#[cfg(feature = "linalg")]
pub mod linalg;
pub mod map;
pub mod math;
pub mod norm;
pub mod overwrite;
pub mod philox;
pub mod pooling;
pub mod reduce;
pub mod rows;
pub mod special;
pub mod strided;
pub mod suppression;
pub mod threads;
pub mod window;

mod denormals;
mod elementary;
mod number;
mod parallel;
mod simd;

pub use denormals::FlushDenormals;
pub use number::{Number, Ordered, Real};
