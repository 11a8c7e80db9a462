//! Building and fitting models. Expected values are Keras's, or worked out on paper.

mod answers;
mod attention;
mod copies;
mod generation;
mod layers;
mod lora;
mod losses;
mod metrics;
mod schedules;

use tapeflow_tests::prelude;
