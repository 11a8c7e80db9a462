//! What the library asks of its own ops, beyond [`Op`], and how tapes and graphs hold an op.

use std::any::Any;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::ops::Deref;
use std::sync::Arc;

use super::{Backward, Batch, Cut, Gradients, Indexing, Keep, Op, Several, Upstream};
use crate::engine::error::bail;
use crate::{Result, Tensor, TensorSpec};

/// The questions that the compiler, the devices and the exporter put to an op. Every default is the
/// conservative answer.
pub(crate) trait Primitive: Op {
    /// Whether [`run`](Op::run) belongs on the host whatever the device, because it only passes
    /// tensors on, runs other ops, or makes or checks something that the host needs.
    fn runs_on_host(&self) -> bool {
        false
    }

    /// Another op whose kernel does this one's work, so that a backend need not know this one.
    fn runs_as(&self) -> Option<&dyn Primitive> {
        None
    }

    /// Computes the output directly, if the inputs are so small and so plainly valid that checking
    /// them would cost more than the arithmetic. A result replaces both `infer` and `run`.
    fn fast_path(&self, _inputs: &mut [Tensor]) -> Option<Tensor> {
        None
    }

    /// How freely the op may be moved, merged or dropped.
    fn purity(&self) -> Purity {
        if self.has_effects() { Purity::Changes } else { Purity::Pure }
    }

    /// Whether each output equals the corresponding input whenever their dtypes and shapes match,
    /// as for a reshape or a cast. The compiler then skips the op.
    fn may_be_identity(&self) -> bool {
        false
    }

    /// Whether it makes no difference in which order a batch's examples have this op's effect.
    fn may_be_reordered(&self) -> bool {
        false
    }

    /// Whether a user wrote the kernel or the gradient rule, which may then do anything.
    fn is_users(&self) -> bool {
        false
    }

    /// The outputs for a batch of examples, each with a row for every example. After an error, the
    /// op is applied to one example at a time.
    fn batch(&self, _op: &Batch) -> Result<Several<Tensor>> {
        bail!(Unsupported, "this op has no batching rule")
    }

    /// The ways to compute the op in parts, outermost first. Every size is known.
    fn cuts(&self, _inputs: &[Tensor], _outputs: &[TensorSpec]) -> Result<Vec<Cut>> {
        Ok(Vec::new())
    }

    /// What [`run`](Op::run) does with inputs that are strings.
    fn use_of_strings(&self) -> StringUse {
        StringUse::Moves
    }

    /// Whether tapes treat the outputs as constants.
    fn blocks_gradients(&self) -> bool {
        false
    }

    /// This op, if it picks a part of its first input.
    fn as_indexing(&self) -> Option<&dyn Indexing> {
        None
    }

    /// Adds to a trace the same computation in TensorFlow's ops, or in simpler ones of ours.
    fn export(&self, _inputs: &[Tensor], _outputs: &[TensorSpec]) -> Result<Several<Tensor>> {
        bail!(Unsupported, "an op of your own cannot be exported; write it in built-in ops")
    }
}

impl dyn Primitive {
    pub(crate) fn downcast<O: Primitive>(&self) -> Option<&O> {
        (self as &dyn Any).downcast_ref()
    }
}

/// What an op does besides computing, from the op that a compiler may treat most freely to the one
/// that it must leave alone.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Purity {
    /// Depends on its inputs alone.
    Pure,
    /// Reads a variable.
    Reads,
    /// Has an effect.
    Changes,
}

/// How a kernel needs its string inputs.
#[derive(Clone, Copy)]
pub(crate) enum StringUse {
    /// It copies their codes into its outputs, so they must share a pool.
    Moves,
    /// It compares their codes, so equal strings must have equal ones.
    Compares,
    /// It reads their bytes, or hands the tensors to other ops.
    Reads,
}

/// A primitive that is fully described by its attributes, so that two equal ones compute the same.
/// Deriving `PartialEq`, `Eq` and `Hash` on a primitive implements this trait.
pub(crate) trait BuiltIn: Primitive {
    fn equals(&self, other: &dyn Primitive) -> bool;

    fn hash_attributes(&self, state: &mut dyn Hasher);
}

impl<O: Primitive + Eq + Hash> BuiltIn for O {
    fn equals(&self, other: &dyn Primitive) -> bool {
        other.downcast() == Some(self)
    }

    fn hash_attributes(&self, mut state: &mut dyn Hasher) {
        self.hash(&mut state);
    }
}

/// A float among the attributes of a [`BuiltIn`] op. It is compared by its bits.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct FloatBits(u64);

impl FloatBits {
    pub(crate) fn new(value: f64) -> Self {
        Self(value.to_bits())
    }

    pub(crate) fn get(self) -> f64 {
        f64::from_bits(self.0)
    }
}

impl fmt::Debug for FloatBits {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.get().fmt(f)
    }
}

/// An op that a tape or a graph can keep. Two are equal if one may stand for the other.
#[derive(Debug, Clone)]
pub(crate) enum OpRef {
    /// The commonest ops have no attributes, and need no allocation.
    Static(&'static dyn BuiltIn),
    BuiltIn(Arc<dyn BuiltIn>),
    /// A user's op, or one that holds a closure or a graph. A compiler never folds or merges it.
    Opaque(Arc<dyn Primitive>),
}

impl OpRef {
    /// A user's op.
    pub(super) fn custom(op: impl Op) -> Self {
        Self::Opaque(Arc::new(Custom(op)))
    }

    #[inline]
    pub(crate) fn is_built_in(&self) -> bool {
        self.as_built_in().is_some()
    }

    /// Whether the op is built in and pure, so that it is safe to run at compile time.
    pub(crate) fn is_pure_built_in(&self) -> bool {
        self.is_built_in() && self.purity() == Purity::Pure
    }

    #[inline]
    fn as_built_in(&self) -> Option<&dyn BuiltIn> {
        match self {
            Self::Static(op) => Some(*op),
            Self::BuiltIn(op) => Some(&**op),
            Self::Opaque(_) => None,
        }
    }
}

impl Deref for OpRef {
    type Target = dyn Primitive;

    #[inline]
    fn deref(&self) -> &dyn Primitive {
        match self {
            Self::Static(op) => *op,
            Self::BuiltIn(op) => &**op,
            Self::Opaque(op) => &**op,
        }
    }
}

impl PartialEq for OpRef {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Opaque(own), Self::Opaque(other)) => Arc::ptr_eq(own, other),
            _ => other.is_built_in() && self.as_built_in().is_some_and(|op| op.equals(&**other)),
        }
    }
}

impl Eq for OpRef {}

impl Hash for OpRef {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.name().hash(state);
        self.as_built_in().inspect(|op| op.hash_attributes(state));
    }
}

/// Wraps a user's op as a [`Primitive`], with the answers that promise least.
struct Custom<O>(O);

impl<O: Op> Primitive for Custom<O> {
    fn is_users(&self) -> bool {
        true
    }
}

impl<O: Op> Op for Custom<O> {
    fn name(&self) -> &'static str {
        self.0.name()
    }

    fn infer(&self, inputs: &[Tensor]) -> Result<Several<TensorSpec>> {
        self.0.infer(inputs)
    }

    fn run(&self, inputs: &mut [Tensor], outputs: &[TensorSpec]) -> Result<Several<Tensor>> {
        self.0.run(inputs, outputs)
    }

    fn computes_halves_in_f32(&self) -> bool {
        self.0.computes_halves_in_f32()
    }

    fn has_effects(&self) -> bool {
        self.0.has_effects()
    }

    fn keeps(&self, input: usize) -> Keep {
        self.0.keeps(input)
    }

    fn gradient(&self, op: &Backward, dy: Upstream) -> Result<Gradients> {
        self.0.gradient(op, dy)
    }
}

impl<O: Op> fmt::Debug for Custom<O> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
