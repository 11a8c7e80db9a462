//! One of TensorFlow's ops, as [`Primitive::export`] describes it to a file's writer.

use std::fmt;
use std::ops::Range;

use crate::engine::error::bail;
use crate::engine::graph::{Body, Parameter, token};
use crate::engine::op::{
    Backward, Op, Primitive, Purity, Saved, Setting, Several, Upstream, apply_opaque_many,
};
use crate::engine::tensor::owned_specs;
use crate::{DType, Result, Tensor, TensorSpec, Variable};

/// A TensorFlow op, by its name and attributes. Build one up, and then add it to the trace with
/// `gives`, `gives_one` or `has_effect`. It cannot run.
pub(crate) struct Raw {
    pub(crate) op: &'static str,
    pub(crate) attrs: Vec<(String, Attribute)>,
    pub(crate) rule: Option<GradientFunction>,
    /// Whether TensorFlow's op has no output, so that this one gives a token instead.
    pub(crate) gives_token: bool,
    inputs: Vec<Tensor>,
    outputs: Vec<TensorSpec>,
    purity: Purity,
}

/// What goes along an edge of one of TensorFlow's graphs.
#[derive(Clone)]
pub(crate) enum WireType {
    Tensor(TensorSpec),
    Handle(Variable),
    List,
}

/// The body of a function, with the types that it takes and gives.
pub(crate) struct Subgraph {
    pub(crate) body: Body,
    pub(crate) inputs: Vec<WireType>,
    pub(crate) outputs: Vec<WireType>,
}

/// A gradient that is stored as a function. It takes the gradients of the op's outputs and then the
/// op's last `kept` inputs, which TensorFlow's op does not have.
pub(crate) struct GradientFunction {
    pub(crate) function: Subgraph,
    pub(crate) kept: usize,
    /// For each of the inputs that are not kept, whether the function returns its gradient.
    pub(crate) gives: Vec<bool>,
}

impl WireType {
    pub(crate) fn of(tensor: &Tensor) -> Self {
        match Variable::of_handle(tensor) {
            Some(variable) => Self::Handle(variable.clone()),
            None => Self::Tensor(tensor.spec_unchecked().clone()),
        }
    }

    pub(crate) fn spec(&self) -> TensorSpec {
        if let Self::Tensor(spec) = self { spec.clone() } else { Tensor::OPAQUE }
    }
}

impl Raw {
    pub(crate) fn new(op: &'static str, inputs: impl Into<Vec<Tensor>>) -> Self {
        Self {
            op,
            attrs: Vec::new(),
            rule: None,
            gives_token: false,
            inputs: inputs.into(),
            outputs: Vec::new(),
            purity: Purity::Pure,
        }
    }

    /// As [`new`](Self::new), with the dtype of the first input as the attribute `T`.
    pub(crate) fn of(op: &'static str, inputs: impl Into<Vec<Tensor>>) -> Self {
        let inputs = inputs.into();
        let dtype = inputs[0].dtype();
        Self::new(op, inputs).attr("T", dtype)
    }

    pub(crate) fn attr(mut self, name: &str, value: impl Into<Attribute>) -> Self {
        self.attrs.push((name.to_owned(), value.into()));
        self
    }

    pub(crate) fn purity(self, purity: Purity) -> Self {
        Self { purity, ..self }
    }

    pub(crate) fn gives(mut self, outputs: &[TensorSpec]) -> Result<Several<Tensor>> {
        self.gives_token = outputs.is_empty();
        self.outputs = if self.gives_token { vec![token().1] } else { outputs.to_vec() };
        let inputs = std::mem::take(&mut self.inputs);
        Ok(apply_opaque_many(self, inputs)?.into_iter().take(outputs.len()).collect())
    }

    pub(crate) fn gives_one(self, spec: TensorSpec) -> Tensor {
        Tensor::or_failed(spec.dtype, self.gives(&[spec]).map(|outputs| outputs[0].clone()))
    }

    /// Adds an op that has no output, and gives a token.
    pub(crate) fn has_effect(self) -> Tensor {
        Tensor::or_failed(DType::Bool, self.purity(Purity::Changes).gives(&[]).map(|_| token().0))
    }
}

impl Op for Raw {
    fn name(&self) -> &'static str {
        self.op
    }

    fn infer(&self, _: &[Tensor]) -> Result<Several<TensorSpec>> {
        Ok(self.outputs.clone().into())
    }

    fn run(&self, _: &mut [Tensor], _: &[TensorSpec]) -> Result<Several<Tensor>> {
        bail!(Unsupported, "this op is only for writing to a file")
    }
}

impl Primitive for Raw {
    fn purity(&self) -> Purity {
        self.purity
    }
}

impl fmt::Debug for Raw {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Raw").field(&self.op).finish()
    }
}

/// Exports `values` as the outputs of `op`, with the op's rule stored as their gradient function.
/// The gradients go to the `sources` among `inputs`.
pub(crate) fn with_gradient(
    op: &dyn Primitive,
    inputs: &[Tensor],
    values: &[Tensor],
    sources: Range<usize>,
) -> Result<Several<Tensor>> {
    let is_source =
        |input: usize| sources.contains(&input) && inputs[input].dtype().is_differentiable();
    let wanted: Vec<_> = (0..inputs.len()).map(is_source).collect();
    let sources: Vec<_> = (0..inputs.len()).filter(|&input| wanted[input]).collect();
    let passed: Vec<_> =
        values.iter().chain(sources.iter().map(|&input| &inputs[input])).cloned().collect();
    let specs: Vec<_> = owned_specs(&passed)?;
    let (body, gives) = Body::trace(specs.iter().cloned().map(Parameter::Tensor), |dy| {
        let [inputs, outputs] =
            [inputs, values].map(|kept| kept.iter().cloned().map(Saved::Value).collect::<Vec<_>>());
        let flows = |dy: &Tensor| dy.dtype().is_differentiable().then(|| dy.clone());
        let mut dy: Vec<_> = dy[..values.len()].iter().map(flows).collect();
        let backward = Backward { inputs: &inputs, outputs: &outputs, wanted: &wanted };
        let gradients =
            op.gradient(&backward, Upstream { gradients: &mut dy, outputs: &outputs })?;
        let gradients: Vec<_> =
            sources.iter().map(|&input| gradients.get(input).cloned().flatten()).collect();
        let gives =
            values.iter().map(|_| false).chain(gradients.iter().map(Option::is_some)).collect();
        Ok((gradients.into_iter().flatten().collect(), gives))
    })?;
    let mut kept = body.captures();
    kept.retain(|capture| !capture.has_value() || capture.is_opaque());
    let body = body.with_extra_parameters(&kept);
    let [inputs, outputs] =
        [&body.parameters, &body.results].map(|all| all.iter().map(WireType::of).collect());
    let rule =
        GradientFunction { function: Subgraph { body, inputs, outputs }, kept: kept.len(), gives };
    let dtypes: Vec<_> = passed.iter().map(Tensor::dtype).collect();
    let raw = Raw { rule: Some(rule), ..Raw::new("IdentityN", [passed, kept].concat()) };
    Ok(raw.attr("T", dtypes).gives(&specs)?.into_iter().take(values.len()).collect())
}

/// The value of one of a [`Raw`] op's attributes.
pub(crate) enum Attribute {
    Plain(Setting),
    Type(WireType),
    Types(Vec<WireType>),
    /// The shapes of these wires.
    Shapes(Vec<WireType>),
    Function(Box<Subgraph>),
    Functions(Vec<Subgraph>),
}

impl<T: Into<Setting>> From<T> for Attribute {
    fn from(value: T) -> Self {
        Self::Plain(value.into())
    }
}

impl From<&[WireType]> for Attribute {
    fn from(types: &[WireType]) -> Self {
        Self::Types(types.to_vec())
    }
}

impl From<Subgraph> for Attribute {
    fn from(function: Subgraph) -> Self {
        Self::Function(function.into())
    }
}

impl From<Vec<Subgraph>> for Attribute {
    fn from(functions: Vec<Subgraph>) -> Self {
        Self::Functions(functions)
    }
}
