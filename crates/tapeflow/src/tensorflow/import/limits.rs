//! Limits that keep a small file from overflowing the stack, or from making a huge trace.

use super::library::Library;
use super::plan::Plan;
use super::scopes::MAX_DEPTH;
use crate::Result;
use crate::engine::context;
use crate::engine::error::ensure;

/// The most nodes that a graph may have once each call is replaced by its function.
const MAX_NODES: usize = 1 << 20;

fn check_depth(depth: usize) -> Result<()> {
    ensure!(
        depth <= MAX_DEPTH,
        TooLarge,
        "calls, branches and loops nest at most {MAX_DEPTH} deep"
    );
    Ok(())
}

/// Runs `body`, which runs `plan` inside whatever plans are running.
pub(super) fn enter<R>(
    plan: &Plan,
    library: &Library,
    body: impl FnOnce() -> Result<R>,
) -> Result<R> {
    let depth = context::flag(|flags| &flags.import_depth) + 1;
    check_depth(depth)?;
    expanded_size(plan, library, &mut Vec::new())?;
    context::with_flag(|flags| &flags.import_depth, depth, body)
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
        size <= MAX_NODES,
        TooLarge,
        "with its calls expanded, the graph is past {MAX_NODES} nodes"
    );
    Ok(*plan.expanded_size.get_or_init(|| size))
}
