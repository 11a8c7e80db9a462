//! Running a list of layers, and finding one in it.

use std::any::{Any, type_name};
use std::fmt;

use super::step::{Step, apply, bare_name};
use super::summary::Summary;
use crate::engine::error::{error, some_of};
use crate::engine::op::try_compose;
use crate::neural::copying::{Copied, Copier};
use crate::neural::layers::masking::losing_mask;
use crate::neural::layers::{Layer, Mode};
use crate::{Module, Result, Tensor, TensorSpec};

/// A model that applies its layers in turn. It is told the shape of one example, and finds the size
/// of each layer's input.
///
/// ```
/// use tapeflow::layers::{Dense, Layer, Mode, Sequential};
/// use tapeflow::{self as tf, Module, nn};
///
/// let model = Sequential::builder([4]).dense(16).map(nn::relu).dense(3).name("head").build()?;
///
/// let x = tf::ones([5, 4], tf::DType::F32);
/// assert_eq!(model.forward(x, Mode::Inference).dims()?, [5, 3]);
/// assert_eq!(model.layer::<Dense>("head")?.kernel().value().dims()?, [16, 3]);
/// assert_eq!(model.named_variables()[0].0, "dense/kernel");
/// # Ok::<(), tf::Error>(())
/// ```
///
/// A layer's variables are saved under its [name](super::SequentialBuilder::name), so a checkpoint
/// still fits after a layer without variables has been put in.
pub struct Sequential {
    /// A batch of examples.
    pub(super) input: TensorSpec,
    pub(crate) steps: Vec<Step>,
}

impl Sequential {
    /// The dtype and shape of a batch of examples, as the signature of a traced function needs it.
    pub fn input_spec(&self) -> &TensorSpec {
        &self.input
    }

    /// The layers with their names, in order.
    pub fn layers(
        &self,
    ) -> impl DoubleEndedIterator<Item = (&str, &(dyn Layer + Send + Sync))> + ExactSizeIterator
    {
        self.steps.iter().map(|step| (&*step.name, &*step.layer as _))
    }

    /// The layer called `name`, which must be an `L`.
    #[track_caller]
    pub fn layer<L: Layer + 'static>(&self, name: &str) -> Result<&L> {
        self.layer_at(self.index_of(name)?)
    }

    /// As [`layer`](Self::layer), to change the layer, as [`Lora`](crate::layers::Lora) does.
    #[track_caller]
    pub fn layer_mut<L: Layer + 'static>(&mut self, name: &str) -> Result<&mut L> {
        let index = self.index_of(name)?;
        self.layer_at::<L>(index)?;
        let layer: &mut dyn Any = &mut *self.steps[index].layer;
        Ok(layer.downcast_mut().expect("its type was checked"))
    }

    #[track_caller]
    fn index_of(&self, name: &str) -> Result<usize> {
        try_compose("Sequential", [], |[]| {
            self.steps.iter().position(|step| step.name == name).ok_or_else(|| {
                let names = some_of(self.layers().map(|(name, _)| name));
                error!(NotFound, "no layer is called {name:?}; there are {names}")
            })
        })
    }

    /// The layer at `index`, which must be an `L`. Functions count as layers.
    #[track_caller]
    pub fn layer_at<L: Layer + 'static>(&self, index: usize) -> Result<&L> {
        try_compose("Sequential", [], |[]| {
            let count = self.steps.len();
            let missing = || error!(OutOfRange, "there is no layer {index} among {count}");
            downcast(self.steps.get(index).ok_or_else(missing)?)
        })
    }

    /// A table of the layers, with the shapes of their results and the numbers of their parameters.
    pub fn summary(&self) -> Summary {
        Summary::of(&self.steps)
    }

    fn run(&self, x: Tensor, mask: Option<Tensor>, mode: Mode) -> Result<(Tensor, Option<Tensor>)> {
        // The dtype is left to the first layer, which may take several, as an embedding does.
        let (found, expected) = (x.spec()?, TensorSpec::of(x.dtype(), self.input.shape.clone()));
        self.steps[0].scope(|| expected.check_fit(found, "the model's input"))?;
        let advance = |flow, step: &Step| step.scope(|| apply(&*step.layer, flow, mode));
        self.steps.iter().try_fold((x, mask), advance)
    }
}

fn downcast<L: 'static>(step: &Step) -> Result<&L> {
    (&*step.layer as &dyn Any).downcast_ref().ok_or_else(|| {
        let (label, wanted) = (step.label.text(), bare_name(type_name::<L>()));
        error!(InvalidArgument, "{label} was not added as a `{wanted}`")
    })
}

impl Layer for Sequential {
    /// In training it is an error if the result has a mask, which the loss would then lack.
    #[track_caller]
    fn forward(&self, x: Tensor, mode: Mode) -> Tensor {
        match self.forward_masked(x, None, mode) {
            (y, Some(_)) if mode == Mode::Training => losing_mask(y.dtype()),
            (y, _) => y,
        }
    }

    fn forward_masked(
        &self,
        x: Tensor,
        mask: Option<Tensor>,
        mode: Mode,
    ) -> (Tensor, Option<Tensor>) {
        let dtype = x.dtype();
        self.run(x, mask, mode).unwrap_or_else(|error| (Tensor::failed(dtype, error), None))
    }
}

impl Module for Sequential {
    fn children(&self, visit: &mut dyn FnMut(&str, &dyn Module)) {
        self.steps.iter().for_each(|step| visit(&step.name, &*step.layer));
    }

    fn copy_with(&self, copier: &mut Copier) -> Result<Copied> {
        let steps = self.steps.iter().map(|step| step.copy(copier)).collect::<Result<_>>()?;
        Ok(Copied::new(Self { input: self.input.clone(), steps }))
    }
}

impl fmt::Debug for Sequential {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names: Vec<_> = self.layers().map(|(name, _)| name).collect();
        f.debug_struct("Sequential").field("input", &self.input).field("layers", &names).finish()
    }
}
