//! What keeps a small file from asking for a stack or a trace without end.

use std::cell::Cell;

use super::library::Library;
use super::plan::Plan;
use crate::error::ensure;
use crate::{Result, scoped};

/// How deep calls, branches and loops may nest.
pub(super) const DEEPEST: usize = 64;
/// The most nodes that a graph may have once each call is replaced by its function.
const MOST_NODES: usize = 1 << 20;

thread_local! {
    static DEPTH: Cell<usize> = const { Cell::new(0) };
}

fn check_depth(depth: usize) -> Result<()> {
    ensure!(depth <= DEEPEST, TooLarge, "calls, branches and loops nest at most {DEEPEST} deep");
    Ok(())
}

/// Runs `body`, which runs `plan` inside whatever plans are running.
pub(super) fn enter<R>(
    plan: &Plan,
    library: &Library,
    body: impl FnOnce() -> Result<R>,
) -> Result<R> {
    let depth = DEPTH.get() + 1;
    check_depth(depth)?;
    expanded_size(plan, library, &mut Vec::new())?;
    scoped::with(&DEPTH, depth, body)
}

fn expanded_size<'a>(
    plan: &'a Plan,
    library: &'a Library,
    callers: &mut Vec<&'a str>,
) -> Result<usize> {
    if let Some(&size) = plan.expanded_size.get() {
        return Ok(size);
    }
    check_depth(callers.len())?;
    let vertices = plan.vertices();
    let mut size = vertices.len();
    for callee in vertices.into_iter().flat_map(|vertex| vertex.callees()) {
        ensure!(!callers.contains(&callee), Unsupported, "the function {callee:?} calls itself");
        callers.push(callee);
        size =
            size.saturating_add(expanded_size(&library.function(callee)?.plan, library, callers)?);
        callers.pop();
    }
    ensure!(
        size <= MOST_NODES,
        TooLarge,
        "with its calls expanded, the graph is past {MOST_NODES} nodes"
    );
    Ok(*plan.expanded_size.get_or_init(|| size))
}
