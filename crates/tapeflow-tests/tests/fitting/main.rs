//! `Trainer` and its callbacks. Expected values are Keras's, worked out on paper, or those of a loop
//! that is written out.

mod callbacks;
#[allow(clippy::needless_borrows_for_generic_args, reason = "it fixes what users may write")]
mod outline;
mod refitting;
mod resuming;
mod steps;

use tapeflow_tests::prelude;
use tf::layers::Dense;
use tf::train::{Callback, Run};

use prelude::*;

/// `y = slope * x`, with no bias.
fn line(slope: f64) -> Result<Dense> {
    let slope = tf::initializers::Initializer::Constant(slope);
    Dense::builder(1, 1).use_bias(false).kernel_initializer(slope).build()
}

fn column(values: impl tf::Literal) -> Tensor {
    tf::reshape(c(values), [-1, 1])
}

#[track_caller]
fn assert_close(found: impl tf::IntoTensor, expected: impl tf::IntoTensor) {
    let [found, expected] = [found.into_tensor(), expected.into_tensor()];
    assert_is(tf::cast(found, DType::F32), tf::cast(expected, DType::F32));
}

/// Calls its function after each step.
struct EachStep<F>(F);

impl<F: FnMut(&mut Run) -> Result<()>> Callback for EachStep<F> {
    fn on_step_end(&mut self, run: &mut Run) -> Result<()> {
        self.0(run)
    }
}

/// Calls its function after each epoch.
struct EachEpoch<F>(F);

impl<F: FnMut(&mut Run) -> Result<()>> Callback for EachEpoch<F> {
    fn on_epoch_end(&mut self, run: &mut Run) -> Result<()> {
        self.0(run)
    }
}
