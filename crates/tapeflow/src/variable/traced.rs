//! Variables in graphs.
//!
//! An op names a variable by its handle: a tensor that holds the variable and always has one
//! identity. So a branch captures a variable, and a function takes one as an argument, as they do
//! any tensor.

use super::{Home, Variable};
use crate::autodiff::{note_access, note_read};
use crate::error::error;
use crate::graph::token;
use crate::graph::trace::is_tracing;
use crate::interop::Raw;
use crate::op::{Op, OpRef, Origin, Purity, Several, apply, apply_built_in, apply_many};
use crate::{Result, Tensor, TensorSpec};

impl Variable {
    pub(crate) fn handle(&self) -> Tensor {
        Tensor::opaque(self.clone()).with_id(self.handle_id())
    }

    pub(crate) fn of_handle(handle: &Tensor) -> Option<&Self> {
        handle.as_opaque()
    }

    /// What a graph may assume of the value. One that takes any shape is held to its present rank.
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
    /// this very one, as [`Aliases`](super::Aliases) explains.
    pub(crate) fn stand_in(&self) -> Result<Self> {
        Ok(self.twin(Home::Argument(self.id()), Some(self.traced_spec()?.shape)))
    }

    /// Adds a read to the current graph, or outside any to the variable's own. `None` if the value
    /// can be had now.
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
        let done = apply(Assign, [self.handle(), value]);
        done.check().map(|()| done)
    }
}

/// Adds an [`update`](super::update) to the current graph.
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
    apply_many(
        update,
        variables.iter().map(Variable::handle).chain(operands).collect::<Several<_>>(),
    )
}

/// The variable that `op` reads, if it is a read.
pub(crate) fn read_by<'a>(op: &dyn Op, inputs: &'a [Tensor]) -> Option<&'a Variable> {
    op.downcast::<ReadVariable>().and_then(|_| Variable::of_handle(&inputs[0]))
}

/// Tells the tapes what a replayed op did with variables.
pub(crate) fn tell_tapes(op: &dyn Op, inputs: &[Tensor], outputs: &mut [Tensor], origin: Origin) {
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

fn spelled_read(handle: &Tensor, spec: &TensorSpec) -> Tensor {
    let raw = Raw::new("ReadVariableOp", [handle.clone()]).attr("dtype", spec.dtype);
    raw.purity(Purity::Reads).gives_one(spec.clone())
}

fn spelled_assign(handle: &Tensor, value: &Tensor) -> Tensor {
    Raw::new("AssignVariableOp", [handle.clone(), value.clone()])
        .attr("dtype", value.dtype())
        .has_effect()
}

/// Takes a handle, and the value if an update has just given it.
#[derive(Debug)]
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

    fn only_manages(&self) -> bool {
        true
    }

    fn purity(&self) -> Purity {
        Purity::Reads
    }

    fn blocks_gradients(&self) -> bool {
        true
    }

    fn spell(&self, inputs: &[Tensor], _: &[TensorSpec]) -> Result<Several<Tensor>> {
        match inputs.get(1) {
            Some(known) => Ok(crate::identity(known).into()),
            None => Ok(spelled_read(&inputs[0], &self.0).into()),
        }
    }
}

/// Takes a handle and a value.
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
        variable(&inputs[0])?.take(&inputs[1])?;
        Ok(token().0.into())
    }

    fn only_manages(&self) -> bool {
        true
    }

    fn has_effects(&self) -> bool {
        true
    }

    fn blocks_gradients(&self) -> bool {
        true
    }

    fn spell(&self, inputs: &[Tensor], _: &[TensorSpec]) -> Result<Several<Tensor>> {
        Ok(spelled_assign(&inputs[0], &inputs[1]).into())
    }
}

/// Takes handles, and then the operands of `op`.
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

    fn only_manages(&self) -> bool {
        true
    }

    fn has_effects(&self) -> bool {
        true
    }

    fn blocks_gradients(&self) -> bool {
        true
    }

    fn spell(&self, inputs: &[Tensor], outputs: &[TensorSpec]) -> Result<Several<Tensor>> {
        let (handles, operands) = inputs.split_at(self.variables);
        let reads = handles
            .iter()
            .zip(outputs)
            .map(|(handle, spec)| crate::stop_gradient(spelled_read(handle, spec)));
        let mut operands: Vec<_> = reads.chain(operands.iter().cloned()).collect();
        let results = crate::op::enter(&self.op, &mut operands, Origin::caller())?;
        handles
            .iter()
            .zip(&*results)
            .try_for_each(|(handle, value)| spelled_assign(handle, value).check())?;
        Ok(results)
    }
}
