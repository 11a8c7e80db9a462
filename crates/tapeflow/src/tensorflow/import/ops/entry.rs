//! A row of a table, and the macro that writes a table.

use tapeflow_formats::proto::{Attr, AttrKind};

use super::super::call::Call;
use super::super::list::List;
use super::super::value::Value;
use crate::{Result, Tensor};

pub(in crate::tensorflow::import) struct Entry {
    pub(in crate::tensorflow::import) op: &'static str,
    /// The name of each output and, for a list, the attribute that gives its length.
    pub(super) outputs: &'static [(&'static str, &'static str)],
    pub(in crate::tensorflow::import) lower: fn(&Call) -> Result<Vec<Value>>,
    /// Whether it changes a variable.
    pub(in crate::tensorflow::import) is_update: bool,
}

impl Entry {
    /// Each name of an output, with the place among all outputs of the first that has it.
    pub(in crate::tensorflow::import) fn output_starts(
        &self,
        attrs: &[Attr],
    ) -> impl Iterator<Item = (&'static str, usize)> {
        self.outputs.iter().scan(0usize, |start, &(name, counter)| {
            let attr = attrs.iter().rfind(|attr| attr.name == counter);
            let len = match attr.and_then(|attr| attr.value.as_ref()?.kind.as_ref()) {
                _ if counter.is_empty() => 1,
                Some(&AttrKind::Int(count)) => count as u16 as usize,
                Some(AttrKind::List(list)) => list.dtypes.len(),
                _ => 0,
            };
            Some((name, std::mem::replace(start, *start + len)))
        })
    }
}

/// What a lowering may give.
pub(super) trait Outputs {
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

/// Defines a table. The documentation of `ops` shows a row.
macro_rules! table {
    (
        $name:ident $(, is_update: $is_update:literal)?;
        $($($op:ident)|+ -> $outputs:tt: |$call:pat_param| $lowering:expr;)*
    ) => {
        pub(super) static $name: &[super::entry::Entry] = {
            const IS_UPDATE: bool = false $(|| $is_update)?;
            &[$($(super::entry::Entry {
                op: stringify!($op),
                outputs: table!(@names $outputs),
                lower: |$call| Ok(super::entry::Outputs::into_values($lowering)),
                is_update: IS_UPDATE,
            },)+)*]
        };
    };
    (@names ($($output:ident $([$counter:ident])?),* $(,)?)) => {
        &[$((stringify!($output), stringify!($($counter)?))),*]
    };
    (@names $output:ident) => { &[(stringify!($output), "")] };
}

pub(super) use table;
