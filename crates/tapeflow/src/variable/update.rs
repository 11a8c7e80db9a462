//! Changing variables. Every update but a plain assignment is an ordinary op, run under a lock.

use smallvec::SmallVec;

use super::Variable;
use crate::autodiff::{note_access, note_read};
use crate::op::{Op, Origin, Several, evaluate};
use crate::ops::elementwise::{Row, arithmetic};
use crate::ops::scatter::{Merge, Scatter};
use crate::ops::slice::SliceUpdate;
use crate::ops::slicing::Slicing;
use crate::ops::specs;
use crate::tensor::like;
use crate::{IntoTensor, Result, SliceItem, Tensor, TensorSpec};

/// Runs `op` on the values of distinct `variables` followed by `operands`, as one atomic step. Its
/// first outputs become the new values; all of them are returned.
///
/// The op may write to the values in place, but only once nothing can fail any more.
#[track_caller]
pub(crate) fn update(
    variables: &[Variable],
    op: impl Op,
    operands: impl IntoIterator<Item = Tensor>,
) -> Result<Several<Tensor>> {
    let operands: Several<Tensor> = operands.into_iter().collect();
    operands.iter().try_for_each(Tensor::check)?;
    variables.iter().for_each(note_access);
    let origin = Origin::caller();
    run_locked(variables, &op, operands).map_err(|error| error.at(op.name(), [], origin))
}

fn run_locked(
    variables: &[Variable],
    op: &dyn Op,
    operands: Several<Tensor>,
) -> Result<Several<Tensor>> {
    // Every update locks in the order of creation, so no two wait for each other.
    let mut order: SmallVec<[usize; 8]> = (0..variables.len()).collect();
    order.sort_unstable_by_key(|&index| variables[index].id());
    let mut cells: SmallVec<[_; 8]> =
        order.into_iter().map(|index| (index, variables[index].lock())).collect();
    cells.sort_unstable_by_key(|(index, _)| *index);
    if let Some((index, _)) = cells.iter().find(|(_, cell)| cell.is_none()) {
        return Err(variables[*index].uninitialized_error());
    }

    let mut inputs: SmallVec<[_; 4]> =
        cells.iter_mut().filter_map(|(_, cell)| cell.take()).chain(operands).collect();
    let outputs = evaluate(op, &mut inputs);
    for ((_, cell), value) in cells.iter_mut().zip(outputs.as_deref().unwrap_or(&inputs)) {
        **cell = Some(value.clone());
    }
    outputs
}

macro_rules! scatters {
    ($($(#[$doc:meta])* $method:ident: $merge:ident;)*) => {$(
        $(#[$doc])*
        ///
        /// `updates` has a row for each of `indices`, or is one scalar for all.
        #[track_caller]
        pub fn $method(&self, indices: impl IntoTensor, updates: impl IntoTensor) -> Result<()> {
            let operands = [indices.into_tensor(), like(updates, self.dtype())];
            update(std::slice::from_ref(self), Scatter(Merge::$merge), operands).map(drop)
        }
    )*};
}

impl Variable {
    /// Replaces the value with one of the same dtype that fits the declared shape.
    #[track_caller]
    pub fn assign(&self, value: impl IntoTensor) -> Result<()> {
        let value = match self.admit(&like(value, self.dtype())) {
            Ok(value) => value,
            Err(error) => return Err(error.here("Assign")),
        };
        note_access(self);
        *self.lock() = Some(value);
        Ok(())
    }

    /// Adds `delta`, which has the value's shape: it does not broadcast.
    #[track_caller]
    pub fn assign_add(&self, delta: impl IntoTensor) -> Result<()> {
        self.combine(Combine::ADD, delta).map(drop)
    }

    /// Subtracts `delta`, which has the value's shape: it does not broadcast.
    #[track_caller]
    pub fn assign_sub(&self, delta: impl IntoTensor) -> Result<()> {
        self.combine(Combine::SUBTRACT, delta).map(drop)
    }

    /// As [`assign_add`](Self::assign_add), and in the same atomic step reads the new value.
    #[track_caller]
    pub fn add_and_fetch(&self, delta: impl IntoTensor) -> Result<Tensor> {
        let mut value = self.combine(Combine::ADD, delta)?[0].clone();
        value.renew_id();
        note_read(self, &value, Origin::caller());
        Ok(value)
    }

    /// Replaces a slice, written with [`s!`](crate::s), with `values`, which broadcast to its shape.
    #[track_caller]
    pub fn assign_slice(
        &self,
        slice: impl AsRef<[SliceItem]>,
        values: impl IntoTensor,
    ) -> Result<()> {
        let op = SliceUpdate(Slicing::new(slice.as_ref()));
        update(std::slice::from_ref(self), op, [like(values, self.dtype())]).map(drop)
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

    #[track_caller]
    fn combine(&self, op: Combine, delta: impl IntoTensor) -> Result<Several<Tensor>> {
        update(std::slice::from_ref(self), op, [like(delta, self.dtype())])
    }
}

/// An element-wise op that does not broadcast.
#[derive(Debug)]
pub(crate) struct Combine {
    name: &'static str,
    row: &'static Row,
}

impl Combine {
    const ADD: Self = Self { name: "AssignAdd", row: &arithmetic::Add };
    const SUBTRACT: Self = Self { name: "AssignSub", row: &arithmetic::Sub };
}

impl Op for Combine {
    fn name(&self) -> &'static str {
        self.name
    }

    fn infer(&self, inputs: &[Tensor]) -> Result<Several<TensorSpec>> {
        let [value, delta] = specs(inputs)?;
        value.check_fit(delta, "the change")?;
        self.row.infer(inputs)
    }

    fn run(&self, inputs: &mut [Tensor], outputs: &[TensorSpec]) -> Result<Several<Tensor>> {
        self.row.run(inputs, outputs)
    }

    fn computes_halves_in_f32(&self) -> bool {
        true
    }
}
