//! A model with its optimizers and its traced steps.

use std::sync::{Arc, OnceLock};

use super::data::Data;
use super::measures::Measures;
use super::parts::{Feed, Part};
use super::step::Step;
use super::sums::{Measured, Sums};
use crate::distribute::Strategy;
use crate::engine::error::ensure;
use crate::engine::op::try_compose;
use crate::neural::layers::Mode;
use crate::neural::optimizers::Optimizer;
use crate::{Function, Module, Result, Tensor, Traceable, constant, function};

/// Fits a model to data, and evaluates it. [`new`](Self::new) makes one from a loss, and
/// [`with_step`](Self::with_step) from a step of one's own.
///
/// Its steps are traced. It runs on the [`device`](crate::device) that it is called on, and inside
/// [`distribute::run`](crate::distribute::run) on all ranks.
pub struct Trainer<'a, T: Task> {
    setup: Arc<Setup<'a, T>>,
    /// The step for each [`Mode`]. They are made at their first use, since they share the setup.
    steps: [OnceLock<StepFunction<'a, T::Batch>>; 2],
}

/// The advice for a trainer that keeps being traced again. Its user cannot give it a signature.
pub(super) const PAD_BATCHES: &str = "Pad the batches to a few shapes";

/// It takes a batch and, among several ranks, the number of rows that count.
pub(super) type StepFunction<'a, B> = Function<'a, (B, Option<Tensor>), Measured>;

/// What a trainer does with a batch: [`Supervised`](super::Supervised) or [`OwnStep`].
pub trait Task: Send + Sync {
    /// What one step takes.
    type Batch: Traceable;

    #[doc(hidden)]
    fn step(&self, batch: Self::Batch, step: &mut Step) -> Result<()>;
}

pub(super) struct Setup<'a, T> {
    pub(super) model: &'a (dyn Module + Sync),
    pub(super) optimizers: Vec<Box<dyn Optimizer + 'a>>,
    pub(super) task: T,
    is_traced: bool,
}

/// The task of a trainer that was made [`with_step`](Trainer::with_step), on batches of `B`.
pub struct OwnStep<'a, B>(Box<StepClosure<'a, B>>);

type StepClosure<'a, B> = dyn Fn(B, &mut Step) -> Result<()> + Send + Sync + 'a;

impl<B: Traceable> Task for OwnStep<'_, B> {
    type Batch = B;

    fn step(&self, batch: B, step: &mut Step) -> Result<()> {
        self.0(batch, step)
    }
}

impl<'a, B: Traceable + 'a> Trainer<'a, OwnStep<'a, B>> {
    /// A trainer that runs `step` on each batch, in training and in evaluation alike. `model` holds
    /// all variables that a checkpoint is to keep.
    ///
    /// ```
    /// use tapeflow::optimizers::Adam;
    /// use tapeflow::{self as tf, GradientTape, Module, Tensor, layers::Dense, train::Trainer};
    ///
    /// let coder = (Dense::new(4, 2)?, Dense::new(2, 4)?);
    /// let adam = Adam::new(&coder.trainable_variables(), 0.01)?;
    /// let trainer = Trainer::with_step(&coder, &adam, |x: Tensor, step| {
    ///     let tape = GradientTape::new();
    ///     let loss = tf::reduce_mean(tf::square(coder.1.call(coder.0.call(&x)) - &x), ..);
    ///     step.record("loss", &loss);
    ///     step.minimize(&adam, tape, &loss)
    /// });
    ///
    /// let losses = trainer.fit(tf::ones([64, 4], tf::DType::F32)).epochs(3).run()?.get("loss")?;
    /// assert!(losses[2] < losses[0]);
    /// # Ok::<(), tf::Error>(())
    /// ```
    pub fn with_step(
        model: &'a (impl Module + Sync),
        optimizer: impl Optimizer + 'a,
        step: impl Fn(B, &mut Step) -> Result<()> + Send + Sync + 'a,
    ) -> Self {
        Self::of(model, Box::new(optimizer), OwnStep(Box::new(step)))
    }

    /// Adds another optimizer that the step uses, as a GAN's does. Callbacks act on the first.
    #[must_use]
    pub fn also_optimizer(self, optimizer: impl Optimizer + 'a) -> Self {
        self.changed(|setup| setup.optimizers.push(Box::new(optimizer)))
    }
}

impl<'a, T: Task + 'a> Trainer<'a, T> {
    pub(super) fn of(
        model: &'a (dyn Module + Sync),
        optimizer: Box<dyn Optimizer + 'a>,
        task: T,
    ) -> Self {
        let setup = Setup { model, optimizers: vec![optimizer], task, is_traced: true };
        Self { setup: Arc::new(setup), steps: Default::default() }
    }

    pub(super) fn changed(mut self, change: impl FnOnce(&mut Setup<'a, T>)) -> Self {
        self.steps = Default::default();
        change(Arc::get_mut(&mut self.setup).expect("only the steps share the setup"));
        self
    }

    /// With `false`, steps run op by op, so that they may read and print values.
    #[must_use]
    pub fn traced(self, is_traced: bool) -> Self {
        self.changed(|setup| setup.is_traced = is_traced)
    }

    /// The optimizer, or the first of several.
    pub fn optimizer(&self) -> &(impl Optimizer + 'a) {
        &self.setup.optimizers[0]
    }

    /// The loss and the metrics over all of `data`, in inference.
    #[track_caller]
    pub fn evaluate(&self, data: impl Data<Batch: Into<T::Batch>>) -> Result<Measures> {
        try_compose("Trainer", [], |[]| Strategy::current().broadcast(&self.setup.model))?;
        self.stepper().evaluate(&data)
    }

    pub(super) fn setup(&self) -> &Setup<'a, T> {
        &self.setup
    }

    pub(super) fn stepper(&self) -> &dyn Stepper<T::Batch> {
        self
    }

    fn function(&self, mode: Mode) -> &StepFunction<'a, T::Batch> {
        self.steps[usize::from(mode == Mode::Training)].get_or_init(|| {
            let setup = Arc::clone(&self.setup);
            function(move |argument| setup.step(argument, mode))
                .noted_as("a `Trainer`'s step", PAD_BATCHES)
        })
    }
}

impl<T: Task> Setup<'_, T> {
    pub(super) fn is_traced(&self) -> bool {
        self.is_traced
    }

    fn step(&self, (batch, rows): (T::Batch, Option<Tensor>), mode: Mode) -> Result<Measured> {
        let mut step = Step::new(mode, &self.optimizers, rows);
        self.task.step(batch, &mut step)?;
        step.finish()
    }
}

/// A trainer, as the loop over the epochs needs it.
pub(super) trait Stepper<B> {
    /// Takes one step, and gives its sums over all ranks.
    fn step(&self, part: Part<B>, mode: Mode) -> Result<Sums>;

    /// Has `writer` draw the training step, if that is traced.
    #[cfg(feature = "files")]
    fn draw(&self, part: &Part<B>, writer: &crate::summary::Writer) -> Result<()>;

    fn evaluate(&self, data: &dyn Feed<B>) -> Result<Measures> {
        let (mut sums, mut is_empty) = (Sums::default(), true);
        for part in data.parts(0, None)? {
            sums.add(&self.step(part?, Mode::Inference)?)?;
            is_empty = false;
        }
        ensure!(!is_empty, InvalidArgument, "the data to evaluate on has no batches");
        Ok(sums.measures())
    }
}

impl<'a, T: Task + 'a> Stepper<T::Batch> for Trainer<'a, T> {
    fn step(&self, Part { batch, rows }: Part<T::Batch>, mode: Mode) -> Result<Sums> {
        let argument = (batch, rows_among_ranks(rows));
        let measured = match self.setup.is_traced {
            true => self.function(mode).call(argument),
            false => self.setup.step(argument, mode),
        };
        Sums::of(measured?, rows, Strategy::current())
    }

    #[cfg(feature = "files")]
    fn draw(&self, part: &Part<T::Batch>, writer: &crate::summary::Writer) -> Result<()> {
        if !self.setup.is_traced || crate::engine::graph::runs_eagerly() {
            return Ok(());
        }
        let argument = (part.copy().batch, rows_among_ranks(part.rows));
        writer.function_graph(self.function(Mode::Training), argument)
    }
}

fn rows_among_ranks(rows: usize) -> Option<Tensor> {
    (Strategy::current().size() > 1).then(|| constant(rows as f32))
}
