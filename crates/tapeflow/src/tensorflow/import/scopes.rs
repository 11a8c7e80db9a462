//! Which branch or loop of TensorFlow 1 each node is inside.
//!
//! `Switch` leads into a branch and `Merge` out of it; `Enter` leads into a loop and `Exit` out.
//! Any other node is as deep inside as the deepest of its inputs.

use std::collections::{HashMap, HashSet};

use tapeflow_formats::proto::{AttrKind, Bytes};

use super::network::{Network, Port};
use crate::Result;
use crate::engine::error::ensure;

/// How deep calls, branches and loops may nest.
pub(super) const MAX_DEPTH: usize = 64;

/// The place of a scope in the list.
pub(super) type ScopeId = usize;

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) enum Kind {
    Top,
    /// The side, 0 for false, of the branches on a predicate.
    Arm(Port, usize),
    Frame(Bytes),
}

pub(super) struct Scopes {
    /// Each scope's kind, parent and depth.
    list: Vec<(Kind, ScopeId, usize)>,
    known: HashMap<(Kind, ScopeId), ScopeId>,
    of_node: HashMap<usize, ScopeId>,
    /// The scope of each port that leads into or out of its node's scope.
    of_port: HashMap<Port, ScopeId>,
    /// The predicate of each `Merge` that joins the two sides of a branch.
    pub(super) joins: HashMap<usize, Port>,
    /// The `Switch` nodes that lead into branches.
    pub(super) forks: HashSet<usize>,
}

impl Scopes {
    pub(super) const TOP: ScopeId = 0;

    /// Visits the nodes in `order`, which puts each after its inputs except along the back edges of
    /// loops. Without `finds_branches`, `Switch` and `Merge` are ordinary nodes that deal in dead
    /// values.
    pub(super) fn find(
        network: &Network,
        order: &[usize],
        edges: &HashMap<usize, Vec<Port>>,
        given: &HashSet<Port>,
        finds_branches: bool,
    ) -> Result<Self> {
        let mut scopes = Self {
            list: vec![(Kind::Top, Self::TOP, 0)],
            known: HashMap::new(),
            of_node: HashMap::new(),
            of_port: given.iter().map(|&port| (port, Self::TOP)).collect(),
            joins: HashMap::new(),
            forks: HashSet::new(),
        };
        for &node in order {
            let (vertex, inputs) = (&network.nodes[node], &edges[&node]);
            let around: Vec<_> = inputs.iter().map(|&input| scopes.of_port(input)).collect();
            let mut scope = around
                .iter()
                .copied()
                .max_by_key(|&scope| scopes.list[scope].2)
                .unwrap_or(Self::TOP);
            let mut leads = Vec::new();
            match (vertex.op(), vertex.def.attr("frame_name"), &inputs[..]) {
                ("Enter", Some(AttrKind::Text(frame)), _) => {
                    let inside = scopes.inside(scope, Kind::Frame(frame.clone()))?;
                    leads = vec![(0, inside), (Port::DONE, inside)];
                }
                ("Exit", ..) => {
                    leads = [0, Port::DONE].map(|index| (index, scopes.list[scope].1)).into()
                }
                ("Switch", _, &[_, predicate, ..])
                    if finds_branches && network.nodes[predicate.node].op() != "LoopCond" =>
                {
                    let passes = |port, op: &str| {
                        matches!(op, "Identity" | "Switch") && !given.contains(&port)
                    };
                    let predicate = network.origin(predicate, passes);
                    for side in 0..2 {
                        leads.push((side, scopes.inside(scope, Kind::Arm(predicate, side))?));
                    }
                    scopes.forks.insert(node);
                }
                ("Merge", _, [_, _, rest @ ..]) if rest.iter().all(|port| port.is_control()) => {
                    if let [
                        (Kind::Arm(predicate, _), parent, _),
                        (Kind::Arm(other, _), other_parent, _),
                    ] = [0, 1].map(|side| &scopes.list[around[side]])
                        && (predicate, parent) == (other, other_parent)
                        && around[0] != around[1]
                    {
                        scope = *parent;
                        scopes.joins.insert(node, *predicate);
                    }
                }
                _ => {}
            }
            scopes.of_node.insert(node, scope);
            for (index, scope) in leads {
                scopes.of_port.entry(Port::new(node, index)).or_insert(scope);
            }
        }
        Ok(scopes)
    }

    fn inside(&mut self, parent: ScopeId, kind: Kind) -> Result<ScopeId> {
        let depth = self.list[parent].2 + 1;
        ensure!(depth <= MAX_DEPTH, TooLarge, "branches and loops nest at most {MAX_DEPTH} deep");
        Ok(*self.known.entry((kind.clone(), parent)).or_insert_with(|| {
            self.list.push((kind, parent, depth));
            self.list.len() - 1
        }))
    }

    pub(super) fn of_node(&self, node: usize) -> ScopeId {
        self.of_node.get(&node).copied().unwrap_or(Self::TOP)
    }

    pub(super) fn of_port(&self, port: Port) -> ScopeId {
        self.of_port.get(&port).copied().unwrap_or_else(|| self.of_node(port.node))
    }

    pub(super) fn kind(&self, scope: ScopeId) -> &Kind {
        &self.list[scope].0
    }

    /// The scope directly inside `outer` that `scope` is, or is inside.
    pub(super) fn child_towards(&self, outer: ScopeId, mut scope: ScopeId) -> Option<ScopeId> {
        while scope != Self::TOP && self.list[scope].1 != outer {
            scope = self.list[scope].1;
        }
        (scope != Self::TOP).then_some(scope)
    }
}
