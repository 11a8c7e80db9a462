//! From a network and what is fetched of it, to a plan. On the way, the branches and loops of
//! TensorFlow 1 become units that hold plans of their own.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, BinaryHeap, HashMap, HashSet};

use super::network::{Network, Port};
use super::plan::{Plan, Region, Unit, Work};
use super::scopes::{Kind, ScopeId, Scopes};
use crate::Result;
use crate::engine::error::{ensure, error};

pub(super) struct Planner<'a> {
    network: &'a Network,
    given: HashSet<Port>,
    /// What each node that is needed takes.
    edges: HashMap<usize, Vec<Port>>,
    order: Vec<usize>,
    scopes: Scopes,
}

impl<'a> Planner<'a> {
    /// The plan that takes the values of `given`, and gives those of `fetches`.
    pub(super) fn plan(network: &'a Network, given: &[Port], fetches: &[Port]) -> Result<Plan> {
        // A value that is fetched from inside a branch may be dead, which a structured branch
        // cannot express. Then `Switch` and `Merge` stay ordinary nodes that pass dead values on,
        // which works only outside a trace.
        let plan = |finds_branches| {
            Self::new(network, given, fetches, finds_branches)?.finish(given, fetches)
        };
        plan(true).or_else(|_| plan(false))
    }

    fn finish(mut self, given: &[Port], fetches: &[Port]) -> Result<Plan> {
        let is_outermost = fetches.iter().all(|&port| self.is_outermost(port));
        ensure!(is_outermost, InvalidArgument, "a tensor inside a loop cannot be fetched");
        for (merge, predicate) in &self.scopes.joins {
            self.edges.entry(*merge).or_default().push(*predicate);
        }
        Ok(self.region(&self.order, Scopes::TOP, given.to_vec(), fetches)?.0)
    }

    /// The plan that runs every node whose result is outside all branches and loops.
    pub(super) fn plan_everything(network: &'a Network) -> Result<Plan> {
        let mut all: Vec<_> =
            (0..network.nodes.len()).map(|node| Port::new(node, Port::DONE)).collect();
        let planner = Self::new(network, &[], &all, true)?;
        // The stored gradient of a loop cannot be traced, and some of its nodes lie inside the
        // forward loop. They are left out, with all that depends on them.
        let mut is_left_out: Vec<_> = network
            .nodes
            .iter()
            .map(|node| node.op().starts_with("Stack") || node.op() == "TensorArrayGradV3")
            .collect();
        let mut has_spread = true;
        while std::mem::take(&mut has_spread) {
            for &node in &planner.order {
                let follows = planner.edges[&node].iter().any(|input| is_left_out[input.node]);
                has_spread |= follows && !std::mem::replace(&mut is_left_out[node], true);
            }
        }
        all.retain(|&port| planner.is_outermost(port) && !is_left_out[port.node]);
        Self::plan(network, &[], &all)
    }

    fn new(
        network: &'a Network,
        given: &[Port],
        fetches: &[Port],
        finds_branches: bool,
    ) -> Result<Self> {
        let given: HashSet<_> = given.iter().copied().collect();
        let mut edges = HashMap::new();
        let mut pending = fetches.to_vec();
        while let Some(port) = pending.pop() {
            if !given.contains(&port) && !edges.contains_key(&port.node) {
                let mut inputs = network.inputs(port.node)?;
                // A node that is fed counts as having run.
                inputs.retain(|input| {
                    !(input.is_control() && given.contains(&Port::new(input.node, 0)))
                });
                pending.extend(&inputs);
                edges.insert(port.node, inputs);
            }
        }
        let waits = |node: usize, input: &Port| {
            let turns = network.nodes[node].op() == "Merge"
                && network.nodes[input.node].op() == "NextIteration";
            !turns && !given.contains(input)
        };
        let needs = edges.iter().map(|(&node, inputs)| {
            (
                node,
                inputs.iter().filter(|input| waits(node, input)).map(|input| input.node).collect(),
            )
        });
        let order = sorted(network, needs.collect())?;
        let scopes = Scopes::find(network, &order, &edges, &given, finds_branches)?;
        Ok(Self { network, given, edges, order, scopes })
    }

    fn is_outermost(&self, port: Port) -> bool {
        self.scopes.of_port(port) == Scopes::TOP
    }

    fn op(&self, node: usize) -> &str {
        self.network.nodes[node].op()
    }

    /// Input number `index` of a node.
    fn input(&self, node: usize, index: usize) -> Result<Port> {
        self.edges
            .get(&node)
            .and_then(|inputs| inputs.get(index))
            .copied()
            .ok_or_else(|| self.malformed(node))
    }

    fn malformed(&self, node: usize) -> crate::Error {
        error!(
            Unsupported,
            "the branch or loop around the node {:?} is not nested as TensorFlow nests them",
            self.network.nodes[node].def.name
        )
    }

    /// The nodes that `ports` depend on, as far back as `is_within` allows.
    fn ancestors(&self, ports: &[Port], is_within: impl Fn(usize) -> bool) -> HashSet<usize> {
        let (mut found, mut pending) = (HashSet::new(), ports.to_vec());
        while let Some(port) = pending.pop() {
            if !self.given.contains(&port) && is_within(port.node) && found.insert(port.node) {
                pending.extend(&self.edges[&port.node]);
            }
        }
        found
    }

    /// Plans those of `nodes`, which are in `scope` or inside it, that `fetches` need. Gives the
    /// plan, and `parameters` followed by whatever else it takes from outside.
    fn region(
        &self,
        nodes: &[usize],
        scope: ScopeId,
        parameters: Vec<Port>,
        fetches: &[Port],
    ) -> Result<(Plan, Vec<Port>)> {
        let offered: HashSet<_> = nodes.iter().copied().collect();
        let needed = self.ancestors(fetches, |node| offered.contains(&node));
        let nodes: Vec<_> = nodes.iter().copied().filter(|node| needed.contains(node)).collect();
        let leaders = self.leaders(&nodes, scope)?;

        let (mut members, mut exports) =
            (BTreeMap::<_, Vec<_>>::new(), HashMap::<_, BTreeSet<_>>::new());
        let leader_of =
            |port: &Port| leaders.get(&port.node).copied().filter(|_| !self.given.contains(port));
        nodes.iter().for_each(|node| members.entry(leaders[node]).or_default().push(*node));
        let uses = nodes
            .iter()
            .flat_map(|node| self.edges[node].iter().map(|port| (Some(leaders[node]), port)));
        for (user, port) in uses.chain(fetches.iter().map(|port| (None, port))) {
            if let Some(leader) = leader_of(port).filter(|&leader| Some(leader) != user) {
                exports.entry(leader).or_default().insert(*port);
            }
        }

        let mut units = HashMap::new();
        for (leader, members) in members {
            let outputs = exports.remove(&leader).unwrap_or_default().into_iter().collect();
            let unit = match self.scopes.child_towards(scope, self.scopes.of_node(leader)) {
                Some(frame) => self.loop_unit(leader, frame, &members, outputs)?,
                None if self.scopes.joins.contains_key(&leader) => {
                    self.branch_unit(leader, &members, outputs)?
                }
                None => {
                    let work =
                        if self.scopes.forks.contains(&leader) { Work::Fork } else { Work::Node };
                    self.unit(leader, work, self.edges[&leader].clone(), outputs)
                }
            };
            units.insert(leader, unit);
        }
        let needs = units
            .iter()
            .map(|(&leader, unit)| (leader, unit.inputs.iter().filter_map(leader_of).collect()));
        let order = sorted(self.network, needs.collect())?;
        let units = order.iter().filter_map(|leader| units.remove(leader)).collect();
        Ok(Plan::new(units, parameters, fetches))
    }

    fn unit(&self, leader: usize, work: Work, inputs: Vec<Port>, outputs: Vec<Port>) -> Unit {
        Unit { node: leader, vertex: self.network.nodes[leader].clone(), work, inputs, outputs }
    }

    /// For each node, the one that leads its unit: itself, the first node of its loop, or the first
    /// `Merge` that needs it. A later `Merge` is then handed what the first has computed.
    fn leaders(&self, nodes: &[usize], scope: ScopeId) -> Result<HashMap<usize, usize>> {
        let (mut leaders, mut frames) = (HashMap::new(), HashMap::new());
        let mut in_arms = HashSet::new();
        for &node in nodes {
            match self.scopes.child_towards(scope, self.scopes.of_node(node)) {
                Some(arm) if matches!(self.scopes.kind(arm), Kind::Arm(..)) => {
                    _ = in_arms.insert(node)
                }
                Some(frame) => _ = leaders.insert(node, *frames.entry(frame).or_insert(node)),
                None => {
                    leaders.insert(node, node);
                    if self.scopes.joins.contains_key(&node) {
                        for inner in
                            self.ancestors(&self.edges[&node], |inner| in_arms.contains(&inner))
                        {
                            in_arms.remove(&inner);
                            leaders.insert(inner, node);
                        }
                    }
                }
            }
        }
        in_arms.into_iter().min().map_or(Ok(leaders), |stray| Err(self.malformed(stray)))
    }

    /// Plans a part of a unit. Whatever it takes is found among `inputs` by `place`, or added.
    fn part(
        &self,
        nodes: &[usize],
        scope: ScopeId,
        fetches: &[Port],
        inputs: &mut Vec<Port>,
        place: impl Fn(Port) -> Option<usize>,
    ) -> Result<Region> {
        let (plan, taken) = self.region(nodes, scope, Vec::new(), fetches)?;
        let argument = |port| {
            place(port).or(inputs.iter().position(|&input| input == port)).unwrap_or_else(|| {
                inputs.push(port);
                inputs.len() - 1
            })
        };
        Ok(Region { plan, arguments: taken.into_iter().map(argument).collect() })
    }

    /// The unit of a branch. It takes the predicate first, and gives the outputs of the `Merge`,
    /// and then what others need of the false and of the true side.
    fn branch_unit(&self, merge: usize, members: &[usize], exports: Vec<Port>) -> Result<Unit> {
        let scope = self.scopes.of_node(merge);
        let mut inputs: Vec<_> = self.edges[&merge][2..].iter().rev().copied().collect();
        let mut outputs =
            vec![Port::new(merge, 0), Port::new(merge, 1), Port::new(merge, Port::DONE)];
        let true_input = usize::from(matches!(
            self.scopes.kind(self.scopes.of_port(self.input(merge, 1)?)),
            Kind::Arm(_, 1)
        ));
        let mut side = |input: usize| {
            let result = self.input(merge, input)?;
            let arm = self.scopes.of_port(result);
            let is_inside = |node: usize| {
                self.scopes.child_towards(scope, self.scopes.of_node(node)) == Some(arm)
            };
            let nodes: Vec<_> = members.iter().copied().filter(|&node| is_inside(node)).collect();
            let shared: Vec<_> =
                exports.iter().copied().filter(|port| is_inside(port.node)).collect();
            outputs.extend(&shared);
            self.part(&nodes, arm, &[vec![result], shared].concat(), &mut inputs, |_| None)
        };
        let arms = [side(1 - true_input)?, side(true_input)?].into();
        Ok(self.unit(merge, Work::Branch { arms, true_input }, inputs, outputs))
    }

    /// The unit of a loop. Its first inputs are the initial values of the loop's variables.
    fn loop_unit(
        &self,
        leader: usize,
        frame: ScopeId,
        members: &[usize],
        outputs: Vec<Port>,
    ) -> Result<Unit> {
        let own = |op: &'static str| {
            members
                .iter()
                .copied()
                .filter(move |&node| self.scopes.of_node(node) == frame && self.op(node) == op)
        };
        let (mut inputs, mut next, mut places) = (Vec::new(), Vec::new(), HashMap::new());
        for merge in own("Merge") {
            let sides = &self.edges[&merge];
            if let Some(turn) =
                sides.iter().take(2).position(|side| self.op(side.node) == "NextIteration")
            {
                places.insert(merge, inputs.len());
                inputs.push(self.input(merge, 1 - turn)?);
                next.push(sides[turn]);
            }
        }
        for switch in own("Switch") {
            if self.op(self.input(switch, 1)?.node) == "LoopCond" {
                let place = places
                    .get(&self.input(switch, 0)?.node)
                    .ok_or_else(|| self.malformed(switch))?;
                places.insert(switch, *place);
            }
        }
        let test = Port::new(own("LoopCond").next().ok_or_else(|| self.malformed(leader))?, 0);
        let nodes: Vec<_> =
            members.iter().copied().filter(|node| !places.contains_key(node)).collect();
        let mut part = |fetches: &[Port]| {
            self.part(&nodes, frame, fetches, &mut inputs, |port| places.get(&port.node).copied())
        };
        let parts = [part(&[test])?, part(&next)?, part(&outputs)?].into();
        Ok(self.unit(leader, Work::Loop { parts, carried: next.len() }, inputs, outputs))
    }
}

/// The nodes of `needs`, each after those that it needs, and otherwise in the file's order. An
/// update goes as late as it can, so that a read with no order of its own sees the old value.
fn sorted(network: &Network, needs: HashMap<usize, Vec<usize>>) -> Result<Vec<usize>> {
    let rank = |node: usize| {
        Reverse((network.nodes[node].entry.is_some_and(|entry| entry.is_update), node))
    };
    let (mut users, mut waiting, mut ready) =
        (HashMap::<_, Vec<_>>::new(), HashMap::new(), BinaryHeap::new());
    for (node, inputs) in needs {
        inputs.iter().for_each(|&input| users.entry(input).or_default().push(node));
        match inputs.len() {
            0 => ready.push(rank(node)),
            count => _ = waiting.insert(node, count),
        }
    }
    let mut order = Vec::new();
    while let Some(Reverse((_, node))) = ready.pop() {
        order.push(node);
        for user in users.remove(&node).unwrap_or_default() {
            match waiting.remove(&user) {
                Some(count @ 2..) => _ = waiting.insert(user, count - 1),
                _ => ready.push(rank(user)),
            }
        }
    }
    match waiting.into_keys().min() {
        Some(node) => Err(error!(
            Damaged,
            "the graph has a cycle, at or before the node {:?}", network.nodes[node].def.name
        )),
        None => Ok(order),
    }
}
