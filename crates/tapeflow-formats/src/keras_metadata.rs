//! What Keras 2 says of a SavedModel's layers that its graphs do not hold.

use serde_json::Value;

use crate::Result;
use crate::error::error;
use crate::proto::{KerasMetadata, KerasObject, Message};

/// A layer, or the cell of a recurrent one.
#[derive(Debug, Clone, PartialEq)]
pub struct Layer {
    /// Its place in the graph of objects.
    pub node: usize,
    /// Each constraint after the word for its weight, such as `kernel` or `recurrent`.
    pub constraints: Vec<(String, Constraint)>,
    /// Whether it tells later layers, and the loss, which steps are padding.
    pub makes_mask: bool,
}

/// What `fit` does to a weight after each step.
#[derive(Debug, Clone, PartialEq)]
pub enum Constraint {
    /// Negative elements become 0.
    NonNegative,
    /// The norm is moved towards a range.
    Norm {
        /// `None` for all.
        axes: Option<Vec<i64>>,
        /// The least and the greatest norm.
        range: [f64; 2],
        /// The share of the way that one step goes.
        rate: f64,
    },
    /// One that is Python code, by its name.
    Other(String),
}

/// Reads the layers from the bytes of `keras_metadata.pb`.
pub fn layers(bytes: &[u8]) -> Result<Vec<Layer>> {
    let objects = KerasMetadata::decode(bytes)?.objects;
    objects.iter().filter(|object| object.kind == "_tf_keras_layer").map(layer).collect()
}

fn layer(object: &KerasObject) -> Result<Layer> {
    // Python writes these two numbers, which JSON lacks.
    let json = object.json.replace("NaN", "null").replace("Infinity", "1e308");
    let layer: Value = serde_json::from_str(&json)
        .map_err(|error| error!(Damaged, "a layer's description is wrong: {error}"))?;
    let constraint = |(key, value): (&String, &Value)| {
        let weight = key.strip_suffix("_constraint")?;
        let name = value["class_name"].as_str().or(value.as_str())?;
        let known = Constraint::built_in(name, &value["config"]);
        Some((weight.to_owned(), known.unwrap_or(Constraint::Other(name.to_owned()))))
    };
    let config = &layer["config"];
    Ok(Layer {
        node: object.node as usize,
        constraints: config.as_object().into_iter().flatten().filter_map(constraint).collect(),
        makes_mask: layer["class_name"] == "Masking" || config["mask_zero"] == true,
    })
}

impl Constraint {
    fn built_in(class: &str, config: &Value) -> Option<Self> {
        let number = |key: &str| config[key].as_f64();
        let (range, rate) = match class {
            "NonNeg" => return Some(Self::NonNegative),
            "UnitNorm" => ([1.0, 1.0], 1.0),
            "MaxNorm" => ([0.0, number("max_value")?], 1.0),
            "MinMaxNorm" => ([number("min_value")?, number("max_value")?], number("rate")?),
            _ => return None,
        };
        // A tuple is an object that has its items.
        let axis = config.get("axis")?;
        let axes = match axis.get("items").unwrap_or(axis) {
            Value::Null => None,
            Value::Array(axes) => Some(axes.iter().map(Value::as_i64).collect::<Option<_>>()?),
            axis => Some(vec![axis.as_i64()?]),
        };
        Some(Self::Norm { axes, range, rate })
    }
}
