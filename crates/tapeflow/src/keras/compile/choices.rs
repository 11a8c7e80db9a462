//! Changes to what a model was compiled with.

use serde_json::{Value, json};

use super::losses::{class_called, loss};
use super::metrics::metric;
use super::optimizer::{default_optimizer, innermost, kind_of};
use super::settings::{object, per_output};
use crate::Result;
use crate::engine::error::{ensure, error};
use crate::keras::config::json::{class_of, identifier};
use crate::keras::network::Output;

/// What [`Model::compile`](crate::keras::Model::compile) changes. All else stays as the file has
/// it.
///
/// Names are Keras's, such as `"adam"`, `"sparse_categorical_crossentropy"` and `"accuracy"`.
#[derive(Debug, Clone, Default)]
pub struct Compile {
    optimizer: Option<String>,
    learning_rate: Option<f64>,
    /// Each for one output, or for all.
    losses: Vec<(Option<String>, String)>,
    from_logits: Option<bool>,
    loss_weights: Vec<(String, f64)>,
    metrics: Option<Vec<String>>,
}

impl Compile {
    /// An optimizer with Keras's defaults. One of the kind that the model has keeps its options and
    /// its state. A model that has none gets Adam.
    pub fn optimizer(self, name: impl Into<String>) -> Self {
        Self { optimizer: Some(name.into()), ..self }
    }

    /// A rate in place of the optimizer's own, or of its schedule.
    pub fn learning_rate(self, rate: f64) -> Self {
        Self { learning_rate: Some(rate), ..self }
    }

    /// The loss of every output.
    pub fn loss(mut self, name: impl Into<String>) -> Self {
        self.losses.push((None, name.into()));
        self
    }

    /// The loss of one output.
    pub fn loss_of(mut self, output: impl Into<String>, name: impl Into<String>) -> Self {
        self.losses.push((Some(output.into()), name.into()));
        self
    }

    /// Whether the cross-entropies take the outputs for logits.
    pub fn from_logits(self, from_logits: bool) -> Self {
        Self { from_logits: Some(from_logits), ..self }
    }

    /// How much the loss of one output counts.
    pub fn loss_weight(mut self, output: impl Into<String>, weight: f64) -> Self {
        self.loss_weights.push((output.into(), weight));
        self
    }

    /// The metrics of every output that has a loss.
    pub fn metrics(self, names: impl IntoIterator<Item: Into<String>>) -> Self {
        Self { metrics: Some(names.into_iter().map(Into::into).collect()), ..self }
    }

    /// `compiled` with these changes.
    pub(in crate::keras) fn apply(
        &self,
        compiled: &Value,
        outputs: &[Output],
        needs_scale: bool,
    ) -> Result<Value> {
        let mut compiled = Value::Object(compiled.as_object().cloned().unwrap_or_default());
        compiled["optimizer"] = self.changed_optimizer(&compiled["optimizer"], needs_scale)?;
        let place = |name: &str| {
            let names: Vec<_> = outputs.iter().map(|own| &own.label).collect();
            let missing = || error!(NotFound, "the model has no output {name:?}; it has {names:?}");
            outputs.iter().position(|own| own.is_called(name)).ok_or_else(missing)
        };
        // Keras wants the structure of the outputs.
        let structured = |all: Vec<Value>| match &all[..] {
            _ if outputs.iter().all(|own| own.name == own.label) => outputs
                .iter()
                .map(|own| own.label.clone())
                .zip(all)
                .filter(|own| !own.1.is_null())
                .collect(),
            [only] => only.clone(),
            _ => Value::Array(all),
        };

        let mut losses = per_output(&compiled["loss"], outputs, "losses")?;
        for (output, name) in &self.losses {
            loss(&name.as_str().into())?;
            let range =
                output.as_deref().map(place).transpose()?.map_or(0..outputs.len(), |at| at..at + 1);
            losses[range].fill(name.as_str().into());
        }
        if let Some(from_logits) = self.from_logits {
            let is_crossentropy = |own: &&mut Value| {
                class_called(identifier(own)).is_some_and(|class| class.ends_with("Crossentropy"))
            };
            let crossentropies: Vec<_> = losses.iter_mut().filter(is_crossentropy).collect();
            ensure!(
                !crossentropies.is_empty(),
                InvalidArgument,
                "only a cross-entropy takes logits"
            );
            for own in crossentropies {
                let mut options = own["config"].as_object().cloned().unwrap_or_default();
                options.insert("from_logits".to_owned(), from_logits.into());
                *own = object(
                    "losses",
                    class_called(identifier(own)).unwrap_or_default(),
                    options.into(),
                );
            }
        }
        if let Some(names) = &self.metrics {
            names.iter().try_for_each(|name| metric(&name.as_str().into(), false).map(drop))?;
            let of_output = |loss: &Value| if loss.is_null() { json!([]) } else { json!(names) };
            compiled["metrics"] = structured(losses.iter().map(of_output).collect());
            compiled["weighted_metrics"] = Value::Null;
        }
        if !self.losses.is_empty() || self.from_logits.is_some() {
            compiled["loss"] = structured(losses);
        }
        if !self.loss_weights.is_empty() {
            let mut weights = per_output(&compiled["loss_weights"], outputs, "loss weights")?;
            weights.iter_mut().filter(|own| own.is_null()).for_each(|own| *own = 1.0.into());
            for (output, weight) in &self.loss_weights {
                ensure!(weight.is_finite(), InvalidArgument, "a loss cannot weigh {weight}");
                weights[place(output)?] = (*weight).into();
            }
            compiled["loss_weights"] = structured(weights);
        }
        Ok(compiled)
    }

    fn changed_optimizer(&self, old: &Value, needs_scale: bool) -> Result<Value> {
        let own = identifier(innermost(old));
        let name = self.optimizer.as_deref().unwrap_or(if old.is_null() { "adam" } else { own });
        let mut optimizer = old.clone();
        if !name.eq_ignore_ascii_case(own) || old.is_string() {
            optimizer = default_optimizer(kind_of(name)?);
            if needs_scale {
                optimizer = object(
                    "optimizers",
                    "LossScaleOptimizer",
                    json!({"inner_optimizer": optimizer}),
                );
            }
        }
        if let Some(rate) = self.learning_rate {
            ensure!(
                (0.0..=f32::MAX.into()).contains(&rate),
                InvalidArgument,
                "a rate cannot be {rate}"
            );
            set_learning_rate(&mut optimizer, rate);
        }
        Ok(optimizer)
    }
}

pub(crate) fn set_learning_rate(optimizer: &mut Value, rate: f64) {
    let path = if class_of(optimizer) == "LossScaleOptimizer" {
        "/config/inner_optimizer/config"
    } else {
        "/config"
    };
    if let Some(Value::Object(options)) = optimizer.pointer_mut(path) {
        options.insert("learning_rate".to_owned(), rate.into());
    }
}
