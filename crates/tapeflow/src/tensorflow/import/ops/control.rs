//! Plumbing, calls, control flow and checks.

use super::super::call::{Call, Callee};
use super::super::flow::{branch, repeat, truth};
use super::super::value::Value;
use super::entry::table;
use crate::engine::debugging::{assert_showing, check_numerics};
use crate::engine::error::{ensure, error};
use crate::engine::ops::identity::prevent_gradient;
use crate::{DType, Result, Shape, Tensor, constant, ensure_shape, stop_gradient};

table! {
    OPS;
    Const -> output: |c| c.constant()?;
    Placeholder -> output: |c| {
        Value::Failed(error!(InvalidArgument, "{:?} needs a value", c.node.name))
    };
    Identity | RefIdentity | Snapshot | GuaranteeConst | PlaceholderWithDefault -> output: |c| c.value(0);
    DeepCopy -> y: |c| c.value(0);
    IdentityN -> output: |c| c.take_values(0);
    NoOp | ControlTrigger | DisableCopyOnRead -> (): |_| ();
    StopGradient -> output: |c| c.unary(stop_gradient);
    PreventGradient -> output: |c|
        prevent_gradient(c.input(0), &[], &c.attr_or::<String>("message", "")?);
    // Printing is left out.
    Print -> output: |c| c.value(0);
    PrintV2 -> (): |_| ();

    PartitionedCall | StatefulPartitionedCall -> output: |c| {
        let name = c.optional("f")?.map_or(c.node.op.clone(), |Callee(name)| name);
        c.interpreter.call(&name, c.take_values(0))?
    };
    If | StatelessIf -> output: |c| {
        choose(c, truth(c.input(0))?, vec![c.attr("then_branch")?, c.attr("else_branch")?])?
    };
    Case | StatelessCase -> output: |c| choose(c, c.input(0), c.attr("branches")?)?;
    While | StatelessWhile -> output: |c| functional_loop(c)?;

    ToBool -> output: |c| truth(c.input(0))?;

    // The planner has built branches and loops of these, unless something inside one is fetched.
    Enter | RefEnter | Exit | RefExit | NextIteration | RefNextIteration | LoopCond -> output: |c| {
        c.value(0)
    };
    Switch | RefSwitch -> (output_false, output_true): |c| {
        let predicate = c.input(1);
        let is_true = predicate.known_value().unwrap_or(&predicate).scalar()?;
        if is_true { [Value::Dead, c.value(0)] } else { [c.value(0), Value::Dead] }
    };
    Merge | RefMerge -> (output, value_index): |c| {
        let live = (0..c.input_count()).find(|&index| !matches!(c.value(index), Value::Dead));
        [c.value(live.unwrap_or(0)), constant(live.unwrap_or(0) as i32).into()]
    };

    OptionalFromValue -> optional: |c| Value::Optional(c.take_values(0));
    OptionalNone -> optional: |_| Value::Optional(Vec::new());
    OptionalGetValue -> components: |c| match c.value(0) {
        Value::Optional(parts) if !parts.is_empty() => parts,
        other => return Err(other.instead_of("an optional that has a value")),
    };

    Assert -> (): |c| assert(c)?;
    CheckNumerics -> output: |c| {
        check_numerics(c.input(0), &c.attr::<String>("message")?.escape_debug().to_string())
    };
    EnsureShape -> output: |c| match c.attr::<Option<Shape>>("shape")? {
        Some(shape) => ensure_shape(c.input(0), shape),
        None => c.input(0),
    };
}

fn choose(c: &Call, selector: Tensor, arms: Vec<Callee>) -> Result<Vec<Value>> {
    let arguments = c.take_values(1);
    branch(selector, arms.len(), &|arm| c.interpreter.call(&arms[arm].0, arguments.clone()))
}

/// TensorFlow makes a loop variable of everything that the body uses. Those that the body returns
/// unchanged are not carried here, so that a constant stays a constant.
fn functional_loop(c: &Call) -> Result<Vec<Value>> {
    let (Callee(test), Callee(body)) = (c.attr("cond")?, c.attr("body")?);
    let (mut all, is_fixed) = (c.take_values(0), c.interpreter.passes_on(&body)?);
    let count = all.len();
    ensure!(
        is_fixed.len() == count,
        Damaged,
        "the loop's body does not take and give {count} values"
    );
    let carried = |all: &mut Vec<Value>| {
        let changing = all.iter_mut().zip(is_fixed).filter(|(_, is_fixed)| !**is_fixed);
        changing.map(|(value, _)| std::mem::replace(value, Value::Dead)).collect::<Vec<_>>()
    };
    let start = carried(&mut all);
    let whole = |state: Vec<Value>| {
        let mut state = state.into_iter();
        all.iter()
            .zip(is_fixed)
            .filter_map(
                |(value, &is_fixed)| if is_fixed { Some(value.clone()) } else { state.next() },
            )
            .collect()
    };
    let step = |state| Ok(carried(&mut c.interpreter.call(&body, whole(state))?));
    let goes_on = |state| c.interpreter.call(&test, whole(state));
    Ok(whole(repeat(start, [&goes_on, &step], c.interpreter.is_recurrent(&test, &body)?)?))
}

/// The strings among an assertion's data are its message.
fn assert(c: &Call) -> Result<()> {
    let is_text = |x: &Tensor| x.dtype() == DType::String && x.has_value();
    let (texts, shown): (Vec<_>, Vec<_>) = c.inputs_from(1).into_iter().partition(is_text);
    let texts = texts.iter().flat_map(|text| text.to_vec::<String>().unwrap_or_default());
    let words: Vec<_> = texts.map(|text| text.escape_debug().to_string()).collect();
    assert_showing(c.input(0), shown, &words.join(" "))
}
