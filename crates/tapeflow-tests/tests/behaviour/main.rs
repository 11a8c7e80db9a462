//! What users can rely on. Expected values are TensorFlow's, NumPy's or worked out on paper.

#![allow(clippy::erasing_op, reason = "a tensor times zero still has a shape and a gradient")]

mod algebra;
mod arrays;
mod contexts;
mod custom;
mod datasets;
mod errors;
mod extremes;
mod integers;
mod kinks;
mod layers;
mod life_cycle;
mod mistakes;
mod numbers;
mod optimizers;
mod other_threads;
mod padding;
mod preprocessing;
mod random;
mod refusals;
mod sparse;
mod spectra;
mod sweep;
mod targets;
mod tensors;
mod threads;
mod variables;
mod watching;

use tapeflow_tests::prelude;
