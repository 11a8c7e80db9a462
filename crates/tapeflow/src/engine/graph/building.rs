//! Graphs that users build by hand, in the manner of TensorFlow 1.

use std::fmt;
use std::sync::Arc;

use super::listing::Listing;
use super::trace::{Trace, isolated, with_frame};
use super::{Node, Operation};
use crate::engine::context::Defer;
use crate::engine::error::error;
use crate::engine::op::compose;
use crate::{IntoTensor, Result, Tensor, Variable};

/// Ops that have been described and not run. A [`Session`](crate::Session) runs parts of it. A
/// clone is the same graph, and printing one lists its ops.
///
/// Inside [`build`](Self::build), ops add to the graph and give symbolic tensors, and new variables
/// belong to the graph: each session has its own values of them. An op on the graph's tensors adds
/// to it afterwards too.
///
/// Outside `build`, though, only ops on the graph's tensors add to it. Anything else in a formula,
/// such as a random number or a read of an ordinary variable, is computed at once and becomes a
/// constant.
///
/// ```
/// use tapeflow::{self as tf, DType, Graph, Session, Variable};
///
/// let graph = Graph::new();
/// let (x, y) = graph.build(|| {
///     let x = tf::placeholder("x", DType::F32, [-1]);
///     let y = &x * Variable::new(2.0f32)?;
///     Ok((x, y))
/// })?;
///
/// let session = Session::new(&graph);
/// session.run(graph.global_variables_initializer(), &[])?;
/// let doubled = session.run(&y, &[(&x, &tf::constant([1.0f32, 2.0]))])?;
/// assert_eq!(doubled.to_vec::<f32>()?, [2.0, 4.0]);
/// # Ok::<(), tf::Error>(())
/// ```
#[derive(Clone)]
pub struct Graph(pub(crate) Arc<Trace>);

impl Default for Graph {
    fn default() -> Self {
        Self(Trace::new_graph())
    }
}

impl Graph {
    /// An empty graph.
    pub fn new() -> Self {
        Self::default()
    }

    /// Runs `body` with its ops added to this graph. It may be called again to add more.
    pub fn build<R>(&self, body: impl FnOnce() -> Result<R>) -> Result<R> {
        self.extend(body)
    }

    fn extend<R>(&self, body: impl FnOnce() -> R) -> R {
        isolated(|| self.0.enter(body))
    }

    /// The variables that were made in this graph, in order.
    pub fn variables(&self) -> Vec<Variable> {
        self.0.contents().variables.iter().map(|(variable, _)| variable.clone()).collect()
    }

    /// The operation that gives each variable its first value. A variable whose value depends on
    /// other variables is initialized after them.
    pub fn global_variables_initializer(&self) -> Operation {
        self.variables_initializer(&self.variables())
    }

    /// The operation that gives those of `variables` that belong to this graph their first values.
    pub fn variables_initializer(&self, variables: &[Variable]) -> Operation {
        let chosen: std::collections::HashSet<_> = variables.iter().map(Variable::id).collect();
        let contents = self.0.contents();
        let own = contents.variables.iter().filter(|(variable, _)| chosen.contains(&variable.id()));
        let assignments = own.filter_map(|(_, assignment)| assignment.clone()).collect();
        drop(contents);
        self.extend(|| Operation::after(assignments))
    }

    /// The tensor called `name`: an op's name, a colon, and the number of its output.
    #[track_caller]
    pub fn tensor(&self, name: &str) -> Result<Tensor> {
        if let Some(tensor) = self.0.imported.get().and_then(|imported| imported.tensor(name)) {
            return Ok(tensor);
        }
        let found = (|| {
            let parts = name
                .rsplit_once(':')
                .and_then(|(op, output)| Some((op, output.parse::<usize>().ok()?)));
            let (op, output) = parts.ok_or_else(|| {
                error!(NotFound, "a tensor's name is like {:?}", format!("{name}:0"))
            })?;
            let outputs = self.node(op)?.outputs;
            outputs
                .get(output)
                .cloned()
                .ok_or_else(|| error!(NotFound, "{op:?} has {} outputs", outputs.len()))
        })();
        match found {
            Ok(tensor) => Ok(tensor),
            Err(error) => Err(error.here("Graph")),
        }
    }

    /// The operation that runs the op called `name`.
    #[track_caller]
    pub fn operation(&self, name: &str) -> Result<Operation> {
        if let Some(token) = self.0.imported.get().and_then(|imported| imported.operation(name)) {
            return Ok(Operation(token));
        }
        match self.node(name) {
            Ok(node) => Ok(self.extend(|| Operation::after(node.outputs.to_vec()))),
            Err(error) => Err(error.here("Graph")),
        }
    }

    pub(crate) fn nodes(&self) -> Vec<Node> {
        self.0.contents().nodes.clone()
    }

    fn node(&self, name: &str) -> Result<Node> {
        let contents = self.0.contents();
        let node = contents.names.place_of(name).map(|place| contents.nodes[place].clone());
        node.ok_or_else(|| {
            error!(NotFound, "no op is called {name:?}; printing the graph lists them")
        })
    }
}

impl fmt::Display for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Listing::default().nodes(&self.0.contents().nodes, &[], f)
    }
}

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Graph").field("ops", &self.0.contents().nodes.len()).finish_non_exhaustive()
    }
}

/// Puts `scope` and a slash before the name of each op and variable that `body` adds to a graph.
pub fn name_scope<R>(scope: &str, body: impl FnOnce() -> R) -> R {
    let before = with_frame(|frame| {
        frame.scope.extend([scope, "/"]);
        frame.scope.len() - scope.len() - 1
    });
    let _restore = Defer(|| _ = with_frame(|frame| frame.scope.truncate(before.unwrap_or(0))));
    body()
}

/// Gives the one op that `body` adds this name, or the name with a suffix if it is taken.
pub(crate) fn naming<R>(name: &str, body: impl FnOnce() -> R) -> R {
    with_frame(|frame| frame.next_name = Some(name.to_owned()));
    let _clear = Defer(|| _ = with_frame(|frame| frame.next_name = None));
    body()
}

/// `x`, as the tensor that a graph calls `name:0`. A second op of one name becomes `name_1`.
#[track_caller]
pub fn named(name: &str, x: impl IntoTensor) -> Tensor {
    compose("Identity", [x.into_tensor()], |[x]| Ok(naming(name, || crate::identity(x))))
}
