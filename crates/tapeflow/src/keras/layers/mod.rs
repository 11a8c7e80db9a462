//! Keras's classes, a family to a file. Each file has a table of them.

mod attention;
mod categories;
mod convolution;
mod dense;
mod elementwise;
mod images;
mod layout;
mod merging;
mod noise;
mod normalization;
mod operations;
mod pooling;
mod recurrent;
mod reshaping;
mod spectrograms;
mod vocabulary;
mod wrappers;

use serde_json::Value;

use super::builder::Class;
use super::config::json::{class_of, is_keras};
use super::config::topology::is_operation;

pub(super) use operations::{module_of_operation, operation_called};

const FAMILIES: [&[Class]; 17] = [
    attention::CLASSES,
    categories::CLASSES,
    convolution::CLASSES,
    dense::CLASSES,
    elementwise::CLASSES,
    images::colour::CLASSES,
    images::geometry::CLASSES,
    images::mixing::CLASSES,
    images::sizes::CLASSES,
    merging::CLASSES,
    noise::CLASSES,
    normalization::CLASSES,
    pooling::CLASSES,
    recurrent::CLASSES,
    reshaping::CLASSES,
    spectrograms::CLASSES,
    vocabulary::CLASSES,
];

/// The class of a serialised layer or operation. A user's class that has the name of one of Keras's
/// is not that one.
pub(super) fn class_of_layer(layer: &Value) -> Option<&'static Class> {
    if is_operation(layer) {
        return operation_called(class_of(layer));
    }
    let is_users = match layer["module"].as_str() {
        Some(module) => !is_keras(module),
        None => layer["registered_name"].is_string() || layer["class_name"] != class_of(layer),
    };
    let mut classes = FAMILIES.into_iter().chain([wrappers::CLASSES]).flatten();
    classes.find(|class| class.is_called(class_of(layer))).filter(|_| !is_users)
}
