//! What goes along the edges of TensorFlow's graphs.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use super::list::List;
use super::stored::Stored;
use super::table::Table;
use crate::engine::error::{bail, error};
use crate::{DType, Error, Result, Tensor, Variable};

#[derive(Clone)]
pub(crate) enum Value {
    Tensor(Tensor),
    /// A handle, or a reference of TensorFlow 1. A reference is read by the op that uses it, so an
    /// `Identity` of one is an alias, as it is there.
    Variable(Variable),
    List(List),
    /// The values of an optional, which are none if it is empty.
    Optional(Vec<Value>),
    Table(Arc<Table>),
    /// A stack, or the gradient of a tensor array, which the stored gradients of loops change in
    /// place.
    Shared(Arc<Mutex<Option<List>>>),
    /// The handle of a tensor array: its gradients, by the names of those who asked for them.
    Array(Arc<Mutex<HashMap<String, Value>>>),
    /// What a restore op would read.
    Stored(Arc<Stored>),
    /// The signal that a node has run. In a [`Graph`](crate::Graph), with a tensor to wait for.
    Done(Option<Tensor>),
    /// What a branch gives that was not taken, and an element of a list that was not written.
    Dead,
    Failed(Error),
}

impl Value {
    /// The tensor, or a failed one if this is something else.
    pub(crate) fn tensor(&self) -> Tensor {
        match self {
            Self::Tensor(tensor) => tensor.clone(),
            Self::Variable(variable) => variable.value(),
            other => Tensor::failed(DType::F32, other.instead_of("a tensor")),
        }
    }

    pub(super) fn instead_of(&self, expected: &str) -> Error {
        let found = match self {
            Self::Failed(error) => return error.clone(),
            Self::Tensor(_) => "a tensor",
            Self::Variable(_) => "a variable",
            Self::List(_) | Self::Shared(_) | Self::Array(_) => "a list",
            Self::Optional(_) => "an optional",
            Self::Table(_) => "a table",
            Self::Stored(_) => "an entry of a checkpoint",
            Self::Done(_) => "an operation",
            Self::Dead => "a value of a branch that was not taken",
        };
        error!(InvalidArgument, "expected {expected}, found {found}")
    }

    pub(super) fn check(&self) -> Result<()> {
        match self {
            Self::Tensor(tensor) => tensor.check(),
            Self::Failed(error) => Err(error.clone()),
            _ => Ok(()),
        }
    }

    /// Zeros of the same structure. The gradients that TensorFlow stores need this for lists and
    /// optionals too.
    pub(super) fn zeros_like(&self) -> Result<Self> {
        Ok(match self {
            Self::List(list) => Self::List(list.zeros_like()?),
            Self::Optional(parts) => {
                Self::Optional(parts.iter().map(Self::zeros_like).collect::<Result<_>>()?)
            }
            Self::Dead => Self::Dead,
            other => crate::zeros_like(other.tensor()).into(),
        })
    }

    /// The sum, part by part. What has no value counts as zero.
    pub(super) fn plus(&self, other: &Self) -> Result<Self> {
        Ok(match (self, other) {
            (Self::Dead, sum) | (sum, Self::Dead) => sum.clone(),
            (Self::Optional(parts), sum) | (sum, Self::Optional(parts)) if parts.is_empty() => {
                sum.clone()
            }
            (Self::Optional(a), Self::Optional(b)) => Self::Optional(Self::sums(a, b)?),
            (Self::List(a), Self::List(b)) => Self::List(a.plus(b)?),
            (a, b) => crate::add_n([a.tensor(), b.tensor()]).into(),
        })
    }

    pub(super) fn sums(a: &[Self], b: &[Self]) -> Result<Vec<Self>> {
        if a.len() != b.len() {
            bail!(Shape, "{} values cannot be added to {}", a.len(), b.len());
        }
        a.iter().zip(b).map(|(a, b)| a.plus(b)).collect()
    }
}

impl From<Tensor> for Value {
    fn from(tensor: Tensor) -> Self {
        Self::Tensor(tensor)
    }
}

impl From<List> for Value {
    fn from(list: List) -> Self {
        Self::List(list)
    }
}
