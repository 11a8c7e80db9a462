//! Replacing the gradient rule of a built-in op for a while.

use std::cell::Cell;
use std::fmt;
use std::rc::Rc;
use std::sync::Arc;

use crate::engine::context;
use crate::engine::error::error;
use crate::engine::graph::with_gradient;
use crate::engine::op::{
    Backward, Gradients, Op, OpRef, Origin, Primitive, Purity, Several, Upstream, enter,
};
use crate::{Result, Tensor, TensorSpec};

type OverrideRule = dyn Fn(&Backward, Upstream) -> Result<Gradients> + Send + Sync;

pub(crate) struct Override {
    name: String,
    rule: Arc<OverrideRule>,
    is_used: Cell<bool>,
}

/// Runs `body`, and gives each op called `name` that it applies the gradient `rule`, which is
/// written like [`Op::gradient`]. Errors and graph listings show what the ops are called.
///
/// It is an error if `body` applies no such op, since the name is then most likely misspelt.
///
/// ```
/// use tapeflow::{self as tf, GradientTape, Variable};
///
/// let x = Variable::new(-1.0)?;
/// let tape = GradientTape::new();
/// let y = tf::override_gradient("Relu", |_, dy| Ok(dy.connected()), || Ok(tf::nn::relu(&x)))?;
///
/// assert_eq!(tape.gradient(&y, &x)?.scalar::<f64>()?, 1.0);
/// # Ok::<(), tf::Error>(())
/// ```
#[track_caller]
pub fn override_gradient<R>(
    name: &str,
    rule: impl Fn(&Backward, Upstream) -> Result<Gradients> + Send + Sync + 'static,
    body: impl FnOnce() -> Result<R>,
) -> Result<R> {
    let own = Rc::new(Override {
        name: name.to_owned(),
        rule: Arc::new(rule),
        is_used: Cell::new(false),
    });
    let body = || context::pushing(|stacks| &stacks.overrides, own.clone(), body);
    let result = context::with_flag(|flags| &flags.is_overriding, true, body)?;
    if !own.is_used.get() {
        return Err(error!(NotFound, "no op called {name:?} was applied").here("OverrideGradient"));
    }
    Ok(result)
}

#[inline]
pub(crate) fn is_overriding() -> bool {
    context::flag(|flags| &flags.is_overriding)
}

/// `op`, with the rule that overrides its own, if any does.
pub(crate) fn overridden(op: &OpRef) -> OpRef {
    let mut rule = None;
    for own in context::held(|stacks| &stacks.overrides).iter().filter(|own| own.name == op.name())
    {
        own.is_used.set(true);
        rule = Some(own.rule.clone());
    }
    rule.map_or_else(
        || op.clone(),
        |rule| OpRef::Opaque(Arc::new(Overridden { op: op.clone(), rule })),
    )
}

struct Overridden {
    op: OpRef,
    rule: Arc<OverrideRule>,
}

impl Op for Overridden {
    fn name(&self) -> &'static str {
        self.op.name()
    }

    fn infer(&self, inputs: &[Tensor]) -> Result<Several<TensorSpec>> {
        self.op.infer(inputs)
    }

    fn run(&self, inputs: &mut [Tensor], outputs: &[TensorSpec]) -> Result<Several<Tensor>> {
        self.op.run(inputs, outputs)
    }

    fn computes_halves_in_f32(&self) -> bool {
        self.op.computes_halves_in_f32()
    }

    fn gradient(&self, op: &Backward, dy: Upstream) -> Result<Gradients> {
        Origin::scope(None, || (self.rule)(op, dy))
    }
}

impl Primitive for Overridden {
    fn is_users(&self) -> bool {
        true
    }

    fn runs_as(&self) -> Option<&dyn Primitive> {
        Some(self.op.runs_as().unwrap_or(&*self.op))
    }

    fn runs_on_host(&self) -> bool {
        self.op.runs_on_host()
    }

    fn purity(&self) -> Purity {
        self.op.purity()
    }

    fn export(&self, inputs: &[Tensor], _: &[TensorSpec]) -> Result<Several<Tensor>> {
        let values = enter(&self.op, &mut inputs.to_vec(), Origin::caller())?;
        with_gradient(self, inputs, &values, 0..inputs.len())
    }
}

impl fmt::Debug for Overridden {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Overridden").field(&self.op).finish()
    }
}
