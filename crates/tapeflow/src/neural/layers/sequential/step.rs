//! A layer in its place in a model.

use std::any::Any;
use std::panic::Location;

use crate::engine::error::ensure;
use crate::engine::op::{NodeName, Origin};
use crate::neural::copying::Copier;
use crate::neural::layers::{Layer, Mode};
use crate::neural::module::copy_part;
use crate::{Module, Result, Shape, Tensor};

/// A layer whose type can be recovered.
pub(crate) trait AnyLayer: Layer + Any + Send + Sync {
    /// A copy of the layer, which its model calls `name`.
    fn copy_layer(&self, name: &str, copier: &mut Copier) -> Result<Box<dyn AnyLayer>>;
}

impl<L: Layer + Any + Send + Sync> AnyLayer for L {
    fn copy_layer(&self, name: &str, copier: &mut Copier) -> Result<Box<dyn AnyLayer>> {
        Ok(Box::new(copy_part(name, self, copier)?))
    }
}

pub(crate) struct Step {
    pub(crate) name: String,
    pub(crate) kind: &'static str,
    /// The index, the name and the kind, as errors give them.
    pub(crate) label: NodeName,
    /// The line that added the layer.
    pub(super) line: &'static Location<'static>,
    pub(crate) layer: Box<dyn AnyLayer>,
    /// The shape of a batch of its results.
    pub(crate) output: Shape,
    /// Whether it is a function that uses variables, which a copy would share.
    pub(super) hides_variables: bool,
}

impl Step {
    pub(super) fn copy(&self, copier: &mut Copier) -> Result<Self> {
        ensure!(
            !self.hides_variables,
            Unsupported,
            "{} uses a variable, which a copy would share; make a second model, and fill it with \
             `assign_from`",
            self.label.text()
        );
        let layer = (*self.layer).copy_layer(&self.name, copier)?;
        Ok(Self { name: self.name.clone(), layer, output: self.output.clone(), ..*self })
    }

    /// Runs `body` so that its errors name this layer, even those that a traced function meets
    /// later.
    pub(super) fn scope<R>(&self, body: impl FnOnce() -> Result<R>) -> Result<R> {
        // The lines of a user's own layer say more than the one that added it.
        let is_users = !self.layer.address().1.starts_with("tapeflow::");
        let origin = Origin::of_layer(self.label, self.line, is_users);
        Origin::scope(Some(origin), body).map_err(|error| error.at(self.kind, [], origin))
    }
}

/// Applies `layer`, and fails if its result or the result's mask has.
pub(super) fn apply(
    layer: &dyn AnyLayer,
    (x, mask): (Tensor, Option<Tensor>),
    mode: Mode,
) -> Result<(Tensor, Option<Tensor>)> {
    let (y, mask) = layer.forward_masked(x, mask, mode);
    y.check()?;
    mask.iter().try_for_each(Tensor::check)?;
    Ok((y, mask))
}

/// The name of the type of `module`, without pointers, path or parameters.
pub(super) fn kind_of(module: &impl Module) -> &'static str {
    bare_name(module.address().1)
}

pub(super) fn bare_name(type_name: &'static str) -> &'static str {
    let path = type_name.split_once('<').map_or(type_name, |(path, _)| path);
    path.rsplit_once("::").map_or(path, |(_, name)| name)
}

/// `DepthwiseConv2D` as `depthwise_conv2d`, and `SimpleRNN` as `simple_rnn`.
pub(crate) fn snake_case(kind: &str) -> String {
    let letters: Vec<_> = kind.chars().collect();
    let is_lower = |at: usize| letters.get(at).is_some_and(|letter| letter.is_lowercase());
    let mut name = String::new();
    for (at, letter) in letters.iter().enumerate() {
        if at > 0 && letter.is_uppercase() && (is_lower(at - 1) || is_lower(at + 1)) {
            name.push('_');
        }
        name.extend(letter.to_lowercase());
    }
    name
}
