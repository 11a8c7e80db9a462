//! One of TensorFlow's ops, in a trace that is about to be written.

use std::fmt;
use std::ops::Range;

use tapeflow_formats::DataType;
use tapeflow_formats::proto::{Attr, AttrKind, AttrList, TensorShapeProto};

use crate::error::bail;
use crate::graph::{Body, Parameter, token};
use crate::interop::{dtype_number, shape_proto};
use crate::op::{Backward, Op, Purity, Saved, Several, Upstream, apply_many};
use crate::tensor::owned_specs;
use crate::{DType, Result, Shape, Tensor, TensorSpec, Variable};

/// An op by its name and attributes. It is built up, and then added to the trace by one of the
/// methods that say what it gives. It cannot run.
pub(crate) struct Raw {
    pub(super) op: &'static str,
    pub(super) attrs: Vec<Attr>,
    /// The attributes that name one function, or a list of them.
    pub(super) functions: Vec<(&'static str, Subgraph)>,
    pub(super) function_list: Option<(&'static str, Vec<Subgraph>)>,
    pub(super) rule: Option<Rule>,
    /// Whether TensorFlow's op has no output, and ours a token.
    pub(super) gives_token: bool,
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
pub(super) struct Rule {
    pub(super) function: Subgraph,
    pub(super) kept: usize,
    /// Which of the other inputs it gives a gradient for.
    pub(super) gives: Vec<bool>,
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

    pub(super) fn number(&self) -> i32 {
        match self {
            Self::Tensor(spec) => dtype_number(spec.dtype),
            Self::Handle(_) => DataType::RESOURCE,
            Self::List => DataType::VARIANT,
        }
    }

    pub(super) fn shape(&self) -> TensorShapeProto {
        shape_proto(Some(&self.spec().shape))
    }
}

impl Raw {
    pub(crate) fn new(op: &'static str, inputs: impl Into<Vec<Tensor>>) -> Self {
        Self {
            op,
            attrs: Vec::new(),
            functions: Vec::new(),
            function_list: None,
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

    pub(crate) fn attr(mut self, name: &str, value: impl IntoAttr) -> Self {
        self.attrs.push(value.named(name));
        self
    }

    pub(crate) fn types(self, name: &str, types: &[WireType]) -> Self {
        let dtypes = types.iter().map(WireType::number).collect();
        self.attr(name, AttrList { dtypes, ..AttrList::default() })
    }

    pub(crate) fn output_shapes(self, types: &[WireType]) -> Self {
        let shapes = types.iter().map(WireType::shape).collect();
        self.attr("output_shapes", AttrList { shapes, ..AttrList::default() })
    }

    pub(crate) fn calling(mut self, name: &'static str, function: Subgraph) -> Self {
        self.functions.push((name, function));
        self
    }

    pub(crate) fn choosing(self, name: &'static str, functions: Vec<Subgraph>) -> Self {
        Self { function_list: Some((name, functions)), ..self }
    }

    pub(crate) fn purity(self, purity: Purity) -> Self {
        Self { purity, ..self }
    }

    pub(crate) fn gives(mut self, outputs: &[TensorSpec]) -> Result<Several<Tensor>> {
        self.gives_token = outputs.is_empty();
        self.outputs = if self.gives_token { vec![token().1] } else { outputs.to_vec() };
        let inputs = std::mem::take(&mut self.inputs);
        Ok(apply_many(self, inputs)?.into_iter().take(outputs.len()).collect())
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

    fn purity(&self) -> Purity {
        self.purity
    }
}

impl fmt::Debug for Raw {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Raw").field(&self.op).finish()
    }
}

/// `values`, as the outputs of `op`, with its own rule stored as their gradient. That goes to the
/// `sources` among `inputs`.
pub(crate) fn with_gradient(
    op: &dyn Op,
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
    let body = body.taking(&kept);
    let [inputs, outputs] =
        [&body.parameters, &body.results].map(|all| all.iter().map(WireType::of).collect());
    let rule = Rule { function: Subgraph { body, inputs, outputs }, kept: kept.len(), gives };
    let dtypes: Vec<_> = passed.iter().map(Tensor::dtype).collect();
    let raw = Raw { rule: Some(rule), ..Raw::new("IdentityN", [passed, kept].concat()) };
    Ok(raw.attr("T", dtypes).gives(&specs)?.into_iter().take(values.len()).collect())
}

/// The value of an attribute.
pub(crate) trait IntoAttr {
    fn named(self, name: &str) -> Attr;
}

macro_rules! attributes {
    ($($type:ty: |$value:ident| $kind:expr;)*) => {$(
        impl IntoAttr for $type {
            fn named(self, name: &str) -> Attr {
                let $value = self;
                Attr::new(name, $kind)
            }
        }
    )*};
}

attributes! {
    AttrKind: |kind| kind;
    bool: |flag| AttrKind::Bool(flag);
    i64: |number| AttrKind::Int(number);
    usize: |number| AttrKind::Int(number as i64);
    &str: |text| AttrKind::Text(text.to_owned().into());
    DType: |dtype| AttrKind::DType(dtype_number(dtype));
    &Shape: |shape| AttrKind::Shape(shape_proto(Some(shape)));
    AttrList: |list| AttrKind::List(list.into());
    Vec<usize>: |numbers| {
        let ints = numbers.into_iter().map(|number| number as i64).collect();
        AttrKind::List(AttrList { ints, ..AttrList::default() }.into())
    };
    Vec<DType>: |dtypes| {
        let dtypes = dtypes.into_iter().map(dtype_number).collect();
        AttrKind::List(AttrList { dtypes, ..AttrList::default() }.into())
    };
}
