//! Fitting, evaluating and predicting, as Keras does.
//!
//! ```
//! use tapeflow::layers::Dense;
//! use tapeflow::train::{EarlyStopping, Trainer};
//! use tapeflow::{self as tf, DType, Module, losses, metrics, optimizers::Adam};
//!
//! let x = tf::random::uniform([256, 1], -1, 1, DType::F32);
//! let (y, model) = (&x * 2 + 1, Dense::new(1, 1)?);
//!
//! let adam = Adam::new(&model.trainable_variables(), 0.1)?;
//! let trainer = Trainer::new(&model, adam, losses::mean_squared_error)
//!     .metric(metrics::MeanAbsoluteError::new());
//! trainer.fit((&x, &y)).epochs(50).callback(EarlyStopping::new("loss").patience(9)).run()?;
//!
//! assert!(trainer.evaluate((&x, &y))?.get("mean_absolute_error")? < 0.05);
//! assert_eq!(trainer.predict(&x)?.dims()?, [256, 1]);
//! # Ok::<(), tf::Error>(())
//! ```

mod callback;
mod callbacks;
mod data;
mod epochs;
mod fit;
mod losses;
mod measures;
mod parts;
mod run;
mod step;
mod sums;
mod supervised;
mod trainer;

pub use callback::Callback;
#[cfg(feature = "files")]
pub use callbacks::{BestCheckpoint, LatestCheckpoint, TensorBoard};
pub use callbacks::{EarlyStopping, Monitor, ProgressBar, ReduceLrOnPlateau};
pub use data::{Data, Sharded};
pub use fit::Fit;
pub use losses::Losses;
pub use measures::{History, Measures};
pub use run::Run;
pub use step::Step;
pub use supervised::Supervised;
pub use trainer::{OwnStep, Task, Trainer};

#[cfg(feature = "keras")]
pub(crate) use {losses::aligned, supervised::product};
