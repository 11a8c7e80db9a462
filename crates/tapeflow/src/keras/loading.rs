//! From a file to a model.

use std::collections::HashSet;
use std::sync::Mutex;

use tapeflow_formats::files::Location;

use super::assembly::Assembly;
use super::compile::progress::{Order, Progress};
use super::compile::settings;
use super::custom::LoadOptions;
use super::model::{Description, Model, Remnants, Training};
use super::storage::contents::{Arrays, Contents};
use super::storage::{by_order, by_path};
use super::survey::check_supported;
use super::unit::Unit;
use super::upgrade::{add_boundaries, upgraded};
use crate::engine::error::ensure;
use crate::engine::op::try_compose;
use crate::files::ToSource;
use crate::{Error, Result, Variable};

impl Model {
    /// Reads a `.keras` file of Keras 2 or 3, zipped or as a folder, or an `.h5` file.
    ///
    /// Nothing in the file is run as code. It is an error that names each of them if the file has
    /// layers or options that are not supported.
    pub fn load(source: impl ToSource) -> Result<Self> {
        Self::load_with(source, &LoadOptions::default())
    }

    /// As [`load`](Self::load), with layers of one's own.
    pub fn load_with(source: impl ToSource, options: &LoadOptions) -> Result<Self> {
        let location = source.to_source().0;
        try_compose("LoadModel", [], |[]| {
            let model = Contents::read(&location).and_then(|own| Self::of_contents(own, options));
            model.map_err(|error| in_file(error, &location))
        })
    }

    /// Gives the model the weights in a `.weights.h5` file, or in any file that
    /// [`load`](Self::load) reads. Layers are matched by their order. If any weight does not fit,
    /// none is changed.
    pub fn load_weights(&self, source: impl ToSource) -> Result<()> {
        let location = source.to_source().0;
        try_compose("LoadWeights", [], |[]| {
            let filled =
                Contents::read(&location).and_then(|mut own| fill(&self.unit, &mut own.arrays));
            filled.map_err(|error| in_file(error, &location))
        })
    }

    fn of_contents(contents: Contents, custom: &LoadOptions) -> Result<Self> {
        ensure!(
            contents.document.is_object(),
            InvalidArgument,
            "the file holds only weights, and not the model that they are for"
        );
        let version = contents.version()?;
        let Contents { document: given, compiled, metadata, mut arrays, mut members, is_archive } =
            contents;
        let is_current = is_archive && !version.is_keras_2();
        let mut document =
            if is_current { given.clone() } else { upgraded(&given, version.is_keras_2()) };
        if version.is_keras_2() {
            add_boundaries(&mut document, "", &|path| arrays.tensors.get(path)?.to_vec().ok());
        }
        let spellings = by_path::spellings(&arrays.tensors);
        check_supported(&document, version, custom)?;
        let (unit, network) = Assembly::new(version, &members, custom).model(&document)?;
        fill(&unit, &mut arrays)?;

        let order = match version.is_keras_2() {
            true if settings::is_of_older_kind(&compiled) => Order::BySlot,
            true => Order::Keras2,
            false => Order::Keras3,
        };
        let compiled = match is_current {
            true => compiled,
            false => settings::upgraded(&compiled, network.outputs.len(), version.is_keras_2()),
        };
        let (values, mut tensors) = match is_archive {
            true => (by_path::optimizer_values(&arrays.tensors), arrays.tensors),
            false => (by_order::optimizer_values(&arrays)?, Default::default()),
        };
        // The state of an optimizer that is not supported stays among the remnants.
        let progress =
            Progress::decode(&compiled["optimizer"], &unit.trained_by_keras(), order, &values);
        tensors.retain(|path, _| progress.is_err() || !path.starts_with(by_path::OPTIMIZER));
        for (folder, own) in unit.walk() {
            own.assets
                .iter()
                .for_each(|(name, _)| _ = members.remove(&format!("assets/{folder}{name}")));
        }

        let remnants = Remnants {
            document: (!is_current).then_some(given),
            is_from_h5: !is_archive,
            spellings,
            members,
            tensors,
        };
        let mut model = Self::new(
            (unit, network),
            Description { document, version, compiled, metadata, remnants },
        );
        model.training =
            Mutex::new(progress.ok().flatten().map_or(Training::NotStarted, Training::Stored));
        Ok(model)
    }
}

/// `error`, which says once which file it is about.
fn in_file(error: Error, location: &Location) -> Error {
    let name = format!("{location:?}");
    if error.to_string().contains(&name) { error } else { error.within(name) }
}

/// Gives `model` its weights, and leaves in `arrays` what is no weight of it.
fn fill(model: &Unit, arrays: &mut Arrays) -> Result<()> {
    let values = match by_order::root(arrays) {
        Some(root) => by_order::take_weights(model, arrays, root)?,
        None => by_path::take_weights(model, &mut arrays.tensors)?,
    };
    // A file may list a variable that two layers share twice.
    let mut seen = HashSet::new();
    let distinct = values.into_iter().filter(|(variable, _)| seen.insert(variable.id()));
    Variable::assign_together(&distinct.collect::<Vec<_>>())
}
