//! The import tables: each of TensorFlow's ops, with the names of its outputs and its lowering.
//!
//! ```text
//! MatMul -> product: |c| matmul_with(c.input(0), c.input(1), ..);
//! ```
//!
//! Several ops may share a row. A lowering gives a tensor or another value, an array or a vector of
//! those, or `()`. TensorFlow leaves out the attributes that have their defaults, so a lowering
//! names each default where it reads the attribute.

mod control;
mod entry;
mod indexing;
mod linalg;
mod lists;
mod math;
mod nn;
mod order;
mod random;
mod shapes;
mod state;

use std::collections::BTreeMap;
use std::sync::LazyLock;

pub(super) use entry::Entry;

static ENTRIES: LazyLock<BTreeMap<&str, &Entry>> = LazyLock::new(|| {
    let tables = [
        control::OPS,
        indexing::OPS,
        linalg::OPS,
        lists::OPS,
        math::OPS,
        nn::OPS,
        order::OPS,
        random::OPS,
        shapes::OPS,
        state::OPS,
        state::UPDATES,
    ];
    tables.into_iter().flatten().map(|entry| (entry.op, entry)).collect()
});

pub(super) fn entry(op: &str) -> Option<&'static Entry> {
    ENTRIES.get(op).copied()
}

/// The names of the ops of TensorFlow that can be imported, in alphabetical order.
pub fn supported_ops() -> impl Iterator<Item = &'static str> {
    ENTRIES.keys().copied()
}

/// How a function names output number `index` of `op`. An op has single outputs, or one list.
pub(crate) fn output_name(op: &str, index: usize) -> String {
    match entry(op).expect("every op that is exported can be imported").outputs {
        [list] => format!("{list}:{index}"),
        names => format!("{}:0", names[index]),
    }
}
