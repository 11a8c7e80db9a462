//! Replacing the gradient rule of a built-in op for a while.

use std::cell::Cell;
use std::fmt;
use std::rc::Rc;
use std::sync::Arc;

#[cfg(feature = "gpu")]
use crate::device::gpu::Gpu;
use crate::error::error;
use crate::op::{Backward, Gradients, Op, OpRef, Origin, Purity, Several, Upstream};
use crate::{Result, Tensor, TensorSpec, scoped};

type Rule = dyn Fn(&Backward, Upstream) -> Result<Gradients> + Send + Sync;

struct Override {
    name: String,
    rule: Arc<Rule>,
    is_used: Cell<bool>,
}

thread_local! {
    /// The innermost last.
    static OVERRIDES: Cell<Vec<Rc<Override>>> = const { Cell::new(Vec::new()) };
    /// Whether there is any. Every op asks, and this is quicker to read.
    static IS_OVERRIDING: Cell<bool> = const { Cell::new(false) };
}

/// Runs `body`, and has each op called `name` that it applies differentiated by `rule`, which is
/// written as [`Op::gradient`] is. Errors and listings show the ops' names.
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
    let mut overrides = scoped::get(&OVERRIDES);
    overrides.push(own.clone());
    let result = scoped::with(&IS_OVERRIDING, true, || scoped::with(&OVERRIDES, overrides, body))?;
    if !own.is_used.get() {
        return Err(error!(NotFound, "no op called {name:?} was applied").here("OverrideGradient"));
    }
    Ok(result)
}

#[inline]
pub(crate) fn is_overriding() -> bool {
    IS_OVERRIDING.get()
}

/// `op`, with the rule that overrides its own, if any does.
pub(crate) fn overridden(op: &OpRef) -> OpRef {
    let mut rule = None;
    for own in scoped::get(&OVERRIDES).iter().filter(|own| own.name == op.name()) {
        own.is_used.set(true);
        rule = Some(own.rule.clone());
    }
    rule.map_or_else(
        || op.clone(),
        |rule| OpRef::Foreign(Arc::new(Overridden { op: op.clone(), rule })),
    )
}

struct Overridden {
    op: OpRef,
    rule: Arc<Rule>,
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

    #[cfg(feature = "gpu")]
    fn launch(
        &self,
        gpu: &'static Gpu,
        inputs: &mut [Tensor],
        outputs: &[TensorSpec],
    ) -> Result<Several<Tensor>> {
        self.op.launch(gpu, inputs, outputs)
    }

    fn only_manages(&self) -> bool {
        self.op.only_manages()
    }

    fn computes_halves_in_f32(&self) -> bool {
        self.op.computes_halves_in_f32()
    }

    fn purity(&self) -> Purity {
        self.op.purity()
    }

    fn gradient(&self, op: &Backward, dy: Upstream) -> Result<Gradients> {
        Origin::scope(None, || (self.rule)(op, dy))
    }

    fn spell(&self, inputs: &[Tensor], _: &[TensorSpec]) -> Result<Several<Tensor>> {
        let values = crate::op::enter(&self.op, &mut inputs.to_vec(), Origin::caller())?;
        crate::interop::with_gradient(self, inputs, &values, 0..inputs.len())
    }
}

impl fmt::Debug for Overridden {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Overridden").field(&self.op).finish()
    }
}
