//! cuDNN's recurrent layers, which Keras saves on a machine that has a GPU.
//!
//! All weights lie in one vector. For each layer and direction in turn come the matrices for the
//! input and then those for the state, one `[units, size]` for each gate. The biases of all follow,
//! in the same order.

use super::super::call::Call;
use super::entry::table;
use crate::engine::autodiff::pull_back_some;
use crate::engine::error::{ensure, error};
use crate::engine::ops::create::iota;
use crate::engine::ops::require::{require, require_shape};
use crate::*;

table! {
    OPS;
    CudnnRNN | CudnnRNNV2 | CudnnRNNV3 -> (output, output_h, output_c, reserve_space, host_reserved): |c| {
        let dropout = if c.attr_or("is_training", true)? { c.attr_or("dropout", 0.0)? } else { 0.0 };
        let mut outputs = Stack::of(c)?.run(c, &c.inputs::<4>(), dropout)?;
        outputs.extend([c.input(0).dtype(), DType::I8].map(|dtype| zeros([0], dtype)));
        outputs
    };
    CudnnRNNBackprop | CudnnRNNBackpropV2 | CudnnRNNBackpropV3 ->
        (input_backprop, input_h_backprop, input_c_backprop, params_backprop): |c| {
        let (stack, dropout) = (Stack::of(c)?, c.attr_or::<f64>("dropout", 0.0)?);
        if dropout != 0.0 {
            return Err(c.refuse("dropout", dropout));
        }
        let first = if c.op.ends_with("V3") { 8 } else { 7 };
        let dy = (0..3).map(|i| (i < 2 || stack.cell == Cell::Lstm).then(|| c.input(first + i)));
        pull_back_some(&c.inputs::<4>(), &[0, 1, 2, 3], dy.collect(), |x| stack.run(c, x, 0.0))?
    };

    CudnnRNNCanonicalToParams | CudnnRNNCanonicalToParamsV2 -> params: |c| {
        Stack::of(c)?;
        concat(c.inputs_from(3).into_iter().map(|part| reshape(part, [-1])), 0)
    };
    CudnnRNNParamsToCanonical -> (weights[num_params], biases): |c| canonical(c)?;
    CudnnRNNParamsToCanonicalV2 -> (weights[num_params_weights], biases): |c| canonical(c)?;
    CudnnRNNParamsSize -> params_size: |c| {
        let shapes = Stack::of(c)?.shapes(c.int(0)? as usize, &c.size(1)?, &c.size(2)?)?;
        let total = shapes.iter().fold(Dim::from(0), |total, shape| total + len_of(shape));
        reshape(total.to_tensor(c.attr("S")?), [1])
    };
}

#[derive(Clone, Copy, PartialEq)]
enum Cell {
    Relu,
    Tanh,
    /// Its gates are the input, the forget, the candidate and the output.
    Lstm,
    /// Its gates are the reset, the update and the candidate.
    Gru,
}

impl Cell {
    fn gates(self) -> usize {
        match self {
            Self::Relu | Self::Tanh => 1,
            Self::Gru => 3,
            Self::Lstm => 4,
        }
    }

    /// The next state and memory, given what the input and the state bring to the gates.
    fn step(self, of_input: Tensor, of_state: Tensor, [state, memory]: [Tensor; 2]) -> [Tensor; 2] {
        match self {
            Self::Relu => [nn::relu(of_input + of_state), memory],
            Self::Tanh => [tanh(of_input + of_state), memory],
            Self::Lstm => {
                let gates = split(of_input + of_state, 4, 1);
                let memory = sigmoid(&gates[1]) * memory + sigmoid(&gates[0]) * tanh(&gates[2]);
                [sigmoid(&gates[3]) * tanh(&memory), memory]
            }
            Self::Gru => {
                let (x, h) = (split(of_input, 3, 1), split(of_state, 3, 1));
                let [reset, update] = [0, 1].map(|gate| sigmoid(&x[gate] + &h[gate]));
                [(1 - &update) * tanh(&x[2] + reset * &h[2]) + update * state, memory]
            }
        }
    }
}

#[derive(Clone, Copy)]
struct Stack {
    cell: Cell,
    directions: usize,
}

fn len_of(shape: &[Dim]) -> Dim {
    crate::engine::ops::dims::product(shape)
}

impl Stack {
    fn of(c: &Call) -> Result<Self> {
        let cell = match &*c.attr_or::<String>("rnn_mode", "lstm")? {
            "rnn_relu" => Cell::Relu,
            "rnn_tanh" => Cell::Tanh,
            "lstm" => Cell::Lstm,
            "gru" => Cell::Gru,
            other => return Err(c.refuse("rnn_mode", other)),
        };
        match (c.attr_or::<String>("input_mode", "linear_input")?, c.attr_or::<i64>("num_proj", 0)?)
        {
            (mode, _) if mode != "linear_input" => return Err(c.refuse("input_mode", mode)),
            (_, 0) => {}
            (_, other) => return Err(c.refuse("num_proj", other)),
        }
        let is_both = c.attr_or::<String>("direction", "")? == "bidirectional";
        Ok(Self { cell, directions: 1 + usize::from(is_both) })
    }

    /// The shape of each part of the weights, in order.
    fn shapes(self, layers: usize, units: &Dim, input: &Dim) -> Result<Vec<Vec<Dim>>> {
        ensure!((1..=256).contains(&layers), InvalidArgument, "there cannot be {layers} layers");
        let mut shapes = Vec::new();
        for pass in 0..layers * self.directions {
            let size = if pass < self.directions {
                input.clone()
            } else {
                units.clone() * self.directions
            };
            shapes.extend(
                [size, units.clone()]
                    .into_iter()
                    .flat_map(|size| vec![vec![units.clone(), size]; self.cell.gates()]),
            );
        }
        shapes.resize(2 * shapes.len(), vec![units.clone()]);
        Ok(shapes)
    }

    fn parts(
        self,
        weights: Tensor,
        layers: usize,
        units: &Dim,
        input: &Dim,
    ) -> Result<Vec<Tensor>> {
        let shapes = self.shapes(layers, units, input)?;
        let parts = split_sizes(
            weights,
            shapes.iter().map(|shape| len_of(shape)).collect::<DynamicShape>(),
            0,
        );
        Ok(parts.into_iter().zip(&shapes).map(|(part, shape)| reshape(part, &shape[..])).collect())
    }

    /// Takes sequences, the first states and memories, and the weights. Gives the outputs, and the
    /// last states and memories. Past its length, a row keeps its state and gives zeros.
    fn run(self, c: &Call, inputs: &[Tensor], dropout: f64) -> Result<Vec<Tensor>> {
        let is_time_major: bool = c.attr_or("time_major", true)?;
        let swapped = |x: &Tensor| if is_time_major { x.clone() } else { transpose(x, [1, 0, 2]) };
        let (mut x, states) = (swapped(&inputs[0]), swapped(&inputs[1]));
        x.shape()?.of_rank::<3>("sequences with three axes")?;
        let [passes, _, _] = states.shape()?.of_rank("states with three axes")?;
        let passes =
            passes.ok_or_else(|| error!(Unsupported, "the number of layers is not known"))?;
        ensure!(
            passes.is_multiple_of(self.directions),
            Shape,
            "there is not a state for each direction"
        );
        let (steps, batch, units) = (x.dim(0), x.dim(1), states.dim(2));
        let memories =
            if self.cell == Cell::Lstm { swapped(&inputs[2]) } else { zeros_like(&states) };
        let shape = dims![passes, &batch, &units];
        let firsts = [
            require_shape(states, &shape, "the states")?,
            require_shape(memories, &shape, "the memories")?,
        ];
        let lengths = match c.op.ends_with("V3") {
            true => require_shape(cast(c.input(4), DType::I64), &[batch], "the lengths")?,
            false => fill([batch], steps.clone()),
        };
        let fit = logical_and(greater_equal(&lengths, 0), less_equal(&lengths, steps.clone()));
        let lengths = require(lengths, fit, "a length is negative, or longer than its row");
        let is_live = expand_dims(less(expand_dims(iota(&steps), 1), &lengths), -1);

        let parts = self.parts(inputs[3].clone(), passes / self.directions, &units, &x.dim(2))?;
        let joined: Vec<_> =
            parts.chunks(self.cell.gates()).map(|gates| concat(gates, 0)).collect();
        let (matrices, biases) = joined.split_at(2 * passes);
        let (mut lasts, mut outputs) = ([Vec::new(), Vec::new()], Vec::new());
        for pass in 0..passes {
            let is_backward = pass % self.directions == 1;
            let turned =
                |x: Tensor| if is_backward { reverse_sequence(x, &lengths, 0, 1) } else { x };
            let weights = [0, 1].map(|side| [matrices, biases].map(|all| &all[2 * pass + side]));
            let first = firsts.each_ref().map(|all| all.slice(s![pass]));
            let all = self.pass(turned(select(&is_live, &x, 0)), &is_live, first, weights)?;
            lasts.iter_mut().zip(&all).for_each(|(lasts, all)| lasts.push(all.slice(s![-1])));
            outputs.push(turned(select(&is_live, &all[0], 0)));
            if outputs.len() == self.directions {
                x = concat(std::mem::take(&mut outputs), 2);
                x = if pass + 1 < passes && dropout > 0.0 { nn::dropout(x, dropout) } else { x };
            }
        }
        let [states, memories] = lasts.map(|lasts| swapped(&stack(lasts, 0)));
        Ok(vec![
            swapped(&x),
            states,
            if self.cell == Cell::Lstm { memories } else { zeros([], x.dtype()) },
        ])
    }

    /// The state and the memory after each step. `weights` are a matrix and a bias for the input,
    /// and the same for the state.
    fn pass(
        self,
        x: Tensor,
        is_live: &Tensor,
        first: [Tensor; 2],
        weights: [[&Tensor; 2]; 2],
    ) -> Result<[Tensor; 2]> {
        let affine = |x: &Tensor, [matrix, bias]: [&Tensor; 2]| {
            matmul_with(x, matrix, MatMulOptions::default().transpose_b(true)) + bias
        };
        let step = |before: [Tensor; 2], [of_input, is_live]: [Tensor; 2]| {
            let after = self.cell.step(of_input, affine(&before[0], weights[1]), before.clone());
            Ok([0, 1].map(|part| select(&is_live, &after[part], &before[part])))
        };
        scan(step, [affine(&x, weights[0]), is_live.clone()], first)
    }
}

fn canonical(c: &Call) -> Result<Vec<Tensor>> {
    Stack::of(c)?.parts(c.input(3), c.int(0)? as usize, &c.size(1)?, &c.size(2)?)
}
