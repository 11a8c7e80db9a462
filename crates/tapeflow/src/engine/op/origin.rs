//! Which line of the user's program an op belongs to, and which device.

use std::panic::Location;

use super::NodeName;
use crate::engine::{context, device};
use crate::{DType, Device, Result, Tensor, TensorSpec};

/// Where an op comes from: the line that called it, and the composite op, imported node or layer
/// that it is a part of, if any.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct Origin {
    location: &'static Location<'static>,
    whole: Option<&'static str>,
    is_backward: bool,
    node: Option<NodeName>,
    /// How errors describe the layer of a model that the op is in.
    layer: Option<NodeName>,
    /// Whether the ops in this origin's scope keep their own lines.
    keeps_lines: bool,
    /// The device of the scope around the call. If there is none, an op in a graph runs on the
    /// device of whoever runs the graph.
    device: Option<Device>,
}

impl Origin {
    /// The origin of an op that is called now.
    #[inline]
    #[track_caller]
    pub(crate) fn caller() -> Self {
        let location = Location::caller();
        let origin = match context::flag(|flags| &flags.origin) {
            Some(scope) if scope.keeps_lines => Self { layer: scope.layer, ..Self::at(location) },
            Some(scope) => scope,
            None => Self::at(location),
        };
        Self { device: device::scope(), ..origin }
    }

    #[inline]
    fn at(location: &'static Location<'static>) -> Self {
        let (whole, node, layer, device) = (None, None, None, None);
        Self { location, whole, is_backward: false, node, layer, keeps_lines: false, device }
    }

    /// The scope of the ops of `layer`, which was added to its model at `location`. They take that
    /// line, unless they are to keep their own.
    pub(crate) fn of_layer(
        layer: NodeName,
        location: &'static Location<'static>,
        keeps_lines: bool,
    ) -> Self {
        let layer = match Self::caller().layer {
            Some(outer) => NodeName::new(&format!("{} of {}", layer.text(), outer.text())),
            None => layer,
        };
        Self { layer: Some(layer), keeps_lines, ..Self::at(location) }
    }

    /// The device that the op has been given.
    #[inline]
    pub(crate) fn device(&self) -> Option<Device> {
        self.device.filter(|_| device::HAS_BACKENDS)
    }

    /// This origin, with the device of the present scope if it has none.
    #[inline]
    pub(crate) fn placed(self) -> Self {
        Self { device: self.device().or(device::scope()), ..self }
    }

    /// The origin of the parts of `op`, which has this origin.
    pub(crate) fn within(self, op: &'static str) -> Self {
        Self { whole: self.whole.or(Some(op)), ..self }
    }

    /// The origin of the ops in the gradient of `op`, which has this origin.
    pub(crate) fn in_gradient_of(self, op: &'static str) -> Self {
        Self { is_backward: true, ..self.within(op) }
    }

    /// The origin of the ops that implement the imported node `name`, whose TensorFlow op is `op`.
    pub(crate) fn in_node(self, op: &'static str, name: NodeName) -> Self {
        Self { whole: Some(op), node: Some(name), ..self }
    }

    /// Runs `body` with its ops taking `origin`, or their own lines if that is `None`.
    #[inline]
    pub(crate) fn scope<R>(origin: Option<Self>, body: impl FnOnce() -> R) -> R {
        let device = origin.and_then(|origin| origin.device()).or(device::scope());
        device::within(device, || context::with_flag(|flags| &flags.origin, origin, body))
    }

    /// Phrases for an error that name the composite op, imported node and layer that `op` is in.
    pub(crate) fn context(&self, op: &str) -> Vec<String> {
        let whole = match self.whole {
            Some(whole) if self.is_backward => Some(format!("in the gradient of {whole}")),
            Some(whole) if whole != op => Some(format!("in {whole}")),
            _ => None,
        };
        whole
            .into_iter()
            .chain(self.node.map(|node| format!("of the node {:?}", node.text())))
            .chain(self.layer.map(|layer| format!("in {}", layer.text())))
            .collect()
    }

    /// The composite op or the imported node that this origin is in, written like a node's name.
    pub(crate) fn path(&self) -> Option<String> {
        let whole =
            self.node.map(|node| node.text().to_string()).or(self.whole.map(str::to_owned))?;
        Some(if self.is_backward { format!("gradients/{whole}") } else { whole })
    }

    /// Where `op`, which has this origin, came from.
    pub(crate) fn described(&self, op: &str) -> String {
        [self.context(op), vec![format!("at {}", self.location)]].concat().join(" ")
    }
}

/// Defines the composite op `name` in terms of other ops. `body` sees no failed input, and its
/// errors and ops are attributed to the caller's line.
#[track_caller]
pub(crate) fn compose<const N: usize>(
    name: &'static str,
    inputs: [Tensor; N],
    body: impl FnOnce([Tensor; N]) -> Result<Tensor>,
) -> Tensor {
    let dtype = inputs.first().map_or(DType::F32, Tensor::dtype);
    Tensor::or_failed(dtype, try_compose(name, inputs, body))
}

/// As [`compose`], for any result.
#[track_caller]
pub(crate) fn try_compose<const N: usize, R>(
    name: &'static str,
    inputs: [Tensor; N],
    body: impl FnOnce([Tensor; N]) -> Result<R>,
) -> Result<R> {
    let whole = Composition::begin(name, &inputs)?;
    let specs = specs_of(&inputs);
    body(inputs).map_err(|error| error.at(name, &specs, whole.origin))
}

/// Inside [`try_compose`], this closure would be compiled again for each caller.
fn specs_of<const N: usize>(inputs: &[Tensor; N]) -> [TensorSpec; N] {
    inputs.each_ref().map(|input| input.spec_unchecked().clone())
}

/// Gives its origin to every op until it is dropped. This is the part of [`try_compose`] that need
/// not be compiled again for each of its callers.
struct Composition {
    origin: Origin,
    enclosing: Option<Origin>,
}

impl Composition {
    #[track_caller]
    fn begin(name: &'static str, inputs: &[Tensor]) -> Result<Self> {
        inputs.iter().try_for_each(Tensor::check)?;
        let origin = Origin::caller().within(name);
        Ok(Self { origin, enclosing: context::flags(|flags| flags.origin.replace(Some(origin))) })
    }
}

impl Drop for Composition {
    fn drop(&mut self) {
        context::flags(|flags| flags.origin.set(self.enclosing));
    }
}
