//! The usual step: a loss of the model's output against labels.

use std::sync::{Arc, OnceLock};

use super::data::Data;
use super::losses::Losses;
use super::step::Step;
use super::trainer::{PAD_BATCHES, Task, Trainer};
use crate::distribute::Strategy;
use crate::engine::error::{ensure, error};
use crate::engine::graph::{flatten, refill};
use crate::engine::ops::cast::cast_if_needed;
use crate::engine::tensor::like;
use crate::neural::labels::without_unit_axis;
use crate::neural::layers::{Layer, Mode, with_penalties};
use crate::neural::metrics::Metric;
use crate::neural::optimizers::Optimizer;
use crate::{DType, Function, GradientTape, Result, Tensor, Traceable};
use crate::{argmax, cast, clip_by_value, concat, expand_dims, function, gather, round};

/// The task of a trainer that was made by [`new`](Trainer::new). Its model maps `X` to `P`, and
/// its labels are `Y`. A batch is `(x, y)`, or `(x, y, weights)` with a weight for each example or
/// for each of its steps.
pub struct Supervised<'a, X = Tensor, Y = Tensor, P: Traceable = Tensor> {
    model: &'a (dyn Layer<X, P> + Sync),
    loss: Box<dyn Fn(Y, P) -> Losses + Send + Sync + 'a>,
    metrics: Vec<OutputMetric<'a, Y, P>>,
    class_weights: Option<Vec<f64>>,
    predict: OnceLock<Function<'a, X, P>>,
}

/// Picks one output, and its labels.
type Pick<'a, Y, P> = dyn Fn(&Y, &P) -> (Tensor, Tensor) + Send + Sync + 'a;

struct OutputMetric<'a, Y, P> {
    name: String,
    metric: Arc<dyn Metric>,
    pick: Box<Pick<'a, Y, P>>,
    is_weighted: bool,
}

/// A batch of inputs and labels, perhaps with weights.
#[derive(Traceable)]
pub struct Labelled<X, Y>(X, Y, Option<Tensor>);

impl<X, Y> From<(X, Y)> for Labelled<X, Y> {
    fn from((x, y): (X, Y)) -> Self {
        Self(x, y, None)
    }
}

impl<X, Y> From<(X, Y, Tensor)> for Labelled<X, Y> {
    fn from((x, y, weights): (X, Y, Tensor)) -> Self {
        Self(x, y, Some(weights))
    }
}

/// A batch that holds a model's input `X`, alone or before its labels.
#[diagnostic::on_unimplemented(message = "the model takes `{X}`, which a batch of `{Self}` lacks")]
pub trait HasInput<X> {
    /// The input.
    fn into_input(self) -> X;
}

impl<X> HasInput<X> for X {
    fn into_input(self) -> X {
        self
    }
}

impl<X, Y> HasInput<X> for (X, Y) {
    fn into_input(self) -> X {
        self.0
    }
}

impl<X, Y> HasInput<X> for (X, Y, Tensor) {
    fn into_input(self) -> X {
        self.0
    }
}

impl<'a, X, Y, P> Trainer<'a, Supervised<'a, X, Y, P>>
where
    X: Traceable + 'a,
    Y: Traceable + 'a,
    P: Traceable<Values = P> + Send + Sync + 'a,
{
    /// A trainer that lowers `loss(labels, output)`, plus the model's
    /// [penalties](crate::layers::with_penalties). The loss function gives [one loss for each
    /// example](Losses). Steps that the model's mask marks as padding count in neither the loss
    /// nor the metrics.
    pub fn new<L: Into<Losses>>(
        model: &'a (impl Layer<X, P> + Sync),
        optimizer: impl Optimizer + 'a,
        loss: impl Fn(Y, P) -> L + Send + Sync + 'a,
    ) -> Self {
        let task = Supervised {
            model,
            loss: Box::new(move |labels, output| loss(labels, output).into()),
            metrics: Vec::new(),
            class_weights: None,
            predict: OnceLock::new(),
        };
        Self::of(model, Box::new(optimizer), task)
    }

    /// Adds a metric of one of several outputs, which `pick` gives after its labels. It is
    /// reported as `OUTPUT_METRIC`.
    #[must_use]
    pub fn metric_of(
        self,
        output: &str,
        metric: impl Metric + 'static,
        pick: impl Fn(&Y, &P) -> (Tensor, Tensor) + Send + Sync + 'a,
    ) -> Self {
        let name = format!("{output}_{}", metric.name());
        let (metric, pick) = (Arc::new(metric), Box::new(pick));
        self.with_metric(OutputMetric { name, metric, pick, is_weighted: false })
    }

    fn with_metric(self, metric: OutputMetric<'a, Y, P>) -> Self {
        self.changed(|setup| setup.task.metrics.push(metric))
    }

    /// The model's output for all of `data`, in inference. Labels are ignored. Among several
    /// ranks, each computes all that it is given.
    #[track_caller]
    pub fn predict(&self, data: impl Data<Batch: HasInput<X>>) -> Result<P> {
        let (setup, model) = (self.setup(), self.setup().task.model);
        let forward = move |x| Ok(model.forward_masked(x, None, Mode::Inference).0);
        let traced = setup
            .task
            .predict
            .get_or_init(|| function(forward).noted_as("`Trainer::predict`", PAD_BATCHES));
        let predict = |x| if setup.is_traced() { traced.call(x) } else { forward(x) };

        let outputs: Vec<P> = Strategy::current().alone(|| {
            data.batches(0, None)?.map(|batch| predict(batch?.into_input())).collect::<Result<_>>()
        })?;
        let first = outputs.first();
        let first = first.ok_or_else(|| error!(InvalidArgument, "the data has no batches"))?;
        let batches: Vec<_> = outputs.iter().map(flatten).collect();
        let joined = (0..batches[0].len()).map(|output| {
            let whole = concat(batches.iter().map(|batch| &batch[output]).collect::<Vec<_>>(), 0);
            whole.check().map(|()| whole)
        });
        Ok(refill(first, joined.collect::<Result<Vec<_>>>()?))
    }
}

impl<'a, X: Traceable + 'a> Trainer<'a, Supervised<'a, X>> {
    /// Adds a metric. As in Keras, it counts all examples alike, whatever their weights.
    #[must_use]
    pub fn metric(self, metric: impl Metric + 'static) -> Self {
        self.with_metric(OutputMetric::of_only_output(metric.name().to_owned(), metric, false))
    }

    /// Adds a metric that counts each example by its weight. It is reported as `weighted_METRIC`.
    #[must_use]
    pub fn weighted_metric(self, metric: impl Metric + 'static) -> Self {
        let name = format!("weighted_{}", metric.name());
        self.with_metric(OutputMetric::of_only_output(name, metric, true))
    }

    /// In training, weights the loss of each example, step or pixel by the entry of its class.
    /// There is one for each class, and two for a binary classifier. The labels are the numbers of
    /// classes, or one-hot.
    #[must_use]
    pub fn class_weights(self, weights: impl IntoIterator<Item = f64>) -> Self {
        self.changed(|setup| setup.task.class_weights = Some(weights.into_iter().collect()))
    }
}

impl OutputMetric<'_, Tensor, Tensor> {
    fn of_only_output(name: String, metric: impl Metric + 'static, is_weighted: bool) -> Self {
        let pick = Box::new(|labels: &Tensor, output: &Tensor| (labels.clone(), output.clone()));
        Self { name, metric: Arc::new(metric), pick, is_weighted }
    }
}

impl<X: Traceable, Y: Traceable, P: Traceable<Values: Send + Sync>> Task
    for Supervised<'_, X, Y, P>
{
    type Batch = Labelled<X, Y>;

    fn step(&self, Labelled(x, y, weights): Labelled<X, Y>, step: &mut Step) -> Result<()> {
        let (mode, optimizer) = (step.mode(), &*step.optimizers[0]);
        let tape = (mode == Mode::Training).then(GradientTape::new);
        let forward = || self.model.forward_masked(x, None, mode);
        let ((output, padding), penalties) = with_penalties(&self.model, forward);
        let outputs = flatten(&output);
        outputs.iter().chain(&padding).try_for_each(Tensor::check)?;
        let is_only_output = outputs.len() == 1;

        let mut weights = Vec::from_iter(weights);
        if let (Some(by_class), Mode::Training) = (&self.class_weights, mode) {
            weights.push(weights_of_classes(by_class, &flatten(&y)[0], &outputs[0])?);
        }
        let picked: Vec<_> = self.metrics.iter().map(|own| (own.pick)(&y, &output)).collect();
        let loss = (self.loss)(y, output).total(&weights, padding.as_ref(), penalties, step)?;
        if let Some(tape) = tape {
            step.minimize(optimizer, tape, &loss)?;
        }

        for (own, (labels, output)) in self.metrics.iter().zip(picked) {
            // One of several outputs may have no steps.
            let has_steps = is_only_output || output.rank()? > 2;
            let factors = weights.iter().filter(|_| own.is_weighted);
            let weights = product(factors.chain(padding.iter().filter(|_| has_steps)))?;
            let sums = own.metric.sums(labels, output, weights);
            step.add_sums(own.name.clone(), Arc::clone(&own.metric), sums);
        }
        Ok(())
    }
}

/// The weight of each label's class. The loss deals with a label that is no class, which it may
/// ignore.
fn weights_of_classes(by_class: &[f64], labels: &Tensor, output: &Tensor) -> Result<Tensor> {
    let scores = if output.rank()? > 1 { output.dim(-1).known() } else { Some(1) };
    let (given, classes) = (by_class.len(), scores.map_or(by_class.len(), |n| n.max(2) as usize));
    ensure!(given == classes, InvalidArgument, "there are {given} weights for {classes} classes");
    for weight in by_class {
        ensure!((0.0..f64::INFINITY).contains(weight), InvalidArgument, "a class weighs {weight}");
    }
    let labels = cast_if_needed(without_unit_axis(labels)?, DType::F32);
    let is_one_hot = labels.rank()? > 1 && labels.rank()? == output.rank()?;
    let class = match is_one_hot {
        true => argmax(labels, -1),
        false => cast(clip_by_value(round(labels), 0, classes - 1), DType::I64),
    };
    Ok(gather(like(by_class.to_vec(), output.dtype().computed_as()), class, 0))
}

/// The product of tensors that share their first axes.
pub(crate) fn product<'a>(factors: impl Iterator<Item = &'a Tensor>) -> Result<Option<Tensor>> {
    let mut factors: Vec<_> = factors.map(without_unit_axis).collect::<Result<_>>()?;
    factors.sort_by_key(|factor| factor.rank().ok());
    let times = |product: Tensor, factor: Tensor| {
        let [fewer, more] = [&product, &factor].map(|x| x.rank().unwrap_or_default());
        (fewer..more).fold(product, |product, _| expand_dims(product, -1)) * factor
    };
    Ok(factors.into_iter().map(|factor| cast_if_needed(factor, DType::F32)).reduce(times))
}
