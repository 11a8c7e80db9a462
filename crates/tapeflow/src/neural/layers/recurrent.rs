use super::{axis_len, check_sizes, setters, weight};
use crate::engine::error::ensure;
use crate::engine::op::try_compose;
use crate::engine::ops::cast::{cast_if_needed, widen};
use crate::engine::ops::require::{require_like, require_shape};
use crate::engine::tensor::like;
use crate::neural::initializers::Initializer;
use crate::*;

/// The choices of [`LSTM::run`] and [`GRU::run`].
#[derive(Debug, Clone, Default)]
pub struct RecurrentOptions {
    initial_state: Option<Vec<Tensor>>,
    mask: Option<Tensor>,
    go_backwards: bool,
}

impl RecurrentOptions {
    /// The state before the first step, as [`Recurred::state`] has it. By default, zeros.
    pub fn initial_state(self, state: Vec<Tensor>) -> Self {
        Self { initial_state: Some(state), ..self }
    }

    /// Flags of shape `[batch, steps]`. A step that is false keeps the state and repeats the last
    /// output. Its input may hold anything, and reaches no gradient.
    pub fn mask(self, mask: impl IntoTensor) -> Self {
        Self { mask: Some(mask.into_tensor()), ..self }
    }

    /// Whether to take the steps from the last. The outputs are in the order in which they are
    /// made.
    pub fn go_backwards(self, go_backwards: bool) -> Self {
        Self { go_backwards, ..self }
    }
}

/// What a recurrent layer makes of a batch of sequences.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Recurred {
    /// The output of every step, `[batch, steps, units]`.
    pub sequences: Tensor,
    /// The state after the last step: the output, and for an LSTM then its cells, each
    /// `[batch, units]`.
    pub state: Vec<Tensor>,
}

/// A batch of sequences that has been checked, with its steps in the order in which they are taken.
/// Half precision is widened, since a small change to a state would be rounded away at each step.
struct Sequences {
    /// `[batch, steps, features]`, with zeros at the steps that are masked.
    inputs: Tensor,
    /// `[batch, steps, 1]`.
    mask: Option<Tensor>,
    /// The state before the first step.
    state: Vec<Tensor>,
}

impl Sequences {
    /// The state has `parts` tensors of `units`.
    fn new(inputs: Tensor, parts: usize, units: Dim, options: RecurrentOptions) -> Result<Self> {
        inputs.shape()?.of_rank::<3>("sequences of shape [batch, steps, features]")?;
        let blank = zeros([inputs.dim(0), units], inputs.dtype());
        let state = match options.initial_state {
            None => vec![widen(blank); parts],
            Some(state) => {
                let given = state.len();
                ensure!(
                    given == parts,
                    InvalidArgument,
                    "the state has {parts} tensors, not {given}"
                );
                let checked = |part| require_like(part, &blank, "the state").map(widen);
                state.into_iter().map(checked).collect::<Result<_>>()?
            }
        };
        let checked = |mask: Tensor| {
            ensure!(mask.spec()?.dtype == DType::Bool, DType, "the mask must be bool");
            Ok(expand_dims(require_shape(mask, &inputs.dynamic_shape()[..2], "the mask")?, -1))
        };
        let mask = options.mask.map(checked).transpose()?;
        // A masked step's gradient is 0, which a NaN in its input would still turn into NaN.
        let inputs = mask.iter().fold(inputs, |inputs, mask| select(mask, inputs, 0));
        let turned = |x: Tensor| if options.go_backwards { reverse(x, 1) } else { x };
        Ok(Self { inputs: widen(turned(inputs)), mask: mask.map(turned), state })
    }

    /// Runs `step` on the state and on each step of `inputs · kernel + bias`.
    fn recur(
        self,
        [kernel, bias]: [&Tensor; 2],
        step: impl Fn(Tensor, &[Tensor]) -> Vec<Tensor>,
    ) -> Result<Recurred> {
        let (inputs, mask) = (matmul(self.inputs, kernel) + bias, self.mask);
        // The loop carries the last output too, for masked steps to repeat. It starts as zeros.
        let advance = |(state, last): (Vec<Tensor>, Tensor),
                       (input, is_real): (Tensor, Option<Tensor>)| {
            let next = step(input, &state);
            let choose = |new: &Tensor, old: Tensor| {
                is_real.as_ref().map_or(new.clone(), |is_real| select(is_real, new, old))
            };
            Ok((
                next.iter().zip(state).map(|(new, old)| choose(new, old)).collect(),
                choose(&next[0], last),
            ))
        };
        let blank = zeros_like(&self.state[0]);
        let mut carried = (self.state, blank);
        if let Some(steps @ 1..) = inputs.shape()?.size(1) {
            let (mut masks, mut outputs) =
                (mask.into_iter().flat_map(|mask| unstack(mask, steps, 1)), Vec::new());
            for input in unstack(inputs, steps, 1) {
                carried = advance(carried, (input, masks.next()))?;
                outputs.push(carried.1.clone());
            }
            let sequences = stack(outputs, 1);
            return sequences.check().map(|()| Recurred { sequences, state: carried.0 });
        }
        let (by_step, first) = (|x: Tensor| transpose(x, [1, 0, 2]), carried.0.clone());
        let (states, outputs) = scan(advance, (by_step(inputs), mask.map(by_step)), carried)?;
        let last =
            |(first, all): (Tensor, Tensor)| concat([expand_dims(first, 0), all], 0).slice(s![-1]);
        Ok(Recurred {
            sequences: by_step(outputs),
            state: first.into_iter().zip(states).map(last).collect(),
        })
    }
}

macro_rules! recurrent {
    ($(
        $(#[$doc:meta])*
        $layer:ident, $builder:ident with $gates:literal gates, $bias:literal;
    )*) => {$(
        $(#[$doc])*
        #[derive(Debug, Module)]
        pub struct $layer {
            kernel: Variable,
            recurrent_kernel: Variable,
            bias: Variable,
        }

        impl $layer {
            /// A layer from `inputs` features at each step to `units`.
            #[track_caller]
            pub fn new(inputs: usize, units: usize) -> Result<Self> {
                Self::builder(inputs, units).build()
            }

            /// As [`new`](Self::new), with options.
            pub fn builder(inputs: usize, units: usize) -> $builder {
                $builder {
                    inputs,
                    units,
                    kernel_initializer: Initializer::GlorotUniform,
                    recurrent_initializer: Initializer::Orthogonal,
                    dtype: DType::F32,
                }
            }

            /// Maps `[batch, steps, inputs]` to the output of the last step, `[batch, units]`.
            #[track_caller]
            pub fn call(&self, x: impl IntoTensor) -> Tensor {
                let last = self.run(x, RecurrentOptions::default());
                Tensor::or_failed(self.kernel.dtype(), last.map(|mut last| last.state.remove(0)))
            }

            /// As [`call`](Self::call), giving every step's output and the last state.
            #[track_caller]
            pub fn run(&self, x: impl IntoTensor, options: RecurrentOptions) -> Result<Recurred> {
                let x = like(x, self.kernel.dtype());
                try_compose(stringify!($layer), [x], |[x]| {
                    let dtype = x.dtype().same_as(self.kernel.dtype())?;
                    let units = axis_len(&self.recurrent_kernel, 0).into();
                    let Recurred { sequences, state } =
                        self.steps(Sequences::new(x, Self::STATE_PARTS, units, options)?)?;
                    let rounded = |x| cast_if_needed(x, dtype);
                    let state = state.into_iter().map(rounded).collect();
                    Ok(Recurred { sequences: rounded(sequences), state })
                })
            }

            #[doc = concat!("The weights of the inputs, `[inputs, ", $gates, " * units]`.")]
            pub fn kernel(&self) -> &Variable {
                &self.kernel
            }

            #[doc = concat!("The weights of the state, `[units, ", $gates, " * units]`.")]
            pub fn recurrent_kernel(&self) -> &Variable {
                &self.recurrent_kernel
            }

            #[doc = $bias]
            pub fn bias(&self) -> &Variable {
                &self.bias
            }
        }

        #[doc = concat!("The options of a [`", stringify!($layer), "`] layer.")]
        #[derive(Debug, Clone)]
        #[must_use = "call `build` to make the layer"]
        pub struct $builder {
            inputs: usize,
            units: usize,
            kernel_initializer: Initializer,
            recurrent_initializer: Initializer,
            dtype: DType,
        }

        impl $builder {
            setters! {
                /// By default, Glorot uniform.
                kernel_initializer: Initializer;
                /// By default, orthogonal.
                recurrent_initializer: Initializer;
                /// By default, `f32`.
                dtype: DType;
            }

            /// Makes the layer.
            #[track_caller]
            pub fn build(self) -> Result<$layer> {
                let Self { inputs, units, dtype, .. } = self;
                check_sizes(stringify!($layer), [("inputs", inputs), ("units", units)])?;
                let width = units.saturating_mul($gates);
                let kernel = weight("kernel", &self.kernel_initializer, &[inputs, width], dtype)?;
                let recurrent_kernel =
                    weight(
                        "recurrent_kernel",
                        &self.recurrent_initializer,
                        &[units, width],
                        dtype,
                    )?;
                let bias = crate::engine::graph::initializing(|| $layer::first_bias(units, dtype));
                Ok($layer {
                    kernel,
                    recurrent_kernel,
                    bias: Variable::builder(bias).name("bias").build()?,
                })
            }
        }
    )*};
}

recurrent! {
    /// A long short-term memory. Its gates are in the order input, forget, candidate, output.
    ///
    /// ```
    /// use tapeflow::{self as tf, layers::LSTM};
    ///
    /// let lstm = LSTM::new(3, 8)?;
    /// assert_eq!(lstm.call(tf::ones([2, 5, 3], tf::DType::F32)).dims()?, [2, 8]);
    /// # Ok::<(), tf::Error>(())
    /// ```
    LSTM, LSTMBuilder with 4 gates,
        "The bias, `[4 * units]`. That of the forget gate starts as ones, and the rest as zeros.";
    /// A gated recurrent unit. Its gates are in the order update, reset, candidate, and the reset
    /// is applied after the product with the state.
    GRU, GRUBuilder with 3 gates, "The biases of the inputs and of the state, `[2, 3 * units]`.";
}

impl LSTM {
    const STATE_PARTS: usize = 2;

    fn first_bias(units: usize, dtype: DType) -> Tensor {
        concat([zeros, ones, zeros, zeros].map(|gate| gate([units], dtype)), 0)
    }

    fn steps(&self, sequences: Sequences) -> Result<Recurred> {
        let [kernel, recurrent, bias] =
            [&self.kernel, &self.recurrent_kernel, &self.bias].map(|weight| widen(weight.value()));
        sequences.recur([&kernel, &bias], |input, state| {
            let gates = split(matmul(&state[0], &recurrent) + input, 4, 1);
            let cells = sigmoid(&gates[1]) * &state[1] + sigmoid(&gates[0]) * tanh(&gates[2]);
            vec![sigmoid(&gates[3]) * tanh(&cells), cells]
        })
    }
}

impl GRU {
    const STATE_PARTS: usize = 1;

    fn first_bias(units: usize, dtype: DType) -> Tensor {
        zeros([2, units.saturating_mul(3)], dtype)
    }

    fn steps(&self, sequences: Sequences) -> Result<Recurred> {
        let [kernel, recurrent, biases] =
            [&self.kernel, &self.recurrent_kernel, &self.bias].map(|weight| widen(weight.value()));
        let biases = unstack(biases, 2, 0);
        sequences.recur([&kernel, &biases[0]], |input, state| {
            let [new, old] =
                [input, matmul(&state[0], &recurrent) + &biases[1]].map(|gates| split(gates, 3, 1));
            let [update, reset] = [0, 1].map(|gate| sigmoid(&new[gate] + &old[gate]));
            let candidate = tanh(reset * &old[2] + &new[2]);
            vec![(&state[0] - &candidate) * update + candidate]
        })
    }
}
