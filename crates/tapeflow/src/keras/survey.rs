//! Finding all that a description asks for and that cannot be done, before anything is built.

use std::collections::BTreeMap;

use serde_json::Value;

use super::activations::activation;
use super::builder::policy;
use super::config::json::{class_of, identifier, items};
use super::config::options::{Options, shown};
use super::config::topology::{is_input, is_model, is_operation, name_of_layer};
use super::config::version::Version;
use super::custom::LoadOptions;
use super::layers::class_of_layer;
use super::penalties::{constraint, regularizer};
use crate::Result;
use crate::engine::error::{ensure, error};

const OF_EVERY_LAYER: &str = "name trainable dtype activity_regularizer autocast=true";
const OF_INPUTS: &str = "batch_shape sparse=false ragged=false optional";
const OF_MODELS: &str = "layers input_layers output_layers build_input_shape";
/// The options that hold layers.
pub(super) const INNER_LAYERS: [&str; 5] = ["layers", "layer", "backward_layer", "cell", "cells"];

/// Fails, naming each, if `model` has layers or options that are not supported.
pub(super) fn check_supported(model: &Value, version: Version, custom: &LoadOptions) -> Result<()> {
    ensure!(
        is_model(model),
        Unsupported,
        "the model is of the class {:?}, whose code the file does not hold; export it as a \
         SavedModel in Python",
        identifier(model)
    );
    let mut survey = Survey { version, custom, found: BTreeMap::new() };
    survey.layer(model);
    let line = |(cause, layers): (&String, &Vec<&str>)| match layers[..] {
        [first, _, ..] => format!("{cause} (in {first:?} and {} more)", layers.len() - 1),
        _ => format!("{cause} (in {:?})", layers[0]),
    };
    let lines: Vec<_> = survey.found.iter().map(line).collect();
    ensure!(lines.is_empty(), Unsupported, "{}", lines.join("; "));
    Ok(())
}

struct Survey<'a> {
    version: Version,
    custom: &'a LoadOptions,
    /// Each cause, with the layers that have it.
    found: BTreeMap<String, Vec<&'a str>>,
}

impl<'a> Survey<'a> {
    fn layer(&mut self, layer: &'a Value) {
        for error in self.refusals(layer) {
            self.found.entry(format!("{error:#}")).or_default().push(name_of_layer(layer));
        }
        if self.custom.maker_of(layer).is_none() {
            inner_layers(layer).for_each(|inner| self.layer(inner));
        }
    }

    fn refusals(&self, layer: &Value) -> Vec<crate::Error> {
        let (options, class) = (Options::of(layer), class_of(layer));
        let is_custom = self.custom.maker_of(layer).is_some();
        let (known, arguments) = match class_of_layer(layer) {
            _ if is_custom => ("", "inputs"),
            _ if is_model(layer) => (OF_MODELS, "inputs"),
            _ if is_input(layer) => (OF_INPUTS, ""),
            Some(class) => (class.options, class.arguments),
            None if class == "Lambda" => {
                return vec![error!(Unsupported, "a Lambda is Python code, which is never run")];
            }
            None => {
                let kind = if is_operation(layer) { "operation" } else { "layer" };
                return vec![error!(Unsupported, "the {kind} {:?} is unknown", identifier(layer))];
            }
        };
        let options = options.0.iter().filter(|_| !is_custom).map(|(name, value)| {
            check_known([OF_EVERY_LAYER, known], class, name, value)?;
            self.check_value(name, value).or_else(|error| match is_operation(layer) {
                true => Ok(()),
                false => Err(error),
            })
        });
        let nodes = items(&layer["inbound_nodes"]).iter();
        let named = nodes.filter_map(|node| node["kwargs"].as_object()).flatten();
        let arguments = named.map(|(name, value)| {
            let is_known = arguments
                .split(' ')
                .chain(["training", "mask"])
                .any(|own| own.trim_end_matches('?') == name);
            ensure!(is_known || value.is_null(), Unsupported, "{class} has no argument {name:?}");
            Ok(())
        });
        options.chain(arguments).filter_map(Result::err).collect()
    }

    fn check_value(&self, name: &str, value: &Value) -> Result<()> {
        match name.rsplit('_').next() {
            Some("activation") => activation(value, self.version).map(drop),
            Some("regularizer") => regularizer(value).map(drop),
            Some("constraint") => constraint(value).map(drop),
            _ if name == "dtype" => policy(value).map(drop),
            _ => Ok(()),
        }
    }
}

/// The layers that the options of `layer` hold.
pub(super) fn inner_layers(layer: &Value) -> impl Iterator<Item = &Value> {
    let options = INNER_LAYERS.into_iter().map(|name| &layer["config"][name]);
    options.flat_map(|own| items(own).iter().chain(Some(own).filter(|own| own.is_object())))
}

/// Fails unless the lists of [`Class::options`](super::builder::Class::options) allow this one.
pub(super) fn check_known(lists: [&str; 2], class: &str, name: &str, value: &Value) -> Result<()> {
    let of_weight = ["initializer", "regularizer", "constraint"];
    let weight = of_weight.into_iter().find_map(|suffix| name.strip_suffix(suffix));
    let mut words = lists.into_iter().flat_map(str::split_whitespace);
    let is_allowed = words.any(|word| match word.split_once('=') {
        Some((own, only)) => {
            own == name && (value.is_null() || shown(value).trim_matches('"') == only)
        }
        None => word == name || weight.is_some() && word.strip_suffix('*') == weight,
    });
    let class = class.escape_debug();
    ensure!(is_allowed, Unsupported, "{class}'s option {name:?} cannot be {}", shown(value));
    Ok(())
}
