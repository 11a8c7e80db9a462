//! A minimiser for smooth functions, and a solver of ordinary differential equations.
//!
//! Both are written in ordinary ops and [`while_loop`](crate::while_loop), so they run eagerly or
//! in a traced function, where they are many times faster.

mod lbfgs;
mod ode;

pub use lbfgs::{Lbfgs, Minimum};
pub use ode::DormandPrince;
