//! The options of a recurrent layer that outlast its builder.

use super::projection::Projection;
use super::sequences::Sequences;
use crate::engine::random::dropout::drop_out;
use crate::engine::random::{Generator, Stream};
use crate::{DynamicShape, Tensor, dims, ones, sigmoid, tanh};

#[derive(Debug, Clone, Copy)]
pub(super) struct Settings {
    pub(super) activation: fn(Tensor) -> Tensor,
    pub(super) recurrent_activation: fn(Tensor) -> Tensor,
    pub(super) return_sequences: bool,
    pub(super) go_backwards: bool,
    pub(super) dropout: f64,
    pub(super) recurrent_dropout: f64,
    /// Only an LSTM has this.
    pub(super) unit_forget_bias: bool,
    /// Only a GRU has this.
    pub(super) reset_after: bool,
}

impl Settings {
    pub(super) const DEFAULT: Self = Self {
        activation: tanh,
        recurrent_activation: sigmoid,
        return_sequences: false,
        go_backwards: false,
        dropout: 0.0,
        recurrent_dropout: 0.0,
        unit_forget_bias: true,
        reset_after: true,
    };

    /// The projections of the inputs and of the state, with dropout if there is a `generator`. As in
    /// Keras, recurrent dropout gives each gate a dropout of its own, of the inputs too.
    pub(super) fn projections(
        &self,
        [kernel, recurrent_kernel]: [Tensor; 2],
        gates: usize,
        sequences: &Sequences,
        generator: Option<&Generator>,
    ) -> [Projection; 2] {
        let count = if self.recurrent_dropout > 0.0 { gates } else { 1 };
        let inputs = &sequences.inputs;
        let kept = |rate: f64, shape: DynamicShape| {
            let Some(generator) = generator.filter(|_| rate > 0.0) else { return Vec::new() };
            let all = ones(shape, inputs.dtype());
            (0..count).map(|_| drop_out(all.clone(), rate, Stream::Of(generator.state()))).collect()
        };
        let state_shape = sequences.state[0].dynamic_shape();
        [
            Projection::new(kernel, kept(self.dropout, dims![inputs.dim(0), 1, inputs.dim(2)])),
            Projection::new(recurrent_kernel, kept(self.recurrent_dropout, state_shape)),
        ]
    }
}
