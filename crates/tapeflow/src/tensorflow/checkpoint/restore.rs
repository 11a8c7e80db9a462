//! Restoring a graph of objects from a checkpoint.

use std::collections::{BTreeMap, BTreeSet};

use super::{CheckpointReader, OBJECT_GRAPH, ObjectGraph, paired, path_of, value_key};
use crate::Result;
use crate::engine::error::ensure;
use crate::files::{RestoreReport, VALUE_SUFFIX, assign, by_name};
use crate::neural::layers::ADAPTER_MARK;

/// Follows the same names through `graph` and through the checkpoint's objects. A checkpoint of
/// TensorFlow 1 has no objects, so its variables are found by name.
pub(super) fn from_checkpoint(
    graph: &ObjectGraph,
    reader: &CheckpointReader,
    is_strict: bool,
) -> Result<RestoreReport> {
    let mut keys: BTreeSet<_> = reader.keys().filter(|key| *key != OBJECT_GRAPH).collect();
    let read = |key: &str| reader.tensor(key);
    let Some(theirs) = reader.objects()? else {
        let plain = |path| path_of(path).collect::<Vec<_>>().join("/");
        let variables: Vec<_> =
            graph.variables().map(|(_, path, variable)| (plain(path), variable.clone())).collect();
        return by_name(&variables, keys, &read, is_strict)
            .map_err(|error| error.within(format_args!("{:?}", reader.prefix())));
    };
    let mut found = BTreeMap::new();
    for (node, other) in paired(&graph.nodes, &theirs) {
        match value_key(&theirs[other]) {
            Some(key) if graph.is_setting(node) => _ = keys.remove(key),
            Some(key) => {
                let first = *found.entry(node).or_insert(key);
                ensure!(
                    first == key,
                    InvalidArgument,
                    "one variable is tracked where the checkpoint has two, {first:?} and {key:?}"
                );
            }
            None => {}
        }
    }
    if is_strict {
        check_adapters(&keys, &found.values().copied().collect())?;
    }
    let matches = graph.variables().map(|(node, path, variable)| {
        (path.to_owned(), variable, found.get(&node).map(|&key| key.to_owned()))
    });
    assign(matches.collect(), keys, &read, is_strict)
}

/// Fails if a layer is restored without the adapter that it was saved with. It would compute as it
/// did before it was fine-tuned.
fn check_adapters(keys: &BTreeSet<&str>, restored: &BTreeSet<&str>) -> Result<()> {
    for key in keys.difference(restored) {
        let layer = key.strip_suffix(VALUE_SUFFIX).and_then(|path| path.strip_suffix(ADAPTER_MARK));
        ensure!(
            layer.is_none_or(|layer| !restored.iter().any(|other| other.starts_with(layer))),
            InvalidArgument,
            "the checkpoint has the adapter {key:?}, which the model lacks; call `enable_lora` \
             first, or `restore_partial` to leave it out"
        );
    }
    Ok(())
}
