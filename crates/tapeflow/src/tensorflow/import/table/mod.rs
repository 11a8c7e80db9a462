//! A model's lookup tables.

mod binding;
mod buckets;
mod mutable;

use std::sync::{Arc, OnceLock};

pub(crate) use binding::TableBinding;
pub(super) use buckets::Buckets;
pub(super) use mutable::Mutable;

use crate::engine::error::error;
use crate::engine::ops::lookup::Entries;
use crate::{DType, Result, Tensor, constant};

pub(crate) struct Table {
    pub(super) key_dtype: DType,
    pub(super) value_dtype: DType,
    pub(super) kind: Kind,
}

pub(super) enum Kind {
    /// The model fills it once, as it is loaded.
    Fixed(OnceLock<Entries>),
    Mutable(Arc<Mutable>),
}

impl Table {
    /// Gives the table these entries and no others. As in TensorFlow, a fixed one that is full
    /// already stays as it is.
    pub(super) fn fill(&self, keys: Tensor, values: Tensor) -> Result<()> {
        self.key_dtype.same_as(keys.dtype()).and(self.value_dtype.same_as(values.dtype()))?;
        match &self.kind {
            Kind::Fixed(entries) if entries.get().is_some() => Ok(()),
            Kind::Fixed(entries) => Entries::new(keys, values).map(|new| drop(entries.set(new))),
            Kind::Mutable(table) => table.import(keys, values),
        }
    }

    pub(super) fn mutable(&self) -> Result<&Arc<Mutable>> {
        match &self.kind {
            Kind::Mutable(table) => Ok(table),
            Kind::Fixed(_) => Err(error!(InvalidArgument, "this table cannot be changed")),
        }
    }

    pub(super) fn size(&self) -> Result<Tensor> {
        match &self.kind {
            Kind::Fixed(entries) => Ok(constant(filled(entries)?.len())),
            Kind::Mutable(table) => table.size(),
        }
    }

    pub(super) fn find(&self, keys: Tensor, default: Tensor) -> Result<Tensor> {
        match &self.kind {
            Kind::Fixed(entries) => filled(entries)?.find(keys, default),
            Kind::Mutable(table) => table.find(keys, default),
        }
    }

    /// The keys and the values.
    pub(super) fn export(&self) -> Result<[Tensor; 2]> {
        match &self.kind {
            Kind::Fixed(entries) => Ok(filled(entries)?.keys_and_values()),
            Kind::Mutable(table) => table.export(),
        }
    }
}

fn filled(entries: &OnceLock<Entries>) -> Result<&Entries> {
    entries.get().ok_or_else(|| error!(Uninitialized, "a table is used before it is initialized"))
}
