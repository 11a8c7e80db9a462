//! A minimiser for smooth functions, and a solver of ordinary differential equations.
//!
//! Both are written in ordinary ops and [`while_loop`](crate::while_loop), so they run eagerly or
//! in a traced function, where they are many times faster.

mod lbfgs;
mod ode;

pub use lbfgs::{Lbfgs, Minimum};
pub use ode::DormandPrince;

use crate::{DType, Tensor, constant};

/// A limit on a loop's count, as a tensor.
fn limit(count: usize) -> Tensor {
    constant(i64::try_from(count).unwrap_or(i64::MAX))
}

/// The relative error of a few roundings in `f32` or `f64`.
fn rounding(dtype: DType) -> f64 {
    4.0 * if dtype == DType::F64 { f64::EPSILON } else { f32::EPSILON.into() }
}
