//! What a class of layers is, and what its layers are built with.

use std::sync::Arc;

use serde_json::Value;

use super::activations::{Activation, activation};
use super::call::{Call, Flow};
use super::config::json::{class_of, identifier};
use super::config::options::{Options, dtype_called};
use super::config::topology::name_of_layer;
use super::config::version::Version;
use super::penalties::{constraint, regularizer};
use super::unit::{Apply, Policy, Unit, Weight};
use crate::engine::error::{ensure, error};
use crate::engine::tensor::resolve_axis;
use crate::layers::ActivityRegularization;
use crate::random::Generator;
use crate::saved_model::LastLayer;
use crate::{DType, Dim, Result, Shape, Tensor, Variable};

/// One or more of Keras's classes that are built alike.
#[derive(Clone, Copy)]
pub(super) struct Class {
    /// Their names. In this and the other lists, spaces separate the words.
    pub(super) names: &'static str,
    /// The options that it knows, besides those of every layer. `name=value` allows only that
    /// value, and `name_*` stands for a weight's initializer, regulariser and constraint.
    pub(super) options: &'static str,
    /// The arguments of a call, in order.
    pub(super) arguments: &'static str,
    pub(super) passes_masks: bool,
    pub(super) rounds_inputs: bool,
    pub(super) build: fn(&mut Builder) -> Result<Apply>,
}

impl Class {
    pub(super) const fn new(
        names: &'static str,
        options: &'static str,
        build: fn(&mut Builder) -> Result<Apply>,
    ) -> Self {
        Self {
            names,
            options,
            arguments: "inputs",
            passes_masks: false,
            rounds_inputs: true,
            build,
        }
    }

    pub(super) const fn arguments(self, arguments: &'static str) -> Self {
        Self { arguments, ..self }
    }

    /// Its outputs have the mask of its input, unless it gives them another.
    pub(super) const fn passing_masks(self) -> Self {
        Self { passes_masks: true, ..self }
    }

    /// Its inputs keep their dtype, whatever its policy, as numbers that are indices must.
    pub(super) const fn taking_inputs_as_they_are(self) -> Self {
        Self { rounds_inputs: false, ..self }
    }

    pub(super) fn is_called(&self, name: &str) -> bool {
        self.names.split(' ').any(|own| own == name)
    }
}

/// What a layer may ask of the model that it is built for.
pub(super) trait Workshop {
    /// Builds a serialised layer for `call`, which is symbolic.
    fn build(&self, layer: &Value, site: &Site, call: &Call) -> Result<Arc<Unit>>;

    /// Runs `body`, which applies ops to symbolic tensors.
    fn trace(&self, body: &dyn Fn() -> Result<Call>) -> Result<Call>;
    /// The symbolic outputs of `unit`.
    fn infer(&self, unit: &Unit, call: &Call) -> Result<Vec<Flow>>;

    /// The contents of the file at `path` among the model's assets.
    fn asset(&self, path: &str) -> Option<&[u8]>;

    fn version(&self) -> Version;
}

/// Where a layer is in its model.
#[derive(Clone, Default)]
pub(super) struct Site {
    /// Its path in the file, with a slash at the end.
    pub(super) path: String,
    /// Whether the layer around it keeps it from being trained.
    pub(super) is_frozen: bool,
}

pub(super) struct Builder<'a> {
    pub(super) layer: &'a Value,
    pub(super) class: &'a str,
    pub(super) options: Options,
    /// The layer's first call, whose tensors are symbolic.
    pub(super) call: Call,
    pub(super) dtype: DType,
    pub(super) version: Version,
    pub(super) workshop: &'a dyn Workshop,
    pub(super) site: Site,
    pub(super) unit: Unit,
}

impl<'a> Builder<'a> {
    /// Starts a layer that has a dtype policy, unless it is a model or an operation.
    pub(super) fn new(
        workshop: &'a dyn Workshop,
        (layer, site, call): (&'a Value, &Site, &Call),
        has_policy: bool,
        rounds_inputs: bool,
    ) -> Result<Self> {
        let (options, class) = (Options::of(layer), class_of(layer));
        let policy = has_policy.then(|| policy(options.json("dtype"))).transpose()?;
        let activity = regularizer(options.json("activity_regularizer"))?;
        let unit = Unit {
            name: name_of_layer(layer).to_owned(),
            class: class.to_owned(),
            weights: Vec::new(),
            parts: Vec::new(),
            assets: Vec::new(),
            calls: 1,
            is_holder: false,
            policy,
            rounds_inputs,
            passes_masks: false,
            ending: ending(layer),
            activity: activity.map(ActivityRegularization::new),
            apply: Box::new(|_| Ok(Vec::new())),
        };
        let is_frozen = site.is_frozen || !options.or("trainable", true)?;
        let (site, call) =
            (Site { is_frozen, ..site.clone() }, workshop.trace(&|| unit.prepared(call))?);
        let (dtype, version) = (call.dtype, workshop.version());
        Ok(Self { layer, class, options, call, dtype, version, workshop, site, unit })
    }

    /// The shape of the only input.
    pub(super) fn shape(&self) -> Result<Shape> {
        self.call.input()?.shape().cloned()
    }

    /// The size of the only input's `axis`, on which the weights depend.
    pub(super) fn size(&self, axis: i64) -> Result<usize> {
        known_size(&self.call.input()?, axis)
    }

    /// The axes in the option `name`, counted from the first.
    pub(super) fn axes(&self, name: &str, default: i64) -> Result<Vec<usize>> {
        let rank = self.shape()?.rank();
        let axes = self.options.or(name, vec![default])?;
        axes.into_iter().map(|axis| resolve_axis(axis, rank)).collect()
    }

    /// The number of spatial axes, as the name of a class such as `Conv2D` gives it.
    pub(super) fn rank(&self) -> usize {
        self.class.chars().find_map(|letter| letter.to_digit(4)).unwrap_or(2) as usize
    }

    pub(super) fn activation(&self, name: &str) -> Result<Activation> {
        activation(self.options.json(name), self.version)
    }

    /// Adds a trainable weight, with the regulariser and the constraint of the options.
    pub(super) fn weight(&mut self, name: &str, dims: &[usize]) -> Result<Variable> {
        let variable = self.trainable(name, name.trim_end_matches("_kernel"), dims)?;
        Ok(self.store(name, variable))
    }

    pub(super) fn weight_if(
        &mut self,
        option: &str,
        name: &str,
        dims: &[usize],
    ) -> Result<Option<Variable>> {
        self.options.or(option, true)?.then(|| self.weight(name, dims)).transpose()
    }

    /// A variable without a value, whose options start with `prefix`.
    pub(super) fn trainable(&self, name: &str, prefix: &str, dims: &[usize]) -> Result<Variable> {
        Shape::from(dims).check_limits()?;
        let option = |suffix| self.options.json(&format!("{prefix}_{suffix}"));
        let mut builder = Variable::uninitialized(self.dtype, dims).name(self.path_of(name));
        if let Some(penalty) = regularizer(option("regularizer"))? {
            builder = builder.regularizer(penalty);
        }
        if let Some(project) = constraint(option("constraint"))? {
            builder = builder.constraint(project);
        }
        builder.build()
    }

    /// Adds a weight that no gradient changes.
    pub(super) fn statistic(
        &mut self,
        name: &str,
        dims: &[usize],
        dtype: DType,
    ) -> Result<Variable> {
        Shape::from(dims).check_limits()?;
        let builder = Variable::uninitialized(dtype, dims).name(self.path_of(name));
        Ok(self.store(name, builder.trainable(false).build()?))
    }

    /// Adds `variable` as the next of the layer's numbered weights.
    pub(super) fn store(&mut self, name: &str, variable: Variable) -> Variable {
        let number = self.unit.weights.iter().filter(|weight| weight.key.is_some()).count();
        self.keep(name, Some(number.to_string()), variable)
    }

    pub(super) fn keep(&mut self, name: &str, key: Option<String>, variable: Variable) -> Variable {
        if self.site.is_frozen {
            variable.set_frozen(true);
        }
        self.unit.weights.push(Weight { name: name.to_owned(), key, variable: variable.clone() });
        variable
    }

    /// The name of the variable called `name`.
    pub(super) fn path_of(&self, name: &str) -> String {
        format!("{}/{name}", self.unit.name)
    }

    /// Adds a random stream. As in Keras, its state is not stored.
    pub(super) fn generator(&mut self) -> Result<Generator> {
        let seed = self.options.get::<Option<i64>>("seed").ok().flatten();
        let generator =
            seed.map_or_else(Generator::new, |seed| Generator::from_seed(seed as u64))?;
        self.keep("seed_state", None, generator.state().clone());
        Ok(generator)
    }

    /// Builds `layer` as a part of this one, at `path` from it.
    pub(super) fn part(&mut self, path: &str, layer: &Value, call: &Call) -> Result<Arc<Unit>> {
        let part = self.workshop.build(layer, &self.inner_site(path), call)?;
        self.unit.calls = self.unit.calls.saturating_add(part.calls);
        self.unit.parts.push((path.to_owned(), Arc::clone(&part)));
        Ok(part)
    }

    /// Adds a part that only holds the weights which `make` gives it. It has this layer's options.
    pub(super) fn holder<T>(
        &mut self,
        (path, name): (&str, &str),
        make: impl FnOnce(&mut Builder) -> Result<T>,
    ) -> Result<T> {
        self.holder_of((path, name), self.layer, make)
    }

    /// As [`holder`](Self::holder), with the options of another `layer`.
    pub(super) fn holder_of<T>(
        &mut self,
        (path, name): (&str, &str),
        layer: &Value,
        make: impl FnOnce(&mut Builder) -> Result<T>,
    ) -> Result<T> {
        let site = Site { is_frozen: self.site.is_frozen, ..self.inner_site(path) };
        let mut inner = Builder::new(self.workshop, (layer, &site, &self.call), true, false)?;
        inner.unit.name = self.path_of(name);
        let made = make(&mut inner)?;
        let unit = Unit { name: name.to_owned(), is_holder: true, ..inner.unit };
        self.unit.parts.push((path.to_owned(), Arc::new(unit)));
        Ok(made)
    }

    /// In Keras 3 each layer's own option decides whether it is trained. In Keras 2 those around
    /// it do too.
    pub(super) fn inner_site(&self, path: &str) -> Site {
        let is_frozen = self.site.is_frozen && self.version.is_keras_2();
        Site { path: format!("{}{path}/", self.site.path), is_frozen }
    }
}

fn ending(layer: &Value) -> LastLayer {
    let options = &layer["config"];
    match (class_of(layer), identifier(&options["activation"])) {
        ("TimeDistributed", _) => ending(&options["layer"]),
        ("Softmax", _) | (_, "softmax") => LastLayer::Softmax,
        ("Sigmoid", _) | (_, "sigmoid") => LastLayer::Sigmoid,
        (class, "linear") if class != "Activation" => LastLayer::Linear,
        _ => LastLayer::Other,
    }
}

/// The policy that a layer's option `dtype` gives. A layer on integers or strings gives floats in
/// `f32`.
pub(super) fn policy(dtype: &Value) -> Result<Policy> {
    let name = dtype.as_str().or(dtype["config"]["name"].as_str());
    ensure!(
        name.is_some() || dtype.is_null(),
        Unsupported,
        "the dtype policy {:?} is not supported",
        identifier(dtype)
    );
    let name = name.unwrap_or("float32");
    let flows = dtype_called(name.trim_start_matches("mixed_"))?;
    let flows = if flows.is_floating() { flows } else { DType::F32 };
    Ok(Policy { weights: if name.starts_with("mixed_") { DType::F32 } else { flows }, flows })
}

pub(super) fn known_size(x: &Tensor, axis: i64) -> Result<usize> {
    let shape = x.shape()?;
    let size = shape.size(resolve_axis(axis, shape.rank())?);
    size.ok_or_else(|| error!(Shape, "the layer needs the size of axis {axis} of {shape}"))
}

/// The sizes of `x`, which has at least so many `axes`.
pub(super) fn sizes_of(x: &Tensor, axes: usize) -> Result<Vec<Dim>> {
    let shape = x.shape()?;
    ensure!(shape.rank() >= axes, Shape, "the layer needs at least {axes} axes, and not {shape}");
    Ok(x.dynamic_shape().to_vec())
}

/// A layer that has one output.
pub(super) fn giving<F: Into<Flow>>(
    apply: impl Fn(&Call) -> Result<F> + Send + Sync + 'static,
) -> Result<Apply> {
    Ok(Box::new(move |call| Ok(vec![apply(call)?.into()])))
}
