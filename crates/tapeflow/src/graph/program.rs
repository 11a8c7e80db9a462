//! The executor: a body as steps over numbered slots, each emptied at its last use.

use tapeflow_kernels::FlushDenormals;

use super::Body;
use crate::control::Control;
use crate::deadline::check_deadline;
use crate::device::{self, gpu};
use crate::op::{OpRef, Origin, Several, enter, evaluate, locate, run_checked};
use crate::profiler::Timing;
use crate::tensor::IdMap;
use crate::{Result, Tensor, TensorSpec, debugging, variable};

pub(super) struct Program {
    /// The slot of each parameter that is used.
    parameters: Vec<Option<usize>>,
    steps: Vec<Step>,
    results: Vec<Source>,
    slots: usize,
    most_inputs: usize,
}

struct Step {
    op: OpRef,
    origin: Origin,
    inputs: Several<Source>,
    /// The slot of each output that is used.
    outputs: Several<Option<usize>>,
    /// The outputs' specs, if the shape rule need not run again.
    specs: Option<Several<TensorSpec>>,
    /// Whether the kernel needs nothing done for it, before or after.
    is_plain: bool,
}

impl Step {
    fn replay(&self, inputs: &mut [Tensor]) -> Result<Several<Tensor>> {
        let mut outputs = enter(&self.op, inputs, self.origin)?;
        variable::tell_tapes(&*self.op, inputs, &mut outputs, self.origin);
        Ok(outputs)
    }
}

enum Source {
    Constant(Tensor),
    Share(usize),
    /// The last use, which lets the op overwrite the value, and frees it afterwards.
    Take(usize),
}

impl Source {
    #[inline]
    fn fetch(&self, slots: &mut [Option<Tensor>]) -> Tensor {
        let value = match *self {
            Self::Constant(ref value) => return value.clone(),
            Self::Share(slot) => slots[slot].clone(),
            Self::Take(slot) => slots[slot].take(),
        };
        value.expect("a slot is filled before its uses")
    }
}

fn inspected(outputs: Result<Several<Tensor>>) -> Result<Several<Tensor>> {
    outputs.and_then(|outputs| debugging::inspect(&outputs).map(|()| outputs))
}

impl Program {
    /// Plans backwards, where the first use that is met is the last.
    pub(super) fn schedule(body: &Body) -> Self {
        let mut is_parameter = IdMap::default();
        is_parameter.extend(
            body.nodes.iter().flat_map(|node| &*node.outputs).map(|output| (output.id(), false)),
        );
        is_parameter.extend(body.parameters.iter().map(|parameter| (parameter.id(), true)));

        let mut slots = IdMap::<usize>::default();
        let sources = |slots: &mut IdMap<usize>, tensors: &[Tensor]| {
            let source = |tensor: &Tensor| match slots.get(&tensor.id()) {
                Some(&slot) => Source::Share(slot),
                None if !is_parameter.contains_key(&tensor.id()) => {
                    Source::Constant(tensor.clone())
                }
                None => {
                    let slot = slots.len();
                    slots.insert(tensor.id(), slot);
                    Source::Take(slot)
                }
            };
            let mut sources: Several<Source> = tensors.iter().rev().map(source).collect();
            sources.reverse();
            sources
        };

        let results = sources(&mut slots, &body.results).into_iter().collect();
        let mut steps = Vec::with_capacity(body.nodes.len());
        for node in body.nodes.iter().rev() {
            // An output that is fed keeps what it was fed.
            let slot = |output: &Tensor| {
                slots.get(&output.id()).copied().filter(|_| !is_parameter[&output.id()])
            };
            steps.push(Step {
                op: node.op.clone(),
                origin: node.origin,
                is_plain: node.is_plain(),
                outputs: node.outputs.iter().map(slot).collect(),
                inputs: sources(&mut slots, &node.inputs),
                specs: node
                    .is_checked
                    .then(|| node.outputs.iter().map(|x| x.spec_unchecked().clone()).collect()),
            });
        }
        steps.reverse();
        let parameters =
            body.parameters.iter().map(|parameter| slots.get(&parameter.id()).copied()).collect();
        let most_inputs = steps.iter().map(|step| step.inputs.len()).max().unwrap_or(0);
        Self { parameters, steps, results, slots: slots.len(), most_inputs }
    }

    /// Runs the kernels.
    pub(super) fn execute(&self, arguments: Vec<Tensor>) -> Result<Vec<Tensor>> {
        let _flush = FlushDenormals::begin();
        let is_checking = debugging::is_checking_numerics();
        let scope = device::scope();
        let perform = |step: &Step, inputs: &mut [Tensor]| {
            let _timing = Timing::of(&*step.op, step.origin);
            if let Some(device) = step.origin.device().or(scope) {
                return inspected(match &step.specs {
                    Some(specs) => device::run_on(device, &*step.op, inputs, specs),
                    None => device::evaluate_on(device, &*step.op, inputs),
                });
            }
            match (step.op.shortcut(inputs), &step.specs) {
                (Some(output), _) => inspected(Ok(output.into())),
                (None, Some(specs)) if step.is_plain && !is_checking => step.op.run(inputs, specs),
                (None, Some(specs)) => inspected(run_checked(&*step.op, inputs, specs)),
                (None, None) => inspected(evaluate(&*step.op, inputs)),
            }
        };
        let mut results = gpu::in_one_submission(|| self.walk(arguments, perform))?;
        results.iter_mut().for_each(Tensor::renew_id);
        Ok(results)
    }

    /// Sends each op through the door.
    pub(super) fn replay(&self, arguments: Vec<Tensor>) -> Result<Vec<Tensor>> {
        self.walk(arguments, Step::replay)
    }

    /// As [`replay`](Self::replay), with the ops of branches and loops in place of those, unless
    /// something reads their trail.
    pub(super) fn unroll(&self, arguments: Vec<Tensor>) -> Result<Vec<Tensor>> {
        self.walk(arguments, |step, inputs| match step.op.downcast::<Control>() {
            Some(control) if step.outputs.last() == Some(&None) => {
                device::within(step.origin.device().or(device::scope()), || control.unroll(inputs))
            }
            _ => step.replay(inputs),
        })
    }

    #[inline]
    fn walk(
        &self,
        arguments: Vec<Tensor>,
        perform: impl Fn(&Step, &mut [Tensor]) -> Result<Several<Tensor>>,
    ) -> Result<Vec<Tensor>> {
        let mut slots = vec![None; self.slots];
        for (slot, argument) in self.parameters.iter().zip(arguments) {
            if let Some(slot) = *slot {
                slots[slot] = Some(argument);
            }
        }
        let mut inputs = Vec::with_capacity(self.most_inputs);
        for step in &self.steps {
            check_deadline().map_err(|error| error.at(step.op.name(), [], step.origin))?;
            step.inputs.iter().for_each(|source| inputs.push(source.fetch(&mut slots)));
            let mut outputs = perform(step, &mut inputs);
            let outputs = outputs
                .as_mut()
                .map_err(|error| locate(error.clone(), &*step.op, &inputs, step.origin))?;
            for slot in step.outputs.iter().rev() {
                if let (output, Some(slot)) = (outputs.pop(), slot) {
                    slots[*slot] = output;
                }
            }
            inputs.clear();
        }
        Ok(self.results.iter().map(|source| source.fetch(&mut slots)).collect())
    }
}
