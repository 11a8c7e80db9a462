//! Modules as the graph of objects that a checkpoint holds, and the keys of their values.

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};

use tapeflow_formats::proto::{
    Edge, Message, SerializedTensor, SlotEdge, TrackableObject, TrackableObjectGraph,
};

use crate::distribute::values_to_save;
use crate::engine::error::{ensure, error};
use crate::engine::tensor::IdMap;
use crate::files::VALUE_SUFFIX;
use crate::neural::module::Address;
use crate::{Module, Result, Tensor, Variable};

/// The key of the graph itself.
pub(crate) const OBJECT_GRAPH: &str = "_CHECKPOINTABLE_OBJECT_GRAPH";
const ATTRIBUTES: &str = "/.ATTRIBUTES/";
const VALUE: &str = "VARIABLE_VALUE";
const SLOT: &str = "/.OPTIMIZER_SLOT/";

/// Where an optimizer's slots go.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Slots {
    UnderTheirVariables,
    /// As any other variables of the optimizer.
    AsChildren,
}

/// What an object holds.
#[derive(Clone)]
enum Held {
    Variable(Variable),
    /// A number that TensorFlow expects to find, and that is not restored.
    Setting(f64),
}

/// The objects that lead to a variable. The root is the first.
pub(crate) struct ObjectGraph {
    pub(crate) nodes: Vec<TrackableObject>,
    held: BTreeMap<usize, Held>,
}

struct Builder {
    graph: ObjectGraph,
    placement: Slots,
    of_variable: IdMap<usize>,
    ancestors: Vec<(Address, usize)>,
    /// For each slot: its optimizer's node, its name, the variable that it serves, and the slot.
    slots: Vec<(usize, &'static str, Variable, Variable)>,
}

impl Builder {
    fn add(&mut self, held: Option<Held>) -> usize {
        self.graph.held.extend(held.map(|held| (self.graph.nodes.len(), held)));
        self.graph.nodes.push(TrackableObject::default());
        self.graph.nodes.len() - 1
    }

    fn link(&mut self, parent: usize, name: &str, child: usize) {
        self.graph.nodes[parent].children.push(Edge { node: child as u32, name: name.to_owned() });
    }

    /// The node of `module`, unless it holds nothing.
    fn visit(&mut self, module: &dyn Module) -> Option<usize> {
        let (address, variable) = (module.address(), module.as_variable());
        let ancestor = self.ancestors.iter().find(|(own, _)| *own == address).map(|(_, node)| node);
        if let Some(&node) =
            ancestor.or(variable.and_then(|variable| self.of_variable.get(&variable.id())))
        {
            return Some(node);
        }
        let node = self.add(variable.cloned().map(Held::Variable));
        self.of_variable.extend(variable.map(|variable| (variable.id(), node)));
        self.ancestors.push((address, node));
        module.children(&mut |name, child| {
            self.visit(child).into_iter().for_each(|child| self.link(node, name, child))
        });
        self.ancestors.pop();
        if let Some(optimizer) = module.as_slot_keeper() {
            self.visit_optimizer(node, optimizer);
        }
        let is_empty = variable.is_none() && self.graph.nodes[node].children.is_empty() && node > 0;
        if is_empty { self.graph.nodes.pop().and(None) } else { Some(node) }
    }

    fn visit_optimizer(&mut self, node: usize, optimizer: &dyn crate::neural::module::SlotKeeper) {
        if self.placement == Slots::AsChildren {
            for slot in optimizer.slots() {
                let name = format!("{}_{}", slot.name, slot.owner_index);
                self.visit(slot.variable)
                    .into_iter()
                    .for_each(|child| self.link(node, &name, child));
            }
            return;
        }
        for slot in optimizer.slots() {
            self.slots.push((node, slot.name, slot.owner.clone(), slot.variable.clone()));
        }
        for (name, value) in optimizer.hyperparameters() {
            let setting = self.add(Some(Held::Setting(value)));
            self.link(node, name, setting);
        }
    }
}

impl ObjectGraph {
    pub(crate) fn of(root: &dyn Module, placement: Slots) -> Result<Self> {
        let graph = Self { nodes: Vec::new(), held: BTreeMap::new() };
        let mut builder = Builder {
            graph,
            placement,
            of_variable: IdMap::default(),
            ancestors: Vec::new(),
            slots: Vec::new(),
        };
        builder.visit(root);
        let mut paths = shortest_paths(&builder.graph.nodes)?;
        for (optimizer, name, variable, slot) in std::mem::take(&mut builder.slots) {
            if slot.is_optional() && !builder.of_variable.contains_key(&variable.id()) {
                continue;
            }
            let untracked = || {
                error!(
                    InvalidArgument,
                    "an optimizer has slots for the variable {:?}, which is not tracked",
                    variable.name()
                )
            };
            let owner = *builder.of_variable.get(&variable.id()).ok_or_else(untracked)?;
            let node = builder.visit(&slot).expect("a variable has a node");
            if node == paths.len() {
                paths.push(format!("{}{SLOT}{}/{name}", paths[owner], paths[optimizer]));
            }
            builder.graph.nodes[optimizer].slots.push(SlotEdge {
                variable: owner as u32,
                name: name.into(),
                slot: node as u32,
            });
        }
        let mut graph = builder.graph;
        for (&node, held) in &graph.held {
            let name = if let Held::Variable(variable) = held { variable.name() } else { "" };
            let (full_name, key) =
                (name.trim_end_matches(":0").into(), format!("{}{VALUE_SUFFIX}", paths[node]));
            graph.nodes[node].attributes.push(SerializedTensor {
                name: VALUE.into(),
                full_name,
                key,
            });
        }
        Ok(graph)
    }

    /// Each variable with its node and its path.
    pub(crate) fn variables(&self) -> impl Iterator<Item = (usize, &str, &Variable)> {
        self.held.iter().filter_map(|(&node, held)| match held {
            Held::Variable(variable) => {
                Some((node, value_key(&self.nodes[node])?.strip_suffix(VALUE_SUFFIX)?, variable))
            }
            Held::Setting(_) => None,
        })
    }

    pub(super) fn is_setting(&self, node: usize) -> bool {
        matches!(self.held.get(&node), Some(Held::Setting(_)))
    }

    /// All that a checkpoint of these objects holds.
    pub(crate) fn entries(&self) -> Result<BTreeMap<String, Tensor>> {
        let key = |node: usize| self.nodes[node].attributes[0].key.clone();
        let (nodes, variables): (Vec<_>, Vec<_>) =
            self.variables().map(|(node, _, variable)| (node, variable)).unzip();
        let mut entries: BTreeMap<_, _> =
            nodes.into_iter().map(key).zip(values_to_save(&variables)?).collect();
        for (&node, held) in &self.held {
            if let Held::Setting(value) = held {
                entries.insert(key(node), crate::constant(*value as f32));
            }
        }
        entries.extend([encoded(self.nodes.clone())?]);
        Ok(entries)
    }
}

fn encoded(nodes: Vec<TrackableObject>) -> Result<(String, Tensor)> {
    let bytes: Box<[u8]> = TrackableObjectGraph { nodes }.encode_to_vec().into();
    Ok((OBJECT_GRAPH.to_owned(), Tensor::from_vec(vec![bytes], [])?))
}

/// The shortest path to each node, escaped as it is in a key.
fn shortest_paths(nodes: &[TrackableObject]) -> Result<Vec<String>> {
    let (mut paths, mut pending) = (vec![None; nodes.len()], VecDeque::from([(0, String::new())]));
    while let Some((node, path)) = pending.pop_front() {
        if paths[node].is_none() {
            let mut names = HashSet::new();
            for Edge { node: child, name } in &nodes[node].children {
                ensure!(
                    names.insert(name),
                    InvalidArgument,
                    "two parts of a module are called {name:?}"
                );
                let name = name.replace('.', "..").replace('/', ".S");
                pending.push_back((
                    *child as usize,
                    if node == 0 { name } else { format!("{path}/{name}") },
                ));
            }
            paths[node] = Some(path);
        }
    }
    Ok(paths.into_iter().flatten().collect())
}

/// The names along `path`, which is written as in a key.
pub(crate) fn path_of(path: &str) -> impl Iterator<Item = String> {
    let unescaped = |name: &str| {
        name.split("..").map(|part| part.replace(".S", "/")).collect::<Vec<_>>().join(".")
    };
    path.split('/').filter(move |_| !path.is_empty()).map(unescaped)
}

/// The key of the value of an object that is a variable.
pub(crate) fn value_key(object: &TrackableObject) -> Option<&str> {
    object
        .attributes
        .iter()
        .find(|attribute| attribute.name == VALUE)
        .map(|attribute| &*attribute.key)
}

/// Pairs the nodes of two graphs that the same names lead to. Objects come breadth first, and
/// optimizers' slots after them.
pub(crate) fn paired(ours: &[TrackableObject], theirs: &[TrackableObject]) -> Vec<(usize, usize)> {
    let (mut pairs, mut seen) = (Vec::new(), HashSet::new());
    let mut add = |pairs: &mut Vec<_>, a: u32, b: u32| {
        let pair = (a as usize, b as usize);
        pairs.extend(
            (pair.0 < ours.len() && pair.1 < theirs.len() && seen.insert(pair)).then_some(pair),
        );
    };
    add(&mut pairs, 0, 0);
    let mut next = 0;
    while let Some(&(a, b)) = pairs.get(next) {
        let children: HashMap<_, _> =
            theirs[b].children.iter().map(|edge| (&edge.name, edge.node)).collect();
        for edge in &ours[a].children {
            children
                .get(&edge.name)
                .into_iter()
                .for_each(|&other| add(&mut pairs, edge.node, other));
        }
        next += 1;
    }
    let partners: HashMap<_, _> = pairs.iter().rev().map(|&(a, b)| (a as u32, b as u32)).collect();
    for (a, b) in pairs.clone() {
        let slots: HashMap<_, _> =
            theirs[b].slots.iter().map(|slot| ((slot.variable, &slot.name), slot.slot)).collect();
        for slot in &ours[a].slots {
            let other = partners
                .get(&slot.variable)
                .and_then(|&variable| slots.get(&(variable, &slot.name)));
            other.into_iter().for_each(|&other| add(&mut pairs, slot.slot, other));
        }
    }
    pairs
}

/// Rebuilds the graph of objects from the paths in `keys`, and gives its entry in a checkpoint. It
/// is `None` if no key is an object's.
pub(crate) fn graph_of_keys<'a>(
    keys: impl Iterator<Item = &'a str>,
) -> Option<Result<(String, Tensor)>> {
    let (mut nodes, mut children) = (vec![TrackableObject::default()], HashMap::new());
    let mut node_at = |nodes: &mut Vec<TrackableObject>, path: &str| {
        path_of(path).fold(0, |parent, name| {
            *children.entry((parent, name.clone())).or_insert_with(|| {
                let node = nodes.len();
                nodes[parent].children.push(Edge { node: node as u32, name });
                nodes.push(TrackableObject::default());
                node
            })
        })
    };
    for key in keys {
        let Some((path, name)) = key.rsplit_once(ATTRIBUTES) else { continue };
        let node = match path
            .split_once(SLOT)
            .and_then(|(variable, rest)| Some((variable, rest.rsplit_once('/')?)))
        {
            None => node_at(&mut nodes, path),
            Some((variable, (optimizer, name))) => {
                let (variable, optimizer) =
                    (node_at(&mut nodes, variable) as u32, node_at(&mut nodes, optimizer));
                let slot = nodes.len();
                nodes[optimizer].slots.push(SlotEdge {
                    variable,
                    name: name.into(),
                    slot: slot as u32,
                });
                nodes.push(TrackableObject::default());
                slot
            }
        };
        nodes[node].attributes.push(SerializedTensor {
            name: name.into(),
            full_name: String::new(),
            key: key.into(),
        });
    }
    nodes.iter().any(|node| !node.attributes.is_empty()).then(|| encoded(nodes))
}
