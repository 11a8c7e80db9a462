//! What a layer is called with.

use std::collections::BTreeMap;

use serde_json::Value;

use super::config::options::{OptionValue, Options};
use super::config::topology::Argument;
use crate::engine::error::{ensure, error};
use crate::engine::ops::cast::cast_if_needed;
use crate::{DType, Result, Tensor};

/// A tensor, with what Keras attaches to one.
#[derive(Clone)]
pub(super) struct Flow {
    pub(super) values: Tensor,
    pub(super) mask: Option<Tensor>,
    /// What a softmax or a sigmoid made the values of. A cross-entropy starts from there.
    pub(super) logits: Option<Tensor>,
}

impl Flow {
    pub(super) fn masked(values: Tensor, mask: Option<Tensor>) -> Self {
        Self { values, mask, logits: None }
    }
}

impl From<Tensor> for Flow {
    fn from(values: Tensor) -> Self {
        Self::masked(values, None)
    }
}

/// The name under which the first argument is kept, whatever its layer calls it.
pub(super) const INPUTS: &str = "inputs";

#[derive(Clone)]
pub(super) struct Call {
    pub(super) arguments: BTreeMap<String, Argument<Flow>>,
    pub(super) is_training: bool,
    /// The dtype of the layer's weights.
    pub(super) dtype: DType,
}

impl Call {
    pub(super) fn on(inputs: Argument<Flow>, is_training: bool) -> Self {
        Self { arguments: [(INPUTS.to_owned(), inputs)].into(), is_training, dtype: DType::F32 }
    }

    /// A call in the same mode, for a layer within this one.
    pub(super) fn inner(&self, input: impl Into<Flow>) -> Self {
        Self::on(Argument::Tensor(input.into()), self.is_training)
    }

    /// The tensors in the argument called `name`.
    pub(super) fn flows(&self, name: &str) -> Vec<&Flow> {
        self.arguments.get(name).map(Argument::tensors).unwrap_or_default()
    }

    /// The argument called `name`, which is one tensor.
    pub(super) fn flow(&self, name: &str) -> Result<&Flow> {
        let flows = self.flows(name);
        let count = flows.len();
        ensure!(count == 1, InvalidArgument, "expected one tensor for {name:?}, but got {count}");
        Ok(flows[0])
    }

    /// The only input, as it is.
    pub(super) fn input(&self) -> Result<Tensor> {
        Ok(self.flow(INPUTS)?.values.clone())
    }

    /// The only input, in the layer's dtype.
    pub(super) fn floats(&self) -> Result<Tensor> {
        Ok(cast_if_needed(self.input()?, self.dtype))
    }

    /// The flags that are given as the argument `name`.
    pub(super) fn flags(&self, name: &str) -> Option<Tensor> {
        self.flows(name).first().map(|flow| cast_if_needed(flow.values.clone(), DType::Bool))
    }

    /// The mask of the first input. One that is given as an argument replaces its own.
    pub(super) fn mask(&self) -> Option<Tensor> {
        self.flags("mask").or_else(|| self.flows(INPUTS).first()?.mask.clone())
    }

    /// The inputs, with masks that are given as an argument in place of their own.
    pub(super) fn inputs(&self) -> Vec<Flow> {
        let mut inputs: Vec<_> = self.flows(INPUTS).into_iter().cloned().collect();
        let given = match self.arguments.get("mask") {
            Some(Argument::List(masks)) => &masks[..],
            lone => lone.map(std::slice::from_ref).unwrap_or_default(),
        };
        for (input, mask) in inputs.iter_mut().zip(given) {
            if let Argument::Tensor(mask) = mask {
                input.mask = Some(cast_if_needed(mask.values.clone(), DType::Bool));
            }
        }
        inputs
    }

    /// An argument that is not a tensor.
    pub(super) fn literal<T: OptionValue>(&self, name: &str) -> Result<T> {
        let value = match self.arguments.get(name) {
            Some(Argument::Literal(value)) => value.clone(),
            None => Value::Null,
            Some(_) => return Err(error!(Unsupported, "the argument {name:?} cannot be a tensor")),
        };
        Options([(name.to_owned(), value)].into_iter().collect()).get(name)
    }

    pub(super) fn flag(&self, name: &str) -> Result<bool> {
        Ok(self.literal::<Option<bool>>(name)?.unwrap_or(false))
    }
}
