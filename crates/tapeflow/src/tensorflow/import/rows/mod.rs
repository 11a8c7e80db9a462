//! A proof that a body computes each row of its results from that row of its arguments alone.
//!
//! The body was traced for any number of rows, so that number reaches an op only through its inputs.
//! It is followed here for several numbers at once, with shapes in place of large values, and with
//! its loops unrolled. Every op that meets rows must have a rule that keeps them apart, and the
//! number itself may only go into shapes. Whatever has no rule ends the proof.

mod probe;
mod rules;

use crate::engine::context::check_deadline;
use crate::engine::control::{Control, choose};
use crate::engine::graph::{Body, Node};
use crate::engine::op::{Op, Purity, evaluate};
use crate::engine::ops::dims::SizesOf;
use crate::engine::tensor::IdMap;
use crate::{Tensor, TensorSpec};
pub(super) use probe::Kind;
use probe::Probe;
use rules::{Application, Case};

/// The largest result that is computed here, since a shape or a loop's condition may depend on it.
const MAX_COMPUTED_ELEMENTS: usize = 64;

/// What has been shown of a body.
pub(super) struct Proof {
    counts: Vec<usize>,
    /// The kind of each result.
    pub(super) results: Vec<Kind>,
    /// The bytes of the largest tensor with rows, for the first of the counts.
    pub(super) widest: usize,
    /// Whether a gradient rule was met that is not an op's own, and so may mix rows.
    pub(super) has_custom_gradients: bool,
}

impl Proof {
    /// Follows `body` for batches of each of these `counts`, which are at least 2 and not all alike.
    /// The `arguments` that `have_rows` have them along their first axis.
    pub(super) fn of(
        body: &Body,
        arguments: &[Tensor],
        have_rows: &[bool],
        counts: &[usize],
    ) -> Option<Self> {
        let mut proof = Self {
            counts: counts.to_vec(),
            results: Vec::new(),
            widest: 0,
            has_custom_gradients: false,
        };
        let probe = |(argument, &has_rows): (&Tensor, &bool)| {
            let spec = argument.spec_unchecked();
            let batch = |&count| TensorSpec::of(spec.dtype, spec.shape.with_size(0, Some(count)));
            match has_rows {
                true => Probe {
                    kind: Kind::Rows { axis: 0, runs: 1 },
                    tensors: counts.iter().map(batch).map(Tensor::unknown).collect(),
                },
                false => proof.shared(argument),
            }
        };
        let arguments = arguments.iter().zip(have_rows).map(probe).collect();
        proof.results = proof.body(body, arguments)?.iter().map(|result| result.kind).collect();
        Some(proof)
    }

    fn shared(&self, tensor: &Tensor) -> Probe {
        Probe { kind: Kind::Shared, tensors: vec![tensor.clone(); self.counts.len()] }
    }

    fn body(&mut self, body: &Body, arguments: Vec<Probe>) -> Option<Vec<Probe>> {
        let mut probes: IdMap<Probe> =
            body.parameters.iter().map(Tensor::id).zip(arguments).collect();
        let find = |proof: &Self, probes: &IdMap<Probe>, tensors: &[Tensor]| {
            let find = |tensor: &Tensor| match probes.get(&tensor.id()) {
                Some(probe) => Some(probe.clone()),
                None => tensor.has_value().then(|| proof.shared(tensor)),
            };
            tensors.iter().map(find).collect::<Option<Vec<_>>>()
        };
        for node in &body.nodes {
            let outputs = self.node(node, find(self, &probes, &node.inputs)?)?;
            for (output, probe) in node.outputs.iter().zip(outputs) {
                // A session may feed one output of a node whose other outputs are needed.
                probes.entry(output.id()).or_insert(probe);
            }
        }
        find(self, &probes, &body.results)
    }

    fn node(&mut self, node: &Node, inputs: Vec<Probe>) -> Option<Vec<Probe>> {
        if let Some(control) = node.op.downcast::<Control>() {
            // Only a gradient reads the other outputs. They get no probe, which would end the proof.
            return self.control(control, inputs);
        }
        if node.op.purity() == Purity::Changes && node.op.name() != "Assert" {
            return None;
        }
        self.has_custom_gradients |=
            node.op.downcast::<crate::engine::autodiff::Reroute>().is_some();

        let apply = |(place, &count): (usize, &usize)| {
            let inputs: Vec<_> = inputs.iter().map(|input| input.tensors[place].clone()).collect();
            Some(Application { count, outputs: node.op.infer(&inputs).ok()?.to_vec(), inputs })
        };
        let applications = self.counts.iter().enumerate().map(apply).collect::<Option<Vec<_>>>()?;
        if can_compute(node, &applications) {
            return computed(node, applications);
        }
        let case = Case { node, inputs: &inputs, applications: &applications };
        let probe = |place: usize| {
            let unknown = |own: &Application| Tensor::unknown(own.outputs[place].clone());
            Some(Probe {
                kind: case.kind(place)?,
                tensors: applications.iter().map(unknown).collect(),
            })
        };
        let outputs = (0..node.outputs.len()).map(probe).collect::<Option<Vec<_>>>()?;
        for output in outputs.iter().filter(|output| output.axis().is_some()) {
            let TensorSpec { dtype, shape } = output.tensors[0].spec_unchecked();
            self.widest = self.widest.max(shape.len()?.saturating_mul(dtype.width()));
        }
        Some(outputs)
    }

    /// Follows the branch that is taken, or each iteration of a loop. Those must be the same for
    /// every batch.
    fn control(&mut self, control: &Control, inputs: Vec<Probe>) -> Option<Vec<Probe>> {
        let asked = |body: &Body| body.with_results(body.results[..control.asked()].to_vec());
        let (bodies, carried) = (control.bodies(), control.carried());
        if control.name() == "Case" {
            let arm = &bodies[choose(control.selector(&inputs)?.constant()?, bodies.len()).ok()?];
            return self.body(&asked(arm), inputs);
        }
        let (test, step) =
            (control.condition().filter(|_| control.asked() == carried)?, asked(&bodies[0]));
        let (mut state, captures) = (inputs[..carried].to_vec(), &inputs[carried..]);
        while self.body(test, [&state, captures].concat())?[0].constant()?.scalar().ok()? {
            check_deadline().ok()?;
            state = self.body(&step, [&state, captures].concat())?;
        }
        Some(state)
    }
}

/// Whether the node's outputs are small whatever the batch, and follow from what is known here.
fn can_compute(node: &Node, applications: &[Application]) -> bool {
    let is_small =
        |spec: &TensorSpec| spec.shape.len().is_some_and(|len| len <= MAX_COMPUTED_ELEMENTS);
    let is_known = |own: &Application| {
        own.inputs.iter().all(Tensor::has_value)
            && own.outputs == applications[0].outputs
            && own.outputs.iter().all(is_small)
    };
    let is_harmless = node.op.is_pure_built_in() || node.op.name() == "Assert";
    node.op.downcast::<SizesOf>().is_some() || is_harmless && applications.iter().all(is_known)
}

fn computed(node: &Node, applications: Vec<Application>) -> Option<Vec<Probe>> {
    let compute = |Application { mut inputs, .. }| match node.op.downcast::<SizesOf>() {
        Some(_) => Some(inputs[0].dims().ok()?.iter().map(crate::constant).collect()),
        None => evaluate(&*node.op, &mut inputs).ok(),
    };
    let values = applications.into_iter().map(compute).collect::<Option<Vec<_>>>()?;
    let probe = |place: usize| {
        let tensors: Vec<_> = values.iter().map(|all| all[place].clone()).collect();
        Probe { kind: kind_of_values(&tensors), tensors }
    };
    Some((0..node.outputs.len()).map(probe).collect())
}

fn kind_of_values(values: &[Tensor]) -> Kind {
    let contents = |value: &Tensor| match value.dtype() {
        _ if value.is_opaque() => Some(Vec::new()),
        crate::DType::String => value.to_vec::<Box<[u8]>>().ok(),
        _ => Some(vec![value.bytes().ok()?.into()]),
    };
    let first = (values[0].spec_unchecked(), contents(&values[0]));
    let are_alike = values.iter().all(|value| (value.spec_unchecked(), contents(value)) == first);
    if are_alike && first.1.is_some() { Kind::Shared } else { Kind::Counted }
}
