//! Building and fitting models. Expected values are Keras's, or worked out on paper.

mod answers;
mod attention;
mod catalogue;
mod copies;
mod fits;
mod generation;
mod layer_options;
mod layers;
mod lora;
mod losses;
mod masks;
mod metrics;
mod optimizer_options;
mod optimizers;
mod penalties;
mod schedules;
mod sequential;
mod solvers;

use tapeflow_tests::prelude;
