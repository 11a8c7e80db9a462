//! The state that the nodes of one file share.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

use tapeflow_formats::files::Bounds;
use tapeflow_formats::proto::{AttrKind, NodeDef};

use super::stored::Stored;
use super::table::TableBinding;
use super::value::Value;
use crate::{Result, Variable};

/// The shared name by which TensorFlow says that a resource is shared with nothing.
const ANONYMOUS: &[u8] = b"cd2c89b7-88b7-44c8-ad83-06c2a9158347";

#[derive(Default)]
pub(crate) struct Resources {
    /// The variables and tables, by their shared names.
    by_name: Mutex<HashMap<Vec<u8>, Value>>,
    /// Each variable that a restore op has assigned, with the entry that it was given.
    restored: Mutex<Vec<(Variable, Arc<Stored>)>>,
    /// Each mutable table that a restore op has filled.
    restored_tables: Mutex<Vec<TableBinding>>,
    /// The only files that an op may read.
    pub(super) bounds: Option<Bounds>,
}

impl Resources {
    pub(super) fn new(bounds: Option<Bounds>) -> Self {
        Self { bounds, ..Self::default() }
    }

    /// The variable or the table that `node` stands for, which `make` makes on first use.
    pub(super) fn of_node(
        &self,
        node: &NodeDef,
        make: impl FnOnce() -> Result<Value>,
    ) -> Result<Value> {
        let key = match node.attr("shared_name") {
            Some(AttrKind::Text(name)) if !name.is_empty() && !name.starts_with(ANONYMOUS) => {
                name.to_vec()
            }
            _ => node.name.clone().into_bytes(),
        };
        let mut resources = self.by_name.lock().unwrap_or_else(PoisonError::into_inner);
        if !resources.contains_key(&key) {
            resources.insert(key.clone(), make()?);
        }
        Ok(resources[&key].clone())
    }

    /// Forgets the tables that have been made, so that the next of any name is a new one.
    pub(crate) fn forget(&self) {
        self.by_name.lock().unwrap_or_else(PoisonError::into_inner).clear();
    }

    pub(super) fn note_restored(&self, variable: Variable, stored: Arc<Stored>) {
        self.restored.lock().unwrap_or_else(PoisonError::into_inner).push((variable, stored));
    }

    pub(super) fn note_restored_table(&self, binding: TableBinding) {
        self.restored_tables.lock().unwrap_or_else(PoisonError::into_inner).push(binding);
    }

    /// The tables that the saver restores, once [`Binding::of_saver`](super::Binding) has run.
    pub(crate) fn restored_tables(&self) -> Vec<TableBinding> {
        self.restored_tables.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    pub(super) fn take_restored(&self) -> Vec<(Variable, Arc<Stored>)> {
        std::mem::take(&mut self.restored.lock().unwrap_or_else(PoisonError::into_inner))
    }
}
