//! What a gradient is taken with respect to, and what happens when nothing reaches it.

use std::collections::BTreeMap;

use crate::engine::error::error;
use crate::engine::nest::{Filling, Leaf, for_tuples, leaves, rebuild};
use crate::{DynamicShape, Nest, Result, Tensor, Variable};

/// What a gradient is taken with respect to: a tensor or a variable, or references, tuples, arrays,
/// slices, vectors and `BTreeMap`s of those, or a struct that derives [`Nest`](trait@Nest). Any part
/// may be wrapped in [`or_none`] or [`or_zeros`].
#[diagnostic::on_unimplemented(
    message = "a gradient cannot be taken with respect to `{Self}`",
    label = "expected tensors or variables, alone or in a tuple, a `Vec` or a struct",
    note = "for a model, pass `&model.trainable_variables()`",
    note = "for a struct of tensors, write `#[derive(tapeflow::Nest)]`"
)]
pub trait Sources: Nest {
    /// The same structure, holding the gradients.
    type Gradients;

    #[doc(hidden)]
    fn collect(&self, answers: &mut Answers) -> Result<Self::Gradients>;
}

/// For each source in turn, its gradient or why it has none.
pub struct Answers {
    answers: std::vec::IntoIter<Result<Tensor, Unconnected>>,
    position: usize,
    /// The shape of the zeros for each unconnected source, if that differs from the source's shape,
    /// as in a Jacobian.
    zero_shapes: Vec<DynamicShape>,
}

/// The likely reason that no gradient reached a source.
#[derive(Clone, Copy)]
pub(crate) enum Unconnected {
    NotDifferentiable,
    NotWatched,
    NotTrainable,
    Frozen,
    NotRead,
    OffThePath,
    /// In forward mode: the target depends on no primal.
    NoPrimal,
}

impl Answers {
    pub(crate) fn new(answers: Vec<Result<Tensor, Unconnected>>) -> Self {
        Self { answers: answers.into_iter(), position: 0, zero_shapes: Vec::new() }
    }

    pub(crate) fn with_zeros_of(self, zero_shapes: Vec<DynamicShape>) -> Self {
        Self { zero_shapes, ..self }
    }

    /// The zeros for the source whose answer was taken last.
    fn zeros(&self, source: Leaf) -> Tensor {
        let shape = self.zero_shapes.get(self.position - 1).cloned();
        crate::zeros(shape.unwrap_or_else(|| source.peek().dynamic_shape()), source.dtype())
    }

    fn next(&mut self) -> Result<Tensor, Unconnected> {
        self.position += 1;
        self.answers.next().expect("an answer for each source")
    }

    /// The gradients of all the leaves of `sources`, which must each have one.
    pub fn all_required<N: Nest>(&mut self, sources: &N) -> Result<N::Of<Tensor>> {
        let gradients = leaves(sources).into_iter().map(|source| self.required(source));
        Ok(rebuild(sources, gradients.collect::<Result<Vec<_>>>()?))
    }

    fn required(&mut self, source: Leaf) -> Result<Tensor> {
        let position = self.position;
        self.next().map_err(|reason| {
            let cause = match reason {
                Unconnected::NotDifferentiable => {
                    "integers, booleans and strings carry no gradient"
                }
                Unconnected::NotWatched => {
                    "it is not watched; call `watch` on it before it is used"
                }
                Unconnected::NotTrainable => {
                    "it is not trainable; call `watch` on it before it is used"
                }
                Unconnected::Frozen => {
                    "it is frozen; list the `trainable_variables` again after `set_trainable`"
                }
                Unconnected::NotRead => {
                    "it was not read on this thread while the tape was recording"
                }
                Unconnected::NoPrimal => "it does not depend on the accumulator's primals",
                Unconnected::OffThePath => {
                    "it is not on the path to a target, or the path is cut by `stop_gradient`, a \
                     rounding, an integer, a host number or work that the tape did not record"
                }
            };
            let role = if let Unconnected::NoPrimal = reason { "target" } else { "source" };
            error!(
                Unconnected,
                "no gradient reaches {role} {position}, {source}: {cause}. If that is intended, \
                 wrap it in `or_none` or `or_zeros`"
            )
        })
    }
}

/// Asks for `None` as the gradient of each of `sources` that the targets do not depend on.
pub fn or_none<N: Nest>(sources: N) -> OrNone<N> {
    OrNone(sources)
}

/// Asks for zeros as the gradient of each of `sources` that the targets do not depend on.
pub fn or_zeros<N: Nest>(sources: N) -> OrZeros<N> {
    OrZeros(sources)
}

macro_rules! policies {
    ($($(#[$doc:meta])* $name:ident)*) => {$(
        $(#[$doc])*
        #[derive(Debug, Clone, Copy)]
        pub struct $name<N>(N);

        impl<N: Nest> Nest for $name<N> {
            type Of<T: Filling> = N::Of<T>;

            fn map_leaves<T: Filling>(&self, convert: &mut dyn FnMut(Leaf<'_>) -> T) -> N::Of<T> {
                self.0.map_leaves(convert)
            }

            fn visit_leaves<'a>(&'a self, visit: &mut dyn FnMut(Option<Leaf<'a>>)) {
                self.0.visit_leaves(visit);
            }
        }
    )*};
}
policies! {
    /// The sources that [`or_none`] makes.
    OrNone
    /// The sources that [`or_zeros`] makes.
    OrZeros
}

impl<N: Nest> Sources for OrNone<N> {
    type Gradients = N::Of<Option<Tensor>>;

    fn collect(&self, answers: &mut Answers) -> Result<Self::Gradients> {
        Ok(self.map_leaves(&mut |_| answers.next().ok()))
    }
}

impl<N: Nest> Sources for OrZeros<N> {
    type Gradients = N::Of<Tensor>;

    fn collect(&self, answers: &mut Answers) -> Result<Self::Gradients> {
        let mut outcome = Ok(());
        let gradients = self.map_leaves(&mut |source| {
            let gradient = answers.next().unwrap_or_else(|_| answers.zeros(source));
            outcome = outcome.clone().and(gradient.check());
            gradient
        });
        outcome.map(|()| gradients)
    }
}

impl Sources for Tensor {
    type Gradients = Tensor;

    fn collect(&self, answers: &mut Answers) -> Result<Tensor> {
        answers.required(Leaf::Tensor(self))
    }
}

impl Sources for Variable {
    type Gradients = Tensor;

    fn collect(&self, answers: &mut Answers) -> Result<Tensor> {
        answers.required(Leaf::Variable(self))
    }
}

impl<S: Sources + ?Sized> Sources for &S {
    type Gradients = S::Gradients;

    fn collect(&self, answers: &mut Answers) -> Result<S::Gradients> {
        S::collect(self, answers)
    }
}

impl<S: Sources> Sources for [S] {
    type Gradients = Vec<S::Gradients>;

    fn collect(&self, answers: &mut Answers) -> Result<Self::Gradients> {
        self.iter().map(|source| source.collect(answers)).collect()
    }
}

impl<S: Sources> Sources for Vec<S> {
    type Gradients = Vec<S::Gradients>;

    fn collect(&self, answers: &mut Answers) -> Result<Self::Gradients> {
        self[..].collect(answers)
    }
}

impl<S: Sources, const LEN: usize> Sources for [S; LEN] {
    type Gradients = [S::Gradients; LEN];

    fn collect(&self, answers: &mut Answers) -> Result<Self::Gradients> {
        let mut gradients = self[..].collect(answers)?.into_iter();
        Ok(std::array::from_fn(|_| gradients.next().expect("a gradient for each source")))
    }
}

impl<K: Ord + Clone, S: Sources> Sources for BTreeMap<K, S> {
    type Gradients = BTreeMap<K, S::Gradients>;

    fn collect(&self, answers: &mut Answers) -> Result<Self::Gradients> {
        self.iter().map(|(key, source)| Ok((key.clone(), source.collect(answers)?))).collect()
    }
}

macro_rules! tuple {
    ($($part:ident $field:tt),*) => {
        impl<$($part: Sources),*> Sources for ($($part,)*) {
            type Gradients = ($($part::Gradients,)*);

            fn collect(&self, answers: &mut Answers) -> Result<Self::Gradients> {
                Ok(($(self.$field.collect(answers)?,)*))
            }
        }
    };
}
for_tuples!(tuple);
