//! The arguments of `compile`, as a file has them.

use serde_json::{Value, json};

use crate::Result;
use crate::engine::error::{bail, ensure};
use crate::keras::config::json::{class_of, identifier, unwrapped};
use crate::keras::network::Output;

/// `value` for each of `outputs`. It may be one for all, a list, or a dictionary by their names.
pub(crate) fn per_output(value: &Value, outputs: &[Output], what: &str) -> Result<Vec<Value>> {
    match unwrapped(value) {
        Value::Object(entries) if !entries.contains_key("class_name") => {
            if let Some(key) =
                entries.keys().find(|key| !outputs.iter().any(|own| own.is_called(key)))
            {
                bail!(InvalidArgument, "there are {what} for {key:?}, which is no output");
            }
            let entry = |own: &Output| entries.iter().find(|(key, _)| own.is_called(key));
            Ok(outputs
                .iter()
                .map(|own| entry(own).map_or(Value::Null, |own| own.1.clone()))
                .collect())
        }
        Value::Array(_) if what == "metrics" && outputs.len() == 1 => Ok(vec![value.clone()]),
        Value::Array(all)
            if what == "metrics"
                && !all.iter().all(|own| unwrapped(own).is_array() || own.is_null())
                && all.len() != outputs.len() =>
        {
            Ok(vec![value.clone(); outputs.len()])
        }
        Value::Array(all) if all.is_empty() => Ok(vec![Value::Null; outputs.len()]),
        Value::Array(all) => {
            let (given, count) = (all.len(), outputs.len());
            ensure!(
                given == count,
                InvalidArgument,
                "there are {given} {what} for {count} outputs"
            );
            Ok(all.clone())
        }
        _ => Ok(vec![value.clone(); outputs.len()]),
    }
}

/// The serialised object of Keras's `module` that has these `options`.
pub(crate) fn object(module: &str, class: &str, options: Value) -> Value {
    let module = format!("keras.{module}");
    json!({"module": module, "class_name": class, "config": options, "registered_name": null})
}

/// What Keras 2, or an `.h5` file, says about `compile`, in a form that either Keras loads from a
/// `.keras` file. Keras 2 lists metrics that were given once for every output.
pub(crate) fn upgraded(compiled: &Value, outputs: usize, is_keras_2: bool) -> Value {
    if compiled.as_object().is_none_or(|fields| fields.is_empty()) {
        return Value::Null;
    }
    let metrics = |name: &str| match upgraded_objects(&compiled[name], "metrics") {
        Value::Array(all) if is_keras_2 && outputs > 1 && !all.iter().any(Value::is_array) => {
            vec![Value::Array(all); outputs].into()
        }
        Value::Array(all) if outputs == 1 && all.len() == 1 && all[0].is_array() => all[0].clone(),
        other => other,
    };
    json!({
        "optimizer": upgraded_optimizer(optimizer_of(compiled)),
        "loss": upgraded_objects(&compiled["loss"], "losses"),
        "loss_weights": compiled["loss_weights"],
        "metrics": metrics("metrics"),
        "weighted_metrics": metrics("weighted_metrics"),
    })
}

fn upgraded_objects(value: &Value, module: &str) -> Value {
    match unwrapped(value) {
        Value::Array(all) => all.iter().map(|own| upgraded_objects(own, module)).collect(),
        Value::Object(all) if !all.contains_key("class_name") => {
            all.iter().map(|(key, own)| (key.clone(), upgraded_objects(own, module))).collect()
        }
        Value::Object(_) if class_of(value) == "MeanMetricWrapper" => {
            // Before a first step, Keras 2 writes the wrong function for this name.
            let name = &value["config"]["name"];
            if name == "accuracy" {
                name.clone()
            } else {
                identifier(&value["config"]["fn"]).into()
            }
        }
        Value::Object(_)
            if value["class_name"] == class_of(value) && value["config"].is_object() =>
        {
            let mut options = value["config"].as_object().cloned().unwrap_or_default();
            options.retain(|name, own| name != "fn" && !(name == "reduction" && own == "auto"));
            object(module, class_of(value), options.into())
        }
        Value::String(name) => match &**name {
            "mse" => "mean_squared_error".into(),
            "mae" if module == "losses" => "mean_absolute_error".into(),
            _ => value.clone(),
        },
        other => other.clone(),
    }
}

fn upgraded_optimizer(optimizer: &Value) -> Value {
    let Some(mut options) = optimizer["config"].as_object().cloned() else {
        return optimizer.clone();
    };
    options.retain(|name, _| !matches!(&**name, "jit_compile" | "is_legacy_optimizer"));
    if let Some(inner) = options.get_mut("inner_optimizer") {
        *inner = upgraded_optimizer(inner);
        options.retain(|name, own| !(name == "dynamic" && own == true || own.is_null()));
    }
    let (rate, decay) =
        (options.remove("lr").or(options.remove("learning_rate")), options.remove("decay"));
    let schedule = |class: &str, options| object("optimizers.schedules", class, options);
    let rate = rate.map(|rate| match decay.filter(|decay| decay != 0.0 && !decay.is_null()) {
        Some(decay) => schedule(
            "InverseTimeDecay",
            json!({"initial_learning_rate": rate, "decay_steps": 1, "decay_rate": decay}),
        ),
        None if rate.is_object() => schedule(identifier(&rate), rate["config"].clone()),
        None => rate,
    });
    options.extend(rate.map(|rate| ("learning_rate".to_owned(), rate)));
    object("optimizers", class_of(optimizer).trim_end_matches("V3"), options.into())
}

/// Whether this optimizer of Keras 2 is of the older kind, which stores its slots in another order.
pub(crate) fn is_of_older_kind(compiled: &Value) -> bool {
    optimizer_of(compiled)["config"].get("decay").is_some()
}

fn optimizer_of(compiled: &Value) -> &Value {
    compiled.get("optimizer_config").unwrap_or(&compiled["optimizer"])
}
