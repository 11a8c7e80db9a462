//! The op that runs a traced branch or loop.

use std::fmt;
use std::sync::Arc;

use super::iterate::Programs;
use crate::engine::autodiff::Residuals;
use crate::engine::graph::Body;
use crate::engine::graph::trace::isolated;
use crate::engine::op::{
    Backward, Gradients, Keep, Op, Primitive, Purity, Several, StringUse, Upstream,
};
use crate::engine::tensor::IdSet;
use crate::{Result, Tensor, TensorSpec};

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Flow {
    /// Has a body for each arm, and a selector to choose one.
    Branch,
    /// Has a step, and either a second body that says whether to go on, or a selector that counts
    /// the iterations. A loop that is reversed takes and gives its rows from the last.
    Loop { is_reversed: bool },
}

/// What a parameter of the bodies gets of its argument. The state comes first, and then the rows.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Takes {
    /// The argument, and from then on the step's result of the same number.
    State,
    Row,
    /// A row of a padded stack. The parameter of this number has the sizes of its last axes.
    Cropped(usize),
    Whole,
}

/// What becomes of a result of the bodies.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Gives {
    /// An arm's result, or the last state.
    Value,
    /// It is stacked over the iterations, and must have one shape.
    Stack,
    /// As `Stack`, with zeros after the end of any that is smaller than the others.
    Padded,
    /// As `Padded`, for a stack that only a gradient reads.
    Residual,
}

/// A traced branch or loop. A [`Draft`](super::draft::Draft) makes one.
///
/// Its inputs are an argument for each parameter of the bodies, the value of each of `variables`,
/// and the selector if it has one. Its outputs are one for each result of the bodies, and then the
/// number of the arm or of the iterations. Beyond what the caller asked for, the results hold all
/// that a gradient of any order may need. The compiler drops those that nothing reads.
pub(crate) struct Control {
    pub(super) flow: Flow,
    pub(super) bodies: Vec<Body>,
    pub(super) takes: Vec<Takes>,
    pub(super) gives: Vec<Gives>,
    /// The parameters that are variables which the bodies both read and may change. Their values
    /// are inputs only to give tapes somewhere to send their gradients.
    pub(super) variables: Vec<usize>,
    /// What the gradient of each arm, or of the step, needs.
    pub(super) residuals: Vec<Residuals>,
    /// How many of the results the caller asked for.
    pub(super) asked: usize,
    pub(super) outputs: Vec<TensorSpec>,
    pub(super) purity: Purity,
    pub(super) programs: Programs,
}

impl Flow {
    /// The bodies whose results become outputs: all but a loop's condition.
    pub(super) fn workers<B>(self, bodies: &[B]) -> &[B] {
        if self == Self::Branch { bodies } else { &bodies[..1] }
    }
}

impl Control {
    /// The arms, or the step and then the condition.
    pub(crate) fn bodies(&self) -> &[Body] {
        &self.bodies
    }

    pub(super) fn workers(&self) -> &[Body] {
        self.flow.workers(&self.bodies)
    }

    pub(crate) fn condition(&self) -> Option<&Body> {
        self.bodies.get(self.workers().len())
    }

    /// The selector among the op's `inputs`.
    pub(crate) fn selector<'a, T>(&self, inputs: &'a [T]) -> Option<&'a T> {
        inputs.last().filter(|_| self.condition().is_none())
    }

    /// How many tensors a loop's state has.
    pub(crate) fn carried(&self) -> usize {
        self.takes.iter().take_while(|&&takes| takes == Takes::State).count()
    }

    /// How many of the parameters change from one iteration to the next.
    pub(super) fn varying(&self) -> usize {
        self.takes.iter().take_while(|&&takes| takes != Takes::Whole).count()
    }

    /// How many of the outputs the program that made this op knows of.
    pub(crate) fn asked(&self) -> usize {
        self.asked
    }

    /// Which of the op's `inputs` and `outputs` its gradient reads.
    pub(crate) fn kept<'a>(&self, inputs: &'a [Tensor], outputs: &'a [Tensor]) -> Vec<&'a Tensor> {
        let mut kept = vec![self.selector(inputs).unwrap_or(&outputs[self.gives.len()])];
        for (body, residuals) in self.bodies.iter().zip(&self.residuals) {
            let needed: IdSet =
                residuals.tensors().chain(residuals.sizes()).map(Tensor::id).collect();
            let results = body.results.iter().zip(outputs).skip(self.carried());
            kept.extend(results.filter(|(own, _)| needed.contains(&own.id())).map(|(_, x)| x));
            kept.extend(residuals.parameters.iter().map(|&place| &inputs[place]));
        }
        kept
    }

    /// This op with only the outputs that are `used`, which it can no longer be differentiated
    /// without. It marks those that must stay. Any of `constants` goes into the bodies.
    pub(crate) fn narrowed(&self, used: &mut [bool], constants: &[Option<&Tensor>]) -> Arc<Self> {
        used[..self.carried()].fill(true);
        used[self.gives.len()] = true;
        let narrowed = |(index, body): (usize, &Body)| {
            let fixed = body.parameters.iter().zip(constants).skip(self.varying());
            let fixed = fixed.filter_map(|(own, &constant)| Some((own.id(), constant?.clone())));
            let mut body = body.with_replaced(&fixed.collect());
            if index < self.workers().len() {
                body = body.with_results(marked(&body.results, used));
            }
            body
        };
        Arc::new(Self {
            bodies: self.bodies.iter().enumerate().map(narrowed).collect(),
            takes: self.takes.clone(),
            gives: marked(&self.gives, used),
            variables: self.variables.clone(),
            residuals: Vec::new(),
            asked: used[..self.asked].iter().filter(|&&is_used| is_used).count(),
            outputs: marked(&self.outputs, used),
            programs: Programs::default(),
            ..*self
        })
    }
}

/// Those of `items` whose flag in `marks` is set.
pub(crate) fn marked<T: Clone>(items: &[T], marks: &[bool]) -> Vec<T> {
    items.iter().zip(marks).filter(|(_, is_marked)| **is_marked).map(|(x, _)| x.clone()).collect()
}

impl Op for Control {
    fn name(&self) -> &'static str {
        if self.flow == Flow::Branch { "Case" } else { "While" }
    }

    fn infer(&self, _: &[Tensor]) -> Result<Several<TensorSpec>> {
        Ok(self.outputs.iter().cloned().collect())
    }

    fn run(&self, inputs: &mut [Tensor], _: &[TensorSpec]) -> Result<Several<Tensor>> {
        let selector = self.selector(inputs).cloned();
        // With the only references, the bodies can write in place.
        let mut arguments: Vec<_> = inputs.iter_mut().map(Tensor::take).collect();
        arguments.truncate(self.takes.len());
        let (mut results, number) = isolated(|| match (self.flow, selector) {
            (Flow::Branch, Some(selector)) => {
                let arm = super::choose(&selector, self.bodies.len())?;
                Ok((self.bodies[arm].execute(arguments)?, arm))
            }
            (_, count) => self.iterate(arguments, count),
        })?;
        results.push(crate::constant(number as i64));
        Ok(results.into())
    }

    fn keeps(&self, _: usize) -> Keep {
        Keep::inputs_from(self.carried()) | Keep::outputs_from(self.carried())
    }

    fn gradient(&self, op: &Backward, dy: Upstream) -> Result<Gradients> {
        self.gradients_onto(op, dy, vec![None; op.input_count()])
    }
}

impl Primitive for Control {
    fn use_of_strings(&self) -> StringUse {
        StringUse::Reads
    }

    fn runs_on_host(&self) -> bool {
        true
    }

    fn purity(&self) -> Purity {
        self.purity
    }

    fn export(&self, inputs: &[Tensor], _: &[TensorSpec]) -> Result<Several<Tensor>> {
        self.export_as_raw(inputs).map(Several::from)
    }
}

impl fmt::Debug for Control {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Control").field(&(self.flow, &self.takes, &self.gives)).finish()
    }
}
