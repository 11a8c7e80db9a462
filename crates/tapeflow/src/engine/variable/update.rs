//! Changing variables. Every update but a plain assignment is an ordinary op, run under a lock.

use std::sync::Arc;

use super::Variable;
use super::replicas::{Change, aggregated, check_local_update, skips};
use super::traced::traced_update;
use crate::engine::autodiff::{note_access, note_read};
use crate::engine::debugging;
use crate::engine::device;
use crate::engine::graph::require_group;
use crate::engine::graph::trace::is_tracing;
use crate::engine::op::{Op, OpRef, Origin, Primitive, Several, evaluate_on, evaluate_one};
use crate::engine::ops::elementwise::arithmetic;
use crate::engine::ops::scatter::{Merge, Scatter};
use crate::engine::ops::slice::SliceUpdate;
use crate::engine::ops::slicing::Slicing;
use crate::engine::ops::specs;
use crate::engine::profiler::Timing;
use crate::engine::tensor::{Id, like};
use crate::{Device, IntoTensor, Result, SliceItem, Tensor, TensorSpec};

/// Runs `op` on the values of distinct `variables` followed by `operands`, as one atomic step. Its
/// outputs become the new values.
///
/// The op may write to the values in place, but only once nothing can fail any more.
#[track_caller]
pub(crate) fn update(
    variables: &[Variable],
    op: impl Primitive,
    operands: impl IntoIterator<Item = Tensor>,
) -> Result<()> {
    match require_group() {
        Ok(()) => update_and_fetch(variables, op, operands).map(drop),
        Err(error) => Err(error.here(op.name())),
    }
}

/// As [`update`], giving all the op's outputs, of which there may be more than variables.
#[track_caller]
pub(crate) fn update_and_fetch(
    variables: &[Variable],
    op: impl Primitive,
    operands: impl IntoIterator<Item = Tensor>,
) -> Result<Several<Tensor>> {
    let operands: Several<Tensor> = operands.into_iter().collect();
    operands.iter().try_for_each(Tensor::check)?;
    variables.iter().for_each(note_access);
    let (name, origin) = (op.name(), Origin::caller());
    let outputs = match is_tracing() {
        true => traced_update(variables, OpRef::Opaque(Arc::new(op)), operands),
        false => {
            let _timing = Timing::of(&op, origin);
            run_locked(variables.iter().map(Ok), &op, operands.into_iter())
        }
    };
    outputs.map_err(|error| error.at(name, [], origin))
}

pub(super) fn run_locked<'a>(
    variables: impl ExactSizeIterator<Item = Result<&'a Variable>>,
    op: &dyn Primitive,
    operands: impl ExactSizeIterator<Item = Tensor>,
) -> Result<Several<Tensor>> {
    let mut holders = Vec::with_capacity(variables.len());
    let is_alone = variables.len() == 1;
    for variable in variables {
        let variable = variable?;
        if is_alone && skips(variable, Change::Update) {
            return variable.current().map(Several::from);
        }
        holders.push(variable.holder()?);
    }
    // Every update locks in the order of creation, so no two wait for each other.
    let mut order: Vec<_> = holders.iter().map(|holder| holder.id()).zip(0..).collect();
    order.sort_unstable();
    let mut cells: Vec<_> = holders.iter().map(|_| None).collect();
    for (_, index) in order {
        let cell = cells[index].insert(holders[index].lock());
        if cell.is_none() {
            return Err(holders[index].uninitialized_error());
        }
    }

    let mut inputs = Vec::with_capacity(cells.len() + operands.len());
    inputs.extend(cells.iter_mut().flatten().filter_map(|cell| cell.take()));
    inputs.extend(operands);
    let gpu = holders.iter().map(|holder| holder.device()).find(|&own| own != Device::Cpu);
    let device = gpu.or(device::scope().and(Some(Device::Cpu)));
    let outputs = evaluate_on(device, op, &mut inputs, None);
    let values = outputs.as_deref().unwrap_or(&inputs).iter().zip(&holders);
    for (cell, (value, holder)) in cells.iter_mut().flatten().zip(values) {
        // If the device has no room for the value, it stays where it is and is still correct.
        **cell = Some(value.moved_to(holder.device()).unwrap_or_else(|_| value.clone()));
    }
    outputs.and_then(|outputs| debugging::inspect(&outputs).map(|()| outputs))
}

macro_rules! scatters {
    ($($(#[$doc:meta])* $method:ident: $merge:ident;)*) => {$(
        $(#[$doc])*
        ///
        /// `updates` has a row for each of `indices`, or is one scalar for all.
        #[track_caller]
        pub fn $method(&self, indices: impl IntoTensor, updates: impl IntoTensor) -> Result<()> {
            check_local_update(self)?;
            let operands = [indices.into_tensor(), like(updates, self.dtype())];
            update(std::slice::from_ref(self), Scatter(Merge::$merge), operands)
        }
    )*};
}

impl Variable {
    /// Converts the argument of an update to the variable's dtype, and aggregates it over the
    /// ranks.
    #[track_caller]
    fn update_argument(&self, argument: impl IntoTensor) -> Tensor {
        aggregated(self, Change::Update, like(argument, self.dtype()))
    }

    /// Stores `value`, unless this rank is to skip the assignment.
    pub(super) fn apply_assignment(&self, value: &Tensor) -> Result<()> {
        if skips(self, Change::Assignment) { self.check_storable(value) } else { self.store(value) }
    }

    /// Replaces the value with one of the same dtype that fits the declared shape.
    #[track_caller]
    pub fn assign(&self, value: impl IntoTensor) -> Result<()> {
        let value = aggregated(self, Change::Assignment, like(value, self.dtype()));
        note_access(self);
        let done = match is_tracing() {
            true => require_group().and(self.traced_assign(value)).map(drop),
            false => self.apply_assignment(&value),
        };
        match done {
            Ok(()) => Ok(()),
            Err(error) => Err(error.here("Assign")),
        }
    }

    /// Adds `delta`, which has the value's shape: it does not broadcast.
    #[track_caller]
    pub fn assign_add(&self, delta: impl IntoTensor) -> Result<()> {
        update(std::slice::from_ref(self), Combine(Arithmetic::Add), [self.update_argument(delta)])
    }

    /// Subtracts `delta`, which has the value's shape: it does not broadcast.
    #[track_caller]
    pub fn assign_sub(&self, delta: impl IntoTensor) -> Result<()> {
        update(
            std::slice::from_ref(self),
            Combine(Arithmetic::Subtract),
            [self.update_argument(delta)],
        )
    }

    /// As [`assign_add`](Self::assign_add), and in the same atomic step reads the new value.
    #[track_caller]
    pub fn add_and_fetch(&self, delta: impl IntoTensor) -> Result<Tensor> {
        let sum = update_and_fetch(
            std::slice::from_ref(self),
            Combine(Arithmetic::Add),
            [self.update_argument(delta)],
        )?[0]
            .clone();
        let mut value =
            self.traced_read(Some(sum.clone())).unwrap_or_else(|| sum.with_id(Id::new()));
        note_read(self, &mut value, Origin::caller());
        Ok(value)
    }

    /// Moves the value towards `goal` by the fraction `share` of the distance, in one atomic step.
    #[track_caller]
    pub(crate) fn move_towards(&self, goal: &Tensor, share: f64) -> Result<()> {
        update(
            std::slice::from_ref(self),
            Combine(Arithmetic::Approach),
            [self.update_argument(goal), like(share, self.dtype())],
        )
    }

    /// Replaces a slice, written with [`s!`](crate::s), with `values`, which broadcast to its
    /// shape.
    #[track_caller]
    pub fn assign_slice(
        &self,
        slice: impl AsRef<[SliceItem]>,
        values: impl IntoTensor,
    ) -> Result<()> {
        check_local_update(self)?;
        let op = SliceUpdate(Slicing::new(slice.as_ref()));
        update(std::slice::from_ref(self), op, [like(values, self.dtype())])
    }

    scatters! {
        /// Replaces the rows at `indices`. Of several updates to one row, the last wins.
        scatter_update: Replace;
        /// Adds to the rows at `indices`.
        scatter_add: Add;
        /// Subtracts from the rows at `indices`.
        scatter_sub: Subtract;
        /// Multiplies the rows at `indices`.
        scatter_mul: Multiply;
        /// Lowers the rows at `indices` to the updates, where those are smaller.
        scatter_min: Min;
        /// Raises the rows at `indices` to the updates, where those are larger.
        scatter_max: Max;
    }
}

/// Arithmetic on a value and an operand of its shape.
#[derive(Debug)]
pub(crate) struct Combine(pub(crate) Arithmetic);

#[derive(Debug)]
pub(crate) enum Arithmetic {
    Add,
    Subtract,
    /// Moves the value towards the operand. A third input is the fraction of the distance to move.
    Approach,
}

impl Op for Combine {
    fn name(&self) -> &'static str {
        if let Arithmetic::Add = self.0 { "AssignAdd" } else { "AssignSub" }
    }

    fn infer(&self, inputs: &[Tensor]) -> Result<Several<TensorSpec>> {
        let [value, operand] = specs(inputs)?;
        value.check_fit(operand, "the change")?;
        arithmetic::Add.infer(&inputs[..2])
    }

    fn run(&self, inputs: &mut [Tensor], outputs: &[TensorSpec]) -> Result<Several<Tensor>> {
        if let Arithmetic::Approach = self.0 {
            let distance = evaluate_one(&arithmetic::Sub, &mut inputs[..2].to_vec())?;
            inputs[1] = evaluate_one(&arithmetic::Mul, &mut [distance, inputs[2].clone()])?;
        }
        let row = if let Arithmetic::Add = self.0 { &arithmetic::Add } else { &arithmetic::Sub };
        row.run(&mut inputs[..2], outputs)
    }

    fn computes_halves_in_f32(&self) -> bool {
        true
    }
}

impl Primitive for Combine {
    fn export(&self, inputs: &[Tensor], _: &[TensorSpec]) -> Result<Several<Tensor>> {
        let (value, operand) = (&inputs[0], &inputs[1]);
        Ok(Several::from(match self.0 {
            Arithmetic::Add => value + operand,
            Arithmetic::Subtract => value - operand,
            Arithmetic::Approach => value - (value - operand) * &inputs[2],
        }))
    }
}
