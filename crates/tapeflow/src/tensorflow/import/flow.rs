//! Branches and loops over TensorFlow's values. When the condition's value is known, they run as
//! Rust's own `if` and `while`. Otherwise they are added to the trace.

use std::cell::{Cell, RefCell};

use super::carry::Forms;
use super::value::Value;
use crate::engine::context::check_deadline;
use crate::engine::control::{self, Control};
use crate::engine::error::{ensure, error};
use crate::engine::graph::trace::{self, Trace};
use crate::{DType, Result, Tensor, cond, not_equal, switch_case, while_loop};

type Part<'a> = &'a dyn Fn(Vec<Value>) -> Result<Vec<Value>>;

/// Whether `x` counts as true: a scalar if it is not zero, and anything else if it is not empty.
pub(super) fn truth(x: Tensor) -> Result<Tensor> {
    Ok(match x.rank()? {
        0 if x.dtype() == DType::Bool => x,
        0 => not_equal(&x, crate::zeros([], x.dtype())),
        _ => not_equal(crate::size(x), 0),
    })
}

/// Runs the one of `count` arms that `selector` names. True is the first.
pub(super) fn branch(
    selector: Tensor,
    count: usize,
    arm: &dyn Fn(usize) -> Result<Vec<Value>>,
) -> Result<Vec<Value>> {
    let is_selector =
        selector.dtype().is_integer() && count > 0 || selector.dtype() == DType::Bool && count == 2;
    ensure!(
        selector.rank()? == 0 && is_selector,
        InvalidArgument,
        "{} does not choose among {count} branches",
        selector.spec()?
    );
    if let Some(known) = selector.known_value() {
        return arm(control::choose(known, count)?);
    }
    settled(None, |seen| {
        let packed = |index| move || seen.pack(arm(index)?);
        if selector.dtype() == DType::Bool {
            return cond(&selector, packed(0), packed(1));
        }
        let arms: Vec<_> = (0..count).map(packed).collect();
        switch_case(&selector, &arms.iter().map(|arm| arm as _).collect::<Vec<_>>())
    })
}

/// Replaces `state` with `body(state)` for as long as `test` holds of it.
///
/// A trace unrolls the loop of a recurrent layer, while it knows the condition.
/// Each thread can then take its own sequences through all the steps.
pub(super) fn repeat(
    mut state: Vec<Value>,
    [test, body]: [Part; 2],
    is_recurrent: bool,
) -> Result<Vec<Value>> {
    let goes_on = |state| {
        truth(
            test(state)?
                .first()
                .ok_or_else(|| error!(Damaged, "a loop's condition gives nothing"))?
                .tensor(),
        )
    };
    let mut seen_nodes = trace::current().map_or(0, |trace| trace.contents().nodes.len());
    let mut iteration = 0;
    while trace::current().is_none_or(|trace| is_recurrent && may_unroll(&trace, &mut seen_nodes)) {
        let decision = goes_on(state.clone())?;
        decision.check()?;
        let Some(known) = decision.known_value() else { break };
        if !known.scalar::<bool>()? {
            return Ok(state);
        }
        check_deadline()?;
        state = body(state).map_err(|error| error.in_iteration(iteration))?;
        iteration += 1;
    }
    settled(Some(&state), |seen| {
        let start = seen.forms.borrow().pack(&state)?;
        let unpacked = |tensors: Vec<Tensor>| seen.forms.borrow().unpack(tensors);
        while_loop(
            start,
            |tensors| goes_on(unpacked(tensors.clone())),
            |tensors| seen.pack(body(unpacked(tensors))?),
        )
    })
}

/// Whether one more step should be added to `trace`, where the last began at node number `seen`.
fn may_unroll(trace: &Trace, seen: &mut usize) -> bool {
    /// A trace of more nodes would take too long to compile, so the rest of the loop stays one.
    const MAX_NODES: usize = 1 << 16;
    let nodes = &trace.contents().nodes;
    let step = &nodes[std::mem::replace(seen, nodes.len())..];
    // A branch or a loop holds any number of nodes, and no chunk could be taken through it.
    nodes.len() < MAX_NODES && step.iter().all(|node| node.op.downcast::<Control>().is_none())
}

/// The forms of what a branch or a loop gives, as far as they have been seen.
struct Seen {
    forms: RefCell<Forms>,
    has_widened: Cell<bool>,
}

impl Seen {
    /// The tensors of `values`. If they do not fit the forms, those are widened, and the tracing is
    /// broken off.
    fn pack(&self, values: Vec<Value>) -> Result<Vec<Tensor>> {
        self.has_widened.set(self.forms.borrow_mut().widen(&values)?);
        ensure!(!self.has_widened.get(), InvalidArgument, "the forms have changed");
        self.forms.borrow().pack(&values)
    }
}

/// Calls `trace` until the forms stop changing. That ends, since each form can widen only a few
/// times.
fn settled(
    first: Option<&[Value]>,
    trace: impl Fn(&Seen) -> Result<Vec<Tensor>>,
) -> Result<Vec<Value>> {
    let mut forms = Forms::default();
    first.map(|values| forms.widen(values)).transpose()?;
    let seen = Seen { forms: RefCell::new(forms), has_widened: Cell::new(false) };
    loop {
        let traced = trace(&seen);
        if !seen.has_widened.replace(false) {
            return Ok(seen.forms.borrow().unpack(traced?));
        }
    }
}
