//! Running graphs.

use std::fmt;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use tapeflow_kernels::threads;

use super::lru::LruCache;
use super::placeholder::check_feeds;
use super::trace::{Trace, isolated};
use super::{Body, Graph};
use crate::engine::context;
use crate::engine::error::{ensure, error};
use crate::engine::nest::{Leaf, leaves, rebuild};
use crate::engine::op::{Origin, try_compose};
use crate::engine::tensor::{Id, IdMap, IdSet};
use crate::{Nest, Result, Tensor, Variable, with_timeout};

/// Runs parts of a [`Graph`], with values of its own for the graph's variables.
///
/// A clone is the same session, and several threads may run one at once.
#[derive(Clone)]
pub struct Session(Arc<State>);

struct State {
    graph: Graph,
    options: SessionOptions,
    /// What holds the value of each of the graph's variables.
    variables: Mutex<IdMap<Variable>>,
    /// The body for each run, keyed by the identities of the fed and the fetched tensors.
    plans: LruCache<[Vec<Id>; 2], Body>,
}

/// The choices of [`Session::with_options`].
#[derive(Debug, Clone, Copy, Default)]
pub struct SessionOptions {
    threads: Option<usize>,
    timeout: Option<Duration>,
}

impl SessionOptions {
    /// How many threads share the work of an op. By default,
    /// [`num_threads`](crate::config::num_threads).
    pub fn threads(self, threads: usize) -> Self {
        Self { threads: Some(threads), ..self }
    }

    /// How long a run may take, as in [`with_timeout`].
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }
}

impl Session {
    /// A session in which no variable of `graph` has a value yet.
    pub fn new(graph: &Graph) -> Self {
        Self::with_options(graph, SessionOptions::default())
    }

    /// As [`new`](Self::new), with options.
    pub fn with_options(graph: &Graph, options: SessionOptions) -> Self {
        Self(Arc::new(State {
            graph: graph.clone(),
            options,
            variables: Mutex::default(),
            plans: LruCache::default(),
        }))
    }

    /// Computes `fetches`: tensors, variables and [`Operation`](crate::Operation)s, in any
    /// structure.
    ///
    /// Each of `feeds` is a tensor of the graph and the value to take for it. Only what the fetches
    /// need runs, once, in the order in which it was added. A fetched variable is read last.
    #[track_caller]
    pub fn run<F: Nest>(&self, fetches: F, feeds: &[(&Tensor, &Tensor)]) -> Result<F::Of<Tensor>> {
        let values = try_compose("Session", [], |[]| {
            let SessionOptions { threads, timeout } = self.0.options;
            let timeout = timeout.unwrap_or(Duration::MAX);
            let compute = || with_timeout(timeout, || self.compute(&leaves(&fetches), feeds));
            isolated(|| self.scope(|| threads::with_count(threads, compute)))
        })?;
        Ok(rebuild(&fetches, values))
    }

    /// Runs `body` with this as the thread's default session. The graph's variables then mean this
    /// session's values, to read and to update, and [`Tensor::eval`] runs here.
    pub fn scope<R>(&self, body: impl FnOnce() -> R) -> R {
        context::pushing(|stacks| &stacks.sessions, self.clone(), body)
    }

    pub(crate) fn graph(&self) -> &Graph {
        &self.0.graph
    }

    fn compute(&self, fetches: &[Leaf], feeds: &[(&Tensor, &Tensor)]) -> Result<Vec<Tensor>> {
        let tensor = |leaf: &Leaf| {
            if let Leaf::Tensor(tensor) = *leaf { Some(tensor.clone()) } else { None }
        };
        let results: Vec<Tensor> = fetches.iter().filter_map(tensor).collect();
        let (fed, values): (Vec<Tensor>, Vec<Tensor>) =
            feeds.iter().map(|&(fed, value)| (fed.clone(), value.clone())).unzip();
        for (index, (fed, value)) in feeds.iter().enumerate() {
            // A failed tensor of an imported graph can be fed, and a plan refuses any other.
            let found = value.spec()?;
            fed.spec()
                .map_or(Ok(()), |spec| spec.check_fit(found, format_args!("feed {index}")))?;
            ensure!(
                value.as_symbol().is_none(),
                InvalidArgument,
                "feed {index} is symbolic, and must be a value"
            );
        }

        let imported = self
            .0
            .graph
            .0
            .imported
            .get()
            .and_then(|imported| imported.run(&fed, &values, &results));
        let mut results =
            imported.unwrap_or_else(|| self.run_own(fed, values, results))?.into_iter();
        let value = |leaf: &Leaf| match leaf {
            Leaf::Tensor(_) => Ok(results.next().expect("a result for each fetched tensor")),
            Leaf::Variable(variable) => variable.current(),
        };
        let mut values = fetches.iter().map(value).collect::<Result<Vec<_>>>()?;
        // With new identities, the values are constants to the tapes of every thread.
        values.iter_mut().for_each(Tensor::renew_id);
        Ok(values)
    }

    fn run_own(
        &self,
        fed: Vec<Tensor>,
        values: Vec<Tensor>,
        results: Vec<Tensor>,
    ) -> Result<Vec<Tensor>> {
        let key =
            [&fed, &results].map(|tensors| tensors.iter().map(Tensor::id).collect::<Vec<_>>());
        self.0.plans.get(&key, || self.plan(fed, results))?.run(values)
    }

    fn plan(&self, fed: Vec<Tensor>, results: Vec<Tensor>) -> Result<Body> {
        let trace = &self.0.graph.0;
        for tensor in fed.iter().chain(&results) {
            tensor.check()?;
            let is_own =
                tensor.as_symbol().is_none_or(|symbol| symbol.trace.as_ptr() == Arc::as_ptr(trace));
            ensure!(
                is_own,
                InvalidArgument,
                "a fed or fetched tensor is not of this session's graph"
            );
        }
        let contents = trace.contents();
        let mut seen = IdSet::default();
        for (index, tensor) in fed.iter().enumerate() {
            ensure!(
                seen.insert(tensor.id()),
                InvalidArgument,
                "feed {index} is for a tensor that is fed already"
            );
            let mut uses = contents.nodes.iter().flat_map(|node| &*node.inputs).chain(&results);
            let is_known =
                tensor.as_symbol().is_some() || uses.any(|used| used.id() == tensor.id());
            ensure!(
                is_known,
                InvalidArgument,
                "feed {index} is for a tensor that the graph does not use; the value goes second"
            );
        }

        let body = Body::new(&contents.nodes, fed, results, |_| false);
        check_feeds(&body).map(|()| body)
    }
}

impl fmt::Debug for Session {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Session").field("graph", &self.0.graph).finish_non_exhaustive()
    }
}

impl Tensor {
    /// Computes this tensor in the session whose [`scope`](Session::scope) the thread is in.
    #[track_caller]
    pub fn eval(&self, feeds: &[(&Tensor, &Tensor)]) -> Result<Tensor> {
        match context::held(|stacks| &stacks.sessions).last() {
            Some(session) => session.run(self, feeds),
            None => Err(error!(
                InvalidArgument,
                "there is no default session; call this inside `Session::scope`"
            )
            .at("Eval", [], Origin::caller())),
        }
    }
}

/// The variable that holds the value of `variable`, which belongs to `graph`, in the innermost
/// session of that graph.
pub(crate) fn session_variable(variable: &Variable, graph: *const Trace) -> Option<Variable> {
    let sessions = context::held(|stacks| &stacks.sessions);
    let session = sessions.iter().rfind(|session| Arc::as_ptr(&session.0.graph.0) == graph)?;
    let mut variables = session.0.variables.lock().unwrap_or_else(PoisonError::into_inner);
    Some(variables.entry(variable.id()).or_insert_with(|| variable.empty_twin()).clone())
}
