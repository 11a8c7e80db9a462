//! Keras's own files: `.keras`, `.h5` and `.weights.h5`. It needs the feature `keras`.
//!
//! A [`Model`] is built from a file's description, on tapeflow's layers and ops. It runs and trains
//! as it would in Keras, and is saved for Keras to load.
//!
//! ```no_run
//! # use tapeflow::{self as tf, keras};
//! # let (x, y) = (tf::constant(0), tf::constant(0));
//! let model = keras::Model::load("model.keras")?;
//! model.trainer()?.fit((&x, &y)).epochs(3).run()?;
//! model.save("tuned.keras")?;
//! # Ok::<(), tf::Error>(())
//! ```

mod activations;
mod assembly;
mod builder;
mod call;
mod compile;
mod config;
mod custom;
mod editing;
mod layers;
mod loading;
mod model;
mod network;
mod penalties;
mod saving;
mod sequential;
mod storage;
mod summary;
mod survey;
mod training;
mod unit;
mod upgrade;

pub use compile::Compile;
pub use config::options::{OptionValue, Options};
pub use custom::LoadOptions;
pub use model::Model;
pub use storage::contents::is_keras_file;
pub use summary::Summary;
pub use training::Batch;
