//! TensorFlow's fused updates of variables, under their names and with their arguments.
//!
//! Each is one atomic step, which changes nothing if it fails. The gradient has the shape of the
//! variables, and the other operands are scalars. For training, the
//! [`optimizers`](crate::optimizers) are simpler and faster.
//!
//! ```
//! use tapeflow::{Variable, raw_ops};
//!
//! let w = Variable::new([1.0f32, 2.0])?;
//! raw_ops::resource_apply_gradient_descent(&w, 0.5, [2.0, 2.0])?;
//! assert_eq!(w.value().to_vec::<f32>()?, [0.0, 1.0]);
//! # Ok::<(), tapeflow::Error>(())
//! ```

use crate::engine::error::ensure;
use crate::engine::graph::trace::isolated;
use crate::engine::op::{Op, Primitive, Several};
use crate::engine::tensor::{like, owned_specs};
use crate::engine::variable::update;
use crate::math::{maximum, rsqrt, sqrt, square};
use crate::{IntoTensor, Result, Shape, Tensor, TensorSpec, Variable};

/// An update that is written in ordinary ops. It takes the variables' values and then its operands.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Formula {
    pub(crate) name: &'static str,
    pub(crate) variables: usize,
    pub(crate) flag: bool,
    pub(crate) rule: fn(&[Tensor], bool) -> Result<Vec<Tensor>>,
}

impl Formula {
    #[track_caller]
    pub(crate) fn apply(self, variables: &[Variable], operands: Vec<Tensor>) -> Result<()> {
        let are_distinct = (0..variables.len()).all(|i| !variables[..i].contains(&variables[i]));
        ensure!(are_distinct, InvalidArgument, "{} is given one variable twice", self.name);
        update(variables, self, operands)
    }
}

impl Op for Formula {
    fn name(&self) -> &'static str {
        self.name
    }

    fn infer(&self, inputs: &[Tensor]) -> Result<Several<TensorSpec>> {
        owned_specs(&inputs[..self.variables])
    }

    fn run(&self, inputs: &mut [Tensor], _: &[TensorSpec]) -> Result<Several<Tensor>> {
        isolated(|| Ok((self.rule)(inputs, self.flag)?.into()))
    }

    fn computes_halves_in_f32(&self) -> bool {
        true
    }
}

impl Primitive for Formula {
    fn runs_on_host(&self) -> bool {
        true
    }

    fn export(&self, inputs: &[Tensor], _: &[TensorSpec]) -> Result<Several<Tensor>> {
        Ok((self.rule)(inputs, self.flag)?.into())
    }
}

/// Variables and gradients must have the shape of `weight`, and other operands must be scalars.
fn check_operand(name: &str, operand: &Tensor, weight: &Tensor, is_variable: bool) -> Result<()> {
    let is_whole = is_variable || matches!(name, "grad" | "delta");
    let shape = if is_whole { weight.shape()?.clone() } else { Shape::SCALAR };
    TensorSpec::of(weight.dtype(), shape).check_fit(operand.spec()?, name)
}

macro_rules! updates {
    ($(
        $(#[$doc:meta])*
        $function:ident as $formula:ident($($variable:ident),+;
            $($operand:ident),+ $(; $flag:ident)?) $rule:block
    )*) => {$(
        $(#[$doc])*
        #[track_caller]
        #[allow(clippy::too_many_arguments, reason = "they are TensorFlow's")]
        pub fn $function(
            $($variable: &Variable,)+
            $($operand: impl IntoTensor,)+
            $($flag: bool,)?
        ) -> Result<()> {
            let variables = [$($variable.clone()),+];
            let operands = vec![$(like($operand, variables[0].dtype())),+];
            Formula { $(flag: $flag,)? ..$formula }.apply(&variables, operands)
        }

        #[allow(non_upper_case_globals)]
        pub(crate) const $formula: Formula = Formula {
            name: stringify!($formula),
            variables: [$(stringify!($variable)),+].len(),
            flag: false,
            rule: |inputs, _flag| {
                let [$($variable,)+ $($operand),+] = inputs else {
                    crate::engine::error::bail!(InvalidArgument, "the number of operands is wrong");
                };
                $(check_operand(stringify!($variable), $variable, &inputs[0], true)?;)+
                $(check_operand(stringify!($operand), $operand, &inputs[0], false)?;)+
                $(let $flag = _flag;)?
                Ok($rule.into())
            },
        };
    )*};
}

updates! {
    /// `var -= alpha * delta`.
    resource_apply_gradient_descent as ApplyGradientDescent(var; alpha, delta) {
        [var - alpha * delta]
    }

    /// `accum = momentum * accum + grad`, and `var -= lr * accum`.
    resource_apply_momentum as ApplyMomentum(var, accum; lr, grad, momentum; use_nesterov) {
        let accum = accum * momentum + grad;
        [var - lr * if use_nesterov { grad + &accum * momentum } else { accum.clone() }, accum]
    }

    /// `accum = momentum * accum - lr * grad`, and `var += accum`.
    resource_apply_keras_momentum as ApplyKerasMomentum(
        var, accum; lr, grad, momentum; use_nesterov
    ) {
        let accum = accum * momentum - lr * grad;
        [var + if use_nesterov { &accum * momentum - lr * grad } else { accum.clone() }, accum]
    }

    /// A step of Adam, given the powers of the betas that correct its bias.
    resource_apply_adam as ApplyAdam(
        var, m, v; beta1_power, beta2_power, lr, beta1, beta2, epsilon, grad; use_nesterov
    ) {
        let (m, v) = (m + (grad - m) * (1 - beta1), v + (square(grad) - v) * (1 - beta2));
        let ahead = if use_nesterov { grad * (1 - beta1) + beta1 * &m } else { m.clone() };
        let rate = lr * sqrt(1 - beta2_power) / (1 - beta1_power);
        [var - ahead * rate / (sqrt(&v) + epsilon), m, v]
    }

    /// As [`resource_apply_adam`], dividing by `vhat`, the largest `v` so far.
    resource_apply_adam_with_amsgrad as ApplyAdamWithAmsgrad(
        var, m, v, vhat; beta1_power, beta2_power, lr, beta1, beta2, epsilon, grad
    ) {
        let (m, v) = (m + (grad - m) * (1 - beta1), v + (square(grad) - v) * (1 - beta2));
        let (vhat, rate) = (maximum(vhat, &v), lr * sqrt(1 - beta2_power) / (1 - beta1_power));
        [var - &m * rate / (sqrt(&vhat) + epsilon), m, v, vhat]
    }

    /// `accum += grad²` if `update_slots`, and `var -= lr * grad / sqrt(accum)`.
    resource_apply_adagrad as ApplyAdagrad(var, accum; lr, grad; update_slots) {
        let accum = if update_slots { accum + square(grad) } else { accum.clone() };
        [var - lr * grad * rsqrt(&accum), accum]
    }

    /// As [`resource_apply_adagrad`], with `epsilon` added to the root.
    resource_apply_adagrad_v2 as ApplyAdagradV2(var, accum; lr, epsilon, grad; update_slots) {
        let accum = if update_slots { accum + square(grad) } else { accum.clone() };
        [var - lr * grad / (sqrt(&accum) + epsilon), accum]
    }

    /// A step of RMSprop, where `ms` is the mean square and `mom` the last step.
    resource_apply_rms_prop as ApplyRmsProp(var, ms, mom; lr, rho, momentum, epsilon, grad) {
        let ms = ms + (square(grad) - ms) * (1 - rho);
        let mom = mom * momentum + lr * grad * rsqrt(&ms + epsilon);
        [var - &mom, ms, mom]
    }

    /// As [`resource_apply_rms_prop`], dividing by the deviation from `mg`, the mean gradient.
    resource_apply_centered_rms_prop as ApplyCenteredRmsProp(
        var, mg, ms, mom; lr, rho, momentum, epsilon, grad
    ) {
        let (mg, ms) = (mg + (grad - mg) * (1 - rho), ms + (square(grad) - ms) * (1 - rho));
        let mom = mom * momentum + lr * grad * rsqrt(&ms - square(&mg) + epsilon);
        [var - &mom, mg, ms, mom]
    }
}
