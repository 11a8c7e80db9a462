//! The nodes that some fetches need, in order, and the interpreter that runs them.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use super::call::Call;
use super::library::Library;
use super::network::{Port, Vertex};
use super::value::Value;
use super::{flow, limits};
use crate::Result;
use crate::deadline::check_deadline;
use crate::error::error;
use crate::op::Origin;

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
    /// A `Switch` whose sides are taken care of by a `Branch`, and so gives its value to both.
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
    steps: Vec<Step>,
    results: Vec<Use>,
    parameters: usize,
    slots: usize,
    /// How many nodes it has with those of its calls, once that has been counted.
    pub(super) expanded_size: OnceLock<usize>,
}

struct Step {
    unit: Unit,
    inputs: Vec<Use>,
    /// The slot of each of the unit's outputs that is used.
    outputs: Vec<Option<usize>>,
}

/// A slot, and whether this is its last use.
struct Use(usize, bool);

/// What came of a unit.
pub(super) enum Outcome {
    /// The outputs of a node, or the values of the outputs of a larger unit; and that it has run.
    Each(Vec<Value>, Value),
    /// The same for every output.
    All(Value),
}

impl Plan {
    /// Also gives `parameters`, followed by the other ports that none of `units` computes.
    pub(super) fn new(
        units: Vec<Unit>,
        mut parameters: Vec<Port>,
        fetches: &[Port],
    ) -> (Self, Vec<Port>) {
        let mut slots: HashMap<Port, usize> = parameters.iter().copied().zip(0..).collect();
        let computed: std::collections::HashSet<_> =
            units.iter().flat_map(|unit| &unit.outputs).collect();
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
        let step = |unit: Unit| {
            let outputs = unit
                .outputs
                .iter()
                .map(|port| slots.get(port).copied().filter(|&slot| slot >= count))
                .collect();
            Step { inputs: uses(&mut slots, &unit.inputs), outputs, unit }
        };
        let mut steps: Vec<_> = units.into_iter().rev().map(step).collect();
        steps.reverse();
        (
            Self {
                steps,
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
        for Step { unit, .. } in &self.steps {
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

    pub(super) fn run(&self, library: &Arc<Library>, arguments: Vec<Value>) -> Result<Vec<Value>> {
        limits::enter(self, library, || {
            self.walk(arguments, &mut |unit, inputs| unit.perform(library, inputs))
        })
    }

    /// Has `perform` do each unit, and frees each value after its last use.
    pub(super) fn walk(
        &self,
        mut slots: Vec<Value>,
        perform: &mut dyn FnMut(&Unit, Vec<Value>) -> Result<Outcome>,
    ) -> Result<Vec<Value>> {
        let (taken, given) = (self.parameters, slots.len());
        crate::error::ensure!(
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
        for Step { unit, inputs, outputs } in &self.steps {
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

impl Region {
    fn run(
        &self,
        library: &Arc<Library>,
        mut state: Vec<Value>,
        inputs: &[Value],
    ) -> Result<Vec<Value>> {
        let arguments = self
            .arguments
            .iter()
            .map(|&place| state.get(place).unwrap_or(&inputs[place]).clone())
            .collect();
        state.clear();
        self.plan.run(library, arguments)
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

    pub(super) fn perform(
        &self,
        library: &Arc<Library>,
        mut inputs: Vec<Value>,
    ) -> Result<Outcome> {
        let is_dead = |value: &Value| matches!(value, Value::Dead);
        let is_skipped = match self.work {
            Work::Node if self.vertex.op() == "Merge" => {
                inputs.iter().all(|value| is_dead(value) || matches!(value, Value::Done(_)))
            }
            Work::Node if self.vertex.op() == "ControlTrigger" => false,
            Work::Branch { .. } => is_dead(&inputs[0]),
            _ => inputs.iter().any(is_dead),
        };
        if is_skipped {
            return Ok(Outcome::All(Value::Dead));
        }
        let op = self.vertex.entry.map_or("Import", |entry| entry.op);
        let origin = Origin::caller().in_node(op, self.vertex.name());
        let outputs = Origin::scope(Some(origin), || match &self.work {
            Work::Node => {
                inputs.truncate(self.inputs.iter().filter(|port| !port.is_control()).count());
                Call::lower(&self.vertex, library, inputs)
            }
            Work::Fork => Ok(vec![inputs[0].clone(); 2]),
            Work::Branch { arms, true_input } => self.branch(library, &inputs, arms, *true_input),
            Work::Loop { parts, carried } => {
                let part = |index: usize| {
                    let inputs = &inputs;
                    move |state| parts[index].run(library, state, inputs)
                };
                part(2)(flow::repeat(inputs[..*carried].to_vec(), &part(0), &part(1))?)
            }
        });
        let checked =
            outputs.and_then(|outputs| outputs.iter().try_for_each(Value::check).map(|()| outputs));
        Ok(Outcome::Each(checked.map_err(|error| error.at(op, [], origin))?, Value::Done(None)))
    }

    fn branch(
        &self,
        library: &Arc<Library>,
        inputs: &[Value],
        arms: &[Region; 2],
        true_input: usize,
    ) -> Result<Vec<Value>> {
        flow::branch(inputs[0].tensor(), 2, &|chosen| {
            let is_true = chosen == 0;
            let mut results = arms[usize::from(is_true)].run(library, Vec::new(), inputs)?;
            let number = crate::constant(i32::from((true_input == 1) == is_true));
            let mut outputs = vec![results.remove(0), number.into(), Value::Done(None)];
            outputs.resize(self.outputs.len(), Value::Dead);
            let start = if is_true { outputs.len() - results.len() } else { 3 };
            outputs.splice(start..start + results.len(), results);
            Ok(outputs)
        })
    }
}
