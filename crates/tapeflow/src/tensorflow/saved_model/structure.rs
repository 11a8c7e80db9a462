//! The Python values that a saved function takes and gives.

use std::collections::BTreeMap;
use std::fmt;

use tapeflow_formats::proto::{Structured, StructuredValue, TensorSpecProto};

use crate::engine::error::error;
use crate::engine::tensor::like;
use crate::tensorflow::info::TensorInfo;
use crate::tensorflow::{from_proto, shape_of};
use crate::{Result, Tensor};

/// An argument or the result of a [`SavedFunction`](super::SavedFunction). Make one with `into()`.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub enum Structure {
    /// Python's `None`.
    None,
    /// A flag, such as Keras's `training`.
    Bool(bool),
    /// An integer.
    Int(i64),
    /// A float.
    Float(f64),
    /// A string.
    Text(String),
    /// A tensor.
    Tensor(Tensor),
    /// A list or a tuple, or the parts of a sparse or a ragged tensor, as a
    /// [`Signature`](super::Signature) has them.
    List(Vec<Structure>),
    /// A dictionary.
    Map(BTreeMap<String, Structure>),
}

macro_rules! conversions {
    ($($type:ty: |$value:ident| $structure:expr;)*) => {$(
        impl From<$type> for Structure {
            fn from($value: $type) -> Self {
                $structure
            }
        }
    )*};
}

conversions! {
    bool: |flag| Self::Bool(flag);
    i64: |number| Self::Int(number);
    f64: |number| Self::Float(number);
    &str: |text| Self::Text(text.to_owned());
    Tensor: |tensor| Self::Tensor(tensor);
    &Tensor: |tensor| Self::Tensor(tensor.clone());
    Vec<Structure>: |items| Self::List(items);
    crate::files::NamedTensors: |all|
        Self::Map(all.into_iter().map(|(name, x)| (name, x.into())).collect());
}

impl Structure {
    /// The tensor that this is.
    pub fn tensor(&self) -> Result<&Tensor> {
        match self {
            Self::Tensor(tensor) => Ok(tensor),
            other => Err(error!(InvalidArgument, "expected a tensor, found {other}")),
        }
    }

    /// The entry called `name` of the dictionary that this is.
    pub fn get(&self, name: &str) -> Result<&Self> {
        let entry = if let Self::Map(entries) = self { entries.get(name) } else { None };
        entry.ok_or_else(|| error!(NotFound, "there is no {name:?} in {self}"))
    }

    /// `pattern`, with what `fill` gives in each place for a tensor.
    pub(super) fn of(
        pattern: &StructuredValue,
        fill: &mut dyn FnMut(&TensorInfo) -> Result<Self>,
    ) -> Result<Self> {
        if let Some(items) = items(pattern) {
            return items
                .into_iter()
                .map(|item| Self::of(item, fill))
                .collect::<Result<_>>()
                .map(Self::List);
        }
        if let Some(entries) = entries(pattern) {
            return entries
                .into_iter()
                .map(|(name, item)| Ok((name.to_owned(), Self::of(item, fill)?)))
                .collect::<Result<_>>()
                .map(Self::Map);
        }
        Ok(match &pattern.kind {
            Some(Structured::None(_)) => Self::None,
            Some(Structured::Bool(flag)) => Self::Bool(*flag),
            Some(Structured::Int(number)) => Self::Int(*number),
            Some(Structured::Float(number)) => Self::Float(*number),
            Some(Structured::Text(text)) => Self::Text(text.clone()),
            Some(Structured::Tensor(tensor)) => Self::Tensor(from_proto(tensor)?),
            Some(Structured::Spec(spec) | Structured::BoundedSpec(spec)) => fill(&info(spec))?,
            _ => {
                return Err(error!(
                    Unsupported,
                    "a function takes or gives a value that is neither a tensor nor plain \
                     Python"
                ));
            }
        })
    }

    /// Whether this fits `pattern`. If so, its tensors have been appended to `tensors`.
    pub(super) fn fits(&self, pattern: &StructuredValue, tensors: &mut Vec<Tensor>) -> bool {
        match (self, &pattern.kind) {
            (_, Some(Structured::Spec(spec) | Structured::BoundedSpec(spec))) => {
                let info = info(spec);
                let tensor = match (self, info.dtype()) {
                    (Self::Tensor(tensor), _) => tensor.clone(),
                    (Self::Bool(flag), Some(dtype)) => like(*flag, dtype),
                    (Self::Int(number), Some(dtype)) => like(*number, dtype),
                    (Self::Float(number), Some(dtype)) => like(*number, dtype),
                    _ => return false,
                };
                tensor
                    .spec()
                    .and_then(|found| info.check_fit(found, ""))
                    .is_ok()
                    .then(|| tensors.push(tensor))
                    .is_some()
            }
            (Self::List(own), _) => items(pattern).is_some_and(|items| {
                items.len() == own.len()
                    && own.iter().zip(items).all(|(own, item)| own.fits(item, tensors))
            }),
            (Self::Map(own), _) => entries(pattern).is_some_and(|entries| {
                entries.keys().eq(own.keys())
                    && own.values().zip(entries.values()).all(|(own, item)| own.fits(item, tensors))
            }),
            (Self::None, Some(Structured::None(_))) => true,
            (Self::Bool(a), Some(Structured::Bool(b))) => a == b,
            (Self::Int(a), Some(Structured::Int(b))) => a == b,
            (Self::Float(a), Some(Structured::Float(b))) => a == b,
            (Self::Text(a), Some(Structured::Text(b))) => a == b,
            _ => false,
        }
    }

    /// The error of a failed tensor in this.
    pub(super) fn check(&self) -> Result<()> {
        match self {
            Self::Tensor(tensor) => tensor.check(),
            Self::List(items) => items.iter().try_for_each(Self::check),
            Self::Map(entries) => entries.values().try_for_each(Self::check),
            _ => Ok(()),
        }
    }
}

/// As Python would write it, with each tensor as its dtype and shape.
impl fmt::Display for Structure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::None => f.write_str("None"),
            Self::Bool(flag) => f.write_str(if *flag { "True" } else { "False" }),
            Self::Int(number) => number.fmt(f),
            Self::Float(number) => write!(f, "{number:?}"),
            Self::Text(text) => write!(f, "{text:?}"),
            Self::Tensor(tensor) => TensorInfo::from(tensor.spec_unchecked()).fmt(f),
            Self::List(items) => {
                write!(f, "[{}]", items.iter().map(Self::to_string).collect::<Vec<_>>().join(", "))
            }
            Self::Map(entries) => {
                let entries: Vec<_> =
                    entries.iter().map(|(name, item)| format!("{name:?}: {item}")).collect();
                write!(f, "{{{}}}", entries.join(", "))
            }
        }
    }
}

fn info(spec: &TensorSpecProto) -> TensorInfo {
    TensorInfo::new(spec.dtype, spec.shape.as_ref().map_or(Some(crate::Shape::SCALAR), shape_of))
}

/// The items of a list or of a tuple.
pub(super) fn items(value: &StructuredValue) -> Option<Vec<&StructuredValue>> {
    match value.kind.as_ref()? {
        Structured::List(list) | Structured::Tuple(list) => Some(list.values.iter().collect()),
        Structured::NamedTuple(tuple) => {
            tuple.fields.iter().map(|field| field.value.as_ref()).collect()
        }
        _ => None,
    }
}

/// The entries of a dictionary, in the order in which a function takes their tensors.
pub(super) fn entries(value: &StructuredValue) -> Option<BTreeMap<&str, &StructuredValue>> {
    let Some(Structured::Dictionary(dictionary)) = &value.kind else { return None };
    Some(dictionary.fields.iter().map(|(name, item)| (name.as_str(), item)).collect())
}

/// The places for dense tensors in `value`, in order.
pub(super) fn specs(value: &StructuredValue) -> Vec<TensorInfo> {
    if let Some(Structured::Spec(spec) | Structured::BoundedSpec(spec)) = &value.kind {
        return vec![info(spec)];
    }
    let parts = items(value).or_else(|| Some(entries(value)?.into_values().collect()));
    parts.into_iter().flatten().flat_map(specs).collect()
}

/// Two names for each of the [`specs`] of `value`: its own, and its `key` in the nearest dictionary.
pub(super) fn spec_names<'a>(value: &'a StructuredValue, key: &'a str) -> Vec<[&'a str; 2]> {
    if let Some(Structured::Spec(spec) | Structured::BoundedSpec(spec)) = &value.kind {
        return vec![[&spec.name, key]];
    }
    let listed = items(value).into_iter().flatten().map(|item| (key, item));
    let parts = listed.chain(entries(value).into_iter().flatten());
    parts.flat_map(|(key, part)| spec_names(part, key)).collect()
}

/// The tensors of `value`, in order.
pub(super) fn tensors(value: &Structure) -> Vec<Tensor> {
    match value {
        Structure::Tensor(tensor) => vec![tensor.clone()],
        Structure::List(items) => items.iter().flat_map(tensors).collect(),
        Structure::Map(entries) => entries.values().flat_map(tensors).collect(),
        _ => Vec::new(),
    }
}
