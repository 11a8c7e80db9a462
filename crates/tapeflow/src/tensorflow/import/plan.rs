//! The nodes that some fetches need, in order.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, OnceLock};

use super::network::{Port, Vertex};
use super::value::Value;
use crate::Result;
use crate::engine::context::check_deadline;
use crate::engine::error::{ensure, error};

/// A node, or a whole branch or loop of TensorFlow 1.
pub(super) struct Unit {
    pub(super) node: usize,
    pub(super) vertex: Arc<Vertex>,
    pub(super) work: Work,
    pub(super) inputs: Vec<Port>,
    pub(super) outputs: Vec<Port>,
}

pub(super) enum Work {
    Node,
    /// A `Switch` that gives its value to both sides, since a `Branch` chooses between them.
    Fork,
    /// The false and the true side, and which input of the `Merge` the true one is.
    Branch {
        arms: Box<[Region; 2]>,
        true_input: usize,
    },
    /// The condition, the body, and what leads from the last state to the outputs.
    Loop {
        parts: Box<[Region; 3]>,
        carried: usize,
    },
}

/// A plan within a unit, and which of the unit's inputs it takes.
pub(super) struct Region {
    pub(super) plan: Plan,
    pub(super) arguments: Vec<usize>,
}

pub(super) struct Plan {
    instructions: Vec<Instruction>,
    results: Vec<Use>,
    parameters: usize,
    slots: usize,
    /// How many nodes it has with those of its calls, once that has been counted.
    pub(super) expanded_size: OnceLock<usize>,
}

struct Instruction {
    unit: Unit,
    inputs: Vec<Use>,
    /// The slot of each of the unit's outputs that is used.
    outputs: Vec<Option<usize>>,
}

/// A slot, and whether this is its last use.
struct Use(usize, bool);

/// What came of a unit.
pub(super) enum Outcome {
    /// A value for each output, and the value that says that the unit has run.
    Each(Vec<Value>, Value),
    /// The same for every output.
    All(Value),
}

impl Plan {
    /// Gives the plan and the ports that it takes. Those are `parameters`, followed by any others
    /// that none of `units` computes.
    pub(super) fn new(
        units: Vec<Unit>,
        mut parameters: Vec<Port>,
        fetches: &[Port],
    ) -> (Self, Vec<Port>) {
        let mut slots: HashMap<Port, usize> = parameters.iter().copied().zip(0..).collect();
        let computed: HashSet<_> = units.iter().flat_map(|unit| &unit.outputs).collect();
        for port in units.iter().flat_map(|unit| &unit.inputs).chain(fetches) {
            if !computed.contains(port) && !slots.contains_key(port) {
                slots.insert(*port, parameters.len());
                parameters.push(*port);
            }
        }
        let count = parameters.len();
        let mut is_used = vec![false; count];
        // Going backwards, the first use that is met is the last.
        let mut uses = |slots: &mut HashMap<Port, usize>, ports: &[Port]| {
            let mut uses = Vec::with_capacity(ports.len());
            for &port in ports.iter().rev() {
                let slot = *slots.entry(port).or_insert_with(|| {
                    is_used.push(false);
                    is_used.len() - 1
                });
                uses.push(Use(slot, !std::mem::replace(&mut is_used[slot], true)));
            }
            uses.reverse();
            uses
        };
        let results = uses(&mut slots, fetches);
        let instruction = |unit: Unit| {
            let outputs = unit
                .outputs
                .iter()
                .map(|port| slots.get(port).copied().filter(|&slot| slot >= count))
                .collect();
            Instruction { inputs: uses(&mut slots, &unit.inputs), outputs, unit }
        };
        let mut instructions: Vec<_> = units.into_iter().rev().map(instruction).collect();
        instructions.reverse();
        (
            Self {
                instructions,
                results,
                parameters: count,
                slots: is_used.len(),
                expanded_size: OnceLock::new(),
            },
            parameters,
        )
    }

    /// Every node, with those inside branches and loops.
    pub(super) fn vertices(&self) -> Vec<&Vertex> {
        let mut vertices = Vec::new();
        for Instruction { unit, .. } in &self.instructions {
            let regions: &[Region] = match &unit.work {
                Work::Branch { arms, .. } => &arms[..],
                Work::Loop { parts, .. } => &parts[..],
                Work::Node | Work::Fork => &[],
            };
            vertices.extend(regions.iter().flat_map(|region| region.plan.vertices()));
            vertices.extend(regions.is_empty().then_some(&*unit.vertex));
        }
        vertices
    }

    /// Has `perform` do each unit, and frees each value after its last use.
    pub(super) fn walk(
        &self,
        mut slots: Vec<Value>,
        perform: &mut dyn FnMut(&Unit, Vec<Value>) -> Result<Outcome>,
    ) -> Result<Vec<Value>> {
        let (taken, given) = (self.parameters, slots.len());
        ensure!(
            taken == given,
            InvalidArgument,
            "a function of {taken} arguments is given {given}"
        );
        slots.resize(self.slots, Value::Dead);
        let fetch = |slots: &mut [Value], uses: &[Use]| {
            let value = |&Use(slot, is_last): &Use| {
                if is_last {
                    std::mem::replace(&mut slots[slot], Value::Dead)
                } else {
                    slots[slot].clone()
                }
            };
            uses.iter().map(value).collect::<Vec<_>>()
        };
        for Instruction { unit, inputs, outputs } in &self.instructions {
            check_deadline()?;
            let outcome = perform(unit, fetch(&mut slots, inputs))?;
            for (place, slot) in outputs.iter().enumerate() {
                if let Some(slot) = *slot {
                    slots[slot] = unit.output(&outcome, place)?;
                }
            }
        }
        Ok(fetch(&mut slots, &self.results))
    }
}

impl Unit {
    /// The value of output number `place`.
    pub(super) fn output(&self, outcome: &Outcome, place: usize) -> Result<Value> {
        let port = self.outputs[place];
        let index = if let Work::Node | Work::Fork = self.work { port.index } else { place };
        match outcome {
            Outcome::All(value) => Ok(value.clone()),
            Outcome::Each(_, done) if index == Port::DONE => Ok(done.clone()),
            Outcome::Each(values, _) => values.get(index).cloned().ok_or_else(|| {
                error!(NotFound, "the node {:?} has no output {index}", self.vertex.def.name)
            }),
        }
    }
}
