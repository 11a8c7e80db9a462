//! TensorFlow's files.

mod arrays;
mod checkpoints;
#[cfg(unix)]
mod crashes;
mod damaged;
mod exports;
mod graphs;
mod language_model;
mod limits;
mod loaded;
mod records;
mod released;
mod resuming;
mod summaries;

use tapeflow_tests::{fixture, handover, listing, prelude, scratch};
