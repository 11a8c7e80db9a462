//! The named entry points of a model.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::LazyLock;

use tapeflow_formats::proto::SignatureDef;

use crate::engine::error::{ensure, error, some_of};
use crate::engine::op::Origin;
use crate::engine::tensor::like;
use crate::files::NamedTensors;
use crate::tensorflow::info::TensorInfo;
use crate::tensorflow::{Callable, from_proto};
use crate::{IntoTensor, Result, Tensor};

/// A part of a model's graph that is planned when it is first needed.
pub(super) type Deferred = LazyLock<Result<Callable>, Box<dyn FnOnce() -> Result<Callable> + Send>>;

/// A function of a model from named tensors to named tensors.
///
/// It is an ordinary function: tapes differentiate it, and [`function`](crate::function) and
/// [`Exporter`](super::Exporter) trace through it. Called on its own, it is compiled for each shape
/// of its inputs.
///
/// A sparse or a ragged tensor `x` is the dense tensors `x`, `x_1`, `x_2` and so on: its indices,
/// values and dense shape, or its values and its row splits from the outermost.
pub struct Signature {
    pub(super) name: String,
    /// In the order in which the callable takes and gives them.
    pub(super) inputs: Vec<(String, TensorInfo)>,
    pub(super) outputs: Vec<(String, TensorInfo)>,
    pub(super) defaults: BTreeMap<String, Tensor>,
    pub(super) callable: Deferred,
}

impl Signature {
    /// The name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// What it takes, by name.
    pub fn inputs(&self) -> impl ExactSizeIterator<Item = (&str, &TensorInfo)> {
        self.inputs.iter().map(|(name, info)| (name.as_str(), info))
    }

    /// What it gives, by name.
    pub fn outputs(&self) -> impl ExactSizeIterator<Item = (&str, &TensorInfo)> {
        self.outputs.iter().map(|(name, info)| (name.as_str(), info))
    }

    /// The ops that it needs and tapeflow lacks.
    pub fn unsupported_ops(&self) -> Result<Vec<&str>> {
        Ok(self.callable.as_ref().map_err(Clone::clone)?.missing_ops().collect())
    }

    /// Calls it with a value for each input. A literal takes its input's dtype.
    #[track_caller]
    pub fn call<V: IntoTensor>(
        &self,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, V)>,
    ) -> Result<NamedTensors> {
        let mut given = BTreeMap::new();
        for (name, value) in inputs {
            let name = name.as_ref();
            let dtype =
                self.inputs().find(|(own, _)| *own == name).and_then(|(_, info)| info.dtype());
            let value =
                if let Some(dtype) = dtype { like(value, dtype) } else { value.into_tensor() };
            ensure!(
                given.insert(name.to_owned(), value).is_none(),
                InvalidArgument,
                "the input {name:?} is given twice"
            );
        }
        Origin::scope(Some(Origin::caller()), || self.run(given))
    }

    /// As [`call`](Self::call), in bounded memory where the inputs have many rows.
    ///
    /// The rows are taken a batch at a time, if the graph shows that they are independent and that
    /// their number does not matter. Any other model, such as one with batch statistics, state or
    /// random numbers, gets them all at once. So the results differ at most in their rounding.
    #[track_caller]
    pub fn call_in_batches(&self, inputs: &NamedTensors) -> Result<NamedTensors> {
        Origin::scope(Some(Origin::caller()), || {
            let (callable, arguments) = self.bind(&owned(inputs))?;
            self.named(
                match callable.batches(&arguments, &self.may_vary(), 0..self.outputs.len()) {
                    Some(batches) => batches.run(|batch| callable.call(batch))?,
                    None => callable.call(arguments)?,
                },
            )
        })
    }

    /// `inputs`, cut into batches of bounded memory such that the gradient of the sum of `output`
    /// is the sum of the batches' gradients. If that cannot be shown, there is one batch.
    #[track_caller]
    pub fn gradient_batches(
        &self,
        inputs: &NamedTensors,
        output: &str,
    ) -> Result<Vec<NamedTensors>> {
        let (callable, arguments) = self.bind(&owned(inputs))?;
        let place = self.outputs().position(|(name, _)| name == output);
        let batches = place
            .and_then(|place| callable.batches(&arguments, &self.may_vary(), place..place + 1))
            .filter(|batches| batches.axes[0].is_some() && !batches.has_custom_gradients);
        let Some(batches) = batches else { return Ok(vec![inputs.clone()]) };
        let named = |batch: Vec<Tensor>| {
            let all = self.inputs().map(|(name, _)| name).zip(batch);
            all.filter(|(name, _)| inputs.get(name).is_ok()).collect()
        };
        Ok(batches.iter().map(named).collect())
    }

    /// Whether each input may have any number of rows.
    fn may_vary(&self) -> Vec<bool> {
        let may_vary = |(name, info): (&str, &TensorInfo)| {
            !self.defaults.contains_key(name)
                && info.shape().is_none_or(|shape| shape.iter().next() == Some(None))
        };
        self.inputs().map(may_vary).collect()
    }

    fn run(&self, given: BTreeMap<String, Tensor>) -> Result<NamedTensors> {
        let (callable, arguments) = self.bind(&given)?;
        self.named(callable.call(arguments)?)
    }

    /// What to call, and its arguments.
    fn bind(&self, given: &BTreeMap<String, Tensor>) -> Result<(&Callable, Vec<Tensor>)> {
        let callable = self.callable.as_ref().map_err(Clone::clone)?;
        callable.check()?;
        let mut names = BTreeSet::new();
        if let Some((name, _)) = self.inputs.iter().find(|(name, _)| !names.insert(name)) {
            return Err(error!(Damaged, "two inputs of the signature are called {name:?}"));
        }
        let mismatch = || {
            let expected = some_of(self.inputs().map(|(name, _)| name));
            error!(
                InvalidArgument,
                "the signature {:?} takes {expected}, but is given {}",
                self.name,
                some_of(given.keys().map(String::as_str))
            )
        };
        if !given.keys().all(|name| self.inputs().any(|(own, _)| own == name)) {
            return Err(mismatch());
        }
        let argument = |(name, info): (&str, &TensorInfo)| {
            let value = given.get(name).or(self.defaults.get(name)).ok_or_else(mismatch)?;
            info.check_fit(value.spec()?, format_args!("the input {name:?}"))
                .map(|()| value.clone())
        };
        Ok((callable, self.inputs().map(argument).collect::<Result<_>>()?))
    }

    fn named(&self, results: Vec<Tensor>) -> Result<NamedTensors> {
        let (promised, count) = (self.outputs.len(), results.len());
        ensure!(
            promised == count,
            Unsupported,
            "the signature's {promised} outputs are made of {count} tensors"
        );
        Ok(self
            .outputs()
            .zip(results)
            .map(|((name, info), result)| (name, with_known_sizes(result, info)))
            .collect())
    }
}

/// The values of the inputs that may be left out.
pub(super) fn defaults(definition: Option<&SignatureDef>) -> Result<BTreeMap<String, Tensor>> {
    let defaults = definition.into_iter().flat_map(|definition| &definition.defaults);
    defaults.map(|(name, value)| Ok((name.clone(), from_proto(value)?))).collect()
}

fn owned(inputs: &NamedTensors) -> BTreeMap<String, Tensor> {
    inputs.clone().into_iter().collect()
}

/// Tells a trace the sizes that the file states, and that it could not work out.
pub(super) fn with_known_sizes(result: Tensor, info: &TensorInfo) -> Tensor {
    match (info.shape(), result.shape()) {
        (Some(stated), Ok(found)) if stated.merge(found).is_ok_and(|both| both != *found) => {
            crate::ensure_shape(result, stated.clone())
        }
        _ => result,
    }
}

impl fmt::Debug for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Signature")
            .field("name", &self.name)
            .field("inputs", &self.inputs)
            .field("outputs", &self.outputs)
            .finish()
    }
}
