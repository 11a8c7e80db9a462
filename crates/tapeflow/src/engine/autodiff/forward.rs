//! Forward mode.

use std::cell::RefCell;
use std::fmt;

use super::Paused;
use super::backward::BackwardPlan;
use super::clock::Time;
use super::recorder::last_changes;
use super::records::{Node, NodeMap};
use super::sources::{Answers, Unconnected};
use crate::engine::error::ensure;
use crate::engine::nest::{Leaf, leaves};
use crate::engine::op::try_compose;
use crate::engine::ops::create::iota;
use crate::engine::ops::dims::product;
use crate::engine::ops::require::require_shape;
use crate::engine::tensor::IdSet;
use crate::{
    DType, DynamicShape, GradientTape, Nest, Persistent, Result, Sources, Tensor, Variable,
};
use crate::{cast, or_none, reshape, sin, zeros_like};

/// Forward-mode differentiation: the derivatives of whatever is computed while the accumulator
/// lives, along one direction of its inputs.
///
/// Accumulators nest with one another and with tapes. A Jacobian-vector product is computed by
/// transposing the reverse-mode rules, so the two modes agree. They also agree on a custom
/// gradient, provided that it is linear in its incoming gradient. An accumulator keeps as much
/// memory as a tape. It also keeps the tangents that it has found, and later calls continue from
/// them.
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
    known: RefCell<Known>,
}

/// What earlier calls of `jvp` have computed.
#[derive(Default)]
struct Known {
    /// The tangents of some nodes, with `None` for one that depends on no primal.
    tangents: NodeMap<Option<Tensor>>,
    /// How many nodes the tape had at the last product.
    node_count: usize,
    /// The other tapes that recorded the computation of all these tangents, each identified by the
    /// time of its last change.
    witnesses: Vec<Time>,
}

const NAME: &str = "ForwardAccumulator";

impl ForwardAccumulator {
    /// Starts to follow `primals`, distinct tensors or variables, each with a tangent of its shape.
    #[track_caller]
    pub fn new(primals: impl Nest, tangents: impl Nest) -> Result<Self> {
        try_compose(NAME, [], |[]| {
            let mut tangents: Vec<_> = leaves(&tangents).into_iter().map(Leaf::read).collect();
            let (own, mut seen) = (leaves(&primals), IdSet::default());
            let (count, given) = (own.len(), tangents.len());
            ensure!(
                count == given,
                InvalidArgument,
                "there are {given} tangents for {count} primals"
            );
            for (index, (primal, tangent)) in own.iter().zip(&mut tangents).enumerate() {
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
                let value = primal.peek();
                value.spec()?.check_fit(tangent.spec()?, format_args!("tangent {index}"))?;
                *tangent = require_shape(tangent.clone(), &value.dynamic_shape(), "a tangent")?;
            }
            let tape = GradientTape::persistent().watch_accessed_variables(false);
            tape.watch(&primals);
            let owned = |leaf| match leaf {
                Leaf::Tensor(tensor) => (Some(tensor.clone()), None),
                Leaf::Variable(variable) => (None, Some(variable.clone())),
            };
            let primals = own.into_iter().map(owned).collect();
            Ok(Self { tape, primals, tangents, known: RefCell::default() })
        })
    }

    /// The Jacobian of each of `targets` times the tangents.
    ///
    /// A target that depends on no primal is an error, unless it is wrapped in [`or_none`] or
    /// [`or_zeros`](crate::or_zeros).
    #[track_caller]
    pub fn jvp<T: Sources>(&self, targets: T) -> Result<T::Gradients> {
        try_compose(NAME, [], |[]| {
            let (recorder, own) = (&self.tape.recorder, leaves(&targets));
            recorder.check_in_sight()?;
            recorder.check_complete(&own, &leaves(&self.primals))?;
            let _paused = Paused::new(recorder);

            let mut probed = Vec::new();
            for target in &own {
                let (value, node) = (target.peek(), recorder.log.borrow().node(target.id()));
                value.check()?;
                probed.push(node.map(|node| (node, probe(value.dynamic_shape(), value.dtype()))));
            }
            let mut known = self.still_known();
            self.find_tangents(probed.iter().flatten().cloned().collect(), &mut known)?;
            let tangent = |probed: Option<(Node, _)>| known.tangents[&probed?.0].clone();
            let answers = probed.into_iter().map(tangent).map(|x| x.ok_or(Unconnected::NoPrimal));
            let answers = Answers::new(answers.collect());
            self.known.replace(known);
            targets.collect(&mut { answers })
        })
    }

    /// The cached tangents, or only the primals' if a tape is recording that has missed how the
    /// cached ones were computed.
    fn still_known(&self) -> Known {
        let (known, witnesses) = (self.known.take(), last_changes());
        if known.node_count > 0 && witnesses.iter().all(|tape| known.witnesses.contains(tape)) {
            return Known { witnesses, ..known };
        }
        let log = self.tape.recorder.log.borrow();
        let primals = leaves(&self.primals).into_iter().map(|primal| log.node(primal.id()));
        let tangents =
            primals.zip(&self.tangents).filter_map(|(node, x)| Some((node?, Some(x.clone()))));
        Known { tangents: tangents.collect(), node_count: 0, witnesses }
    }

    /// Adds to `known` the tangent of each `probed` node.
    fn find_tangents(&self, mut probed: Vec<(Node, Tensor)>, known: &mut Known) -> Result<()> {
        probed.retain(|(node, _)| !known.tangents.contains_key(node));
        probed.extend(self.carried_over(&probed, known));
        let probes: Vec<_> = probed.iter().map(|(_, probe)| probe).collect();
        let transposer = GradientTape::new().watch_accessed_variables(false);
        transposer.watch(&probes);
        let (pulled, tangents) = self.pull_back(&probed, known)?;
        let products = transposer.gradient_with(pulled, tangents, or_none(&probes))?;

        let mut found = Vec::new();
        for (one, product) in probed.chunks(1).zip(products) {
            // A rule that gives plain zeros has no transpose, but it does connect its input.
            let is_zero = product.is_none() && !self.pull_back(one, known)?.0.is_empty();
            found.push((one[0].0, product.or_else(|| is_zero.then(|| zeros_like(&one[0].1)))));
        }
        known.tangents.extend(found);
        known.node_count = self.tape.recorder.log.borrow().node_count();
        Ok(())
    }

    /// The nodes from before the last `jvp` that newer ops read on the way to the `probed` nodes.
    /// They are typically a loop's state. Once their tangents are known, the next `jvp` can stop
    /// there.
    fn carried_over(&self, probed: &[(Node, Tensor)], known: &Known) -> Vec<(Node, Tensor)> {
        let (log, mut carried) = (self.tape.recorder.log.borrow(), NodeMap::default());
        let targets = probed.iter().map(|&(node, _)| node);
        for number in log.records_behind(targets, |node, _| node >= known.node_count) {
            for place in log.records.ops[number].inputs.clone() {
                let is_carried =
                    |node: &Node| *node < known.node_count && !known.tangents.contains_key(node);
                let node = log.records.input_nodes[place].filter(is_carried);
                carried.extend(node.map(|node| (node, log.records.inputs[place].clone())));
            }
        }
        drop(log);
        carried.into_iter().map(|(node, x)| (node, probe(x.shape(), x.spec().dtype))).collect()
    }

    /// Sends the probes back as far as the nodes whose tangents are known. Returns the gradients
    /// that reach those nodes, and the nodes' tangents.
    fn pull_back(
        &self,
        probed: &[(Node, Tensor)],
        known: &Known,
    ) -> Result<(Vec<Tensor>, Vec<Tensor>)> {
        let (targets, probes): (Vec<_>, Vec<_>) = probed.iter().cloned().unzip();
        let (log, mut reached) = (self.tape.recorder.log.borrow(), NodeMap::default());
        let path = log.records_behind(targets.iter().copied(), |node, _| {
            let tangent = known.tangents.get(&node);
            reached.extend(tangent.cloned().flatten().map(|tangent| (node, tangent)));
            tangent.is_none()
        });
        let (sources, tangents): (Vec<_>, Vec<_>) = reached.into_iter().unzip();
        let is_known = |node| known.tangents.contains_key(&node);
        let plan = BackwardPlan::of_excerpt(&log, &path, [targets, sources], is_known);
        drop(log);
        let pulled = plan.run(probes)?.into_iter().zip(tangents);
        Ok(pulled.filter_map(|(pulled, tangent)| Some((pulled?, tangent))).unzip())
    }
}

/// An output gradient at which to transpose the backward pass. That pass is linear, so almost any
/// values will do. These follow no pattern, so that a rule that inspects its incoming gradient sees
/// the general case. They are also small, so that a rule that clips its gradient leaves them alone.
fn probe(shape: DynamicShape, dtype: DType) -> Tensor {
    let places = cast(iota(&product(&*shape)), DType::F32);
    reshape(cast(sin(places + 1) / 1024, dtype), shape)
}

impl fmt::Debug for ForwardAccumulator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct(NAME).field("primals", &self.primals.len()).finish_non_exhaustive()
    }
}
