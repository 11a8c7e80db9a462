//! What each kind of recurrent layer does at a step.

use super::projection::Projection;
use super::sequences::{Recurred, Sequences};
use super::settings::Settings;
use crate::neural::initializers::Initializer;
use crate::{DType, Result, Tensor, concat, ones, split, unstack};

/// A layer's weights, ready for one batch.
pub(super) struct Weights {
    pub(super) input: Projection,
    pub(super) recurrent: Projection,
    pub(super) bias: Tensor,
}

pub(super) trait Cell {
    const GATES: usize;
    /// The number of tensors in the state, of which the first is the output.
    const STATE_PARTS: usize = 1;

    fn bias_dims(units: usize, _: &Settings) -> Vec<usize> {
        vec![units.saturating_mul(Self::GATES)]
    }

    fn first_bias(start: &Initializer, units: usize, settings: &Settings, dtype: DType) -> Tensor {
        start.sample(Self::bias_dims(units, settings), dtype)
    }

    fn run(sequences: Sequences, weights: Weights, settings: &Settings) -> Result<Recurred>;
}

pub(super) struct SimpleCell;

impl Cell for SimpleCell {
    const GATES: usize = 1;

    fn run(sequences: Sequences, weights: Weights, settings: &Settings) -> Result<Recurred> {
        let Weights { input, recurrent, bias } = weights;
        let step = |x, state: &[Tensor]| vec![(settings.activation)(recurrent.of(&state[0]) + x)];
        sequences.recur(|x| input.of(x) + bias, step)
    }
}

pub(super) struct LstmCell;

impl Cell for LstmCell {
    const GATES: usize = 4;
    const STATE_PARTS: usize = 2;

    fn first_bias(start: &Initializer, units: usize, settings: &Settings, dtype: DType) -> Tensor {
        let bias = start.sample(Self::bias_dims(units, settings), dtype);
        if !settings.unit_forget_bias || matches!(start, Initializer::Value(_)) {
            return bias;
        }
        let mut gates = split(bias, Self::GATES, 0);
        gates[1] = ones([units], dtype);
        concat(gates, 0)
    }

    fn run(sequences: Sequences, weights: Weights, settings: &Settings) -> Result<Recurred> {
        let Weights { input, recurrent, bias } = weights;
        let Settings { activation, recurrent_activation, .. } = *settings;
        let step = |x, state: &[Tensor]| {
            let parts = split(recurrent.of(&state[0]) + x, Self::GATES, 1);
            let gate = |index: usize| recurrent_activation(parts[index].clone());
            let cells = gate(1) * &state[1] + gate(0) * activation(parts[2].clone());
            vec![gate(3) * activation(cells.clone()), cells]
        };
        sequences.recur(|x| input.of(x) + bias, step)
    }
}

pub(super) struct GruCell;

impl Cell for GruCell {
    const GATES: usize = 3;

    fn bias_dims(units: usize, settings: &Settings) -> Vec<usize> {
        let width = units.saturating_mul(Self::GATES);
        if settings.reset_after { vec![2, width] } else { vec![width] }
    }

    fn run(sequences: Sequences, weights: Weights, settings: &Settings) -> Result<Recurred> {
        let Weights { input, recurrent, bias } = weights;
        let Settings { activation, recurrent_activation, .. } = *settings;
        let mixed = |old: &Tensor, new: Tensor, update: Tensor| vec![(old - &new) * update + new];
        if settings.reset_after {
            let biases = unstack(bias, 2, 0);
            let step = |x, state: &[Tensor]| {
                let [new, old] =
                    [x, recurrent.of(&state[0]) + &biases[1]].map(|all| split(all, Self::GATES, 1));
                let [update, reset] = [0, 1].map(|at| recurrent_activation(&new[at] + &old[at]));
                mixed(&state[0], activation(reset * &old[2] + &new[2]), update)
            };
            return sequences.recur(|x| input.of(x) + &biases[0], step);
        }
        let gates = recurrent.into_gates(Self::GATES);
        let step = |x, state: &[Tensor]| {
            let (new, old) = (split(x, Self::GATES, 1), &state[0]);
            let [update, reset] =
                [0, 1].map(|at| recurrent_activation(gates[at].of(old) + &new[at]));
            mixed(old, activation(gates[2].of(&(reset * old)) + &new[2]), update)
        };
        sequences.recur(|x| input.of(x) + bias, step)
    }
}
