//! The recurrent layers and their builders.

use super::cells::{Cell, GruCell, LstmCell, SimpleCell, Weights};
use super::sequences::{Recurred, Recurrent, RecurrentOptions, Sequences, sealed};
use super::settings::Settings;
use crate::engine::graph::initializing;
use crate::engine::op::try_compose;
use crate::engine::ops::cast::{cast_if_needed, widen};
use crate::engine::random::Generator;
use crate::engine::random::dropout::check_rate;
use crate::engine::tensor::like;
use crate::neural::initializers::Initializer;
use crate::neural::layers::weights::OptionalWeight;
use crate::neural::layers::{Layer, Mode, WeightOptions, axis_len, check_sizes};
use crate::neural::layers::{require_features, setters, weight_setters};
use crate::{DType, IntoTensor, Module, Result, Tensor, Variable, reverse};

macro_rules! recurrent {
    ($(
        $(#[$doc:meta])*
        $layer:ident, $builder:ident of $cell:ident, $width:literal, $bias:literal;
    )*) => {$(
        $(#[$doc])*
        #[derive(Debug, Module)]
        pub struct $layer {
            kernel: Variable,
            recurrent_kernel: Variable,
            pub(crate) bias: OptionalWeight,
            /// Only a layer with dropout has a random stream.
            generator: Option<Generator>,
            #[module(skip)]
            pub(crate) settings: Settings,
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
                    kernel: WeightOptions::new(Initializer::GlorotUniform),
                    recurrent: WeightOptions::new(Initializer::Orthogonal),
                    bias: WeightOptions::new(Initializer::Zeros),
                    use_bias: true,
                    dtype: DType::F32,
                    settings: Settings::DEFAULT,
                }
            }

            /// The layer that has these variables.
            #[cfg(feature = "keras")]
            pub(crate) fn of(
                [kernel, recurrent_kernel]: [Variable; 2],
                bias: Option<Variable>,
                generator: Option<Generator>,
                settings: Settings,
            ) -> Result<Self> {
                let dims = $cell::bias_dims(axis_len(&recurrent_kernel, 0), &settings);
                let bias = OptionalWeight::of(bias, Initializer::Zeros, &dims, kernel.dtype())?;
                Ok(Self { kernel, recurrent_kernel, bias, generator, settings })
            }

            /// Maps `[batch, steps, inputs]` to the output of the last step, `[batch, units]`, or
            /// with `return_sequences` to that of each. There is no dropout.
            #[track_caller]
            pub fn call(&self, x: impl IntoTensor) -> Tensor {
                self.forward(like(x, self.kernel.dtype()), Mode::Inference)
            }

            /// As [`call`](Self::call), giving every step's output and the last state.
            #[track_caller]
            pub fn run(&self, x: impl IntoTensor, options: RecurrentOptions) -> Result<Recurred> {
                let x = like(x, self.kernel.dtype());
                try_compose(stringify!($layer), [x], |[x]| {
                    let (dtype, settings) = (x.dtype().same_as(self.kernel.dtype())?, &self.settings);
                    let generator = self.generator.as_ref().filter(|_| options.is_training);
                    let go_backwards = options.go_backwards.unwrap_or(settings.go_backwards);
                    let (units, options) =
                        (axis_len(&self.recurrent_kernel, 0), options.go_backwards(go_backwards));
                    let x = require_features(x, axis_len(&self.kernel, 0), "the input")?;
                    let sequences = Sequences::new(x, $cell::STATE_PARTS, units.into(), options)?;

                    let kernels = [&self.kernel, &self.recurrent_kernel].map(|w| widen(w.value()));
                    let [input, recurrent] =
                        settings.projections(kernels, $cell::GATES, &sequences, generator);
                    let weights = Weights { input, recurrent, bias: widen(self.bias.value()) };
                    let Recurred { sequences, state } = $cell::run(sequences, weights, settings)?;
                    let rounded = |x| cast_if_needed(x, dtype);
                    let state = state.into_iter().map(rounded).collect();
                    Ok(Recurred { sequences: rounded(sequences), state })
                })
            }

            #[doc = concat!("The weights of the inputs, `[inputs, ", $width, "]`.")]
            pub fn kernel(&self) -> &Variable {
                &self.kernel
            }

            #[doc = concat!("The weights of the state, `[units, ", $width, "]`.")]
            pub fn recurrent_kernel(&self) -> &Variable {
                &self.recurrent_kernel
            }

            #[doc = $bias]
            /// Without the option `use_bias` it is zeros, and no part of the layer.
            pub fn bias(&self) -> &Variable {
                self.bias.variable()
            }
        }

        impl Layer for $layer {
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
                let options = RecurrentOptions::of_layer(mask.clone(), mode);
                let Settings { return_sequences, go_backwards, .. } = self.settings;
                let y = self.run(x, options).map(|mut all| match return_sequences {
                    true => all.sequences,
                    false => all.state.remove(0),
                });
                let turned = |mask| if go_backwards { reverse(mask, 1) } else { mask };
                (Tensor::or_failed(self.kernel.dtype(), y), mask.filter(|_| return_sequences).map(turned))
            }
        }

        impl Recurrent for $layer {}

        impl sealed::Recur for $layer {
            fn recur(&self, x: Tensor, options: RecurrentOptions) -> Result<Recurred> {
                self.run(x, options)
            }

            fn dtype(&self) -> DType {
                self.kernel.dtype()
            }

            fn returns_sequences(&self) -> bool {
                self.settings.return_sequences
            }
        }

        #[doc = concat!("The options of a [`", stringify!($layer), "`] layer.")]
        #[derive(Debug, Clone)]
        #[must_use = "call `build` to make the layer"]
        pub struct $builder {
            inputs: usize,
            units: usize,
            kernel: WeightOptions,
            recurrent: WeightOptions,
            bias: WeightOptions,
            use_bias: bool,
            dtype: DType,
            settings: Settings,
        }

        impl $builder {
            setters! {
                in settings:
                /// Whether the layer gives the output of every step. By default it gives only the
                /// last.
                return_sequences: bool;
                /// Whether to take the steps from the last. The outputs are in the order in which
                /// they are made. By default, from the first.
                go_backwards: bool;
                /// By default, `tanh`.
                activation: fn(Tensor) -> Tensor;
                /// The share of each sequence's features that training zeroes, at all its steps.
                /// By default, 0.
                dropout: f64;
                /// As `dropout`, of the state.
                recurrent_dropout: f64;
            }

            setters! {
                /// Whether there is a bias, as there is by default.
                use_bias: bool;
                /// By default, `f32`.
                dtype: DType;
            }

            weight_setters! {
                /// By default, Glorot uniform.
                kernel: kernel_initializer, kernel_regularizer, kernel_constraint;
                /// By default, orthogonal.
                recurrent: recurrent_initializer, recurrent_regularizer, recurrent_constraint;
                /// By default, zeros.
                bias: bias_initializer, bias_regularizer, bias_constraint;
            }

            /// Makes the layer.
            #[track_caller]
            pub fn build(self) -> Result<$layer> {
                let Self { inputs, units, kernel, recurrent, bias, use_bias, dtype, settings } = self;
                try_compose(stringify!($layer), [], |[]| {
                    check_sizes(stringify!($layer), [("inputs", inputs), ("units", units)])?;
                    let rates = [settings.dropout, settings.recurrent_dropout];
                    rates.into_iter().try_for_each(check_rate)?;
                    let width = units.saturating_mul($cell::GATES);
                    let kernel = kernel.build("kernel", &[inputs, width], dtype)?;
                    let recurrent_kernel = recurrent.build("recurrent_kernel", &[units, width], dtype)?;
                    let bias = if use_bias {
                        let first = || $cell::first_bias(&bias.initializer, units, &settings, dtype);
                        OptionalWeight::present(bias.holding("bias", initializing(first))?)
                    } else {
                        let dims = $cell::bias_dims(units, &settings);
                        OptionalWeight::absent(Initializer::Zeros, &dims, dtype)?
                    };
                    let generator = (rates != [0.0; 2]).then(Generator::new).transpose()?;
                    Ok($layer { kernel, recurrent_kernel, bias, generator, settings })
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
    LSTM, LSTMBuilder of LstmCell, "4 * units", "The bias, `[4 * units]`.";
    /// A gated recurrent unit. Its gates are in the order update, reset, candidate.
    GRU, GRUBuilder of GruCell, "3 * units",
        "The biases of the inputs and of the state, `[2, 3 * units]`.";
    /// The plainest recurrence: `activation(x · kernel + bias + state · recurrent_kernel)`.
    SimpleRNN, SimpleRNNBuilder of SimpleCell, "units", "The bias, `[units]`.";
}

impl LSTMBuilder {
    setters! {
        in settings:
        /// That of the gates. By default, the sigmoid.
        recurrent_activation: fn(Tensor) -> Tensor;
        /// Whether the forget gate's bias starts as ones, as it does by default. A bias that is
        /// given as a [`Value`](Initializer::Value) is left as it is.
        unit_forget_bias: bool;
    }
}

impl GRUBuilder {
    setters! {
        in settings:
        /// That of the gates. By default, the sigmoid.
        recurrent_activation: fn(Tensor) -> Tensor;
        /// Whether the reset is applied after the product with the state, as it is by default.
        /// Otherwise the state has no bias, so the layer's is `[3 * units]`.
        reset_after: bool;
    }
}
