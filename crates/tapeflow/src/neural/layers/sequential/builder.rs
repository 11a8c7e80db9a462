//! Making a model layer by layer, and finding each one's input on the way.

use std::any::{Any, type_name};
use std::collections::HashSet;
use std::fmt;
use std::panic::Location;
use std::sync::Arc;

use super::lambda::{DropMask, Map};
use super::model::Sequential;
use super::step::{AnyLayer, Step, apply, bare_name, kind_of, snake_case};
use crate::engine::autodiff::without_recording;
use crate::engine::error::{bail, ensure, error};
use crate::engine::graph::collecting_penalties;
use crate::engine::graph::trace::Trace;
use crate::engine::op::{NodeName, Origin, try_compose};
use crate::neural::layers::{Embedding, Layer, Mode};
use crate::{DType, Error, Result, Shape, Tensor, TensorSpec, Variable};

impl Sequential {
    /// Starts a model for examples of this shape, which leaves out the batch. A size that may vary,
    /// such as a number of steps, is -1.
    pub fn builder(example: impl Into<Shape>) -> SequentialBuilder {
        let batch = [None].into_iter().chain(example.into().iter()).collect();
        SequentialBuilder {
            input: TensorSpec::of(DType::F32, batch),
            entries: Vec::new(),
            made: Vec::new(),
            failure: None,
        }
    }
}

/// The layers of a [`Sequential`] model so far. If one cannot be added, [`build`](Self::build) says
/// which and why.
///
/// The methods that are named after layers add them with their defaults, in the dtype of their
/// input. [`with`](Self::with) adds any layer, with any options.
#[must_use = "call `build` to make the model"]
pub struct SequentialBuilder {
    input: TensorSpec,
    /// Every layer that was asked for.
    entries: Vec<Entry>,
    /// Those before the first that failed.
    made: Vec<(Box<dyn AnyLayer>, Flow)>,
    failure: Option<Failure>,
}

enum Failure {
    OfLayer(Error),
    /// The rule that a call of the builder broke.
    Misuse(&'static str),
}

struct Entry {
    name: Option<String>,
    kind: &'static str,
    line: &'static Location<'static>,
}

/// What passes from one layer to the next.
#[derive(Clone)]
struct Flow {
    values: TensorSpec,
    mask: Option<TensorSpec>,
    /// Whether the layer that made it used a variable.
    uses_variables: bool,
}

impl SequentialBuilder {
    /// The dtype of the examples, which is set before the first layer. By default, `f32`, or `i32`
    /// for a model that starts with an [`Embedding`].
    pub fn input_dtype(mut self, dtype: DType) -> Self {
        self.input.dtype = dtype;
        let is_first = self.entries.is_empty();
        self.requiring(is_first, "`input_dtype` comes before the first layer")
    }

    /// Adds a layer that has been made already: a built-in one, your own, or another model.
    #[track_caller]
    pub fn layer(mut self, layer: impl Layer + Send + Sync + 'static) -> Self {
        if let Some(inner) = (&layer as &dyn Any).downcast_ref::<Sequential>() {
            self.prefer_input(inner.input.dtype);
        }
        self.push(kind_of(&layer), |_| Ok(Box::new(layer)))
    }

    /// Adds the layer that `make` gives for the size of the last axis of its input.
    ///
    /// ```
    /// use tapeflow::layers::{Conv2D, Sequential};
    /// use tapeflow::nn::Padding;
    ///
    /// let model = Sequential::builder([28, 28, 1])
    ///     .with(|channels| Conv2D::builder(channels, 16, [3, 3]).padding(Padding::Same).build())
    ///     .build()?;
    /// # Ok::<(), tapeflow::Error>(())
    /// ```
    #[track_caller]
    pub fn with<L: Layer + Send + Sync + 'static>(
        self,
        make: impl FnOnce(usize) -> Result<L>,
    ) -> Self {
        self.sized(|features, _| make(features))
    }

    /// Adds a function, such as an activation. The model does not know of any variables in it,
    /// and cannot be [copied](crate::Module::copy) if there are some.
    ///
    /// A mask is passed on. A function that may have summed over the steps refuses it.
    #[track_caller]
    pub fn map(self, function: impl Fn(Tensor) -> Tensor + Send + Sync + 'static) -> Self {
        self.layer(Map(Arc::new(function)))
    }

    /// Has the layers that follow treat padding as real steps. Keras does this by itself before a
    /// layer that cannot use a mask, such as a convolution. Here such a layer refuses the mask.
    #[track_caller]
    pub fn drop_mask(self) -> Self {
        self.layer(DropMask)
    }

    /// Names the layer that was added last. By default a layer is named after its type, as `dense`,
    /// `dense_1` and `conv2d` are.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        let is_named = self.entries.last_mut().map(|last| last.name = Some(name.into())).is_some();
        self.requiring(is_named, "`name` comes after the layer that it names")
    }

    /// Makes the model.
    #[track_caller]
    pub fn build(self) -> Result<Sequential> {
        let Self { input, entries, made, failure } = self;
        try_compose("Sequential", [], |[]| {
            let names = names(&entries)?;
            let label = |at: usize| format!("layer {at} {:?} ({})", names[at], entries[at].kind);
            match failure {
                Some(Failure::OfLayer(error)) => return Err(error.within(label(made.len()))),
                Some(Failure::Misuse(rule)) => bail!(InvalidArgument, "{rule}"),
                None => ensure!(!made.is_empty(), InvalidArgument, "a model needs a layer"),
            }
            let step = |(at, (layer, flow)): (usize, (Box<dyn AnyLayer>, Flow))| Step {
                name: names[at].clone(),
                kind: entries[at].kind,
                label: NodeName::new(&label(at)),
                line: entries[at].line,
                hides_variables: flow.uses_variables && (&*layer as &dyn Any).is::<Map>(),
                layer,
                output: flow.values.shape,
            };
            Ok(Sequential { input, steps: made.into_iter().enumerate().map(step).collect() })
        })
    }

    /// As [`with`](Self::with), for a layer whose weights take the dtype of its input.
    #[track_caller]
    pub(super) fn sized<L: AnyLayer>(self, make: impl FnOnce(usize, DType) -> Result<L>) -> Self {
        self.made_for(|input| {
            let shape = &input.shape;
            let features = shape.iter().skip(1).last().flatten().ok_or_else(|| {
                error!(Shape, "the layer needs the size of the last axis of its input, {shape}")
            });
            make(features?, if input.dtype.is_floating() { input.dtype } else { DType::F32 })
        })
    }

    /// Adds the layer that `make` gives for a batch of its input.
    #[track_caller]
    pub(super) fn made_for<L: AnyLayer>(self, make: impl FnOnce(&TensorSpec) -> Result<L>) -> Self {
        self.push(bare_name(type_name::<L>()), |input| Ok(Box::new(make(input)?)))
    }

    #[track_caller]
    fn push(
        mut self,
        kind: &'static str,
        make: impl FnOnce(&TensorSpec) -> Result<Box<dyn AnyLayer>>,
    ) -> Self {
        if kind == bare_name(type_name::<Embedding>()) {
            self.prefer_input(DType::I32);
        }
        self.entries.push(Entry { name: None, kind, line: Location::caller() });
        if self.failure.is_none() {
            let first = || Flow { values: self.input.clone(), mask: None, uses_variables: false };
            let input = self.made.last().map_or_else(first, |(_, output)| output.clone());
            let origin = Origin::caller();
            let made = Origin::scope(Some(origin), || {
                let layer = make(&input.values)?;
                input.through(&*layer).map(|output| (layer, output))
            });
            match made {
                Ok(made) => self.made.push(made),
                Err(error) => self.failure = Some(Failure::OfLayer(error.at(kind, [], origin))),
            }
        }
        self
    }

    /// Lets the first layer replace the default dtype of the examples.
    fn prefer_input(&mut self, dtype: DType) {
        if self.entries.is_empty() && self.input.dtype == DType::F32 {
            self.input.dtype = dtype;
        }
    }

    fn requiring(mut self, condition: bool, rule: &'static str) -> Self {
        if !condition {
            self.failure.get_or_insert(Failure::Misuse(rule));
        }
        self
    }
}

impl Flow {
    /// What `layer` makes of this. It is traced, so nothing is computed, drawn or assigned.
    fn through(self, layer: &dyn AnyLayer) -> Result<Self> {
        self.values.shape.check_limits()?;
        let trace = Arc::new(Trace::default());
        let input = (trace.symbol(self.values), self.mask.map(|mask| trace.symbol(mask)));
        let traced = || trace.enter(|| apply(layer, input, Mode::Inference));
        // The layer's penalties are symbolic too, and must reach no loss.
        let (y, mask) = collecting_penalties(|| without_recording(traced)).0?;
        let spec = |x: Tensor| x.spec_unchecked().clone();
        let is_variable = |input: &Tensor| Variable::of_handle(input).is_some();
        let uses_variables =
            trace.contents().nodes.iter().any(|node| node.inputs.iter().any(is_variable));
        Ok(Self { values: spec(y), mask: mask.map(spec), uses_variables })
    }
}

/// The names that were given, and for the other layers the first that is free for their kind.
fn names(entries: &[Entry]) -> Result<Vec<String>> {
    let mut taken = HashSet::new();
    for name in entries.iter().filter_map(|entry| entry.name.as_ref()) {
        let is_one_part = !name.is_empty() && !name.contains('/');
        ensure!(
            is_one_part,
            InvalidArgument,
            "a name is not empty and has no slash, unlike {name:?}"
        );
        ensure!(taken.insert(name.clone()), InvalidArgument, "two layers are called {name:?}");
    }
    let mut free_name = |kind| {
        let (base, mut suffix) = (snake_case(kind), 0);
        let mut name = base.clone();
        while !taken.insert(name.clone()) {
            suffix += 1;
            name = format!("{base}_{suffix}");
        }
        name
    };
    let name = |entry: &Entry| entry.name.clone().unwrap_or_else(|| free_name(entry.kind));
    Ok(entries.iter().map(name).collect())
}

impl fmt::Debug for SequentialBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.entries.iter().map(|entry| entry.kind)).finish()
    }
}
