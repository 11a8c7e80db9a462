//! Which graph of a model is loaded, and where its variables go.

use std::collections::BTreeSet;

use tapeflow_formats::proto::MetaGraphDef;

use crate::Result;
use crate::engine::error::error;

/// The tag of the graph that serves.
pub(super) const SERVE: &str = "serve";

/// The choices of [`SavedModel::load_with`](super::SavedModel::load_with).
#[derive(Debug, Clone, Default)]
pub struct LoadOptions {
    tags: Option<Vec<String>>,
    pub(super) follows_devices: bool,
}

impl LoadOptions {
    /// The tags of the graph to load, where the file has several. By default, `serve`.
    pub fn tags(self, tags: impl IntoIterator<Item: Into<String>>) -> Self {
        Self { tags: Some(tags.into_iter().map(Into::into).collect()), ..self }
    }

    /// Whether the variables of a model of TensorFlow 2 go to the devices that its file names,
    /// where this machine has them. The others, and by default all, go to the
    /// [`device`](crate::device) that the model is loaded on.
    pub fn variable_devices(self, follows_devices: bool) -> Self {
        Self { follows_devices, ..self }
    }

    pub(super) fn choose(&self, mut graphs: Vec<MetaGraphDef>) -> Result<MetaGraphDef> {
        let sorted = |tags: &[String]| tags.iter().cloned().collect::<BTreeSet<_>>();
        let all: Vec<_> = graphs
            .iter()
            .map(|graph| sorted(graph.info.as_ref().map_or(&[], |info| &info.tags)))
            .collect();
        let wanted = sorted(self.tags.as_deref().unwrap_or(&[SERVE.into()]));
        match all.iter().position(|tags| *tags == wanted || self.tags.is_none() && all.len() == 1) {
            Some(place) => Ok(graphs.swap_remove(place)),
            None if all.is_empty() => Err(error!(Damaged, "the model holds no graph")),
            None => {
                Err(error!(NotFound, "no graph has the tags {wanted:?}; the model has {all:?}"))
            }
        }
    }
}
