//! Factorisations of one matrix, and what is solved with them, in double precision.
//!
//! The methods are the textbook ones, arranged so that they read whole rows and so that most of
//! their work on a large matrix is done by [`gemm`](crate::gemm).

mod dense;
mod householder;
mod rotations;
mod scalar;
mod schur;
mod spectra;
mod tasks;
mod triangular;

pub use tasks::{Field, Refusal};
