//! Variables in graphs.
//!
//! An op refers to a variable by its handle: a tensor that holds the variable and always has the
//! same identity. A branch can thus capture a variable, and a function can take one as an argument,
//! just like any tensor.

use super::{Home, Variable};
use crate::engine::autodiff::{note_access, note_read};
use crate::engine::error::error;
use crate::engine::graph::trace::is_tracing;
use crate::engine::graph::{Raw, token};
use crate::engine::op::StringUse;
use crate::engine::op::{
    Op, OpRef, Origin, Primitive, Purity, Several, apply_built_in, apply_opaque, apply_opaque_many,
    enter,
};
use crate::{Result, Tensor, TensorSpec};

impl Variable {
    pub(crate) fn handle(&self) -> Tensor {
        Tensor::opaque(self.clone()).with_id(self.handle_id())
    }

    pub(crate) fn of_handle(handle: &Tensor) -> Option<&Self> {
        handle.as_opaque()
    }

    /// What a graph may assume of the value. A variable that takes any shape is assumed to keep its
    /// present rank.
    pub(crate) fn traced_spec(&self) -> Result<TensorSpec> {
        let shape = match (self.shape(), self.0.rank) {
            (Some(shape), _) => shape.clone(),
            (None, first_rank) => {
                vec![-1; self.current().and_then(|value| value.rank()).unwrap_or(first_rank)].into()
            }
        };
        Ok(TensorSpec::of(self.dtype(), shape))
    }

    /// A variable that stands for any one like this while a function is traced. To a tape it is
    /// this very variable, as [`Aliases`](super::Aliases) explains.
    pub(crate) fn stand_in(&self) -> Result<Self> {
        Ok(self.twin(Home::Argument(self.id()), Some(self.traced_spec()?.shape)))
    }

    /// Adds a read to the current graph, or outside any trace to the variable's own graph. Returns
    /// `None` if the value can be read eagerly.
    #[track_caller]
    pub(super) fn traced_read(&self, known: Option<Tensor>) -> Option<Tensor> {
        let origin = Origin::caller();
        let read = || {
            let inputs: Several<_> = [self.handle()].into_iter().chain(known).collect();
            let read = self.traced_spec().map(|spec| {
                Origin::scope(Some(origin), || apply_built_in(ReadVariable(spec), inputs))
            });
            Tensor::or_failed(self.dtype(), read)
        };
        match &self.0.home {
            _ if is_tracing() => Some(read()),
            Home::Graph(graph) if self.holder().is_err() => Some(graph.upgrade()?.enter(read)),
            _ => None,
        }
    }

    /// Adds an assignment to the current graph, and gives its result.
    #[track_caller]
    pub(super) fn traced_assign(&self, value: Tensor) -> Result<Tensor> {
        self.check_fit(value.spec()?, super::VALUE)?;
        let done = apply_opaque(Assign, [self.handle(), value]);
        done.check().map(|()| done)
    }
}

/// Adds an [`update`](fn@super::update) to the current graph.
#[track_caller]
pub(super) fn traced_update(
    variables: &[Variable],
    op: OpRef,
    operands: Several<Tensor>,
) -> Result<Several<Tensor>> {
    let stand_in = |variable: &Variable| variable.traced_spec().map(Tensor::unknown);
    let inputs = variables
        .iter()
        .map(stand_in)
        .chain(operands.iter().cloned().map(Ok))
        .collect::<Result<Vec<_>>>()?;
    let update = Update { variables: variables.len(), outputs: op.infer(&inputs)?, op };
    apply_opaque_many(
        update,
        variables.iter().map(Variable::handle).chain(operands).collect::<Several<_>>(),
    )
}

/// The variable that `op` reads, if it is a read.
pub(crate) fn read_by<'a>(op: &dyn Primitive, inputs: &'a [Tensor]) -> Option<&'a Variable> {
    op.downcast::<ReadVariable>().and_then(|_| Variable::of_handle(&inputs[0]))
}

/// Tells the tapes what a replayed op did with variables.
pub(crate) fn tell_tapes(
    op: &dyn Primitive,
    inputs: &[Tensor],
    outputs: &mut [Tensor],
    origin: Origin,
) {
    match read_by(op, inputs) {
        Some(variable) => note_read(variable, &mut outputs[0], origin),
        None if op.blocks_gradients() => {
            inputs.iter().filter_map(Variable::of_handle).for_each(note_access)
        }
        None => {}
    }
}

fn variable(handle: &Tensor) -> Result<&Variable> {
    Variable::of_handle(handle).ok_or_else(|| error!(InvalidArgument, "expected a variable"))
}

fn raw_read(handle: &Tensor, spec: &TensorSpec) -> Tensor {
    let raw = Raw::new("ReadVariableOp", [handle.clone()]).attr("dtype", spec.dtype);
    raw.purity(Purity::Reads).gives_one(spec.clone())
}

fn raw_assign(handle: &Tensor, value: &Tensor) -> Tensor {
    Raw::new("AssignVariableOp", [handle.clone(), value.clone()])
        .attr("dtype", value.dtype())
        .has_effect()
}

/// Reads a variable. Its inputs are the handle and, if an update has just returned it, the value.
#[derive(Debug, PartialEq, Eq, Hash)]
struct ReadVariable(TensorSpec);

impl Op for ReadVariable {
    fn name(&self) -> &'static str {
        "ReadVariable"
    }

    fn infer(&self, _: &[Tensor]) -> Result<Several<TensorSpec>> {
        Ok(self.0.clone().into())
    }

    fn run(&self, inputs: &mut [Tensor], _: &[TensorSpec]) -> Result<Several<Tensor>> {
        Ok(inputs.get(1).cloned().map_or_else(|| variable(&inputs[0])?.current(), Ok)?.into())
    }
}

impl Primitive for ReadVariable {
    fn fast_path(&self, inputs: &mut [Tensor]) -> Option<Tensor> {
        let [handle] = inputs else { return None };
        Variable::of_handle(handle)?
            .current()
            .ok()
            .filter(|value| *value.spec_unchecked() == self.0)
    }

    fn runs_on_host(&self) -> bool {
        true
    }

    fn purity(&self) -> Purity {
        Purity::Reads
    }

    fn blocks_gradients(&self) -> bool {
        true
    }

    fn export(&self, inputs: &[Tensor], _: &[TensorSpec]) -> Result<Several<Tensor>> {
        match inputs.get(1) {
            Some(known) => Ok(crate::identity(known).into()),
            None => Ok(raw_read(&inputs[0], &self.0).into()),
        }
    }
}

/// Assigns to a variable. Its inputs are the handle and the value.
#[derive(Debug)]
struct Assign;

impl Op for Assign {
    fn name(&self) -> &'static str {
        "Assign"
    }

    fn infer(&self, _: &[Tensor]) -> Result<Several<TensorSpec>> {
        Ok(token().1.into())
    }

    fn run(&self, inputs: &mut [Tensor], _: &[TensorSpec]) -> Result<Several<Tensor>> {
        variable(&inputs[0])?.apply_assignment(&inputs[1])?;
        Ok(token().0.into())
    }

    fn has_effects(&self) -> bool {
        true
    }
}

impl Primitive for Assign {
    fn runs_on_host(&self) -> bool {
        true
    }

    fn blocks_gradients(&self) -> bool {
        true
    }

    fn export(&self, inputs: &[Tensor], _: &[TensorSpec]) -> Result<Several<Tensor>> {
        Ok(raw_assign(&inputs[0], &inputs[1]).into())
    }
}

/// Runs `op` on variables, under their locks. Its inputs are the handles, and then the other
/// operands of `op`.
#[derive(Debug)]
struct Update {
    variables: usize,
    op: OpRef,
    outputs: Several<TensorSpec>,
}

impl Op for Update {
    fn name(&self) -> &'static str {
        self.op.name()
    }

    fn infer(&self, _: &[Tensor]) -> Result<Several<TensorSpec>> {
        Ok(self.outputs.clone())
    }

    fn run(&self, inputs: &mut [Tensor], _: &[TensorSpec]) -> Result<Several<Tensor>> {
        let (handles, operands) = inputs.split_at(self.variables);
        super::update::run_locked(handles.iter().map(variable), &*self.op, operands.iter().cloned())
    }

    fn has_effects(&self) -> bool {
        true
    }
}

impl Primitive for Update {
    fn may_be_reordered(&self) -> bool {
        self.op.may_be_reordered()
    }

    fn use_of_strings(&self) -> StringUse {
        StringUse::Reads
    }

    fn runs_on_host(&self) -> bool {
        true
    }

    fn blocks_gradients(&self) -> bool {
        true
    }

    fn export(&self, inputs: &[Tensor], outputs: &[TensorSpec]) -> Result<Several<Tensor>> {
        let (handles, operands) = inputs.split_at(self.variables);
        let reads = handles
            .iter()
            .zip(outputs)
            .map(|(handle, spec)| crate::stop_gradient(raw_read(handle, spec)));
        let mut operands: Vec<_> = reads.chain(operands.iter().cloned()).collect();
        let results = enter(&self.op, &mut operands, Origin::caller())?;
        handles
            .iter()
            .zip(&*results)
            .try_for_each(|(handle, value)| raw_assign(handle, value).check())?;
        Ok(results)
    }
}
