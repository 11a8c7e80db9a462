//! Variables.

use super::super::call::Call;
use super::super::stored::Stored;
use super::super::value::Value;
use super::entry::table;
use super::shapes;
use crate::engine::error::{bail, ensure};
use crate::engine::graph::trace::is_tracing;
use crate::engine::ops::slice::SliceUpdate;
use crate::engine::variable::check_local_update;
use crate::engine::variable::update;
use crate::tensorflow::raw_ops::{self, Formula};
use crate::{DType, GatherOptions, Result, Tensor, Variable, constant, gather_nd, gather_with};

table! {
    OPS;
    VarHandleOp -> resource: |c| declared(c)?;
    Variable | VariableV2 -> ref: |c| declared(c)?;
    ReadVariableOp -> value: |c| c.variable(0)?.value();
    VariableShape -> output: |c| {
        c.variable(0)?.snapshot().dynamic_shape().to_vector(c.attr_or("out_type", DType::I32)?)
    };
    VarIsInitializedOp | IsVariableInitialized -> is_initialized: |c| {
        ensure!(!is_tracing(), Unsupported, "a trace cannot ask whether a variable has a value");
        constant(c.variable(0)?.is_initialized())
    };
    ResourceGather -> output: |c| {
        let batch_dims = super::indexing::batch_dims(c)?;
        gather_with(c.variable(0)?, c.input(1), GatherOptions::default().batch_dims(batch_dims))
    };
    ResourceGatherNd -> output: |c| gather_nd(c.variable(0)?, c.input(1));
    RestoreV2 -> tensors: |c| {
        let stored =
            |(key, part): (String, String)| Ok(Value::Stored(Stored::new(key, &part)?.into()));
        c.texts(1)?.into_iter().zip(c.texts(2)?).map(stored).collect::<Result<Vec<_>>>()?
    };
}

// An update of a reference gives the reference back. An update of a handle has no output in
// TensorFlow, so no node reads the one that it has here.
table! {
    UPDATES, is_update: true;
    Assign | AssignVariableOp -> output_ref: |c| changing(c, |v| match c.value(1) {
        Value::Stored(stored) => {
            c.interpreter.resources().note_restored(v.clone(), stored);
            Ok(())
        }
        value => v.assign(value.tensor()),
    })?;
    AssignAdd | AssignAddVariableOp -> output_ref: |c| changing(c, |v| v.assign_add(c.input(1)))?;
    AssignSub | AssignSubVariableOp -> output_ref: |c| changing(c, |v| v.assign_sub(c.input(1)))?;
    ScatterUpdate | ResourceScatterUpdate -> output_ref: |c| scatter(c, Variable::scatter_update)?;
    ScatterAdd | ResourceScatterAdd -> output_ref: |c| scatter(c, Variable::scatter_add)?;
    ScatterSub | ResourceScatterSub -> output_ref: |c| scatter(c, Variable::scatter_sub)?;
    ScatterMul | ResourceScatterMul -> output_ref: |c| scatter(c, Variable::scatter_mul)?;
    ScatterMin | ResourceScatterMin -> output_ref: |c| scatter(c, Variable::scatter_min)?;
    ScatterMax | ResourceScatterMax -> output_ref: |c| scatter(c, Variable::scatter_max)?;
    ScatterNdUpdate | ResourceScatterNdUpdate -> output_ref: |c| {
        scatter_nd(c, |x, _| Ok(vec![crate::tensor_scatter_nd_update(&x[0], &x[1], &x[2])]))?
    };
    ScatterNdAdd | ResourceScatterNdAdd -> output_ref: |c| {
        scatter_nd(c, |x, _| Ok(vec![crate::tensor_scatter_nd_add(&x[0], &x[1], &x[2])]))?
    };
    ScatterNdSub | ResourceScatterNdSub -> output_ref: |c| {
        scatter_nd(c, |x, _| Ok(vec![crate::tensor_scatter_nd_sub(&x[0], &x[1], &x[2])]))?
    };
    StridedSliceAssign | ResourceStridedSliceAssign -> output_ref: |c| changing(c, |v| {
        check_local_update(v)?;
        let (slicing, bounds) = shapes::slicing(c)?;
        update(
            std::slice::from_ref(v),
            SliceUpdate(slicing),
            [c.input(4)].into_iter().chain(bounds),
        )
    })?;

    ApplyGradientDescent | ResourceApplyGradientDescent -> out: |c| {
        apply(c, raw_ops::ApplyGradientDescent, false)?
    };
    ApplyMomentum | ResourceApplyMomentum -> out: |c| {
        apply(c, raw_ops::ApplyMomentum, c.flag("use_nesterov")?)?
    };
    ResourceApplyKerasMomentum -> out: |c| {
        apply(c, raw_ops::ApplyKerasMomentum, c.flag("use_nesterov")?)?
    };
    ApplyAdam | ResourceApplyAdam -> out: |c| {
        apply(c, raw_ops::ApplyAdam, c.flag("use_nesterov")?)?
    };
    ResourceApplyAdamWithAmsgrad -> out: |c| apply(c, raw_ops::ApplyAdamWithAmsgrad, false)?;
    ApplyAdagrad | ResourceApplyAdagrad -> out: |c| {
        apply(c, raw_ops::ApplyAdagrad, c.attr_or("update_slots", true)?)?
    };
    ApplyAdagradV2 | ResourceApplyAdagradV2 -> out: |c| {
        apply(c, raw_ops::ApplyAdagradV2, c.attr_or("update_slots", true)?)?
    };
    ApplyRMSProp | ResourceApplyRMSProp -> out: |c| apply(c, raw_ops::ApplyRmsProp, false)?;
    ApplyCenteredRMSProp | ResourceApplyCenteredRMSProp -> out: |c| {
        apply(c, raw_ops::ApplyCenteredRmsProp, false)?
    };

    SparseApplyMomentum | ResourceSparseApplyMomentum -> out: |c| {
        apply_to_rows(c, raw_ops::ApplyMomentum, c.flag("use_nesterov")?, 4)?
    };
    ResourceSparseApplyKerasMomentum -> out: |c| {
        apply_to_rows(c, raw_ops::ApplyKerasMomentum, c.flag("use_nesterov")?, 4)?
    };
    SparseApplyAdagrad | ResourceSparseApplyAdagrad -> out: |c| {
        apply_to_rows(c, raw_ops::ApplyAdagrad, c.attr_or("update_slots", true)?, 4)?
    };
    SparseApplyAdagradV2 | ResourceSparseApplyAdagradV2 -> out: |c| {
        apply_to_rows(c, raw_ops::ApplyAdagradV2, c.attr_or("update_slots", true)?, 5)?
    };
    SparseApplyRMSProp | ResourceSparseApplyRMSProp -> out: |c| {
        apply_to_rows(c, raw_ops::ApplyRmsProp, false, 8)?
    };
    SparseApplyCenteredRMSProp | ResourceSparseApplyCenteredRMSProp -> out: |c| {
        apply_to_rows(c, raw_ops::ApplyCenteredRmsProp, false, 9)?
    };
}

fn declared(c: &Call) -> Result<Value> {
    c.interpreter
        .resources()
        .of_node(c.node, || bail!(Unsupported, "a function makes a variable of its own"))
}

fn changing(c: &Call, change: impl FnOnce(&Variable) -> Result<()>) -> Result<Value> {
    change(&c.variable(0)?).map(|()| c.value(0))
}

fn scatter(c: &Call, method: fn(&Variable, Tensor, Tensor) -> Result<()>) -> Result<Value> {
    changing(c, |variable| method(variable, c.input(1), c.input(2)))
}

fn scatter_nd(c: &Call, rule: fn(&[Tensor], bool) -> Result<Vec<Tensor>>) -> Result<Value> {
    super::indexing::check_policy(c)?;
    let formula = Formula { name: "ScatterNd", variables: 1, flag: false, rule };
    changing(c, |variable| {
        check_local_update(variable)?;
        formula.apply(std::slice::from_ref(variable), vec![c.input(1), c.input(2)])
    })
}

fn apply(c: &Call, formula: Formula, flag: bool) -> Result<Value> {
    let variables =
        (0..formula.variables).map(|index| c.variable(index)).collect::<Result<Vec<_>>>()?;
    changing(c, |_| Formula { flag, ..formula }.apply(&variables, c.inputs_from(variables.len())))
}

/// Applies `formula` to the rows that input `indices` names, which optimizers have made distinct.
fn apply_to_rows(c: &Call, formula: Formula, flag: bool, indices: usize) -> Result<Value> {
    let (rows, others) =
        (c.input(indices), (formula.variables..c.input_count()).filter(|&input| input != indices));
    let [_, _, counts] = crate::unique_with_counts(&rows);
    let rows = crate::engine::ops::require::require(
        rows,
        crate::equal(counts, 1),
        "a row is updated twice in one step",
    );
    let read = (0..formula.variables).map(|input| crate::gather(c.input(input), &rows, 0));
    let updated =
        (formula.rule)(&read.chain(others.map(|input| c.input(input))).collect::<Vec<_>>(), flag)?;
    updated.iter().try_for_each(Tensor::check)?;
    changing(c, |_| {
        updated
            .iter()
            .enumerate()
            .try_for_each(|(input, new)| c.variable(input)?.scatter_update(&rows, new))
    })
}
