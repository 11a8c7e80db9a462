//! Which entry of a checkpoint each of a graph's variables is.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, PoisonError};

use tapeflow_formats::proto::SaverDef;

use super::library::Library;
use super::network::Network;
use super::plan::Outcome;
use super::planner::Planner;
use super::value::Value;
use crate::checkpoint::Assignments;
use crate::distribute::values_to_save;
use crate::error::error;
use crate::graph::trace::isolated;
use crate::{CheckpointReader, Result, SliceItem, Tensor, TensorSpec, Variable};

/// An entry of a checkpoint, or a part of one.
pub(crate) struct Stored {
    key: String,
    /// The shape of the whole, and the range of each axis that the part has.
    part: Option<(Vec<usize>, Vec<Range<usize>>)>,
}

impl Stored {
    /// `part` is empty, or is like `4 2 0,2:-`: the whole shape, and a start and a length or a dash
    /// for each axis.
    pub(super) fn new(key: String, part: &str) -> Result<Self> {
        let parse = || {
            let (dims, extents) = part.rsplit_once(' ')?;
            let dims: Vec<usize> =
                dims.split(' ').map(|size| size.parse().ok()).collect::<Option<_>>()?;
            let range = |(extent, &size): (&str, &usize)| match extent.split_once(',') {
                None => (extent == "-").then_some(0..size),
                Some((start, len)) => {
                    let start: usize = start.parse().ok()?;
                    Some(start..start.checked_add(len.parse().ok()?).filter(|&end| end <= size)?)
                }
            };
            let ranges = extents.split(':').zip(&dims).map(range).collect::<Option<_>>()?;
            Some((dims, ranges))
        };
        let malformed = || error!(Damaged, "{part:?} does not describe a slice");
        Ok(Self {
            key,
            part: (!part.is_empty()).then(|| parse().ok_or_else(malformed)).transpose()?,
        })
    }

    fn slice(&self) -> Option<Vec<SliceItem>> {
        self.part.as_ref().map(|(_, ranges)| ranges.iter().cloned().map(SliceItem::from).collect())
    }
}

#[derive(Clone)]
pub(crate) struct Binding {
    pub(crate) variable: Variable,
    pub(super) stored: Arc<Stored>,
}

impl Binding {
    pub(crate) fn new(variable: Variable, key: String) -> Self {
        Self { variable, stored: Arc::new(Stored { key, part: None }) }
    }

    pub(crate) fn key(&self) -> &str {
        &self.stored.key
    }

    /// Whether the variable is the whole of its entry.
    pub(crate) fn is_whole(&self) -> bool {
        self.stored.part.is_none()
    }

    /// What a graph's saver restores. Its restore op is run with entries in place of their values,
    /// so it opens no file, and what it does with anything but variables is passed over.
    pub(crate) fn of_saver(
        library: &Arc<Library>,
        network: &Network,
        saver: &SaverDef,
    ) -> Result<Vec<Self>> {
        let (path, restore) =
            (network.port(&saver.filename_tensor_name)?, network.port(&saver.restore_op_name)?);
        let plan = Planner::plan(network, &[path], &[restore.done()])?;
        isolated(|| {
            plan.walk(vec![crate::constant("").into()], &mut |unit, inputs| {
                Ok(unit
                    .perform(library, inputs)
                    .unwrap_or_else(|error| Outcome::All(Value::Failed(error))))
            })
        })?;
        Ok(std::mem::take(&mut library.bindings.lock().unwrap_or_else(PoisonError::into_inner)))
    }

    /// Gives each variable its value from `reader`, or changes none.
    pub(crate) fn restore(bindings: &[Self], reader: &CheckpointReader) -> Result<()> {
        let (mut assignments, mut wholes) = (Assignments::default(), BTreeMap::new());
        for Self { variable, stored } in bindings {
            if !wholes.contains_key(&stored.key) {
                let fallback = (!reader.contains(&stored.key)).then(|| variable.fallback());
                let whole = fallback.flatten().map_or_else(|| reader.tensor(&stored.key), Ok)?;
                wholes.insert(&stored.key, whole);
            }
            let whole = &wholes[&stored.key];
            let value =
                stored.slice().map_or(whole.clone(), |slice| isolated(|| whole.slice(slice)));
            assignments.add(variable, value, &stored.key)?;
        }
        assignments.commit()
    }

    /// Puts each variable's value among `entries`.
    pub(crate) fn gather(bindings: &[Self], entries: &mut BTreeMap<String, Tensor>) -> Result<()> {
        let variables: Vec<_> = bindings.iter().map(|binding| &binding.variable).collect();
        for (Self { stored, .. }, mut value) in bindings.iter().zip(values_to_save(&variables)?) {
            if let Some(((dims, _), slice)) = stored.part.as_ref().zip(stored.slice()) {
                let spec = TensorSpec::new(value.dtype(), dims);
                spec.shape.check_limits()?;
                let whole =
                    entries.remove(&stored.key).map_or_else(|| Tensor::zeroed(&spec), Ok)?;
                value = isolated(|| whole.with_slice(slice, value));
            }
            entries.insert(stored.key.clone(), value);
        }
        Ok(())
    }
}
