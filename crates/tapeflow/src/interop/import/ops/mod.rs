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

use super::call::Call;
use super::list::List;
use super::value::Value;
use crate::{Result, Tensor};

pub(super) struct Entry {
    pub(super) op: &'static str,
    pub(super) outputs: &'static [&'static str],
    pub(super) lower: fn(&Call) -> Result<Vec<Value>>,
    /// Whether it changes a variable.
    pub(super) is_update: bool,
}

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
pub(in crate::interop) fn output_name(op: &str, index: usize) -> String {
    match entry(op).expect("every op that is exported can be imported").outputs {
        [list] => format!("{list}:{index}"),
        names => format!("{}:0", names[index]),
    }
}

/// What a lowering may give.
trait Outputs {
    fn into_values(self) -> Vec<Value>;
}

macro_rules! single_outputs {
    ($($type:ty),*) => {$(
        impl Outputs for $type {
            fn into_values(self) -> Vec<Value> {
                vec![self.into()]
            }
        }
    )*};
}

single_outputs!(Tensor, List, Value);

impl Outputs for () {
    fn into_values(self) -> Vec<Value> {
        Vec::new()
    }
}

impl<V: Into<Value>> Outputs for Vec<V> {
    fn into_values(self) -> Vec<Value> {
        self.into_iter().map(Into::into).collect()
    }
}

impl<V: Into<Value>, const N: usize> Outputs for [V; N] {
    fn into_values(self) -> Vec<Value> {
        self.into_iter().map(Into::into).collect()
    }
}

/// Defines a table; see the module's documentation.
macro_rules! table {
    (
        $name:ident $(, is_update: $is_update:literal)?;
        $($($op:ident)|+ -> $outputs:tt: |$call:pat_param| $lowering:expr;)*
    ) => {
        pub(super) static $name: &[super::Entry] = {
            const IS_UPDATE: bool = false $(|| $is_update)?;
            &[$($(super::Entry {
                op: stringify!($op),
                outputs: super::table!(@names $outputs),
                lower: |$call| Ok(super::Outputs::into_values($lowering)),
                is_update: IS_UPDATE,
            },)+)*]
        };
    };
    (@names ($($output:ident),*)) => { &[$(stringify!($output)),*] };
    (@names $output:ident) => { &[stringify!($output)] };
}

use table;
