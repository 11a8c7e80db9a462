//! Which entries of a checkpoint a mutable table is.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::Table;
use crate::engine::graph::trace::isolated;
use crate::{CheckpointReader, Result, Tensor, Variable};

/// A table, and the checkpoint's keys for its keys and for its values.
#[derive(Clone)]
pub(crate) struct TableBinding {
    table: Arc<Table>,
    entries: [String; 2],
}

impl TableBinding {
    /// It is `None` for a fixed table, which no checkpoint changes.
    pub(crate) fn new(table: &Arc<Table>, entries: [String; 2]) -> Option<Self> {
        table.mutable().is_ok().then(|| Self { table: table.clone(), entries })
    }

    /// The variables that hold the table, by names below its own.
    pub(crate) fn variables(&self) -> impl Iterator<Item = (String, Variable)> {
        let name = self.entries[0].trim_end_matches("-keys").replace("/.ATTRIBUTES", "");
        let parts = self.table.mutable().into_iter().flat_map(|table| table.variables());
        parts.map(move |(part, variable)| (format!("{name}/{part}"), variable))
    }

    pub(crate) fn restore(&self, reader: &CheckpointReader) -> Result<()> {
        let [keys, values] = self.entries.each_ref().map(|key| reader.tensor(key));
        isolated(|| self.table.fill(keys?, values?))
            .map_err(|error| error.within(format_args!("the table {:?}", self.entries[0])))
    }

    /// Puts the table's contents among `entries`.
    pub(crate) fn gather(&self, entries: &mut BTreeMap<String, Tensor>) -> Result<()> {
        let contents = isolated(|| self.table.export())?;
        entries.extend(self.entries.iter().cloned().zip(contents));
        Ok(())
    }
}
