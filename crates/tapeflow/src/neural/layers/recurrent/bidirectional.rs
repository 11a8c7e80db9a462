//! Running recurrent layers both ways.

use super::sequences::{Recurred, Recurrent, RecurrentOptions};
use crate::engine::error::ensure;
use crate::engine::op::{compose, try_compose};
use crate::engine::ops::require::require_like;
use crate::engine::tensor::like;
use crate::neural::layers::{Layer, Mode, setters};
use crate::{IntoTensor, Module, Result, Tensor, concat, expand_dims, reverse, select};

/// How a [`Bidirectional`] layer joins the outputs of its two directions.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum MergeMode {
    /// Side by side, the forward one first.
    #[default]
    Concat,
    /// Their sum.
    Sum,
    /// Their product.
    Mul,
    /// Their mean.
    Ave,
}

/// Two recurrent layers, of which the second takes the steps from the last, whichever way they were
/// built to go. Their outputs are aligned and merged, and those of masked steps are 0.
///
/// ```
/// use tapeflow::{self as tf, layers::{Bidirectional, LSTM}};
///
/// let both = Bidirectional::of(|| LSTM::builder(3, 8).return_sequences(true).build())?;
/// assert_eq!(both.call(tf::ones([2, 5, 3], tf::DType::F32)).dims()?, [2, 5, 16]);
/// # Ok::<(), tf::Error>(())
/// ```
#[derive(Debug, Module)]
pub struct Bidirectional<R> {
    forward_layer: R,
    backward_layer: R,
    #[module(skip)]
    pub(crate) merge_mode: MergeMode,
}

impl<R: Recurrent> Bidirectional<R> {
    /// A layer of these two, which must agree on `return_sequences`.
    #[track_caller]
    pub fn new(forward_layer: R, backward_layer: R) -> Result<Self> {
        try_compose("Bidirectional", [], |[]| {
            let agree = forward_layer.returns_sequences() == backward_layer.returns_sequences();
            ensure!(agree, InvalidArgument, "the two layers differ in `return_sequences`");
            Ok(Self { forward_layer, backward_layer, merge_mode: MergeMode::Concat })
        })
    }

    /// A layer of two that `make` gives.
    #[track_caller]
    pub fn of(mut make: impl FnMut() -> Result<R>) -> Result<Self> {
        Self::new(make()?, make()?)
    }

    setters! {
        /// By default, the outputs are put side by side.
        merge_mode: MergeMode;
    }

    /// Maps `[batch, steps, inputs]` to the last output of each direction, merged, or with
    /// `return_sequences` to the outputs at each step. There is no dropout.
    #[track_caller]
    pub fn call(&self, x: impl IntoTensor) -> Tensor {
        self.forward_masked(like(x, self.forward_layer.dtype()), None, Mode::Inference).0
    }

    /// As [`call`](Self::call), giving every step's output and the last state. A state is that of
    /// the forward layer followed by that of the backward one.
    #[track_caller]
    pub fn run(&self, x: impl IntoTensor, options: RecurrentOptions) -> Result<Recurred> {
        try_compose("Bidirectional", [like(x, self.forward_layer.dtype())], |[x]| {
            let is_turned = options.go_backwards == Some(true);
            ensure!(!is_turned, InvalidArgument, "the layer goes both ways, so not backwards");
            let [mut onward, mut back] = [false, true].map(|way| options.clone().go_backwards(way));
            back.initial_state =
                onward.initial_state.as_mut().map(|state| state.split_off(state.len() / 2));
            let onward = self.forward_layer.recur(x.clone(), onward)?;
            let back = self.backward_layer.recur(x, back)?;
            let merged = self.merge(onward.sequences, reverse(back.sequences, 1))?;
            let zeroed = |merged, mask| select(expand_dims(mask, -1), merged, 0);
            let sequences = options.mask.into_iter().fold(merged, zeroed);
            Ok(Recurred { sequences, state: [onward.state, back.state].concat() })
        })
    }

    fn merge(&self, onward: Tensor, back: Tensor) -> Result<Tensor> {
        let alike = || require_like(back.clone(), &onward, "the backward layer's output");
        Ok(match self.merge_mode {
            MergeMode::Concat => concat([&onward, &back], -1),
            MergeMode::Sum => alike()? + &onward,
            MergeMode::Mul => alike()? * &onward,
            MergeMode::Ave => (alike()? + &onward) / 2,
        })
    }

    /// The layer that takes the steps from the first.
    pub fn forward_layer(&self) -> &R {
        &self.forward_layer
    }

    /// The layer that takes the steps from the last.
    pub fn backward_layer(&self) -> &R {
        &self.backward_layer
    }
}

impl<R: Recurrent> Layer for Bidirectional<R> {
    #[track_caller]
    fn forward(&self, x: Tensor, mode: Mode) -> Tensor {
        self.forward_masked(x, None, mode).0
    }

    #[track_caller]
    fn forward_masked(
        &self,
        x: Tensor,
        mask: Option<Tensor>,
        mode: Mode,
    ) -> (Tensor, Option<Tensor>) {
        let returns_sequences = self.forward_layer.returns_sequences();
        let y = compose("Bidirectional", [x], |[x]| {
            let Recurred { sequences, state } =
                self.run(x, RecurrentOptions::of_layer(mask.clone(), mode))?;
            match returns_sequences {
                true => Ok(sequences),
                false => self.merge(state[0].clone(), state[state.len() / 2].clone()),
            }
        });
        (y, mask.filter(|_| returns_sequences))
    }
}
