//! The built-in callbacks.

#[cfg(feature = "files")]
mod best;
mod early_stopping;
#[cfg(feature = "files")]
mod latest;
mod monitor;
mod plateau;
mod progress_bar;
#[cfg(feature = "files")]
mod stored;
#[cfg(feature = "files")]
mod tensor_board;

pub use early_stopping::EarlyStopping;
pub use monitor::Monitor;
pub use plateau::ReduceLrOnPlateau;
pub use progress_bar::ProgressBar;
#[cfg(feature = "files")]
pub use {best::BestCheckpoint, latest::LatestCheckpoint, tensor_board::TensorBoard};
