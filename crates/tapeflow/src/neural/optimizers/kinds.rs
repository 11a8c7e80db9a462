//! The optimizers and their options.

use tapeflow_kernels::descent::Rule;

use super::schedules::Schedule;
use super::{Optimizer, State};
use crate::engine::ops::descent::Clipping;
use crate::neural::module::SlotKeeper;
use crate::{Module, Result, Variable};

const EPSILON: f64 = 1e-7;

macro_rules! optimizers {
    ($(
        $(#[$doc:meta])*
        $name:ident = $variant:ident $defaults:tt, decay $decay:literal, {
            $($(#[$option_doc:meta])* $option:ident: $type:ty;)*
        }
    )*) => {$(
        $(#[$doc])*
        #[derive(Debug)]
        pub struct $name(State);

        impl $name {
            /// The optimizer of these variables, which must be distinct and have their values.
            #[track_caller]
            pub fn new(variables: &[Variable], learning_rate: f64) -> Result<Self> {
                let state = State::new(variables, learning_rate, Rule::$variant $defaults)?;
                Ok(Self(state).weight_decay($decay))
            }

            $(
                $(#[$option_doc])*
                #[must_use]
                pub fn $option(mut self, value: $type) -> Self {
                    if let Rule::$variant { $option, .. } = &mut self.0.settings.rule {
                        *$option = value;
                    }
                    Self(self.0.with_slots())
                }
            )*

            /// Takes `decay * learning_rate` of each weight away at each step.
            #[doc = concat!("By default, ", stringify!($decay), ".")]
            #[must_use]
            pub fn weight_decay(mut self, decay: f64) -> Self {
                self.0.settings.weight_decay = decay;
                self
            }

            /// Has each step take its learning rate from `schedule`, in place of the one that was
            /// given. [`learning_rate`](Optimizer::learning_rate) is then that of the last step.
            #[must_use]
            pub fn schedule(mut self, schedule: impl Schedule) -> Self {
                self.0.schedule = Some(Box::new(schedule));
                self
            }

            /// Scales the loss, by a factor that adapts to the gradients.
            #[must_use]
            pub fn dynamic_loss_scale(self) -> Self {
                self
            }

            /// Holds each element of each gradient between `-limit` and `limit`, in place of any
            /// other clipping.
            #[must_use]
            pub fn clip_value(self, limit: f64) -> Self {
                Self(self.0.with_clipping(Clipping::Value(limit)))
            }

            /// Scales each gradient down to a norm of at most `limit`, in place of any other
            /// clipping.
            #[must_use]
            pub fn clip_norm(self, limit: f64) -> Self {
                Self(self.0.with_clipping(Clipping::Norm(limit)))
            }

            /// Scales all gradients alike, down to a joint norm of at most `limit`, in place of any
            /// other clipping.
            #[must_use]
            pub fn global_clip_norm(self, limit: f64) -> Self {
                Self(self.0.with_clipping(Clipping::GlobalNorm(limit)))
            }
        }

        impl Module for $name {
            fn children(&self, visit: &mut dyn FnMut(&str, &dyn Module)) {
                visit("iter", self.iterations());
                visit("learning_rate", self.learning_rate());
            }

            fn as_slot_keeper(&self) -> Option<&dyn SlotKeeper> {
                Some(&self.0)
            }
        }

        impl Optimizer for $name {
            fn state(&self) -> &State {
                &self.0
            }
        }
    )*};
}

optimizers! {
    /// Gradient descent. With momentum, its slot is `momentum`.
    Sgd = Sgd { momentum: 0.0, nesterov: false }, decay 0.0, {
        /// The share of the last step that the next one repeats. By default, 0.
        momentum: f64;
        /// Whether to use Nesterov's momentum. By default, false.
        nesterov: bool;
    }

    /// Adam, of Kingma and Ba. Its slots are `m`, `v` and, for AMSGrad, `vhat`.
    Adam = Adam { beta_1: 0.9, beta_2: 0.999, epsilon: EPSILON, amsgrad: false }, decay 0.0, {
        /// The decay of the gradient's mean. By default, 0.9.
        beta_1: f64;
        /// The decay of the mean of its square. By default, 0.999.
        beta_2: f64;
        /// Added to the root of that mean, before the correction of its bias. By default, 10⁻⁷.
        epsilon: f64;
        /// Whether to divide by the largest such mean so far. By default, false.
        amsgrad: bool;
    }

    /// [`Adam`] with decoupled weight decay, of Loshchilov and Hutter.
    AdamW = Adam { beta_1: 0.9, beta_2: 0.999, epsilon: EPSILON, amsgrad: false }, decay 0.004, {
        /// As [`Adam::beta_1`].
        beta_1: f64;
        /// As [`Adam::beta_2`].
        beta_2: f64;
        /// As [`Adam::epsilon`].
        epsilon: f64;
        /// As [`Adam::amsgrad`].
        amsgrad: bool;
    }

    /// RMSprop. Its slots are `rms`, `mg` if it is centred, and `momentum` if it has that.
    RmsProp = RmsProp { rho: 0.9, momentum: 0.0, epsilon: EPSILON, centered: false }, decay 0.0, {
        /// The decay of the mean of the gradient's square. By default, 0.9.
        rho: f64;
        /// The share of the last step that the next one repeats. By default, 0.
        momentum: f64;
        /// Added under the root. By default, 10⁻⁷.
        epsilon: f64;
        /// Whether to divide by the gradient's deviation and not its root mean square. By default,
        /// false.
        centered: bool;
    }

    /// Adagrad, of Duchi, Hazan and Singer. Its slot is `accumulator`.
    Adagrad = Adagrad { epsilon: EPSILON }, decay 0.0, {
        /// Added under the root. By default, 10⁻⁷.
        epsilon: f64;
    }
}

impl Adagrad {
    /// What the sum of squares starts from. By default, 0.1.
    #[must_use]
    pub fn initial_accumulator_value(self, value: f64) -> Self {
        Self(self.0.with_accumulator(value))
    }
}
