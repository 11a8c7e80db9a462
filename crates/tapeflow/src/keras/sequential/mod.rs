//! A `Sequential` of tapeflow's layers, as a model of Keras.

mod closures;
mod description;

use serde_json::{Value, json};

use super::config::version::Version;
use super::model::{Description, Model, Remnants};
use super::unit::dims;
use crate::engine::error::ensure;
use crate::engine::op::try_compose;
use crate::layers::Sequential;
use crate::{Result, reshape};
use description::{sequential, serialized, weights};

impl Model {
    /// A copy of `model`, to be [saved](Self::save) for Keras. It is not compiled.
    ///
    /// Its layers must be built-in ones, and its functions the activations of [`nn`](crate::nn).
    /// Anything else is an error that names the layer.
    pub fn from_sequential(model: &Sequential) -> Result<Self> {
        try_compose("FromSequential", [], |[]| Self::of_sequential(model, "sequential"))
    }

    pub(super) fn of_sequential(model: &Sequential, name: &str) -> Result<Self> {
        let (document, version) = (serialized(sequential(model)?, name), Version::OF_OUR_LAYERS);
        let metadata = json!({"keras_version": version.to_string()});
        let description = Description {
            document,
            version,
            compiled: Value::Null,
            metadata,
            remnants: Remnants::default(),
        };
        let copy = Self::assembled(description, [])?;
        let (theirs, ours) = (weights(&copy), weights(model));
        ensure!(
            theirs.len() == ours.len(),
            Unsupported,
            "some layers share a weight, which Keras cannot save"
        );
        for (theirs, ours) in theirs.iter().zip(&ours) {
            theirs.assign(reshape(ours, dims(theirs)))?;
            if ours.is_frozen() || ours.is_in_frozen_module() {
                theirs.set_frozen(true);
            }
        }
        Ok(copy)
    }
}
