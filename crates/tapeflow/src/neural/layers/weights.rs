//! How layers make and apply their weights.

use crate::engine::op::compose;
use crate::engine::ops::cast::compose_in_full_precision;
use crate::engine::variable::WeightFunction;
use crate::neural::copying::{Copied, Copier};
use crate::neural::initializers::Initializer;
use crate::{DType, Module, Result, Tensor, Variable};

/// A weight's first value, its penalty and its constraint.
#[derive(Debug, Clone)]
pub(super) struct WeightOptions {
    pub(super) initializer: Initializer,
    regularizer: Option<WeightFunction>,
    constraint: Option<WeightFunction>,
}

impl WeightOptions {
    pub(super) fn new(initializer: Initializer) -> Self {
        Self { initializer, regularizer: None, constraint: None }
    }

    pub(super) fn regularize(
        &mut self,
        penalty: impl Fn(Tensor) -> Tensor + Send + Sync + 'static,
    ) {
        self.regularizer = Some(WeightFunction::new(penalty));
    }

    pub(super) fn constrain(&mut self, project: impl Fn(Tensor) -> Tensor + Send + Sync + 'static) {
        self.constraint = Some(WeightFunction::new(project));
    }

    #[track_caller]
    pub(super) fn build(&self, name: &str, dims: &[usize], dtype: DType) -> Result<Variable> {
        self.holding(name, self.initializer.sample(dims, dtype))
    }

    /// As [`build`](Self::build), for a weight that the layer may do without.
    #[track_caller]
    pub(super) fn build_if(
        &self,
        is_used: bool,
        name: &str,
        dims: &[usize],
        dtype: DType,
    ) -> Result<Option<Variable>> {
        if is_used { self.build(name, dims, dtype).map(Some) } else { Ok(None) }
    }

    /// The weight, starting from `value` in place of the initializer's.
    #[track_caller]
    pub(super) fn holding(&self, name: &str, value: Tensor) -> Result<Variable> {
        let mut builder = Variable::builder(value).name(name);
        if let Some(penalty) = self.regularizer.clone() {
            builder = builder.regularizer(move |weight| penalty.call(weight));
        }
        if let Some(project) = self.constraint.clone() {
            builder = builder.constraint(move |weight| project.call(weight));
        }
        builder.build()
    }
}

/// A weight that a layer may do without, although its accessor promises a variable. One that is
/// absent holds the value that changes nothing, and no list of variables or checkpoint has it.
#[derive(Debug)]
pub(crate) struct OptionalWeight {
    variable: Variable,
    absent_value: Option<Initializer>,
}

impl OptionalWeight {
    pub(super) fn present(variable: Variable) -> Self {
        Self { variable, absent_value: None }
    }

    #[track_caller]
    pub(super) fn absent(value: Initializer, dims: &[usize], dtype: DType) -> Result<Self> {
        let variable = Variable::builder(value.sample(dims, dtype)).trainable(false).build()?;
        Ok(Self { variable, absent_value: Some(value) })
    }

    /// `given`, or else an absent weight of this `value`.
    #[cfg(feature = "keras")]
    pub(super) fn of(
        given: Option<Variable>,
        value: Initializer,
        dims: &[usize],
        dtype: DType,
    ) -> Result<Self> {
        given.map_or_else(|| Self::absent(value, dims, dtype), |own| Ok(Self::present(own)))
    }

    pub(super) fn variable(&self) -> &Variable {
        &self.variable
    }

    /// An absent weight is a constant, so an exported model does not depend on its variable.
    #[track_caller]
    pub(super) fn value(&self) -> Tensor {
        match (&self.absent_value, self.variable.shape()) {
            (Some(value), Some(shape)) => value.sample(shape.clone(), self.variable.dtype()),
            _ => self.variable.value(),
        }
    }
}

impl Module for OptionalWeight {
    fn children(&self, _: &mut dyn FnMut(&str, &dyn Module)) {}

    fn as_variable(&self) -> Option<&Variable> {
        self.absent_value.is_none().then_some(&self.variable)
    }

    fn copy_with(&self, copier: &mut Copier) -> Result<Copied> {
        let variable = copier.twin(&self.variable);
        Ok(Copied::new(Self { variable, absent_value: self.absent_value.clone() }))
    }
}

/// The size of an axis of a layer's weight.
pub(super) fn axis_len(weight: &Variable, axis: usize) -> usize {
    weight.shape().and_then(|shape| shape.size(axis)).expect("a layer's weights have known shapes")
}

/// The sizes of a weight that is given to a layer, whose `N` axes `layout` names.
pub(super) fn sizes_of<const N: usize>(weight: &Tensor, layout: &str) -> Result<[usize; N]> {
    weight.dtype().require(DType::is_differentiable)?;
    let dims = weight.shape()?.of_rank::<N>(layout).and(weight.dims())?;
    Ok(std::array::from_fn(|axis| dims[axis]))
}

/// `linear(x, kernel) + bias`, which in half precision is rounded once.
#[track_caller]
pub(super) fn affine(
    layer: &'static str,
    x: Tensor,
    kernel: &Variable,
    bias: Option<&Variable>,
    linear: impl FnOnce(Tensor, Tensor) -> Result<Tensor>,
) -> Tensor {
    match bias {
        Some(bias) => {
            let inputs = [x, kernel.value(), bias.value()];
            compose_in_full_precision(layer, inputs, |[x, kernel, bias]| {
                Ok(linear(x, kernel)? + bias)
            })
        }
        None => compose(layer, [x, kernel.value()], |[x, kernel]| linear(x, kernel)),
    }
}
