//! Forward mode.

use std::fmt;

use super::sources::{Answers, Unconnected};
use crate::error::ensure;
use crate::nest::{Leaf, leaves};
use crate::op::try_compose;
use crate::tensor::IdSet;
use crate::{
    GradientTape, Nest, Persistent, Result, Sources, Tensor, Variable, or_none, zeros_like,
};

/// Gives the derivatives of whatever is computed while it lives, along one direction of its inputs.
///
/// Accumulators nest with one another and with tapes. The product comes from transposing the
/// reverse rules, so the two modes agree, also on a custom gradient, if that is linear in its
/// incoming gradient. An accumulator keeps as much memory as a tape.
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
    tape: GradientTape<Persistent>,
    primals: Vec<(Option<Tensor>, Option<Variable>)>,
    tangents: Vec<Tensor>,
}

const NAME: &str = "ForwardAccumulator";

impl ForwardAccumulator {
    /// Starts to follow `primals`, distinct tensors or variables, each with a tangent of its shape.
    #[track_caller]
    pub fn new(primals: impl Nest, tangents: impl Nest) -> Result<Self> {
        try_compose(NAME, [], |[]| {
            let tangents: Vec<_> = leaves(&tangents).into_iter().map(Leaf::read).collect();
            let (own, mut seen) = (leaves(&primals), IdSet::default());
            let (count, given) = (own.len(), tangents.len());
            ensure!(
                count == given,
                InvalidArgument,
                "there are {given} tangents for {count} primals"
            );
            for (index, (primal, tangent)) in own.iter().zip(&tangents).enumerate() {
                ensure!(
                    seen.insert(primal.id()),
                    InvalidArgument,
                    "primal {index} is listed twice"
                );
                ensure!(
                    primal.dtype().is_differentiable(),
                    DType,
                    "primal {index} is of {}",
                    primal.dtype()
                );
                primal
                    .peek()
                    .spec()?
                    .check_fit(tangent.spec()?, format_args!("tangent {index}"))?;
            }
            let tape = GradientTape::persistent().watch_accessed_variables(false);
            tape.watch(&primals);
            let owned = |leaf| match leaf {
                Leaf::Tensor(tensor) => (Some(tensor.clone()), None),
                Leaf::Variable(variable) => (None, Some(variable.clone())),
            };
            Ok(Self { tape, primals: own.into_iter().map(owned).collect(), tangents })
        })
    }

    /// The Jacobian of each of `targets` times the tangents.
    ///
    /// A target that depends on no primal is an error, unless it is wrapped in [`or_none`] or
    /// [`or_zeros`](crate::or_zeros).
    #[track_caller]
    pub fn jvp<T: Sources>(&self, targets: T) -> Result<T::Gradients> {
        try_compose(NAME, [], |[]| {
            let _paused = self.tape.stop_recording();
            // The reverse pass is linear in its output gradients, so any values will do for them.
            let probes: Vec<_> =
                leaves(&targets).into_iter().map(|target| zeros_like(target.peek())).collect();
            let transposer = GradientTape::new().watch_accessed_variables(false);
            transposer.watch(&probes);
            let pulled = self.tape.gradient_with(&targets, &probes, or_none(&self.primals))?;

            let reached = pulled
                .into_iter()
                .map(|(of_tensor, of_variable)| of_tensor.or(of_variable).flatten());
            let pairs = reached
                .zip(&self.tangents)
                .filter_map(|(pulled, tangent)| Some((pulled?, tangent)));
            let (pulled, tangents): (Vec<_>, Vec<_>) = pairs.unzip();
            let products = transposer.gradient_with(pulled, tangents, or_none(&probes))?;
            let answers = products.into_iter().map(|product| product.ok_or(Unconnected::NoPrimal));
            targets.collect(&mut Answers::new(answers.collect()))
        })
    }
}

impl fmt::Debug for ForwardAccumulator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct(NAME).field("primals", &self.primals.len()).finish_non_exhaustive()
    }
}
