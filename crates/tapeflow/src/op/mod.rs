//! Primitive ops, and how to define one of your own.
//!
//! Most functions are best written by composing the ops that exist, which makes them differentiable
//! at once; [`custom_gradient`](crate::custom_gradient) replaces such a function's derivative.
//! Implement [`Op`] when the forward computation is Rust code of your own.
//!
//! ```
//! use tapeflow::op::{Backward, Gradients, Op, Several, Upstream};
//! use tapeflow::{self as tf, Tensor, TensorSpec};
//!
//! #[derive(Debug)]
//! struct CubeRoot;
//!
//! impl Op for CubeRoot {
//!     fn name(&self) -> &'static str {
//!         "CubeRoot"
//!     }
//!
//!     fn infer(&self, inputs: &[Tensor]) -> tf::Result<Several<TensorSpec>> {
//!         Ok(inputs[0].spec()?.clone().into())
//!     }
//!
//!     fn run(&self, inputs: &mut [Tensor], _: &[TensorSpec]) -> tf::Result<Several<Tensor>> {
//!         let roots = inputs[0].to_vec()?.into_iter().map(f64::cbrt).collect();
//!         Ok(Tensor::from_vec(roots, inputs[0].dims()?)?.into())
//!     }
//!
//!     fn gradient(&self, op: &Backward, dy: Upstream) -> tf::Result<Gradients> {
//!         Ok(Some(dy.first() / (3.0 * tf::square(op.output(0)))).into())
//!     }
//! }
//!
//! let x = tf::Variable::new(8.0)?;
//! let tape = tf::GradientTape::new();
//! let y = tf::op::apply(CubeRoot, [x.value()]);
//!
//! assert_eq!(tape.gradient(&y, &x)?.scalar::<f64>()?, 1.0 / 12.0);
//! # Ok::<(), tf::Error>(())
//! ```

mod backward;
mod cut;
mod door;
mod node_name;
mod origin;
mod purity;
mod several;

use std::any::Any;
use std::fmt::Debug;
use std::sync::Arc;

pub use backward::{Backward, Gradients, Keep, Upstream};
pub(crate) use backward::{Picks, Saved};
pub(crate) use cut::Cut;
pub(crate) use door::{OpRef, apply_built_in, apply_built_in_many, apply_static, enter};
pub use door::{apply, apply_many};
pub(crate) use door::{evaluate, evaluate_one, inferred, locate, run_checked};
pub(crate) use node_name::NodeName;
pub(crate) use origin::{Origin, compose, try_compose};
pub(crate) use purity::Purity;
pub use several::Several;

use crate::error::bail;
use crate::{Result, Tensor, TensorSpec};

/// A primitive op: its shape rule, its kernel and its gradient rule. The value holds its
/// attributes.
pub trait Op: Any + Debug + Send + Sync {
    /// What errors call this op.
    fn name(&self) -> &'static str;

    /// Checks the inputs, none of which has failed, and describes the outputs.
    ///
    /// A size that depends on the inputs' values may be left unknown. In a graph, the inputs have
    /// no values yet, and may have unknown sizes themselves.
    fn infer(&self, inputs: &[Tensor]) -> Result<Several<TensorSpec>>;

    /// Computes the outputs that [`infer`](Self::infer) described.
    ///
    /// Whatever needs a gradient must be an input: do not read a variable here.
    fn run(&self, inputs: &mut [Tensor], outputs: &[TensorSpec]) -> Result<Several<Tensor>>;

    /// Does the work of [`run`](Self::run) on a GPU.
    #[doc(hidden)]
    #[cfg(feature = "gpu")]
    fn launch(
        &self,
        _gpu: &'static crate::device::gpu::Gpu,
        _inputs: &mut [Tensor],
        _outputs: &[TensorSpec],
    ) -> Result<Several<Tensor>> {
        Err(crate::device::gpu::no_kernel())
    }

    /// Whether [`run`](Self::run) has no work for a GPU: it passes tensors on, runs other ops, or
    /// makes or checks something for the host.
    #[doc(hidden)]
    fn only_manages(&self) -> bool {
        false
    }

    /// Does the work of `infer` and `run` at once, where the inputs are so small and so plainly
    /// right that checking them would cost more than computing with them.
    #[doc(hidden)]
    fn shortcut(&self, _inputs: &mut [Tensor]) -> Option<Tensor> {
        None
    }

    /// Whether [`run`](Self::run) should see half-precision tensors as `f32`, with its results
    /// rounded back.
    fn computes_halves_in_f32(&self) -> bool {
        false
    }

    /// Whether [`run`](Self::run) does more than compute its outputs from its inputs. A traced
    /// function then runs the op in its turn at every call, even if nothing uses the outputs.
    fn has_effects(&self) -> bool {
        false
    }

    #[doc(hidden)]
    fn purity(&self) -> Purity {
        if self.has_effects() { Purity::Changes } else { Purity::Pure }
    }

    /// Whether each output is the input of the same number, when it has that input's dtype and
    /// shape.
    #[doc(hidden)]
    fn keeps_values(&self) -> bool {
        false
    }

    /// A cheaper op that will do if only the outputs that `used` marks are read.
    #[doc(hidden)]
    fn for_used_outputs(&self, _used: &[bool]) -> Option<Arc<dyn Op>> {
        None
    }

    /// The ways to compute the op in parts, outermost first. Every size is known.
    #[doc(hidden)]
    fn cuts(&self, _inputs: &[Tensor], _outputs: &[TensorSpec]) -> Result<Vec<Cut>> {
        Ok(Vec::new())
    }

    /// Whether tapes take the outputs for constants.
    #[doc(hidden)]
    fn blocks_gradients(&self) -> bool {
        false
    }

    /// What a tape must keep so that [`gradient`](Self::gradient) can give that of input number
    /// `input`. Dtypes and shapes are always kept.
    fn keeps(&self, input: usize) -> Keep {
        let _ = input;
        Keep::EVERYTHING
    }

    /// The gradients of the inputs, given those of the outputs.
    ///
    /// Write the rule in ordinary ops, and it can be differentiated in turn. Without a rule, a
    /// gradient through this op is an error.
    fn gradient(&self, op: &Backward, dy: Upstream) -> Result<Gradients> {
        let _ = (op, dy);
        bail!(NoGradient, "this op has no gradient rule; `stop_gradient` treats it as a constant")
    }

    /// This op, if it picks a part of its first input.
    #[doc(hidden)]
    fn as_picking(&self) -> Option<&dyn Picks> {
        None
    }

    /// Adds to a trace the same computation in TensorFlow's ops, or in simpler ones of ours.
    #[doc(hidden)]
    fn spell(&self, _inputs: &[Tensor], _outputs: &[TensorSpec]) -> Result<Several<Tensor>> {
        bail!(Unsupported, "an op of your own cannot be exported; write it in built-in ops")
    }
}

impl dyn Op {
    pub(crate) fn downcast<O: Op>(&self) -> Option<&O> {
        (self as &dyn Any).downcast_ref()
    }
}
