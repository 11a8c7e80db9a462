//! Primitives that prepare data: those on text, on encoded files, and on the indices of sparse
//! tensors. There are many, each is one of TensorFlow's ops, and all run on the host.

use std::fmt;
use std::hash::{Hash, Hasher};

use super::{Backward, FloatBits, Gradients, Op, Primitive, Several, StringUse, Upstream};
use super::{apply_built_in, apply_built_in_many};
use crate::engine::error::bail;
use crate::engine::graph::Raw;
use crate::{DType, Result, Shape, Tensor, TensorSpec};

type Function<T> = Box<dyn Fn(&[Tensor]) -> Result<Vec<T>> + Send + Sync>;
type GradientRule = fn(&Backward, Upstream) -> Result<Gradients>;

/// A shape rule and a kernel, with the name and the attributes of the TensorFlow op that they
/// compute. It is exported as that op.
///
/// The attributes must state all that the two closures capture, since two routines are taken to be
/// the same if their names and attributes are.
pub(crate) struct Routine {
    op: &'static str,
    attrs: Vec<(String, Setting)>,
    shape_rule: Function<TensorSpec>,
    kernel: Function<Tensor>,
    gradient: Option<GradientRule>,
}

impl Routine {
    pub(crate) fn new(
        op: &'static str,
        shape_rule: impl Fn(&[Tensor]) -> Result<Vec<TensorSpec>> + Send + Sync + 'static,
        kernel: impl Fn(&[Tensor]) -> Result<Vec<Tensor>> + Send + Sync + 'static,
    ) -> Self {
        let (shape_rule, kernel) = (Box::new(shape_rule), Box::new(kernel));
        Self { op, attrs: Vec::new(), shape_rule, kernel, gradient: None }
    }

    /// Sets an attribute, in place of any earlier value.
    pub(crate) fn attr(mut self, name: &str, value: impl Into<Setting>) -> Self {
        self.attrs.retain(|(own, _)| own != name);
        self.attrs.push((name.to_owned(), value.into()));
        self
    }

    /// Without a rule, a gradient through the op is an error.
    pub(crate) fn gradient(self, rule: GradientRule) -> Self {
        Self { gradient: Some(rule), ..self }
    }

    #[track_caller]
    pub(crate) fn apply(self, inputs: impl Into<Several<Tensor>>) -> Tensor {
        apply_built_in(self, inputs)
    }

    #[track_caller]
    pub(crate) fn apply_many(self, inputs: impl Into<Several<Tensor>>) -> Result<Vec<Tensor>> {
        Ok(apply_built_in_many(self, inputs)?.into_iter().collect())
    }
}

impl Op for Routine {
    fn name(&self) -> &'static str {
        self.op
    }

    fn infer(&self, inputs: &[Tensor]) -> Result<Several<TensorSpec>> {
        (self.shape_rule)(inputs).map(Several::from)
    }

    fn run(&self, inputs: &mut [Tensor], _: &[TensorSpec]) -> Result<Several<Tensor>> {
        (self.kernel)(inputs).map(Several::from)
    }

    fn gradient(&self, op: &Backward, dy: Upstream) -> Result<Gradients> {
        match self.gradient {
            Some(rule) => rule(op, dy),
            None => {
                bail!(NoGradient, "this op has no gradient; `stop_gradient` makes it a constant")
            }
        }
    }
}

impl Primitive for Routine {
    fn runs_on_host(&self) -> bool {
        true
    }

    fn use_of_strings(&self) -> StringUse {
        StringUse::Reads
    }

    fn export(&self, inputs: &[Tensor], outputs: &[TensorSpec]) -> Result<Several<Tensor>> {
        let raw = Raw::new(self.op, inputs);
        self.attrs
            .iter()
            .fold(raw, |raw, (name, value)| raw.attr(name, value.clone()))
            .gives(outputs)
    }
}

impl PartialEq for Routine {
    fn eq(&self, other: &Self) -> bool {
        (self.op, &self.attrs) == (other.op, &other.attrs)
    }
}

impl Eq for Routine {}

impl Hash for Routine {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.attrs.hash(state);
    }
}

impl fmt::Debug for Routine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Routine").field(&self.op).field(&self.attrs).finish()
    }
}

/// The value of an attribute that is plain data.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) enum Setting {
    Bool(bool),
    Int(i64),
    Float(FloatBits),
    Text(Vec<u8>),
    Type(DType),
    Shape(Option<Shape>),
    List(Vec<Self>),
}

macro_rules! settings {
    ($($type:ty: |$value:ident| $setting:expr;)*) => {$(
        impl From<$type> for Setting {
            fn from($value: $type) -> Self {
                $setting
            }
        }
    )*};
}

settings! {
    bool: |flag| Self::Bool(flag);
    i64: |number| Self::Int(number);
    usize: |number| Self::Int(number as i64);
    f64: |number| Self::Float(FloatBits::new(number));
    &str: |text| Self::Text(text.into());
    &[u8]: |bytes| Self::Text(bytes.into());
    DType: |dtype| Self::Type(dtype);
    &Shape: |shape| Self::Shape(Some(shape.clone()));
}

impl<T: Into<Self>> From<Vec<T>> for Setting {
    fn from(items: Vec<T>) -> Self {
        Self::List(items.into_iter().map(Into::into).collect())
    }
}
