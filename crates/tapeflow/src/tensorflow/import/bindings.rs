//! Which entry of a checkpoint each of a graph's variables is.

use std::collections::BTreeMap;
use std::sync::Arc;

use tapeflow_formats::proto::SaverDef;

use super::interpreter::perform;
use super::library::Library;
use super::network::Network;
use super::plan::Outcome;
use super::planner::Planner;
use super::stored::Stored;
use super::value::Value;
use crate::distribute::values_to_save;
use crate::engine::graph::trace::isolated;
use crate::files::Assignments;
use crate::{CheckpointReader, Result, Tensor, TensorSpec, Variable};

/// A variable, and the entry that it is saved in.
#[derive(Clone)]
pub(crate) struct Binding {
    pub(crate) variable: Variable,
    stored: Arc<Stored>,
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
                Ok(perform(unit, library, inputs)
                    .unwrap_or_else(|error| Outcome::All(Value::Failed(error))))
            })
        })?;
        let restored = library.resources.take_restored().into_iter();
        Ok(restored.map(|(variable, stored)| Self { variable, stored }).collect())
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
