//! The accumulator, as users hold it.

use std::fmt;
use std::rc::Rc;

use super::forward::Tangents;
use super::log::Log;
use super::recorder::{Recorder, for_each_recording};
use super::sources::{Answers, Unconnected};
use crate::engine::error::{ensure, error};
use crate::engine::nest::{Leaf, leaves};
use crate::engine::op::try_compose;
use crate::engine::ops::require::require_shape;
use crate::engine::tensor::{Id, IdSet};
use crate::{Nest, Result, Sources, Tensor};

/// Forward-mode differentiation: the derivatives of whatever is computed while the accumulator
/// lives, along one direction of its inputs.
///
/// Each tangent is computed beside its value and freed after it, so memory does not grow with the
/// length of the computation. Tangents come from the gradient rules, so the two modes agree. They
/// also agree on a custom gradient, provided that it is linear in its incoming gradient.
///
/// Accumulators nest with tapes, and with one another: one that was made earlier differentiates the
/// tangents of a later one. Each that is alive doubles the work.
///
/// ```
/// use tapeflow::{self as tf, ForwardAccumulator};
///
/// let x = tf::constant([1.0, 2.0]);
/// let forward = ForwardAccumulator::new(&x, tf::constant([1.0, 10.0]))?;
///
/// assert_eq!(forward.jvp(&x * &x)?.to_vec::<f64>()?, [2.0, 40.0]);
/// # Ok::<(), tf::Error>(())
/// ```
#[must_use = "an accumulator follows ops only while it lives"]
pub struct ForwardAccumulator {
    recorder: Rc<Recorder>,
    primals: Vec<Id>,
}

const NAME: &str = "ForwardAccumulator";

impl ForwardAccumulator {
    /// Starts to follow `primals`, distinct tensors or variables, each with a tangent of its shape.
    #[track_caller]
    pub fn new(primals: impl Nest, tangents: impl Nest) -> Result<Self> {
        try_compose(NAME, [], |[]| {
            let tangents: Vec<_> = leaves(&tangents).into_iter().map(Leaf::read).collect();
            let (primals, mut seen, mut known) =
                (leaves(&primals), IdSet::default(), Tangents::default());
            let (count, given) = (primals.len(), tangents.len());
            ensure!(
                count == given,
                InvalidArgument,
                "there are {given} tangents for {count} primals"
            );
            for (index, (primal, tangent)) in primals.iter().zip(tangents).enumerate() {
                ensure!(
                    seen.insert(primal.id()),
                    InvalidArgument,
                    "primal {index} is listed twice"
                );
                let (value, dtype) = (primal.peek(), primal.dtype());
                ensure!(dtype.is_differentiable(), DType, "primal {index} is of {dtype}");
                value.spec()?.check_fit(tangent.spec()?, format_args!("tangent {index}"))?;
                known.add_primal(
                    primal.id(),
                    require_shape(tangent, &value.dynamic_shape(), "a tangent")?,
                );
            }
            let recorder = Recorder::start(Log::default(), Some(known));
            for primal in &primals {
                if let Leaf::Tensor(tensor) = primal {
                    tensor.marks().follow();
                }
            }
            Ok(Self { recorder, primals: primals.into_iter().map(Leaf::id).collect() })
        })
    }

    /// The Jacobian of each of `targets` times the tangents.
    ///
    /// A target that depends on no primal is an error, unless it is wrapped in
    /// [`or_none`](crate::or_none) or [`or_zeros`](crate::or_zeros).
    #[track_caller]
    pub fn jvp<T: Sources>(&self, targets: T) -> Result<T::Gradients> {
        try_compose(NAME, [], |[]| {
            self.recorder.check_in_sight()?;
            let mut answers = Vec::new();
            for target in leaves(&targets) {
                if let Leaf::Tensor(tensor) = target {
                    tensor
                        .check()
                        .and_then(|()| self.recorder.check_no_use_missed(tensor, &self.primals))?;
                }
                let tangent = self.recorder.tangent_of(target.id());
                if let Some(tangent) = &tangent {
                    tangent.check()?;
                    self.hide_from_later_ones(target.id(), tangent);
                }
                answers.push(tangent.ok_or(Unconnected::NoPrimal));
            }
            targets.collect(&mut Answers::new(answers))
        })
    }

    /// An accumulator that follows `target` and was made later did not see how `tangent` was
    /// computed. It must fail for that, and not take it for a constant.
    fn hide_from_later_ones(&self, target: Id, tangent: &Tensor) {
        for_each_recording(|other| {
            if other.started_after(&self.recorder)
                && other.tangent_of(target).is_some()
                && !self.primals.contains(&target)
            {
                let error = error!(
                    NoGradient,
                    "an accumulator cannot differentiate the tangents of one that was made before it; \
                     make them in the other order"
                );
                other.set_tangent(tangent, Tensor::failed(tangent.dtype(), error.here(NAME)));
            }
        });
    }
}

impl Drop for ForwardAccumulator {
    fn drop(&mut self) {
        self.recorder.stop();
    }
}

impl fmt::Debug for ForwardAccumulator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct(NAME).field("primals", &self.primals.len()).finish_non_exhaustive()
    }
}
