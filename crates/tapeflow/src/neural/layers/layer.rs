//! What all layers have in common.

use std::rc::Rc;
use std::sync::Arc;

use crate::engine::error::error;
use crate::engine::graph::{flatten, refill};
use crate::{Module, Tensor, Traceable};

/// Whether a model is being trained. Dropout and batch normalisation depend on it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    /// With dropout, and with the statistics of the batch.
    Training,
    /// Without dropout, and with the running statistics.
    Inference,
}

/// A module that maps an input to an output: a layer, a block of layers, or a whole model.
///
/// Both are one tensor unless the parameters say otherwise: `Layer<(Tensor, Tensor), Tensor>` has
/// two inputs.
///
/// ```
/// use tapeflow::layers::{Dense, Dropout, Layer, Mode};
/// use tapeflow::{self as tf, Module, Tensor};
///
/// #[derive(Module)]
/// struct Residual {
///     dense: Dense,
///     dropout: Dropout,
/// }
///
/// impl Layer for Residual {
///     fn forward(&self, x: Tensor, mode: Mode) -> Tensor {
///         self.dropout.forward(self.dense.call(&x), mode) + x
///     }
/// }
///
/// let block = Residual { dense: Dense::new(4, 4)?, dropout: Dropout::new(0.1)? };
/// let x = tf::ones([3, 4], tf::DType::F32);
/// assert_eq!(block.forward(x, Mode::Training).dims()?, [3, 4]);
/// # Ok::<(), tf::Error>(())
/// ```
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a layer from `{Input}` to `{Output}`",
    note = "derive `Module`, and write `forward` in an `impl Layer<Input, Output>`"
)]
pub trait Layer<Input = Tensor, Output: Traceable = Tensor>: Module {
    /// Applies the layer to a batch. A built-in layer that makes a mask refuses this, since the
    /// mask would be lost.
    fn forward(&self, x: Input, mode: Mode) -> Output;

    /// As [`forward`](Self::forward), for sequences that may be padded. A mask has the shape
    /// `[batch, steps]`, and is true at the real steps. The result comes with its own mask, which
    /// is `None` once the steps are gone.
    ///
    /// By default a mask is an error, since the layer might count the padding. A layer that treats
    /// each step alone returns `(self.forward(x, mode), mask)`.
    fn forward_masked(
        &self,
        x: Input,
        mask: Option<Tensor>,
        mode: Mode,
    ) -> (Output, Option<Tensor>) {
        let output = self.forward(x, mode);
        if mask.is_none() {
            return (output, None);
        }
        let cause = "the layer is given a mask, and might count the padding; drop the mask before it, \
                     or give a layer of your own a `forward_masked`";
        let refused = |part: Tensor| Tensor::failed(part.dtype(), error!(Unsupported, "{cause}"));
        (refill(&output, flatten(&output).into_iter().map(refused)), None)
    }
}

macro_rules! pointers {
    ($($type:ty),*) => {$(
        impl<Input, Output: Traceable, L> Layer<Input, Output> for $type
        where
            L: Layer<Input, Output> + ?Sized,
        {
            #[track_caller]
            fn forward(&self, x: Input, mode: Mode) -> Output {
                L::forward(self, x, mode)
            }

            #[track_caller]
            fn forward_masked(
                &self,
                x: Input,
                mask: Option<Tensor>,
                mode: Mode,
            ) -> (Output, Option<Tensor>) {
                L::forward_masked(self, x, mask, mode)
            }
        }
    )*};
}
pointers!(&L, Box<L>, Rc<L>, Arc<L>);
