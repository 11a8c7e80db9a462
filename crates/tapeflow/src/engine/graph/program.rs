//! The executor: a body as instructions over numbered slots, each emptied at its last use.

use tapeflow_kernels::FlushDenormals;

use super::Body;
use super::passes::{OptLevel, optimize};
use crate::engine::context::{self, check_deadline};
use crate::engine::device;
use crate::engine::op::{OpRef, Origin, Several, dispatch, enter, locate};
use crate::engine::tensor::IdMap;
use crate::engine::variable;
use crate::{Result, Tensor, TensorSpec};

pub(crate) struct Program {
    /// The slot of each parameter that is used.
    parameters: Vec<Option<usize>>,
    instructions: Vec<Instruction>,
    results: Vec<Operand>,
    slots: usize,
    max_inputs: usize,
}

struct Instruction {
    op: OpRef,
    origin: Origin,
    inputs: Several<Operand>,
    /// The slot of each output that is used.
    outputs: Several<Option<usize>>,
    /// The outputs' specs, if the shape rule need not run again.
    specs: Option<Several<TensorSpec>>,
    /// Whether the CPU's kernel can be called directly, with no conversion or check.
    is_plain: bool,
    is_on_gpu: bool,
}

impl Instruction {
    fn replay(&self, inputs: &mut [Tensor]) -> Result<Several<Tensor>> {
        let mut outputs = enter(&self.op, inputs, self.origin)?;
        variable::tell_tapes(&*self.op, inputs, &mut outputs, self.origin);
        Ok(outputs)
    }
}

enum Operand {
    Constant(Tensor),
    Share(usize),
    /// The last use, which lets the op overwrite the value, and frees it afterwards.
    Take(usize),
}

impl Operand {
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

impl Program {
    /// Runs the passes on a body that has been specialized, and schedules it.
    pub(crate) fn compile(body: Body, level: OptLevel) -> Self {
        Self::schedule(&optimize(body, level))
    }

    /// Assigns the slots. It walks the body backwards, so the first use that it meets of a value is
    /// the last to run.
    pub(crate) fn schedule(body: &Body) -> Self {
        let mut is_parameter = IdMap::default();
        is_parameter.extend(
            body.nodes.iter().flat_map(|node| &*node.outputs).map(|output| (output.id(), false)),
        );
        is_parameter.extend(body.parameters.iter().map(|parameter| (parameter.id(), true)));

        let mut slots = IdMap::<usize>::default();
        let operands = |slots: &mut IdMap<usize>, tensors: &[Tensor]| {
            let operand = |tensor: &Tensor| match slots.get(&tensor.id()) {
                Some(&slot) => Operand::Share(slot),
                None if !is_parameter.contains_key(&tensor.id()) => {
                    Operand::Constant(tensor.clone())
                }
                None => {
                    let slot = slots.len();
                    slots.insert(tensor.id(), slot);
                    Operand::Take(slot)
                }
            };
            let mut operands: Several<Operand> = tensors.iter().rev().map(operand).collect();
            operands.reverse();
            operands
        };

        let results = operands(&mut slots, &body.results).into_iter().collect();
        let mut instructions = Vec::with_capacity(body.nodes.len());
        for node in body.nodes.iter().rev() {
            // An output that is also a parameter has been fed, and must not be overwritten.
            let slot = |output: &Tensor| {
                slots.get(&output.id()).copied().filter(|_| !is_parameter[&output.id()])
            };
            instructions.push(Instruction {
                op: node.op.clone(),
                origin: node.origin,
                is_plain: node.is_plain(),
                is_on_gpu: node.is_on_gpu(),
                outputs: node.outputs.iter().map(slot).collect(),
                inputs: operands(&mut slots, &node.inputs),
                specs: node
                    .is_checked
                    .then(|| node.outputs.iter().map(|x| x.spec_unchecked().clone()).collect()),
            });
        }
        instructions.reverse();
        let parameters =
            body.parameters.iter().map(|parameter| slots.get(&parameter.id()).copied()).collect();
        let max_inputs =
            instructions.iter().map(|instruction| instruction.inputs.len()).max().unwrap_or(0);
        Self { parameters, instructions, results, slots: slots.len(), max_inputs }
    }

    /// Runs the kernels.
    pub(crate) fn execute(&self, arguments: Vec<Tensor>) -> Result<Vec<Tensor>> {
        let _flush = FlushDenormals::begin();
        let is_plain = context::is_plain();
        let perform = |instruction: &Instruction, inputs: &mut [Tensor]| {
            let Instruction { op, origin, specs, .. } = instruction;
            if is_plain && !instruction.is_on_gpu {
                if let Some(output) = op.fast_path(inputs) {
                    return Ok(output.into());
                }
                if let (true, Some(specs)) = (instruction.is_plain, specs) {
                    return op.run(inputs, specs);
                }
            }
            dispatch(&**op, *origin, inputs, specs.as_deref())
        };
        let mut results = device::submitting_after(|| self.walk(arguments, perform))?;
        results.iter_mut().for_each(Tensor::renew_id);
        Ok(results)
    }

    /// Sends each op through the door.
    pub(super) fn replay(&self, arguments: Vec<Tensor>) -> Result<Vec<Tensor>> {
        self.walk(arguments, Instruction::replay)
    }

    #[inline]
    fn walk(
        &self,
        arguments: Vec<Tensor>,
        perform: impl Fn(&Instruction, &mut [Tensor]) -> Result<Several<Tensor>>,
    ) -> Result<Vec<Tensor>> {
        let mut slots = vec![None; self.slots];
        for (slot, argument) in self.parameters.iter().zip(arguments) {
            if let Some(slot) = *slot {
                slots[slot] = Some(argument);
            }
        }
        let mut inputs = Vec::with_capacity(self.max_inputs);
        for instruction in &self.instructions {
            check_deadline()
                .map_err(|error| error.at(instruction.op.name(), [], instruction.origin))?;
            instruction.inputs.iter().for_each(|operand| inputs.push(operand.fetch(&mut slots)));
            let mut outputs = perform(instruction, &mut inputs);
            let outputs = outputs.as_mut().map_err(|error| {
                locate(error.clone(), &*instruction.op, &inputs, instruction.origin)
            })?;
            for slot in instruction.outputs.iter().rev() {
                if let (Some(output), Some(slot)) = (outputs.pop(), slot) {
                    slots[*slot].replace(output);
                }
            }
            inputs.clear();
        }
        Ok(self.results.iter().map(|operand| operand.fetch(&mut slots)).collect())
    }
}
