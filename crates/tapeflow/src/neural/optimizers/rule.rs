//! What tells one optimizer from another.

use std::any::Any;
use std::fmt::Debug;

use crate::{Result, Shape, Tensor, Variable};

/// How an optimizer updates one weight: the state that it keeps, and a formula in ordinary ops.
/// [`Descent::with_rule`](super::Descent::with_rule) makes an optimizer of it, with all the options
/// of the built-in ones, and as fast.
///
/// ```
/// use tapeflow::optimizers::{Descent, Optimizer, Rule, Slot, Step};
/// use tapeflow::{self as tf, Tensor, Variable};
///
/// #[derive(Debug)]
/// struct Lion {
///     beta_1: f64,
///     beta_2: f64,
/// }
///
/// impl Rule for Lion {
///     fn slots(&self, _: &Variable) -> Vec<Slot> {
///         vec![Slot::new("momentum")]
///     }
///
///     fn update(&self, step: Step, slots: &mut [Tensor]) -> tf::Result<Tensor> {
///         let blend = |beta: f64| &slots[0] * beta + &step.gradient * (1.0 - beta);
///         let weight = step.weight - tf::sign(blend(self.beta_1)) * step.learning_rate;
///         slots[0] = blend(self.beta_2);
///         Ok(weight)
///     }
/// }
///
/// let w = [Variable::new([1.0f32, 1.0])?];
/// let lion = Descent::with_rule(&w, 0.25, Lion { beta_1: 0.9, beta_2: 0.99 })?.clip_norm(1.0);
///
/// lion.apply(&[tf::constant([3.0f32, -0.1])])?;
/// assert_eq!(w[0].value().to_vec::<f32>()?, [0.75, 1.25]);
/// # Ok::<(), tf::Error>(())
/// ```
pub trait Rule: Any + Debug + Send + Sync {
    /// The state to keep for `variable`. By default, none.
    fn slots(&self, variable: &Variable) -> Vec<Slot> {
        let _ = variable;
        Vec::new()
    }

    /// Gives the new weight, and replaces the values of its `slots`, which are in the order of
    /// [`slots`](Self::slots).
    ///
    /// It is traced, so it runs once for each variable and not at each step, on tensors that have no
    /// values. All have one dtype, `f32` or `f64`. Scalars that are alike for several variables are
    /// computed only once in a step. It may read other variables, but not change them.
    fn update(&self, step: Step, slots: &mut [Tensor]) -> Result<Tensor>;

    /// The weight decay of `variable`, if that is not the optimizer's.
    #[doc(hidden)]
    fn weight_decay(&self, _variable: &Variable) -> Option<f64> {
        None
    }

    /// The numbers that TensorFlow expects to find beside the slots in a checkpoint.
    #[doc(hidden)]
    fn hyperparameters(&self) -> Vec<(&'static str, f64)> {
        Vec::new()
    }
}

/// What a [`Rule`] is given for one weight.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Step {
    /// The weight, after any weight decay.
    pub weight: Tensor,
    /// Its gradient, after any loss scale has been undone, and after accumulation and clipping.
    pub gradient: Tensor,
    /// The learning rate of this step and this weight, a scalar.
    pub learning_rate: Tensor,
    /// Which update this is, a scalar that counts from 1.
    pub number: Tensor,
    pub(super) undecayed_weight: Tensor,
}

/// A variable that a [`Rule`] keeps for a weight, and that a checkpoint saves with it.
#[derive(Debug, Clone, PartialEq)]
pub struct Slot {
    pub(super) name: &'static str,
    pub(super) initial_value: f64,
    pub(super) shape: Option<Shape>,
}

impl Slot {
    /// Zeros of the weight's shape. [`Optimizer::slot`](super::Optimizer::slot) and checkpoints know
    /// the slot by `name`.
    pub fn new(name: &'static str) -> Self {
        Self { name, initial_value: 0.0, shape: None }
    }

    /// What each element starts from.
    #[must_use]
    pub fn initial_value(self, initial_value: f64) -> Self {
        Self { initial_value, ..self }
    }

    /// A shape other than the weight's.
    #[must_use]
    pub fn shape(self, shape: impl Into<Shape>) -> Self {
        Self { shape: Some(shape.into()), ..self }
    }
}
