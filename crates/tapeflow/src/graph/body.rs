//! A finished graph: some ops between parameters and results.

use std::sync::{Arc, OnceLock};

use super::dependence::Dependence;
use super::passes::{self, Effort};
use super::program::Program;
use super::recent::Recent;
use super::trace::{Trace, check_own_work, check_visible};
use crate::autodiff::{Lineage, shutting_out_tapes};
use crate::op::{OpRef, Origin, Purity, Several};
use crate::tensor::{IdSet, owned_specs};
use crate::{DType, Device, Result, Tensor, TensorSpec, device};

/// One op of a graph. An input that no node makes is a parameter, or else was captured.
#[derive(Clone)]
pub(crate) struct Node {
    pub(crate) op: OpRef,
    pub(crate) origin: Origin,
    pub(crate) inputs: Several<Tensor>,
    pub(crate) outputs: Several<Tensor>,
    /// Tensors that must be computed first, though the op does not read them.
    pub(crate) after: Vec<Tensor>,
    pub(crate) name: Option<Arc<str>>,
    /// Whether the shape rule has already passed on exactly the shapes that the op will meet.
    pub(crate) is_checked: bool,
}

impl Node {
    pub(crate) fn new(
        op: OpRef,
        origin: Origin,
        inputs: Several<Tensor>,
        outputs: Several<Tensor>,
    ) -> Self {
        Self { op, origin, inputs, outputs, after: Vec::new(), name: None, is_checked: false }
    }

    /// Whether this is a pure op of known shapes, on elements that its kernel takes as they are.
    pub(super) fn is_plain(&self) -> bool {
        let is_plain =
            |x: &Tensor| !(x.dtype().is_half() || x.dtype() == DType::String || x.is_opaque());
        self.is_checked
            && self.op.is_transparent()
            && self.inputs.iter().chain(&*self.outputs).all(is_plain)
    }

    fn needs(&self) -> impl Iterator<Item = &Tensor> {
        self.inputs.iter().chain(&self.after)
    }
}

/// Ops in the order in which they run. None is needless.
pub(crate) struct Body {
    pub(crate) parameters: Vec<Tensor>,
    pub(crate) nodes: Vec<Node>,
    pub(crate) results: Vec<Tensor>,
    /// Whether any node was traced in the scope of a GPU.
    names_gpu: bool,
    /// Whether it has captured a tensor that has a [`Lineage`].
    has_lineage: bool,
    dependence: OnceLock<Dependence>,
    as_traced: OnceLock<Program>,
    specialized: Recent<(Vec<TensorSpec>, Effort, Program)>,
}

impl Body {
    /// The part of `nodes` that computes `results` from `parameters`, with the ops that `is_root`
    /// names.
    pub(crate) fn new(
        nodes: &[Node],
        parameters: Vec<Tensor>,
        results: Vec<Tensor>,
        is_root: fn(&Node) -> bool,
    ) -> Self {
        let given: IdSet = parameters.iter().map(Tensor::id).collect();
        let mut needed: IdSet = results.iter().map(Tensor::id).collect();
        let mut kept = Vec::new();
        for node in nodes.iter().rev() {
            let is_needed =
                |output: &Tensor| needed.contains(&output.id()) && !given.contains(&output.id());
            if node.outputs.iter().any(is_needed) || is_root(node) {
                needed.extend(node.needs().map(Tensor::id));
                kept.push(node.clone());
            }
        }
        kept.reverse();
        let mut used = kept.iter().flat_map(|node| &*node.inputs).chain(&results);
        Self {
            parameters,
            names_gpu: kept.iter().any(|node| matches!(node.origin.device(), Some(Device::Gpu(_)))),
            has_lineage: used.any(|tensor| tensor.lineage().is_some()),
            dependence: OnceLock::new(),
            nodes: kept,
            results,
            as_traced: OnceLock::new(),
            specialized: Recent::default(),
        }
    }

    /// As [`new`](Self::new), keeping every effect.
    pub(crate) fn with_effects(
        nodes: &[Node],
        parameters: Vec<Tensor>,
        results: Vec<Tensor>,
    ) -> Self {
        Self::new(nodes, parameters, results, |node| node.op.purity() == Purity::Changes)
    }

    /// Traces `function` on stand-ins for `arguments`, where a spec replaces the tensor's own. It
    /// gives the results, and whatever else the caller wants to know. The tapes that exist see none
    /// of it, and it does not see the device of the present scope.
    pub(crate) fn trace<T>(
        arguments: impl IntoIterator<Item = Parameter>,
        function: impl FnOnce(Vec<Tensor>) -> Result<(Vec<Tensor>, T)>,
    ) -> Result<(Self, T)> {
        let trace = Arc::new(Trace::default());
        let stand_in = |argument| match argument {
            Parameter::Tensor(spec) => trace.symbol(spec),
            Parameter::Variable(handle) => handle,
        };
        let parameters: Vec<_> = arguments.into_iter().map(stand_in).collect();
        let (results, extra) = trace.enter(|| {
            let call = || shutting_out_tapes(|| function(parameters.clone()));
            let (results, extra) = device::within(None, call)?;
            check_visible(&results)?;
            check_own_work(&results).map(|()| (results, extra))
        })?;
        let body = Self::with_effects(&trace.contents().nodes, parameters, results);
        Ok((body, extra))
    }

    /// The tensors from outside that the body uses, each once.
    pub(crate) fn captures(&self) -> Vec<Tensor> {
        let own = self.parameters.iter().chain(self.nodes.iter().flat_map(|node| &*node.outputs));
        let mut seen: IdSet = own.map(Tensor::id).collect();
        let used = self.nodes.iter().flat_map(Node::needs).chain(&self.results);
        used.filter(|tensor| seen.insert(tensor.id())).cloned().collect()
    }

    /// Makes `captures` further parameters.
    pub(crate) fn taking(mut self, captures: &[Tensor]) -> Self {
        self.parameters.extend_from_slice(captures);
        self
    }

    pub(crate) fn purity(&self) -> Purity {
        self.nodes.iter().map(|node| node.op.purity()).max().unwrap_or(Purity::Pure)
    }

    /// Computes the results as fast as it can, unseen by any tape.
    pub(crate) fn run(&self, arguments: Vec<Tensor>) -> Result<Vec<Tensor>> {
        if !(self.has_lineage || Lineage::may_arise(&arguments)) {
            return self.execute(arguments);
        }
        let lineages = self.dependence.get_or_init(|| Dependence::of(self)).lineages(&arguments);
        let mut results = self.execute(arguments)?;
        for (result, lineage) in results.chunks_mut(1).zip(lineages) {
            lineage.inspect(|lineage| lineage.pass_to(result));
        }
        Ok(results)
    }

    fn execute(&self, arguments: Vec<Tensor>) -> Result<Vec<Tensor>> {
        let effort = Effort::now(self.names_gpu || matches!(device::scope(), Some(Device::Gpu(_))));
        if effort == Effort::None {
            return self.as_traced().execute(arguments);
        }
        let specs = || arguments.iter().map(Tensor::spec_unchecked);
        let found = self.specialized.find(|own| own.1 == effort && own.0.iter().eq(specs()));
        let compiled = found.unwrap_or_else(|| {
            let specs: Vec<_> = specs().cloned().collect();
            let body = passes::optimize(passes::specialize(self, &specs), effort);
            self.specialized.insert((specs, effort, Program::schedule(&body)))
        });
        compiled.2.execute(arguments)
    }

    /// What is known of the results for `arguments`, without running anything.
    pub(crate) fn result_specs(&self, arguments: &[Tensor]) -> Result<Vec<TensorSpec>> {
        let specs: Vec<_> = owned_specs(arguments)?;
        owned_specs(&passes::specialize(self, &specs).results)
    }

    /// Applies the ops again, so that tapes record them and a trace takes them in.
    pub(crate) fn replay(&self, arguments: Vec<Tensor>) -> Result<Vec<Tensor>> {
        self.as_traced().replay(arguments)
    }

    /// As [`replay`](Self::replay), on values. The tapes record the very ops that the branches and
    /// loops inside run.
    pub(crate) fn unroll(&self, arguments: Vec<Tensor>) -> Result<Vec<Tensor>> {
        self.as_traced().unroll(arguments)
    }

    fn as_traced(&self) -> &Program {
        self.as_traced.get_or_init(|| Program::schedule(self))
    }
}

/// What a parameter of a traced body stands for.
pub(crate) enum Parameter {
    Tensor(TensorSpec),
    /// Any variable like the one whose handle this is.
    Variable(Tensor),
}
