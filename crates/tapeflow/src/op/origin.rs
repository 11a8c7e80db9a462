//! Which line of the user's program an op belongs to, and which device.

use std::cell::Cell;
use std::panic::Location;

use super::NodeName;
use crate::{DType, Device, Result, Tensor, device, scoped};

/// The line that called an op, and the larger op that it is a part of, if any.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct Origin {
    location: &'static Location<'static>,
    whole: Option<&'static str>,
    is_backward: bool,
    node: Option<NodeName>,
    /// That of the scope around the call. Without one, a graph leaves it to whoever runs it.
    device: Option<Device>,
}

thread_local! {
    /// Set while the library calls ops on the user's behalf.
    static ENCLOSING: Cell<Option<Origin>> = const { Cell::new(None) };
}

impl Origin {
    /// The origin of an op that is called now.
    #[inline]
    #[track_caller]
    pub(crate) fn caller() -> Self {
        let location = Location::caller();
        let own = Self { location, whole: None, is_backward: false, node: None, device: None };
        Self { device: device::scope(), ..ENCLOSING.get().unwrap_or(own) }
    }

    /// The device that the op has been given.
    #[inline]
    pub(crate) fn device(&self) -> Option<Device> {
        self.device.filter(|_| cfg!(feature = "gpu"))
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

    /// The origin of the parts of a node of a file, whose op is `op`.
    pub(crate) fn in_node(self, op: &'static str, name: NodeName) -> Self {
        Self { whole: Some(op), node: Some(name), ..self }
    }

    /// Runs `body` with its ops taking `origin`, or their own lines if that is `None`.
    #[inline]
    pub(crate) fn scope<R>(origin: Option<Self>, body: impl FnOnce() -> R) -> R {
        let device = origin.and_then(|origin| origin.device()).or(device::scope());
        device::within(device, || scoped::with(&ENCLOSING, origin, body))
    }

    /// The larger op and the node that `op`, which has this origin, belongs to.
    pub(crate) fn context(&self, op: &str) -> Vec<String> {
        let whole = match self.whole {
            Some(whole) if self.is_backward => Some(format!("in the gradient of {whole}")),
            Some(whole) if whole != op => Some(format!("in {whole}")),
            _ => None,
        };
        whole
            .into_iter()
            .chain(self.node.map(|node| format!("of the node {:?}", node.text())))
            .collect()
    }

    /// The larger op or the file's node that this is in, as a node's name would say it.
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

/// Defines the op `name` in terms of others. `body` sees no failed input, and its errors and ops
/// take the caller's line.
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
    inputs.iter().try_for_each(Tensor::check)?;
    let origin = Origin::caller().within(name);
    let specs = inputs.each_ref().map(|input| input.spec_unchecked().clone());
    Origin::scope(Some(origin), || body(inputs)).map_err(|error| error.at(name, &specs, origin))
}
