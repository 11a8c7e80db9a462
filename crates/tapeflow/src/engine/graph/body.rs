//! A finished graph: some ops between parameters and results.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use super::dependence::Dependence;
use super::lru::LruCache;
use super::passes::{self, OptLevel};
use super::penalties::refusing_penalties;
use super::program::Program;
use super::trace::{Trace, check_own_work, check_visible, is_tracing};
use crate::engine::autodiff::{Derived, Lineage, is_accumulating, is_taping, shutting_out_tapes};
use crate::engine::device;
use crate::engine::op::{OpRef, Origin, Purity, Several};
use crate::engine::tensor::IdSet;
use crate::{DType, Device, Result, Tensor, TensorSpec};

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

    /// Whether this is a pure built-in op of known shapes, with no half-precision, string or opaque
    /// tensor. Its kernel can then be called directly.
    pub(crate) fn is_plain(&self) -> bool {
        let is_plain =
            |x: &Tensor| !(x.dtype().is_half() || x.dtype() == DType::String || x.is_opaque());
        self.is_checked
            && self.op.is_pure_built_in()
            && self.inputs.iter().chain(&*self.outputs).all(is_plain)
    }

    /// Whether the op was traced in the scope of a GPU.
    pub(super) fn is_on_gpu(&self) -> bool {
        self.origin.device().is_some_and(|device| device != Device::Cpu)
    }

    pub(super) fn needs(&self) -> impl Iterator<Item = &Tensor> {
        self.inputs.iter().chain(&self.after)
    }
}

/// Ops in the order in which they run, with the unneeded ones pruned.
pub(crate) struct Body {
    pub(crate) parameters: Vec<Tensor>,
    pub(crate) nodes: Vec<Node>,
    pub(crate) results: Vec<Tensor>,
    /// Whether any node was traced in the scope of a GPU.
    uses_gpu: bool,
    /// Whether it has captured a tensor that has a [`Lineage`].
    has_lineage: bool,
    dependence: OnceLock<Dependence>,
    pub(crate) derived: OnceLock<Box<Derived>>,
    as_traced: OnceLock<Program>,
    lean: OnceLock<Program>,
    specialized: LruCache<(Vec<TensorSpec>, OptLevel), Program>,
    compilations: AtomicUsize,
}

impl Body {
    /// The part of `nodes` that computes `results` from `parameters`. Nodes for which `is_root` is
    /// true are kept too.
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
            uses_gpu: kept.iter().any(Node::is_on_gpu),
            has_lineage: used.any(|tensor| tensor.lineage().is_some()),
            dependence: OnceLock::new(),
            nodes: kept,
            results,
            derived: OnceLock::new(),
            as_traced: OnceLock::new(),
            lean: OnceLock::new(),
            specialized: LruCache::default(),
            compilations: AtomicUsize::new(0),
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

    /// Traces `function` on stand-ins for `arguments`. The function returns the body's results, and
    /// whatever else the caller wants to know. Existing tapes record none of it, and its ops do not
    /// inherit the device of the present scope.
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
            let call =
                || refusing_penalties(|| shutting_out_tapes(|| function(parameters.clone())));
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

    /// Appends `captures` to the parameters.
    pub(crate) fn with_extra_parameters(mut self, captures: &[Tensor]) -> Self {
        self.parameters.extend_from_slice(captures);
        self
    }

    pub(crate) fn purity(&self) -> Purity {
        self.nodes.iter().map(|node| node.op.purity()).max().unwrap_or(Purity::Pure)
    }

    /// Compiles the body if necessary, and runs it unseen by any tape.
    pub(crate) fn run(&self, arguments: Vec<Tensor>) -> Result<Vec<Tensor>> {
        let mut results = self.with_lineages(arguments, |arguments| self.execute(arguments))?;
        if is_accumulating() {
            results.iter_mut().for_each(Tensor::begin_life);
        }
        Ok(results)
    }

    /// Gives the results of `call` the lineages that they would get if the body ran op by op.
    pub(crate) fn with_lineages(
        &self,
        arguments: Vec<Tensor>,
        call: impl FnOnce(Vec<Tensor>) -> Result<Vec<Tensor>>,
    ) -> Result<Vec<Tensor>> {
        if !(self.has_lineage || Lineage::may_arise(&arguments)) {
            return call(arguments);
        }
        let lineages = self.dependence.get_or_init(|| Dependence::of(self)).lineages(&arguments);
        let mut results = call(arguments)?;
        for (result, lineage) in results.chunks_mut(1).zip(lineages) {
            lineage.inspect(|lineage| lineage.pass_to(result));
        }
        Ok(results)
    }

    /// The passes that a run would get now.
    pub(crate) fn level(&self) -> OptLevel {
        OptLevel::now(self.uses_gpu)
    }

    /// As [`run`](Self::run), for an op that is seen to have computed the results itself.
    pub(crate) fn execute(&self, arguments: Vec<Tensor>) -> Result<Vec<Tensor>> {
        let level = self.level();
        if level == OptLevel::None {
            return self.lean_program().execute(arguments);
        }
        let specs = || arguments.iter().map(Tensor::spec_unchecked);
        let found = self.specialized.find(|own| own.1 == level && own.0.iter().eq(specs()));
        let compiled = found.map(Ok).unwrap_or_else(|| {
            let key = (specs().cloned().collect(), level);
            self.specialized.get(&key, || {
                self.compilations.fetch_add(1, Ordering::Relaxed);
                Ok(Program::compile(passes::specialize(self, &key.0), level))
            })
        });
        compiled?.execute(arguments)
    }

    /// How many times [`run`](Self::run) has compiled the body.
    pub(super) fn compilations(&self) -> usize {
        self.compilations.load(Ordering::Relaxed)
    }

    /// Applies the ops again, so that tapes record them and a trace takes them in.
    pub(crate) fn replay(&self, arguments: Vec<Tensor>) -> Result<Vec<Tensor>> {
        let may_be_differentiated =
            is_tracing() || is_taping() || !arguments.iter().all(Tensor::has_value);
        match may_be_differentiated {
            true => self.as_traced.get_or_init(|| Program::schedule(self)).replay(arguments),
            false => self.lean_program().replay(arguments),
        }
    }

    fn lean_program(&self) -> &Program {
        self.lean.get_or_init(|| Program::schedule(&self.lean()))
    }
}

/// What a parameter of a traced body stands for.
pub(crate) enum Parameter {
    Tensor(TensorSpec),
    /// Any variable like the one whose handle this is.
    Variable(Tensor),
}

impl Parameter {
    pub(crate) fn like(model: &Tensor) -> Self {
        match model.is_opaque() {
            true => Self::Variable(model.clone()),
            false => Self::Tensor(model.spec_unchecked().clone()),
        }
    }
}
