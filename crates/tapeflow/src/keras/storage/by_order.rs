//! The layout of `.h5` files, which list each outermost layer's weights in order.

use tapeflow_formats::hdf5::{Text, join};

use super::contents::{Arrays, fitted};
use crate::engine::error::{ensure, error};
use crate::keras::unit::{Unit, distinct};
use crate::{Result, Tensor, Variable};

const MODEL: &str = "model_weights";
const OPTIMIZER: &str = "optimizer_weights";

/// The group that lists the layers, if the file has this layout.
pub(crate) fn root(arrays: &Arrays) -> Option<&'static str> {
    let lists_layers = |group: &&str| {
        ["layer_names", "layer_names0"].iter().any(|name| arrays.text(group, name).is_some())
    };
    [MODEL, ""].into_iter().find(lists_layers)
}

/// A list of names. A long one is cut into numbered attributes.
fn names(arrays: &Arrays, group: &str, list: &str) -> Vec<String> {
    let parts = || (0..).map_while(|index| arrays.text(group, &format!("{list}{index}"))).flatten();
    arrays.text(group, list).map_or_else(|| parts().cloned().collect(), <[_]>::to_vec)
}

fn values(arrays: &Arrays, group: &str) -> Result<Vec<(String, Tensor)>> {
    let value = |name: String| {
        let path = join(group, &name);
        let value = arrays.tensors.get(&path).cloned();
        value.map(|value| (path, value)).ok_or_else(|| error!(Damaged, "the file lacks {name:?}"))
    };
    names(arrays, group, "weight_names").into_iter().map(value).collect()
}

/// The stored weights of `layer`, with those that are trained first.
fn weights_of(layer: &Unit) -> Vec<Variable> {
    let all = layer.walk().into_iter().flat_map(|(_, unit)| &unit.weights);
    let mut stored = distinct(all.filter(|own| own.key.is_some()).map(|own| own.variable.clone()));
    stored.sort_by_key(|variable| !variable.trainable());
    stored
}

pub(crate) fn take_weights(
    model: &Unit,
    arrays: &Arrays,
    root: &str,
) -> Result<Vec<(Variable, Tensor)>> {
    let groups = names(arrays, root, "layer_names").into_iter();
    let mut stored =
        groups.map(|name| values(arrays, &join(root, &name))).collect::<Result<Vec<_>>>()?;
    stored.retain(|values| !values.is_empty());
    let mut layers: Vec<_> =
        model.parts.iter().map(|(_, layer)| (&layer.name, weights_of(layer))).collect();
    layers.retain(|(_, weights)| !weights.is_empty());
    let (count, found) = (layers.len(), stored.len());
    ensure!(
        count == found,
        Damaged,
        "the file has weights for {found} layers, and the model {count}"
    );

    let mut pairs = Vec::new();
    for ((name, weights), values) in layers.into_iter().zip(stored) {
        let (count, found) = (weights.len(), values.len());
        ensure!(
            count == found,
            Damaged,
            "the layer {name:?} has {count} weights, and the file {found}"
        );
        for (variable, (path, value)) in weights.iter().zip(values) {
            pairs.push(fitted(variable, &value, &path)?);
        }
    }
    Ok(pairs)
}

pub(crate) fn optimizer_values(arrays: &Arrays) -> Result<Vec<Tensor>> {
    Ok(values(arrays, OPTIMIZER)?.into_iter().map(|(_, value)| value).collect())
}

fn put_list(group: &str, values: Vec<Tensor>, arrays: &mut Arrays) {
    let names: Vec<_> = (0..values.len()).map(|index| format!("weight_{index}")).collect();
    arrays.tensors.extend(names.iter().map(|name| join(group, name)).zip(values));
    arrays.set(group, "weight_names", Text::List(names));
}

pub(crate) fn put(
    model: &Unit,
    optimizer: Vec<Tensor>,
    version: &str,
    arrays: &mut Arrays,
) -> Result<()> {
    for group in ["", MODEL] {
        arrays.set(group, "keras_version", Text::One(version.to_owned()));
        arrays.set(group, "backend", Text::One("tensorflow".to_owned()));
    }
    let names = model.parts.iter().map(|(_, layer)| layer.name.clone());
    arrays.set(MODEL, "layer_names", Text::List(names.collect()));
    for (_, layer) in &model.parts {
        put_list(&join(MODEL, &layer.name), Variable::snapshots(&weights_of(layer))?, arrays);
    }
    if !optimizer.is_empty() {
        put_list(OPTIMIZER, optimizer, arrays);
    }
    Ok(())
}
