//! The layout of `.keras` and `.weights.h5`, in which a weight's path follows the layers'
//! attributes.

use std::collections::{BTreeMap, HashMap};

use tapeflow_formats::hdf5::Text;

use super::contents::{Arrays, fitted};
use crate::engine::error::{bail, error};
use crate::keras::unit::Unit;
use crate::{Result, Tensor, Variable};

pub(crate) const OPTIMIZER: &str = "optimizer/";

/// One spelling of a path that releases of Keras spell in several ways.
fn canonical(path: &str) -> String {
    let part = |part| match part {
        "_layer_checkpoint_dependencies" => "layers",
        _ => str::trim_start_matches(part, '_'),
    };
    path.split(['/', '\\']).map(part).collect::<Vec<_>>().join("/")
}

/// The paths of `tensors`, by their one spelling.
pub(crate) fn spellings(tensors: &BTreeMap<String, Tensor>) -> HashMap<String, String> {
    tensors.keys().map(|path| (canonical(path), path.clone())).collect()
}

/// Takes the weights of `model` out of `tensors`. It is an error if one is missing, or if a layer
/// has more there than here.
pub(crate) fn take_weights(
    model: &Unit,
    tensors: &mut BTreeMap<String, Tensor>,
) -> Result<Vec<(Variable, Tensor)>> {
    let paths = spellings(tensors);
    let mut values = Vec::new();
    for (folder, unit) in model.walk() {
        for weight in &unit.weights {
            let Some(key) = &weight.key else { continue };
            let path = format!("{folder}vars/{key}");
            let value = paths.get(&canonical(&path)).and_then(|own| tensors.remove(own));
            let name = weight.variable.name();
            let value = value.ok_or_else(|| {
                error!(Damaged, "the file lacks the weight {name:?}, at {path:?}")
            })?;
            values.push(fitted(&weight.variable, &value, &path)?);
        }
    }
    // A `Discretization` may keep what it has adapted to, which only `adapt` reads.
    let is_spare =
        |path: &&String| canonical(path).starts_with("layers/") && !path.contains("discretization");
    if let Some(path) = tensors.keys().find(is_spare) {
        bail!(Damaged, "the model has no weight for {path:?}");
    }
    Ok(values)
}

/// Takes the optimizer's variables out of `tensors`, in order.
pub(crate) fn optimizer_values(tensors: &BTreeMap<String, Tensor>) -> Vec<Tensor> {
    (0..).map_while(|index| tensors.get(&format!("{OPTIMIZER}vars/{index}")).cloned()).collect()
}

/// Adds the weights of `model` to `arrays`.
pub(crate) fn put_weights(
    model: &Unit,
    spellings: &HashMap<String, String>,
    arrays: &mut Arrays,
) -> Result<()> {
    let (mut paths, mut variables) = (Vec::new(), Vec::new());
    for (folder, unit) in model.walk() {
        arrays.set(&format!("{folder}vars"), "name", Text::One(unit.name.clone()));
        for weight in &unit.weights {
            paths.extend(weight.key.iter().map(|key| format!("{folder}vars/{key}")));
            variables.extend(weight.key.as_ref().map(|_| weight.variable.clone()));
        }
    }
    let spelled =
        |path: String| spellings.get(&canonical(&path)).map_or(path, |own| own.replace('\\', "/"));
    arrays.tensors.extend(paths.into_iter().map(spelled).zip(Variable::snapshots(&variables)?));
    Ok(())
}

/// Adds the `values` of the optimizer at `folder`.
pub(crate) fn put_optimizer(folder: &str, values: &[Tensor], arrays: &mut Arrays) {
    let numbered = values.iter().enumerate();
    arrays
        .tensors
        .extend(numbered.map(|(index, value)| (format!("{folder}vars/{index}"), value.clone())));
}
