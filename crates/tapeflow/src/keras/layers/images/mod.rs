//! Layers on images: those that change their size, and those that vary them in training.

pub(super) mod colour;
pub(super) mod geometry;
pub(super) mod mixing;
pub(super) mod sizes;

mod effect;
mod histograms;
