//! The boundaries of Keras 2's `Discretization`.

use serde_json::Value;

use crate::keras::config::json::class_of;
use crate::keras::config::topology::{is_input, is_operation, listed_layers, stored_names};

/// Gives each `Discretization` in `model` the boundaries that it has adapted to. Keras 2 stores
/// only a summary of the values, which `stored` finds by its path.
pub(crate) fn add_boundaries(
    model: &mut Value,
    folder: &str,
    stored: &dyn Fn(&str) -> Option<Vec<f32>>,
) {
    let mut names = stored_names(listed_layers(model)).into_iter();
    let is_chain = class_of(model) == "Sequential";
    let layers =
        model.pointer_mut("/config/layers").and_then(Value::as_array_mut).into_iter().flatten();
    for layer in layers.filter(|layer| !(is_operation(layer) || is_chain && is_input(layer))) {
        let folder = format!("{folder}layers/{}/", names.next().unwrap_or_default());
        add_boundaries(layer, &folder, stored);
        let bins =
            layer["config"]["num_bins"].as_u64().filter(|_| class_of(layer) == "Discretization");
        if let Some((bins, summary)) = bins.zip(stored(&format!("{folder}vars/0"))) {
            let options = &mut layer["config"];
            (options["bin_boundaries"], options["num_bins"]) =
                (quantiles(&summary, bins).into(), Value::Null);
        }
    }
}

/// The boundaries of equally full `bins`. A `summary` is some values in order, and then their
/// weights.
fn quantiles(summary: &[f32], bins: u64) -> Vec<f32> {
    let (values, weights) = summary.split_at(summary.len() / 2);
    if (values.len() as u64) < bins {
        return values[..values.len().saturating_sub(1)].to_vec();
    }
    let totals = weights.iter().scan(0.0, |total, weight| {
        *total += weight;
        Some(*total)
    });
    let totals: Vec<f32> = totals.take(values.len()).collect();
    let shares: Vec<_> =
        totals.iter().map(|total| f64::from(total / totals[totals.len() - 1])).collect();
    let at = |share: f64| match shares.partition_point(|&own| own <= share) {
        0 => values[0],
        next if next == values.len() => values[next - 1],
        next => {
            let along = (share - shares[next - 1]) / (shares[next] - shares[next - 1]);
            (f64::from(values[next - 1]) + along * f64::from(values[next] - values[next - 1]))
                as f32
        }
    };
    (1..bins).map(|bin| at(bin as f64 / bins as f64)).collect()
}
